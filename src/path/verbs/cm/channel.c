/* This file has what dialled and accepted paths share: the channel, an id and private data. */
#include "path/verbs/cm/cm.h"
#include "path/verbs/raw/raw.h"

#define EVENTS_PER_TURN 64
/* RoCE and InfiniBand have so much room for private data. iWARP has more. */
#define REQUEST_FIELD 56
#define REPLY_FIELD 196
/* On iWARP, a request has the dialler's two READ depths after its greeting. */
enum { READS_AT = VBL_QP_GREETING_SIZE, RESPONSES_AT, IWARP_REQUEST_SIZE };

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
    event->size = theirs->param.conn.private_data ? theirs->param.conn.private_data_len : 0;
    vbl_copy(event->data, theirs->param.conn.private_data, event->size);
    rdma_ack_cm_event(theirs);
    return true;
}

void vbl_cm_end_events(struct vbl_loop *loop, struct rdma_event_channel *events, struct vbl_io *io)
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
    vbl_cm_settle_routes(channel);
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
    VBL_EACH (cm, struct vbl_cm_path, &channel->closing, node) {
        cm->qp.path.connect_blocks = false;
        vbl_cm_close(&cm->qp);
    }
    vbl_cm_end_events(channel->rdma->loop, channel->events, &channel->io);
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
    vbl_list_init(&channel->closing);
    vbl_list_init(&channel->xrc_ports);
    vbl_list_init(&channel->xrc_closing);
    vbl_list_init(&channel->queries);
    vbl_list_init(&channel->routes);
    vbl_list_init(&channel->beside_tcp);
    vbl_rdma_monitor_devices(rdma);
    rdma->called_cm = true;
    rdma->cm = &channel->extension;
    return channel;
}

/* On its way the id has a channel of its own, so that neither loop reads its events. */
void vbl_cm_migrate(struct vbl_qp *qp, struct vbl_loop *to)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    struct vbl_error error;
    cm->channel = to ? vbl_cm_channel_get(to, &error) : NULL;
    if (!cm->id ||
        ((!to || cm->channel) && !rdma_migrate_id(cm->id, to ? cm->channel->events : NULL)))
        return;
    vbl_error_errno(&qp->path.error, "hand an RDMA connection to another loop");
    vbl_cm_drop_id(&cm->id);
}

int vbl_cm_modify_qp(struct vbl_cm_path *cm, enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    if (rdma_init_qp_attr(cm->id, &attributes, &mask))
        return errno;
    attributes.max_dest_rd_atomic = cm->param.responder_resources;
    attributes.max_rd_atomic = cm->param.initiator_depth;
    attributes.retry_cnt = cm->param.retry_count;
    attributes.min_rnr_timer = VBL_MIN_RNR_TIMER;
    return errno = ibv_modify_qp(cm->qp.verbs, &attributes, mask);
}

void vbl_cm_stop_ping(struct vbl_cm_path *cm)
{
    vbl_alarm_stop(cm->qp.path.loop, &cm->ping_alarm);
    while (cm->ping_count)
        vbl_cm_drop_id(&cm->ping_ids[--cm->ping_count]);
}

void vbl_cm_close(struct vbl_qp *qp)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    vbl_cm_stop_ping(cm);
    if (vbl_listed(&cm->node))
        cm->channel->rdma->extension.slow--;
    vbl_list_remove(&cm->node);
    if (qp->path.connect_blocks || cm->in_job) {
        /* The answer has overtaken the call, and work may be in the program's memory already. */
        if (vbl_path_is_up(&qp->path))
            vbl_qp_destroy(qp);
        vbl_list_add(&cm->channel->closing, &cm->node);
        cm->channel->rdma->extension.slow++;
        return;
    }
    vbl_qp_close(qp);
    vbl_cm_drop_id(&cm->id);
    free(cm);
}

struct vbl_cm_path *vbl_cm_new(const struct vbl_cm_scheme *scheme, struct vbl_cm_channel *channel,
                               const struct vbl_endpoint *end, struct vbl_error *error)
{
    struct vbl_cm_path *cm = vbl_allocated(calloc(1, scheme->path_size), error);
    if (!cm)
        return NULL;
    vbl_qp_init(&cm->qp, channel->rdma->loop, scheme->manager,
                end->raw ? &vbl_raw_mode : &vbl_credit_mode, end);
    cm->channel = channel;
    cm->max_reads = cm->max_responses = UINT8_MAX;
    vbl_cm_set_private_data(cm, end->private_data);
    scheme->init(cm);
    return cm;
}

