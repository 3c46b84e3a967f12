#include "path/verbs/raw/raw.h"

/* ---- The status page ---- */

/* Plain SENDs cannot say that a hang-up is meant, nor, on iWARP, that the receives have run out.
 * Two verbline ends find each other by a greeting in the padding of RDMA-CM's private data. It
 * names the sender's status page: a few bytes that the other reads and writes, beside the messages.
 *
 * A sender reads its credit, and the receiver never writes it: on iWARP, bytes that reach an end
 * which has just closed would reset its socket, with its last messages still in it. */

#define ANY_KEY 1U /* It is not checked, but some iWARP cards give 0 a meaning. */
#define MIN_BACKOFF (VBL_MS / 10)
#define MAX_BACKOFF (500 * VBL_MS)

/* A status page has these fields. Each is one byte, so that no READ can find it half written. */
enum {
    STATUS_POSTED,      /* The peer reads how many receives we have posted, modulo 256. */
    STATUS_PEER_CLOSED, /* The peer writes these two. */
    STATUS_PEER_SENT,
    STATUS_PEER_POSTED, /* Our READ lands here. */
    STATUS_ONE,         /* Our WRITEs send this. */
    STATUS_SIZE
};

/* The greeting has this layout, and is the last bytes of the field. */
enum { ADDRESS = 0, KEY = 8, CREDIT = 12, READS = 13, DATA_SIZE = 14, NAME = 16, GREETING = 24 };

static const char MAGIC[8] = {'v', 'b', 'l', '+', 'r', 'a', 'w', '1'};

/* A READ ends the connection if the peer answers none, and a card may not know whether it does. */
static bool probes_by_reading(const struct vbl_qp *qp)
{
    return qp->device->iwarp && qp->path.may_read &&
           (qp->device->soft_iwarp || vbl_raw_peer_is_verbline(qp));
}

static volatile uint8_t *status_page(const struct vbl_qp *qp)
{
    return qp->raw->status->buffers[0].bytes;
}

static struct ibv_sge status_byte(const struct vbl_qp *qp, unsigned offset)
{
    const struct ibv_sge *status = &qp->raw->status->buffers[0].part;
    return (struct ibv_sge){status->addr + offset, 1, status->lkey};
}

static void post_own(struct vbl_qp *qp, struct ibv_send_wr request)
{
    struct vbl_raw_qp *raw = qp->raw;
    bool reads = request.opcode == IBV_WR_RDMA_READ;
    *(reads ? &raw->reading : &raw->writing) = true;
    request.wr_id = (uintptr_t)(reads ? &raw->on_read : &raw->on_write);
    request.send_flags = IBV_SEND_SIGNALED;
    vbl_qp_post_sends(qp, &request);
}

static void write_nothing(struct vbl_qp *qp)
{
    if (!qp->raw->writing)
        post_own(qp, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .wr.rdma.rkey = ANY_KEY});
}

/* Sets a byte of the peer's status page. No other WRITE of ours may be under way. */
static void set_flag(struct vbl_qp *qp, unsigned flag)
{
    struct ibv_sge one = status_byte(qp, STATUS_ONE);
    post_own(qp, vbl_qp_probe(qp, IBV_WR_RDMA_WRITE, &one, flag));
}

/* Fetches the STATUS_POSTED of a verbline peer, unless a READ is under way. */
static void read_status(struct vbl_qp *qp)
{
    if (qp->raw->reading)
        return;
    struct ibv_sge sink = {qp->device->sink_byte.addr, 0, qp->device->sink_byte.lkey};
    struct ibv_send_wr request = {
        .sg_list = &sink, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .wr.rdma.rkey = ANY_KEY};
    if (vbl_raw_peer_is_verbline(qp)) {
        sink = status_byte(qp, STATUS_PEER_POSTED);
        request = vbl_qp_probe(qp, IBV_WR_RDMA_READ, &sink, STATUS_POSTED);
    }
    post_own(qp, request);
}

static void publish_receives(struct vbl_qp *qp)
{
    if (qp->raw->status)
        status_page(qp)[STATUS_POSTED] =
            (uint8_t)(qp->raw->received + VBL_MIN(qp->rq.posted.count, UINT8_MAX));
}

static void free_status_page(struct vbl_qp *qp)
{
    if (qp->raw->status)
        vbl_slab_free(&qp->nic->pool, qp->raw->status);
    qp->raw->status = NULL;
}

