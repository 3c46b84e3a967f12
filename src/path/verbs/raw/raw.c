#include "path/verbs/raw/raw.h"

/* A raw queue pair has its own receive buffers, and a ring in which messages are staged. It pins
 * both. The ring is twice max_message, and at least MIN_RING. */

#define MIN_RING (256 * VBL_KIB)

/* A posted receive starts with this, as no completion tells of a message that has only begun. */
static const uint8_t UNTOUCHED[8] = {0x9e, 0x37, 0xf9, 0xb1, 0x7f, 0xca, 0x8c, 0x15};

/* So many receives are posted beyond the depth that the peer may use. See fault_in_hang_up. */
static unsigned extra_receives(const struct vbl_qp *qp)
{
    return qp->device->iwarp;
}

static void put_buffer(struct vbl_qp *qp, struct vbl_pool_buffer *buffer)
{
    if (!--buffer->slab->users)
        vbl_slab_free(&qp->nic->pool, buffer->slab);
}

static void put_buffers(struct vbl_qp *qp, struct vbl_fifo *fifo)
{
    while (fifo->count)
        put_buffer(qp, vbl_fifo_pop(fifo));
}

static int make_receives(struct vbl_qp *qp, size_t size, unsigned depth, struct vbl_error *error)
{
    struct vbl_raw_qp *raw = qp->raw;
    struct vbl_slab *slab = vbl_slab_new(&qp->nic->pool, depth, size, 0, error);
    if (!slab)
        return error->code;
    put_buffers(qp, &raw->spare);
    raw->receives = slab;
    raw->depth = depth;
    for (; slab->users < depth; slab->users++)
        vbl_fifo_push(&raw->spare, &slab->buffers[slab->users]);
    return 0;
}

static bool is_touched(const struct vbl_pool_buffer *buffer)
{
    return memcmp(buffer->bytes, UNTOUCHED, sizeof UNTOUCHED) != 0;
}

static void refill(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    struct vbl_fifo fresh = {0};
    while (raw->spare.count && qp->rq.posted.count + fresh.count < raw->depth &&
           !qp->path.error.code) {
        vbl_fifo_push(&fresh, vbl_fifo_pop(&raw->spare));
        memcpy(fresh.tail->bytes, UNTOUCHED, sizeof UNTOUCHED);
    }
    const struct vbl_pool_buffer *last = qp->rq.posted.count ? qp->rq.posted.tail : NULL;
    uint64_t stock = raw->received + qp->rq.posted.count;
    vbl_qp_post_receives(qp, &fresh);
    if (qp->device->iwarp && (!last || is_touched(last)))
        raw->ran_out_at = stock;
    vbl_raw_publish_receives(qp);
}

static void received(struct vbl_qp *qp, struct vbl_pool_buffer *buffer)
{
    qp->may_send = true;
    qp->liveness.heard_at = qp->path.loop->now;
    qp->raw->received++;
    if (qp->kick.at)
        vbl_alarm_stop(qp->path.loop, &qp->kick);
    vbl_qp_arrive(qp, buffer);
}

/* Returns why a hang-up is no orderly end, or NULL. A peer that is not verbline and dies between
 * two messages looks just like one that closes, and so does Soft-iWARP when its TCP gives up. */
static const char *fault_in_hang_up(const struct vbl_qp *qp)
{
    const struct vbl_raw_qp *raw = qp->raw;
    if (vbl_raw_peer_is_verbline(qp))
        return vbl_raw_peer_has_closed(qp) ? NULL : "without a close (it died or aborted)";
    if (qp->rq.posted.count && is_touched(qp->rq.posted.head))
        return "in the middle of a message";
    /* A device that finds no receive hangs up and says no more. We post one beyond the depth, so a
     * peer that keeps within that never gets here. */
    if (qp->device->iwarp && raw->received &&
        (!qp->rq.posted.count || raw->received == raw->ran_out_at))
        return "after the peer had used up our receives (raise rdma_recv_depth)";
    return NULL;
}

