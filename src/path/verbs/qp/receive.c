/* This file posts receives, to an SRQ or to the queue pair, and lends out what has arrived.
 *
 * A queue pair that ends in the middle of a SEND may take a receive with it, and Soft-RoCE never
 * reports that. So each close makes the receives then posted suspect, and one more is kept posted
 * until they have all completed. A suspect buffer is never used again before its completion or the
 * end of its SRQ, because the device may still have it. */
#include "path/verbs/qp/qp.h"

#define FEW_SUSPECTS 16U /* So few are not worth a new SRQ. */

/* Marks the newest buffer before `node` that has no mark, if there is one. */
static inline void mark_suspect(struct vbl_srq *srq, struct vbl_list *node)
{
    do
        node = node->prev;
    while (node != &srq->buffers && CONTAINER_OF(node, struct vbl_pool_buffer, node)->suspect);
    if (node == &srq->buffers)
        return;
    CONTAINER_OF(node, struct vbl_pool_buffer, node)->suspect = true;
    srq->suspects++;
}

static void take_back(struct vbl_srq *srq, struct vbl_pool_buffer *buffer)
{
    vbl_list_unlink(&buffer->node);
    srq->posted--;
}

static struct vbl_qp **place_of(struct vbl_srq *srq, uint32_t key)
{
    struct vbl_qp **link = &srq->by_key[key % VBL_SRQ_BUCKETS];
    while (*link && VBL_UNLIKELY((*link)->rq.srq_key != key))
        link = &(*link)->rq.next_in_srq;
    return link;
}

static inline struct vbl_qp *receiver_of(struct vbl_srq *srq, const struct ibv_wc *completion)
{
    if (!VBL_UNLIKELY(srq->xrc))
        return *place_of(srq, completion->qp_num);
    bool named = completion->status == IBV_WC_SUCCESS && (completion->wc_flags & IBV_WC_WITH_IMM);
    return named ? *place_of(srq, be32toh(completion->imm_data)) : NULL;
}

/* Handles a receive that no queue pair takes. */
VBL_NOINLINE static void drop(struct vbl_pool_buffer *buffer, const struct ibv_wc *completion)
{
    struct vbl_srq *srq = buffer->owner;
    struct vbl_qp *qp = receiver_of(srq, completion);
    if (qp && vbl_qp_succeeded(qp, completion))
        vbl_qp_fail_for_credit(qp);
    vbl_pool_give(&srq->nic->pool, buffer, false);
    if (srq->verbs) /* After a failure, the next to post tries again and answers for it. */
        (void)vbl_srq_post(srq, &(struct vbl_fifo){0});
}

static void on_receive(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_pool_buffer *buffer = CONTAINER_OF(handler, struct vbl_pool_buffer, handler);
    struct vbl_srq *srq = buffer->owner;
    /* It was not lost, so an older one becomes the suspect. */
    if (buffer->suspect) {
        buffer->suspect = false;
        srq->suspects--;
        mark_suspect(srq, &buffer->node);
    }
    take_back(srq, buffer);
    struct vbl_qp *qp = receiver_of(srq, completion);
    if (VBL_UNLIKELY(!qp || !qp->live || !qp->rq.slots || completion->status != IBV_WC_SUCCESS ||
                     completion->opcode != IBV_WC_RECV)) {
        drop(buffer, completion);
        return;
    }
    srq->slots--;
    qp->rq.slots--;
    buffer->size = completion->byte_len;
    qp->mode->received(qp, buffer);
}

static int post_all(struct vbl_srq *srq, struct vbl_fifo *buffers)
{
    for (struct vbl_pool_buffer *buffer = buffers->head, *next; buffer; buffer = next) {
        next = buffer->next;
        buffer->handler.complete = on_receive;
        buffer->request.next = (struct ibv_recv_wr *)next;
        buffer->owner = srq;
        vbl_list_append(&srq->buffers, &buffer->node);
    }
    srq->posted += buffers->count;
    buffers->count = 0;
    struct ibv_recv_wr *refused = &buffers->head->request;
    int number = ibv_post_srq_recv(srq->verbs, refused, &refused);
    for (; number && refused; refused = refused->next) {
        take_back(srq, (struct vbl_pool_buffer *)refused);
        vbl_pool_give(&srq->nic->pool, (struct vbl_pool_buffer *)refused, false);
    }
    return number;
}

int vbl_srq_post(struct vbl_srq *srq, struct vbl_fifo *buffers)
{
    srq->slots += buffers->count;
    unsigned enough = srq->slots + srq->suspects, wanted = enough - VBL_MIN(enough, srq->posted);
    while (buffers->count > wanted)
        vbl_pool_give(&srq->nic->pool, vbl_fifo_pop(buffers), false);
    struct vbl_error unused;
    for (struct vbl_pool_buffer *more;
         buffers->count < wanted && (more = vbl_pool_take(&srq->nic->pool, &unused));)
        vbl_fifo_push(buffers, more);
    int lack = buffers->count < wanted ? ENOMEM : 0;
    int number = buffers->count ? post_all(srq, buffers) : 0;
    return number ? number : lack;
}

static struct ibv_srq *create(struct vbl_srq *srq, struct ibv_xrcd *domain)
{
    struct vbl_device *device = srq->nic->user.device;
    struct ibv_srq_init_attr basic = {&srq->nic->user,
                                      {.max_wr = srq->nic->queue_size, .max_sge = 1}};
    if (!domain)
        return ibv_create_srq(device->pd, &basic);
    struct ibv_srq_init_attr_ex xrc = {.srq_context = basic.srq_context,
                                       .attr = basic.attr,
                                       .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                    IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                       .srq_type = IBV_SRQT_XRC,
                                       .pd = device->pd,
                                       .xrcd = domain,
                                       .cq = srq->cq->cq};
    return ibv_create_srq_ex(device->context, &xrc);
}

