/* Idle queue pairs to one peer share their probes. One leads and probes, and the others follow
 * until they send or its READ goes unanswered. Only a queue pair's own silence ever fails it. */
#include "path/verbs/qp/qp.h"

#define UNPROVEN UINT64_MAX

void vbl_qp_wake(struct vbl_qp *qp)
{
    struct vbl_liveness *state = &qp->liveness;
    state->checked_at = state->heard_at =
        VBL_MAX(state->heard_at, state->leader->liveness.heard_at);
    state->heard = false;
    state->leader = NULL;
    vbl_list_remove(&state->node);
    vbl_alarm_at(qp->path.loop, &state->alarm, qp->path.loop->now);
}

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
           a->port == b->port && vbl_ip_same_host(&a->path.peer, &b->path.peer) &&
           vbl_ip_same_host(&a->path.local, &b->path.local);
}

bool vbl_qp_try_to_follow(struct vbl_qp *qp)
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

/* A follower may have died alone, so the followers take turns at a READ of their own. */
void vbl_qp_wake_followers(struct vbl_qp *qp, uint64_t now)
{
    while (qp->liveness.suspect && wake_first(qp, true))
        continue;
    if (now - qp->liveness.woke_at >= qp->liveness.timeout / 3 && wake_first(qp, true))
        qp->liveness.woke_at = now;
}

void vbl_qp_stop_monitoring(struct vbl_qp *qp)
{
    bool must_probe =
        qp->liveness.suspect || (qp->path.error.code && qp->path.error.code != -ECONNRESET);
    while (wake_first(qp, must_probe))
        continue;
    qp->liveness.leader = NULL;
    vbl_list_remove(&qp->liveness.node);
    vbl_alarm_stop(qp->path.loop, &qp->liveness.alarm);
}
