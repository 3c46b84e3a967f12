/* This file posts to the send queue, and turns failed work into the path's error. */
#include "path/verbs/qp/qp.h"

#define DOORBELLS_TIMED 4U
#define SPIN_DOORBELLS 64U
#define MAX_SPIN VBL_MS

static bool has_stopped(const struct vbl_qp *qp)
{
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr unused;
    return qp->verbs && !ibv_query_qp(qp->verbs, &attributes, IBV_QP_STATE, &unused) &&
           attributes.qp_state != IBV_QPS_RTS;
}

/* Some drivers return the errno negative, and some refuse the work that others would flush. */
void vbl_qp_fail_to_post(struct vbl_qp *qp, int number)
{
    number = abs(number);
    if (number == EINVAL && has_stopped(qp))
        vbl_qp_fail(qp, IBV_WC_WR_FLUSH_ERR);
    vbl_path_fail(&qp->path, -EIO, "the queue pair to %s on %s takes no more work: %s",
                  qp->path.info.remote, qp->path.info.device, strerror(number));
}

void vbl_qp_fail_for_credit(struct vbl_qp *qp)
{
    vbl_path_fail(&qp->path, -EPROTO, "the peer at %s broke the rules of credit",
                  qp->path.info.remote);
    qp->credit.granted = 0; /* Nothing that comes after this is taken. */
    qp->credit.owes_token = true;
}

void vbl_qp_wake(struct vbl_qp *qp)
{
    struct vbl_liveness *state = &qp->liveness;
    state->heard_at = VBL_MAX(state->heard_at, state->leader->liveness.heard_at);
    state->checked_at = state->heard_at;
    state->heard = false;
    state->leader = NULL;
    vbl_list_remove(&state->node);
    vbl_alarm_at(qp->path.loop, &state->alarm, qp->path.loop->now);
}

int vbl_qp_try_to_post(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    struct ibv_send_wr *refused;
    return qp->manager->post ? qp->manager->post(qp, requests)
                             : ibv_post_send(qp->verbs, requests, &refused);
}

/* A card's doorbell takes well under a microsecond. Where it is slow, as when it is emulated, so
 * are answers and sleep. So a loop times its first four, and then polls in place of sleeps that
 * would be shorter than 64 doorbells and than 1 ms. It yields once `spin_us` has passed, and goes
 * back to sleeping for a while if that loses it a whole turn. */
static int post_and_time(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    struct vbl_nic *nic = qp->nic;
    uint64_t began = vbl_clock();
    int number = vbl_qp_try_to_post(qp, requests);
    uint64_t took = vbl_clock() - began;
    if (!nic->doorbells_timed++ || took < nic->doorbell_time)
        nic->doorbell_time = took;
    if (nic->doorbells_timed == DOORBELLS_TIMED)
        nic->loop->long_spin = VBL_MIN(SPIN_DOORBELLS * nic->doorbell_time, MAX_SPIN);
    return number;
}

void vbl_qp_post_sends(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    int number = qp->nic->doorbells_timed < DOORBELLS_TIMED ? post_and_time(qp, requests)
                                                            : vbl_qp_try_to_post(qp, requests);
    if (number)
        vbl_qp_fail_to_post(qp, number);
    vbl_qp_after_doorbell(qp);
    vbl_cq_touch(qp->sq.cq);
}

void vbl_qp_poll_cqs(struct vbl_qp *qp)
{
    vbl_cq_poll_all(qp->sq.cq);
    if (qp->rq.cq != qp->sq.cq)
        vbl_cq_poll_all(qp->rq.cq);
}

void vbl_qp_fail(struct vbl_qp *qp, enum ibv_wc_status status)
{
    struct vbl_path *path = &qp->path;
    /* On iWARP the hang-up that this causes may come first, and would pass for a close. */
    if (status == IBV_WC_LOC_LEN_ERR && path->error.code == -ECONNRESET)
        path->error.code = 0;
    if (status == IBV_WC_RETRY_EXC_ERR)
        vbl_path_fail(path, -ETIMEDOUT,
                      "%s does not answer on %s (it is down, or packets are lost: check the "
                      "link, the MTU and firewalls)",
                      path->info.remote, path->info.device);
    else if (status != IBV_WC_WR_FLUSH_ERR)
        vbl_path_fail(path, -EIO, "a transfer with %s on %s failed: %s", path->info.remote,
                      path->info.device, ibv_wc_status_str(status));
    else if (!vbl_path_is_up(path))
        return; /* This only echoes what the connection manager will report. */
    else if (qp->device->iwarp)
        vbl_path_fail_errno(path, ECONNRESET); /* There a hang-up flushes by itself. */
    else
        vbl_path_fail(path, -EIO, "%s stopped the queue pair to %s", path->info.device,
                      path->info.remote);
}
