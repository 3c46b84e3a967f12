/* The paths of one loop to one host share a send queue. Every request is signalled, so that a path
 * which closes learns when the device is done with its buffers without help from the others.
 *
 * Work for which the queue has no room waits in order, up to rdma_send_depth for each path. */
#include "path/verbs/xrc/xrc.h"

#define DEPTH 256U
#define MAX_WAITS 2 /* A path waits behind so many slow connects, and then makes its own. */

struct waiting {
    struct vbl_list node;
    struct vbl_xrc *xrc;
    struct ibv_send_wr request;
    struct ibv_sge part;
    uint8_t inlined[];
};

static void wake_users(struct vbl_initiator *initiator)
{
    VBL_EACH (xrc, struct vbl_xrc, &initiator->users, user)
        vbl_schedule(xrc->cm.qp.path.loop, &xrc->task);
}

/* Those that are only queued for it will find another. */
static void fail_initiator(struct vbl_initiator *initiator, const char *why)
{
    initiator->state = VBL_INITIATOR_BROKEN;
    vbl_list_remove(&initiator->node);
    VBL_EACH (xrc, struct vbl_xrc, &initiator->users, user) {
        struct vbl_path *path = &xrc->cm.qp.path;
        if (!xrc->queued)
            vbl_path_fail(path, -EIO,
                          "the queue pair on %s that all connections to %s share failed: %s",
                          path->info.device, vbl_ip_host_text(&path->peer).text, why);
    }
    wake_users(initiator);
}

/* The send queue has room for them all. */
static int post_now(struct vbl_xrc *xrc, struct ibv_send_wr *requests)
{
    struct vbl_initiator *initiator = xrc->initiator;
    for (struct ibv_send_wr *each = requests; each; each = each->next) {
        initiator->posted[(initiator->first + initiator->count++) % initiator->depth] =
            (struct vbl_initiator_slot){xrc, each->wr_id};
        xrc->in_flight++;
        each->wr_id = (uintptr_t)&initiator->handler;
        each->send_flags |= IBV_SEND_SIGNALED;
        each->qp_type.xrc.remote_srqn = xrc->peer.srq;
        if (each->opcode == IBV_WR_SEND) {
            each->opcode = IBV_WR_SEND_WITH_IMM;
            each->imm_data = htobe32(xrc->peer.tag);
        }
    }
    struct ibv_send_wr *refused = requests;
    int number = ibv_post_send(initiator->verbs, requests, &refused);
    for (; number && refused; refused = refused->next) {
        initiator->count--;
        xrc->in_flight--;
    }
    return number;
}

static int keep_for_later(struct vbl_xrc *xrc, const struct ibv_send_wr *request)
{
    struct ibv_sge part = *request->sg_list;
    size_t inlined = request->send_flags & IBV_SEND_INLINE ? part.length : 0;
    struct waiting *work = malloc(sizeof *work + inlined);
    if (!work)
        return ENOMEM;
    *work = (struct waiting){.xrc = xrc, .request = *request, .part = part};
    work->request.next = NULL;
    work->request.sg_list = &work->part;
    if (inlined)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): that is how verbs names a buffer */
        work->part.addr = (uintptr_t)memcpy(work->inlined, (void *)(uintptr_t)part.addr, inlined);
    vbl_list_add(&xrc->initiator->backlog, &work->node);
    return 0;
}

int vbl_initiator_post(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    struct vbl_xrc *xrc = (struct vbl_xrc *)qp;
    struct vbl_initiator *initiator = xrc->initiator;
    if (!xrc->sends || qp->path.error.code)
        return ENOTCONN;
    unsigned count = 0;
    for (const struct ibv_send_wr *each = requests; each; each = each->next)
        count++;
    if (vbl_list_empty(&initiator->backlog) && initiator->count + count <= initiator->depth)
        return post_now(xrc, requests);
    int number = 0;
    for (; requests && !number; requests = requests->next)
        number = keep_for_later(xrc, requests);
    return number;
}

static void complete(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_initiator *initiator = CONTAINER_OF(handler, struct vbl_initiator, handler);
    if (!initiator->verbs)
        return;
    struct vbl_initiator_slot slot = initiator->posted[initiator->first];
    struct vbl_xrc *xrc = slot.xrc;
    struct ibv_wc its = *completion;
    initiator->first = (initiator->first + 1) % initiator->depth;
    initiator->count--;
    if (!--xrc->in_flight && xrc->cm.qp.path.error.code)
        vbl_schedule(xrc->cm.qp.path.loop, &xrc->task);
    its.wr_id = slot.id;
    /* The peer's SRQ or probe target is gone, and so is its loop. */
    if (its.status == IBV_WC_REM_INV_REQ_ERR || its.status == IBV_WC_REM_ACCESS_ERR)
        vbl_path_fail_errno(&xrc->cm.qp.path, ECONNRESET);
    vbl_complete(&its);
    if (its.status != IBV_WC_SUCCESS && initiator->state != VBL_INITIATOR_BROKEN)
        fail_initiator(initiator, ibv_wc_status_str(its.status));
    /* There is room for a chain, so the backlog is never left without a completion to come. */
    while (initiator->count < initiator->depth && !vbl_list_empty(&initiator->backlog)) {
        struct waiting *work = VBL_POP(struct waiting, &initiator->backlog, node);
        struct vbl_qp *qp = &work->xrc->cm.qp;
        int number = qp->path.error.code ? 0 : post_now(work->xrc, &work->request);
        if (number)
            vbl_qp_fail_to_post(qp, number);
        free(work);
    }
}

