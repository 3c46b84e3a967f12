/* Bytes travel in SENDs, under credit: no SEND leaves unless the peer has a receive posted for it.
 * So nothing leans on RNR retry, which iWARP does not have.
 *
 * Each SEND starts with a word: the receives newly granted to the peer, and flags. A data SEND
 * costs one credit. A grant that cannot ride on data costs the token instead, which stands for the
 * one receive kept for it and comes back with the peer's next SEND. Whoever holds a grant has
 * credit for that next SEND, so the ends cannot starve each other, nor answer grants with grants
 * for ever. */
#include "path/verbs/qp/qp.h"

#define ACTIVE_TARGET 8U /* A peer that is not idle and does not ask for more gets this. */
/* One that has been busy for a long streak gets more, so that receives are posted less often. */
#define BUSY_TARGET 63U
#define BUSY_STREAK 64U
/* Past so many leases (2 MiB), a peer gets more only after eight SENDs. So a storm of newcomers
 * pins little more than the 24 KiB that each owns. */
#define CASUAL_LEASES 256U
#define CHAIN 16U /* One doorbell posts up to so many work requests. */
#define OWN_BUFFERS (VBL_OWN_SLOTS + 1)
#define MIN_IN_PLACE 1024U /* Fewer bytes are copied, as a second part costs a card as much. */
#define IDLE_AFTER (100 * VBL_MS)

/* ---- Sending ---- */

struct chain {
    struct ibv_send_wr requests[CHAIN];
    struct ibv_sge parts[CHAIN][2];
    unsigned count;
    /* SENDs share a buffer while they fit, and the last of them holds it. */
    struct vbl_posted_send *holder;
    size_t used;
    uint8_t inlined[VBL_INLINE_MAX];
};

static vbl_complete_fn on_send;

/* Retires the oldest `count` places of the ring. */
static inline void retire_sends(struct vbl_qp *qp, unsigned count)
{
    for (; count && qp->sq.buffers_out; count--) {
        struct vbl_posted_send *send = vbl_qp_pop_send(qp);
        if (send->buffer == qp->sq.own_buffer)
            qp->sq.own_in_use = false;
        else if (send->buffer)
            vbl_pool_give(&qp->nic->pool, send->buffer, true);
        qp->sq.buffers_out -= send->buffer != NULL;
        vbl_block_unref(&qp->path.loop->blocks, send->block);
        send->buffer = NULL;
        send->block = NULL;
        if (send->borrowed) {
            vbl_qp_return_borrowed(qp, send);
            vbl_path_notify(&qp->path);
        }
    }
    qp->sq.first = (qp->sq.first + count) % qp->sq.depth;
    qp->sq.count -= count;
}

static unsigned ungranted(const struct vbl_qp *qp)
{
    return qp->rq.slots - 1 - qp->credit.granted;
}

/* Returns what the next SEND tells the peer, and counts it as told. */
static inline uint32_t take_header(struct vbl_qp *qp)
{
    uint32_t news = ungranted(qp);
    qp->credit.granted += news;
    if (VBL_UNLIKELY(qp->credit.owes_token)) {
        qp->credit.owes_token = false;
        news |= TOKEN;
    }
    return news;
}

/* Returns a buffer that has room at chain->used, and no holder, or NULL. */
static inline struct vbl_pool_buffer *find_room(struct vbl_qp *qp, struct chain *chain, size_t size)
{
    struct vbl_pool_buffer *buffer;
    if (chain->holder && chain->used + size <= VBL_BUFFER_SIZE) {
        buffer = chain->holder->buffer;
        chain->holder->buffer = NULL;
    } else if ((buffer = qp->sq.own_in_use ? vbl_pool_lease(&qp->nic->pool) : qp->sq.own_buffer)) {
        qp->sq.own_in_use = true;
        qp->sq.buffers_out++;
        chain->used = 0;
    }
    return buffer;
}

/* Adds a SEND and returns where its `size` bytes go, or NULL if a completion must come first.
 * Only the last SEND of a chain that carries bytes may be small enough to go inline. */
