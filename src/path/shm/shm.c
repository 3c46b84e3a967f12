/* This file moves bytes through the rings, and handles sleeping and waking. */
#include "path/shm/shm.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A writer publishes and then checks whether the reader sleeps, without a fence, which would cost
 * more than the message. So each can miss the other's store while that is in flight, and an end
 * that sleeps checks again after this long. Arm's hardware keeps within that, but its architecture
 * does not promise to. A miss would delay a message until the next one, and never change it. */
#define RECHECK_DELAY VBL_MS
/* Long sends go in pieces, so that both cores copy at once. */
#define MIN_PIECE (8 * VBL_KIB)
#define MAX_PIECE (32 * VBL_KIB)
/* A gap between records is longer than the reader's processor prefetches. */
#define GAP (4 * VBL_KIB)
/* If the reader held the whole ring, the two ends would take turns instead of copying at once. */
#define MAX_LENT (VBL_RING_SIZE / 8)

static void wake_peer(struct vbl_shm *shm, _Atomic uint32_t *sleeps)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (!atomic_load_explicit(sleeps, memory_order_relaxed))
        return;
    atomic_store(sleeps, 0);
    /* If the socket is full, the peer already has wake-ups to read. */
    if (send(shm->io.fd, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 &&
        (errno == ENOBUFS || errno == ENOMEM))
        vbl_path_fail_errno(&shm->path, errno);
}

static void touch(struct vbl_shm *shm)
{
    vbl_poller_touch(shm->path.loop, &shm->poller);
    if (!shm->armed)
        return;
    shm->armed = false;
    atomic_store_explicit(&shm->in.ring->reader_sleeps, 0, memory_order_relaxed);
    atomic_store_explicit(&shm->out.ring->writer_sleeps, 0, memory_order_relaxed);
}

static void poll_rings(struct vbl_poller *poller)
{
    struct vbl_shm *shm = CONTAINER_OF(poller, struct vbl_shm, poller);
    if (shm->full && vbl_ring_room(&shm->out, 1)) {
        shm->full = false;
        vbl_path_notify(&shm->path);
    }
    vbl_ring_prefetch(shm->in.ring, shm->in.at, shm->in.at - shm->in.last);
    if (vbl_ring_has_record(&shm->in))
        vbl_path_notify(&shm->path);
}

static void arm_rings(struct vbl_poller *poller)
{
    struct vbl_shm *shm = CONTAINER_OF(poller, struct vbl_shm, poller);
    shm->armed = true;
    shm->out.paused = !shm->full;
    atomic_store(&shm->in.ring->reader_sleeps, 1);
    if (shm->full)
        atomic_store(&shm->out.ring->writer_sleeps, 1);
    atomic_thread_fence(memory_order_seq_cst);
    poll_rings(poller);
    vbl_alarm_in(shm->path.loop, &shm->recheck, RECHECK_DELAY);
    vbl_shm_trim_later(shm);
}

static void recheck_rings(struct vbl_alarm *alarm)
{
    poll_rings(&CONTAINER_OF(alarm, struct vbl_shm, recheck)->poller);
}

static void ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_shm *shm = CONTAINER_OF(io, struct vbl_shm, io);
    if (shm->rings) {
        vbl_shm_read_socket(shm);
        touch(shm);
    } else if (!shm->path.error.code) {
        vbl_shm_receive_rings(shm);
    }
    if (shm->path.error.code)
        vbl_io_stop(shm->path.loop, io);
}

static uint8_t *shm_claim(struct vbl_path *path, size_t size)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    bool plain =
        size < VBL_COPIER_MIN || (size < MIN_PIECE + MIN_PIECE / 2 &&
                                  vbl_copier_is_plain(&shm->copier, shm->out.at % VBL_RING_SIZE));
    return plain && vbl_ring_room(&shm->out, size) >= size ? vbl_ring_place(&shm->out) : NULL;
}

static inline void publish(struct vbl_shm *shm, size_t size)
{
    vbl_ring_publish(&shm->out, size);
    shm->replying = false;
    shm->path.doorbells++;
    wake_peer(shm, &shm->out.ring->reader_sleeps);
    touch(shm);
}

/* The next record is likely to be as long, so its lines are prefetched meanwhile. For requests and
 * replies that pays only after a gap, because the reader's processor reads past the end of a record
 * and would take them back. In a stream it was measured to pay only at some sizes. */
VBL_NOINLINE static void publish_long(struct vbl_shm *shm, size_t size)
{
    bool replying = shm->replying;
    uint64_t start = shm->out.at;
    shm->out.gap = replying ? GAP : 0;
    publish(shm, size);
    if (!replying && size <= 512)
        return;
    uint64_t step = shm->out.at - start;
    __builtin_prefetch(vbl_ring_word(shm->out.ring, shm->out.at + step));
    if ((replying || size < 3 * VBL_KIB) && !shm->copier.bypasses)
        vbl_ring_prepare(&shm->out, VBL_MIN(size, MIN_PIECE));
}

static void shm_publish(struct vbl_path *path, size_t size)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (size > VBL_RING_SMALL)
        publish_long(shm, size);
    else
        publish(shm, size);
}

/* Each piece has a fixed cost, so the smallest is used only to start a short reply sooner. */
static size_t piece_size(size_t total, bool replying)
{
    if (total > 4 * MAX_PIECE)
        return MAX_PIECE;
    return replying && total < 3 * MIN_PIECE ? MIN_PIECE : 2 * MIN_PIECE;
}

