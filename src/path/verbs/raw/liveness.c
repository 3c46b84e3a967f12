/* Whether a raw peer's host lives. After a silence we send it an empty WRITE, which takes no
 * receive, needs no key and raises no completion there, and which its device acknowledges.
 * On iWARP a WRITE is done once it has left, so there it is a READ if the peer answers those. */
#include "path/verbs/raw/raw.h"

#define NUDGES 4U
#define NUDGE_AFTER (200 * VBL_MS)
#define ANY_KEY 1U /* it is not looked at, but some iWARP cards give 0 a meaning */
/* A device may take four times its ack timeout to send a lost packet again. */
#define ACK_TIMEOUTS 5U
#define TIME_PER_MIB (1000 * VBL_MS)

/* ---- Work of our own ---- */

static void post(struct vbl_qp *qp, struct vbl_handler *handler, struct ibv_send_wr *request)
{
    request->wr_id = (uintptr_t)handler | VBL_WR_HANDLED;
    request->send_flags = IBV_SEND_SIGNALED;
    vbl_qp_post_sends(qp, request);
}

static struct ibv_sge board_byte(const struct vbl_qp *qp, unsigned offset)
{
    const struct ibv_sge *board = &qp->raw->board->buffers[0].part;
    return (struct ibv_sge){board->addr + offset, 1, board->lkey};
}

static void aim_at_board(const struct vbl_qp *qp, struct ibv_send_wr *request, unsigned offset)
{
    request->wr.rdma.remote_addr = qp->path.peer_probe_target.address + offset;
    request->wr.rdma.rkey = (uint32_t)qp->path.peer_probe_target.key;
}

static void write_nothing(struct vbl_qp *qp)
{
    if (qp->raw->writing)
        return;
    qp->raw->writing = true;
    post(qp, &qp->raw->written,
         &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .wr.rdma.rkey = ANY_KEY});
}

void vbl_raw_set_flag(struct vbl_qp *qp, unsigned flag)
{
    struct ibv_sge one = board_byte(qp, VBL_BOARD_ONE);
    struct ibv_send_wr request = {.sg_list = &one, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
    aim_at_board(qp, &request, flag);
    qp->raw->writing = true;
    post(qp, &qp->raw->written, &request);
}

void vbl_raw_read(struct vbl_qp *qp)
{
    if (qp->raw->reading)
        return;
    const struct ibv_mr *nowhere = qp->nic->user.device->sink;
    struct ibv_sge sink = {(uintptr_t)nowhere->addr, 0, nowhere->lkey};
    struct ibv_send_wr request = {
        .sg_list = &sink, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .wr.rdma.rkey = ANY_KEY};
    if (vbl_raw_peer_is_verbline(qp)) {
        sink = board_byte(qp, VBL_BOARD_PEER_POSTED);
        aim_at_board(qp, &request, VBL_BOARD_POSTED);
    }
    qp->raw->reading = true;
    post(qp, &qp->raw->read, &request);
}

/* A READ ends the connection if the peer answers none, and a card may not know whether it does. */
static bool probes_by_reading(const struct vbl_qp *qp)
{
    return vbl_raw_is_iwarp(qp) && qp->path.may_read &&
           (qp->nic->user.device->soft_iwarp || vbl_raw_peer_is_verbline(qp));
}

static bool succeeded(struct vbl_qp *qp, const struct ibv_wc *completion, bool answers_probe)
{
    if (!qp->live)
        return false;
    if (completion->status != IBV_WC_SUCCESS) {
        vbl_qp_fail(qp, completion->status);
        return false;
    }
    if (answers_probe) {
        qp->probed_at = 0;
        qp->heard_at = qp->path.loop->now;
    }
    if (qp->raw->closing)
        vbl_path_notify(&qp->path);
    return true;
}

static void written(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_raw_qp *raw = CONTAINER_OF(handler, struct vbl_raw_qp, written);
    raw->writing = !succeeded(raw->qp, completion, !probes_by_reading(raw->qp));
}

static void has_read(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_raw_qp *raw = CONTAINER_OF(handler, struct vbl_raw_qp, read);
    raw->reading = !succeeded(raw->qp, completion, true);
    if (!raw->reading && vbl_raw_peer_is_verbline(raw->qp))
        vbl_raw_take_credit(raw->qp);
}

void vbl_raw_probe_init(struct vbl_raw_qp *raw)
{
    raw->written.complete = written;
    raw->read.complete = has_read;
}

/* See nudge() in data.c. */
void vbl_raw_qp_nudge(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, nudge);
    if (qp->path.error.code)
        return;
    write_nothing(qp);
    if (++qp->raw->nudges < NUDGES)
        vbl_alarm_in(qp->path.loop, alarm, NUDGE_AFTER << qp->raw->nudges);
}

/* ---- Watching ---- */

/* On iWARP a completion says only that the bytes have left. That is news while the probe waits
 * behind them, and would otherwise let a trickle of sends hide a dead peer. */
void vbl_raw_progress(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (raw->ahead || !vbl_raw_is_iwarp(qp))
        qp->heard_at = qp->path.loop->now;
    raw->ahead -= raw->ahead > 0;
}

static void probe(struct vbl_qp *qp)
{
    /* Work that is under way may be waiting for a busy peer's receive, and the device gives up by
     * itself if nobody answers. iWARP does neither. */
    if (!vbl_raw_may_send(qp) || (!vbl_raw_is_iwarp(qp) && (qp->send_count || qp->raw->writing)))
        return;
    qp->probed_at = qp->path.loop->now;
    qp->raw->ahead = qp->send_count;
    if (probes_by_reading(qp))
        vbl_raw_read(qp);
    else
        write_nothing(qp);
}

/* However short the liveness, a probe gets the time to be sent again, or to wait its turn. */
static uint64_t least_wait(const struct vbl_qp *qp)
{
    if (vbl_raw_is_iwarp(qp))
        return qp->raw->ahead ? qp->raw->longest / VBL_MIB * TIME_PER_MIB : 0;
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr unused;
    if (ibv_query_qp(qp->verbs, &attributes, IBV_QP_TIMEOUT, &unused))
        return 0;
    return ACK_TIMEOUTS * ((uint64_t)4096 << attributes.timeout);
}

static void look(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, watch);
    uint64_t now = qp->path.loop->now, half = qp->liveness / 2, next = now + half;
    vbl_qp_drain(qp);
    if (qp->path.error.code)
        return;
    if (qp->probed_at) {
        uint64_t deadline =
            VBL_MAX(qp->heard_at + qp->liveness, qp->probed_at + VBL_MAX(half, least_wait(qp)));
        if (now >= deadline) {
            vbl_path_fail_errno(&qp->path, ETIMEDOUT);
            return;
        }
        next = VBL_MIN(next, deadline);
    } else if (now >= qp->heard_at + qp->liveness / 3) {
        probe(qp);
    } else {
        next = qp->heard_at + half;
    }
    vbl_alarm_at(qp->path.loop, alarm, next);
}

void vbl_raw_watch(struct vbl_path *path, int liveness_ms)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->manager->watch)
        qp->manager->watch(qp, liveness_ms);
    qp->liveness = vbl_ms(liveness_ms);
    qp->heard_at = vbl_clock();
    qp->watch.fire = look;
    vbl_alarm_at(path->loop, &qp->watch, qp->heard_at + qp->liveness / 2);
}
