/* Bytes over SENDs, under credit: no SEND leaves unless the peer has a receive posted for it.
 *
 * Each SEND starts with a word: the receives newly granted to the peer, and flags. A data SEND
 * costs one credit. A grant that cannot ride on data costs the token instead, which stands for the
 * one receive kept for it and comes back with the peer's next SEND. Whoever holds a grant has
 * credit for that next SEND, so the ends cannot starve each other, nor answer grants with grants
 * for ever. */
#include "path/verbs/qp/credit.h"
#include "path/verbs/qp/qp.h"

#define ACTIVE_TARGET 8U   /* credit for a peer that is neither idle nor hungry */
#define CASUAL_LEASES 256U /* past so many, a peer must first show that it is active */
#define CHAIN 16U          /* work requests per doorbell */
#define OWN_BUFFERS (VBL_OWN_SLOTS + 1)
#define IDLE_AFTER (100 * VBL_MS)

/* ---- Sending ---- */

struct chain {
    struct ibv_send_wr requests[CHAIN];
    struct ibv_sge parts[CHAIN];
    unsigned count, buffers;
    uint8_t inlined[VBL_INLINE_MAX];
};

static void on_send(struct vbl_handler *handler, const struct ibv_wc *completion);

/* Retires the oldest so many. */
static void retire_sends(struct vbl_qp *qp, unsigned count)
{
    for (; count && qp->buffers_out; count--) {
        struct vbl_posted_send *send = vbl_qp_pop_send(qp);
        if (send->buffer == qp->own_buffer)
            qp->own_in_use = false;
        else if (send->buffer)
            vbl_pool_give(&qp->nic->pool, send->buffer, true);
        qp->buffers_out -= send->buffer != NULL;
        send->buffer = NULL;
    }
    qp->first_send = (qp->first_send + count) % qp->send_depth;
    qp->send_count -= count;
}

static unsigned ungranted(const struct vbl_qp *qp)
{
    return qp->slots - 1 - qp->granted;
}

/* What the next SEND tells the peer. */
static inline uint32_t take_news(struct vbl_qp *qp)
{
    uint32_t news = ungranted(qp);
    qp->granted += news;
    if (VBL_UNLIKELY(qp->owes_token)) {
        qp->owes_token = false;
        news |= TOKEN;
    }
    return news;
}

/* Adds a SEND and returns where its `size` bytes go, or NULL if a completion must come first.
 * Only the last SEND of a chain that carries bytes may be small enough to go inline. */
static uint8_t *add_send(struct vbl_qp *qp, struct chain *chain, size_t size, uint32_t flags)
{
    if (qp->send_count == qp->send_depth || !qp->may_send || qp->path.error.code)
        return NULL;
    uint32_t length = (uint32_t)(HEAD + size);
    struct vbl_buffer *buffer = NULL;
    if (length > qp->inline_size) {
        buffer = qp->own_in_use ? vbl_pool_lease(&qp->nic->pool) : qp->own_buffer;
        if (!buffer)
            return NULL;
        qp->own_in_use = true;
    }
    uint8_t *bytes = buffer ? buffer->bytes : chain->inlined;
    vbl_put32(bytes, flags | take_news(qp));

    qp->buffers_out += buffer != NULL;
    unsigned i = chain->count++;
    chain->buffers += buffer != NULL;
    chain->parts[i] = (struct ibv_sge){(uintptr_t)bytes, length, buffer ? buffer->part.lkey : 0};
    struct ibv_send_wr *request = &chain->requests[i];
    *request = (struct ibv_send_wr){.sg_list = &chain->parts[i],
                                    .num_sge = 1,
                                    .opcode = IBV_WR_SEND,
                                    .send_flags = buffer ? qp->buffer_flags : IBV_SEND_INLINE};
    vbl_qp_push_send(qp, request, on_send)->buffer = buffer;
    if (i)
        chain->requests[i - 1].next = request;
    return bytes + HEAD;
}

static void post_chain(struct vbl_qp *qp, struct chain *chain)
{
    if (chain->buffers || chain->count >= qp->until_signal || qp->path.state == VBL_PATH_DRAINING) {
        chain->requests[chain->count - 1].send_flags |= IBV_SEND_SIGNALED;
        vbl_qp_signalled(qp);
    } else {
        qp->until_signal -= chain->count;
    }
    vbl_qp_post_sends(qp, chain->requests);
    chain->count = chain->buffers = 0;
}

