/* What dialled and accepted RDMA-CM paths share: the event channel, and their life once made. */
#include "path/verbs/cm.h"

#include <stdlib.h>

#define EVENTS_PER_TURN 64

struct rdma_event_channel *vbl_cm_channel(struct vbl_error *error)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    if (channel)
        vbl_set_nonblocking(channel->fd);
    else
        vbl_no_device(error, errno);
    return channel;
}

int vbl_cm_no_device_for(struct vbl_error *error, const union vbl_ip *ip)
{
    return vbl_error_set(error, -ENODEV,
                         "no RDMA device for the address %s (use one on an RDMA interface; "
                         "verbline doctor lists them)",
                         vbl_ip_host_text(ip).text);
}

bool vbl_cm_next_event(struct rdma_event_channel *channel, struct vbl_cm_event *event)
{
    struct rdma_cm_event *theirs;
    if (rdma_get_cm_event(channel, &theirs))
        return false;
    event->id = theirs->id;
    event->type = theirs->event;
    event->status = theirs->status;
    event->size = theirs->param.conn.private_data ? theirs->param.conn.private_data_len : 0;
    vbl_copy(event->data, theirs->param.conn.private_data, event->size);
    rdma_ack_cm_event(theirs);
    return true;
}

static void handle(const struct vbl_cm_event *event)
{
    struct vbl_cm_path *cm = event->id->context;
    struct vbl_path *path = &cm->qp.path;
    if (event->id == cm->id && event->type != RDMA_CM_EVENT_ADDR_CHANGE)
        cm->unanswered = false;
    if (cm->closed) {
        vbl_cm_close(&cm->qp);
        return;
    }
    switch (event->type) {
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        vbl_path_fail(path, -ENODEV, "the RDMA device %s was removed", path->facts.device);
        if (cm->qp.nic)
            vbl_nic_break(cm->qp.nic);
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
        if (!path->up)
            vbl_cm_dial_event(cm, event);
        else if (event->type != RDMA_CM_EVENT_ESTABLISHED)
            vbl_path_fail(path, -ECONNRESET, "the RDMA connection with %s broke off: %s",
                          path->facts.remote, rdma_event_str(event->type));
    }
}

static void read_events(struct vbl_task *task)
{
    struct vbl_rdma *rdma = VBL_OWNER(task, struct vbl_rdma, task);
    struct vbl_cm_event event;
    for (int i = 0; i < EVENTS_PER_TURN && vbl_cm_next_event(rdma->channel, &event); i++)
        handle(&event);
}

static void ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_rdma *rdma = VBL_OWNER(io, struct vbl_rdma, io);
    vbl_schedule(rdma->loop, &rdma->task);
}

static void destroy(struct vbl_resident *resident)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)resident;
    VBL_EACH (node, &rdma->limbo) {
        struct vbl_cm_path *cm = VBL_OWNER(node, struct vbl_cm_path, node);
        cm->unanswered = false;
        vbl_cm_close(&cm->qp);
    }
    VBL_EACH (node, &rdma->nics)
        vbl_nic_free(VBL_OWNER(node, struct vbl_nic, node));
    rdma_destroy_event_channel(rdma->channel);
    free(rdma);
}

struct vbl_rdma *vbl_rdma_get(struct vbl_loop *loop, struct vbl_error *error)
{
    if (loop->verbs)
        return (struct vbl_rdma *)loop->verbs;
    struct rdma_event_channel *channel = vbl_cm_channel(error);
    if (!channel)
        return NULL;
    struct vbl_rdma *rdma = malloc(sizeof *rdma);
    if (rdma)
        *rdma = (struct vbl_rdma){.resident.destroy = destroy,
                                  .loop = loop,
                                  .channel = channel,
                                  .io = {.fd = channel->fd, .ready = ready},
                                  .task.run = read_events};
    if (!rdma || vbl_io_start(loop, &rdma->io, EPOLLIN)) {
        vbl_error_errno(error, "watch the RDMA connection manager");
        rdma_destroy_event_channel(channel);
        free(rdma);
        return NULL;
    }
    vbl_list_init(&rdma->nics);
    vbl_list_init(&rdma->limbo);
    loop->verbs = &rdma->resident;
    return rdma;
}

static int create_qp(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes)
{
    struct rdma_cm_id *id = ((struct vbl_cm_path *)qp)->id;
    if (rdma_create_qp(id, qp->nic->user.device->pd, attributes))
        return -1;
    qp->verbs = id->qp;
    return 0;
}

static void destroy_qp(struct vbl_qp *qp)
{
    struct rdma_cm_id *id = ((struct vbl_cm_path *)qp)->id;
    if (qp->path.up)
        rdma_disconnect(id);
    rdma_destroy_qp(id);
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
    cm->rdma->resident.slow -= vbl_listed(&cm->node);
    vbl_list_remove(&cm->node);
    if (cm->in_job || cm->unanswered) {
        vbl_list_add(&cm->rdma->limbo, &cm->node);
        cm->rdma->resident.slow++;
        return;
    }
    vbl_qp_close(qp);
    if (cm->id)
        rdma_destroy_id(cm->id);
    free(cm);
}

static const struct vbl_manager manager = {
    .create = create_qp,
    .destroy = destroy_qp,
    .data_came_first = data_came_first,
    .close = vbl_cm_close,
};

struct vbl_cm_path *vbl_cm_path_new(struct vbl_rdma *rdma, const struct vbl_options *options)
{
    struct vbl_cm_path *cm = calloc(1, sizeof *cm);
    if (cm) {
        vbl_qp_init(&cm->qp, rdma->loop, &manager);
        cm->rdma = rdma;
        cm->options = *options;
    }
    return cm;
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

int vbl_cm_prepare(struct vbl_cm_path *cm)
{
    struct vbl_path *path = &cm->qp.path;
    vbl_path_set_ips(path, rdma_get_local_addr(cm->id), rdma_get_peer_addr(cm->id));
    set_option(cm->id, RDMA_OPTION_ID_ACK_TIMEOUT, cm->options.rdma_ack_timeout);
    cm->qp.port = cm->id->port_num;
    struct vbl_nic *nic = vbl_nic_get(path->loop, &cm->rdma->nics, cm->id->verbs, &path->error);
    if (!nic || vbl_qp_open(&cm->qp, nic, &cm->options))
        return path->error.code;
    vbl_qp_write_greeting(&cm->qp, cm->greeting);
    cm->param = (struct rdma_conn_param){
        .private_data = cm->greeting,
        .private_data_len = sizeof cm->greeting,
        .responder_resources = 1,
        .initiator_depth = 1,
        .retry_count = (uint8_t)cm->options.rdma_retries,
        .rnr_retry_count = (uint8_t)cm->options.rdma_rnr_retries,
    };
    return 0;
}
