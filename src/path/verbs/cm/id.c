/* What dialled and accepted RDMA-CM paths share: the event channel, and their life once made. */
#include "path/verbs/cm/cm.h"

#include <stdlib.h>

#include "path/verbs/raw/raw.h"

#define EVENTS_PER_TURN 64
/* The room for private data on RoCE and InfiniBand. iWARP has more. */
#define REQUEST_FIELD 56
#define REPLY_FIELD 196

struct rdma_event_channel *vbl_cm_channel(struct vbl_error *error)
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

/* Only now can it receive. A native one speaks first in any case, and so must any on iWARP. */
static void dialler_is_ready(struct vbl_qp *qp)
{
    qp->may_send |= vbl_path_is_up(&qp->path) && qp->path.raw && !qp->nic->user.device->iwarp;
    vbl_path_notify(&qp->path);
}

void vbl_cm_device_removed(struct vbl_cm *home, struct vbl_nic *nic)
{
    /* Its removal is waiting for us. */
    vbl_alarm_in(home->rdma->loop, &home->rdma->census, 100 * VBL_MS);
    if (nic)
        vbl_nic_break(nic);
}

void vbl_cm_hear(struct vbl_cm_ear *ear, const struct vbl_cm_event *event)
{
    struct vbl_cm_path *cm = CONTAINER_OF(ear, struct vbl_cm_path, ear);
    struct vbl_path *path = &cm->qp.path;
    if (event->id == cm->id && event->type != RDMA_CM_EVENT_ADDR_CHANGE)
        cm->unanswered = false;
    if (cm->closed) {
        vbl_cm_close(&cm->qp);
        return;
    }
    switch (event->type) {
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        vbl_path_fail(path, -ENODEV, "the RDMA device %s was removed", path->info.device);
        vbl_cm_device_removed(cm->home, cm->qp.nic);
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
        vbl_path_fail_errno(path, ECONNRESET);
        break;
    case RDMA_CM_EVENT_ADDR_CHANGE: /* a hint: if the path is gone, transfers will fail */
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        break;
    default:
        if (path->error.code)
            break;
        if (!vbl_path_is_up(path) && path->state != VBL_PATH_REQUESTED)
            vbl_cm_dial_event(cm, event);
        else if (event->type != RDMA_CM_EVENT_ESTABLISHED)
            vbl_path_fail(path, path->raw ? -ECONNABORTED : -ECONNRESET,
                          "the RDMA connection with %s broke off: %s", path->info.remote,
                          rdma_event_str(event->type));
        else
            dialler_is_ready(&cm->qp);
    }
}