__attribute__((always_inline)) static inline uint8_t *
add_send(struct vbl_qp *qp, struct chain *chain, size_t size, bool may_inline, uint32_t flags)
{
    if (qp->sq.count == qp->sq.depth || !qp->may_send || qp->path.error.code)
        return NULL;
    uint32_t length = (uint32_t)(HEADER_SIZE + size);
    struct vbl_pool_buffer *buffer = NULL;
    if ((length > qp->sq.inline_size || !may_inline) && !(buffer = find_room(qp, chain, length)))
        return NULL;
    uint8_t *bytes = buffer ? buffer->bytes + chain->used : chain->inlined;
    vbl_put32(bytes, flags | take_header(qp));

    unsigned i = chain->count++;
    chain->parts[i][0] = (struct ibv_sge){(uintptr_t)bytes, length, buffer ? buffer->part.lkey : 0};
    struct ibv_send_wr *request = &chain->requests[i];
    *request = qp->small.request; /* Copying a SEND costs less than clearing one. */
    request->sg_list = chain->parts[i];
    request->send_flags = buffer ? qp->sq.buffer_flags : IBV_SEND_INLINE;
    struct vbl_posted_send *send = vbl_qp_push_send(qp, request, on_send);
    if ((send->buffer = buffer)) {
        chain->holder = send;
        chain->used += (length + 15) & ~15U;
    }
    if (i)
        chain->requests[i - 1].next = request;
    return bytes + HEADER_SIZE;
}

static inline void post_chain(struct vbl_qp *qp, struct chain *chain)
{
    if (chain->holder || chain->count >= qp->sq.until_signal ||
        qp->path.state == VBL_PATH_DRAINING) {
        chain->requests[chain->count - 1].send_flags |= IBV_SEND_SIGNALED;
        vbl_qp_signalled(qp);
    } else {
        qp->sq.until_signal -= chain->count;
    }
    vbl_qp_post_sends(qp, chain->requests);
    chain->count = 0;
    chain->holder = NULL;
}

static bool send_empty(struct vbl_qp *qp, uint32_t flags)
{
    struct chain chain;
    chain.count = 0;
    chain.holder = NULL;
    if (!add_send(qp, &chain, 0, true, flags))
        return false;
    post_chain(qp, &chain);
    return true;
}

/* Finds the first bytes of a SEND that the device can take from where they lie. Returns their
 * source or NULL, and sets *copied to how many bytes come before them. */
static struct vbl_source *find_in_place(struct vbl_qp *qp, struct vbl_gather gather,
                                        struct vbl_source *const *sources, size_t *copied,
                                        struct ibv_sge *part)
{
    for (size_t size = *copied, before = 0; before < size; sources++) {
        struct vbl_span span = vbl_gather_next(&gather, size - before);
        struct vbl_error unused;
        const struct ibv_mr *pinned = *sources && span.size >= MIN_IN_PLACE
                                          ? vbl_pin(qp->nic, (*sources)->region, false, &unused)
                                          : NULL;
        if (pinned) {
            *copied = before;
            *part = (struct ibv_sge){(uintptr_t)span.data, (uint32_t)span.size, pinned->lkey};
            return *sources;
        }
        before += span.size;
    }
    return NULL;
}

/* Adds the part to the chain's last SEND, which keeps the bytes alive until it has completed. */
static void add_in_place(struct vbl_qp *qp, struct chain *chain, struct vbl_source *source,
                         struct ibv_sge part)
{
    chain->parts[chain->count - 1][1] = part;
    chain->requests[chain->count - 1].num_sge = 2;
    struct vbl_posted_send *send = chain->holder;
    if ((send->block = source->block)) {
        send->block->users++;
        return;
    }
    send->borrowed = source;
    source->users++;
    qp->sq.borrowed_out++;
    qp->path.transferring = true;
}

/* Sends on from the source of the chain's last SEND, for as long as that fills SENDs. */
static void continue_in_place(struct vbl_qp *qp, struct chain *chain, struct vbl_gather *gather,
                              struct vbl_source *source, struct ibv_sge part)
{
    const uint32_t size = VBL_BUFFER_SIZE - HEADER_SIZE;
    while (gather->offset && gather->part->iov_len - gather->offset > size &&
           qp->credit.available > 1 && chain->count < CHAIN &&
           add_send(qp, chain, 0, false, WANTS_CREDIT)) {
        part = (struct ibv_sge){part.addr + part.length, size, part.lkey};
        add_in_place(qp, chain, source, part);
        gather->offset += size;
        gather->left -= size;
        qp->credit.available--;
    }
}