static int raw_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    int got = vbl_qp_recv(path, bytes);
    const char *fault =
        got == -ECONNRESET && vbl_path_is_up(path) ? fault_in_hang_up((struct vbl_qp *)path) : NULL;
    return fault ? vbl_error_set(&path->error, -ECONNABORTED, "the connection with %s ended %s",
                                 path->info.remote, fault)
                 : got;
}

static void raw_release(struct vbl_path *path, bool keep_last)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->rq.lent <= keep_last)
        return;
    for (; qp->rq.lent > keep_last; qp->rq.lent--) {
        struct vbl_pool_buffer *buffer = vbl_fifo_pop(&qp->rq.arrived);
        if (buffer->slab == qp->raw->receives)
            vbl_fifo_push(&qp->raw->spare, buffer);
        else
            put_buffer(qp, buffer);
    }
    refill(qp);
}

static int resize(struct vbl_path *path, size_t size, unsigned depth, struct vbl_error *error)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    unsigned max =
        qp->raw ? qp->rq.depth - extra_receives(qp) : (unsigned)qp->options.rdma_recv_depth;
    if (depth > max)
        return vbl_error_set(
            error, -EINVAL, "the connection was made for %u receives (raise rdma_recv_depth)", max);
    if (!qp->raw) {
        qp->options.rdma_recv_size = size;
        qp->rq.first_depth = depth;
        return 0;
    }
    int code = make_receives(qp, size, depth + extra_receives(qp), error);
    refill(qp);
    return code;
}

/* Returns where a message of this size would start, given that it must not wrap. */
static uint64_t place(const struct vbl_raw_qp *raw, size_t size)
{
    size_t left = raw->ring->size - raw->ring_end % raw->ring->size;
    return raw->ring_end + (size > left ? left : 0);
}

static uint8_t *address_of(const struct vbl_raw_qp *raw, uint64_t at)
{
    return raw->ring->buffers[0].bytes + at % raw->ring->size;
}

static uint8_t *room(struct vbl_path *path, size_t size)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (path->error.code || qp->sq.count == qp->sq.depth || qp->raw->held_cookie ||
        !vbl_raw_may_post(qp))
        return NULL;
    uint64_t at = place(qp->raw, size);
    return at + size - qp->raw->ring_start <= qp->raw->ring->size ? address_of(qp->raw, at) : NULL;
}

static void post(struct vbl_path *path, const struct vbl_work *work, uint64_t cookie);

static void on_send(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    const struct vbl_posted_send *send = CONTAINER_OF(handler, struct vbl_posted_send, handler);
    struct vbl_qp *qp = send->qp;
    if (!vbl_qp_succeeded(qp, completion))
        return;
    vbl_qp_pop_send(qp);
    qp->raw->ring_start = send->ring_end;
    qp->path.completed = send->cookie;
    /* On iWARP a completion says only that the bytes have left. That is news while the probe waits
     * behind them, and would otherwise let a trickle of sends hide a dead peer. */
    if (qp->raw->ahead || !qp->device->iwarp)
        qp->liveness.heard_at = qp->path.loop->now;
    qp->raw->ahead -= qp->raw->ahead > 0;
    uint64_t held = qp->raw->held_cookie;
    if (held && send->cookie == qp->raw->last_read) {
        qp->raw->held_cookie = 0;
        post(&qp->path, &qp->raw->held, held);
    }
    vbl_path_notify(&qp->path);
}

