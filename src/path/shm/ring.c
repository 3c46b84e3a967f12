#include "path/shm/ring.h"

#include <sys/mman.h>
#include <unistd.h>

/* Removes the whole pages between two offsets. */
static void punch_hole(struct vbl_ring *ring, size_t from, size_t to)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint8_t *start = ring->bytes + from + -(uintptr_t)(ring->bytes + from) % page;
    uint8_t *end = ring->bytes + to - (uintptr_t)(ring->bytes + to) % page;
    if (start < end)
        madvise(start, (size_t)(end - start), MADV_REMOVE);
}

void vbl_ring_trim(struct vbl_ring_writer *out)
{
    size_t room = vbl_ring_free(out, SIZE_MAX), at = out->at % VBL_RING_SIZE;
    if (at + room < VBL_RING_SIZE) {
        punch_hole(out->ring, at, at + room);
    } else {
        /* The unread records are all of this lap, so none runs on past the ring's end. */
        punch_hole(out->ring, at, sizeof out->ring->bytes);
        punch_hole(out->ring, 0, at + room - VBL_RING_SIZE);
    }
}
