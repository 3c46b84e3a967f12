/* Soft-iWARP completes a SEND or a WRITE ahead of earlier READs. A completion frees all places
 * before it in the ring of sends, so such a one is put off until the READs have completed. */
#include "path/verbs/qp/qp.h"

static struct vbl_posted_send *place(const struct vbl_qp *qp, unsigned index)
{
    return &qp->sq.ring[(qp->sq.first + index) % qp->sq.depth];
}

bool vbl_qp_is_early(struct vbl_qp *qp, struct vbl_posted_send *send)
{
    for (unsigned i = 0; qp->sq.reading && place(qp, i) != send && !send->early; i++)
        send->early = place(qp, i)->reading;
    return send->early;
}

void vbl_qp_catch_up(struct vbl_qp *qp, const struct ibv_wc *completion)
{
    for (unsigned i = 0; qp->live && i < qp->sq.count && !place(qp, i)->reading;) {
        struct vbl_posted_send *send = place(qp, i++);
        if (send->early) {
            send->early = false;
            send->handler.complete(&send->handler, completion);
            i = 0;
        }
    }
}
