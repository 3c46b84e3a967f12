/* Posting work to a queue pair, and taking its completions. */
#include "path/verbs/srq.h"

#define CHAIN 16U

void vbl_qp_fail_to_post(struct vbl_qp *qp, int number)
{
    vbl_path_fail(&qp->path, -EIO, "the queue pair to %s on %s takes no more work: %s",
                  qp->path.facts.remote, qp->path.facts.device, strerror(number));
}

void vbl_qp_fail_for_credit(struct vbl_qp *qp)
{
    vbl_path_fail(&qp->path, -EPROTO, "the peer at %s broke the rules of credit",
                  qp->path.facts.remote);
    qp->granted = 0; /* nothing after this is taken */
    qp->owes_token = true;
}

int vbl_qp_try_to_post(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    struct ibv_send_wr *refused;
    return qp->manager->post ? qp->manager->post(qp, requests)
                             : ibv_post_send(qp->verbs, requests, &refused);
}

void vbl_qp_post_sends(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    int number = vbl_qp_try_to_post(qp, requests);
    if (number)
        vbl_qp_fail_to_post(qp, number);
    qp->path.doorbells++;
    if (qp->sentry)
        vbl_qp_rouse(qp);
    vbl_cq_touch(qp->cq);
    if (qp->srq)
        vbl_cq_touch(qp->srq->cq);
}

void vbl_qp_drain(struct vbl_qp *qp)
{
    vbl_cq_drain(qp->cq);
    if (qp->srq && qp->srq->cq != qp->cq)
        vbl_cq_drain(qp->srq->cq);
}

void vbl_qp_post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    qp->slots += buffers->count;
    int failure = qp->srq ? vbl_srq_post(qp->srq, buffers) : 0;
    if (failure)
        vbl_qp_fail_to_post(qp, failure);
    while (buffers->count) {
        struct ibv_recv_wr requests[CHAIN], *refused;
        struct ibv_sge parts[CHAIN];
        unsigned count = VBL_MIN(buffers->count, CHAIN);
        for (unsigned i = 0; i < count; i++) {
            struct vbl_buffer *buffer = vbl_fifo_pop(buffers);
            vbl_fifo_push(&qp->posted, buffer);
            parts[i] = (struct ibv_sge){(uintptr_t)buffer->bytes, buffer->capacity, buffer->key};
            requests[i] = (struct ibv_recv_wr){.wr_id = (uintptr_t)qp,
                                               .next = i + 1 < count ? &requests[i + 1] : NULL,
                                               .sg_list = &parts[i],
                                               .num_sge = 1};
        }
        int number = ibv_post_recv(qp->verbs, requests, &refused);
        if (number)
            vbl_qp_fail_to_post(qp, number);
    }
}

int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    /* News of a failure can overtake the last completions. */
    if (!qp->arrived.count && path->error.code && qp->live)
        vbl_qp_drain(qp);
    if (!qp->arrived.count)
        return path->error.code;
    struct vbl_buffer *buffer = vbl_fifo_pop(&qp->arrived);
    vbl_fifo_push(&qp->lent, buffer);
    *bytes = (struct vbl_span){buffer->bytes + qp->traffic->head, buffer->size - qp->traffic->head};
    return 1;
}

bool vbl_qp_drained(struct vbl_path *path)
{
    return !((struct vbl_qp *)path)->send_count;
}

void vbl_qp_fail(struct vbl_qp *qp, enum ibv_wc_status status)
{
    struct vbl_path *path = &qp->path;
    /* On iWARP the hang-up that this causes may be heard first, and would pass for a close. */
    if (status == IBV_WC_LOC_LEN_ERR && path->error.code == -ECONNRESET)
        path->error.code = 0;
    if (status == IBV_WC_RETRY_EXC_ERR)
        vbl_path_fail(path, -ETIMEDOUT,
                      "%s does not answer on %s (it is down, or packets are lost: check the "
                      "link, the MTU and firewalls)",
                      path->facts.remote, path->facts.device);
    else if (status != IBV_WC_WR_FLUSH_ERR)
        vbl_path_fail(path, -EIO, "a transfer with %s on %s failed: %s", path->facts.remote,
                      path->facts.device, ibv_wc_status_str(status));
    else if (!path->up)
        return; /* only the echo of what the connection manager will report */
    else if (qp->nic->user.device->iwarp)
        vbl_path_fail_errno(path, ECONNRESET); /* there a hang-up flushes by itself */
    else
        vbl_path_fail(path, -EIO, "%s stopped the queue pair to %s", path->facts.device,
                      path->facts.remote);
}

void vbl_qp_receive(struct vbl_qp *qp, struct vbl_buffer *buffer, const struct ibv_wc *completion)
{
    qp->slots--;
    buffer->size = completion->opcode == IBV_WC_RECV ? completion->byte_len : 0;
    qp->traffic->received(qp, buffer);
    if (qp->access.waits)
        vbl_qp_slot_freed(qp);
}

void vbl_qp_complete(const struct ibv_wc *completion)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): wr_id is the only context that verbs keeps */
    void *owner = (void *)(uintptr_t)(completion->wr_id & ~(uint64_t)VBL_WR_MASK);
    uint64_t work = completion->wr_id & VBL_WR_MASK;
    if (work == VBL_WR_SHARED) {
        vbl_srq_complete(owner, completion);
        return;
    }
    if (work == VBL_WR_HANDLED) {
        ((struct vbl_handler *)owner)->complete(owner, completion);
        return;
    }
    bool sent = work == VBL_WR_SEND || work == VBL_WR_ACCESS;
    struct vbl_qp *qp = sent ? ((struct vbl_posted_send *)owner)->qp : owner;
    if (!qp->live)
        return;
    if (completion->status != IBV_WC_SUCCESS)
        vbl_qp_fail(qp, completion->status);
    else if (work == VBL_WR_SEND)
        qp->traffic->sent(qp, owner);
    else if (work == VBL_WR_ACCESS)
        vbl_qp_accessed(qp, owner);
    else if (work == VBL_WR_PROBE)
        vbl_qp_probed(qp);
    else
        vbl_qp_receive(qp, vbl_fifo_pop(&qp->posted), completion);
    if (qp->access.waits)
        vbl_qp_slot_freed(qp);
}