int vbl_raw_write_greeting(struct vbl_qp *qp, uint8_t *data, uint8_t *size, size_t field,
                           bool answers_reads)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (*size > field - GREETING) {
        qp->path.peer_probe_target.address = 0;
        return 0;
    }
    raw->status = vbl_slab_new(&qp->nic->pool, 1, STATUS_SIZE,
                               IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, &qp->path.error);
    if (!raw->status)
        return qp->path.error.code;
    status_page(qp)[STATUS_ONE] = 1;
    publish_receives(qp);
    raw->allowed = (uint8_t)qp->credit.available;
    raw->ask_at = raw->allowed / 2;

    uint8_t *greeting = data + field - GREETING;
    memset(data + *size, 0, field - *size);
    vbl_put64(greeting + ADDRESS, raw->status->buffers[0].part.addr);
    vbl_put32(greeting + KEY, raw->status->region->rkey);
    greeting[CREDIT] = status_page(qp)[STATUS_POSTED];
    greeting[READS] = answers_reads;
    greeting[DATA_SIZE] = *size;
    memcpy(greeting + NAME, MAGIC, sizeof MAGIC);
    *size = (uint8_t)field;
    return 0;
}

size_t vbl_raw_read_greeting(struct vbl_qp *qp, uint8_t *data, size_t size, size_t field)
{
    uint8_t *greeting = data + field - GREETING;
    if (size < field || memcmp(greeting + NAME, MAGIC, sizeof MAGIC) != 0)
        return size;
    qp->path.peer_probe_target =
        (struct vbl_probe_target){vbl_get64(greeting + ADDRESS), vbl_get32(greeting + KEY)};
    qp->credit.available = greeting[CREDIT];
    qp->path.may_read &= greeting[READS] != 0;
    size = VBL_MIN(greeting[DATA_SIZE], field - GREETING);
    memset(greeting, 0, GREETING);
    return size;
}

void vbl_raw_answered(struct vbl_qp *qp)
{
    if (!vbl_raw_peer_is_verbline(qp)) {
        free_status_page(qp);
        return;
    }
    qp->raw->allowed = (uint8_t)qp->credit.available;
    qp->raw->ask_at = qp->raw->allowed / 2;
    if (qp->device->iwarp)
        set_flag(qp, STATUS_PEER_SENT);
}

/* Elsewhere the device waits for a receive by itself. */
static bool needs_credit(const struct vbl_qp *qp)
{
    return vbl_raw_peer_is_verbline(qp) && qp->device->iwarp && qp->path.may_read;
}

static uint8_t credit(const struct vbl_raw_qp *raw)
{
    return (uint8_t)(raw->allowed - raw->sent);
}

/* A change on a status page raises no event, so we check again, ever more rarely. */
static void retry_later(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (raw->retry.at || raw->reading)
        return;
    raw->backoff = VBL_MIN(VBL_MAX(raw->backoff * 3 / 2, MIN_BACKOFF), MAX_BACKOFF);
    vbl_alarm_in(qp->path.loop, &raw->retry, raw->backoff);
}

static void retry(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_raw_qp, retry)->qp;
    if (qp->may_send && needs_credit(qp) && !credit(qp->raw) && !qp->path.error.code)
        read_status(qp);
    else
        vbl_path_notify(&qp->path);
}

/* Returns whether the rule that iWARP's dialler sends first lets us send. */
static bool may_send(struct vbl_qp *qp)
{
    if (qp->may_send || !vbl_raw_peer_is_verbline(qp) || !qp->device->iwarp)
        return qp->may_send;
    qp->may_send = status_page(qp)[STATUS_PEER_SENT] != 0;
    if (!qp->may_send)
        retry_later(qp);
    return qp->may_send;
}

static bool succeeded(struct vbl_qp *qp, const struct ibv_wc *completion, bool answers_probe)
{
    if (!vbl_qp_succeeded(qp, completion))
        return false;
    if (answers_probe) {
        qp->liveness.probed_at = 0;
        qp->liveness.heard_at = qp->path.loop->now;
    }
    if (qp->raw->closing)
        vbl_path_notify(&qp->path);
    return true;
}

static void on_write(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_raw_qp *raw = CONTAINER_OF(handler, struct vbl_raw_qp, on_write);
    raw->writing = !succeeded(raw->qp, completion, !probes_by_reading(raw->qp));
}

