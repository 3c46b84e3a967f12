/* A loop's queue pairs share receive queues if the device has them, but raw paths keep their own. A
 * path counts its slots as it would with a queue of its own, and the SRQ keeps at least as many
 * receives posted as its members have slots. Those that a closed path leaves serve the next.
 *
 * A peer that sends beyond its credit takes the others' receives, until this loop next runs and
 * ends its path. Their SENDs then wait for RNR retry, and on iWARP their paths fail and resume. */
#pragma once

#include "path/verbs/qp/qp.h"

#define VBL_SRQ_BUCKETS 512

struct vbl_srq {
    struct vbl_list node;
    struct vbl_nic *nic;
    struct ibv_srq *verbs;
    struct vbl_cq *cq;
    bool xrc; /* A SEND then names its path by immediate data, not by its queue pair. */
    uint32_t number;
    struct vbl_list buffers; /* These are posted, and the oldest comes first. */
    unsigned posted, slots, suspects, members;
    unsigned to_recycle, recycles_left; /* shrink.c may recycle so many now, and in all. */
    struct vbl_qp *by_key[VBL_SRQ_BUCKETS];
};

bool vbl_device_has_srq(const struct ibv_device_attr *limits);

/* Sets qp->srq, to an XRC one if there is a domain. */
int vbl_srq_join(struct vbl_qp *qp, struct ibv_xrcd *domain, struct vbl_error *error);
/* From now on, what comes with this key is the path's. */
void vbl_srq_set_key(struct vbl_qp *qp, uint32_t key);
void vbl_srq_leave(struct vbl_qp *qp);
/* Returns the member of any of the nic's XRC SRQs that has this key, or NULL. */
struct vbl_qp *vbl_srq_find_xrc(struct vbl_nic *nic, uint32_t key);

/* Takes the buffers for as many more slots. Returns an errno. */
int vbl_srq_post(struct vbl_srq *srq, struct vbl_fifo *buffers);
void vbl_srq_free(struct vbl_srq *srq);
