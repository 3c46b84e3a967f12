/* Receive queues: a queue pair's own, one that several share, and XRC's. */
#include "rdma.h"

struct srq {
    struct object object;
    struct ibv_srq verbs;
    struct srq *next;
    struct receives receives;
    struct ibv_xrcd *xrcd;
    const struct domain *domain;
    uint32_t number;
};

static struct srq *srqs;

void srqs_begin(void)
{
    srqs = NULL;
}

int srqs_of(const struct process *process)
{
    int count = 0;
    for (const struct srq *each = srqs; each; each = each->next)
        count += each->receives.process == process;
    return count;
}

void srqs_release(const struct process *process)
{
    for (struct srq **link = &srqs; *link;) {
        if ((*link)->receives.process == process)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
}

struct receives *srq_receives(struct ibv_srq *verbs)
{
    return &((struct srq *)object_of(verbs))->receives;
}

static struct srq *numbered(const struct device *device, uint32_t number)
{
    struct srq *srq = srqs;
    while (srq && (srq->number != number || srq->object.context->device != device))
        srq = srq->next;
    return srq;
}

struct receives *srq_find(const struct qp *target, uint32_t number)
{
    struct srq *srq = numbered(target->object.context->device, number);
    return srq && srq->domain == target->domain ? &srq->receives : NULL;
}

/* ---- Completions ---- */

static void complete(struct receives *queue, struct qp *qp, struct ibv_wc wc)
{
    wc.wr_id = queue->first->id;
    wc.qp_num = qp->number;
    queue->first = queue->first->next;
    cq_add(queue->cq ? queue->cq : qp->verbs.recv_cq,
           (struct completion){NULL, wc, qp, NULL, queue});
}

static void flush_one(struct receives *queue, struct qp *qp)
{
    complete(queue, qp,
             (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR, .opcode = JUNK, .byte_len = JUNK});
}

void receives_flush(struct qp *qp)
{
    while (qp->own.first)
        flush_one(&qp->own, qp);
}

void receives_cut_short(struct qp *qp)
{
    struct receives *queue = qp->receives;
    if (!queue->first)
        return;
    if (card_of(&qp->object)->loses_receives) {
        COUNT("srq: a receive is lost with its queue pair");
        queue->first = queue->first->next;
        queue->count--;
    } else {
        flush_one(queue, qp);
    }
}

/* Posting fills a buffer with junk. A queue pair's own keeps its first bytes, by which a raw path
 * tells whether a message has begun. */
static size_t kept_of(const struct receives *queue, const struct work *receive)
{
    return queue->own ? LEAST(receive->part.length, 8) : 0;
}

enum ibv_wc_status receives_take(struct receives *queue, struct qp *qp, const struct work *send)
{
    const struct work *receive = queue->first;
    /* Messages from two queue pairs may overlap, and then complete out of order. */
    if (card_of(&qp->object)->srq_defers && queue->last_user && queue->last_user != qp && one_in(4))
        queue->defers_until = now + spread(10 * US, 10 * MS);
    queue->last_user = qp;
    REQUIRE(!receive || receive->held_until <= now,
            "a SEND finds only receives that the SRQ has deferred, which ends an iWARP connection");
    if (!receive && peers_are_raw)
        return IBV_WC_REM_OP_ERR; /* Only iWARP gets here, and hangs up. */
    REQUIRE(receive, "a SEND finds no receive posted, which %s",
            qp->object.context->device->iwarp ? "ends an iWARP connection" : "leans on RNR retry");
    if (send->part.length > receive->part.length) {
        REQUIRE(peers_are_raw, "a SEND is longer than its receive");
        complete(queue, qp,
                 (struct ibv_wc){.status = IBV_WC_LOC_LEN_ERR, .opcode = JUNK, .byte_len = JUNK});
        return IBV_WC_REM_INV_REQ_ERR;
    }
    region_check(queue->pd, receive->part.lkey, receive->part.addr, receive->part.length,
                 IBV_ACCESS_LOCAL_WRITE);
    uint8_t *to = (uint8_t *)(uintptr_t)receive->part.addr;
    size_t kept = kept_of(queue, receive), junk = receive->part.length - kept;
    REQUIRE(queue->process->hostile ||
                (!memcmp(to, receive->bytes, kept) &&
                 (!junk || (to[kept] == JUNK && !memcmp(to + kept, to + kept + 1, junk - 1)))),
            "a receive's buffer is written while it is posted");
    memcpy(to, send->bytes, send->part.length);
    maybe_corrupt(send, to);
    if (queue != &qp->own && !qp->domain)
        COUNT("srq: a SEND lands in a shared queue");
    complete(queue, qp,
             (struct ibv_wc){.opcode = IBV_WC_RECV,
                             .byte_len = send->part.length,
                             .imm_data = send->has_immediate ? send->immediate : JUNK,
                             .wc_flags = send->has_immediate ? IBV_WC_WITH_IMM : 0});
    return IBV_WC_SUCCESS;
}

/* ---- What the library calls ---- */

static void post(struct receives *queue, const struct ibv_recv_wr *request)
{
    for (; request; request = request->next) {
        struct work *work = work_new(request->wr_id, request->sg_list, request->num_sge);
        REQUIRE(queue->count++ < queue->depth, "the receive queue of %u overflows", queue->depth);
        region_check(queue->pd, work->part.lkey, work->part.addr, work->part.length,
                     IBV_ACCESS_LOCAL_WRITE);
        /* From here on the device may write it. */
        uint8_t *buffer = (uint8_t *)(uintptr_t)work->part.addr;
        size_t kept = kept_of(queue, work);
        work->bytes = kept ? memcpy(run_bytes(kept), buffer, kept) : buffer;
        memset(buffer + kept, JUNK, work->part.length - kept);
        work->held_until = queue->defers_until;
        *(queue->first ? &queue->last->next : &queue->first) = work;
        queue->last = work;
    }
}

int sim_ibv_post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request,
                      struct ibv_recv_wr **refused)
{
    *refused = request;
    struct qp *qp = (struct qp *)object_of(verbs);
    if (FAILS(ENOMEM))
        return post_error(&qp->object, ENOMEM);
    if (qp->state == IBV_QPS_ERR && card_of(&qp->object)->refuses_after_error)
        return post_error(&qp->object, EINVAL);
    REQUIRE(qp->state != IBV_QPS_RESET, "a receive is posted before INIT");
    REQUIRE(qp->receives == &qp->own, "a queue pair with an SRQ takes no receives");
    post(&qp->own, request);
    if (qp->state == IBV_QPS_ERR && !qp->object.context->listing->gone)
        receives_flush(qp);
    return 0;
}

