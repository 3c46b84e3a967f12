#include "path/verbs/device/loopback.h"

#include <sched.h>

#include "path/verbs/device/memlock.h"

#define PATIENCE (10 * VBL_MS)
#define FIRST_BYTE 1024 /* The bytes that peers probe lie before this. */
#define MAX_SEARCH 16   /* So many entries of a port's tables are looked at. */
#define FULL_MEMBER 0x8000

/* The CQ goes with it, because some drivers cannot poll it afterwards. */
static void destroy_qp(struct vbl_loopback *loopback)
{
    if (loopback->qp)
        ibv_destroy_qp(loopback->qp);
    if (loopback->cq)
        ibv_destroy_cq(loopback->cq);
    loopback->qp = NULL;
    loopback->cq = NULL;
}

/* Returns whether it has, and otherwise sets errno. */
static bool create_qp(struct vbl_loopback *loopback)
{
    struct vbl_device *device = loopback->device;
    struct ibv_qp_cap *cap = &loopback->cap;
    loopback->cq = ibv_create_cq(device->context, (int)cap->max_send_wr + 1, NULL, NULL, 0);
    if (!loopback->cq)
        return false;
    struct ibv_qp_init_attr attributes;
    for (;; cap->max_inline_data = vbl_smaller_inline(cap->max_inline_data)) {
        attributes = (struct ibv_qp_init_attr){.send_cq = loopback->cq,
                                               .recv_cq = loopback->cq,
                                               .srq = loopback->srq,
                                               .cap = *cap,
                                               .qp_type = IBV_QPT_RC};
        errno = 0;
        if ((loopback->qp = ibv_create_qp(device->pd, &attributes)))
            break;
        errno = errno ? errno : EINVAL;
        if (errno != EINVAL || !cap->max_inline_data)
            return false;
    }
    cap->max_inline_data = VBL_MIN(cap->max_inline_data, attributes.cap.max_inline_data);
    cap->max_send_sge = VBL_MIN(cap->max_send_sge, attributes.cap.max_send_sge);
    loopback->connected = false;
    loopback->stopped = false;
    return true;
}

