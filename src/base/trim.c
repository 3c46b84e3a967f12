#include "base/trim.h"

#include <malloc.h>

/* free() returns only the top of the heap, so one allocation that outlives a burst pins all below
 * it. malloc_trim walks the whole heap, so it is put off until the rate of freeing has fallen. */
static void trim(struct vbl_alarm *alarm)
{
    struct vbl_loop *loop = CONTAINER_OF(alarm, struct vbl_loop, trim.alarm);
    struct vbl_blocks *blocks = &loop->blocks;
    size_t recent = blocks->freed - loop->trim.freed;
    loop->trim.peak = VBL_MAX(loop->trim.peak, recent);
    vbl_blocks_shrink(blocks);
    if (blocks->freed >= VBL_TRIM_MIN && recent <= loop->trim.peak / 4) {
        malloc_trim(0);
        blocks->freed = loop->trim.peak = 0;
    }
    loop->trim.freed = blocks->freed;
    vbl_trim_consider(loop);
}

void vbl_trim_start(struct vbl_loop *loop)
{
    loop->trim.alarm.fire = trim;
    vbl_alarm_at(loop, &loop->trim.alarm, loop->now + VBL_TRIM_EVERY);
}

void vbl_trim_finish(struct vbl_loop *loop)
{
    /* The threshold is more than a full cache, so that short-lived loops do not pay for a trim. */
    if (loop->blocks.freed >= 16 * VBL_TRIM_MIN)
        malloc_trim(0);
}
