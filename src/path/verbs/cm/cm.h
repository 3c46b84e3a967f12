/* RDMA-CM, the first connection manager. */
#pragma once

#include <rdma/rdma_cma.h>

#include "base/job.h"
#include "path/verbs/qp/qp.h"

/* What XRC's private data starts with. */
#define VBL_XRC_MAGIC "xrc"

struct vbl_cm_event;

/* The context of an id on a loop's channel. */
struct vbl_cm_ear {
    void (*hear)(struct vbl_cm_ear *ear, const struct vbl_cm_event *event);
};

/* A loop's event channel. */
struct vbl_cm {
    struct vbl_extension extension;
    struct vbl_rdma *rdma;
    struct vbl_list limbo; /* closed paths that the kernel is still connecting */
    struct rdma_event_channel *channel;
    struct vbl_io io;
    struct vbl_task task;
    struct vbl_list xrc_ports, lingering; /* the latter are XRC paths that are closed */
    size_t lingering_count;
};

struct vbl_cm_path {
    struct vbl_qp qp;
    struct vbl_cm_ear ear;
    struct vbl_cm *home;
    struct rdma_cm_id *id;
    struct rdma_conn_param param;
    uint8_t ours[UINT8_MAX], theirs[UINT8_MAX]; /* private data */
    uint8_t most_reads, most_responses;         /* that the dialler can live with */
    bool dialled;
    bool by_hand; /* we take the queue pair through its states, and librdmacm does not know it */

    /* Dialling. */
    union vbl_ip sought;
    int resolving_ms; /* given to the kernel so far */
    struct vbl_job job;
    int job_errno;
    bool in_job, closed;
    bool unanswered;      /* on iWARP, destroying the id would wait for the answer */
    struct vbl_list node; /* in limbo, or lingering */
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
    uint8_t reads, responses, retries;
};

/* RC and XRC are dialled, and come in at a door, in the same way. */
struct vbl_cm_scheme {
    const char *name;
    struct vbl_cm_path *(*new_path)(struct vbl_cm *home, const struct vbl_endpoint *end);
    /* Returns whether the request is this scheme's. */
    bool (*take_request)(struct vbl_cm_path *cm, const struct vbl_cm_event *request);
};

extern const struct vbl_cm_scheme vbl_rc_scheme;

struct vbl_cm *vbl_cm_get(struct vbl_loop *loop, struct vbl_error *error);
struct rdma_event_channel *vbl_cm_channel(struct vbl_error *error);
bool vbl_cm_next_event(struct rdma_event_channel *channel, struct vbl_cm_event *event);

void vbl_cm_channel_close(struct vbl_loop *loop, struct rdma_event_channel *channel,
                          struct vbl_io *io);

/* `nic` may be NULL. */
void vbl_cm_device_removed(struct vbl_cm *home, struct vbl_nic *nic);

void vbl_cm_path_init(struct vbl_cm_path *cm, struct vbl_cm *home,
                      const struct vbl_manager *manager, const struct vbl_endpoint *end);
/* A path's usual ear. */
void vbl_cm_hear(struct vbl_cm_ear *ear, const struct vbl_cm_event *event);
void vbl_cm_move(struct vbl_qp *qp, struct vbl_loop *to);
/* Sets the private data for a raw peer. */
void vbl_cm_set_note(struct vbl_cm_path *cm, struct vbl_span note);
/* Takes the peer's private data. Returns whether it is the kind of peer that we expect. */
bool vbl_cm_take_note(struct vbl_cm_path *cm, const struct vbl_cm_event *event);
/* With the device known: makes the queue pair and fills `param`. A failure is the path's. */
int vbl_cm_prepare(struct vbl_cm_path *cm);
/* Takes a queue pair that is `by_hand` to a state. Fails with -1 and errno. */
int vbl_cm_modify_qp(struct vbl_cm_path *cm, struct ibv_qp *verbs, enum ibv_qp_state state);
void vbl_cm_set_tos(struct rdma_cm_id *id, const struct vbl_options *options);
void vbl_cm_set_ack_timeout(struct vbl_cm_path *cm);
void vbl_cm_close(struct vbl_qp *qp);

/* cm_listen.c */
int vbl_cm_listen(const struct vbl_cm_scheme *scheme, struct vbl_loop *loop,
                  const struct vbl_endpoint *at, struct vbl_listen_socket **listening,
                  struct vbl_error *error);
void vbl_cm_answer(struct vbl_qp *qp, bool accept, struct vbl_span data);

/* cm_dial.c */
int vbl_cm_dial(const struct vbl_cm_scheme *scheme, struct vbl_loop *loop,
                const struct vbl_endpoint *to, struct vbl_path **path, struct vbl_error *error);
/* Makes the path's id and starts to resolve. Returns whether it has; a failure is the path's. */
bool vbl_cm_resolve(struct vbl_cm_path *cm, const struct vbl_endpoint *to);
/* The request has left. */
void vbl_cm_await_answer(struct vbl_cm_path *cm);
void vbl_cm_dial_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event);
void vbl_cm_stop_knocking(struct vbl_cm_path *cm);

/* xrc_close.c: the loop is closing. Waits a moment for peers to confirm their hang-ups. */
void vbl_xrc_finish_all(struct vbl_cm *home);