static struct vbl_srq *new_srq(struct vbl_nic *nic, struct ibv_xrcd *xrcd, struct vbl_error *error)
{
    struct vbl_srq *srq = vbl_allocated(calloc(1, sizeof *srq), error);
    /* The first members' sends complete in the other half, so they have one CQ to poll. */
    if (!srq || !(srq->cq = vbl_cq_reserve(nic, 2 * nic->queue_size, error))) {
        free(srq);
        return NULL;
    }
    srq->nic = nic;
    srq->xrc = xrcd != NULL;
    vbl_list_init(&srq->buffers);
    vbl_cq_unreserve(srq->cq, nic->queue_size);
    vbl_memlock_add(vbl_srq_pins(nic->user.device, nic->queue_size));
    srq->verbs = create(srq, xrcd);
    if (!srq->verbs || (xrcd && (errno = ibv_get_srq_num(srq->verbs, &srq->number)))) {
        vbl_cannot_create(error, "a shared receive queue", nic->user.device->name);
        vbl_srq_free(srq);
        return NULL;
    }
    vbl_list_add(&nic->srqs, &srq->node);
    return srq;
}

void vbl_srq_free(struct vbl_srq *srq)
{
    vbl_list_remove(&srq->node);
    vbl_cq_poll_all(srq->cq);
    if (srq->verbs)
        ibv_destroy_srq(srq->verbs);
    srq->verbs = NULL;
    vbl_cq_poll_all(srq->cq);
    for (struct vbl_pool_buffer *buffer;
         (buffer = VBL_POP(struct vbl_pool_buffer, &srq->buffers, node));) {
        buffer->suspect = false;
        vbl_pool_give(&srq->nic->pool, buffer, false);
    }
    vbl_cq_unreserve(srq->cq, srq->nic->queue_size);
    vbl_memlock_remove(vbl_srq_pins(srq->nic->user.device, srq->nic->queue_size));
    free(srq);
}

int vbl_srq_join(struct vbl_qp *qp, struct ibv_xrcd *domain, struct vbl_error *error)
{
    VBL_EACH (srq, struct vbl_srq, &qp->nic->srqs, node) {
        /* Its members may hold all of the pool's leases, so it has room for at most 1,000 of them.
         */
        unsigned need =
            (srq->members + 1) * VBL_OWN_SLOTS + srq->suspects + qp->nic->pool.max_leases;
        if (!qp->srq && srq->xrc == (domain != NULL) && need <= qp->nic->queue_size)
            qp->srq = srq;
    }
    if (!qp->srq && !(qp->srq = new_srq(qp->nic, domain, error)))
        return error->code;
    qp->srq->members++;
    return 0;
}

void vbl_srq_set_key(struct vbl_qp *qp, uint32_t key)
{
    struct vbl_qp **bucket = &qp->srq->by_key[key % VBL_SRQ_BUCKETS];
    qp->rq.srq_key = key;
    qp->rq.next_in_srq = *bucket;
    *bucket = qp;
}

struct vbl_qp *vbl_srq_find_xrc(struct vbl_nic *nic, uint32_t key)
{
    VBL_EACH (srq, struct vbl_srq, &nic->srqs, node)
        if (srq->xrc && *place_of(srq, key))
            return *place_of(srq, key);
    return NULL;
}

void vbl_srq_leave(struct vbl_qp *qp)
{
    struct vbl_srq *srq = qp->srq;
    struct vbl_qp **link = &srq->by_key[qp->rq.srq_key % VBL_SRQ_BUCKETS];
    while (*link && *link != qp)
        link = &(*link)->rq.next_in_srq;
    if (*link)
        *link = qp->rq.next_in_srq;
    srq->slots -= qp->rq.slots;
    for (unsigned i = 0; i < VBL_MIN(qp->rq.maybe_lost, qp->rq.slots); i++)
        mark_suspect(srq, &srq->buffers);
    /* With no traffic to use them up, its receives could keep a newcomer from ever starting. */
    bool hoards = (size_t)srq->posted * VBL_BUFFER_SIZE > srq->nic->pool.pinned / 2;
    if (!--srq->members && (srq->suspects > FEW_SUSPECTS || hoards))
        vbl_srq_free(srq);
}

/* ---- With or without an SRQ ---- */

static void on_own_receive(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_qp *qp = CONTAINER_OF(handler, struct vbl_pool_buffer, handler)->owner;
    if (!vbl_qp_succeeded(qp, completion))
        return;
    struct vbl_pool_buffer *buffer = vbl_fifo_pop(&qp->rq.posted);
    qp->rq.slots--;
    buffer->size = completion->opcode == IBV_WC_RECV ? completion->byte_len : 0;
    qp->mode->received(qp, buffer);
}

static int post_to_own_queue(struct vbl_qp *qp, struct vbl_fifo *buffers)
{
    struct ibv_recv_wr *first = &buffers->head->request, *refused;
    for (struct vbl_pool_buffer *buffer = buffers->head; buffer; buffer = buffer->next) {
        buffer->handler.complete = on_own_receive;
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
    const struct vbl_pool_buffer *buffer = qp->rq.unread;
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
        vbl_qp_poll_cqs(qp);
    return qp->rq.unread ? lend(qp, bytes) : qp->path.error.code;
}

int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (qp->rq.unread)
        return lend(qp, bytes);
    return path->error.code ? recv_after_failure(qp, bytes) : 0;
}
