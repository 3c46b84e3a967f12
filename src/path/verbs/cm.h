/* RDMA-CM, the first connection manager. */
#ifndef VBL_CM_H
#define VBL_CM_H

#include <rdma/rdma_cma.h>

#include "base/job.h"
#include "path/verbs/qp.h"

/* A loop's RDMA state. */
struct vbl_rdma {
    struct vbl_resident resident;
    struct vbl_loop *loop;
    struct vbl_list nics;
    struct vbl_list limbo; /* closed paths that the kernel is still connecting */
    struct rdma_event_channel *channel;
    struct vbl_io io;
    struct vbl_task task;
};

struct vbl_cm_path {
    struct vbl_qp qp;
    struct vbl_rdma *rdma;
    struct rdma_cm_id *id;
    struct vbl_options options;
    struct rdma_conn_param param;
    uint8_t greeting[VBL_QP_GREETING_SIZE];

    /* Dialling. */
    struct vbl_job job;
    int job_errno;
    bool in_job, closed;
    bool unanswered;      /* on iWARP, destroying the id would wait for the answer */
    struct vbl_list node; /* in limbo */
    struct vbl_alarm silence;
    struct rdma_cm_id *knock[2];
    size_t knocks;
};

/* An event, copied so that it can be acknowledged before anything is done about it. */
struct vbl_cm_event {
    struct rdma_cm_id *id;
    enum rdma_cm_event_type type;
    int status;
    uint8_t data[UINT8_MAX];
    size_t size;
};

struct vbl_rdma *vbl_rdma_get(struct vbl_loop *loop, struct vbl_error *error);
struct rdma_event_channel *vbl_cm_channel(struct vbl_error *error);
bool vbl_cm_next_event(struct rdma_event_channel *channel, struct vbl_cm_event *event);

struct vbl_cm_path *vbl_cm_path_new(struct vbl_rdma *rdma, const struct vbl_options *options);
/* With the device known: makes the queue pair and fills `param`. A failure is the path's. */
int vbl_cm_prepare(struct vbl_cm_path *cm);
void vbl_cm_set_tos(struct rdma_cm_id *id, const struct vbl_options *options);
void vbl_cm_close(struct vbl_qp *qp);

/* cm_dial.c */
void vbl_cm_dial_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event);
void vbl_cm_stop_knocking(struct vbl_cm_path *cm);

/* The error for an address that no RDMA device has or reaches. */
int vbl_cm_no_device_for(struct vbl_error *error, const union vbl_ip *ip);

#endif
