/* The raw schemes are tested on the targets whose managers they use. */
#ifndef RAW_RDMA_H
#define RAW_RDMA_H

#include "rig.h"

enum {
    ON_RAW_CM = ON_RDMA & UNKEYED,
    ON_RAW_OOB = ON_OOB & UNKEYED,
    ON_RAW = ON_RAW_CM | ON_RAW_OOB,
};

/* For the rest of the test, the target's scheme is its raw one. */
static inline void go_raw(void)
{
    target.scheme = target.bit == ON_OOB ? "rdma-oob+raw://" : "rdma+raw://";
}

static inline void connect_raw(const struct vbl_options *dialling,
                               const struct vbl_options *listening)
{
    go_raw();
    connect_with(dialling, listening);
}

static inline bool on_iwarp(void)
{
    return access("/sys/class/infiniband/siw0", F_OK) == 0;
}

#endif
