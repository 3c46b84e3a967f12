/* After a burst, the connections that are left give up their buffers in unwanted slabs.
 *
 * A posted receive cannot be recalled. But an idle peer uses up spare credit with empty SENDs,
 * which take the oldest receives, so granting it some recycles those. */
#include "path/verbs/qp/qp.h"

/* Returns how many of its receives must complete, up to the last in an unwanted slab. */
static unsigned own_backlog(const struct vbl_qp *qp)
{
    const struct vbl_pool_buffer *buffer = qp->rq.posted.head;
    unsigned backlog = 0;
    for (unsigned count = 1; count <= qp->rq.posted.count; count++, buffer = buffer->next)
        if (buffer->slab->unwanted)
            backlog = count;
    return backlog;
}

/* The device may have lost a receive (see receive.c), so each time the pool shrinks further only so
 * many are recycled. The first rounds may post unwanted buffers again, for want of others. */
static void plan(struct vbl_srq *srq, bool afresh)
{
    unsigned count = 0, backlog = 0; /* As in own_backlog, so many receives must complete. */
    VBL_EACH (buffer, struct vbl_pool_buffer, &srq->buffers, node) {
        count++;
        if (buffer->slab->unwanted)
            backlog = count;
    }
    if (afresh)
        srq->recycles_left = 3 * srq->posted;
    unsigned surplus = srq->posted - VBL_MIN(srq->posted, srq->slots + srq->suspects);
    srq->to_recycle = VBL_MIN(VBL_MIN(backlog, srq->recycles_left), surplus + VBL_POOL_SLACK);
}

/* `room` bounds the leases for queue pairs that have receives of their own. */
static void evacuate(struct vbl_qp *qp, unsigned *room)
{
    struct vbl_pool *pool = &qp->nic->pool;
    if (!qp->sq.own_in_use)
        qp->sq.own_buffer = vbl_pool_exchange(pool, qp->sq.own_buffer);
    vbl_fifo_exchange(pool, &qp->rq.spent);
    unsigned *left = qp->srq ? &qp->srq->to_recycle : room;
    unsigned wanted = qp->srq ? *left : VBL_MIN(own_backlog(qp), *left);
    unsigned recycled = wanted ? qp->mode->recycle(qp, wanted) : 0;
    *left -= VBL_MIN(recycled, *left);
    if (qp->srq)
        qp->srq->recycles_left -= VBL_MIN(recycled, qp->srq->recycles_left);
    if (qp->sq.own_in_use && qp->sq.own_buffer->slab->unwanted)
        vbl_pool_trim_later(pool);
}

void vbl_nic_trim(struct vbl_alarm *alarm)
{
    struct vbl_nic *nic = CONTAINER_OF(alarm, struct vbl_nic, pool.trim);
    struct vbl_pool *pool = &nic->pool;
    bool afresh = vbl_pool_trim(pool);
    const struct vbl_pool_buffer *returned = pool->last_resort;
    if (pool->shrinks) {
        VBL_EACH (srq, struct vbl_srq, &nic->srqs, node) {
            if (srq->members)
                plan(srq, afresh);
            else
                vbl_srq_free(srq);
        }
        unsigned room = VBL_POOL_SLACK;
        VBL_EACH (qp, struct vbl_qp, &nic->qps, node)
            if (qp->sq.own_buffer)
                evacuate(qp, &room);
    }
    /* There is more to do once leases end, or a path closes, which sets the alarm too. */
    if (pool->max_leased || pool->leased || pool->last_resort != returned)
        vbl_pool_trim_later(pool);
    pool->max_leased = 0;
}