static int create_qp(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes)
{
    struct vbl_initiator *initiator = ((struct vbl_xrc *)qp)->initiator;
    initiator->verbs = ibv_create_qp(qp->device->pd, attributes);
    return initiator->verbs ? 0 : -1;
}

static void add_user(struct vbl_initiator *initiator, struct vbl_xrc *xrc)
{
    xrc->initiator = initiator;
    xrc->cm.qp.sq.cq = initiator->cq;
    xrc->cm.qp.sq.inline_size = initiator->inline_size;
    vbl_list_add(&initiator->users, &xrc->user);
}

static int make_new(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_error *error = &qp->path.error;
    unsigned depth = VBL_MIN(DEPTH, (unsigned)qp->device->limits.max_qp_wr);
    struct vbl_initiator *made = calloc(1, sizeof *made + depth * sizeof made->posted[0]);
    if (!vbl_allocated(made, error) || !(made->cq = vbl_cq_reserve(qp->nic, depth, error))) {
        free(made);
        return error->code;
    }
    made->handler.complete = complete;
    made->depth = depth;
    made->alone = vbl_xrc_is_alone(xrc);
    made->serial = ++xrc->port->last_serial;
    vbl_list_init(&made->users);
    vbl_list_init(&made->backlog);
    add_user(made, xrc);
    struct ibv_qp_init_attr attributes = {.send_cq = made->cq->cq,
                                          .qp_type = IBV_QPT_XRC_SEND,
                                          .cap = {.max_send_wr = depth, .max_send_sge = 1}};
    if (vbl_qp_create(qp, &attributes, create_qp))
        return error->code;
    made->inline_size = qp->sq.inline_size;
    made->pinned = vbl_qp_pins(qp->device, &attributes.cap);
    vbl_memlock_add(made->pinned);
    vbl_list_add(&xrc->port->initiators, &made->node);
    return 0;
}

/* What the queue pair takes from its first user's options must be the same for the rest. */
static bool suits(const struct vbl_initiator *initiator, const struct vbl_xrc *xrc)
{
    const struct vbl_xrc *first = VBL_FIRST(struct vbl_xrc, &initiator->users, user);
    const struct vbl_qp *ours = &xrc->cm.qp, *theirs = &first->cm.qp;
    return initiator->serial > xrc->tried && !initiator->alone && !vbl_xrc_is_alone(xrc) &&
           vbl_ip_same_host(&theirs->path.peer, &ours->path.peer) &&
           theirs->options.tos == ours->options.tos &&
           theirs->options.rdma_ack_timeout == ours->options.rdma_ack_timeout &&
           theirs->options.rdma_retries == ours->options.rdma_retries;
}

int vbl_initiator_join(struct vbl_xrc *xrc)
{
    VBL_EACH (each, struct vbl_initiator, &xrc->port->initiators, node) {
        if (suits(each, xrc) &&
            (each->state == VBL_INITIATOR_UP || (!each->slow && xrc->waits < MAX_WAITS))) {
            add_user(each, xrc);
            return 0;
        }
    }
    return make_new(xrc);
}

bool vbl_initiator_is_ours_to_connect(const struct vbl_xrc *xrc)
{
    return xrc->initiator->state == VBL_INITIATOR_CONNECTS &&
           xrc->initiator->users.next == &xrc->user;
}

int vbl_initiator_connect(struct vbl_xrc *xrc, uint32_t target, uint8_t reads)
{
    struct vbl_initiator *initiator = xrc->initiator;
    int number = vbl_xrc_to_rts(initiator->verbs, xrc->cm.id, reads);
    if (number)
        return number;
    initiator->target = target;
    initiator->state = VBL_INITIATOR_UP;
    initiator->alone = vbl_xrc_is_alone(xrc); /* A dialler has only now learnt about its peer. */
    wake_users(initiator);
    return 0;
}

void vbl_initiator_leave(struct vbl_xrc *xrc)
{
    struct vbl_initiator *initiator = xrc->initiator;
    if (!initiator)
        return;
    bool ends = xrc->in_flight || vbl_initiator_is_ours_to_connect(xrc);
    vbl_list_remove(&xrc->user);
    VBL_EACH (work, struct waiting, &initiator->backlog, node) {
        if (work->xrc == xrc) {
            vbl_list_remove(&work->node);
            free(work);
        }
    }
    xrc->initiator = NULL;
    xrc->cm.qp.sq.cq = xrc->cm.qp.srq->cq;
    xrc->in_flight = 0;
    xrc->sends = xrc->queued = false;
    if (ends || vbl_list_empty(&initiator->users)) {
        fail_initiator(initiator, "its work does not complete");
        if (initiator->verbs)
            ibv_destroy_qp(initiator->verbs);
        initiator->verbs = NULL;
        vbl_cq_poll_all(initiator->cq);
        VBL_EACH (other, struct vbl_xrc, &initiator->users, user)
            other->in_flight = 0;
    }
    if (vbl_list_empty(&initiator->users)) {
        vbl_cq_unreserve(initiator->cq, initiator->depth);
        vbl_memlock_remove(initiator->pinned);
        free(initiator);
    }
}
