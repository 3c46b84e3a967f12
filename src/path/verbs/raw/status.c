/* Plain SENDs cannot say that a hang-up is meant, nor, on iWARP, that the receives have run out.
 * Two verbline ends find each other by a greeting in the padding of RDMA-CM's private data. It
 * names the sender's status page: a few bytes that the other reads and writes, beside the messages.
 *
 * A sender reads its credit, and the receiver never writes it: on iWARP, bytes that reach an end
 * which has just closed would reset its socket, with its last messages still in it.
 *
 * A dial without data carries 32 zeros and then the 24-byte greeting. A verbline listener answers
 * with its own in the last 24 of the accept's 196 bytes, if the accept's data leaves room. Neither
 * program sees them. Through the pages, an end says that it closes and, on iWARP, how many receives
 * it has posted and that the listener may send. The credit needs READs, which both ends allow by
 * default. A peer that sent no greeting is called foreign. */
#include "path/verbs/raw/raw.h"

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

void vbl_raw_publish_receives(struct vbl_qp *qp)
{
    if (qp->raw->status)
        status_page(qp)[STATUS_POSTED] =
            (uint8_t)(qp->raw->received + VBL_MIN(qp->rq.posted.count, UINT8_MAX));
}

void vbl_raw_free_status_page(struct vbl_qp *qp)
{
    if (qp->raw->status)
        vbl_slab_free(&qp->nic->pool, qp->raw->status);
    qp->raw->status = NULL;
}

int vbl_raw_write_greeting(struct vbl_qp *qp, uint8_t *data, uint8_t *size, size_t field,
                           uint8_t responses)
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
    vbl_raw_publish_receives(qp);
    raw->allowed = (uint8_t)qp->credit.available;
    raw->ask_at = raw->allowed / 2;

    uint8_t *greeting = data + field - GREETING;
    memset(data + *size, 0, field - *size);
    vbl_put64(greeting + ADDRESS, raw->status->buffers[0].part.addr);
    vbl_put32(greeting + KEY, raw->status->region->rkey);
    greeting[CREDIT] = status_page(qp)[STATUS_POSTED];
    greeting[READS] = responses;
    greeting[DATA_SIZE] = *size;
    memcpy(greeting + NAME, MAGIC, sizeof MAGIC);
    *size = (uint8_t)field;
    return 0;
}

size_t vbl_raw_read_greeting(struct vbl_qp *qp, uint8_t *data, size_t size, size_t field,
                             uint8_t *responses)
{
    uint8_t *greeting = data + field - GREETING;
    if (size < field || memcmp(greeting + NAME, MAGIC, sizeof MAGIC) != 0)
        return size;
    qp->path.peer_probe_target =
        (struct vbl_probe_target){vbl_get64(greeting + ADDRESS), vbl_get32(greeting + KEY)};
    qp->credit.available = greeting[CREDIT];
    qp->path.may_read &= greeting[READS] != 0;
    *responses = greeting[READS];
    size = VBL_MIN(greeting[DATA_SIZE], field - GREETING);
    memset(greeting, 0, GREETING);
    return size;
}

void vbl_raw_answered(struct vbl_qp *qp)
{
    if (!vbl_raw_peer_is_verbline(qp)) {
        vbl_raw_free_status_page(qp);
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
void vbl_raw_shut(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_raw_qp *raw = qp->raw;
    if (!raw->closing)
        raw->closing = vbl_raw_peer_is_verbline(qp) ? VBL_RAW_CLOSING : VBL_RAW_CLOSED;
    if (raw->closing == VBL_RAW_CLOSING && !raw->writing && !raw->held_cookie &&
        !path->error.code && may_send(qp)) {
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
 * once it has left, so there the probe is a READ if the peer answers those.
 *
 * The probe leaves after half of liveness_ms, and the connection ends with -ECONNRESET if it is
 * still unanswered at the end. The peer's queue pair must allow WRITEs, as RDMA-CM's and Ceph's do.
 * A dead peer is noticed:
 *  - on RoCE and InfiniBand, after liveness_ms, but no sooner than five ack timeouts after the
 *    probe; with work under way, when the device's retries run out;
 *  - on iWARP with a READ (the peer is verbline, or our device is Soft-iWARP), after liveness_ms
 *    and a second more for each MiB of the longest work that the probe waits behind;
 *  - on iWARP otherwise, when the device's TCP gives up, which takes Soft-iWARP about 15 minutes.
 * On iWARP a listener cannot probe a foreign dialler that has not sent yet. */

#define MAX_KICKS 4U
#define KICK_AFTER (200 * VBL_MS)
/* A device may take four times its ack timeout to send a lost packet again. */
#define ACK_TIMEOUTS 5U
#define TIME_PER_MIB (1000 * VBL_MS)

/* See vbl_raw_kick() in qp/credit.c. */
void vbl_raw_kick(struct vbl_alarm *alarm)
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
    vbl_qp_poll_cqs(qp);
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

void vbl_raw_monitor(struct vbl_path *path, int liveness_ms)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->manager->monitor)
        qp->manager->monitor(qp, liveness_ms);
    qp->liveness.timeout = vbl_ms(liveness_ms);
    qp->liveness.heard_at = vbl_clock();
    qp->liveness.alarm.fire = check_liveness;
    vbl_alarm_at(path->loop, &qp->liveness.alarm, qp->liveness.heard_at + qp->liveness.timeout / 2);
}

void vbl_raw_status_init(struct vbl_raw_qp *raw)
{
    raw->on_write.complete = on_write;
    raw->on_read.complete = on_read;
    raw->retry.fire = retry;
}

bool vbl_raw_peer_has_closed(const struct vbl_qp *qp)
{
    return status_page(qp)[STATUS_PEER_CLOSED];
}

bool vbl_raw_may_post(struct vbl_qp *qp)
{
    if (!may_send(qp))
        return false;
    bool has_credit = !needs_credit(qp) || credit(qp->raw);
    if (!has_credit)
        retry_later(qp);
    return has_credit;
}

void vbl_raw_sent(struct vbl_qp *qp)
{
    if (needs_credit(qp) && credit(qp->raw) <= qp->raw->ask_at)
        read_status(qp);
}
