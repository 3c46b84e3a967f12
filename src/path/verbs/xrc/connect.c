/* XRC goes one way, so to connect a path each end calls the other:
 *
 *   dialler          listener
 *   DIAL       ->                to the listener's port
 *              <-    ACCEPT
 *              <-    RECIPROCAL  to the dialler's port, with its tag; may overtake the ACCEPT
 *   ACCEPT     ->
 *   HELLO      ->                as on every path
 *
 * The first call to a host is the physical connect: it names no target, and the callee makes
 * one. Calls that come meanwhile queue behind it for QUEUE_TIMEOUT, and then make or join
 * another initiator. Later calls name the target, and the callee opens it. If it is gone, or its
 * number is another's by now, the answer is NO_TARGET, and the caller tries its next initiator
 * or a new one. A listener with resuming off gives that answer to every dial that names a
 * target. */
#include "path/verbs/xrc/xrc.h"

#include "base/system.h"
#include "path/verbs/qp/refusal.h"

#define BACKLOG 1024
#define MAX_STALE 4
#define MAX_READS 16
#define QUEUE_TIMEOUT (500 * VBL_MS)

static void fail_to(struct vbl_xrc *xrc, const char *what, int number)
{
    struct vbl_path *path = &xrc->cm.qp.path;
    if (number == ENOMEM && !path->error.code) {
        errno = number;
        vbl_cannot_create(&path->error, "a queue pair", path->info.device);
    }
    vbl_path_fail(path, -ECONNRESET, "cannot %s for XRC with %s: %s", what, path->info.remote,
                  strerror(number));
}

/* The answer and the reciprocal call both introduce the peer, in either order. */
static bool record_peer(struct vbl_xrc *xrc, const struct vbl_cm_event *event,
                        const struct vbl_xrc_message *message)
{
    if (xrc->knows_peer)
        return message->tag == xrc->peer.tag;
    xrc->peer = *message;
    xrc->knows_peer =
        vbl_qp_read_greeting(&xrc->cm.qp, event->data + VBL_XRC_MESSAGE_SIZE, VBL_QP_GREETING_SIZE);
    return xrc->knows_peer;
}

/* The dialler is the last to come up, and sends first. */
static void check_up(struct vbl_xrc *xrc)
{
    if (!xrc->sends || !xrc->receives)
        return;
    if (!vbl_path_is_up(&xrc->cm.qp.path))
        vbl_path_set_state(&xrc->cm.qp.path, VBL_PATH_UP);
    xrc->cm.qp.may_send |= xrc->cm.dialled;
    vbl_path_notify(&xrc->cm.qp.path);
}

static int open_path(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct rdma_cm_id *id = xrc->cm.id;
    vbl_path_set_ips(&qp->path, rdma_get_local_addr(id), rdma_get_peer_addr(id));
    qp->path.device_port = id->port_num;
    if (vbl_qp_open(qp, id->verbs->device))
        vbl_path_notify(&qp->path);
    else
        vbl_qp_write_greeting(qp, xrc->cm.ours + VBL_XRC_MESSAGE_SIZE);
    return qp->path.error.code;
}

/* ---- Our calls ---- */

static void send_request(struct vbl_xrc *xrc)
{
    struct vbl_cm_path *cm = &xrc->cm;
    const struct vbl_initiator *initiator = xrc->initiator;
    vbl_path_set_stage(&xrc->cm.qp.path, VBL_STAGE_CONNECT);
    vbl_cm_set_option(cm->id, RDMA_OPTION_ID_ACK_TIMEOUT, cm->qp.options.rdma_ack_timeout);
    cm->param = vbl_xrc_write_message(xrc, xrc->cm.dialled ? VBL_XRC_DIAL : VBL_XRC_RECIPROCAL,
                                      initiator->target, initiator->verbs->qp_num);
    cm->param.qp_num = initiator->verbs->qp_num;
    cm->param.initiator_depth =
        (uint8_t)VBL_MIN(MAX_READS, cm->qp.device->limits.max_qp_init_rd_atom);
    int number = vbl_initiator_is_ours_to_connect(xrc)
                     ? 0
                     : vbl_xrc_reserve(xrc, &xrc->reserved_out, &cm->param.qp_num);
    if (number)
        fail_to(xrc, "reserve a queue-pair number", number);
    else if (rdma_connect(cm->id, &cm->param))
        vbl_path_fail_errno(&xrc->cm.qp.path, errno);
    else if (xrc->cm.dialled)
        vbl_cm_start_ping(cm);
}