static size_t send_in_place(struct vbl_path *path, const struct iovec *parts,
                            struct vbl_source *const *sources, size_t count)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    /* A caller that only sends would otherwise not see the credit that has come. */
    if (!qp->credit.available || qp->sq.count == qp->sq.depth)
        vbl_qp_poll_cqs(qp);

    struct vbl_gather gather = vbl_gather_start(parts, count);
    size_t total = gather.left;
    struct chain chain;
    chain.count = 0;
    chain.holder = NULL;
    while (gather.left && qp->credit.available) {
        size_t copied = VBL_MIN(gather.left, VBL_BUFFER_SIZE - HEADER_SIZE);
        struct ibv_sge part = {0};
        struct vbl_source *source =
            sources ? find_in_place(qp, gather, sources + (gather.part - parts), &copied, &part)
                    : NULL;
        bool more = qp->credit.blocked || gather.left > copied + part.length;
        uint32_t flags = more ? WANTS_CREDIT | (qp->credit.available == 1 ? STARVED : 0) : 0;
        uint8_t *to = add_send(qp, &chain, copied, !source, flags);
        if (!to)
            break;
        vbl_gather_copy(&gather, to, copied);
        qp->credit.available--;
        if (source) {
            add_in_place(qp, &chain, source, part);
            vbl_gather_next(&gather, part.length);
            continue_in_place(qp, &chain, &gather, source, part);
        }
        if (chain.count == CHAIN)
            post_chain(qp, &chain);
    }
    if (chain.count)
        post_chain(qp, &chain);
    qp->credit.sent_lately |= gather.left < total;
    qp->credit.blocked = gather.left > 0;
    path->out_of_credit = qp->credit.blocked && !qp->credit.available;
    return total - gather.left;
}

static size_t qp_send(struct vbl_path *path, const struct iovec *parts, size_t count)
{
    return send_in_place(path, parts, NULL, count);
}

static inline uint8_t *small_room(struct vbl_qp *qp)
{
    return qp->credit.available && qp->sq.count < qp->sq.depth && !qp->path.error.code
               ? qp->small.bytes + HEADER_SIZE
               : NULL;
}

VBL_NOINLINE static uint8_t *poll_for_room(struct vbl_qp *qp)
{
    vbl_qp_poll_cqs(qp);
    return small_room(qp);
}

static uint8_t *qp_claim(struct vbl_path *path, size_t size)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (size > qp->small.max_size)
        return NULL;
    uint8_t *room = small_room(qp);
    return room ? room : poll_for_room(qp);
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
    vbl_put32(qp->small.bytes, take_header(qp));
    qp->small.part.length = (uint32_t)(HEADER_SIZE + size);
    qp->credit.available--;
    qp->credit.blocked = false;
    qp->credit.sent_lately = true;
    if (!--qp->sq.until_signal) {
        publish_signalled(qp);
        return;
    }
    qp->sq.count++; /* A free place in the ring has no buffer, and needs nothing more. */
    struct ibv_send_wr *refused;
    int number = ibv_post_send(qp->verbs, &qp->small.request, &refused);
    if (number)
        vbl_qp_fail_to_post(qp, number);
    vbl_qp_after_doorbell(qp);
}

static bool qp_drained(struct vbl_path *path)
{
    return !((struct vbl_qp *)path)->sq.count;
}

/* An idle end uses up its surplus credit, so that the peer can give the buffers back. */
static void check_idle(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, credit.idle);
    while (!qp->credit.sent_lately && !qp->credit.blocked && qp->credit.available > 1 &&
           send_empty(qp, SURPLUS))
        qp->credit.available--;
    qp->credit.sent_lately = false;
    if (qp->credit.available > 1 && !qp->path.error.code)
        vbl_alarm_in(qp->path.loop, alarm, IDLE_AFTER);
}

/* Soft-iWARP answers a connect before it listens to the socket, and overlooks bytes that come in
 * between until more do. So a dialler with no answer sends what it can spare, one at a time. */
static void kick(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, kick);
    if (qp->credit.has_token && send_empty(qp, GRANT_ONLY))
        qp->credit.has_token = false;
    else if (qp->credit.available > 1 && send_empty(qp, SURPLUS))
        qp->credit.available--;
    else
        return;
    vbl_alarm_in(qp->path.loop, alarm, 2 * IDLE_AFTER);
}

/* ---- Receiving ---- */

