/* Each loop has one RDMA-CM event channel, which passes each event to the handler of its id. */
#pragma once

#include <rdma/rdma_cma.h>

#include "path/verbs/device/nic.h"

/* An event is copied, so that it can be acknowledged before anything is done about it. */
struct vbl_cm_event {
    struct rdma_cm_id *id;
    enum rdma_cm_event_type type;
    int status;
    uint8_t data[UINT8_MAX];
    size_t size;
    uint8_t reads, responses, retries;
};

/* The context of an id on a loop's channel points to this. */
struct vbl_cm_handler {
    void (*on_event)(struct vbl_cm_handler *handler, const struct vbl_cm_event *event);
};

struct vbl_cm_channel;

/* These paths are closed but cannot be freed yet. `finish` frees them when the loop closes. */
struct vbl_cm_closing {
    struct vbl_list paths;
    void (*finish)(struct vbl_cm_channel *channel);
};

struct vbl_cm_channel {
    struct vbl_extension extension;
    struct vbl_rdma *rdma;
    struct rdma_event_channel *events;
    struct vbl_io io;
    struct vbl_task task;
    struct vbl_cm_closing closing;     /* The kernel is still connecting these. */
    struct vbl_cm_closing xrc_closing; /* The peers of these have yet to confirm the hang-up. */
    size_t xrc_closing_count;
    struct vbl_list xrc_ports;
};

struct vbl_cm_channel *vbl_cm_channel_get(struct vbl_loop *loop, struct vbl_error *error);
/* `nic` may be NULL. */
void vbl_cm_device_removed(struct vbl_cm_channel *channel, struct vbl_nic *nic);

/* A listening socket uses these too, for an event channel of its own. */
struct rdma_event_channel *vbl_cm_open_events(struct vbl_error *error);
bool vbl_cm_next_event(struct rdma_event_channel *events, struct vbl_cm_event *event);
void vbl_cm_close_events(struct vbl_loop *loop, struct rdma_event_channel *events,
                         struct vbl_io *io);

static inline void vbl_cm_drop_id(struct rdma_cm_id **id)
{
    if (*id)
        rdma_destroy_id(*id);
    *id = NULL;
}
