/* After a silence we probe a raw peer's host with an empty WRITE, which takes no receive, needs no
 * key and raises no completion there, and which its device acknowledges. On iWARP a WRITE is done
 * once it has left, so there the probe is a READ if the peer answers those. */
#include "path/verbs/raw/raw.h"

#define MAX_KICKS 4U
#define KICK_AFTER (200 * VBL_MS)
/* A device may take four times its ack timeout to send a lost packet again. */
#define ACK_TIMEOUTS 5U
#define TIME_PER_MIB (1000 * VBL_MS)

/* See kick() in qp/credit.c. */
void vbl_raw_kick(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, kick);
    if (qp->path.error.code)
        return;
    vbl_raw_write_nothing(qp);
    if (++qp->raw->kicks < MAX_KICKS)
        vbl_alarm_in(qp->path.loop, alarm, KICK_AFTER << qp->raw->kicks);
}

/* On iWARP a completion says only that the bytes have left. That is news while the probe waits
 * behind them, and would otherwise let a trickle of sends hide a dead peer. */
void vbl_raw_progress(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (raw->ahead || !qp->device->iwarp)
        qp->liveness.heard_at = qp->path.loop->now;
    raw->ahead -= raw->ahead > 0;
}

static void probe(struct vbl_qp *qp)
{
    /* Work that is under way may be waiting for a busy peer's receive, and the device gives up by
     * itself if nobody answers. iWARP does neither. */
    if (!vbl_raw_may_send(qp) || (!qp->device->iwarp && (qp->sq.count || qp->raw->writing)))
        return;
    qp->liveness.probed_at = qp->path.loop->now;
    qp->raw->ahead = qp->sq.count;
    if (vbl_raw_probes_by_reading(qp))
        vbl_raw_read(qp);
    else
        vbl_raw_write_nothing(qp);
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