/* Sends a grant of its own only when the peer is running short. */
static void grant(struct vbl_qp *qp, bool even_if_plenty)
{
    if (qp->credit.has_token && ungranted(qp) &&
        (even_if_plenty || qp->credit.granted <= qp->credit.target / 2) &&
        send_empty(qp, GRANT_ONLY))
        qp->credit.has_token = false;
}

/* Posts as many of the spent buffers, and of new leases, as the target asks for. */
static void refill(struct vbl_qp *qp)
{
    struct vbl_pool *pool = &qp->nic->pool;
    struct vbl_fifo *spare = &qp->rq.spent;
    if (pool->leased > pool->lease_limit - pool->lease_limit / 4) /* Leave some for the others. */
        qp->credit.target = VBL_MIN(qp->credit.target, ACTIVE_TARGET);
    unsigned held = qp->rq.slots + qp->rq.arrived.count;
    unsigned wanted =
        qp->credit.target + 1 > qp->rq.slots ? qp->credit.target + 1 - qp->rq.slots : 0;
    while (spare->count > wanted && held + spare->count > VBL_OWN_SLOTS)
        vbl_pool_give(pool, vbl_fifo_pop(spare), true);
    struct vbl_pool_buffer *buffer;
    while (spare->count < wanted && held + spare->count < qp->rq.depth &&
           (buffer = vbl_pool_lease(pool)))
        vbl_fifo_push(spare, buffer);
    vbl_qp_post_receives(qp, spare);
}

static unsigned recycle_receives(struct vbl_qp *qp, unsigned count)
{
    if (!qp->live || qp->path.error.code || qp->path.state == VBL_PATH_DRAINING || !qp->may_send ||
        !qp->credit.has_token || qp->credit.target != 1)
        return 0;
    unsigned before = qp->credit.granted;
    qp->credit.target = VBL_MIN(1 + count, qp->rq.depth - 1);
    refill(qp);
    grant(qp, true);
    return qp->credit.granted - before;
}

static void set_target(struct vbl_qp *qp, uint32_t flags)
{
    unsigned max = qp->credit.ceiling, usual = VBL_MIN(ACTIVE_TARGET, max);
    qp->credit.streak += qp->credit.streak < ACTIVE_TARGET;
    if (flags & SURPLUS) {
        qp->credit.streak = 0;
        qp->credit.target = 1;
    } else if (qp->credit.streak < ACTIVE_TARGET && qp->nic->pool.leased >= CASUAL_LEASES) {
        qp->credit.target = VBL_MAX(qp->credit.target, 1);
    } else {
        qp->credit.target = flags & WANTS_CREDIT ? max : VBL_MAX(qp->credit.target, usual);
    }
}

VBL_NOINLINE static void refill_and_grant(struct vbl_qp *qp)
{
    if (qp->credit.streak >= ACTIVE_TARGET && qp->credit.streak < BUSY_STREAK &&
        ++qp->credit.streak == BUSY_STREAK && qp->nic->pool.leased < CASUAL_LEASES)
        qp->credit.target = VBL_MAX(qp->credit.target, VBL_MIN(BUSY_TARGET, qp->credit.ceiling));
    refill(qp);
    grant(qp, false);
}

/* If we have read all that a starved peer has sent, the wire is idle for want of credit. */
VBL_NOINLINE static void consider_more_credit(struct vbl_qp *qp)
{
    if (qp->rq.unread)
        return;
    if (qp->rq.arrived.tail == qp->credit.starved && qp->credit.target == qp->credit.ceiling)
        qp->credit.target = qp->credit.ceiling =
            VBL_MIN(2 * qp->credit.ceiling + 1, qp->rq.depth - 1);
    qp->credit.starved = NULL;
}

/* Receives are posted in one chain once a third of them are spent. That is early enough for the
 * grant to ride on data, and at half it goes by itself. */
static inline bool needs_refill(const struct vbl_qp *qp)
{
    return 3 * qp->rq.slots <= 2 * qp->credit.target + 4 ||
           2 * qp->credit.granted <= qp->credit.target;
}

/* Copies whole SENDs in a row, which spares each the way through the parser. */
static size_t qp_recv_into(struct vbl_path *path, const struct iovec *parts, size_t count)
{
    (void)count; /* A SEND that runs on into the next part goes through the parser. */
    struct vbl_qp *qp = (struct vbl_qp *)path;
    uint8_t *to = parts->iov_base;
    size_t size = parts->iov_len, done = 0;
    for (const struct vbl_pool_buffer *buffer;
         (buffer = qp->rq.unread) && buffer->size - HEADER_SIZE <= size - done;) {
        memcpy(to + done, buffer->bytes + HEADER_SIZE, buffer->size - HEADER_SIZE);
        done += buffer->size - HEADER_SIZE;
        qp->rq.unread = buffer->next;
        qp->rq.lent++;
    }
    return done;
}