/* Sends the request or queues it behind the physical connect, once the route is known. */
static void request(struct vbl_xrc *xrc)
{
    struct vbl_path *path = &xrc->cm.qp.path;
    if (xrc->initiator &&
        (xrc->initiator->state == VBL_INITIATOR_BROKEN || xrc->initiator->alone)) {
        xrc->waits += xrc->initiator->alone;
        vbl_initiator_leave(xrc);
    }
    if (!xrc->initiator && vbl_initiator_join(xrc)) {
        vbl_path_notify(path);
        return;
    }
    xrc->queued =
        xrc->initiator->state != VBL_INITIATOR_UP && !vbl_initiator_is_ours_to_connect(xrc);
    if (!xrc->queued) {
        vbl_alarm_stop(path->loop, &xrc->alarm);
        send_request(xrc);
    } else if (!xrc->alarm.at) {
        vbl_path_set_stage(path, VBL_STAGE_WAIT_FOR_SHARED_QP);
        vbl_alarm_in(path->loop, &xrc->alarm, QUEUE_TIMEOUT);
    }
}

/* The initiator has come up or broken. */
static void request_again(struct vbl_task *task)
{
    struct vbl_xrc *xrc = CONTAINER_OF(task, struct vbl_xrc, task);
    if (xrc->queued && !xrc->cm.qp.path.error.code)
        request(xrc);
}

/* The physical connect may be with a process that is busy, and ours need not be. */
static void on_queue_timeout(struct vbl_alarm *alarm)
{
    struct vbl_xrc *xrc = CONTAINER_OF(alarm, struct vbl_xrc, alarm);
    if (xrc->cm.qp.path.error.code)
        return;
    if (xrc->initiator->state == VBL_INITIATOR_CONNECTS) {
        xrc->initiator->slow = true;
        xrc->waits++;
        vbl_initiator_leave(xrc);
    }
    request(xrc);
}

static void routed(struct vbl_xrc *xrc)
{
    if (!xrc->cm.qp.nic && open_path(xrc))
        return;
    if (vbl_xrc_is_on_our_device(xrc))
        request(xrc);
    else
        fail_to(xrc, "keep to one device", ENODEV);
}

static void accepted(struct vbl_xrc *xrc, const struct vbl_cm_event *event)
{
    struct vbl_xrc_message message;
    if (!vbl_xrc_read_message(event, &message) || message.kind != VBL_XRC_ACCEPT ||
        !message.target || !record_peer(xrc, event, &message)) {
        vbl_path_fail(&xrc->cm.qp.path, -EPROTO, "the peer at %s is not a verbline XRC listener",
                      xrc->cm.qp.path.info.remote);
        return;
    }
    uint8_t reads = VBL_MIN(event->reads, xrc->cm.param.initiator_depth);
    int number = vbl_initiator_is_ours_to_connect(xrc)
                     ? vbl_initiator_connect(xrc, message.target, reads)
                     : 0;
    if (number || rdma_establish(xrc->cm.id)) {
        fail_to(xrc, "complete the connect", number ? number : errno);
        return;
    }
    vbl_xrc_end_call(xrc);
    xrc->sends = true;
    vbl_path_set_stage(&xrc->cm.qp.path, VBL_STAGE_RECIPROCAL_CONNECT);
    check_up(xrc);
}

/* Returns whether it has tried again. */
static bool retry(struct vbl_xrc *xrc, const struct vbl_cm_event *reject)
{
    struct vbl_xrc_message message;
    if (vbl_xrc_read_message(reject, &message) && message.kind == VBL_XRC_NO_TARGET &&
        xrc->reserved_out)
        xrc->tried = xrc->initiator->serial;
    else if (reject->status != VBL_IB_STALE || xrc->stale_rejects++ == MAX_STALE)
        return false;
    vbl_xrc_end_call(xrc);
    vbl_initiator_leave(xrc);
    vbl_xrc_start_call(xrc);
    return true;
}

static void on_outgoing_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct vbl_xrc *xrc = CONTAINER_OF(handler, struct vbl_xrc, cm.handler);
    struct vbl_path *path = &xrc->cm.qp.path;
    bool ours = event->id == xrc->cm.id && path->state != VBL_PATH_REQUESTED && !path->error.code;
    if (ours && event->type == RDMA_CM_EVENT_ROUTE_RESOLVED)
        routed(xrc);
    else if (ours && event->type == RDMA_CM_EVENT_CONNECT_RESPONSE)
        accepted(xrc, event);
    else if (!ours || event->type != RDMA_CM_EVENT_REJECTED || !retry(xrc, event))
        vbl_cm_on_event(handler, event);
}

