/* A call is an RDMA-CM connect that carries a message. It lasts only until it is answered, because
 * if the connection stayed, so would a queue pair for its number.
 *
 * In every call but the physical connect, each end quotes the number of a small RC queue pair
 * that it makes for the purpose. The caller disconnects once it has its answer, and both destroy
 * these.
 *
 * To close, an end waits until its work has completed, and calls with HANG_UP, or with BREAK if
 * the path has failed. The peer rejects that call once its own work has completed. Until then
 * the closed path keeps its receives and its target: for CLOSING_TICKS at most, or for one tick
 * if it never came up. So a close or an abort disturbs no other path. Nor does vbl_loop_close,
 * unless a peer is busy for longer than CLOSE_TIMEOUT. */
#include "path/verbs/xrc/xrc.h"

#include <poll.h>

#define TICK (1000 * VBL_MS)
#define CLOSING_TICKS 60U
#define MAX_CLOSING 1024 /* Past so many, a closing path waits for one tick only. */
#define CLOSE_TIMEOUT (250 * VBL_MS)

bool vbl_xrc_read_message(const struct vbl_cm_event *event, struct vbl_xrc_message *message)
{
    const uint8_t *bytes = event->data;
    if (event->size < VBL_XRC_MESSAGE_SIZE + VBL_QP_GREETING_SIZE ||
        memcmp(bytes, VBL_XRC_MAGIC, strlen(VBL_XRC_MAGIC)) != 0)
        return false;
    *message = (struct vbl_xrc_message){.kind = bytes[3],
                                        .port = (uint16_t)vbl_get32(bytes + 4),
                                        .alone = bytes[6] & 1,
                                        .target = vbl_get32(bytes + 8),
                                        .initiator = vbl_get32(bytes + 12),
                                        .srq = vbl_get32(bytes + 16),
                                        .tag = vbl_get32(bytes + 20),
                                        .peer_tag = vbl_get32(bytes + 24)};
    return true;
}

struct rdma_conn_param vbl_xrc_write_message(struct vbl_xrc *xrc, enum vbl_xrc_kind kind,
                                             uint32_t target, uint32_t initiator)
{
    const struct vbl_qp *qp = &xrc->cm.qp;
    uint8_t *bytes = xrc->cm.ours;
    memcpy(bytes, VBL_XRC_MAGIC, sizeof VBL_XRC_MAGIC);
    bytes[3] = (uint8_t)kind;
    vbl_put32(bytes + 4, vbl_ip_port(&xrc->port->ip));
    bytes[6] = !qp->options.resume_ms;
    vbl_put32(bytes + 8, target);
    vbl_put32(bytes + 12, initiator);
    vbl_put32(bytes + 16, qp->srq->number);
    vbl_put32(bytes + 20, qp->rq.srq_key);
    vbl_put32(bytes + 24, xrc->peer.tag);
    return (struct rdma_conn_param){.private_data = xrc->cm.ours,
                                    .private_data_len = VBL_XRC_MESSAGE_SIZE + VBL_QP_GREETING_SIZE,
                                    .retry_count = (uint8_t)qp->options.rdma_retries,
                                    .rnr_retry_count = (uint8_t)qp->options.rdma_rnr_retries};
}

static void drop_id(struct rdma_cm_id **id, struct ibv_qp **reserved)
{
    vbl_cm_drop_id(id);
    if (*reserved)
        ibv_destroy_qp(*reserved);
    *reserved = NULL;
}

void vbl_xrc_end_call(struct vbl_xrc *xrc)
{
    vbl_cm_stop_ping(&xrc->cm);
    drop_id(&xrc->cm.id, &xrc->reserved_out);
}

void vbl_xrc_start_call(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_endpoint to = {
        .ip = qp->path.peer, .source = qp->path.local, .options = &qp->options};
    vbl_xrc_end_call(xrc);
    if (!xrc->cm.dialled || vbl_listed(&xrc->cm.node)) {
        vbl_ip_set_port(&to.ip, xrc->peer.port);
        qp->options.privileged_port = false;
    }
    if (!vbl_cm_resolve(&xrc->cm, &to))
        vbl_xrc_end_call(xrc);
}

/* InfiniBand's connection manager takes a number that it has seen before for a stale connection. */
int vbl_xrc_reserve(struct vbl_xrc *xrc, struct ibv_qp **reserved, uint32_t *number)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct ibv_qp_init_attr attributes = {
        .send_cq = qp->srq->cq->cq,
        .recv_cq = qp->srq->cq->cq,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1}};
    if (!(*reserved = ibv_create_qp(qp->device->pd, &attributes)))
        return errno;
    *number = (*reserved)->qp_num;
    return 0;
}

bool vbl_xrc_is_on_our_device(const struct vbl_xrc *xrc)
{
    return xrc->cm.id->verbs->device == xrc->cm.qp.device->context->device;
}

void vbl_xrc_drop_incoming(struct vbl_xrc *xrc)
{
    drop_id(&xrc->incoming, &xrc->reserved_in);
}

void vbl_xrc_hold_incoming(struct vbl_xrc *xrc, struct rdma_cm_id *id)
{
    vbl_xrc_drop_incoming(xrc);
    xrc->incoming = id;
    id->context = &xrc->handler;
}

/* A path hangs up with a call, whose answer says that the peer has nothing more under way. */

