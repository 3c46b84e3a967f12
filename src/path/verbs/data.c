/* Bytes over SENDs, under credit: no SEND leaves unless the peer has a receive posted for it.
 *
 * Each SEND starts with a word: the receives newly granted to the peer, and flags. A data SEND
 * costs one credit. A grant that cannot ride on data costs the token instead, which stands for the
 * one receive kept for it and comes back with the peer's next SEND. Whoever holds a grant has
 * credit for that next SEND, so the ends cannot starve each other, nor answer grants with grants
 * for ever. */
#include "path/verbs/qp.h"

#define HEAD 4
#define GRANT_MASK 0xffffU
#define GRANT_ONLY (1U << 16) /* costs the token */
#define TOKEN (1U << 17)      /* gives the peer's token back */
#define HUNGRY (1U << 18)     /* more is waiting: grant all you can */
#define SURPLUS (1U << 19)    /* empty, to use up a credit: a posted receive cannot be recalled */

#define ACTIVE_TARGET 8U /* credit for a peer that is neither idle nor hungry */
#define CHAIN 16U        /* work requests per doorbell */
#define INLINE_MAX 256
#define IDLE_AFTER (100 * VBL_MS)

static void fail_post(struct vbl_qp *qp, int number)
{
    vbl_path_fail(&qp->path, -EIO, "the queue pair to %s on %s takes no more work: %s",
                  qp->path.facts.remote, qp->path.facts.device, strerror(number));
}

/* ---- Sending ---- */

struct chain {
    struct ibv_send_wr requests[CHAIN];
    struct ibv_sge parts[CHAIN];
    unsigned count;
    bool holds_buffers;
    uint8_t inlined[INLINE_MAX];
};

static struct vbl_buffer *take_send_buffer(struct vbl_qp *qp)
{
    if (qp->own_in_use)
        return vbl_pool_lease(&qp->nic->pool);
    qp->own_in_use = true;
    return qp->own_buffer;
}

void vbl_qp_retire_send(struct vbl_qp *qp)
{
    struct vbl_buffer *buffer = qp->sends[qp->first_send].buffer;
    if (buffer == qp->own_buffer)
        qp->own_in_use = false;
    else if (buffer)
        vbl_pool_give(&qp->nic->pool, buffer, true);
    if (++qp->first_send == qp->send_depth)
        qp->first_send = 0;
    qp->send_count--;
}

static unsigned ungranted(const struct vbl_qp *qp)
{
    return qp->posted.count - 1 - qp->granted;
}

/* Adds a SEND and returns where its `size` bytes go, or NULL if a completion must come first.
 * Only the last SEND of a chain that carries bytes may be small enough to go inline. */
static uint8_t *add_send(struct vbl_qp *qp, struct chain *chain, size_t size, uint32_t flags)
{
    if (qp->send_count == qp->send_depth || !qp->may_send || qp->path.error.code)
        return NULL;
    uint32_t length = (uint32_t)(HEAD + size);
    struct vbl_buffer *buffer = NULL;
    if (length > qp->inline_size && !(buffer = take_send_buffer(qp)))
        return NULL;
    uint8_t *bytes = buffer ? buffer->bytes : chain->inlined;
    vbl_put32(bytes, flags | ungranted(qp) | (qp->owes_token ? TOKEN : 0));
    qp->granted = qp->posted.count - 1;
    qp->owes_token = false;

    unsigned slot = qp->first_send + qp->send_count++;
    struct vbl_posted_send *send = &qp->sends[slot < qp->send_depth ? slot : slot - qp->send_depth];
    *send = (struct vbl_posted_send){qp, buffer};
    unsigned i = chain->count++;
    chain->holds_buffers |= buffer != NULL;
    chain->parts[i] = (struct ibv_sge){(uintptr_t)bytes, length, buffer ? buffer->key : 0};
    struct ibv_send_wr *request = &chain->requests[i];
    *request = (struct ibv_send_wr){.wr_id = (uintptr_t)send | VBL_WORK_SEND,
                                    .sg_list = &chain->parts[i],
                                    .num_sge = 1,
                                    .opcode = IBV_WR_SEND,
                                    .send_flags = buffer ? qp->buffer_flags : IBV_SEND_INLINE};
    if (i)
        chain->requests[i - 1].next = request;
    return bytes + HEAD;
}

static void start_chain(struct chain *chain)
{
    chain->count = 0;
    chain->holds_buffers = false;
}

