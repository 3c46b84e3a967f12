/* What a process's loops share of an RDMA device: its context and protection domain. */
#ifndef VBL_DEVICE_H
#define VBL_DEVICE_H

#include <infiniband/verbs.h>

#include "base/loop.h"

struct vbl_device {
    struct vbl_list node;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    const char *name;
    bool iwarp;
    struct vbl_list users;
};

/* A loop's hold on a device. Any loop may read an event that concerns them all, so it sets
 * `broken` and rings the others through `bell_fd`. */
struct vbl_device_user {
    struct vbl_list node;
    struct vbl_device *device;
    int bell_fd;
    atomic_bool broken;
};

int vbl_device_get(struct ibv_context *context, struct vbl_device_user *user,
                   struct vbl_error *error);
void vbl_device_put(struct vbl_device_user *user);

/* Handles and acknowledges the asynchronous events that are waiting. */
void vbl_device_events(struct vbl_device *device, struct vbl_loop *loop);

/* Why there is no device to be had at all; `number` is the failed call's errno. */
int vbl_no_device(struct vbl_error *error, int number);

void vbl_set_nonblocking(int fd);

#endif