/* ---- The peer's calls ---- */

static void on_incoming_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct vbl_xrc *xrc = CONTAINER_OF(handler, struct vbl_xrc, handler);
    if (event->type == RDMA_CM_EVENT_ADDR_CHANGE)
        return;
    vbl_xrc_drop_incoming(xrc);
    /* The caller disconnects as soon as it has established. */
    if (event->type == RDMA_CM_EVENT_ESTABLISHED || event->type == RDMA_CM_EVENT_DISCONNECTED) {
        xrc->receives = true;
        check_up(xrc);
    } else if (!vbl_path_is_up(&xrc->cm.qp.path)) {
        vbl_path_fail_errno(&xrc->cm.qp.path, ECONNRESET);
    }
}

/* Returns whether it has accepted. If not, and the path has not failed, the peer will try again. */
static bool take_call(struct vbl_xrc *xrc, const struct vbl_xrc_message *message, uint8_t reads)
{
    const struct vbl_error *error = &xrc->cm.qp.path.error;
    reads = (uint8_t)VBL_MIN(reads, xrc->cm.qp.device->limits.max_qp_rd_atom);
    /* A dialler does not know yet that we cannot resume, and must be sent to a new initiator. */
    int number = !message->target                            ? vbl_target_create(xrc, reads)
                 : !xrc->cm.dialled && vbl_xrc_is_alone(xrc) ? ENOENT
                                                             : vbl_target_open(xrc, message);
    uint32_t qp_num = number ? 0 : xrc->target->verbs->qp_num;
    if (!number && message->target)
        number = vbl_xrc_reserve(xrc, &xrc->reserved_in, &qp_num);
    if (!number) {
        struct rdma_conn_param param =
            vbl_xrc_write_message(xrc, VBL_XRC_ACCEPT, xrc->target->verbs->qp_num, 0);
        param.qp_num = qp_num;
        param.responder_resources = reads;
        if (!rdma_accept(xrc->incoming, &param)) {
            xrc->cm.qp.rq.maybe_lost = 1;
            return true;
        }
        number = errno;
    }
    if (number == ENOENT && message->target && !xrc->target) {
        struct rdma_conn_param param = vbl_xrc_write_message(xrc, VBL_XRC_NO_TARGET, 0, 0);
        rdma_reject(xrc->incoming, param.private_data, param.private_data_len);
    } else {
        char refusal[VBL_REFUSAL_SIZE];
        fail_to(xrc, "accept a connect", number);
        vbl_write_refusal(refusal, error);
        rdma_reject(xrc->incoming, refusal, sizeof refusal);
    }
    vbl_xrc_drop_incoming(xrc);
    return false;
}

static void answer(struct vbl_qp *qp, bool accept, struct vbl_span data)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    if (!xrc->cm.id)
        return;
    if (!accept || open_path(xrc)) {
        vbl_cm_answer(qp, false, data);
        vbl_xrc_end_call(xrc);
    } else {
        vbl_xrc_hold_incoming(xrc, xrc->cm.id);
        xrc->cm.id = NULL;
        xrc->receives = take_call(xrc, &xrc->peer, xrc->cm.max_responses);
    }
    xrc->peer_gone = !xrc->receives;
    if (xrc->receives)
        vbl_xrc_start_call(xrc);
    else
        vbl_path_fail(&qp->path, -ECONNRESET, "%s was asked to connect another XRC queue pair",
                      qp->path.info.remote);
}

/* Returns whether it has taken the id. Only the host that a path is with, and only with its tag, is
 * let in. */
static bool dispatch(struct vbl_xrc_port *port, const struct vbl_cm_event *event)
{
    struct vbl_xrc_message message;
    if (!vbl_xrc_read_message(event, &message))
        return false;
    struct vbl_xrc *xrc = (struct vbl_xrc *)vbl_srq_find_xrc(port->nic, message.peer_tag);
    union vbl_ip caller = vbl_ip_from(rdma_get_peer_addr(event->id));
    if (!xrc || xrc->port != port || !vbl_ip_same_host(&caller, &xrc->cm.qp.path.peer) ||
        (xrc->knows_peer && xrc->peer.tag != message.tag))
        return false;
    if (message.kind == VBL_XRC_HANG_UP || message.kind == VBL_XRC_BREAK) {
        vbl_xrc_hung_up(xrc, event->id, message.kind == VBL_XRC_BREAK);
        return true;
    }
    if (message.kind != VBL_XRC_RECIPROCAL || !xrc->cm.dialled || xrc->target ||
        xrc->cm.qp.path.error.code || !record_peer(xrc, event, &message))
        return false;
    vbl_xrc_hold_incoming(xrc, event->id);
    take_call(xrc, &message, event->responses);
    return true;
}

