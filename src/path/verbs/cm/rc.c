/* This is the manager of rdma://, which has one reliable queue pair for each path. */
#include "path/verbs/cm/cm.h"

static int create_qp(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    struct rdma_cm_id *id = cm->id;
    if (cm->by_hand) {
        qp->verbs = ibv_create_qp(qp->device->pd, attributes);
        cm->param.qp_num = qp->verbs ? qp->verbs->qp_num : 0;
        return !qp->verbs || vbl_cm_modify_qp(cm, IBV_QPS_INIT);
    }
    /* librdmacm makes it in the id's context, which must be the protection domain's. */
    struct ibv_context *theirs = id->verbs;
    id->verbs = qp->device->context;
    int result = rdma_create_qp(id, qp->device->pd, attributes);
    id->verbs = theirs;
    qp->verbs = result ? NULL : id->qp;
    return result;
}

static void destroy_qp(struct vbl_qp *qp)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    if (vbl_path_is_up(&qp->path)) {
        rdma_disconnect(cm->id);
        vbl_qp_quiesce(qp);
    }
    if (cm->by_hand)
        ibv_destroy_qp(qp->verbs);
    else
        rdma_destroy_qp(cm->id);
}

static void established(struct vbl_qp_events *events)
{
    rdma_notify(CONTAINER_OF(events, struct vbl_cm_path, qp.events)->id, IBV_EVENT_COMM_EST);
}

static void init(struct vbl_cm_path *cm)
{
    cm->handler.on_event = vbl_cm_on_event;
}

static const struct vbl_manager manager = {
    .name = "rdma-cm",
    .create = create_qp,
    .destroy = destroy_qp,
    .established = established,
    .close = vbl_cm_close,
    .answer = vbl_cm_answer,
    .migrate = vbl_cm_migrate,
};

static const struct vbl_cm_scheme scheme = {
    "rdma://", VBL_XRC_MAGIC, &manager, sizeof(struct vbl_cm_path), init, vbl_cm_take_private_data};

int vbl_rdma_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                  struct vbl_error *error)
{
    return vbl_cm_dial(&scheme, loop, to, path, error);
}

int vbl_rdma_listen(struct vbl_loop *loop, const struct vbl_endpoint *at,
                    struct vbl_listen_socket **listening, struct vbl_error *error)
{
    return vbl_cm_listen(&scheme, loop, at, listening, error);
}