static void qp_release(struct vbl_path *path, bool keep_last)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->rq.lent <= keep_last || path->error.code)
        return;
    unsigned done = qp->rq.lent - keep_last;
    qp->rq.lent = keep_last;
    if (VBL_UNLIKELY(qp->credit.starved))
        consider_more_credit(qp);
    if (done == qp->rq.arrived.count)
        vbl_fifo_join(&qp->rq.spent, &qp->rq.arrived);
    else
        while (done--)
            vbl_fifo_push(&qp->rq.spent, vbl_fifo_pop(&qp->rq.arrived));
    if (needs_refill(qp))
        refill_and_grant(qp);
}

/* ---- Completions ---- */

VBL_NOINLINE static void receive_any(struct vbl_qp *qp, struct vbl_pool_buffer *buffer)
{
    uint32_t size = buffer->size, word = size < HEADER_SIZE ? 0 : vbl_get32(buffer->bytes);
    bool paid =
        word & GRANT_ONLY ? !qp->credit.owes_token && size == HEADER_SIZE : qp->credit.granted > 0;
    if (size < HEADER_SIZE || !paid || qp->credit.available + (word & GRANT_MASK) > GRANT_MASK) {
        vbl_qp_fail_for_credit(qp);
        vbl_fifo_push(&qp->rq.spent, buffer); /* It stays there until the close. */
        return;
    }
    qp->may_send = qp->liveness.heard = true;
    qp->small.max_size =
        qp->sq.inline_size && !qp->manager->post ? qp->sq.inline_size - HEADER_SIZE : 0;
    if (qp->kick.at)
        vbl_alarm_stop(qp->path.loop, &qp->kick);
    qp->credit.has_token |= (word & TOKEN) != 0;
    qp->credit.available += word & GRANT_MASK;
    if (qp->credit.available > 1 && !qp->credit.idle.at)
        vbl_alarm_in(qp->path.loop, &qp->credit.idle, IDLE_AFTER);
    if (word & GRANT_ONLY) {
        qp->credit.owes_token = true;
    } else {
        qp->credit.granted--;
        set_target(qp, word);
    }

    if (size > HEADER_SIZE) {
        vbl_qp_arrive(qp, buffer);
        qp->credit.starved = word & STARVED ? buffer : NULL;
    } else if (word & GRANT_ONLY) {
        struct vbl_fifo again = {0};
        vbl_fifo_push(&again, buffer);
        vbl_qp_post_receives(qp, &again);
        grant(qp, false);
    } else {
        vbl_fifo_push(&qp->rq.spent, buffer);
        refill(qp);
        grant(qp, word & SURPLUS);
    }
    if (qp->credit.blocked)
        vbl_path_notify(&qp->path);
    if (qp->rma.waits)
        vbl_qp_slot_freed(qp);
}

/* Takes the grant, unless the word has a flag or the idle alarm has yet to be set. */
static inline bool take_grant(struct vbl_qp *qp, uint32_t word)
{
    if ((uint64_t)qp->credit.available + word > GRANT_MASK || !qp->credit.idle.at)
        return false;
    qp->credit.available += word;
    return true;
}

/* Data from an active peer changes only the credit, unless it has a flag that is news. */
static void received(struct vbl_qp *qp, struct vbl_pool_buffer *buffer)
{
    size_t size = buffer->size;
    uint32_t word = vbl_get32(buffer->bytes);
    if (size <= HEADER_SIZE || !qp->credit.granted || qp->credit.streak < ACTIVE_TARGET ||
        (word && (word != WANTS_CREDIT || qp->credit.target != qp->credit.ceiling) &&
         !take_grant(qp, word))) {
        receive_any(qp, buffer);
        return;
    }
    qp->liveness.heard = true;
    qp->credit.granted--;
    /* When receives have to be posted, the owner's turn is needed to give the buffers back. */
    struct vbl_path *path = &qp->path;
    if (qp->rq.unread || !path->take || needs_refill(qp)) {
        vbl_qp_arrive(qp, buffer);
        return;
    }
    vbl_fifo_push(&qp->rq.arrived, buffer);
    qp->rq.lent++;
    path->take(path->task, buffer->bytes + HEADER_SIZE, size - HEADER_SIZE);
}