static bool send_empty(struct vbl_qp *qp, uint32_t flags)
{
    struct chain chain;
    chain.count = chain.buffers = 0;
    if (!add_send(qp, &chain, 0, flags))
        return false;
    post_chain(qp, &chain);
    return true;
}

static size_t qp_send(struct vbl_path *path, const struct iovec *parts, size_t count)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    /* A caller that only sends would otherwise not see the credit that has come. */
    if (!qp->credit || qp->send_count == qp->send_depth)
        vbl_qp_drain(qp);

    struct vbl_gather gather = vbl_gather_start(parts, count);
    size_t total = gather.left;
    struct chain chain;
    chain.count = chain.buffers = 0;
    while (gather.left && qp->credit) {
        size_t size = VBL_MIN(gather.left, VBL_BUFFER_SIZE - HEAD);
        bool hungry = qp->full || gather.left > size;
        uint8_t *to = add_send(qp, &chain, size, hungry ? HUNGRY : 0);
        if (!to)
            break;
        vbl_gather_copy(&gather, to, size);
        qp->credit--;
        if (chain.count == CHAIN)
            post_chain(qp, &chain);
    }
    if (chain.count)
        post_chain(qp, &chain);
    qp->sent_lately |= gather.left < total;
    qp->full = gather.left > 0;
    path->out_of_credit = qp->full && !qp->credit;
    return total - gather.left;
}

static inline uint8_t *small_room(struct vbl_qp *qp)
{
    return qp->credit && qp->send_count < qp->send_depth && !qp->path.error.code
               ? qp->small.bytes + HEAD
               : NULL;
}

VBL_NOINLINE static uint8_t *look_for_room(struct vbl_qp *qp)
{
    vbl_qp_drain(qp);
    return small_room(qp);
}

static uint8_t *qp_claim(struct vbl_path *path, size_t size)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (size > qp->small.most)
        return NULL;
    uint8_t *room = small_room(qp);
    return room ? room : look_for_room(qp);
}

VBL_NOINLINE static void publish_signalled(struct vbl_qp *qp)
{
    struct ibv_send_wr request = qp->small.request;
    vbl_qp_push_send(qp, &request, on_send);
    request.send_flags |= IBV_SEND_SIGNALED;
    vbl_qp_signalled(qp);
    vbl_qp_post_sends(qp, &request);
}

static void qp_publish(struct vbl_path *path, size_t size)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    vbl_put32(qp->small.bytes, take_news(qp));
    qp->small.part.length = (uint32_t)(HEAD + size);
    qp->credit--;
    qp->full = false;
    qp->sent_lately = true;
    if (!--qp->until_signal) {
        publish_signalled(qp);
        return;
    }
    qp->send_count++; /* a free place in the ring has no buffer, which is all that it must say */
    struct ibv_send_wr *refused;
    int number = ibv_post_send(qp->verbs, &qp->small.request, &refused);
    if (number)
        vbl_qp_fail_to_post(qp, number);
    vbl_qp_ring(qp);
}

static bool qp_drained(struct vbl_path *path)
{
    return !((struct vbl_qp *)path)->send_count;
}

/* An idle end uses up its surplus credit, so that the peer can give the buffers back. */
static void check_idle(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, idle);
    while (!qp->sent_lately && !qp->full && qp->credit > 1 && send_empty(qp, SURPLUS))
        qp->credit--;
    qp->sent_lately = false;
    if (qp->credit > 1 && !qp->path.error.code)
        vbl_alarm_in(qp->path.loop, alarm, IDLE_AFTER);
}

/* Soft-iWARP answers a connect before it listens to the socket, and overlooks bytes that come in
 * between until more do. So a dialler that hears nothing sends what it can spare, one at a time. */
static void nudge(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, nudge);
    if (qp->has_token && send_empty(qp, GRANT_ONLY))
        qp->has_token = false;
    else if (qp->credit > 1 && send_empty(qp, SURPLUS))
        qp->credit--;
    else
        return;
    vbl_alarm_in(qp->path.loop, alarm, 2 * IDLE_AFTER);
}

/* ---- Receiving ---- */

/* Sends a grant of its own only when the peer is running short. */
static void grant(struct vbl_qp *qp, bool even_if_plenty)
{
    if (qp->has_token && ungranted(qp) && (even_if_plenty || qp->granted <= qp->target / 2) &&
        send_empty(qp, GRANT_ONLY))
        qp->has_token = false;
}

