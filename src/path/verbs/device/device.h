/* What a process's loops share of an RDMA device: its context and protection domain.
 * The context is our own, not RDMA-CM's, so a forked child or another library shares no events
 * with us, and it lasts exactly as long as we need it. */
#pragma once

#include <infiniband/verbs.h>

#include "base/address.h"
#include "base/loop.h"

struct vbl_device {
    struct vbl_list node;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    const char *name;
    bool iwarp, soft_iwarp;
    struct ibv_cq *filler;
    struct vbl_list users;
    /* For liveness: a byte that peers read, and one where our reads of theirs land. */
    uint8_t *page;
    struct ibv_mr *probe_target, *sink;
    struct ibv_sge sink_byte;
};

/* A loop's hold on a device. Any loop may read an event that concerns them all, so it sets
 * `broken` and rings the others through `notify_fd`. */
struct vbl_device_user {
    struct vbl_list node;
    struct vbl_device *device;
    int notify_fd;
    atomic_bool broken;
    atomic_uint ports_down; /* a bit for each that has gone down */
};

/* The qp_context of a queue pair points to this. Any loop's thread may read an event for it. */
struct vbl_qp_events {
    struct vbl_device_user *user; /* This is NULL unless the queue pair is on an SRQ. */
    atomic_bool stopped;
    void (*established)(struct vbl_qp_events *events); /* See struct vbl_manager. */
};

int vbl_device_get(struct ibv_device *listed, struct vbl_device_user *user,
                   struct vbl_error *error);
void vbl_device_put(struct vbl_device_user *user);

/* Handles and acknowledges the asynchronous events that are waiting. */
void vbl_device_events(struct vbl_device *device, struct vbl_loop *loop);

/* Why there is no device to be had at all; `number` is the failed call's errno. */
int vbl_no_device(struct vbl_error *error, int number);

/* The error for an address that no RDMA device has or reaches. */
int vbl_no_device_for(struct vbl_error *error, const union vbl_ip *ip);

/* After a failure to register memory, which would have made `size` bytes pinned in all. */
int vbl_cannot_pin(const char *device, size_t size, struct vbl_error *error);
/* Explains a failure to create `what`, which a card keeps in locked memory. */
int vbl_cannot_create(struct vbl_error *error, const char *what, const char *device);
size_t vbl_locked_memory_limit(void);
/* Returns `memory`, and sets the error if that is NULL. */
void *vbl_allocated(void *memory, struct vbl_error *error);

static inline int vbl_mtu_bytes(enum ibv_mtu mtu)
{
    return mtu ? 128 << mtu : 0;
}

void vbl_set_nonblocking(int fd);
