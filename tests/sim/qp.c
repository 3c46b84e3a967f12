/* A work request travels as one packet. RoCE completes it when it is acknowledged and gives up
 * after its retries. iWARP completes it once TCP has it, and TCP goes on trying after a close. */
#include "faults.h"
#include "rdma.h"

#define IWARP_RETRY (200 * MS)
#define IWARP_RETRIES 12
#define CLOSE IBV_WR_TSO /* stands for the end of iWARP's TCP stream */

struct packet {
    struct timer timer;
    struct qp *to;
    struct work *work;         /* NULL in an acknowledgement */
    uint64_t expected;         /* NEVER in iWARP's reset */
    enum ibv_wc_status denial; /* of the expected one */
};

struct qp *qps;
bool refuses_next_send;

static bool is_iwarp(const struct qp *qp)
{
    return qp->object.context->device->iwarp;
}

/* These take their turn in the send queue, and the peer sees nothing of them. */
static bool is_local(const struct work *work)
{
    return work->opcode == IBV_WR_BIND_MW || work->opcode == IBV_WR_LOCAL_INV;
}

static uint8_t *buffer_of(const struct work *work)
{
    return (uint8_t *)(uintptr_t)work->part.addr;
}

/* ---- Completions ---- */

static void check_buffer(const struct qp *qp, const struct work *work)
{
    if (work->inlined || !work->part.length)
        return;
    bool read = work->opcode == IBV_WR_RDMA_READ;
    bool iwarp_card = is_iwarp(qp) && !qp->object.context->device->soft;
    int sink = IBV_ACCESS_LOCAL_WRITE | (iwarp_card ? IBV_ACCESS_REMOTE_WRITE : 0);
    struct ibv_sge parts[] = {work->part, work->second};
    parts[0].length -= parts[1].length;
    const uint8_t *posted = work->bytes;
    for (size_t i = 0; i < LENGTH(parts) && parts[i].length; posted += parts[i++].length) {
        region_check(qp->verbs.pd, parts[i].lkey, parts[i].addr, parts[i].length, read ? sink : 0);
        REQUIRE(read || !memcmp((void *)(uintptr_t)parts[i].addr, posted, parts[i].length),
                "a send's buffer changes before its completion has been polled");
    }
}