static void on_read(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_raw_qp *raw = CONTAINER_OF(handler, struct vbl_raw_qp, on_read);
    raw->reading = !succeeded(raw->qp, completion, true);
    if (raw->reading || !vbl_raw_peer_is_verbline(raw->qp))
        return;
    if (!credit(raw))
        vbl_path_notify(&raw->qp->path);
    raw->allowed = status_page(raw->qp)[STATUS_PEER_POSTED];
    raw->ask_at = credit(raw) / 2;
    if (credit(raw))
        raw->backoff = 0;
}

/* Takes an orderly close a step further. It is over when the path has drained. */
static void shut(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_raw_qp *raw = qp->raw;
    if (!raw->closing)
        raw->closing = vbl_raw_peer_is_verbline(qp) ? VBL_RAW_CLOSING : VBL_RAW_CLOSED;
    if (raw->closing == VBL_RAW_CLOSING && !raw->writing && !path->error.code && may_send(qp)) {
        set_flag(qp, STATUS_PEER_CLOSED);
        raw->closing = needs_credit(qp) ? VBL_RAW_CLOSE_WRITTEN : VBL_RAW_CLOSED;
    }
    /* On iWARP, only the answer to a READ shows that all before it has arrived. */
    if (raw->closing == VBL_RAW_CLOSE_WRITTEN && !raw->reading && !path->error.code) {
        read_status(qp);
        raw->closing = VBL_RAW_CLOSED;
    }
}

bool vbl_raw_drained(struct vbl_path *path)
{
    const struct vbl_qp *qp = (struct vbl_qp *)path;
    const struct vbl_raw_qp *raw = qp->raw;
    return raw && raw->closing == VBL_RAW_CLOSED && !qp->sq.count && !raw->writing && !raw->reading;
}

/* ---- Liveness ---- */

/* After a silence we probe a raw peer's host with an empty WRITE, which takes no receive, needs no
 * key and raises no completion there, and which its device acknowledges. On iWARP a WRITE is done
 * once it has left, so there the probe is a READ if the peer answers those. */

#define MAX_KICKS 4U
#define KICK_AFTER (200 * VBL_MS)
/* A device may take four times its ack timeout to send a lost packet again. */
#define ACK_TIMEOUTS 5U
#define TIME_PER_MIB (1000 * VBL_MS)

/* See kick() in qp/credit.c. */
static void kick(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, kick);
    if (qp->path.error.code)
        return;
    write_nothing(qp);
    if (++qp->raw->kicks < MAX_KICKS)
        vbl_alarm_in(qp->path.loop, alarm, KICK_AFTER << qp->raw->kicks);
}

static void probe(struct vbl_qp *qp)
{
    /* Work that is under way may be waiting for a busy peer's receive, and the device gives up by
     * itself if nobody answers. iWARP does neither. */
    if (!may_send(qp) || (!qp->device->iwarp && (qp->sq.count || qp->raw->writing)))
        return;
    qp->liveness.probed_at = qp->path.loop->now;
    qp->raw->ahead = qp->sq.count;
    if (probes_by_reading(qp))
        read_status(qp);
    else
        write_nothing(qp);
}

/* However short the liveness, a probe gets the time to be sent again, or to wait its turn. */
static uint64_t min_wait(const struct vbl_qp *qp)
{
    if (qp->device->iwarp)
        return qp->raw->ahead ? qp->raw->longest / VBL_MIB * TIME_PER_MIB : 0;
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr unused;
    if (ibv_query_qp(qp->verbs, &attributes, IBV_QP_TIMEOUT, &unused))
        return 0;
    return ACK_TIMEOUTS * ((uint64_t)4096 << attributes.timeout);
}

static void check_liveness(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, liveness.alarm);
    struct vbl_liveness *state = &qp->liveness;
    uint64_t now = qp->path.loop->now, half = state->timeout / 2, next = now + half;
    vbl_qp_drain(qp);
    if (qp->path.error.code)
        return;
    if (state->probed_at) {
        uint64_t deadline = VBL_MAX(state->heard_at + state->timeout,
                                    state->probed_at + VBL_MAX(half, min_wait(qp)));
        if (now >= deadline) {
            vbl_path_fail_errno(&qp->path, ETIMEDOUT);
            return;
        }
        next = VBL_MIN(next, deadline);
    } else if (now >= state->heard_at + state->timeout / 3) {
        probe(qp);
    } else {
        next = state->heard_at + half;
    }
    vbl_alarm_at(qp->path.loop, alarm, next);
}

