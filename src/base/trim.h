/* Trimming gives memory back to the system after a burst. */
#pragma once

#include "base/loop.h"

/* Less than this is not worth waking up for. */
#define VBL_TRIM_MIN VBL_MIB
#define VBL_TRIM_EVERY (1000 * VBL_MS)

void vbl_trim_start(struct vbl_loop *loop);

/* Sets the loop's trim alarm, if there is anything to give back. */
static inline void vbl_trim_consider(struct vbl_loop *loop)
{
    const struct vbl_blocks *blocks = &loop->blocks;
    if (blocks->standard_bytes + blocks->large_bytes + blocks->freed >= VBL_TRIM_MIN &&
        !loop->trim.alarm.at)
        vbl_trim_start(loop);
}

/* Call it when the loop closes, after its cache has been freed. */
void vbl_trim_finish(struct vbl_loop *loop);