static void read_events(struct vbl_task *task)
{
    struct vbl_cm *home = CONTAINER_OF(task, struct vbl_cm, task);
    struct vbl_cm_event event;
    for (int i = 0; i < EVENTS_PER_TURN && vbl_cm_next_event(home->channel, &event); i++) {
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

void vbl_cm_channel_close(struct vbl_loop *loop, struct rdma_event_channel *channel,
                          struct vbl_io *io)
{
    vbl_io_stop(loop, io);
    vbl_disown(channel->fd);
    rdma_destroy_event_channel(channel);
}

static void destroy(struct vbl_extension *extension)
{
    struct vbl_cm *home = (struct vbl_cm *)extension;
    vbl_xrc_finish_all(home);
    VBL_EACH (cm, struct vbl_cm_path, &home->limbo, node) {
        cm->unanswered = false;
        vbl_cm_close(&cm->qp);
    }
    vbl_cm_channel_close(home->rdma->loop, home->channel, &home->io);
    free(home);
}

struct vbl_cm *vbl_cm_get(struct vbl_loop *loop, struct vbl_error *error)
{
    struct vbl_rdma *rdma = vbl_rdma_get(loop, error);
    if (!rdma || rdma->cm)
        return rdma ? (struct vbl_cm *)rdma->cm : NULL;
    struct rdma_event_channel *channel = vbl_cm_channel(error);
    if (!channel)
        return NULL;
    struct vbl_cm *home = malloc(sizeof *home);
    if (home)
        *home = (struct vbl_cm){.extension.destroy = destroy,
                                .rdma = rdma,
                                .channel = channel,
                                .io = {.fd = channel->fd, .ready = ready},
                                .task.run = read_events};
    if (!home || vbl_io_adopt(loop, &home->io, EPOLLIN)) {
        vbl_error_errno(error, "watch the RDMA connection manager");
        rdma_destroy_event_channel(channel);
        free(home);
        return NULL;
    }
    vbl_list_init(&home->limbo);
    vbl_list_init(&home->xrc_ports);
    vbl_list_init(&home->lingering);
    vbl_rdma_watch_devices(rdma);
    rdma->cm = &home->extension;
    return home;
}

/* On its way the id has a channel of its own, so that neither loop reads its events. */
void vbl_cm_move(struct vbl_qp *qp, struct vbl_loop *to)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    struct vbl_error error;
    cm->home = to ? vbl_cm_get(to, &error) : NULL;
    if (!cm->id || (to && cm->home && !rdma_migrate_id(cm->id, cm->home->channel)) ||
        (!to && !rdma_migrate_id(cm->id, NULL)))
        return;
    vbl_error_errno(&qp->path.error, "hand an RDMA connection to another loop");
    rdma_destroy_id(cm->id);
    cm->id = NULL;
}

int vbl_cm_modify_qp(struct vbl_cm_path *cm, struct ibv_qp *verbs, enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    if (rdma_init_qp_attr(cm->id, &attributes, &mask))
        return -1;
    attributes.max_dest_rd_atomic = cm->param.responder_resources;
    attributes.max_rd_atomic = cm->param.initiator_depth;
    attributes.retry_cnt = cm->param.retry_count;
    errno = ibv_modify_qp(verbs, &attributes, mask);
    return errno ? -1 : 0;
}

static int create_by_hand(struct vbl_cm_path *cm, struct ibv_qp_init_attr *attributes)
{
    struct ibv_qp *made = ibv_create_qp(cm->qp.nic->user.device->pd, attributes);
    if (!made)
        return -1;
    if (vbl_cm_modify_qp(cm, made, IBV_QPS_INIT)) {
        int number = errno;
        ibv_destroy_qp(made);
        errno = number;
        return -1;
    }
    cm->qp.verbs = made;
    cm->param.qp_num = made->qp_num;
    return 0;
}

static int create_qp(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    struct rdma_cm_id *id = cm->id;
    if (cm->by_hand)
        return create_by_hand(cm, attributes);
    /* librdmacm makes it in the id's context, which must be the protection domain's. */
    struct ibv_context *theirs = id->verbs;
    id->verbs = qp->nic->user.device->context;
    int result = rdma_create_qp(id, qp->nic->user.device->pd, attributes);
    id->verbs = theirs;
    qp->verbs = result ? NULL : id->qp;
    return result;
}

static void destroy_qp(struct vbl_qp *qp)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    if (vbl_path_is_up(&qp->path)) {
        rdma_disconnect(cm->id);
        vbl_qp_quiesce(qp);
    }
    if (cm->by_hand)
        ibv_destroy_qp(qp->verbs);
    else
        rdma_destroy_qp(cm->id);
}

static void data_came_first(struct vbl_qp *qp)
{
    rdma_notify(((struct vbl_cm_path *)qp)->id, IBV_EVENT_COMM_EST);
}

void vbl_cm_close(struct vbl_qp *qp)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    cm->closed = true;
    vbl_cm_stop_knocking(cm);
    if (vbl_listed(&cm->node))
        cm->home->rdma->extension.slow--;
    vbl_list_remove(&cm->node);
    if (cm->in_job || cm->unanswered) {
        vbl_list_add(&cm->home->limbo, &cm->node);
        cm->home->rdma->extension.slow++;
        return;
    }
    vbl_qp_close(qp);
    if (cm->id)
        rdma_destroy_id(cm->id);
    free(cm);
}

static const struct vbl_manager rc_manager = {
    .name = "rdma-cm",
    .create = create_qp,
    .destroy = destroy_qp,
    .data_came_first = data_came_first,
    .close = vbl_cm_close,
    .answer = vbl_cm_answer,
    .move = vbl_cm_move,
};

void vbl_cm_path_init(struct vbl_cm_path *cm, struct vbl_cm *home,
                      const struct vbl_manager *manager, const struct vbl_endpoint *end)
{
    vbl_qp_init(&cm->qp, home->rdma->loop, manager, end);
    cm->ear.hear = vbl_cm_hear;
    cm->home = home;
    cm->most_reads = cm->most_responses = UINT8_MAX;
    vbl_cm_set_note(cm, end->private_data);
}

