/* Posting work to a queue pair, and taking its completions. */
#include "path/verbs/qp/srq.h"

#define DOORBELLS_TIMED 4U
#define SPIN_DOORBELLS 64U
#define LONGEST_SPIN VBL_MS

void vbl_qp_fail_to_post(struct vbl_qp *qp, int number)
{
    vbl_path_fail(&qp->path, -EIO, "the queue pair to %s on %s takes no more work: %s",
                  qp->path.info.remote, qp->path.info.device, strerror(number));
}

void vbl_qp_fail_for_credit(struct vbl_qp *qp)
{
    vbl_path_fail(&qp->path, -EPROTO, "the peer at %s broke the rules of credit",
                  qp->path.info.remote);
    qp->granted = 0; /* nothing after this is taken */
    qp->owes_token = true;
}

int vbl_qp_try_to_post(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    struct ibv_send_wr *refused;
    return qp->manager->post ? qp->manager->post(qp, requests)
                             : ibv_post_send(qp->verbs, requests, &refused);
}

/* A card's doorbell takes well under a microsecond. Where it is slow, so are answers and sleep. */
static int post_and_time(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    struct vbl_nic *nic = qp->nic;
    uint64_t began = vbl_clock();
    int number = vbl_qp_try_to_post(qp, requests);
    uint64_t took = vbl_clock() - began;
    if (!nic->doorbells_timed++ || took < nic->doorbell_time)
        nic->doorbell_time = took;
    if (nic->doorbells_timed == DOORBELLS_TIMED)
        nic->loop->long_spin = VBL_MIN(SPIN_DOORBELLS * nic->doorbell_time, LONGEST_SPIN);
    return number;
}

void vbl_qp_post_sends(struct vbl_qp *qp, struct ibv_send_wr *requests)
{
    int number = qp->nic->doorbells_timed < DOORBELLS_TIMED ? post_and_time(qp, requests)
                                                            : vbl_qp_try_to_post(qp, requests);
    if (number)
        vbl_qp_fail_to_post(qp, number);
    vbl_qp_ring(qp);
    vbl_cq_touch(qp->cq);
}

void vbl_qp_drain(struct vbl_qp *qp)
{
    vbl_cq_drain(qp->cq);
    if (qp->recv_cq != qp->cq)
        vbl_cq_drain(qp->recv_cq);
}

static int post_to_own_queue(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    struct ibv_recv_wr *first = &buffers->head->request, *refused;
    for (struct vbl_buffer *buffer = buffers->head; buffer; buffer = buffer->next) {
        buffer->request.wr_id = (uintptr_t)qp | VBL_WR_RECV;
        buffer->request.next = (struct ibv_recv_wr *)buffer->next;
    }
    vbl_fifo_join(&qp->posted, buffers);
    return ibv_post_recv(qp->verbs, first, &refused);
}

void vbl_qp_post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    if (VBL_UNLIKELY(qp->nic->pool.shrinks))
        vbl_fifo_exchange(&qp->nic->pool, buffers);
    qp->slots += buffers->count;
    int number = qp->srq          ? vbl_srq_post(qp->srq, buffers)
                 : buffers->count ? post_to_own_queue(qp, buffers)
                                  : 0;
    if (number)
        vbl_qp_fail_to_post(qp, number);
}

static inline int lend(struct vbl_qp *qp, struct vbl_span *bytes)
{
    const struct vbl_buffer *buffer = qp->unread;
    size_t head = qp->traffic->head;
    *bytes = (struct vbl_span){buffer->bytes + head, buffer->size - head};
    qp->unread = buffer->next;
    qp->lent++;
    return 1;
}

/* News of a failure can overtake the last completions. */
VBL_NOINLINE static int recv_after_failure(struct vbl_qp *qp, struct vbl_span *bytes)
{
    if (qp->live)
        vbl_qp_drain(qp);
    return qp->unread ? lend(qp, bytes) : qp->path.error.code;
}

int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->unread)
        return lend(qp, bytes);
    return path->error.code ? recv_after_failure(qp, bytes) : 0;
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
                      path->info.remote, path->info.device);
    else if (status != IBV_WC_WR_FLUSH_ERR)
        vbl_path_fail(path, -EIO, "a transfer with %s on %s failed: %s", path->info.remote,
                      path->info.device, ibv_wc_status_str(status));
    else if (!vbl_path_is_up(path))
        return; /* only the echo of what the connection manager will report */
    else if (qp->nic->user.device->iwarp)
        vbl_path_fail_errno(path, ECONNRESET); /* there a hang-up flushes by itself */
    else
        vbl_path_fail(path, -EIO, "%s stopped the queue pair to %s", path->info.device,
                      path->info.remote);
}

static void receive(struct vbl_qp *qp, const struct ibv_wc *completion)
{
    struct vbl_buffer *buffer = vbl_fifo_pop(&qp->posted);
    qp->slots--;
    buffer->size = completion->opcode == IBV_WC_RECV ? completion->byte_len : 0;
    qp->traffic->received(qp, buffer);
}

void vbl_qp_complete(const struct ibv_wc *completion)
{
    void *owner = vbl_wr_owner(completion->wr_id);
    uint64_t work = completion->wr_id & VBL_WR_MASK;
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
        receive(qp, completion);
    if (qp->access.waits)
        vbl_qp_slot_freed(qp);
}