static void on_port_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct vbl_xrc_port *port = CONTAINER_OF(handler, struct vbl_xrc_port, handler);
    if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
        vbl_cm_device_removed(port->channel, port->nic);
    } else if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST && !dispatch(port, event)) {
        rdma_reject(event->id, NULL, 0);
        rdma_destroy_id(event->id);
    }
}

static struct vbl_xrc_port *get_port(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_cm_channel *channel = xrc->cm.channel;
    VBL_EACH (port, struct vbl_xrc_port, &channel->xrc_ports, node) {
        if (port->nic == qp->nic && vbl_ip_same_host(&port->ip, &qp->path.local)) {
            port->users++;
            return port;
        }
    }
    struct vbl_xrc_port *port = vbl_allocated(malloc(sizeof *port), &qp->path.error);
    if (!port)
        return NULL;
    *port = (struct vbl_xrc_port){.handler.on_event = on_port_event,
                                  .channel = channel,
                                  .nic = qp->nic,
                                  .ip = qp->path.local,
                                  .users = 1};
    vbl_list_init(&port->initiators);
    vbl_list_init(&port->targets);
    vbl_ip_set_port(&port->ip, 0);
    if (rdma_create_id(channel->events, &port->id, &port->handler, RDMA_PS_TCP) ||
        rdma_bind_addr(port->id, &port->ip.any) || rdma_listen(port->id, BACKLOG)) {
        vbl_error_errno(&qp->path.error, "listen for XRC's reciprocal connects on %s",
                        vbl_ip_host_text(&port->ip).text);
        vbl_cm_drop_id(&port->id);
        free(port);
        return NULL;
    }
    vbl_ip_set_port(&port->ip, be16toh(rdma_get_src_port(port->id)));
    vbl_list_add(&channel->xrc_ports, &port->node);
    return port;
}

/* ---- The manager ---- */

static int attach(struct vbl_qp *qp)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    struct vbl_error *error = &qp->path.error;
    struct ibv_xrcd *domain = vbl_xrc_domain(qp->nic, error);
    if (!domain || vbl_srq_join(qp, domain, error))
        return error->code;
    qp->sq.cq = qp->srq->cq;
    uint32_t tag;
    do {
        if (vbl_random(&tag, sizeof tag, error))
            return error->code;
    } while (vbl_srq_find_xrc(qp->nic, tag));
    xrc->port = get_port(xrc);
    if (xrc->port)
        vbl_srq_set_key(qp, tag);
    return error->code;
}

static const struct vbl_manager manager = {
    .name = "xrc",
    .attach = attach,
    .post = vbl_initiator_post,
    .close = vbl_xrc_close,
    .answer = answer,
    .migrate = vbl_cm_migrate,
};

static void init(struct vbl_cm_path *cm)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)cm;
    xrc->cm.qp.path.direct = NULL;
    xrc->cm.handler.on_event = on_outgoing_event;
    xrc->handler.on_event = on_incoming_event;
    xrc->task.run = request_again;
    xrc->alarm = (struct vbl_alarm){.fire = on_queue_timeout, .lenient = true};
}

static bool take_dial(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_xrc_message message;
    return vbl_xrc_read_message(event, &message) && message.kind == VBL_XRC_DIAL &&
           record_peer((struct vbl_xrc *)cm, event, &message);
}

static const struct vbl_cm_scheme scheme = {"rdma-xrc://",          "verbline", &manager,
                                            sizeof(struct vbl_xrc), init,       take_dial};

int vbl_xrc_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                 struct vbl_error *error)
{
    return vbl_cm_dial(&scheme, loop, to, path, error);
}

int vbl_xrc_listen(struct vbl_loop *loop, const struct vbl_endpoint *at,
                   struct vbl_listen_socket **listening, struct vbl_error *error)
{
    return vbl_cm_listen(&scheme, loop, at, listening, error);
}
