/* Whether an RDMA peer's host lives. An idle queue pair notices nothing, so after a silence we READ
 * a byte that the peer keeps for it. Its device answers that, however busy the program is. */
#include "path/verbs/qp/qp.h"

static void probe(struct vbl_qp *qp)
{
    struct ibv_sge sink = qp->device->sink_byte;
    struct ibv_send_wr request = vbl_qp_probe_request(qp, IBV_WR_RDMA_READ, &sink, 0);
    request.wr_id = (uintptr_t)&qp->on_probe;
    /* If it is refused, it goes unanswered. */
    (void)vbl_qp_try_to_post(qp, &request);
}

void vbl_qp_probed(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_qp *qp = CONTAINER_OF(handler, struct vbl_qp, on_probe);
    if (!vbl_qp_succeeded(qp, completion))
        return;
    qp->probed_at = 0;
    qp->heard = true;
}

static void look(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, watch);
    uint64_t now = qp->path.loop->now;
    if (qp->probed_at && !qp->heard)
        vbl_qp_drain(qp);
    /* Not a SEND's completion, which on iWARP says only that the bytes have left. */
    if (qp->heard)
        qp->heard_at = qp->looked_at;
    qp->in_doubt = qp->path.error.code || (qp->probed_at && !qp->heard);
    vbl_qp_wake_followers(qp, now);
    if (qp->path.error.code)
        return;
    if (qp->in_doubt && now - qp->heard_at >= qp->liveness &&
        now - qp->probed_at >= qp->liveness / 2) {
        vbl_path_fail_errno(&qp->path, ETIMEDOUT);
        return;
    }
    if (!qp->heard && !qp->probed_at && now - qp->heard_at >= qp->liveness / 3) {
        if (vbl_qp_try_to_follow(qp))
            return;
        qp->proven_up_to = qp->path.doorbells;
        qp->probed_at = now;
        probe(qp);
    }
    qp->heard = false;
    qp->looked_at = now;
    vbl_alarm_at(qp->path.loop, alarm, now + VBL_MIN(qp->liveness / 8, 1000 * VBL_MS));
}

void vbl_qp_watch(struct vbl_path *path, int liveness_ms)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (!path->peer_probe_target.address)
        return;
    qp->liveness = vbl_ms(liveness_ms);
    qp->looked_at = qp->heard_at = vbl_clock();
    qp->watch.fire = look;
    vbl_alarm_at(path->loop, &qp->watch, qp->looked_at + qp->liveness / 8);
}
