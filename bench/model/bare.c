#include "bare.h"

#define RIGHTS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static void *made(void *object)
{
    if (!object)
        give_up("the card refused to make an object: %m");
    return object;
}

static void open_bare(struct bare *end, struct ibv_device *device, size_t size, unsigned depth,
                      int entries)
{
    struct ibv_context *context = made(ibv_open_device(device));
    struct ibv_pd *pd = made(ibv_alloc_pd(context));
    end->memory = make_memory(size);
    end->region = made(
        ibv_reg_mr(pd, end->memory, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | RIGHTS));
    end->cq =
        made(ibv_create_cq(context, entries, NULL, made(ibv_create_comp_channel(context)), 0));
    struct ibv_qp_init_attr attributes = {.send_cq = end->cq,
                                          .recv_cq = end->cq,
                                          .cap = {depth, depth, 2, 2, BARE_INLINE},
                                          .qp_type = IBV_QPT_RC};
    end->qp = made(ibv_create_qp(pd, &attributes));
}

void connect_bare(struct bare ends[2], size_t size, unsigned depth, int entries)
{
    static const int masks[] = {[IBV_QPS_INIT] = IBV_QP_ACCESS_FLAGS,
                                [IBV_QPS_RTR] = IBV_QP_DEST_QPN | IBV_QP_MAX_DEST_RD_ATOMIC,
                                [IBV_QPS_RTS] = IBV_QP_MAX_QP_RD_ATOMIC};
    struct ibv_device **devices = made(ibv_get_device_list(NULL));
    for (int i = 0; i < 2; i++)
        open_bare(&ends[i], devices[0], size, depth, entries);
    ibv_free_device_list(devices);
    for (int i = 0; i < 2; i++) {
        struct ibv_qp_attr attributes = {.dest_qp_num = ends[!i].qp->qp_num,
                                         .qp_access_flags = RIGHTS,
                                         .max_rd_atomic = (uint8_t)card.read_depth,
                                         .max_dest_rd_atomic = (uint8_t)card.read_depth};
        while (++attributes.qp_state <= IBV_QPS_RTS)
            if (ibv_modify_qp(ends[i].qp, &attributes, IBV_QP_STATE | masks[attributes.qp_state]))
                give_up("the card refused to connect a queue pair: %m");
    }
}

int post_bare_receive(const struct bare *end, size_t offset, size_t size)
{
    struct ibv_sge part = {(uintptr_t)end->memory + offset, (uint32_t)size, end->region->lkey};
    struct ibv_recv_wr request = {.wr_id = offset, .sg_list = &part, .num_sge = 1}, *refused;
    return ibv_post_recv(end->qp, &request, &refused);
}