static void post_chain(struct vbl_qp *qp, struct chain *chain)
{
    qp->unsignalled += chain->count;
    if (chain->holds_buffers || qp->unsignalled >= qp->send_depth / 2 || qp->path.ending) {
        chain->requests[chain->count - 1].send_flags |= IBV_SEND_SIGNALED;
        qp->unsignalled = 0;
    }
    struct ibv_send_wr *refused;
    int number = ibv_post_send(qp->verbs, chain->requests, &refused);
    if (number)
        fail_post(qp, number);
    qp->path.doorbells++;
    start_chain(chain);
}

static bool send_empty(struct vbl_qp *qp, uint32_t flags)
{
    struct chain chain;
    start_chain(&chain);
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
        vbl_cq_drain(qp->nic, qp->cq);

    struct vbl_gather gather = vbl_gather_start(parts, count);
    size_t total = gather.left;
    struct chain chain;
    start_chain(&chain);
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
    if (gather.left < total) {
        qp->sent_lately = true;
        vbl_poller_touch(path->loop, &qp->nic->poller);
    }
    qp->full = gather.left > 0;
    path->starved = qp->full && !qp->credit;
    return total - gather.left;
}

/* An idle end uses up its surplus credit, so that the peer can give the buffers back. */
static void check_idle(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = VBL_OWNER(alarm, struct vbl_qp, idle);
    while (!qp->sent_lately && !qp->full && qp->credit > 1 && send_empty(qp, SURPLUS))
        qp->credit--;
    qp->sent_lately = false;
    if (qp->credit > 1 && !qp->path.error.code)
        vbl_alarm_in(qp->path.loop, alarm, IDLE_AFTER);
}

/* ---- Receiving ---- */

static void post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    while (buffers->count) {
        struct ibv_recv_wr requests[CHAIN], *refused;
        struct ibv_sge parts[CHAIN];
        unsigned count = VBL_MIN(buffers->count, CHAIN);
        for (unsigned i = 0; i < count; i++) {
            struct vbl_buffer *buffer = vbl_fifo_pop(buffers);
            vbl_fifo_push(&qp->posted, buffer);
            parts[i] = (struct ibv_sge){(uintptr_t)buffer->bytes, VBL_BUFFER_SIZE, buffer->key};
            requests[i] = (struct ibv_recv_wr){.wr_id = (uintptr_t)qp,
                                               .next = i + 1 < count ? &requests[i + 1] : NULL,
                                               .sg_list = &parts[i],
                                               .num_sge = 1};
        }
        int number = ibv_post_recv(qp->verbs, requests, &refused);
        if (number)
            fail_post(qp, number);
    }
}

/* Sends a grant of its own only when the peer is running short. */
static void grant(struct vbl_qp *qp, bool even_if_plenty)
{
    if (qp->has_token && ungranted(qp) && (even_if_plenty || qp->granted <= qp->target / 2) &&
        send_empty(qp, GRANT_ONLY))
        qp->has_token = false;
}

/* Posts as many of the `spare` buffers, and of new leases, as the target asks for. */
static void restock(struct vbl_qp *qp, struct vbl_fifo *spare)
{
    struct vbl_pool *pool = &qp->nic->pool;
    unsigned held = qp->posted.count + qp->arrived.count + qp->lent.count;
    unsigned wanted = qp->target + 1 > qp->posted.count ? qp->target + 1 - qp->posted.count : 0;
    while (spare->count > wanted && held + spare->count > VBL_OWN_SLOTS)
        vbl_pool_give(pool, vbl_fifo_pop(spare), true);
    while (spare->count < wanted && held + spare->count < qp->recv_depth) {
        struct vbl_buffer *buffer = vbl_pool_lease(pool);
        if (!buffer)
            break;
        vbl_fifo_push(spare, buffer);
    }
    post_receives(qp, spare);
}

static void set_target(struct vbl_qp *qp, uint32_t flags)
{
    const struct vbl_pool *pool = &qp->nic->pool;
    unsigned most = qp->recv_depth - 1, usual = VBL_MIN(ACTIVE_TARGET, most);
    if (flags & SURPLUS)
        qp->target = 1;
    else if (pool->leased > pool->lease_limit - pool->lease_limit / 4)
        qp->target = usual; /* leave some for the others */
    else
        qp->target = flags & HUNGRY ? most : VBL_MAX(qp->target, usual);
}

void vbl_qp_start_receiving(struct vbl_qp *qp, struct vbl_fifo *own)
{
    qp->idle.ring = check_idle;
    set_target(qp, 0);
    restock(qp, own);
}