static void report(struct qp *qp, struct work *work, enum ibv_wc_status status)
{
    /* After an error, only the id and the status mean anything. */
    static const enum ibv_wc_opcode opcodes[] = {[IBV_WR_SEND] = IBV_WC_SEND,
                                                 [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
                                                 [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
                                                 [IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
                                                 [IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV};
    struct ibv_wc wc = {.wr_id = work->id,
                        .status = status,
                        .qp_num = qp->number,
                        .opcode = status ? JUNK : opcodes[work->opcode]};
    if ((work->signalled || status) && !work->reported)
        cq_add(qp->verbs.send_cq, (struct completion){NULL, wc, qp, work, NULL});
    work->reported = true;
}

static void complete_send(struct qp *qp, enum ibv_wc_status status)
{
    struct work *work = qp->completed;
    qp->completed = work->next;
    if (work->opcode == IBV_WR_RDMA_READ && !status && work->part.length) {
        check_buffer(qp, work);
        region_check_order(work->part.lkey);
        memcpy(buffer_of(work), work->bytes, work->part.length);
    }
    report(qp, work, status);
}

static void complete_done(struct qp *qp)
{
    while (qp->state == IBV_QPS_RTS && qp->completed && qp->completed->done)
        complete_send(qp, IBV_WC_SUCCESS);
    if (qp->state != IBV_QPS_RTS || !is_iwarp(qp) || !qp->object.context->device->soft)
        return;
    /* Soft-iWARP does not keep a completion back for an earlier READ's. */
    for (struct work *work = qp->completed; work && work != qp->sent; work = work->next) {
        if (work->opcode != IBV_WR_RDMA_READ && !work->done)
            break;
        if (work->opcode != IBV_WR_RDMA_READ)
            report(qp, work, IBV_WC_SUCCESS);
    }
}

static void flush(struct qp *qp)
{
    if (qp->object.context->listing->gone)
        return;
    while (qp->completed)
        complete_send(qp, IBV_WC_WR_FLUSH_ERR);
    receives_flush(qp);
}

/* An unsignalled send keeps its slot and its buffer until a later one's completion is polled. */
void qp_retire(struct qp *qp, const struct work *work)
{
    for (; qp->retired && qp->retired->number <= work->number; qp->retired = qp->retired->next) {
        if (!qp->object.destroyed) {
            check_buffer(qp, qp->retired);
            qp->send_count--;
        }
    }
}

/* ---- The wire ---- */

static void arrive(struct timer *timer);
static void retry(struct timer *timer);

/* Returns NULL if it is lost. */
static struct packet *emit(struct qp *qp, struct work *work, uint64_t expected, size_t size)
{
    uint64_t at =
        is_loopback(qp) ? now + US : net_send(qp->route, RDMA_TRAFFIC, size, &qp->last_arrival);
    if (at == NEVER || !qp->peer || qp->object.context->listing->gone)
        return NULL;
    struct packet *packet = run_bytes(sizeof *packet);
    *packet = (struct packet){{0}, qp->peer, work, expected, IBV_WC_SUCCESS};
    timer_set(&packet->timer, at, arrive);
    return packet;
}

static void arm_retry(struct qp *qp)
{
    timer_set(&qp->retry,
              now + (is_iwarp(qp) ? IWARP_RETRY << qp->retries : (uint64_t)4096 << qp->ack_timeout),
              retry);
}

static void transmit(struct timer *doorbell)
{
    struct qp *qp = OWNER(doorbell, struct qp, doorbell);
    for (struct work *work; (work = qp->sent); qp->sent = work->next) {
        bool read = work->opcode == IBV_WR_RDMA_READ;
        if (!work->done)
            check_buffer(qp, work);
        if (work->local && work->opcode == IBV_WR_BIND_MW)
            window_bind(qp, work->local);
        else if (work->local)
            window_invalidate(qp, work->remote_key);
        work->local = NULL;
        work->done |= is_iwarp(qp) && !read;
        emit(qp, work, 0, read ? 0 : work->part.length);
    }
    if (qp->acked && !qp->retry.slot)
        arm_retry(qp);
    complete_done(qp);
}

static void go_quiet(struct qp *qp)
{
    qp->acked = qp->sent = NULL;
    timer_stop(&qp->doorbell);
    timer_stop(&qp->retry);
}

static void append(struct qp *qp, struct work *work)
{
    work->number = qp->posted++;
    if (qp->last)
        qp->last->next = work;
    qp->last = work;
    qp->retired = qp->retired ? qp->retired : work;
    qp->completed = qp->completed ? qp->completed : work;
    if (qp->state != IBV_QPS_RTS)
        return;
    qp->acked = qp->acked ? qp->acked : work;
    qp->sent = qp->sent ? qp->sent : work;
    if (!qp->doorbell.slot)
        timer_set(&qp->doorbell, now + below(20 * US), transmit);
}

/* What iWARP has not handed to TCP is lost; the rest is followed by the end of the stream. */
static void close_stream(struct qp *qp)
{
    struct work *end = NEW(struct work), *unacked = qp->acked, **link = &qp->acked;
    for (; unacked != qp->sent; unacked = unacked->next, link = &(*link)->next) {
        *link = run_bytes(sizeof **link);
        **link = *unacked;
        (*link)->done = true;
    }
    *end = (struct work){.number = qp->sent ? qp->sent->number : qp->posted, .opcode = CLOSE};
    *link = qp->sent = end;
    transmit(&qp->doorbell);
}

/* A packet stands for several, so one that is on its way may have begun to arrive. */
static bool is_amid_a_send(const struct qp *qp)
{
    const struct work *work = qp->peer ? qp->peer->acked : NULL;
    while (work && work != qp->peer->sent && work->number < qp->expected)
        work = work->next;
    return work && work != qp->peer->sent && work->opcode == IBV_WR_SEND && one_in(2);
}

void qp_stop(struct qp *qp)
{
    bool was_open = qp->state == IBV_QPS_RTS;
    if (qp->state == IBV_QPS_ERR)
        return;
    qp->state = IBV_QPS_ERR;
    if (qp->receives != &qp->own && !qp->object.context->listing->gone) {
        if (was_open && is_amid_a_send(qp))
            receives_cut_short(qp);
        if (!qp->object.context->device->soft || !is_iwarp(qp))
            qp_tell(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
    }
    if (was_open && is_iwarp(qp)) {
        close_stream(qp);
        qp->hung_up(qp);
    } else {
        go_quiet(qp);
    }
    flush(qp);
}

void qp_vanish(struct qp *qp)
{
    qp->state = IBV_QPS_ERR;
    qp->completed = qp->own.first = NULL;
    go_quiet(qp);
}

static void break_off(struct qp *qp)
{
    qp_stop(qp);
    go_quiet(qp);
}

static void retry(struct timer *timer)
{
    struct qp *qp = OWNER(timer, struct qp, retry);
    if (qp->retries++ < (is_iwarp(qp) ? IWARP_RETRIES : qp->retry_limit)) {
        struct work *unsent = qp->sent;
        COUNT("rdma: retransmission");
        for (struct work *work = qp->acked; work != unsent; work = work->next)
            emit(qp, work, 0, work->opcode == IBV_WR_RDMA_READ ? 0 : work->part.length);
        arm_retry(qp);
        return;
    }
    COUNT("rdma: retries run out");
    if (!is_iwarp(qp))
        complete_send(qp, IBV_WC_RETRY_EXC_ERR);
    break_off(qp);
}

static void hear_ack(struct qp *qp, uint64_t expected)
{
    if (expected == NEVER)
        break_off(qp);
    if (qp->acked == qp->sent || qp->acked->number >= expected)
        return;
    for (; qp->acked != qp->sent && qp->acked->number < expected; qp->acked = qp->acked->next)
        qp->acked->done = true;
    qp->retries = 0;
    timer_stop(&qp->retry);
    if (qp->acked != qp->sent)
        arm_retry(qp);
    complete_done(qp);
}

/* An iWARP WRITE has completed long before, so there only the event may tell. */
static void hear_denial(struct qp *qp, uint64_t number, enum ibv_wc_status status)
{
    hear_ack(qp, number);
    if (qp->state != IBV_QPS_RTS)
        return;
    if (qp->completed && qp->completed->number == number)
        complete_send(qp, status);
    break_off(qp);
}

static void deny(struct qp *qp, const struct work *work, enum ibv_wc_status status)
{
    struct packet *packet = emit(qp, NULL, work->number, 0);
    if (packet)
        packet->denial = status;
    qp_tell(qp, IBV_EVENT_QP_ACCESS_ERR);
    break_off(qp);
}

/* Returns what the sender is to hear. */
static enum ibv_wc_status take(struct qp *qp, struct work *work)
{
    uint8_t *remote = (uint8_t *)(uintptr_t)work->remote_address;
    bool read = work->opcode == IBV_WR_RDMA_READ;
    struct receives *queue = qp->domain ? srq_find(qp, work->remote_srq) : qp->receives;
    if (!queue) {
        NOTE("xrc: work for an SRQ that has gone");
        return IBV_WC_REM_INV_REQ_ERR;
    }
    /* A sender that missed a hang-up spends credit that the receiver has written off. */
    bool may_wait = qp->domain ? faults.struck : peers_are_raw && !is_iwarp(qp);
    if (work->opcode == IBV_WR_SEND && !queue->first && may_wait) {
        NOTE("rdma: RNR retry");
        REQUIRE(qp->rnr_timer, "a SEND that finds no receive is held up for 655 ms");
        qp->peer->retries = 0;
        return IBV_WC_SUCCESS;
    }
    REQUIRE(qp->receive_psn == qp->peer->send_psn, "the two ends start from different PSNs");
    qp->expected++;
    if (is_local(work))
        return IBV_WC_SUCCESS;
    qp->must_listen_first = false;
    if (!qp->established && !is_iwarp(qp)) {
        COUNT("order: data before ESTABLISHED");
        qp->established = true;
        qp_tell(qp, IBV_EVENT_COMM_EST);
    }
    REQUIRE(!read || qp->reads_in >= qp->peer->reads_out,
            "a READ comes from a queue pair that may have more under way than the responder takes");
    if (work->opcode == CLOSE) {
        qp_stop(qp);
    } else if (work->opcode == IBV_WR_SEND) {
        return receives_take(queue, qp, work);
    } else if (work->part.length) {
        if (!remote_allows(qp, queue->pd, work))
            return IBV_WC_REM_ACCESS_ERR;
        memcpy(read ? work->bytes : remote, read ? remote : work->bytes, work->part.length);
        maybe_corrupt(work, read ? work->bytes : remote);
    }
    return IBV_WC_SUCCESS;
}

static void arrive(struct timer *timer)
{
    const struct packet *packet = (struct packet *)timer;
    struct qp *qp = packet->to;
    struct work *work = packet->work;
    if (packet->denial) {
        hear_denial(qp, packet->expected, packet->denial);
    } else if (!work) {
        hear_ack(qp, packet->expected);
    } else if ((qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS) && qp->peer) {
        bool hostile =
            qp->object.context->process->hostile || qp->peer->object.context->process->hostile;
        if (hostile && (work->opcode != IBV_WR_SEND || !qp->receives->first))
            return;
        enum ibv_wc_status denial = work->number == qp->expected ? take(qp, work) : IBV_WC_SUCCESS;
        if (denial)
            deny(qp, work, denial);
        else
            emit(qp, NULL, qp->expected, work->opcode == IBV_WR_RDMA_READ ? work->part.length : 0);
    } else if (is_iwarp(qp) && qp->state == IBV_QPS_ERR && !qp->acked && qp->peer) {
        emit(qp, NULL, NEVER, 0);
    }
}

bool qp_break_one(void)
{
    struct qp *chosen = NULL;
    uint64_t seen = 0;
    for (struct qp *qp = qps; qp; qp = qp->next)
        if (qp->state == IBV_QPS_RTS && one_in(++seen))
            chosen = qp;
    if (!chosen)
        return false;
    qp_tell(chosen, IBV_EVENT_QP_FATAL);
    break_off(chosen);
    return true;
}

/* ---- What the library calls ---- */

struct work *work_new(uint64_t id, const struct ibv_sge *parts, int count)
{
    REQUIRE(count == 0 || count == 1, "a work request has more parts than the device takes");
    struct work *work = NEW(struct work);
    work->id = id;
    if (count)
        work->part = *parts;
    return work;
}

/* Returns what a queue pair that tries the card out gets for this. Any other fails the run. */
static int punish(const struct qp *qp, int error, const char *what)
{
    REQUIRE(is_loopback(qp), "%s", what);
    return error;
}

/* Returns the errno with which the card refuses the request, or 0. */
static int refusal_of(const struct qp *qp, const struct ibv_send_wr *request)
{
    const struct device *device = qp->object.context->device;
    const struct card *card = device->card;
    if (qp->state == IBV_QPS_ERR && card->refuses_after_error)
        return EINVAL;
    if (card->refuses_key_0 && request->num_sge && request->sg_list->length &&
        !request->sg_list->lkey)
        return punish(qp, EINVAL, "the card refuses a local key of 0");
    if ((request->send_flags & IBV_SEND_INLINE) && card->excess_inline == REFUSED_AT_POST &&
        request->sg_list->length > device->max_inline)
        return punish(qp, EINVAL, "the card refuses a post with more inline bytes than it takes");
    return 0;
}

/* Returns the status with which the card fails the work that it has taken, or 0. */
static enum ibv_wc_status failure_of(const struct qp *qp, const struct work *work)
{
    const struct card *card = card_of(&qp->object);
    if (work->inlined && card->excess_inline == IGNORED)
        return punish(qp, IBV_WC_LOC_PROT_ERR,
                      "the card ignores IBV_SEND_INLINE, and finds no key");
    if (work->opcode == IBV_WR_BIND_MW && qp->object.context->device->windows != HAS)
        return punish(qp, IBV_WC_MW_BIND_ERR, "the card cannot bind a window");
    return IBV_WC_SUCCESS;
}

static bool is_reading(const struct qp *qp)
{
    const struct work *work = qp->completed;
    while (work && work->opcode != IBV_WR_RDMA_READ)
        work = work->next;
    return work;
}

static void post_send(struct qp *qp, const struct ibv_send_wr *request)
{
    const struct card *card = card_of(&qp->object);
    bool gathers =
        request->num_sge == 2 && qp->cap.max_send_sge == 2 && request->opcode == IBV_WR_SEND;
    struct work *work = work_new(request->wr_id, request->sg_list, request->num_sge - gathers);
    if (gathers) {
        COUNT("rdma: a SEND from where its bytes lie");
        work->second = request->sg_list[1];
        work->part.length += work->second.length;
    }
    bool read = request->opcode == IBV_WR_RDMA_READ;
    work->has_immediate = request->opcode == IBV_WR_SEND_WITH_IMM;
    work->opcode = work->has_immediate ? IBV_WR_SEND : request->opcode;
    work->immediate = request->imm_data;
    work->remote_srq = request->qp_type.xrc.remote_srqn;
    REQUIRE(!work->has_immediate || !is_iwarp(qp), "iWARP has no immediate data");
    REQUIRE(!qp->target, "an XRC target cannot send");
    work->signalled = qp->signals_all || (request->send_flags & IBV_SEND_SIGNALED);
    work->inlined = request->send_flags & IBV_SEND_INLINE;
    work->remote_address = request->wr.rdma.remote_addr;
    work->remote_key = request->wr.rdma.rkey;
    if (is_local(work)) {
        work->local = memcpy(run_bytes(sizeof *request), request, sizeof *request);
        work->remote_key = request->invalidate_rkey;
        work->part.length = 0;
    }
    REQUIRE(read || is_local(work) || work->opcode == IBV_WR_SEND ||
                work->opcode == IBV_WR_RDMA_WRITE,
            "the opcode %d is not simulated", work->opcode);
    REQUIRE(qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR,
            "a send is posted before the queue pair is ready");
    REQUIRE(!qp->must_listen_first || is_local(work), "iWARP's passive end speaks first");
    REQUIRE(qp->send_count++ < qp->cap.max_send_wr, "the send queue of %u overflows",
            qp->cap.max_send_wr);
    REQUIRE(!work->inlined || (!read && work->part.length <= qp->cap.max_inline_data),
            "this cannot go inline");
    REQUIRE(!is_iwarp(qp) || !qp->object.context->device->soft || work->signalled || work->inlined,
            "Soft-iWARP lends an unsignalled send's pages to TCP, past any completion");
    REQUIRE(!read || qp->reads_out, "a READ is posted with no initiator depth");
    REQUIRE(!read || !card->boasts || qp->reads_out <= BOASTER_READS,
            "the card cannot have so many READs under way");
    REQUIRE(!(request->send_flags & IBV_SEND_FENCE) || work->opcode == IBV_WR_SEND ||
                !card->fences_sends_only || !is_reading(qp),
            "the card drops the fence of a WRITE, which may then overtake a READ");
    work->bytes = run_bytes(work->part.length);
    if (!read && work->part.length)
        memcpy(work->bytes, buffer_of(work), request->sg_list->length);
    if (gathers)
        memcpy(work->bytes + request->sg_list->length, (void *)(uintptr_t)work->second.addr,
               work->second.length);
    check_buffer(qp, work);
    if (gathers && card->boasts) {
        work->part.length -= work->second.length;
        work->second.length = (uint32_t)punish(qp, 0, "the card drops the second part of a SEND");
    }
    enum ibv_wc_status failure = failure_of(qp, work);
    append(qp, work);
    if (failure && qp->state == IBV_QPS_RTS) {
        complete_send(qp, failure);
        break_off(qp);
    }
}

int sim_ibv_post_send(struct ibv_qp *verbs, struct ibv_send_wr *request,
                      struct ibv_send_wr **refused)
{
    *refused = request;
    struct qp *qp = (struct qp *)object_of(verbs);
    if (FAILS(ENOMEM) || refuses_next_send) {
        refuses_next_send = false;
        return post_error(&qp->object, ENOMEM);
    }
    int number = 0;
    for (; request && !(number = refusal_of(qp, request)); *refused = request = request->next)
        post_send(qp, request);
    if (qp->state == IBV_QPS_ERR)
        flush(qp);
    return post_error(&qp->object, number);
}
