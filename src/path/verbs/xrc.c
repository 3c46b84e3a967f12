/* XRC goes one way, so each end calls the other. Such a call lasts only until it is answered: if
 * RDMA-CM's connection stayed, so would a queue pair for its number. To hang up is a call as well,
 * whose answer says that the peer has nothing more under way. */
#include "path/verbs/xrc.h"

#include <poll.h>
#include <stdlib.h>

#include "base/random.h"
#include "path/verbs/refusal.h"
#include "path/verbs/srq.h"

#define IB_STALE 10
#define MOST_STALE 4
#define MOST_READS 16
#define QUEUE_PATIENCE (500 * VBL_MS)
#define TICK (1000 * VBL_MS)
#define LINGER_TICKS 60U
#define MOST_LINGERING 1024 /* past it, a path lingers for one tick */
#define CLOSE_PATIENCE (250 * VBL_MS)

static struct vbl_path *path_of(struct vbl_xrc *xrc)
{
    return &xrc->cm.qp.path;
}

static void fail_to(struct vbl_xrc *xrc, const char *what, int number)
{
    struct vbl_path *path = path_of(xrc);
    if (number == ENOMEM && !path->error.code) {
        errno = number;
        vbl_qp_blame_memory(&path->error, "a queue pair", path->facts.device);
    }
    vbl_path_fail(path, -ECONNRESET, "cannot %s for XRC with %s: %s", what, path->facts.remote,
                  strerror(number));
}

/* Writes our note in front of the greeting. */
static struct rdma_conn_param saying(struct vbl_xrc *xrc, enum vbl_xrc_kind kind, uint32_t target,
                                     uint32_t initiator)
{
    const struct vbl_qp *qp = &xrc->cm.qp;
    vbl_xrc_write_note(&(struct vbl_xrc_note){kind, vbl_ip_port(&xrc->port->ip), target, initiator,
                                              qp->srq->number, qp->srq_key, xrc->peer.tag},
                       xrc->cm.ours);
    return (struct rdma_conn_param){.private_data = xrc->cm.ours,
                                    .private_data_len = VBL_XRC_NOTE_SIZE + VBL_QP_GREETING_SIZE,
                                    .retry_count = (uint8_t)qp->options.rdma_retries,
                                    .rnr_retry_count = (uint8_t)qp->options.rdma_rnr_retries};
}

/* The answer and the reciprocal call both introduce the peer, in either order. */
static bool meet_peer(struct vbl_xrc *xrc, const struct vbl_cm_event *event,
                      const struct vbl_xrc_note *note)
{
    if (xrc->knows_peer)
        return note->tag == xrc->peer.tag;
    xrc->peer = *note;
    xrc->knows_peer =
        vbl_qp_read_greeting(&xrc->cm.qp, event->data + VBL_XRC_NOTE_SIZE, VBL_QP_GREETING_SIZE);
    return xrc->knows_peer;
}

/* The dialler is the last to come up, and speaks first. */
static void check_up(struct vbl_xrc *xrc)
{
    if (!xrc->sends || !xrc->receives)
        return;
    path_of(xrc)->up = true;
    xrc->cm.qp.may_send |= xrc->dialler;
    vbl_path_notify(path_of(xrc));
}

static void drop_id(struct rdma_cm_id **id, struct ibv_qp **reserved)
{
    if (*id)
        rdma_destroy_id(*id);
    if (*reserved)
        ibv_destroy_qp(*reserved);
    *id = NULL;
    *reserved = NULL;
}

static int open_path(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct rdma_cm_id *id = xrc->cm.id;
    vbl_path_set_ips(&qp->path, rdma_get_local_addr(id), rdma_get_peer_addr(id));
    qp->port = id->port_num;
    if (vbl_qp_open(qp, id->verbs->device))
        vbl_path_notify(&qp->path);
    else
        vbl_qp_write_greeting(qp, xrc->cm.ours + VBL_XRC_NOTE_SIZE);
    return qp->path.error.code;
}

/* ---- Our calls ---- */

static void end_call(struct vbl_xrc *xrc)
{
    vbl_cm_stop_knocking(&xrc->cm);
    drop_id(&xrc->cm.id, &xrc->reserved_out);
}

