/* An idle queue pair does not notice that the peer's host has died, so after a silence we READ a
 * byte that the peer keeps for this. Its device answers that, however busy the program is.
 *
 * Idle queue pairs to one peer share their probes. One leads and probes, and the others follow
 * until they send or its READ goes unanswered. Only a queue pair's own silence ever fails it.
 *
 * The followers also take turns at a READ, one in each third of liveness_ms. So a queue pair
 * that dies alone among N idle ones is noticed at its next send, or within about N thirds of
 * that time. */
#include "path/verbs/qp/qp.h"

#define UNPROVEN UINT64_MAX

/* Returns whether there was a follower. */
static bool wake_first(struct vbl_qp *leader, bool must_probe)
{
    struct vbl_qp *first = VBL_FIRST(struct vbl_qp, &leader->liveness.followers, liveness.node);
    if (first && must_probe)
        first->liveness.proven_up_to = UNPROVEN;
    if (first)
        vbl_qp_wake(first);
    return first != NULL;
}

static bool have_one_peer(const struct vbl_qp *a, const struct vbl_qp *b)
{
    return a->path.peer_probe_target.address == b->path.peer_probe_target.address &&
           a->path.peer_probe_target.key == b->path.peer_probe_target.key &&
           a->liveness.timeout == b->liveness.timeout && a->manager == b->manager &&
           a->path.device_port == b->path.device_port &&
           vbl_ip_same_host(&a->path.peer, &b->path.peer) &&
           vbl_ip_same_host(&a->path.local, &b->path.local);
}

/* Returns whether the queue pair has become a follower. The first to ask for a peer leads. */
static bool try_to_follow(struct vbl_qp *qp)
{
    if (vbl_listed(&qp->liveness.node) || qp->liveness.proven_up_to != qp->path.doorbells)
        return false;
    VBL_EACH (leader, struct vbl_qp, &qp->nic->leaders, liveness.node) {
        if (!have_one_peer(leader, qp))
            continue;
        if (leader->liveness.suspect)
            return false;
        qp->liveness.leader = leader;
        vbl_list_add(&leader->liveness.followers, &qp->liveness.node);
        return true;
    }
    vbl_list_add(&qp->nic->leaders, &qp->liveness.node);
    return false;
}

void vbl_qp_stop_monitoring(struct vbl_qp *qp)
{
    bool failed = qp->path.error.code && qp->path.error.code != -ECONNRESET;
    while (wake_first(qp, qp->liveness.suspect || failed))
        continue;
    qp->liveness.leader = NULL;
    vbl_list_remove(&qp->liveness.node);
    vbl_alarm_stop(qp->path.loop, &qp->liveness.alarm);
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
        vbl_qp_poll_cqs(qp);
    /* A SEND's completion does not count, as on iWARP it says only that the bytes have left. */
    if (state->heard)
        state->heard_at = state->checked_at;
    state->suspect = qp->path.error.code || (state->probed_at && !state->heard);
    /* A follower may have died alone, so the followers take turns at a READ of their own. */
    while (state->suspect && wake_first(qp, true))
        continue;
    if (now - state->woke_at >= state->timeout / 3 && wake_first(qp, true))
        state->woke_at = now;
    if (qp->path.error.code)
        return;
    if (state->suspect && now - state->heard_at >= state->timeout &&
        now - state->probed_at >= state->timeout / 2) {
        vbl_path_fail_errno(&qp->path, ETIMEDOUT);
        return;
    }
    if (!state->heard && !state->probed_at && now - state->heard_at >= state->timeout / 3) {
        if (try_to_follow(qp))
            return;
        state->proven_up_to = qp->path.doorbells;
        state->probed_at = now;
        struct ibv_send_wr probe = vbl_qp_probe(qp, IBV_WR_RDMA_READ, &qp->device->sink_byte, 0);
        probe.wr_id = (uintptr_t)&state->handler;
        (void)vbl_qp_try_to_post(qp, &probe); /* A probe that cannot be posted times out. */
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
