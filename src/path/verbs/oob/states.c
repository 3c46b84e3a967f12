/* This file takes a queue pair through INIT, RTR and RTS by hand. */
#include "path/verbs/oob/oob.h"

#define ACK_TIMEOUT 18   /* This means 1 s, and applies unless the option is set. */
#define MIN_RNR_TIMER 12 /* This means 0.64 ms. */
#define HOP_LIMIT 64

int vbl_oob_create(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes)
{
    struct ibv_qp *made = ibv_create_qp(qp->device->pd, attributes);
    if (!made)
        return -1;
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT,
                               .port_num = qp->port,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};
    int number = ibv_modify_qp(
        made, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (!number)
        qp->path.info.qp_state = "INIT";
    return vbl_qp_adopt(qp, made, number);
}

int vbl_oob_to_rtr(struct vbl_oob *oob)
{
    const struct vbl_qp *qp = &oob->qp;
    /* The records do not say how many READs the peer will have under way. */
    int responses = qp->device->limits.max_qp_rd_atom;
    if (qp->path.raw)
        responses = VBL_MIN(responses, qp->options.rdma_responder_depth);
    struct ibv_qp_attr rtr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = oob->port.mtu,
        .dest_qp_num = oob->theirs.qpn,
        .rq_psn = oob->theirs.psn,
        .max_dest_rd_atomic = (uint8_t)VBL_MIN(responses, UINT8_MAX),
        .min_rnr_timer = MIN_RNR_TIMER,
        .ah_attr = {.is_global = 1,
                    .grh = {.sgid_index = oob->port.gid_index,
                            .hop_limit = HOP_LIMIT,
                            .traffic_class = (uint8_t)qp->options.tos},
                    .dlid = (uint16_t)oob->theirs.lid,
                    .sl = (uint8_t)qp->options.rdma_service_level,
                    .port_num = qp->port},
    };
    memcpy(rtr.ah_attr.grh.dgid.raw, oob->theirs.gid, sizeof oob->theirs.gid);
    return ibv_modify_qp(qp->verbs, &rtr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

int vbl_oob_to_rts(struct vbl_oob *oob)
{
    const struct vbl_options *options = &oob->qp.options;
    struct ibv_qp_attr rts = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = oob->ours.psn,
        .timeout = (uint8_t)(options->rdma_ack_timeout ? options->rdma_ack_timeout : ACK_TIMEOUT),
        .retry_cnt = (uint8_t)options->rdma_retries,
        .rnr_retry = (uint8_t)options->rdma_rnr_retries,
        .max_rd_atomic =
            (uint8_t)VBL_MIN(options->rdma_read_depth, oob->qp.device->limits.max_qp_init_rd_atom),
    };
    return ibv_modify_qp(oob->qp.verbs, &rts,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}
