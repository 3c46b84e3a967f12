/* Whether an RDMA peer's host lives. An idle queue pair notices nothing, so after a silence we READ
 * a byte that the peer keeps for it. Its device answers that, however busy the program is.
 *
 * Idle queue pairs to one peer share a watch: one stands sentry, and the others sleep until they
 * send or its READ goes unanswered. Only a queue pair's own silence ever fails it. */
#include "path/verbs/qp/qp.h"

#define UNPROVEN UINT64_MAX

static void probe(struct vbl_qp *qp)
{
    const struct ibv_mr *sink = qp->nic->user.device->sink;
    struct ibv_sge part = {(uintptr_t)sink->addr, 1, sink->lkey};
    struct ibv_send_wr request = {
        .wr_id = (uintptr_t)qp | VBL_WR_PROBE,
        .sg_list = &part,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {qp->path.peer_probe_target.address, (uint32_t)qp->path.peer_probe_target.key},
    };
    /* If it is refused, it goes unanswered. */
    (void)vbl_qp_try_to_post(qp, &request);
}

void vbl_qp_probed(struct vbl_qp *qp)
{
    qp->probed_at = 0;
    qp->heard = true;
}

/* ---- Sharing ---- */

void vbl_qp_rouse(struct vbl_qp *qp)
{
    qp->looked_at = qp->heard_at = VBL_MAX(qp->heard_at, qp->sentry->heard_at);
    qp->heard = false;
    qp->sentry = NULL;
    vbl_list_remove(&qp->post);
    vbl_alarm_at(qp->path.loop, &qp->watch, qp->path.loop->now);
}

static void rouse_first(struct vbl_qp *sentry, bool must_probe)
{
    struct vbl_qp *sleeper = CONTAINER_OF(sentry->sleepers.next, struct vbl_qp, post);
    if (must_probe)
        sleeper->proven_up_to = UNPROVEN;
    vbl_qp_rouse(sleeper);
}

static bool has_sleepers(const struct vbl_qp *qp)
{
    return qp->sleepers.next && !vbl_list_empty(&qp->sleepers);
}

static bool have_one_peer(const struct vbl_qp *a, const struct vbl_qp *b)
{
    return a->path.peer_probe_target.address == b->path.peer_probe_target.address &&
           a->path.peer_probe_target.key == b->path.peer_probe_target.key &&
           a->liveness == b->liveness && a->manager == b->manager && a->port == b->port &&
           vbl_ip_same_host(&a->path.peer, &b->path.peer) &&
           vbl_ip_same_host(&a->path.local, &b->path.local);
}

/* Returns whether it sleeps now. The first to ask for a peer becomes the sentry. */
static bool try_to_sleep(struct vbl_qp *qp)
{
    if (vbl_listed(&qp->post) || qp->proven_up_to != qp->path.doorbells)
        return false;
    VBL_EACH (sentry, struct vbl_qp, &qp->nic->sentries, post) {
        if (!have_one_peer(sentry, qp))
            continue;
        if (sentry->in_doubt)
            return false;
        qp->sentry = sentry;
        vbl_list_add(&sentry->sleepers, &qp->post);
        return true;
    }
    vbl_list_init(&qp->sleepers);
    vbl_list_add(&qp->nic->sentries, &qp->post);
    return false;
}

/* A sleeper may have died alone, so they take turns at a READ of their own. */
static void mind_sleepers(struct vbl_qp *qp, uint64_t now)
{
    while (qp->in_doubt && has_sleepers(qp))
        rouse_first(qp, true);
    if (has_sleepers(qp) && now - qp->roused_at >= qp->liveness / 3) {
        qp->roused_at = now;
        rouse_first(qp, true);
    }
}

void vbl_qp_unwatch(struct vbl_qp *qp)
{
    bool bad_sign = qp->in_doubt || (qp->path.error.code && qp->path.error.code != -ECONNRESET);
    while (has_sleepers(qp))
        rouse_first(qp, bad_sign);
    qp->sentry = NULL;
    vbl_list_remove(&qp->post);
    vbl_alarm_stop(qp->path.loop, &qp->watch);
}

/* ---- Watching ---- */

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
    mind_sleepers(qp, now);
    if (qp->path.error.code)
        return;
    if (qp->in_doubt && now - qp->heard_at >= qp->liveness &&
        now - qp->probed_at >= qp->liveness / 2) {
        vbl_path_fail_errno(&qp->path, ETIMEDOUT);
        return;
    }
    if (!qp->heard && !qp->probed_at && now - qp->heard_at >= qp->liveness / 3) {
        if (try_to_sleep(qp))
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
