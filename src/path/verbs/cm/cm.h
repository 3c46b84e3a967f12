/* RDMA-CM is the first connection manager. rc.c and xrc/ build on what is declared here. */
#pragma once

#include "base/job.h"
#include "path/verbs/qp/qp.h"

/* XRC's private data starts with this. */
#define VBL_XRC_MAGIC "xrc"
#define VBL_IB_STALE 10 /* A reject with this reason takes our queue pair for an old one. */

/* An event is copied, so that it can be acknowledged before anything is done about it. */
struct vbl_cm_event {
    struct rdma_cm_id *id;
    enum rdma_cm_event_type type;
    int status;
    uint8_t data[UINT8_MAX];
    size_t size;
    uint8_t reads, responses;
};

/* The context of an id on a loop's channel points to this. */
struct vbl_cm_handler {
    void (*on_event)(struct vbl_cm_handler *handler, const struct vbl_cm_event *event);
};

/* Each loop has one RDMA-CM event channel, which passes each event to the handler of its id. */
struct vbl_cm_channel {
    struct vbl_extension extension;
    struct vbl_rdma *rdma;
    struct rdma_event_channel *events;
    struct vbl_io io;
    struct vbl_task task;
    /* These paths are closed but cannot be freed yet. That is done when the loop closes. */
    struct vbl_list closing;     /* The kernel is still connecting these. */
    struct vbl_list xrc_closing; /* The peers of these have yet to confirm the hang-up. */
    size_t xrc_closing_count;
    struct vbl_list xrc_ports;
    struct vbl_list queries; /* These routes wait for a helper thread, which is `querying`. */
    bool querying;
    struct vbl_list routes;     /* These have an event for their owners. */
    struct vbl_list beside_tcp; /* These listening sockets must move if an iWARP device comes. */
};

struct vbl_cm_path {
    struct vbl_qp qp;
    struct vbl_cm_handler handler;
    struct vbl_cm_channel *channel;
    struct rdma_cm_id *id;
    struct rdma_conn_param param;
    uint8_t ours[UINT8_MAX], theirs[UINT8_MAX]; /* These hold private data. */
    uint8_t max_reads, max_responses;           /* The dialler can live with so many. */
    uint8_t min_responses;                      /* On iWARP it may be unable to do with fewer. */
    bool dialled;
    bool by_hand; /* We take the queue pair through its states, and librdmacm does not know it. */

    /* Only a dial uses the rest. */
    union vbl_ip destination;
    int resolving_ms; /* The kernel has been given so much time so far. */
    struct vbl_job job;
    int job_errno;
    /* On iWARP a job calls rdma_connect. Until the answer, destroying the id would wait for it, and
     * the path has connect_blocks. */
    bool in_job;
    struct vbl_list node; /* It is on one of the channel's lists once it is closed. */
    struct vbl_alarm ping_alarm;
    struct rdma_cm_id *ping_ids[2];
    size_t ping_count;
};

/* RC and XRC are dialled and accepted in the same way, and differ in this. */
struct vbl_cm_scheme {
    const char *name;
    const char *other_magic; /* The other scheme's requests start with this. */
    const struct vbl_manager *manager;
    size_t path_size;                     /* The scheme's path starts with a vbl_cm_path. */
    void (*init)(struct vbl_cm_path *cm); /* It sets at least the handler. */
    /* Returns whether the request is this scheme's. */
    bool (*take_request)(struct vbl_cm_path *cm, const struct vbl_cm_event *request);
};

static inline bool vbl_cm_is_iwarp(const struct rdma_cm_id *id)
{
    return id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}

/* channel.c */
struct vbl_cm_channel *vbl_cm_channel_get(struct vbl_loop *loop, struct vbl_error *error);
/* `nic` may be NULL. */
void vbl_cm_device_removed(struct vbl_cm_channel *channel, struct vbl_nic *nic);

/* A listening socket uses these too, for an event channel of its own. */
struct rdma_event_channel *vbl_cm_open_events(struct vbl_error *error);
bool vbl_cm_next_event(struct rdma_event_channel *events, struct vbl_cm_event *event);
void vbl_cm_end_events(struct vbl_loop *loop, struct rdma_event_channel *events, struct vbl_io *io);

void vbl_cm_stop_ping(struct vbl_cm_path *cm);
void vbl_cm_migrate(struct vbl_qp *qp, struct vbl_loop *to);
void vbl_cm_close(struct vbl_qp *qp);
/* Sets the private data for a raw peer. */
void vbl_cm_set_private_data(struct vbl_cm_path *cm, struct vbl_span data);
/* Takes the peer's private data. Returns whether it is the kind of peer that we expect. */
bool vbl_cm_take_private_data(struct vbl_cm_path *cm, const struct vbl_cm_event *event);
/* Makes the queue pair and fills `param`, once the device is known. A failure is the path's. */
int vbl_cm_prepare(struct vbl_cm_path *cm);
/* Takes a queue pair that is `by_hand` to a state. Returns an errno, and sets errno too. */
int vbl_cm_modify_qp(struct vbl_cm_path *cm, enum ibv_qp_state state);
/* Sets an RDMA_OPTION_ID option of one byte, unless the value is 0. */
void vbl_cm_set_option(struct rdma_cm_id *id, int name, int value);
/* Returns a new path without an id, or NULL. */
struct vbl_cm_path *vbl_cm_new(const struct vbl_cm_scheme *scheme, struct vbl_cm_channel *channel,
                               const struct vbl_endpoint *end, struct vbl_error *error);

/* listen.c */
int vbl_cm_listen(const struct vbl_cm_scheme *scheme, struct vbl_loop *loop,
                  const struct vbl_endpoint *at, struct vbl_listen_socket **listening,
                  struct vbl_error *error);
void vbl_cm_answer(struct vbl_qp *qp, bool accept, struct vbl_span data);

/* dial.c */
int vbl_cm_dial(const struct vbl_cm_scheme *scheme, struct vbl_loop *loop,
                const struct vbl_endpoint *to, struct vbl_path **path, struct vbl_error *error);
/* Makes the path's id and starts to resolve. Returns whether it has. A failure is the path's. */
bool vbl_cm_resolve(struct vbl_cm_path *cm, const struct vbl_endpoint *to);
/* Handles the events of a dialled or an accepted path. XRC passes on those that it leaves. */
void vbl_cm_on_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event);
/* Starts to time the peer's silence, once the request has left. */
void vbl_cm_start_ping(struct vbl_cm_path *cm);

/* route.c */
/* Works like rdma_resolve_route on one of the path's ids, but never blocks, and asks again while
 * the path has time. */
int vbl_cm_resolve_route(struct vbl_cm_path *cm, struct rdma_cm_id *id);
void vbl_cm_settle_routes(struct vbl_cm_channel *channel);
/* Destroys the id, if there is one, as soon as no helper thread has it. */
void vbl_cm_drop_id(struct rdma_cm_id **held);
