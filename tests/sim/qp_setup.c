/* Making queue pairs, and taking them through their states by hand. */
#include "rdma.h"

#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define TO_RTR                                                                                     \
    (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |                \
     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define TO_RTS                                                                                     \
    (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |         \
     IBV_QP_MAX_QP_RD_ATOMIC)

static void hold_parts(struct ibv_qp *verbs, int change)
{
    object_of(verbs->pd)->users += change;
    object_of(verbs->send_cq)->users += change;
    object_of(verbs->recv_cq)->users += change;
}

struct qp *qp_create(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    struct context *context = object_of(pd)->context;
    const struct ibv_qp_cap *cap = &attributes->cap;
    REQUIRE(attributes->qp_type == IBV_QPT_RC && !attributes->srq, "only plain RC is simulated");
    REQUIRE(MOST(cap->max_send_wr, cap->max_recv_wr) <= (uint32_t)context->device->max_qp_wr &&
                MOST(cap->max_send_sge, cap->max_recv_sge) <= 1,
            "a queue pair is beyond the device");
    REQUIRE(attributes->send_cq->context == pd->context &&
                attributes->recv_cq->context == pd->context,
            "a queue pair's CQ is on another device");
    errno = context->listing->gone ? EIO : EINVAL;
    if (context->listing->gone || cap->max_inline_data > context->device->max_inline)
        return NULL;
    struct qp *qp = NEW(struct qp);
    object_init(&qp->object, "queue pair", pd->context);
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = attributes->qp_context,
                                .pd = pd,
                                .send_cq = attributes->send_cq,
                                .recv_cq = attributes->recv_cq,
                                .qp_num = qps ? qps->number + 1 : 0x11,
                                .qp_type = IBV_QPT_RC};
    hold_parts(&qp->verbs, 1);
    qp->number = qp->verbs.qp_num;
    qp->cap = *cap;
    qp->signals_all = attributes->sq_sig_all;
    qp->state = IBV_QPS_INIT;
    qp->rights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    qp->next = qps;
    return qps = qp;
}

void qp_destroy(struct qp *qp)
{
    object_of(&qp->verbs);
    qp->completed = qp->first_receive = NULL;
    qp_stop(qp);
    if (qp->object.context->device->purges) {
        cq_purge(qp->verbs.send_cq, qp);
        cq_purge(qp->verbs.recv_cq, qp);
    }
    hold_parts(&qp->verbs, -1);
    object_destroy(&qp->object, sizeof qp->verbs);
}

struct ibv_qp *sim_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    struct qp *qp = FAILS(ENOMEM) ? NULL : qp_create(pd, attributes);
    if (!qp)
        return NULL;
    REQUIRE(!qp->object.context->device->iwarp, "iWARP cannot connect without RDMA-CM");
    qp->state = IBV_QPS_RESET;
    return &qp->verbs;
}

int sim_ibv_destroy_qp(struct ibv_qp *verbs)
{
    enter();
    qp_destroy((struct qp *)object_of(verbs));
    return 0;
}

static int aim(struct qp *qp, const struct ibv_qp_attr *to)
{
    const struct device *device = qp->object.context->device;
    const struct ibv_global_route *header = &to->ah_attr.grh;
    REQUIRE(to->ah_attr.is_global && header->hop_limit, "RoCE needs a global route");
    REQUIRE(to->path_mtu >= IBV_MTU_256 && to->path_mtu <= IBV_MTU_4096, "there is no such MTU");
    union ibv_gid source = device_gid(device, header->sgid_index);
    union address address = {.v6.sin6_family = AF_INET6};
    memcpy(&address.v6.sin6_addr, header->dgid.raw, sizeof header->dgid.raw);
    bool mapped = IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr);
    if (mapped) {
        address = (union address){.v4.sin_family = AF_INET};
        memcpy(&address.v4.sin_addr, header->dgid.raw + 12, sizeof address.v4.sin_addr);
    }
    if (mapped != !source.raw[0] || net_route(device->host, &address, &qp->route) ||
        qp->route.cable != device->cable)
        return ENETUNREACH;
    qp->peer = qps;
    while (qp->peer && (qp->peer->number != to->dest_qp_num ||
                        qp->peer->object.context->device != &devices[qp->route.to][device->cable]))
        qp->peer = qp->peer->next;
    qp->receive_psn = to->rq_psn;
    qp->reads_in = to->max_dest_rd_atomic;
    return 0;
}

int sim_ibv_modify_qp(struct ibv_qp *verbs, const struct ibv_qp_attr *to, int mask)
{
    static const int masks[] = {
        [IBV_QPS_INIT] = TO_INIT, [IBV_QPS_RTR] = TO_RTR, [IBV_QPS_RTS] = TO_RTS};
    if (FAILS(ENOMEM))
        return ENOMEM;
    struct qp *qp = (struct qp *)object_of(verbs);
    if (to->qp_state == IBV_QPS_ERR) {
        qp_stop(qp);
        return 0;
    }
    if (qp->state == IBV_QPS_ERR)
        return EINVAL;
    REQUIRE(to->qp_state == qp->state + 1 && to->qp_state <= IBV_QPS_RTS,
            "a queue pair cannot go from state %d to %d", qp->state, to->qp_state);
    REQUIRE(mask == masks[to->qp_state], "state %d takes other attributes", to->qp_state);
    int number = to->qp_state == IBV_QPS_RTR ? aim(qp, to) : 0;
    if (number)
        return number;
    qp->state = to->qp_state;
    if (qp->state == IBV_QPS_INIT) {
        REQUIRE(to->port_num == 1, "the device has no port %d", to->port_num);
        qp->rights = to->qp_access_flags;
    } else if (qp->state == IBV_QPS_RTS) {
        qp->established = true;
        qp->send_psn = to->sq_psn;
        qp->ack_timeout = to->timeout;
        qp->retry_limit = to->retry_cnt;
        qp->reads_out = to->max_rd_atomic;
    }
    return 0;
}
