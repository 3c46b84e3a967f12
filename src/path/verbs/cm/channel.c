#include "path/verbs/cm/channel.h"

#include <stdlib.h>

#define EVENTS_PER_TURN 64

struct rdma_event_channel *vbl_cm_open_events(struct vbl_error *error)
{
    struct rdma_event_channel *events = rdma_create_event_channel();
    if (events)
        vbl_set_nonblocking(events->fd);
    else
        vbl_no_device(error, errno);
    return events;
}

bool vbl_cm_next_event(struct rdma_event_channel *events, struct vbl_cm_event *event)
{
    struct rdma_cm_event *theirs;
    if (rdma_get_cm_event(events, &theirs))
        return false;
    event->id = theirs->id;
    event->type = theirs->event;
    event->status = theirs->status;
    event->reads = theirs->param.conn.initiator_depth;
    event->responses = theirs->param.conn.responder_resources;
    event->retries = theirs->param.conn.retry_count;
    event->size = theirs->param.conn.private_data ? theirs->param.conn.private_data_len : 0;
    vbl_copy(event->data, theirs->param.conn.private_data, event->size);
    rdma_ack_cm_event(theirs);
    return true;
}

void vbl_cm_close_events(struct vbl_loop *loop, struct rdma_event_channel *events,
                         struct vbl_io *io)
{
    vbl_io_stop(loop, io);
    vbl_disown(events->fd);
    rdma_destroy_event_channel(events);
}

void vbl_cm_device_removed(struct vbl_cm_channel *channel, struct vbl_nic *nic)
{
    /* The removal waits until we have closed the device, so the next scan comes soon. */
    vbl_alarm_in(channel->rdma->loop, &channel->rdma->scan, 100 * VBL_MS);
    if (nic)
        vbl_nic_fail(nic);
}

static void read_events(struct vbl_task *task)
{
    struct vbl_cm_channel *channel = CONTAINER_OF(task, struct vbl_cm_channel, task);
    struct vbl_cm_event event;
    for (int i = 0; i < EVENTS_PER_TURN && vbl_cm_next_event(channel->events, &event); i++) {
        struct vbl_cm_handler *handler = event.id->context;
        handler->on_event(handler, &event);
    }
}

static void ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_cm_channel *channel = CONTAINER_OF(io, struct vbl_cm_channel, io);
    vbl_schedule(channel->rdma->loop, &channel->task);
}

static void destroy(struct vbl_extension *extension)
{
    struct vbl_cm_channel *channel = (struct vbl_cm_channel *)extension;
    if (channel->xrc_closing.finish)
        channel->xrc_closing.finish(channel);
    if (channel->closing.finish)
        channel->closing.finish(channel);
    vbl_cm_close_events(channel->rdma->loop, channel->events, &channel->io);
    free(channel);
}

struct vbl_cm_channel *vbl_cm_channel_get(struct vbl_loop *loop, struct vbl_error *error)
{
    struct vbl_rdma *rdma = vbl_rdma_get(loop, error);
    if (!rdma || rdma->cm)
        return rdma ? (struct vbl_cm_channel *)rdma->cm : NULL;
    struct rdma_event_channel *events = vbl_cm_open_events(error);
    if (!events)
        return NULL;
    struct vbl_cm_channel *channel = malloc(sizeof *channel);
    if (channel)
        *channel = (struct vbl_cm_channel){.extension.destroy = destroy,
                                           .rdma = rdma,
                                           .events = events,
                                           .io = {.fd = events->fd, .ready = ready},
                                           .task.run = read_events};
    if (!channel || vbl_io_adopt(loop, &channel->io, EPOLLIN)) {
        vbl_error_errno(error, "watch the RDMA connection manager");
        rdma_destroy_event_channel(events);
        free(channel);
        return NULL;
    }
    vbl_list_init(&channel->closing.paths);
    vbl_list_init(&channel->xrc_ports);
    vbl_list_init(&channel->xrc_closing.paths);
    vbl_rdma_monitor_devices(rdma);
    rdma->cm = &channel->extension;
    return channel;
}
