/* Reads the ordinary memory of a peer of the same user with process_vm_readv, in one copy.
 *
 * A pid may come to mean another process, or another program. So each call also reads the peer's
 * view of a random word in our ring, and no write is ever made this way. The owner does not wait
 * for such a read: one that an ending export has overlapped is done again in packets. */
#include "base/system.h"
#include "path/shm/shm.h"

/* On two virtual AMD EPYC cores, the call takes about 4 µs for 4 KiB and 40 µs for 256 KiB. The
 * ring takes less than half of that while the peer polls, but about 70 µs if the peer must be
 * woken. So while the peer sleeps, a run of reads goes this way until it has cost as much as
 * 256 KiB. The call and each piece count as so many bytes. */
#define WAKE_UP (256 * VBL_KIB)
#define CALL (16 * VBL_KIB)
#define PIECE (4 * VBL_KIB)
#define END_OF_RUN (VBL_MS / 20) /* By then, a peer that had been woken would be asleep again. */

static bool is_faster(struct vbl_shm *shm, size_t size, unsigned count)
{
    if (!atomic_load(&shm->out.ring->reader_sleeps))
        return false;
    if (vbl_clock() - shm->peeked_at > END_OF_RUN)
        shm->peeked = 0;
    shm->peeked += CALL + count * PIECE + size;
    return shm->peeked <= WAKE_UP;
}

bool vbl_shm_peek(struct vbl_shm *shm, const struct vbl_piece *pieces, unsigned count)
{
    struct iovec ours[VBL_PIECES_MAX + 1], theirs[VBL_PIECES_MAX + 1];
    size_t size = 0;
    for (unsigned i = 0; i < count; i++) {
        ours[i] = (struct iovec){pieces[i].local.bytes, pieces[i].local.size};
        theirs[i] = (struct iovec){(void *)(uintptr_t)pieces[i].remote.address, ours[i].iov_len};
        size += ours[i].iov_len;
    }
    struct vbl_error unused;
    if (!shm->peer_pid || shm->cannot_peek || !is_faster(shm, size, count) ||
        atomic_load(&shm->in.ring->closed) != shm->closed_seen ||
        (!shm->nonce && vbl_random(&shm->nonce, sizeof shm->nonce, &unused)))
        return false;
    uint64_t echo = ~shm->nonce;
    atomic_store_explicit(&shm->out.ring->nonce, shm->nonce, memory_order_relaxed);
    ours[count] = (struct iovec){&echo, sizeof echo};
    theirs[count] = (struct iovec){(void *)(uintptr_t)shm->in.ring->nonce_at, sizeof echo};
    ssize_t got = process_vm_readv(shm->peer_pid, ours, count + 1, theirs, count + 1, 0);
    atomic_thread_fence(memory_order_acquire);
    shm->peeked_at = vbl_clock();
    if (atomic_load(&shm->in.ring->closed) != shm->closed_seen)
        return false;
    if (got == (ssize_t)(size + sizeof echo) && echo == shm->nonce)
        return true;
    vbl_log(shm->path.loop, VBL_LOG_INFO, "reads of the peer's memory will go through the ring: %s",
            got < 0 ? strerror(errno) : "its process is not the one that was expected");
    shm->cannot_peek = true;
    return false;
}
