/* The loops of a process share one context and protection domain per device. The context is our
 * own, not RDMA-CM's, so a forked child or another library shares no events with us, and it lasts
 * exactly as long as we need it. */
#pragma once

#include <stdlib.h>

#include "base/address.h"
#include "base/loop.h"
#include "path/verbs/device/driver.h"

#define VBL_INLINE_MAX 256U
/* CQs and SRQs have at most so many entries. A card adds one, and rounds up to a power of two. */
#define VBL_MAX_QUEUE 4095U

enum vbl_feature_id {
    VBL_INLINE,
    VBL_GATHER, /* A SEND may have two parts. */
    VBL_SRQ,
    VBL_WINDOWS,
    VBL_XRC,
    VBL_READ_DEPTH,
    VBL_RELAXED,
    VBL_FEATURES
};

/* This is a struct vbl_feature_info with the errno that goes with its reason, or 0. */
struct vbl_feature {
    const char *reason;
    unsigned amount;
    int number;
};

struct vbl_device {
    struct vbl_list node;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    const char *name;
    struct vbl_driver driver; /* It is all zero for one that is not in the table. */
    struct vbl_feature features[VBL_FEATURES];
    bool iwarp, soft_iwarp, has_windows;
    int numa_node;
    atomic_uint next_vector;
    struct ibv_cq *filler;
    struct vbl_list users, pins;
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

/* Fails if the host has devices, but none with reliable connections. */
int vbl_check_any_reliable(struct vbl_error *error);

/* Fails unless XRC works on the device, which it opens for a moment if no loop has it. */
int vbl_check_xrc(struct ibv_device *listed, struct vbl_error *error);

/* Before Linux 5.12, a fork can take registered pages from under a device. This has libibverbs
 * prevent that, and returns false if anything in the process has been registered already. */
bool vbl_protect_forks(void);

/* pin.c. Ends the registrations of all regions, when no loop uses the device any more. */
void vbl_device_unpin(struct vbl_device *device);

/* features.c */
/* Sets the device's features. It fails only if the device can make no queue pair. */
int vbl_features_try(struct vbl_device *device, struct vbl_error *error);
/* Returns the next inline size to try, and at last 0. */
uint32_t vbl_smaller_inline(uint32_t size);
struct vbl_feature_text {
    char text[128];
} vbl_feature_text(const struct vbl_feature *feature);

/* Returns the access flag for memory in which no two writes need to keep their order. */
static inline unsigned vbl_relaxed(const struct vbl_device *device)
{
    return device->features[VBL_RELAXED].amount ? IBV_ACCESS_RELAXED_ORDERING : 0;
}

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