void vbl_cm_set_private_data(struct vbl_cm_path *cm, struct vbl_span data)
{
    cm->param.private_data_len = (uint8_t)VBL_MIN(data.size, sizeof cm->ours);
    vbl_copy(cm->ours, data.data, cm->param.private_data_len);
}

bool vbl_cm_take_private_data(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    /* An iWARP request's event may have the card's own depths, or 0, in place of the dialler's. */
    bool iwarp = vbl_cm_is_iwarp(cm->id), unsure = iwarp && !cm->dialled;
    if (!cm->qp.path.raw) {
        bool told = event->size >= IWARP_REQUEST_SIZE;
        if (unsure) {
            cm->max_reads = told ? event->data[RESPONSES_AT] : 1;
            cm->min_responses = told ? event->data[READS_AT] : 0;
        }
        return vbl_qp_read_greeting(&cm->qp, event->data, event->size);
    }
    size_t size = event->size;
    uint8_t responses = cm->max_reads;
    memcpy(cm->theirs, event->data, size);
    /* A reply has a greeting only if our request had. */
    if (!cm->dialled || cm->qp.raw->status)
        size = vbl_raw_read_greeting(&cm->qp, cm->theirs, size,
                                     cm->dialled ? REPLY_FIELD : REQUEST_FIELD, &responses);
    if (unsure)
        cm->max_reads = responses;
    cm->qp.path.private_data = (struct vbl_span){cm->theirs, iwarp ? size : event->size};
    return true;
}

void vbl_cm_set_option(struct rdma_cm_id *id, int name, int value)
{
    uint8_t byte = (uint8_t)value;
    /* iWARP refuses what it has no use for. */
    if (value)
        (void)rdma_set_option(id, RDMA_OPTION_ID, name, &byte, sizeof byte);
}

int vbl_cm_prepare(struct vbl_cm_path *cm)
{
    struct vbl_qp *qp = &cm->qp;
    const struct vbl_options *options = &qp->options;
    vbl_path_set_ips(&qp->path, rdma_get_local_addr(cm->id), rdma_get_peer_addr(cm->id));
    vbl_cm_set_option(cm->id, RDMA_OPTION_ID_ACK_TIMEOUT, cm->qp.options.rdma_ack_timeout);
    qp->path.device_port = cm->id->port_num;
    /* librdmacm would leave the RNR timer at 655 ms, and give a listener's queue pair the dialler's
     * retry count. That of Linux's 9P client is 0, with which one lost packet ends the connection,
     * and with 7 Soft-RoCE never gives up. A native path has credit, and meets no RNR. */
    cm->by_hand = qp->path.raw && !vbl_cm_is_iwarp(cm->id);
    if (vbl_qp_open(qp, cm->id->verbs->device))
        return qp->path.error.code;
    const struct ibv_device_attr *limits = &qp->device->limits;
    int responses = VBL_MIN(options->rdma_responder_depth, cm->max_responses);
    cm->param.initiator_depth = (uint8_t)VBL_MIN(VBL_MIN(options->rdma_read_depth, cm->max_reads),
                                                 limits->max_qp_init_rd_atom);
    cm->param.responder_resources =
        (uint8_t)VBL_MIN(VBL_MAX(responses, cm->min_responses), limits->max_qp_rd_atom);
    if (!qp->path.raw) {
        vbl_qp_write_greeting(qp, cm->ours);
        cm->ours[READS_AT] = cm->param.initiator_depth;
        cm->ours[RESPONSES_AT] = cm->param.responder_resources;
        cm->param.private_data_len =
            cm->dialled && vbl_cm_is_iwarp(cm->id) ? IWARP_REQUEST_SIZE : VBL_QP_GREETING_SIZE;
    }
    qp->path.may_read &= cm->param.initiator_depth > 0;
    cm->param.retry_count = (uint8_t)options->rdma_retries;
    cm->param.rnr_retry_count = (uint8_t)options->rdma_rnr_retries;
    /* A dial that has data of its own is left as it is, because its peer may check the length. */
    bool greets = cm->dialled ? !cm->param.private_data_len : vbl_raw_peer_is_verbline(qp);
    if (qp->path.raw && greets &&
        vbl_raw_write_greeting(qp, cm->ours, &cm->param.private_data_len,
                               cm->dialled ? REQUEST_FIELD : REPLY_FIELD,
                               cm->param.responder_resources))
        return qp->path.error.code;
    /* irdma gives up a dial if the listener wants more READs than we take, and a listener on such a
     * card cannot tell that we take none. One is what most want. */
    if (cm->dialled && qp->device->iwarp && !qp->device->soft_iwarp)
        cm->param.responder_resources = VBL_MAX(cm->param.responder_resources, 1);
    cm->param.private_data = cm->param.private_data_len ? cm->ours : NULL;
    return 0;
}