static void monitor(struct vbl_path *path, int liveness_ms)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->manager->monitor)
        qp->manager->monitor(qp, liveness_ms);
    qp->liveness.timeout = vbl_ms(liveness_ms);
    qp->liveness.heard_at = vbl_clock();
    qp->liveness.alarm.fire = check_liveness;
    vbl_alarm_at(path->loop, &qp->liveness.alarm, qp->liveness.heard_at + qp->liveness.timeout / 2);
}

/* ---- Messages ---- */

/* A raw queue pair has its own receive buffers, and a ring in which messages are staged. */

#define MIN_RING (256 * VBL_KIB)

/* A posted receive starts with this, as no completion tells of a message that has only begun. */
static const uint8_t UNTOUCHED[8] = {0x9e, 0x37, 0xf9, 0xb1, 0x7f, 0xca, 0x8c, 0x15};

/* So many receives are posted beyond the depth that the peer may use. See fault_in_hang_up. */
static unsigned extra_receives(const struct vbl_qp *qp)
{
    return qp->device->iwarp;
}

static void put_buffer(struct vbl_qp *qp, struct vbl_buffer *buffer)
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

static bool is_touched(const struct vbl_buffer *buffer)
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
    const struct vbl_buffer *last = qp->rq.posted.count ? qp->rq.posted.tail : NULL;
    uint64_t stock = raw->received + qp->rq.posted.count;
    vbl_qp_post_receives(qp, &fresh);
    if (qp->device->iwarp && (!last || is_touched(last)))
        raw->ran_out_at = stock;
    publish_receives(qp);
}

static void received(struct vbl_qp *qp, struct vbl_buffer *buffer)
{
    qp->may_send = true;
    qp->liveness.heard_at = qp->path.loop->now;
    qp->raw->received++;
    if (qp->kick.at)
        vbl_alarm_stop(qp->path.loop, &qp->kick);
    vbl_qp_arrive(qp, buffer);
}

/* Returns why a hang-up is no orderly end, or NULL. */
static const char *fault_in_hang_up(const struct vbl_qp *qp)
{
    const struct vbl_raw_qp *raw = qp->raw;
    if (vbl_raw_peer_is_verbline(qp))
        return status_page(qp)[STATUS_PEER_CLOSED] ? NULL : "without a close (it died or aborted)";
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
        struct vbl_buffer *buffer = vbl_fifo_pop(&qp->rq.arrived);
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
    if (path->error.code || qp->sq.count == qp->sq.depth || !may_send(qp))
        return NULL;
    if (needs_credit(qp) && !credit(qp->raw)) {
        retry_later(qp);
        return NULL;
    }
    uint64_t at = place(qp->raw, size);
    return at + size - qp->raw->ring_start <= qp->raw->ring->size ? address_of(qp->raw, at) : NULL;
}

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
    vbl_path_notify(&qp->path);
}

static void post(struct vbl_path *path, const struct vbl_work *work, uint64_t cookie)
{
    static const enum ibv_wr_opcode opcodes[] = {[VBL_WORK_MESSAGE] = IBV_WR_SEND,
                                                 [VBL_WORK_READ] = IBV_WR_RDMA_READ,
                                                 [VBL_WORK_WRITE] = IBV_WR_RDMA_WRITE};
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_raw_qp *raw = qp->raw;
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
    if (work->kind == VBL_WORK_MESSAGE && needs_credit(qp) && credit(raw) <= raw->ask_at)
        read_status(qp);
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
    *qp->raw = (struct vbl_raw_qp){
        .qp = qp, .on_write = {on_write}, .on_read = {on_read}, .retry.fire = retry};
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
    free_status_page(qp);
    free(qp->raw);
}

static const struct vbl_message_ops message_ops = {room, post, resize, pin};

const struct vbl_qp_mode vbl_raw_mode = {
    .ops = {.recv = raw_recv,
            .release = raw_release,
            .close = vbl_qp_path_close,
            .monitor = monitor,
            .shut = shut,
            .drained = vbl_raw_drained,
            .answer = vbl_qp_answer,
            .migrate = vbl_qp_migrate,
            .messages = &message_ops},
    .probes = 2,
    .acquire = acquire,
    .start = refill,
    .give_back = give_back,
    .received = received,
    .kick = kick,
};