int sim_ibv_post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request,
                          struct ibv_recv_wr **refused)
{
    *refused = request;
    if (FAILS(ENOMEM))
        return post_error(object_of(verbs), ENOMEM);
    if (object_of(verbs)->context->device->srq == CLAIMED)
        return post_error(object_of(verbs), EOPNOTSUPP);
    post(srq_receives(verbs), request);
    return 0;
}

struct ibv_srq *sim_ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attributes)
{
    await_firmware();
    struct context *context = object_of(pd)->context;
    size_t pinned = ring_size(pd->context, 32 * (2 * (size_t)attributes->attr.max_wr + 1));
    if (FAILS(ENOMEM) || is_removed(&context->verbs) || !may_pin(pinned))
        return NULL;
    REQUIRE(context->device->srq && attributes->attr.max_sge == 1 &&
                attributes->attr.max_wr <= (uint32_t)context->device->max_qp_wr,
            "an SRQ is beyond the device");
    struct srq *srq = NEW(struct srq);
    object_init(&srq->object, "SRQ", pd->context);
    object_pin(&srq->object, pinned);
    object_of(pd)->users++;
    srq->verbs =
        (struct ibv_srq){.context = pd->context, .srq_context = attributes->srq_context, .pd = pd};
    srq->receives = (struct receives){.depth = attributes->attr.max_wr, .pd = pd, .process = self};
    /* The lowest that is free, so that a late SEND finds a stranger there. */
    for (srq->number = 1; numbered(context->device, srq->number);)
        srq->number++;
    srq->next = srqs;
    srqs = srq;
    return &srq->verbs;
}

struct ibv_srq *sim_ibv_create_srq_ex(struct ibv_context *context,
                                      struct ibv_srq_init_attr_ex *attributes)
{
    REQUIRE(attributes->comp_mask == (IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                      IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ) &&
                attributes->srq_type == IBV_SRQT_XRC,
            "an XRC SRQ needs its type, PD, domain and CQ");
    REQUIRE(attributes->cq->context == context && attributes->xrcd->context == context,
            "an XRC SRQ's parts are on another device");
    struct ibv_srq *verbs = sim_ibv_create_srq(
        attributes->pd, &(struct ibv_srq_init_attr){attributes->srq_context, attributes->attr});
    if (!verbs)
        return NULL;
    struct srq *srq = (struct srq *)object_of(verbs);
    srq->xrcd = attributes->xrcd;
    srq->domain = domain_of(srq->xrcd);
    srq->receives.cq = attributes->cq;
    object_of(srq->xrcd)->users++;
    object_of(attributes->cq)->users++;
    return verbs;
}

int sim_ibv_get_srq_num(struct ibv_srq *verbs, uint32_t *number)
{
    const struct srq *srq = (struct srq *)object_of(verbs);
    *number = srq->number;
    return srq->domain ? 0 : EOPNOTSUPP;
}

int sim_ibv_destroy_srq(struct ibv_srq *verbs)
{
    await_firmware();
    enter();
    struct srq *srq = (struct srq *)object_of(verbs), **link = &srqs;
    while (*link != srq)
        link = &(*link)->next;
    *link = srq->next;
    object_of(verbs->pd)->users--;
    if (srq->xrcd) {
        object_of(srq->xrcd)->users--;
        object_of(srq->receives.cq)->users--;
    }
    return object_destroy(&srq->object, sizeof *verbs);
}
