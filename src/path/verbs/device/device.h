/* The loops of a process share one context and protection domain per device. The context is our
 * own, not RDMA-CM's, so a forked child or another library shares no events with us, and it lasts
 * exactly as long as we need it. */
#pragma once

#include <stdlib.h>

#include "base/address.h"
#include "base/loop.h"
#include "path/verbs/device/loader.h"

struct vbl_device {
    struct vbl_list node;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    const char *name;
    bool iwarp, soft_iwarp, has_windows;
    struct ibv_cq *filler;
    struct vbl_list users;
    /* Peers probe one byte of this page, and our probes of theirs land in another. */
    uint8_t *page;
    struct ibv_mr *probe_target, *sink;
    struct ibv_sge sink_byte;
};

/* Each loop that uses a device has one of these. Any loop may read an event that concerns them all,
 * so it sets `broken` and wakes the others through `notify_fd`. */
struct vbl_device_user {
    struct vbl_list node;
    struct vbl_device *device;
    int notify_fd;
    atomic_bool broken;
    atomic_uint ports_down; /* It has a bit for each port that has gone down. */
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

/* Explains why there is no device at all. `number` is the failed call's errno. */
int vbl_no_device(struct vbl_error *error, int number);

/* Sets the error for an address that no RDMA device has or reaches. */
int vbl_no_device_for(struct vbl_error *error, const union vbl_ip *ip);

/* Explains a failure to register memory, which would have made `size` bytes pinned in all. */
int vbl_cannot_pin(const char *device, size_t size, struct vbl_error *error);
/* Explains a failure to create `what`, which a card keeps in locked memory. */
int vbl_cannot_create(struct vbl_error *error, const char *what, const char *device);
size_t vbl_locked_memory_limit(void);

/* Returns `memory`, and sets the error if that is NULL. */
static inline void *vbl_allocated(void *memory, struct vbl_error *error)
{
    if (!memory)
        vbl_error_set(error, -ENOMEM, "out of memory");
    return memory;
}

static inline int vbl_mtu_bytes(enum ibv_mtu mtu)
{
    return mtu ? 128 << mtu : 0;
}

void vbl_set_nonblocking(int fd);
