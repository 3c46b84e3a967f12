/* Plain SENDs cannot say that a hang-up is meant, nor, on iWARP, that the receives have run out.
 * Two verbline ends find each other by a greeting in the padding of RDMA-CM's private data. It
 * names the sender's status page: a few bytes that the other reads and writes, beside the messages.
 *
 * A sender reads its credit, and the receiver never writes it: on iWARP, bytes that reach an end
 * which has just closed would reset its socket, with its last messages still in it. */
#include "path/verbs/raw/raw.h"

#include <stdlib.h>

#define ANY_KEY 1U /* It is not checked, but some iWARP cards give 0 a meaning. */
#define MIN_BACKOFF (VBL_MS / 10)
#define MAX_BACKOFF (500 * VBL_MS)

/* The greeting has this layout, and is the last bytes of the field. */
enum { ADDRESS = 0, KEY = 8, CREDIT = 12, READS = 13, DATA_SIZE = 14, NAME = 16, GREETING = 24 };

static const char MAGIC[8] = {'v', 'b', 'l', '+', 'r', 'a', 'w', '1'};

static struct ibv_sge status_byte(const struct vbl_qp *qp, unsigned offset)
{
    const struct ibv_sge *status = &qp->raw->status->buffers[0].part;
    return (struct ibv_sge){status->addr + offset, 1, status->lkey};
}

static void post(struct vbl_qp *qp, struct ibv_send_wr request)
{
    struct vbl_raw_qp *raw = qp->raw;
    bool reads = request.opcode == IBV_WR_RDMA_READ;
    *(reads ? &raw->reading : &raw->writing) = true;
    request.wr_id = (uintptr_t)(reads ? &raw->on_read : &raw->on_write);
    request.send_flags = IBV_SEND_SIGNALED;
    vbl_qp_post_sends(qp, &request);
}

void vbl_raw_write_nothing(struct vbl_qp *qp)
{
    if (!qp->raw->writing)
        post(qp, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .wr.rdma.rkey = ANY_KEY});
}

/* Sets a byte of the peer's status page. No other WRITE of ours may be under way. */
static void set_flag(struct vbl_qp *qp, unsigned flag)
{
    struct ibv_sge one = status_byte(qp, VBL_STATUS_ONE);
    post(qp, vbl_qp_probe_request(qp, IBV_WR_RDMA_WRITE, &one, flag));
}

void vbl_raw_read(struct vbl_qp *qp)
{
    if (qp->raw->reading)
        return;
    struct ibv_sge sink = {qp->device->sink_byte.addr, 0, qp->device->sink_byte.lkey};
    struct ibv_send_wr request = {
        .sg_list = &sink, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .wr.rdma.rkey = ANY_KEY};
    if (vbl_raw_peer_is_verbline(qp)) {
        sink = status_byte(qp, VBL_STATUS_PEER_POSTED);
        request = vbl_qp_probe_request(qp, IBV_WR_RDMA_READ, &sink, VBL_STATUS_POSTED);
    }
    post(qp, request);
}

int vbl_raw_write_greeting(struct vbl_qp *qp, uint8_t *data, uint8_t *size, size_t field,
                           bool answers_reads)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (*size > field - GREETING) {
        qp->path.peer_probe_target.address = 0;
        return 0;
    }
    raw->status = vbl_slab_new(&qp->nic->pool, 1, VBL_STATUS_SIZE,
                               IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, &qp->path.error);
    if (!raw->status)
        return qp->path.error.code;
    vbl_status_page(qp)[VBL_STATUS_ONE] = 1;
    vbl_raw_publish_receives(qp);
    raw->allowed = (uint8_t)qp->credit.available;
    raw->ask_at = raw->allowed / 2;

    uint8_t *greeting = data + field - GREETING;
    memset(data + *size, 0, field - *size);
    vbl_put64(greeting + ADDRESS, raw->status->buffers[0].part.addr);
    vbl_put32(greeting + KEY, raw->status->region->rkey);
    greeting[CREDIT] = vbl_status_page(qp)[VBL_STATUS_POSTED];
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
        vbl_raw_free_status_page(qp);
        return;
    }
    qp->raw->allowed = (uint8_t)qp->credit.available;
    qp->raw->ask_at = qp->raw->allowed / 2;
    if (qp->device->iwarp)
        set_flag(qp, VBL_STATUS_PEER_SENT);
}