static inline void sent(struct vbl_qp *qp, const struct vbl_posted_send *send)
{
    unsigned before = ((unsigned)(send - qp->sq.ring) + qp->sq.depth - qp->sq.first) % qp->sq.depth;
    retire_sends(qp, VBL_MIN(before + 1, qp->sq.count));
    grant(qp, qp->credit.target == 1);
    if (qp->credit.blocked || qp->path.state == VBL_PATH_DRAINING)
        vbl_path_notify(&qp->path);
}

static void on_send(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_posted_send *send = CONTAINER_OF(handler, struct vbl_posted_send, handler);
    struct vbl_qp *qp = send->qp;
    if (vbl_qp_succeeded(qp, completion) && !vbl_qp_is_early(qp, send))
        sent(qp, send);
    if (qp->live && qp->rma.waits)
        vbl_qp_slot_freed(qp);
}

/* ---- Buffers ---- */

static int acquire(struct vbl_qp *qp)
{
    struct vbl_error *error = &qp->path.error;
    /* Devices round up to a power of two, so the probe would double a deep queue. */
    if (qp->sq.depth >= 32)
        qp->sq.depth -= qp->mode->probes;
    qp->sq.own_buffer = vbl_pool_take(&qp->nic->pool, error);
    qp->nic->pool.owned += qp->sq.own_buffer ? OWN_BUFFERS : 0;
    struct vbl_pool_buffer *buffer;
    while (!error->code && qp->rq.spent.count < VBL_OWN_SLOTS &&
           (buffer = vbl_pool_take(&qp->nic->pool, error)))
        vbl_fifo_push(&qp->rq.spent, buffer);
    return error->code;
}

static void start(struct vbl_qp *qp)
{
    /* It completes only if it fails, and then as a probe would. */
    qp->small.request = (struct ibv_send_wr){.wr_id = (uintptr_t)&qp->liveness.handler,
                                             .sg_list = &qp->small.part,
                                             .num_sge = 1,
                                             .opcode = IBV_WR_SEND,
                                             .send_flags = IBV_SEND_INLINE};
    qp->small.part.addr = (uintptr_t)qp->small.bytes;
    qp->liveness.handler.complete = vbl_qp_on_probe;
    qp->credit.has_token = true;
    vbl_qp_signalled(qp);
    qp->credit.idle.fire = check_idle;
    set_target(qp, 0);
    refill(qp);
}

static void give_back(struct vbl_qp *qp)
{
    struct vbl_fifo *fifos[] = {&qp->rq.posted, &qp->rq.arrived, &qp->rq.spent};
    unsigned held = qp->rq.slots + qp->rq.arrived.count + qp->rq.spent.count;
    qp->nic->pool.leased -= held - VBL_MIN(held, VBL_OWN_SLOTS);
    for (size_t i = 0; i < VBL_COUNT(fifos); i++)
        while (fifos[i]->count)
            vbl_pool_give(&qp->nic->pool, vbl_fifo_pop(fifos[i]), false);
    retire_sends(qp, qp->sq.count);
    if (!qp->sq.own_buffer)
        return;
    vbl_pool_give(&qp->nic->pool, qp->sq.own_buffer, false);
    qp->nic->pool.owned -= OWN_BUFFERS;
    vbl_pool_trim_later(&qp->nic->pool);
}

const struct vbl_qp_mode vbl_credit_mode = {
    .ops = {.send = qp_send,
            .recv = vbl_qp_recv,
            .recv_into = qp_recv_into,
            .release = qp_release,
            .close = vbl_qp_path_close,
            .monitor = vbl_qp_monitor,
            .drained = qp_drained,
            .answer = vbl_qp_answer,
            .migrate = vbl_qp_migrate,
            .claim = qp_claim,
            .publish = qp_publish},
    .direct = &vbl_qp_direct_ops,
    .header_size = HEADER_SIZE,
    .probes = 1,
    .uses_srq = true,
    .acquire = acquire,
    .start = start,
    .give_back = give_back,
    .received = received,
    .kick = kick,
    .sent = sent,
    .send_in_place = send_in_place,
    .recycle = recycle_receives,
};