int vbl_loopback_open(struct vbl_loopback *loopback, struct vbl_device *device,
                      struct ibv_qp_cap cap, struct vbl_error *error)
{
    const struct ibv_device_attr *limits = &device->limits;
    cap.max_send_wr =
        (uint32_t)VBL_MIN(VBL_MIN(limits->max_qp_wr, limits->max_cqe - 1), (int)VBL_LOOPBACK_DEPTH);
    cap.max_recv_wr = cap.max_recv_sge = 1;
    *loopback = (struct vbl_loopback){.device = device, .cap = cap};
    uint8_t *bytes = device->page + FIRST_BYTE;
    loopback->region = ibv_reg_mr(device->pd, bytes, (size_t)2 * VBL_INLINE_MAX,
                                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    if (!loopback->region)
        return vbl_cannot_pin(device->name, (size_t)2 * VBL_INLINE_MAX, error);
    for (size_t i = 0; i < VBL_INLINE_MAX; i++)
        bytes[i] = (uint8_t)(i % UINT8_MAX + 1);
    loopback->source = (struct ibv_sge){(uintptr_t)bytes, VBL_INLINE_MAX, loopback->region->lkey};
    loopback->sink = loopback->source;
    loopback->sink.addr += VBL_INLINE_MAX;
    return create_qp(loopback) ? 0 : vbl_cannot_create(error, "a queue pair", device->name);
}

void vbl_loopback_close(struct vbl_loopback *loopback)
{
    if (loopback->region)
        ibv_dereg_mr(loopback->region);
    destroy_qp(loopback);
    if (loopback->srq)
        ibv_destroy_srq(loopback->srq);
}

void vbl_loopback_share(struct vbl_loopback *loopback, struct ibv_srq *srq)
{
    loopback->srq = srq;
    loopback->cap.max_recv_wr = loopback->cap.max_recv_sge = 0;
    loopback->stopped = true;
}

/* On RoCE the first GID is of IPv6, which may be off, so one of IPv4 is better. */
static bool find_gid(struct vbl_loopback *loopback, uint8_t port, int count)
{
    static const uint8_t IPV4[12] = {[10] = 0xff, [11] = 0xff};
    struct ibv_global_route *route = &loopback->address.grh;
    for (int index = 0; index < VBL_MIN(count, MAX_SEARCH); index++) {
        struct ibv_gid_entry entry;
        if (!ibv_query_gid_ex(loopback->device->context, port, (uint32_t)index, &entry, 0) &&
            (!route->hop_limit || !memcmp(entry.gid.raw, IPV4, sizeof IPV4)))
            *route = (struct ibv_global_route){
                .dgid = entry.gid, .sgid_index = (uint8_t)index, .hop_limit = 1};
    }
    return route->hop_limit;
}

/* A limited member of a partition cannot talk to another, nor so to itself. */
static uint16_t find_pkey(struct ibv_context *context, uint8_t port, int count)
{
    __be16 pkey;
    for (int index = 0; index < VBL_MIN(count, MAX_SEARCH); index++)
        if (!ibv_query_pkey(context, port, index, &pkey) && be16toh(pkey) > FULL_MEMBER)
            return (uint16_t)index;
    return 0;
}

bool vbl_loopback_find_port(struct vbl_loopback *loopback)
{
    const struct vbl_device *device = loopback->device;
    for (int number = 1; number <= device->limits.phys_port_cnt; number++) {
        struct ibv_port_attr port = {0};
        if (ibv_query_port(device->context, (uint8_t)number, &port) ||
            port.state != IBV_PORT_ACTIVE)
            continue;
        loopback->address =
            (struct ibv_ah_attr){.dlid = port.lid, .is_global = 1, .port_num = (uint8_t)number};
        if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
            loopback->pkey_index = find_pkey(device->context, (uint8_t)number, port.pkey_tbl_len);
        if (find_gid(loopback, (uint8_t)number, port.gid_tbl_len))
            return true;
    }
    return false;
}

/* Returns an errno. A READ depth that the device refuses is halved. */
static int connect_qp(struct vbl_loopback *loopback)
{
    const struct ibv_device_attr *limits = &loopback->device->limits;
    int responses = VBL_MIN(limits->max_qp_rd_atom, UINT8_MAX);
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT,
        .port_num = loopback->address.port_num,
        .pkey_index = loopback->pkey_index,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ,
        .ah_attr = loopback->address,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = loopback->qp->qp_num,
        .max_dest_rd_atomic = (uint8_t)responses,
        .max_rd_atomic = (uint8_t)VBL_MIN(responses, limits->max_qp_init_rd_atom),
        .min_rnr_timer = 12,
        .timeout = 14,
    };
    int number = ibv_modify_qp(
        loopback->qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    to.qp_state = IBV_QPS_RTR;
    if (number || (number = ibv_modify_qp(loopback->qp, &to,
                                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
                                              IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)))
        return number;
    to.qp_state = IBV_QPS_RTS;
    while (
        (number = ibv_modify_qp(loopback->qp, &to,
                                IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)) == EINVAL &&
        to.max_rd_atomic > 1)
        to.max_rd_atomic /= 2;
    if (!number)
        loopback->reads = to.max_rd_atomic;
    loopback->connected = !number;
    return number;
}

/* It polls once more after the deadline, in case this thread was not running. */
static int await_completions(struct vbl_loopback *loopback, unsigned count)
{
    for (uint64_t deadline = vbl_clock() + PATIENCE; count;) {
        bool late = vbl_clock() > deadline;
        struct ibv_wc completion;
        int got = ibv_poll_cq(loopback->cq, 1, &completion);
        if (got < 0 || (got && completion.status == IBV_WC_WR_FLUSH_ERR))
            return EIO;
        if (got && completion.status != IBV_WC_SUCCESS)
            return EREMOTEIO;
        if (!got && late)
            return ETIMEDOUT;
        if (!got)
            sched_yield(); /* A software device may need this processor. */
        count -= (unsigned)got;
    }
    return 0;
}

static int post_and_wait(struct vbl_loopback *loopback, struct ibv_send_wr *request, unsigned count)
{
    bool sends = request->opcode == IBV_WR_SEND;
    struct ibv_recv_wr receive = {.sg_list = &loopback->sink, .num_sge = 1}, *refused_receive;
    struct ibv_send_wr *refused;
    int number = !sends          ? 0
                 : loopback->srq ? ibv_post_srq_recv(loopback->srq, &receive, &refused_receive)
                                 : ibv_post_recv(loopback->qp, &receive, &refused_receive);
    request->send_flags |= IBV_SEND_SIGNALED;
    for (unsigned i = 0; i < count && !number; i++)
        number = ibv_post_send(loopback->qp, request, &refused);
    return number ? abs(number) : await_completions(loopback, count + sends);
}

int vbl_loopback_run(struct vbl_loopback *loopback, struct ibv_send_wr request, unsigned count,
                     size_t size)
{
    if (loopback->silent)
        return ETIMEDOUT;
    uint8_t *source = loopback->region->addr, *sink = source + VBL_INLINE_MAX;
    if (loopback->stopped) {
        destroy_qp(loopback);
        if (!create_qp(loopback))
            return errno ? errno : EINVAL;
    }
    memset(sink, 0, VBL_INLINE_MAX);
    int number = loopback->connected ? 0 : connect_qp(loopback);
    if (!number)
        number = post_and_wait(loopback, &request, count);
    if (!number)
        return memcmp(sink, source, size) != 0 ? EBADMSG : 0;
    /* It is only stopped here, because a window that is bound to it must go first. */
    ibv_modify_qp(loopback->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    loopback->stopped = true;
    loopback->silent = number == ETIMEDOUT;
    return number;
}
