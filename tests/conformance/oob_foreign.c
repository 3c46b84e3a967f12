#include "oob_foreign.h"

#include <arpa/inet.h>
#include <infiniband/verbs.h>

enum { DEPTH = 8 };

static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_gid_entry gid;
static char buffers[2 * DEPTH][128 * KIB]; /* receives, then sends */

static struct ibv_context *open_device_of_host(void)
{
    union ibv_gid wanted;
    struct ibv_gid_entry table[256];
    if (inet_pton(AF_INET6, text("::ffff:%s", host), &wanted) != 1)
        skip("it needs an IPv4 address");
    for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++) {
        struct ibv_context *context = ibv_open_device(*device);
        for (ssize_t i = context ? ibv_query_gid_table(context, table, COUNT(table), 0) : 0;
             i > 0;) {
            gid = table[--i];
            if (gid.gid_type == IBV_GID_TYPE_ROCE_V2 && memcmp(gid.gid.raw, wanted.raw, 16) == 0)
                return context;
        }
    }
    skip("it needs RoCE v2");
}

static struct ibv_sge buffer_at(size_t index, size_t size)
{
    return (struct ibv_sge){(uintptr_t)buffers[index], (uint32_t)size, mr->lkey};
}

uint32_t foreign_open(void)
{
    struct ibv_context *context = open_device_of_host();
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_qp_init_attr shape = {.send_cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0),
                                     .recv_cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0),
                                     .cap = {DEPTH, DEPTH, 1, 1, 0},
                                     .qp_type = IBV_QPT_RC};
    CHECK(pd && shape.send_cq && shape.recv_cq);
    mr = ibv_reg_mr(pd, buffers, sizeof buffers, IBV_ACCESS_LOCAL_WRITE);
    qp = ibv_create_qp(pd, &shape);
    CHECK(mr && qp);
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = (uint8_t)gid.port_num};
    EQUAL(ibv_modify_qp(qp, &init,
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
          0);
    for (size_t i = 0; i < DEPTH; i++) {
        struct ibv_sge part = buffer_at(i, sizeof buffers[i]);
        struct ibv_recv_wr request = {.wr_id = i, .sg_list = &part, .num_sge = 1}, *bad;
        EQUAL(ibv_post_recv(qp, &request, &bad), 0);
    }
    return qp->qp_num;
}

/* Both ends are on one address, so they have the same GID. */
static struct record spell(uint32_t qpn, uint32_t psn, uint32_t peer_qpn)
{
    struct record record;
    char *at = record.text + sprintf(record.text, "0000:%08x:%08x:%08x:", qpn, psn, peer_qpn);
    for (size_t i = 0; i < 16; i++)
        at += sprintf(at, "%02x", gid.gid.raw[i]);
    return record;
}

struct record foreign_record(uint32_t peer_qpn)
{
    return spell(qp->qp_num, FOREIGN_PSN, peer_qpn);
}

static void join(uint32_t qpn, uint32_t psn)
{
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qpn,
        .rq_psn = psn,
        .sq_psn = FOREIGN_PSN,
        .min_rnr_timer = 18,
        .timeout = 18,
        .retry_cnt = 7,
        .rnr_retry = 7,
        .ah_attr = {.grh = {.dgid = gid.gid, .sgid_index = (uint8_t)gid.gid_index, .hop_limit = 6},
                    .is_global = 1,
                    .port_num = (uint8_t)gid.port_num}};
    EQUAL(ibv_modify_qp(qp, &to,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                            IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
          0);
    to.qp_state = IBV_QPS_RTS;
    EQUAL(ibv_modify_qp(qp, &to,
                        IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                            IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
          0);
}

uint32_t foreign_read_record(int fd, uint32_t peer_qpn)
{
    char got[2 * RECORD_SIZE] = {0};
    UNTIL(readable(fd, 0));
    EQUAL(read(fd, got, sizeof got - 1), RECORD_SIZE); /* Ceph reads once */
    uint32_t qpn = (uint32_t)strtoul(got + 5, NULL, 16),
             psn = (uint32_t)strtoul(got + 14, NULL, 16);
    struct record wanted = spell(qpn, psn, peer_qpn);
    SAME_TEXT(got, wanted.text);
    if (qp->state == IBV_QPS_INIT)
        join(qpn, psn);
    return qpn;
}

void foreign_send(size_t seed, size_t size)
{
    static size_t next = DEPTH;
    CHECK(next < COUNT(buffers));
    memcpy(buffers[next], bytes(seed, size), size);
    struct ibv_sge part = buffer_at(next++, size);
    struct ibv_send_wr request = {.sg_list = &part, .num_sge = size > 0, .opcode = IBV_WR_SEND},
                       *bad;
    EQUAL(ibv_post_send(qp, &request, &bad), 0);
}

void foreign_receive(size_t seed, size_t size)
{
    struct ibv_wc done;
    UNTIL(ibv_poll_cq(qp->recv_cq, 1, &done) == 1);
    EQUAL(done.status, IBV_WC_SUCCESS);
    check_bytes(&(struct vbl_event){.data = buffers[done.wr_id], .size = done.byte_len}, seed,
                size);
}
