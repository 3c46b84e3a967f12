#include "path/verbs/cm/channel.h"

#include <stdlib.h>

#define EVENTS_PER_TURN 64

struct rdma_event_channel *vbl_cm_open_events(struct vbl_error *error)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    if (channel)
        vbl_set_nonblocking(channel->fd);
    else
        vbl_no_device(error, errno);
    return channel;
}

bool vbl_cm_next_event(struct rdma_event_channel *channel, struct vbl_cm_event *event)
{
    struct rdma_cm_event *theirs;
    if (rdma_get_cm_event(channel, &theirs))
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

void vbl_cm_close_events(struct vbl_loop *loop, struct rdma_event_channel *channel,
                         struct vbl_io *io)
{
    vbl_io_stop(loop, io);
    vbl_disown(channel->fd);
    rdma_destroy_event_channel(channel);
}

void vbl_cm_device_removed(struct vbl_cm *home, struct vbl_nic *nic)
{
    /* Its removal is waiting for us. */
    vbl_alarm_in(home->rdma->loop, &home->rdma->census, 100 * VBL_MS);
    if (nic)
        vbl_nic_break(nic);
}

static void read_events(struct vbl_task *task)
{
    struct vbl_cm *home = CONTAINER_OF(task, struct vbl_cm, task);
    struct vbl_cm_event event;
    for (int i = 0; i < EVENTS_PER_TURN && vbl_cm_next_event(home->events, &event); i++) {
        struct vbl_cm_ear *ear = event.id->context;
        ear->hear(ear, &event);
    }
}

static void ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_cm *home = CONTAINER_OF(io, struct vbl_cm, io);
    vbl_schedule(home->rdma->loop, &home->task);
}

static void destroy(struct vbl_extension *extension)
{
    struct vbl_cm *home = (struct vbl_cm *)extension;
    if (home->xrc_closing.finish)
        home->xrc_closing.finish(home);
    if (home->closing.finish)
        home->closing.finish(home);
    vbl_cm_close_events(home->rdma->loop, home->events, &home->io);
    free(home);
}

struct vbl_cm *vbl_cm_get(struct vbl_loop *loop, struct vbl_error *error)
{
    struct vbl_rdma *rdma = vbl_rdma_get(loop, error);
    if (!rdma || rdma->cm)
        return rdma ? (struct vbl_cm *)rdma->cm : NULL;
    struct rdma_event_channel *channel = vbl_cm_open_events(error);
    if (!channel)
        return NULL;
    struct vbl_cm *home = malloc(sizeof *home);
    if (home)
        *home = (struct vbl_cm){.extension.destroy = destroy,
                                .rdma = rdma,
                                .events = channel,
                                .io = {.fd = channel->fd, .ready = ready},
                                .task.run = read_events};
    if (!home || vbl_io_adopt(loop, &home->io, EPOLLIN)) {
        vbl_error_errno(error, "watch the RDMA connection manager");
        rdma_destroy_event_channel(channel);
        free(home);
        return NULL;
    }
    vbl_list_init(&home->closing.paths);
    vbl_list_init(&home->xrc_ports);
    vbl_list_init(&home->xrc_closing.paths);
    vbl_rdma_watch_devices(rdma);
    rdma->cm = &home->extension;
    return home;
}