/* Any but a dialler's first. */
static void start_call(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_endpoint to = {
        .ip = qp->path.peer, .source = qp->path.local, .options = &qp->options};
    end_call(xrc);
    if (!xrc->dialler || xrc->closed) {
        vbl_ip_set_port(&to.ip, xrc->peer.port);
        qp->options.privileged_port = false;
    }
    if (!vbl_cm_resolve(&xrc->cm, &to))
        end_call(xrc);
}

/* Sets the call's param, but for the number. Returns an errno. */
static int reserve_number(struct vbl_xrc *xrc)
{
    xrc->reserved_out = vbl_xrc_reserve(xrc);
    if (!xrc->reserved_out)
        return errno;
    xrc->cm.param.qp_num = xrc->reserved_out->qp_num;
    return 0;
}

static void send_request(struct vbl_xrc *xrc)
{
    struct vbl_cm_path *cm = &xrc->cm;
    const struct vbl_initiator *initiator = xrc->initiator;
    vbl_path_set_stage(path_of(xrc), "connect");
    vbl_cm_set_ack_timeout(cm);
    cm->param = saying(xrc, xrc->dialler ? VBL_XRC_DIAL : VBL_XRC_RECIPROCAL, initiator->target,
                       initiator->verbs->qp_num);
    cm->param.qp_num = initiator->verbs->qp_num;
    cm->param.initiator_depth =
        (uint8_t)VBL_MIN(MOST_READS, cm->qp.nic->user.device->limits.max_qp_init_rd_atom);
    int number = vbl_initiator_is_ours_to_connect(xrc) ? 0 : reserve_number(xrc);
    if (number)
        fail_to(xrc, "reserve a queue-pair number", number);
    else if (rdma_connect(cm->id, &cm->param))
        vbl_path_fail_errno(path_of(xrc), errno);
    else if (xrc->dialler)
        vbl_cm_await_answer(cm);
}

/* With the route known: sends the request, or queues it behind the physical connect. */
static void request(struct vbl_xrc *xrc)
{
    struct vbl_path *path = path_of(xrc);
    if (xrc->initiator && xrc->initiator->state == VBL_INITIATOR_BROKEN)
        vbl_initiator_leave(xrc);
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
        vbl_path_set_stage(path, "wait for the shared queue pair");
        vbl_alarm_in(path->loop, &xrc->alarm, QUEUE_PATIENCE);
    }
}

/* The physical connect may be with a process that is busy, and ours need not be. */
static void lose_patience(struct vbl_alarm *alarm)
{
    struct vbl_xrc *xrc = VBL_OWNER(alarm, struct vbl_xrc, alarm);
    if (path_of(xrc)->error.code)
        return;
    if (xrc->initiator->state == VBL_INITIATOR_CONNECTS) {
        xrc->initiator->slow = true;
        xrc->waits++;
        vbl_initiator_leave(xrc);
    }
    request(xrc);
}

static bool is_on_our_device(const struct vbl_xrc *xrc)
{
    return xrc->cm.id->verbs->device == xrc->cm.qp.nic->user.device->context->device;
}

static void routed(struct vbl_xrc *xrc)
{
    if (!xrc->cm.qp.nic && open_path(xrc))
        return;
    if (is_on_our_device(xrc))
        request(xrc);
    else
        fail_to(xrc, "keep to one device", ENODEV);
}

static void accepted(struct vbl_xrc *xrc, const struct vbl_cm_event *event)
{
    struct vbl_xrc_note note;
    if (!vbl_xrc_read_note(event, &note) || note.kind != VBL_XRC_ACCEPT || !note.target ||
        !meet_peer(xrc, event, &note)) {
        vbl_path_fail(path_of(xrc), -EPROTO, "the peer at %s is not a verbline XRC listener",
                      path_of(xrc)->facts.remote);
        return;
    }
    uint8_t reads = VBL_MIN(event->reads, xrc->cm.param.initiator_depth);
    int number =
        vbl_initiator_is_ours_to_connect(xrc) ? vbl_initiator_connect(xrc, note.target, reads) : 0;
    if (number || rdma_establish(xrc->cm.id)) {
        fail_to(xrc, "complete the connect", number ? number : errno);
        return;
    }
    end_call(xrc);
    xrc->sends = true;
    vbl_path_set_stage(path_of(xrc), "reciprocal connect");
    check_up(xrc);
}