void vbl_raw_free_status_page(struct vbl_qp *qp)
{
    if (qp->raw->status)
        vbl_slab_free(&qp->nic->pool, qp->raw->status);
    qp->raw->status = NULL;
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

void vbl_raw_publish_receives(struct vbl_qp *qp)
{
    if (qp->raw->status)
        vbl_status_page(qp)[VBL_STATUS_POSTED] =
            (uint8_t)(qp->raw->received + VBL_MIN(qp->rq.posted.count, UINT8_MAX));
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
        vbl_raw_read(qp);
    else
        vbl_path_notify(&qp->path);
}

bool vbl_raw_may_send(struct vbl_qp *qp)
{
    if (qp->may_send || !vbl_raw_peer_is_verbline(qp) || !qp->device->iwarp)
        return qp->may_send;
    qp->may_send = vbl_status_page(qp)[VBL_STATUS_PEER_SENT] != 0;
    if (!qp->may_send)
        retry_later(qp);
    return qp->may_send;
}

bool vbl_raw_has_credit(struct vbl_qp *qp)
{
    if (!needs_credit(qp) || credit(qp->raw))
        return true;
    retry_later(qp);
    return false;
}

void vbl_raw_spend_credit(struct vbl_qp *qp)
{
    qp->raw->sent++;
    if (needs_credit(qp) && credit(qp->raw) <= qp->raw->ask_at)
        vbl_raw_read(qp);
}

static void take_credit(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (!credit(raw))
        vbl_path_notify(&qp->path);
    raw->allowed = vbl_status_page(qp)[VBL_STATUS_PEER_POSTED];
    raw->ask_at = credit(raw) / 2;
    if (credit(raw))
        raw->backoff = 0;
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
    raw->writing = !succeeded(raw->qp, completion, !vbl_raw_probes_by_reading(raw->qp));
}

static void on_read(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_raw_qp *raw = CONTAINER_OF(handler, struct vbl_raw_qp, on_read);
    raw->reading = !succeeded(raw->qp, completion, true);
    if (!raw->reading && vbl_raw_peer_is_verbline(raw->qp))
        take_credit(raw->qp);
}

int vbl_raw_new(struct vbl_qp *qp)
{
    qp->raw = vbl_allocated(calloc(1, sizeof *qp->raw), &qp->path.error);
    if (!qp->raw)
        return -ENOMEM;
    *qp->raw = (struct vbl_raw_qp){
        .qp = qp, .on_write = {on_write}, .on_read = {on_read}, .retry.fire = retry};
    return 0;
}

void vbl_raw_shut(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_raw_qp *raw = qp->raw;
    if (!raw->closing)
        raw->closing = vbl_raw_peer_is_verbline(qp) ? VBL_RAW_CLOSING : VBL_RAW_CLOSED;
    if (raw->closing == VBL_RAW_CLOSING && !raw->writing && !path->error.code &&
        vbl_raw_may_send(qp)) {
        set_flag(qp, VBL_STATUS_PEER_CLOSED);
        raw->closing = needs_credit(qp) ? VBL_RAW_CLOSE_WRITTEN : VBL_RAW_CLOSED;
    }
    /* On iWARP, only the answer to a READ shows that all before it has arrived. */
    if (raw->closing == VBL_RAW_CLOSE_WRITTEN && !raw->reading && !path->error.code) {
        vbl_raw_read(qp);
        raw->closing = VBL_RAW_CLOSED;
    }
}

bool vbl_raw_drained(struct vbl_path *path)
{
    const struct vbl_qp *qp = (struct vbl_qp *)path;
    const struct vbl_raw_qp *raw = qp->raw;
    return raw && raw->closing == VBL_RAW_CLOSED && !qp->sq.count && !raw->writing && !raw->reading;
}
