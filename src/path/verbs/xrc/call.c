/* A call is an RDMA-CM connect that carries a message. It lasts only until it is answered, because
 * if the connection stayed, so would a queue pair for its number. */
#include "path/verbs/xrc/xrc.h"

bool vbl_xrc_read_message(const struct vbl_cm_event *event, struct vbl_xrc_message *message)
{
    const uint8_t *bytes = event->data;
    if (event->size < VBL_XRC_MESSAGE_SIZE + VBL_QP_GREETING_SIZE ||
        memcmp(bytes, VBL_XRC_MAGIC, strlen(VBL_XRC_MAGIC)) != 0)
        return false;
    *message = (struct vbl_xrc_message){.kind = bytes[3],
                                        .port = (uint16_t)vbl_get32(bytes + 4),
                                        .alone = bytes[6] & 1,
                                        .target = vbl_get32(bytes + 8),
                                        .initiator = vbl_get32(bytes + 12),
                                        .srq = vbl_get32(bytes + 16),
                                        .tag = vbl_get32(bytes + 20),
                                        .peer_tag = vbl_get32(bytes + 24)};
    return true;
}

struct rdma_conn_param vbl_xrc_write_message(struct vbl_xrc *xrc, enum vbl_xrc_kind kind,
                                             uint32_t target, uint32_t initiator)
{
    const struct vbl_qp *qp = &xrc->cm.qp;
    uint8_t *bytes = xrc->cm.ours;
    memcpy(bytes, VBL_XRC_MAGIC, sizeof VBL_XRC_MAGIC);
    bytes[3] = (uint8_t)kind;
    vbl_put32(bytes + 4, vbl_ip_port(&xrc->port->ip));
    bytes[6] = !qp->options.resume_ms;
    vbl_put32(bytes + 8, target);
    vbl_put32(bytes + 12, initiator);
    vbl_put32(bytes + 16, qp->srq->number);
    vbl_put32(bytes + 20, qp->rq.srq_key);
    vbl_put32(bytes + 24, xrc->peer.tag);
    return (struct rdma_conn_param){.private_data = xrc->cm.ours,
                                    .private_data_len = VBL_XRC_MESSAGE_SIZE + VBL_QP_GREETING_SIZE,
                                    .retry_count = (uint8_t)qp->options.rdma_retries,
                                    .rnr_retry_count = (uint8_t)qp->options.rdma_rnr_retries};
}

static void drop_id(struct rdma_cm_id **id, struct ibv_qp **reserved)
{
    vbl_cm_drop_id(id);
    if (*reserved)
        ibv_destroy_qp(*reserved);
    *reserved = NULL;
}

void vbl_xrc_end_call(struct vbl_xrc *xrc)
{
    vbl_cm_stop_ping(&xrc->cm);
    drop_id(&xrc->cm.id, &xrc->reserved_out);
}

void vbl_xrc_start_call(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_endpoint to = {
        .ip = qp->path.peer, .source = qp->path.local, .options = &qp->options};
    vbl_xrc_end_call(xrc);
    if (!xrc->cm.dialled || vbl_listed(&xrc->cm.node)) {
        vbl_ip_set_port(&to.ip, xrc->peer.port);
        qp->options.privileged_port = false;
    }
    if (!vbl_cm_resolve(&xrc->cm, &to))
        vbl_xrc_end_call(xrc);
}

int vbl_xrc_reserve_number(struct vbl_xrc *xrc)
{
    xrc->reserved_out = vbl_xrc_reserve(xrc);
    if (!xrc->reserved_out)
        return errno;
    xrc->cm.param.qp_num = xrc->reserved_out->qp_num;
    return 0;
}

bool vbl_xrc_is_on_our_device(const struct vbl_xrc *xrc)
{
    return xrc->cm.id->verbs->device == xrc->cm.qp.device->context->device;
}

void vbl_xrc_drop_incoming(struct vbl_xrc *xrc)
{
    drop_id(&xrc->incoming, &xrc->reserved_in);
}

void vbl_xrc_hold_incoming(struct vbl_xrc *xrc, struct rdma_cm_id *id)
{
    vbl_xrc_drop_incoming(xrc);
    xrc->incoming = id;
    id->context = &xrc->handler;
}
