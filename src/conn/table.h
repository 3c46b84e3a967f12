/* A loop, with what this layer keeps per loop. */
#pragma once

#include "base/loop.h"

#define VBL_ID_BUCKETS 256

struct vbl_hub {
    struct vbl_loop loop;

    struct vbl_list conns, listeners, tables;
    struct vbl_list leaving;               /* links that are saying their last words */
    struct vbl_list by_id[VBL_ID_BUCKETS]; /* accepted connections */
    struct {
        size_t used;
        struct vbl_list holders, paused, waiters; /* connections, oldest first */
        struct vbl_alarm alarm;
    } budget;                /* for reassembly */
    struct vbl_block *texts; /* lent with events */
    struct vbl_task tidy;
    uint64_t host; /* see vbl_host_id */
};

static inline struct vbl_hub *vbl_hub_of(vbl_loop *loop)
{
    return (struct vbl_hub *)loop;
}

/* A copy that lasts until the next wait, or NULL. */
const void *vbl_hub_lend(struct vbl_hub *hub, const void *data, size_t size);