static void finish(struct vbl_xrc *xrc)
{
    struct vbl_xrc_port *port = xrc->port;
    vbl_xrc_end_call(xrc);
    vbl_xrc_drop_incoming(xrc);
    vbl_initiator_leave(xrc);
    vbl_target_leave(xrc);
    if (port && !--port->users) {
        vbl_list_remove(&port->node);
        vbl_cm_drop_id(&port->id);
        free(port);
    }
    xrc->cm.qp.path.task = NULL;
    vbl_cancel(&xrc->task);
    vbl_alarm_stop(xrc->cm.qp.path.loop, &xrc->alarm);
    if (vbl_listed(&xrc->cm.node))
        xrc->cm.channel->xrc_closing_count--;
    vbl_list_remove(&xrc->cm.node);
    vbl_cm_close(&xrc->cm.qp);
}

/* The device may still read a closed path's buffers, and the peer still spend its credit. */
static void continue_closing(struct vbl_xrc *xrc)
{
    if (!xrc->port || !xrc->knows_peer || atomic_load(&xrc->cm.qp.nic->user.broken) ||
        (xrc->peer_gone && !xrc->in_flight)) {
        finish(xrc);
    } else if (!xrc->in_flight && !xrc->called) {
        xrc->called = true;
        vbl_initiator_leave(xrc);
        vbl_xrc_start_call(xrc);
    }
}

/* A call that fails is made again at the next tick. */
static void on_closing_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct vbl_xrc *xrc = CONTAINER_OF(handler, struct vbl_xrc, cm.handler);
    struct vbl_cm_path *cm = &xrc->cm;
    if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED && !vbl_cm_resolve_route(cm, cm->id))
        return;
    cm->param = vbl_xrc_write_message(xrc, xrc->failed ? VBL_XRC_BREAK : VBL_XRC_HANG_UP, 0, 0);
    if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED && vbl_xrc_is_on_our_device(xrc) &&
        !vbl_xrc_reserve(xrc, &xrc->reserved_out, &cm->param.qp_num) &&
        !rdma_connect(cm->id, &cm->param))
        return;
    vbl_xrc_end_call(xrc);
    xrc->peer_gone |= event->type == RDMA_CM_EVENT_REJECTED && event->status != VBL_IB_STALE;
    continue_closing(xrc);
}

static void tick(struct vbl_alarm *alarm)
{
    struct vbl_xrc *xrc = CONTAINER_OF(alarm, struct vbl_xrc, alarm);
    if (!--xrc->ticks_left) {
        finish(xrc);
        return;
    }
    vbl_alarm_in(xrc->cm.qp.path.loop, alarm, TICK);
    xrc->called = xrc->cm.id != NULL;
    continue_closing(xrc);
}

static void on_work_done(struct vbl_task *task)
{
    struct vbl_xrc *xrc = CONTAINER_OF(task, struct vbl_xrc, task);
    if (vbl_listed(&xrc->cm.node))
        continue_closing(xrc);
    else if (!xrc->in_flight)
        vbl_xrc_drop_incoming(xrc); /* This answers the hang-up. */
}

void vbl_xrc_hung_up(struct vbl_xrc *xrc, struct rdma_cm_id *call, bool broken)
{
    struct vbl_path *path = &xrc->cm.qp.path;
    vbl_xrc_hold_incoming(xrc, call);
    xrc->peer_gone = true;
    if (broken)
        vbl_path_fail(path, -EIO, "the XRC path failed at the end of %s", path->info.remote);
    vbl_path_fail_errno(path, ECONNRESET);
    xrc->task.run = on_work_done;
    vbl_schedule(path->loop, &xrc->task);
}

/* What a peer sends to an SRQ that has gone stops the initiator under its other connections. */
static void finish_all(struct vbl_extension *extension)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)extension;
    struct vbl_cm_channel *channel = (struct vbl_cm_channel *)rdma->cm;
    uint64_t deadline = vbl_list_empty(&channel->xrc_closing) ? 0 : vbl_clock() + CLOSE_TIMEOUT;
    while (!vbl_list_empty(&channel->xrc_closing) && vbl_clock() < deadline) {
        poll(&(struct pollfd){.fd = channel->events->fd, .events = POLLIN}, 1, 1);
        vbl_jobs_collect(rdma->loop);
        channel->task.run(&channel->task);
        VBL_EACH (xrc, struct vbl_xrc, &channel->xrc_closing, cm.node) {
            vbl_qp_poll_cqs(&xrc->cm.qp);
            continue_closing(xrc);
        }
    }
    VBL_EACH (xrc, struct vbl_xrc, &channel->xrc_closing, cm.node)
        finish(xrc);
}

void vbl_xrc_close(struct vbl_qp *qp)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    struct vbl_cm_channel *channel = xrc->cm.channel;
    if (!xrc->port) {
        finish(xrc);
        return;
    }
    vbl_qp_stop_monitoring(qp);
    xrc->failed = vbl_path_is_up(&qp->path) && qp->path.error.code;
    vbl_path_fail(&qp->path, -ECANCELED, "the path is closed");
    xrc->cm.handler.on_event = on_closing_event;
    xrc->task.run = on_work_done;
    qp->path.task = &xrc->task;
    vbl_xrc_end_call(xrc);
    if (!xrc->in_flight)
        vbl_initiator_leave(xrc);
    xrc->ticks_left =
        vbl_path_is_up(&qp->path) && channel->xrc_closing_count < MAX_CLOSING ? CLOSING_TICKS : 1;
    xrc->alarm.fire = tick;
    vbl_alarm_in(qp->path.loop, &xrc->alarm, TICK);
    vbl_list_add(&channel->xrc_closing, &xrc->cm.node);
    channel->xrc_closing_count++;
    channel->rdma->extension.finish = finish_all;
    continue_closing(xrc);
}