static struct vbl_cm_path *new_path(struct vbl_cm *home, const struct vbl_endpoint *end)
{
    struct vbl_cm_path *cm = calloc(1, sizeof *cm);
    if (cm)
        vbl_cm_path_init(cm, home, &rc_manager, end);
    return cm;
}

const struct vbl_cm_scheme vbl_rc_scheme = {"rdma://", new_path, vbl_cm_take_note};

void vbl_cm_set_note(struct vbl_cm_path *cm, struct vbl_span note)
{
    cm->param.private_data_len = (uint8_t)VBL_MIN(note.size, sizeof cm->ours);
    vbl_copy(cm->ours, note.data, cm->param.private_data_len);
}

bool vbl_cm_take_note(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    if (!cm->qp.path.raw)
        return vbl_qp_read_greeting(&cm->qp, event->data, event->size);
    size_t size = event->size;
    memcpy(cm->theirs, event->data, size);
    /* A reply has a greeting only if our request had. */
    if (!cm->dialled || cm->qp.raw->board)
        size = vbl_raw_read_greeting(&cm->qp, cm->theirs, size,
                                     cm->dialled ? REPLY_FIELD : REQUEST_FIELD);
    bool pads = cm->id->verbs->device->transport_type != IBV_TRANSPORT_IWARP;
    cm->qp.path.private_data = (struct vbl_span){cm->theirs, pads ? event->size : size};
    return true;
}

static void set_option(struct rdma_cm_id *id, int name, int value)
{
    uint8_t byte = (uint8_t)value;
    /* iWARP refuses what it has no use for. */
    if (value)
        (void)rdma_set_option(id, RDMA_OPTION_ID, name, &byte, sizeof byte);
}

void vbl_cm_set_tos(struct rdma_cm_id *id, const struct vbl_options *options)
{
    set_option(id, RDMA_OPTION_ID_TOS, options->tos);
}

void vbl_cm_set_ack_timeout(struct vbl_cm_path *cm)
{
    set_option(cm->id, RDMA_OPTION_ID_ACK_TIMEOUT, cm->qp.options.rdma_ack_timeout);
}

int vbl_cm_prepare(struct vbl_cm_path *cm)
{
    struct vbl_qp *qp = &cm->qp;
    const struct vbl_options *options = &qp->options;
    vbl_path_set_ips(&qp->path, rdma_get_local_addr(cm->id), rdma_get_peer_addr(cm->id));
    vbl_cm_set_ack_timeout(cm);
    qp->port = cm->id->port_num;
    if (vbl_qp_open(qp, cm->id->verbs->device))
        return qp->path.error.code;
    if (!qp->path.raw) {
        vbl_qp_write_greeting(qp, cm->ours);
        cm->param.private_data_len = VBL_QP_GREETING_SIZE;
    }
    const struct ibv_device_attr *limits = &qp->nic->user.device->limits;
    cm->param.initiator_depth = (uint8_t)VBL_MIN(VBL_MIN(options->rdma_read_depth, cm->most_reads),
                                                 limits->max_qp_init_rd_atom);
    cm->param.responder_resources = (uint8_t)VBL_MIN(
        VBL_MIN(options->rdma_responder_depth, cm->most_responses), limits->max_qp_rd_atom);
    qp->path.may_read &= cm->param.initiator_depth > 0;
    cm->param.retry_count = (uint8_t)options->rdma_retries;
    cm->param.rnr_retry_count = (uint8_t)options->rdma_rnr_retries;
    /* A dial that has data of its own is left as it is: its peer may check the length. */
    bool greets = cm->dialled ? !cm->param.private_data_len : vbl_raw_peer_is_verbline(qp);
    if (qp->path.raw && greets &&
        vbl_raw_write_greeting(qp, cm->ours, &cm->param.private_data_len,
                               cm->dialled ? REQUEST_FIELD : REPLY_FIELD,
                               cm->param.responder_resources > 0))
        return qp->path.error.code;
    cm->param.private_data = cm->param.private_data_len ? cm->ours : NULL;
    return 0;
}