static void post(struct vbl_path *path, const struct vbl_work *work, uint64_t cookie)
{
    static const enum ibv_wr_opcode opcodes[] = {[VBL_WORK_MESSAGE] = IBV_WR_SEND,
                                                 [VBL_WORK_READ] = IBV_WR_RDMA_READ,
                                                 [VBL_WORK_WRITE] = IBV_WR_RDMA_WRITE};
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_raw_qp *raw = qp->raw;
    if (work->kind == VBL_WORK_WRITE && path->completed < raw->last_read &&
        qp->device->driver.fences_sends_only) {
        raw->held = *work;
        raw->held_cookie = cookie;
        return;
    }
    raw->longest = VBL_MAX(qp->sq.count ? raw->longest : 0, work->size);
    struct ibv_sge part = {.length = (uint32_t)work->size};
    struct ibv_send_wr request = {.sg_list = &part,
                                  .num_sge = work->size > 0,
                                  .opcode = opcodes[work->kind],
                                  .send_flags = IBV_SEND_SIGNALED};
    if (work->kind == VBL_WORK_MESSAGE) {
        uint64_t at = place(raw, work->size);
        raw->ring_end = at + work->size;
        raw->sent++;
        part.addr = (uintptr_t)address_of(raw, at);
        part.lkey = raw->ring->buffers[0].part.lkey;
        if (work->size && work->size <= qp->sq.inline_size)
            request.send_flags |= IBV_SEND_INLINE;
    } else {
        part.addr = (uintptr_t)work->transfer.local;
        part.lkey = work->local_key;
        request.wr.rdma.remote_addr = work->transfer.remote;
        request.wr.rdma.rkey = (uint32_t)work->transfer.handle;
    }
    /* A device does not wait for a READ's answer before it starts on what follows. */
    if (work->kind == VBL_WORK_READ)
        raw->last_read = cookie;
    else if (path->completed < raw->last_read)
        request.send_flags |= IBV_SEND_FENCE;
    struct vbl_posted_send *send = vbl_qp_push_send(qp, &request, on_send);
    send->cookie = cookie;
    send->ring_end = raw->ring_end;
    vbl_qp_post_sends(qp, &request);
    if (work->kind == VBL_WORK_MESSAGE)
        vbl_raw_sent(qp);
}

static int pin(struct vbl_path *path, vbl_region *region, uint32_t *local_key, uint32_t *key,
               struct vbl_error *error)
{
    const struct ibv_mr *registered = vbl_pin(((struct vbl_qp *)path)->nic, region, true, error);
    if (!registered)
        return error->code;
    *local_key = registered->lkey;
    *key = registered->rkey;
    return 0;
}

static int acquire(struct vbl_qp *qp)
{
    struct vbl_error *error = &qp->path.error;
    qp->path.has_device = true;
    qp->rq.depth += extra_receives(qp);
    if (!(qp->raw = vbl_allocated(calloc(1, sizeof *qp->raw), error)))
        return error->code;
    *qp->raw = (struct vbl_raw_qp){.qp = qp};
    vbl_raw_status_init(qp->raw);
    /* The ring is twice the longest message, so that one always fits when it is empty. */
    qp->raw->ring =
        vbl_slab_new(&qp->nic->pool, 1, VBL_MAX(2 * qp->options.max_message, MIN_RING), 0, error);
    unsigned depth = qp->rq.first_depth
                         ? VBL_MIN(qp->rq.first_depth + extra_receives(qp), qp->rq.depth)
                         : qp->rq.depth;
    return qp->raw->ring ? make_receives(qp, qp->options.rdma_recv_size, depth, error)
                         : error->code;
}

static void give_back(struct vbl_qp *qp)
{
    if (!qp->raw)
        return;
    put_buffers(qp, &qp->rq.posted);
    put_buffers(qp, &qp->rq.arrived);
    put_buffers(qp, &qp->raw->spare);
    if (qp->raw->ring)
        vbl_slab_free(&qp->nic->pool, qp->raw->ring);
    vbl_alarm_stop(qp->path.loop, &qp->raw->retry);
    vbl_raw_free_status_page(qp);
    free(qp->raw);
}

static const struct vbl_message_ops message_ops = {room, post, resize, pin};

const struct vbl_qp_mode vbl_raw_mode = {
    .ops = {.recv = raw_recv,
            .release = raw_release,
            .close = vbl_qp_path_close,
            .monitor = vbl_raw_monitor,
            .shut = vbl_raw_shut,
            .drained = vbl_raw_drained,
            .answer = vbl_qp_answer,
            .migrate = vbl_qp_migrate,
            .messages = &message_ops},
    .probes = 2,
    .acquire = acquire,
    .start = refill,
    .give_back = give_back,
    .received = received,
    .kick = vbl_raw_kick,
};
