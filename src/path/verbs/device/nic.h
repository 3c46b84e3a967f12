/* A nic is one loop's use of one device: completion queues, SRQs and the buffer pool. */
#pragma once

#include "path/direct.h"
#include "path/verbs/device/pool.h"

struct vbl_nic;

/* The nic keeps lists of queue pairs and SRQs, and has qp/ act on them through this table. */
struct vbl_nic_ops {
    /* Fails the queue pairs that have stopped, or whose port has its bit in `ports_down`. */
    void (*check_qps)(struct vbl_nic *nic, unsigned ports_down);
    void (*fail_qps)(struct vbl_nic *nic);
    void (*free_shared)(struct vbl_nic *nic); /* Frees its SRQs and its spare windows. */
    void (*trim)(struct vbl_alarm *alarm);    /* The alarm is the pool's. */
};

struct vbl_cq {
    struct vbl_list node, active;
    struct vbl_nic *nic;
    struct ibv_cq *cq;
    unsigned size, reserved;
    unsigned empty_polls;
    bool armed;
    bool touched; /* It has been touched since it was last polled. */
};

struct vbl_nic {
    struct vbl_list node;
    struct vbl_loop *loop;
    const struct vbl_nic_ops *ops;
    struct vbl_device_user user;
    struct vbl_pool pool;
    struct vbl_list cqs, srqs, qps;
    struct vbl_list windows; /* These are not bound, and wait for the next export. */
    unsigned window_count, deep_qps;
    struct vbl_list leaders; /* Each peer has one. See qp/liveness.c. */
    struct vbl_list active;  /* These CQs had work lately and are polled. The rest are armed. */
    struct ibv_xrcd *xrc_domain;
    struct ibv_comp_channel *channel;
    struct vbl_io completions, events, notify;
    struct vbl_poller poller;
    struct vbl_task sweep;
    uint64_t doorbell_time; /* This is the shortest of the first few. */
    unsigned doorbells_timed;
    unsigned queue_size;    /* Its SRQs have so many entries, and its CQs at least so many. */
    int vector;             /* Its CQs interrupt on this. Loops take the vectors in turn. */
    struct vbl_cq *idle_cq; /* A queue pair that had its own CQ gets this when it is destroyed. */
};

/* Each loop that uses RDMA has one of these. */
struct vbl_rdma {
    struct vbl_extension extension;
    struct vbl_loop *loop;
    struct vbl_list nics;
    struct vbl_extension *cm; /* This is RDMA-CM's channel, once it is used. */
    struct vbl_alarm scan;
    uintptr_t devices; /* This is a digest of those that the last scan found. */
    void (*on_new_devices)(struct vbl_rdma *rdma); /* It may be NULL. */
    bool called_cm;                                /* librdmacm may have opened devices for us. */
    struct vbl_list lookups; /* These are oob/lookup.c's, and each starts with its node. */

    /* arena.c */
    struct vbl_list arenas;
    unsigned arena_count;
    bool arena_refused; /* The last could not be pinned, so none is tried until the next trim. */
    struct vbl_alarm arena_trim;
};

struct vbl_rdma *vbl_rdma_get(struct vbl_loop *loop, struct vbl_error *error);

/* Starts to scan for devices that are removed, in order to release them. */
void vbl_rdma_monitor_devices(struct vbl_rdma *rdma);

/* Returns the loop's nic for the device, which it makes if there is none, or NULL. */
struct vbl_nic *vbl_nic_get(struct vbl_loop *loop, struct ibv_device *listed,
                            const struct vbl_nic_ops *ops, struct vbl_error *error);

/* Fails every queue pair, and frees the nic once they have gone. */
void vbl_nic_fail(struct vbl_nic *nic);

/* Reserves room for `entries` completions in a CQ, and makes another CQ if all are full. */
struct vbl_cq *vbl_cq_reserve(struct vbl_nic *nic, unsigned entries, struct vbl_error *error);
/* Makes a CQ that nobody else gets. All of its `size` is reserved. */
struct vbl_cq *vbl_cq_new(struct vbl_nic *nic, unsigned entries, struct vbl_error *error);
void vbl_cq_unreserve(struct vbl_cq *cq, unsigned entries);

/* Handles every completion that is in the CQ now. */
void vbl_cq_poll_all(struct vbl_cq *cq);

static inline void vbl_complete(const struct ibv_wc *completion)
{
    struct vbl_handler *handler = (struct vbl_handler *)(uintptr_t)completion->wr_id;
    handler->complete(handler, completion);
}

/* Has the CQ polled, because completions are likely there. */
static inline void vbl_cq_touch(struct vbl_cq *cq)
{
    if (cq->touched)
        return;
    cq->touched = true;
    cq->empty_polls = 0;
    vbl_list_add(&cq->nic->active, &cq->active);
    vbl_poller_touch(cq->nic->loop, &cq->nic->poller);
}

/* Registers the region at its first use, until it or the device goes. Only for a raw peer does
 * it get remote rights. */
struct ibv_mr *vbl_pin(struct vbl_nic *nic, vbl_region *region, bool raw, struct vbl_error *error);

/* Returns a block of an arena, or NULL. */
struct vbl_block *vbl_nic_take_block(struct vbl_nic *nic);
void vbl_rdma_free_arenas(struct vbl_rdma *rdma);

static inline unsigned vbl_remote_access(int rights)
{
    return (rights & VBL_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0U) |
           (rights & VBL_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0U);
}
