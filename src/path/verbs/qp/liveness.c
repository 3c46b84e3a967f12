/* An idle queue pair does not notice that the peer's host has died, so after a silence we READ a
 * byte that the peer keeps for this. Its device answers that, however busy the program is. */
#include "path/verbs/qp/qp.h"

static void probe(struct vbl_qp *qp)
{
    struct ibv_sge sink = qp->device->sink_byte;
    struct ibv_send_wr request = vbl_qp_probe_request(qp, IBV_WR_RDMA_READ, &sink, 0);
    request.wr_id = (uintptr_t)&qp->liveness.handler;
    /* If it is refused, it goes unanswered. */
    (void)vbl_qp_try_to_post(qp, &request);
}

void vbl_qp_on_probe(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_qp *qp = CONTAINER_OF(handler, struct vbl_qp, liveness.handler);
    if (!vbl_qp_succeeded(qp, completion))
        return;
    qp->liveness.probed_at = 0;
    qp->liveness.heard = true;
}

static void check_liveness(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, liveness.alarm);
    struct vbl_liveness *state = &qp->liveness;
    uint64_t now = qp->path.loop->now;
    if (state->probed_at && !state->heard)
        vbl_qp_drain(qp);
    /* A SEND's completion does not count, as on iWARP it says only that the bytes have left. */
    if (state->heard)
        state->heard_at = state->checked_at;
    state->suspect = qp->path.error.code || (state->probed_at && !state->heard);
    vbl_qp_wake_followers(qp, now);
    if (qp->path.error.code)
        return;
    if (state->suspect && now - state->heard_at >= state->timeout &&
        now - state->probed_at >= state->timeout / 2) {
        vbl_path_fail_errno(&qp->path, ETIMEDOUT);
        return;
    }
    if (!state->heard && !state->probed_at && now - state->heard_at >= state->timeout / 3) {
        if (vbl_qp_try_to_follow(qp))
            return;
        state->proven_up_to = qp->path.doorbells;
        state->probed_at = now;
        probe(qp);
    }
    state->heard = false;
    state->checked_at = now;
    vbl_alarm_at(qp->path.loop, alarm, now + VBL_MIN(state->timeout / 8, 1000 * VBL_MS));
}

void vbl_qp_monitor(struct vbl_path *path, int liveness_ms)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_liveness *state = &qp->liveness;
    if (!path->peer_probe_target.address)
        return;
    state->timeout = vbl_ms(liveness_ms);
    state->checked_at = state->heard_at = vbl_clock();
    state->alarm.fire = check_liveness;
    vbl_alarm_at(path->loop, &state->alarm, state->checked_at + state->timeout / 8);
}
