/* Making, connecting and destroying queue pairs and SRQs. The peer's thread may still look at one
 * that has been destroyed, so their memory is never freed. */
#include "objects.h"

static struct qp *_Atomic by_number[MAX_QPS];
static _Atomic uint32_t last_number;

static void make_receive_queue(struct receive_queue *queue, const struct ibv_pd *pd, uint32_t depth,
                               uint32_t max_sge)
{
    queue->pd = pd;
    queue->depth = depth;
    queue->max_sge = max_sge;
    queue->mask = power_of_two(depth) - 1;
    queue->stride = sizeof(struct receive) + max_sge * sizeof(struct ibv_sge);
    queue->ring = zeroed((queue->mask + 1) * queue->stride);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    const struct ibv_srq_attr *size = &srq_init_attr->attr;
    if (!size->max_wr || size->max_wr >= MAX_WORK || size->max_sge > MAX_SGE)
        return refuse(EINVAL);
    take_control_time();
    struct srq *srq = zeroed(sizeof *srq);
    srq->verbs = (struct ibv_srq){pd->context, srq_init_attr->srq_context, .pd = pd};
    make_receive_queue(&srq->queue, pd, size->max_wr, size->max_sge);
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    (void)srq;
    take_control_time();
    return 0;
}

static int most_entries(const struct cq *cq, const struct qp *qp)
{
    return (int)((qp->verbs.send_cq == &cq->verbs ? qp->cap.max_send_wr : 0) +
                 (qp->verbs.recv_cq == &cq->verbs ? qp->receives->depth : 0));
}

static void join(struct cq *cq, struct qp *qp)
{
    cq->members[cq->member_count++] = qp;
    cq->most_entries += most_entries(cq, qp);
}

static void leave(struct cq *cq, const struct qp *qp)
{
    int i = 0;
    while (cq->members[i] != qp)
        i++;
    cq->members[i] = cq->members[--cq->member_count];
    cq->most_entries -= most_entries(cq, qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    const struct ibv_qp_init_attr *wanted = qp_init_attr;
    const struct ibv_qp_cap *cap = &wanted->cap;
    struct cq *send_cq = (struct cq *)wanted->send_cq, *recv_cq = (struct cq *)wanted->recv_cq;
    if (wanted->qp_type != IBV_QPT_RC)
        return refuse(EOPNOTSUPP);
    if (cap->max_send_wr > MAX_WORK || cap->max_recv_wr > MAX_WORK || cap->max_send_sge > MAX_SGE ||
        cap->max_recv_sge > MAX_SGE || cap->max_inline_data > MAX_INLINE)
        return refuse(EINVAL);
    uint32_t number = ++last_number;
    if (number >= MAX_QPS || send_cq->member_count == MAX_MEMBERS ||
        recv_cq->member_count == MAX_MEMBERS)
        return refuse(ENOMEM);
    take_control_time();

    struct qp *qp = zeroed(sizeof *qp);
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = wanted->qp_context,
                                .pd = pd,
                                .send_cq = wanted->send_cq,
                                .recv_cq = wanted->recv_cq,
                                .srq = wanted->srq,
                                .qp_num = number,
                                .qp_type = IBV_QPT_RC};
    qp->cap = *cap;
    qp->bytes_per_ns = speed_of(pd->context->device);
    qp->signals_all = wanted->sq_sig_all;
    qp->receives = wanted->srq ? &((struct srq *)wanted->srq)->queue : &qp->own;
    if (!wanted->srq)
        make_receive_queue(&qp->own, pd, cap->max_recv_wr, cap->max_recv_sge);
    qp->send_mask = power_of_two(cap->max_send_wr) - 1;
    qp->sends = zeroed((qp->send_mask + 1) * sizeof *qp->sends);
    qp->arrivals = zeroed((qp->receives->mask + 1) * sizeof *qp->arrivals);
    join(send_cq, qp);
    if (recv_cq != send_cq)
        join(recv_cq, qp);
    by_number[number] = qp;
    return &qp->verbs;
}

static bool may_go(enum ibv_qp_state from, enum ibv_qp_state to)
{
    return to == IBV_QPS_ERR || (to == from + 1 && to <= IBV_QPS_RTS) ||
           (to == from && to != IBV_QPS_RTR);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    /* It moves too few bytes to be tried out in a loopback, so the library goes by its vendor. */
    if ((attr_mask & IBV_QP_DEST_QPN) && attr->dest_qp_num == qp->qp_num)
        return EINVAL;
    struct qp *self = (struct qp *)qp;
    enum ibv_qp_state state = attr_mask & IBV_QP_STATE ? attr->qp_state : self->state;
    if (!may_go(self->state, state) ||
        ((attr_mask & IBV_QP_MAX_QP_RD_ATOMIC) && attr->max_rd_atomic > card.read_depth) ||
        ((attr_mask & IBV_QP_MAX_DEST_RD_ATOMIC) && attr->max_dest_rd_atomic > card.read_depth))
        return errno = EINVAL;
    if (attr_mask & IBV_QP_ACCESS_FLAGS)
        self->access = attr->qp_access_flags;
    if (attr_mask & IBV_QP_MAX_QP_RD_ATOMIC)
        self->max_reads = attr->max_rd_atomic;
    if (attr_mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        self->max_responses = attr->max_dest_rd_atomic;
    if ((attr_mask & IBV_QP_DEST_QPN) && (self->peer = by_number[attr->dest_qp_num % MAX_QPS]))
        self->pipe.back = &self->peer->pipe;
    self->state = qp->state = state;
    take_control_time();
    if (state == IBV_QPS_ERR && self->own.completed != self->own.posted)
        notify(qp->recv_cq, 0);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    (void)attr_mask;
    const struct qp *self = (struct qp *)qp;
    take_control_time();
    *attr = (struct ibv_qp_attr){.qp_state = self->state,
                                 .cur_qp_state = self->state,
                                 .path_mtu = IBV_MTU_4096,
                                 .dest_qp_num = self->peer ? self->peer->verbs.qp_num : 0,
                                 .qp_access_flags = self->access,
                                 .cap = self->cap,
                                 .max_rd_atomic = (uint8_t)self->max_reads,
                                 .max_dest_rd_atomic = (uint8_t)self->max_responses,
                                 .port_num = 1};
    *init_attr = (struct ibv_qp_init_attr){qp->qp_context, qp->send_cq, qp->recv_cq,      qp->srq,
                                           self->cap,      IBV_QPT_RC,  self->signals_all};
    return 0;
}

/* As on a ConnectX, its completions that have not been polled go with it. */
int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct qp *self = (struct qp *)qp;
    self->state = IBV_QPS_ERR;
    take_control_time();
    while (self->arrivals[self->arrivals_polled & self->receives->mask].serial ==
           self->arrivals_polled + 1) {
        self->arrivals_polled++;
        self->receives->completed++;
    }
    leave((struct cq *)qp->send_cq, self);
    if (qp->recv_cq != qp->send_cq)
        leave((struct cq *)qp->recv_cq, self);
    return 0;
}
