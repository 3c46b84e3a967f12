/* A loop, with what this layer keeps per loop. */
#ifndef VBL_HUB_H
#define VBL_HUB_H

#include "base/loop.h"

#define VBL_ID_BUCKETS 256

struct vbl_hub {
    struct vbl_loop loop;
    uint64_t id;
    struct vbl_list conns, listeners, timers, watches;
    struct vbl_list leaving;               /* links that are saying their last words */
    struct vbl_list by_id[VBL_ID_BUCKETS]; /* accepted connections */
    struct {
        size_t used;
        struct vbl_list holders, waiters; /* connections, oldest first */
        struct vbl_alarm alarm;
    } budget; /* for reassembly */
};

static inline struct vbl_hub *vbl_hub_of(vbl_loop *loop)
{
    return (struct vbl_hub *)loop;
}

/* Closes the user's timers and watches. */
void vbl_hub_close_watches(struct vbl_hub *hub);

#endif
