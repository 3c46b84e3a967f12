/* Idle queue pairs to one peer share their probes. One leads and probes, and the others follow
 * until they send or its READ goes unanswered. Only a queue pair's own silence ever fails it. */
#include "path/verbs/qp/qp.h"

#define UNPROVEN UINT64_MAX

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

static bool have_one_peer(const struct vbl_qp *a, const struct vbl_qp *b)
{
    return a->path.peer_probe_target.address == b->path.peer_probe_target.address &&
           a->path.peer_probe_target.key == b->path.peer_probe_target.key &&
           a->liveness == b->liveness && a->manager == b->manager && a->port == b->port &&
           vbl_ip_same_host(&a->path.peer, &b->path.peer) &&
           vbl_ip_same_host(&a->path.local, &b->path.local);
}

bool vbl_qp_try_to_follow(struct vbl_qp *qp)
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
    vbl_list_add(&qp->nic->sentries, &qp->post);
    return false;
}

/* A sleeper may have died alone, so they take turns at a READ of their own. */
void vbl_qp_wake_followers(struct vbl_qp *qp, uint64_t now)
{
    while (qp->in_doubt && !vbl_list_empty(&qp->sleepers))
        rouse_first(qp, true);
    if (!vbl_list_empty(&qp->sleepers) && now - qp->roused_at >= qp->liveness / 3) {
        qp->roused_at = now;
        rouse_first(qp, true);
    }
}

void vbl_qp_unwatch(struct vbl_qp *qp)
{
    bool bad_sign = qp->in_doubt || (qp->path.error.code && qp->path.error.code != -ECONNRESET);
    while (!vbl_list_empty(&qp->sleepers))
        rouse_first(qp, bad_sign);
    qp->sentry = NULL;
    vbl_list_remove(&qp->post);
    vbl_alarm_stop(qp->path.loop, &qp->watch);
}