/* Returns whether it has tried again. */
static bool retry(struct vbl_xrc *xrc, const struct vbl_cm_event *reject)
{
    struct vbl_xrc_note note;
    if (vbl_xrc_read_note(reject, &note) && note.kind == VBL_XRC_NO_TARGET && xrc->reserved_out)
        xrc->tried = xrc->initiator->serial;
    else if (reject->status != IB_STALE || xrc->stale_rejects++ == MOST_STALE)
        return false;
    end_call(xrc);
    vbl_initiator_leave(xrc);
    start_call(xrc);
    return true;
}

static void hear_while_closed(struct vbl_xrc *xrc, const struct vbl_cm_event *event);

static void hear_our_call(struct vbl_cm_ear *ear, const struct vbl_cm_event *event)
{
    struct vbl_xrc *xrc = VBL_OWNER(ear, struct vbl_xrc, cm.ear);
    struct vbl_path *path = path_of(xrc);
    bool ours = event->id == xrc->cm.id && !path->asks && !path->error.code;
    if (xrc->closed)
        hear_while_closed(xrc, event);
    else if (ours && event->type == RDMA_CM_EVENT_ROUTE_RESOLVED)
        routed(xrc);
    else if (ours && event->type == RDMA_CM_EVENT_CONNECT_RESPONSE)
        accepted(xrc, event);
    else if (!ours || event->type != RDMA_CM_EVENT_REJECTED || !retry(xrc, event))
        vbl_cm_hear(ear, event);
}

/* ---- The peer's calls ---- */

static void drop_incoming(struct vbl_xrc *xrc)
{
    drop_id(&xrc->incoming, &xrc->reserved_in);
}

static void hear_their_call(struct vbl_cm_ear *ear, const struct vbl_cm_event *event)
{
    struct vbl_xrc *xrc = VBL_OWNER(ear, struct vbl_xrc, ear);
    if (event->type == RDMA_CM_EVENT_ADDR_CHANGE)
        return;
    drop_incoming(xrc);
    /* The caller disconnects as soon as it has established. */
    if (event->type == RDMA_CM_EVENT_ESTABLISHED || event->type == RDMA_CM_EVENT_DISCONNECTED) {
        xrc->receives = true;
        check_up(xrc);
    } else if (!path_of(xrc)->up) {
        vbl_path_fail_errno(path_of(xrc), ECONNRESET);
    }
}

static void hold_incoming(struct vbl_xrc *xrc, struct rdma_cm_id *id)
{
    drop_incoming(xrc);
    xrc->incoming = id;
    id->context = &xrc->ear;
}

/* Returns whether it has accepted. If not, and the path has not failed, the peer will try again. */
static bool take_call(struct vbl_xrc *xrc, const struct vbl_xrc_note *note, uint8_t reads)
{
    const struct vbl_error *error = &path_of(xrc)->error;
    reads = (uint8_t)VBL_MIN(reads, xrc->cm.qp.nic->user.device->limits.max_qp_rd_atom);
    int number = note->target ? vbl_target_open(xrc, note) : vbl_target_create(xrc, reads);
    if (!number && note->target && !(xrc->reserved_in = vbl_xrc_reserve(xrc)))
        number = errno;
    if (!number) {
        struct rdma_conn_param param = saying(xrc, VBL_XRC_ACCEPT, xrc->target->qp_num, 0);
        param.qp_num = (xrc->reserved_in ? xrc->reserved_in : xrc->target)->qp_num;
        param.responder_resources = reads;
        if (!rdma_accept(xrc->incoming, &param)) {
            xrc->cm.qp.cut_short = 1;
            return true;
        }
        number = errno;
    }
    if (number == ENOENT && note->target && !xrc->target) {
        struct rdma_conn_param param = saying(xrc, VBL_XRC_NO_TARGET, 0, 0);
        rdma_reject(xrc->incoming, param.private_data, param.private_data_len);
    } else {
        char refusal[VBL_REFUSAL_SIZE];
        fail_to(xrc, "accept a connect", number);
        vbl_write_refusal(refusal, error);
        rdma_reject(xrc->incoming, refusal, sizeof refusal);
    }
    drop_incoming(xrc);
    return false;
}

