#pragma once

#include <verbline/verbline.h>

/* A batch holds the events of the current vbl_wait, or of the last one. */
struct vbl_batch {
    struct vbl_event *events;
    int count, max;
    uint64_t serial; /* It counts the waits, and is never 0. */
    int poller_max;  /* A poller may fill the batch up to here. At other times this is 0. */
};

static inline bool vbl_batch_full(const struct vbl_batch *batch)
{
    return batch->count == batch->max;
}

/* Appends an event. A task always starts with room for at least one. */
static inline struct vbl_event *vbl_emit(struct vbl_batch *batch, enum vbl_event_type type,
                                         vbl_conn *conn, void *user)
{
    struct vbl_event *event = &batch->events[batch->count++];
    *event = (struct vbl_event){.type = type, .conn = conn, .user = user};
    return event;
}
