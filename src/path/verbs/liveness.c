/* Whether an RDMA peer's host lives. An idle queue pair notices nothing, so after a silence we READ
 * a byte that the peer keeps for it. Its device answers that, however busy the program is. */
#include "path/verbs/qp.h"

static void probe(struct vbl_qp *qp)
{
    const struct ibv_mr *sink = qp->nic->user.device->sink;
    struct ibv_sge part = {(uintptr_t)sink->addr, 1, sink->lkey};
    struct ibv_send_wr *refused,
        request = {
            .wr_id = (uintptr_t)qp | VBL_WR_PROBE,
            .sg_list = &part,
            .num_sge = 1,
            .opcode = IBV_WR_RDMA_READ,
            .send_flags = IBV_SEND_SIGNALED,
            .wr.rdma = {qp->path.peer_beacon.address, (uint32_t)qp->path.peer_beacon.key},
        };
    /* If it is refused, it goes unanswered. */
    (void)ibv_post_send(qp->verbs, &request, &refused);
}

void vbl_qp_probed(struct vbl_qp *qp)
{
    qp->probed_at = 0;
    qp->heard = true;
}

static void look(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = VBL_OWNER(alarm, struct vbl_qp, watch);
    uint64_t now = qp->path.loop->now;
    if (qp->probed_at && !qp->heard)
        vbl_cq_drain(qp->nic, qp->cq);
    /* Not a SEND's completion, which on iWARP says only that the bytes have left. */
    if (qp->heard)
        qp->heard_at = qp->looked_at;
    if (qp->path.error.code)
        return;
    if (!qp->heard && qp->probed_at && now - qp->heard_at >= qp->liveness &&
        now - qp->probed_at >= qp->liveness / 2) {
        vbl_path_fail_errno(&qp->path, ETIMEDOUT);
        return;
    }
    if (!qp->heard && !qp->probed_at && now - qp->heard_at >= qp->liveness / 3) {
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
    if (!path->peer_beacon.address)
        return;
    qp->liveness = vbl_ms(liveness_ms);
    qp->looked_at = qp->heard_at = vbl_clock();
    qp->watch.ring = look;
    vbl_alarm_at(path->loop, &qp->watch, qp->looked_at + qp->liveness / 8);
}
