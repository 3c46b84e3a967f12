/* The writer gives back the pages of a ring that has gone quiet, for the part that the reader has
 * released. They come back as zeros, which never pass for a record. */
#include <sys/mman.h>
#include <unistd.h>

#include "path/shm/shm.h"

#define MIN_TRIM (64 * VBL_KIB)
/* A ring that carries this much between two checks is still in use. */
#define BUSY_BYTES (4 * VBL_RING_SIZE)

/* Removes the whole pages between two offsets. */
static void punch_hole(struct vbl_ring *ring, size_t from, size_t to)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *start = ring->bytes + from + -(uintptr_t)(ring->bytes + from) % page;
    uint8_t *end = ring->bytes + to - (uintptr_t)(ring->bytes + to) % page;
    if (start < end)
        madvise(start, (size_t)(end - start), MADV_REMOVE);
}

static void trim(struct vbl_alarm *alarm)
{
    struct vbl_shm *shm = CONTAINER_OF(alarm, struct vbl_shm, trim);
    struct vbl_ring_writer *out = &shm->out;
    if (out->at - shm->seen_at >= BUSY_BYTES) {
        vbl_shm_trim_later(shm);
        return;
    }
    /* A reader that is behind wakes us once it has caught up, and arming then sets this alarm. */
    if (VBL_RING_SIZE - vbl_ring_free(out, SIZE_MAX) >= MIN_TRIM)
        atomic_store(&out->ring->writer_sleeps, 1);
    size_t room = vbl_ring_free(out, SIZE_MAX), at = out->at % VBL_RING_SIZE;
    if (at + room < VBL_RING_SIZE) {
        punch_hole(out->ring, at, at + room);
    } else {
        /* The unread records are all of this lap, so none runs on past the ring's end. */
        punch_hole(out->ring, at, sizeof out->ring->bytes);
        punch_hole(out->ring, 0, at + room - VBL_RING_SIZE);
    }
    shm->trimmed_at = out->limit - VBL_RING_SIZE;
}

void vbl_shm_trim_later(struct vbl_shm *shm)
{
    if (shm->trim.at || shm->out.at - shm->trimmed_at < MIN_TRIM)
        return;
    shm->seen_at = shm->out.at;
    shm->trim.fire = trim;
    vbl_alarm_in(shm->path.loop, &shm->trim, VBL_TRIM_EVERY);
}