/* Posts as many of the spent buffers, and of new leases, as the target asks for. */
static void restock(struct vbl_qp *qp)
{
    struct vbl_pool *pool = &qp->nic->pool;
    struct vbl_fifo *spare = &qp->spent;
    if (pool->leased > pool->lease_limit - pool->lease_limit / 4)
        qp->target = VBL_MIN(qp->target, ACTIVE_TARGET); /* leave some for the others */
    unsigned held = qp->slots + qp->arrived.count;
    unsigned wanted = qp->target + 1 > qp->slots ? qp->target + 1 - qp->slots : 0;
    while (spare->count > wanted && held + spare->count > VBL_OWN_SLOTS)
        vbl_pool_give(pool, vbl_fifo_pop(spare), true);
    struct vbl_buffer *buffer;
    while (spare->count < wanted && held + spare->count < qp->recv_depth &&
           (buffer = vbl_pool_lease(pool)))
        vbl_fifo_push(spare, buffer);
    vbl_qp_post_receives(qp, spare);
}

static unsigned recycle_receives(struct vbl_qp *qp, unsigned count)
{
    if (!qp->live || qp->path.error.code || qp->path.state == VBL_PATH_DRAINING || !qp->may_send ||
        !qp->has_token || qp->target != 1)
        return 0;
    unsigned before = qp->granted;
    qp->target = VBL_MIN(1 + count, qp->recv_depth - 1);
    restock(qp);
    grant(qp, true);
    return qp->granted - before;
}

static void set_target(struct vbl_qp *qp, uint32_t flags)
{
    unsigned most = qp->recv_depth - 1, usual = VBL_MIN(ACTIVE_TARGET, most);
    qp->streak = flags & SURPLUS ? 0 : VBL_MIN(qp->streak + 1, ACTIVE_TARGET);
    if (flags & SURPLUS)
        qp->target = 1;
    else if (qp->streak < ACTIVE_TARGET && qp->nic->pool.leased >= CASUAL_LEASES)
        qp->target = VBL_MAX(qp->target, 1);
    else
        qp->target = flags & HUNGRY ? most : VBL_MAX(qp->target, usual);
}

VBL_NOINLINE static void restock_and_grant(struct vbl_qp *qp)
{
    restock(qp);
    grant(qp, false);
}

static void qp_release(struct vbl_path *path, bool keep_last)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->lent <= keep_last || path->error.code)
        return;
    unsigned done = qp->lent - keep_last;
    qp->lent = keep_last;
    if (done == qp->arrived.count)
        vbl_fifo_join(&qp->spent, &qp->arrived);
    else
        while (done--)
            vbl_fifo_push(&qp->spent, vbl_fifo_pop(&qp->arrived));
    /* Several at a time, but early enough for the grant to ride on data. */
    if (3 * qp->granted <= 2 * qp->target + 1)
        restock_and_grant(qp);
}

/* ---- Completions ---- */

VBL_NOINLINE static void receive_any(struct vbl_qp *qp, struct vbl_buffer *buffer)
{
    uint32_t size = buffer->size, word = size < HEAD ? 0 : vbl_get32(buffer->bytes);
    bool paid = word & GRANT_ONLY ? !qp->owes_token && size == HEAD : qp->granted > 0;
    if (size < HEAD || !paid || qp->credit + (word & GRANT_MASK) > GRANT_MASK) {
        vbl_qp_fail_for_credit(qp);
        vbl_fifo_push(&qp->spent, buffer); /* until the close */
        return;
    }
    qp->may_send = qp->heard = true;
    qp->small.most = qp->inline_size && !qp->manager->post ? qp->inline_size - HEAD : 0;
    if (qp->nudge.at)
        vbl_alarm_stop(qp->path.loop, &qp->nudge);
    qp->has_token |= (word & TOKEN) != 0;
    qp->credit += word & GRANT_MASK;
    if (qp->credit > 1 && !qp->idle.at)
        vbl_alarm_in(qp->path.loop, &qp->idle, IDLE_AFTER);
    if (word & GRANT_ONLY) {
        qp->owes_token = true;
    } else {
        qp->granted--;
        set_target(qp, word);
    }

    if (size > HEAD) {
        vbl_qp_arrive(qp, buffer);
    } else if (word & GRANT_ONLY) {
        struct vbl_fifo again = {0};
        vbl_fifo_push(&again, buffer);
        vbl_qp_post_receives(qp, &again);
        grant(qp, false);
    } else {
        vbl_fifo_push(&qp->spent, buffer);
        restock(qp);
        grant(qp, word & SURPLUS);
    }
    if (qp->full)
        vbl_path_notify(&qp->path);
    if (qp->access.waits)
        vbl_qp_slot_freed(qp);
}

