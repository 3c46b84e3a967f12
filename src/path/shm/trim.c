/* The writer gives back the pages of a ring that has gone quiet, for the part that the reader has
 * released. */
#include "path/shm/shm.h"

#define MIN_TRIM (64 * VBL_KIB)
/* A ring that carries this much between two checks is still in use. */
#define BUSY_BYTES (4 * VBL_RING_SIZE)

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
    vbl_ring_trim(out);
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