static void answer(struct vbl_qp *qp, bool accept, struct vbl_span data)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    if (!xrc->cm.id)
        return;
    if (!accept || open_path(xrc)) {
        vbl_cm_answer(qp, false, data);
        end_call(xrc);
    } else {
        hold_incoming(xrc, xrc->cm.id);
        xrc->cm.id = NULL;
        xrc->receives = take_call(xrc, &xrc->peer, xrc->cm.most_responses);
    }
    xrc->peer_gone = !xrc->receives;
    if (xrc->receives)
        start_call(xrc);
    else
        vbl_path_fail(&qp->path, -ECONNRESET, "%s was asked to connect another XRC queue pair",
                      qp->path.facts.remote);
}

bool vbl_xrc_called(struct vbl_xrc *xrc, const struct vbl_cm_event *event,
                    const struct vbl_xrc_note *note)
{
    struct vbl_path *path = path_of(xrc);
    if (note->kind == VBL_XRC_HANG_UP || note->kind == VBL_XRC_BREAK) {
        hold_incoming(xrc, event->id);
        xrc->peer_gone = true;
        if (note->kind == VBL_XRC_BREAK)
            vbl_path_fail(path, -EIO, "the XRC path failed at the end of %s", path->facts.remote);
        vbl_path_fail_errno(path, ECONNRESET);
        vbl_schedule(path->loop, &xrc->task);
        return true;
    }
    if (note->kind != VBL_XRC_RECIPROCAL || !xrc->dialler || xrc->target || path->error.code ||
        !meet_peer(xrc, event, note))
        return false;
    hold_incoming(xrc, event->id);
    take_call(xrc, note, event->responses);
    return true;
}

/* ---- Ending ---- */

static void finish(struct vbl_xrc *xrc)
{
    struct vbl_xrc_port *port = xrc->port;
    end_call(xrc);
    drop_incoming(xrc);
    vbl_initiator_leave(xrc);
    if (xrc->target)
        ibv_destroy_qp(xrc->target);
    if (port)
        vbl_xrc_port_put(port);
    path_of(xrc)->task = NULL;
    vbl_cancel(&xrc->task);
    vbl_alarm_stop(path_of(xrc)->loop, &xrc->alarm);
    if (vbl_listed(&xrc->cm.node))
        xrc->cm.home->lingering_count--;
    vbl_list_remove(&xrc->cm.node);
    vbl_cm_close(&xrc->cm.qp);
}

/* The device may still read a closed path's buffers, and the peer still spend its credit. */
static void wind_down(struct vbl_xrc *xrc)
{
    struct vbl_nic *nic = xrc->cm.qp.nic;
    if (!xrc->port || !xrc->knows_peer || atomic_load(&nic->user.broken) ||
        (xrc->peer_gone && !xrc->in_flight)) {
        finish(xrc);
    } else if (!xrc->in_flight && !xrc->called) {
        xrc->called = true;
        vbl_initiator_leave(xrc);
        start_call(xrc);
    }
}

/* A call that fails is made again at the next tick. */
static void hear_while_closed(struct vbl_xrc *xrc, const struct vbl_cm_event *event)
{
    struct vbl_cm_path *cm = &xrc->cm;
    if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED &&
        !rdma_resolve_route(cm->id, cm->qp.options.timeout_ms))
        return;
    cm->param = saying(xrc, xrc->failed ? VBL_XRC_BREAK : VBL_XRC_HANG_UP, 0, 0);
    if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED && is_on_our_device(xrc) &&
        !reserve_number(xrc) && !rdma_connect(cm->id, &cm->param))
        return;
    end_call(xrc);
    xrc->peer_gone |= event->type == RDMA_CM_EVENT_REJECTED && event->status != IB_STALE;
    wind_down(xrc);
}

static void tick(struct vbl_alarm *alarm)
{
    struct vbl_xrc *xrc = VBL_OWNER(alarm, struct vbl_xrc, alarm);
    if (!--xrc->ticks_left) {
        finish(xrc);
        return;
    }
    vbl_alarm_in(path_of(xrc)->loop, alarm, TICK);
    xrc->called = xrc->cm.id != NULL;
    wind_down(xrc);
}

