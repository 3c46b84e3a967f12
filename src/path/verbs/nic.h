/* One loop's use of one device: completion queues and the buffer pool. */
#ifndef VBL_NIC_H
#define VBL_NIC_H

#include "path/verbs/pool.h"

struct vbl_cq {
    struct vbl_list node;
    struct ibv_cq *cq;
    unsigned size, reserved;
    bool armed;
};

struct vbl_nic {
    struct vbl_list node;
    struct vbl_loop *loop;
    struct vbl_device_user user;
    struct vbl_pool pool;
    struct vbl_list cqs, qps;
    struct ibv_comp_channel *channel;
    struct vbl_io completions, events, bell;
    struct vbl_poller poller;
    struct vbl_task sweep;
    uint32_t inline_size; /* the most that the device has not refused */
};

/* Finds the loop's nic for the device in `nics`, or makes it. */
struct vbl_nic *vbl_nic_get(struct vbl_loop *loop, struct vbl_list *nics,
                            struct ibv_context *context, struct vbl_error *error);
void vbl_nic_free(struct vbl_nic *nic);

/* Fails every queue pair, and frees the nic once they have gone. */
void vbl_nic_break(struct vbl_nic *nic);

/* A CQ with room for `entries` more completions, now reserved. */
struct vbl_cq *vbl_cq_reserve(struct vbl_nic *nic, unsigned entries, struct vbl_error *error);
void vbl_cq_unreserve(struct vbl_nic *nic, struct vbl_cq *cq, unsigned entries);

/* Handles every completion that is in the CQ now. */
void vbl_cq_drain(struct vbl_nic *nic, struct vbl_cq *cq);

#endif
