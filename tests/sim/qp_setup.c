/* Making queue pairs, and taking them through their states by hand. */
#include "rdma.h"

/* What only a responder has, and what only a requester has. */
#define RESPONDS (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define REQUESTS (IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)

static struct qp *by_number[1 << 16];

void qp_enlist(struct qp *qp, uint32_t number)
{
    static uint32_t last_number;
    if (!qps)
        memset(by_number, 0, LEAST(last_number + 1, LENGTH(by_number)) * sizeof(void *));
    last_number = qps ? last_number + 1 : 0x11;
    qp->number = number ? number : last_number;
    qp->next_by_number = by_number[qp->number % LENGTH(by_number)];
    by_number[qp->number % LENGTH(by_number)] = qp;
    qp->receives = &qp->own;
    qp->next = qps;
    qps = qp;
}

struct qp *qp_find(const struct device *device, uint32_t number)
{
    struct qp *qp = by_number[number % LENGTH(by_number)];
    while (qp && (qp->number != number || qp->object.context->device != device ||
                  qp->object.destroyed || qp->target))
        qp = qp->next_by_number;
    return qp;
}

int qps_on(int host, enum ibv_qp_type type)
{
    int count = 0;
    for (const struct qp *qp = qps; qp; qp = qp->next)
        count +=
            qp->type == type && !qp->object.destroyed && qp->object.context->device->host == host;
    return count;
}

void qp_tell(struct qp *qp, enum ibv_event_type type)
{
    if (!qp->domain)
        context_tell(qp->object.context, (struct ibv_async_event){{.qp = &qp->verbs}, type},
                     &qp->object);
    for (struct qp *each = qp->next_handle; each; each = each->next_handle)
        if (!each->object.destroyed)
            context_tell(each->object.context, (struct ibv_async_event){{.qp = &each->verbs}, type},
                         &each->object);
}

static void hold_parts(struct ibv_qp *verbs, int change)
{
    object_of(verbs->pd)->users += change;
    object_of(verbs->send_cq)->users += change;
    if (verbs->recv_cq)
        object_of(verbs->recv_cq)->users += change;
    if (verbs->srq)
        object_of(verbs->srq)->users += change;
}

/* A slot of mlx5's send queue has room for a bind, beside its parts or its inline bytes. */
static size_t queues_size(const struct ibv_context *context, const struct ibv_qp_cap *cap)
{
    size_t inlined = cap->max_inline_data ? cap->max_inline_data + 4 : 0;
    size_t slot = (192 + MOST((size_t)16 * cap->max_send_sge, inlined) + 63) / 64 * 64;
    return ring_size(context, cap->max_send_wr * slot) +
           ring_size(context, (size_t)16 * cap->max_recv_wr);
}

struct qp *qp_create(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    struct context *context = object_of(pd)->context;
    const struct card *card = context->device->card;
    struct ibv_qp_cap *cap = &attributes->cap;
    bool initiator = attributes->qp_type == IBV_QPT_XRC_SEND;
    REQUIRE(initiator ? context->device->xrc != LACKS : attributes->qp_type == IBV_QPT_RC,
            "the device has no queue pairs of type %d", attributes->qp_type);
    REQUIRE(!initiator || !(attributes->recv_cq || attributes->srq || cap->max_recv_wr),
            "an XRC initiator cannot receive");
    REQUIRE(!attributes->srq || !srq_receives(attributes->srq)->cq, "RC cannot use an XRC SRQ");
    REQUIRE(MOST(cap->max_send_wr, cap->max_recv_wr) <= (uint32_t)context->device->max_qp_wr &&
                cap->max_send_sge <= (uint32_t)card->max_sge && cap->max_recv_sge <= 1,
            "a queue pair is beyond the device");
    REQUIRE(attributes->send_cq->context == pd->context &&
                (initiator || attributes->recv_cq->context == pd->context),
            "a queue pair's CQ is on another device");
    errno = context->listing->gone ? EIO : card->fabric == EFA ? EOPNOTSUPP : EINVAL;
    bool excess = cap->max_inline_data > context->device->max_inline;
    size_t pinned = queues_size(pd->context, cap);
    if (context->listing->gone || card->fabric == EFA ||
        (excess && card->excess_inline == REFUSED_AT_CREATE) || !may_pin(pinned))
        return NULL;
    if (excess && card->excess_inline == CUT_DOWN)
        cap->max_inline_data = context->device->max_inline;
    struct qp *qp = NEW(struct qp);
    object_init(&qp->object, "queue pair", pd->context);
    object_pin(&qp->object, pinned);
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = attributes->qp_context,
                                .pd = pd,
                                .send_cq = attributes->send_cq,
                                .recv_cq = attributes->recv_cq,
                                .srq = attributes->srq,
                                .qp_type = attributes->qp_type};
    hold_parts(&qp->verbs, 1);
    qp_enlist(qp, 0);
    qp->verbs.qp_num = qp->number;
    qp->type = attributes->qp_type;
    qp->own = (struct receives){.depth = cap->max_recv_wr, .own = true, .pd = pd, .process = self};
    if (attributes->srq)
        qp->receives = srq_receives(attributes->srq);
    qp->cap = *cap;
    qp->signals_all = attributes->sq_sig_all;
    qp->state = IBV_QPS_INIT;
    qp->rights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    return qp;
}

