#include "base/trim.h"

#include <malloc.h>

/* free() returns only the top of the heap, so one allocation that outlives a burst keeps all below
 * it. Trimming walks the whole heap, and so waits until the rate of freeing has fallen. */
static void trim(struct vbl_alarm *alarm)
{
    struct vbl_loop *loop = CONTAINER_OF(alarm, struct vbl_loop, trim.alarm);
    struct vbl_blocks *blocks = &loop->blocks;
    size_t lately = blocks->freed - loop->trim.freed;
    loop->trim.peak = VBL_MAX(loop->trim.peak, lately);
    vbl_blocks_shrink(blocks);
    if (blocks->freed >= VBL_TRIM_MIN && lately <= loop->trim.peak / 4) {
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
    /* More than a full cache, so that short-lived loops do not pay for it. */
    if (loop->blocks.freed >= 16 * VBL_TRIM_MIN)
        malloc_trim(0);
}
