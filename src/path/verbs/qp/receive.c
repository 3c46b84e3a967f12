/* This file posts receives, to an SRQ or to the queue pair, and lends out what has arrived. */
#include "path/verbs/qp/srq.h"

static void on_receive(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_qp *qp = CONTAINER_OF(handler, struct vbl_buffer, handler)->owner;
    if (!vbl_qp_succeeded(qp, completion))
        return;
    struct vbl_buffer *buffer = vbl_fifo_pop(&qp->rq.posted);
    qp->rq.slots--;
    buffer->size = completion->opcode == IBV_WC_RECV ? completion->byte_len : 0;
    qp->mode->received(qp, buffer);
}

static int post_to_own_queue(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    struct ibv_recv_wr *first = &buffers->head->request, *refused;
    for (struct vbl_buffer *buffer = buffers->head; buffer; buffer = buffer->next) {
        buffer->handler.complete = on_receive;
        buffer->owner = qp;
        buffer->request.next = (struct ibv_recv_wr *)buffer->next;
    }
    vbl_fifo_join(&qp->rq.posted, buffers);
    return ibv_post_recv(qp->verbs, first, &refused);
}

void vbl_qp_post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    if (VBL_UNLIKELY(qp->nic->pool.shrinks))
        vbl_fifo_exchange(&qp->nic->pool, buffers);
    qp->rq.slots += buffers->count;
    int number = qp->srq          ? vbl_srq_post(qp->srq, buffers)
                 : buffers->count ? post_to_own_queue(qp, buffers)
                                  : 0;
    if (number)
        vbl_qp_fail_to_post(qp, number);
}

static inline int lend(struct vbl_qp *qp, struct vbl_span *bytes)
{
    const struct vbl_buffer *buffer = qp->rq.unread;
    size_t header_size = qp->mode->header_size;
    *bytes = (struct vbl_span){buffer->bytes + header_size, buffer->size - header_size};
    qp->rq.unread = buffer->next;
    qp->rq.lent++;
    return 1;
}

/* News of a failure can overtake the last completions. */
VBL_NOINLINE static int recv_after_failure(struct vbl_qp *qp, struct vbl_span *bytes)
{
    if (qp->live)
        vbl_qp_drain(qp);
    return qp->rq.unread ? lend(qp, bytes) : qp->path.error.code;
}

int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->rq.unread)
        return lend(qp, bytes);
    return path->error.code ? recv_after_failure(qp, bytes) : 0;
}