static int qp_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    /* News of a failure can overtake the last completions. */
    if (!qp->arrived.count && path->error.code && qp->verbs)
        vbl_cq_drain(qp->nic, qp->cq);
    if (!qp->arrived.count)
        return path->error.code;
    struct vbl_buffer *buffer = vbl_fifo_pop(&qp->arrived);
    vbl_fifo_push(&qp->lent, buffer);
    *bytes = (struct vbl_span){buffer->bytes + HEAD, buffer->size - HEAD};
    return 1;
}

static void qp_release(struct vbl_path *path, bool keep_last)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->lent.count <= keep_last || path->error.code)
        return;
    struct vbl_fifo spare = {0};
    while (qp->lent.count > keep_last)
        vbl_fifo_push(&spare, vbl_fifo_pop(&qp->lent));
    restock(qp, &spare);
    grant(qp, false);
}

/* ---- Completions ---- */

static void received(struct vbl_qp *qp, uint32_t size)
{
    uint32_t word = size < HEAD ? 0 : vbl_get32(qp->posted.head->bytes);
    bool paid = word & GRANT_ONLY ? !qp->owes_token && size == HEAD : qp->granted > 0;
    if (size < HEAD || !paid || qp->credit + (word & GRANT_MASK) > GRANT_MASK) {
        vbl_path_fail(&qp->path, -EPROTO, "the peer at %s broke the rules of credit",
                      qp->path.facts.remote);
        qp->granted = 0; /* nothing after this is taken */
        qp->owes_token = true;
        return;
    }
    struct vbl_buffer *buffer = vbl_fifo_pop(&qp->posted);
    qp->may_send = qp->heard = true;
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
        buffer->size = size;
        vbl_fifo_push(&qp->arrived, buffer);
    } else {
        struct vbl_fifo spare = {0};
        vbl_fifo_push(&spare, buffer);
        if (word & GRANT_ONLY)
            post_receives(qp, &spare);
        else
            restock(qp, &spare);
        grant(qp, word & SURPLUS);
    }
    if (size > HEAD || qp->full)
        vbl_path_notify(&qp->path);
}

static void sent(struct vbl_qp *qp, const struct vbl_posted_send *send)
{
    for (bool last = false; !last && qp->send_count; vbl_qp_retire_send(qp))
        last = &qp->sends[qp->first_send] == send;
    grant(qp, qp->target == 1);
    if (qp->full || qp->path.ending)
        vbl_path_notify(&qp->path);
}

static void failed(struct vbl_qp *qp, enum ibv_wc_status status)
{
    struct vbl_path *path = &qp->path;
    if (status == IBV_WC_RETRY_EXC_ERR)
        vbl_path_fail(path, -ETIMEDOUT,
                      "%s does not answer on %s (it is down, or packets are lost: check the "
                      "link, the MTU and firewalls)",
                      path->facts.remote, path->facts.device);
    else if (status != IBV_WC_WR_FLUSH_ERR)
        vbl_path_fail(path, -EIO, "a transfer with %s on %s failed: %s", path->facts.remote,
                      path->facts.device, ibv_wc_status_str(status));
    else if (!path->up)
        return; /* only the echo of what the connection manager will report */
    else if (qp->nic->user.device->iwarp)
        vbl_path_fail_errno(path, ECONNRESET); /* there a hang-up flushes by itself */
    else
        vbl_path_fail(path, -EIO, "%s stopped the queue pair to %s", path->facts.device,
                      path->facts.remote);
}

void vbl_qp_complete(const struct ibv_wc *completion)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): wr_id is the only context that verbs keeps */
    void *owner = (void *)(uintptr_t)(completion->wr_id & ~(uint64_t)VBL_WORK_MASK);
    uint64_t work = completion->wr_id & VBL_WORK_MASK;
    struct vbl_qp *qp = work == VBL_WORK_SEND ? ((struct vbl_posted_send *)owner)->qp : owner;
    if (!qp->verbs)
        return;
    if (completion->status != IBV_WC_SUCCESS)
        failed(qp, completion->status);
    else if (work == VBL_WORK_SEND)
        sent(qp, owner);
    else if (work == VBL_WORK_PROBE)
        vbl_qp_probed(qp);
    else
        received(qp, completion->byte_len);
}

static bool qp_drained(struct vbl_path *path)
{
    return !((struct vbl_qp *)path)->send_count;
}

static void qp_close(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    path->task = NULL;
    qp->manager->close(qp);
}

const struct vbl_path_ops vbl_qp_ops = {
    .send = qp_send,
    .recv = qp_recv,
    .release = qp_release,
    .close = qp_close,
    .watch = vbl_qp_watch,
    .drained = qp_drained,
};
