/* A loopback is a queue pair that is connected to itself, on which a feature can be tried with no
 * peer and no packet on the wire. iWARP has none, as only RDMA-CM connects its queue pairs. */
#pragma once

#include "path/verbs/device/device.h"

#define VBL_LOOPBACK_DEPTH 16U

struct vbl_loopback {
    struct vbl_device *device;
    struct ibv_mr *region;
    /* Each has VBL_INLINE_MAX bytes of the region, which is in the device's page. */
    struct ibv_sge source, sink;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_srq *srq;   /* It may be NULL. */
    struct ibv_qp_cap cap; /* The device has returned this. */
    unsigned reads;        /* It has taken this depth. */
    struct ibv_ah_attr address;
    uint16_t pkey_index;
    bool connected;
    bool stopped; /* The next work needs another queue pair. */
    bool silent;  /* Work has timed out, so no more is tried. */
};

/* Makes its queue pair, with as much of `cap` as the device takes. Close it after a failure too. */
int vbl_loopback_open(struct vbl_loopback *loopback, struct vbl_device *device,
                      struct ibv_qp_cap cap, struct vbl_error *error);
void vbl_loopback_close(struct vbl_loopback *loopback);

/* From now on it receives through this SRQ, which it destroys when it is closed. */
void vbl_loopback_share(struct vbl_loopback *loopback, struct ibv_srq *srq);

/* Returns whether the device has an active port to connect it on. */
bool vbl_loopback_find_port(struct vbl_loopback *loopback);

/* Connects it if need be, posts the request `count` times and waits, for 10 ms at most. Then `size`
 * bytes of the source must be in the sink. Returns 0 or an errno: EREMOTEIO if the work completes
 * with an error of its own, and EBADMSG if the bytes are wrong. */
int vbl_loopback_run(struct vbl_loopback *loopback, struct ibv_send_wr request, unsigned count,
                     size_t size);