static void tend(struct vbl_task *task)
{
    struct vbl_xrc *xrc = VBL_OWNER(task, struct vbl_xrc, task);
    if (xrc->closed)
        wind_down(xrc);
    else if (xrc->peer_gone && !xrc->in_flight)
        drop_incoming(xrc); /* which answers the hang-up */
    else if (xrc->queued && !path_of(xrc)->error.code)
        request(xrc);
}

static void close_path(struct vbl_qp *qp)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    struct vbl_cm *home = xrc->cm.home;
    if (!xrc->port) {
        finish(xrc);
        return;
    }
    vbl_qp_unwatch(qp);
    xrc->closed = true;
    xrc->failed = qp->path.up && qp->path.error.code;
    vbl_path_fail(&qp->path, -ECANCELED, "the path is closed");
    qp->path.task = &xrc->task;
    end_call(xrc);
    if (!xrc->in_flight)
        vbl_initiator_leave(xrc);
    xrc->ticks_left = qp->path.up && home->lingering_count < MOST_LINGERING ? LINGER_TICKS : 1;
    xrc->alarm.ring = tick;
    vbl_alarm_in(qp->path.loop, &xrc->alarm, TICK);
    vbl_list_add(&home->lingering, &xrc->cm.node);
    home->lingering_count++;
    wind_down(xrc);
}

/* What a peer sends to an SRQ that has gone stops the initiator under its other connections. */
void vbl_xrc_finish_all(struct vbl_cm *home)
{
    uint64_t deadline = vbl_list_empty(&home->lingering) ? 0 : vbl_clock() + CLOSE_PATIENCE;
    while (!vbl_list_empty(&home->lingering) && vbl_clock() < deadline) {
        poll(&(struct pollfd){.fd = home->channel->fd, .events = POLLIN}, 1, 1);
        home->task.run(&home->task);
        VBL_EACH (node, &home->lingering) {
            struct vbl_xrc *xrc = VBL_OWNER(node, struct vbl_xrc, cm.node);
            vbl_qp_drain(&xrc->cm.qp);
            wind_down(xrc);
        }
    }
    VBL_EACH (node, &home->lingering)
        finish(VBL_OWNER(node, struct vbl_xrc, cm.node));
}

/* ---- The manager ---- */

static int attach(struct vbl_qp *qp)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    struct vbl_error *error = &qp->path.error;
    struct ibv_xrcd *domain = vbl_xrc_domain(qp->nic, error);
    if (!domain || vbl_srq_join(qp, domain, error))
        return error->code;
    qp->cq = qp->srq->cq;
    uint32_t tag;
    do {
        if (vbl_random(&tag, sizeof tag, error))
            return error->code;
    } while (vbl_srq_find_xrc(qp->nic, tag));
    xrc->port = vbl_xrc_port_get(xrc);
    if (xrc->port)
        vbl_srq_enrol(qp, tag);
    return error->code;
}

static const struct vbl_manager manager = {
    .name = "xrc",
    .attach = attach,
    .post = vbl_initiator_post,
    .close = close_path,
    .answer = answer,
    .move = vbl_cm_move,
};

static struct vbl_cm_path *new_path(struct vbl_cm *home, const struct vbl_endpoint *end)
{
    struct vbl_xrc *xrc = calloc(1, sizeof *xrc);
    if (!xrc)
        return NULL;
    vbl_cm_path_init(&xrc->cm, home, &manager, end);
    path_of(xrc)->direct = NULL;
    xrc->cm.ear.hear = hear_our_call;
    xrc->ear.hear = hear_their_call;
    xrc->task.run = tend;
    xrc->alarm = (struct vbl_alarm){.ring = lose_patience, .patient = true};
    xrc->dialler = true;
    return &xrc->cm;
}

static bool take_dial(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)cm;
    struct vbl_xrc_note note;
    xrc->dialler = false;
    return vbl_xrc_read_note(event, &note) && note.kind == VBL_XRC_DIAL &&
           meet_peer(xrc, event, &note);
}

static const struct vbl_cm_scheme scheme = {"rdma-xrc://", new_path, take_dial};

int vbl_xrc_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                 struct vbl_error *error)
{
    return vbl_cm_dial(&scheme, loop, to, path, error);
}

int vbl_xrc_listen(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_door **door,
                   struct vbl_error *error)
{
    return vbl_cm_listen(&scheme, loop, at, door, error);
}