/* Unless the word has a flag, or the idle alarm has yet to be set. */
static inline bool take_grant(struct vbl_qp *qp, uint32_t word)
{
    if ((uint64_t)qp->credit + word > GRANT_MASK || !qp->idle.at)
        return false;
    qp->credit += word;
    return true;
}

/* Data with no flag from an active peer changes only the credit. */
static void received(struct vbl_qp *qp, struct vbl_buffer *buffer)
{
    uint32_t word = vbl_get32(buffer->bytes);
    if (buffer->size <= HEAD || !qp->granted || qp->streak < ACTIVE_TARGET ||
        (word && !take_grant(qp, word))) {
        receive_any(qp, buffer);
        return;
    }
    qp->heard = true;
    qp->granted--;
    vbl_qp_arrive(qp, buffer);
}

static void sent(struct vbl_qp *qp, const struct vbl_posted_send *send)
{
    unsigned before =
        ((unsigned)(send - qp->sends) + qp->send_depth - qp->first_send) % qp->send_depth;
    retire_sends(qp, VBL_MIN(before + 1, qp->send_count));
    grant(qp, qp->target == 1);
    if (qp->full || qp->path.state == VBL_PATH_DRAINING)
        vbl_path_notify(&qp->path);
}

static void on_send(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    const struct vbl_posted_send *send = CONTAINER_OF(handler, struct vbl_posted_send, handler);
    struct vbl_qp *qp = send->qp;
    if (vbl_qp_succeeded(qp, completion))
        sent(qp, send);
    if (qp->live && qp->access.waits)
        vbl_qp_slot_freed(qp);
}

/* ---- Buffers ---- */

static int acquire(struct vbl_qp *qp)
{
    struct vbl_error *error = &qp->path.error;
    /* Devices round up to a power of two, so the probe would double a deep queue. */
    if (qp->send_depth >= 32)
        qp->send_depth -= qp->mode->probes;
    qp->own_buffer = vbl_pool_take(&qp->nic->pool, error);
    qp->nic->pool.owned += qp->own_buffer ? OWN_BUFFERS : 0;
    struct vbl_buffer *buffer;
    while (!error->code && qp->spent.count < VBL_OWN_SLOTS &&
           (buffer = vbl_pool_take(&qp->nic->pool, error)))
        vbl_fifo_push(&qp->spent, buffer);
    return error->code;
}

static void start(struct vbl_qp *qp)
{
    /* It completes only if it fails, and then as a probe would. */
    qp->small.request = (struct ibv_send_wr){.wr_id = (uintptr_t)&qp->on_probe,
                                             .sg_list = &qp->small.part,
                                             .num_sge = 1,
                                             .opcode = IBV_WR_SEND,
                                             .send_flags = IBV_SEND_INLINE};
    qp->small.part.addr = (uintptr_t)qp->small.bytes;
    qp->on_probe.complete = vbl_qp_probed;
    qp->has_token = true;
    vbl_qp_signalled(qp);
    qp->idle.fire = check_idle;
    set_target(qp, 0);
    restock(qp);
}

static void give_back(struct vbl_qp *qp)
{
    struct vbl_fifo *fifos[] = {&qp->posted, &qp->arrived, &qp->spent};
    unsigned held = qp->slots + qp->arrived.count + qp->spent.count;
    qp->nic->pool.leased -= held - VBL_MIN(held, VBL_OWN_SLOTS);
    for (size_t i = 0; i < VBL_COUNT(fifos); i++)
        while (fifos[i]->count)
            vbl_pool_give(&qp->nic->pool, vbl_fifo_pop(fifos[i]), false);
    retire_sends(qp, qp->send_count);
    if (!qp->own_buffer)
        return;
    vbl_pool_give(&qp->nic->pool, qp->own_buffer, false);
    qp->nic->pool.owned -= OWN_BUFFERS;
    vbl_pool_trim_later(&qp->nic->pool);
}

const struct vbl_qp_mode vbl_credit_mode = {
    .ops = {.send = qp_send,
            .recv = vbl_qp_recv,
            .release = qp_release,
            .close = vbl_qp_path_close,
            .monitor = vbl_qp_watch,
            .drained = qp_drained,
            .answer = vbl_qp_answer,
            .migrate = vbl_qp_move,
            .claim = qp_claim,
            .publish = qp_publish},
    .direct = &vbl_qp_direct_ops,
    .head = HEAD,
    .probes = 1,
    .uses_srq = true,
    .acquire = acquire,
    .start = start,
    .give_back = give_back,
    .received = received,
    .nudge = nudge,
    .sent = sent,
    .recycle = recycle_receives,
};