static size_t shm_send(struct vbl_path *path, const struct iovec *parts, size_t count)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (path->error.code)
        return 0;
    struct vbl_gather gather = vbl_gather_start(parts, count);
    size_t total = gather.left;
    bool replying = shm->replying;
    size_t piece = piece_size(total, replying);
    /* A send this long needs the whole ring, so it does not wrap around early. */
    shm->out.paused &= total <= VBL_RING_SHORT_LAP;
    while (gather.left) {
        size_t want = gather.left < piece + piece / 2 ? gather.left : piece;
        size_t size = vbl_ring_room(&shm->out, want);
        if (!size) {
            /* Polling restarts, so that arming the poller asks the reader for a wake-up. */
            if (!shm->full)
                touch(shm);
            shm->full = true;
            break;
        }
        size = VBL_MIN(size, want);
        vbl_copier_copy(&shm->copier, shm->out.at % VBL_RING_SIZE, vbl_ring_place(&shm->out),
                        &gather, size);
        shm->replying = replying && !gather.left;
        shm_publish(path, size);
    }
    return total - gather.left;
}

static int shm_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (shm->in.at - shm->released >= MAX_LENT && !path->error.code)
        return 0; /* The poller will notify the owner again. */
    int got = shm->rings ? vbl_ring_read(&shm->in, bytes) : 0;
    if (got > 0) {
        shm->replying = true;
        touch(shm);
        return vbl_ring_has_record(&shm->in) || path->error.code ? 1 : VBL_RECV_LAST;
    }
    if (got < 0)
        vbl_path_fail(path, -EPROTO, "the peer damaged the shared-memory ring");
    return path->error.code;
}

static void shm_release(struct vbl_path *path, bool keep_last)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (!shm->rings)
        return;
    vbl_ring_release(&shm->in, keep_last);
    shm->released = shm->in.at;
    wake_peer(shm, &shm->in.ring->writer_sleeps);
}

static void shm_close(struct vbl_path *path)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    vbl_shm_direct_ops.stop_all(path);
    vbl_shm_unmap_all(shm);
    vbl_alarm_stop(path->loop, &shm->retry);
    vbl_list_remove(&shm->poller.node);
    vbl_alarm_stop(path->loop, &shm->recheck);
    vbl_alarm_stop(path->loop, &shm->trim);
    /* The peer must see the close even if a forked child still has the descriptor. */
    shutdown(shm->io.fd, SHUT_WR);
    vbl_io_close(path->loop, &shm->io);
    if (shm->rings)
        munmap(shm->rings, VBL_SHM_BYTES);
    free(shm);
}

static void shm_migrate(struct vbl_path *path, struct vbl_loop *to)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (!to) {
        vbl_list_remove(&shm->poller.node);
        vbl_alarm_stop(path->loop, &shm->recheck);
        vbl_alarm_stop(path->loop, &shm->trim);
        vbl_io_stop(path->loop, &shm->io);
        return;
    }
    path->loop = to;
    if (vbl_io_start(to, &shm->io, EPOLLIN))
        vbl_path_fail_errno(path, errno);
    if (shm->rings)
        touch(shm);
}

static const struct vbl_path_ops ops = {
    .send = shm_send,
    .recv = shm_recv,
    .release = shm_release,
    .close = shm_close,
    .migrate = shm_migrate,
    .claim = shm_claim,
    .publish = shm_publish,
};

struct vbl_shm *vbl_shm_wrap(struct vbl_loop *loop, int fd, const char *name,
                             struct vbl_error *error)
{
    struct vbl_shm *shm = malloc(sizeof *shm);
    if (shm)
        *shm = (struct vbl_shm){
            .path = {.ops = &ops,
                     .loop = loop,
                     .flush_size = 8 * VBL_KIB,
                     .info = {.kind = VBL_SHM, .name = "shm"}},
            .poller = {.poll = poll_rings, .arm = arm_rings},
            .io = {.fd = fd, .ready = ready, .polled = true},
            .recheck.fire = recheck_rings,
        };
    if (!shm || vbl_io_adopt(loop, &shm->io, EPOLLIN)) {
        vbl_error_errno(error, "set up a shared-memory path");
        free(shm);
        return NULL;
    }
    shm->path.direct = &vbl_shm_direct_ops;
    vbl_list_init(&shm->exports);
    vbl_list_init(&shm->passed);
    vbl_list_init(&shm->mappings);
    vbl_print(shm->path.info.local, VBL_ADDRESS_MAX, "shm://%s", name);
    vbl_print(shm->path.info.remote, VBL_ADDRESS_MAX, "shm://%s", name);
    return shm;
}

void vbl_shm_start(struct vbl_shm *shm, int memory, bool dialler)
{
    struct vbl_ring *rings =
        mmap(NULL, VBL_SHM_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (rings == MAP_FAILED) {
        vbl_path_fail_errno(&shm->path, errno);
        return;
    }
    madvise(rings, VBL_SHM_BYTES, MADV_DONTFORK);
    shm->rings = rings;
    shm->out = (struct vbl_ring_writer){.ring = &rings[!dialler], .limit = VBL_RING_SIZE};
    shm->in = (struct vbl_ring_reader){.ring = &rings[dialler]};
    if (shm->path.same_user)
        shm->out.ring->nonce_at = (uintptr_t)&shm->in.ring->nonce;
    vbl_path_set_state(&shm->path, VBL_PATH_UP);
    touch(shm);
    vbl_path_notify(&shm->path);
}