int qp_destroy(struct qp *qp)
{
    object_of(&qp->verbs);
    if (qp->target) {
        REQUIRE(!qp->opened || !card_of(&qp->object)->frees_opened_qp,
                "destroying a handle from ibv_open_qp frees a doorbell that it never had");
        target_let_go(qp);
        return object_destroy(&qp->object, sizeof qp->verbs);
    }
    qp->completed = qp->own.first = NULL;
    qp_stop(qp);
    if (qp->object.context->device->card->purges) {
        cq_purge(qp->verbs.send_cq, qp);
        if (qp->verbs.recv_cq)
            cq_purge(qp->verbs.recv_cq, qp);
    }
    hold_parts(&qp->verbs, -1);
    return object_destroy(&qp->object, sizeof qp->verbs);
}

struct ibv_qp *sim_ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
    await_firmware();
    struct qp *qp = FAILS(ENOMEM) ? NULL : qp_create(pd, attributes);
    if (!qp)
        return NULL;
    qp->state = IBV_QPS_RESET;
    return &qp->verbs;
}

int sim_ibv_destroy_qp(struct ibv_qp *verbs)
{
    await_firmware();
    enter();
    return qp_destroy((struct qp *)object_of(verbs));
}

static bool is_own_gid(const struct device *device, const struct ibv_global_route *header)
{
    union ibv_gid source = device_gid(device, header->sgid_index);
    return !memcmp(source.raw, header->dgid.raw, sizeof source.raw);
}

static int roce_route(struct qp *qp, const struct ibv_qp_attr *to)
{
    const struct device *device = qp->object.context->device;
    const struct ibv_global_route *header = &to->ah_attr.grh;
    REQUIRE(!device->iwarp, "iWARP cannot connect without RDMA-CM");
    REQUIRE(to->max_dest_rd_atomic <= device->card->max_responses,
            "a queue pair is to answer more READs than the device can");
    REQUIRE(to->ah_attr.is_global && header->hop_limit, "RoCE needs a global route");
    /* A loopback reaches no switch. */
    if (to->dest_qp_num != qp->number || !is_own_gid(device, header))
        check_traffic_class(device, &to->ah_attr);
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
    return 0;
}

static int aim(struct qp *qp, const struct ibv_qp_attr *to)
{
    const struct device *device = qp->object.context->device;
    REQUIRE(to->path_mtu >= IBV_MTU_256 && to->path_mtu <= IBV_MTU_4096, "there is no such MTU");
    bool arrives = true;
    int number = is_infiniband(device)
                     ? infiniband_route(qp, to->ah_attr.dlid, &qp->route, &arrives)
                     : roce_route(qp, to);
    if (number)
        return number;
    qp->peer = arrives ? qp_find(&devices[qp->route.to][device->cable], to->dest_qp_num) : NULL;
    /* A target whose number has been given out again. */
    if (qp->peer && qp->peer->domain && qp->peer->peer != qp)
        qp->peer = NULL;
    REQUIRE(!qp->peer || (qp->type == IBV_QPT_RC
                              ? qp->peer->type == IBV_QPT_RC
                              : qp->peer->type != IBV_QPT_RC && qp->peer->type != qp->type),
            "queue pairs of types %d and %d are connected", qp->type, qp->peer->type);
    qp->peer_number = to->dest_qp_num;
    qp->aimed_at = to->ah_attr;
    qp->receive_psn = to->rq_psn;
    qp->reads_in = to->max_dest_rd_atomic;
    qp->rnr_timer = to->min_rnr_timer;
    return 0;
}

int sim_ibv_modify_qp(struct ibv_qp *verbs, const struct ibv_qp_attr *to, int mask)
{
    static const int masks[] = {
        [IBV_QPS_INIT] = TO_INIT, [IBV_QPS_RTR] = TO_RTR, [IBV_QPS_RTS] = TO_RTS};
    await_firmware();
    if (FAILS(ENOMEM))
        return ENOMEM;
    struct qp *qp = (struct qp *)object_of(verbs);
    qp = qp->target ? qp->target : qp;
    int without = qp->type == IBV_QPT_XRC_SEND ? RESPONDS : qp->domain ? REQUESTS : 0;
    if (to->qp_state == IBV_QPS_ERR) {
        qp_stop(qp);
        return 0;
    }
    if (qp->state == IBV_QPS_ERR)
        return EINVAL;
    bool again = to->qp_state == IBV_QPS_INIT && qp->state == IBV_QPS_INIT;
    REQUIRE(again || (to->qp_state == qp->state + 1 && to->qp_state <= IBV_QPS_RTS),
            "a queue pair cannot go from state %d to %d", qp->state, to->qp_state);
    REQUIRE(mask == (masks[to->qp_state] & ~without), "state %d takes other attributes",
            to->qp_state);
    if (to->qp_state == IBV_QPS_RTS && card_of(&qp->object)->boasts &&
        to->max_rd_atomic > BOASTER_READS)
        return EINVAL;
    int number = to->qp_state == IBV_QPS_RTR ? aim(qp, to) : 0;
    if (number)
        return number;
    qp->state = to->qp_state;
    if (qp->state == IBV_QPS_INIT) {
        REQUIRE(to->port_num >= 1 && to->port_num <= qp->object.context->device->port,
                "the device has no port %d", to->port_num);
        qp->port = to->port_num;
        qp->pkey_index = to->pkey_index;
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

int sim_ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attributes)
{
    if (FAILS(ENOMEM))
        return ENOMEM;
    const struct qp *qp = (struct qp *)object_of(verbs);
    qp = qp->target ? qp->target : qp;
    *attributes = (struct ibv_qp_attr){.qp_state = qp->state,
                                       .timeout = (uint8_t)qp->ack_timeout,
                                       .dest_qp_num = qp->peer_number,
                                       .ah_attr = qp->aimed_at};
    return 0;
}
