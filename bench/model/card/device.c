/* The devices, each with one port. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "objects.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): a string that fills an array cannot have any */
#define DEVICE(text)                                                                               \
    {                                                                                              \
        .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB, .name = text,                \
        .dev_name = text                                                                           \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

static struct ibv_device devices[MAX_CARDS] = {DEVICE(CARD_NAME), DEVICE("model1"),
                                               DEVICE("model2"), DEVICE("model3")};

double speed_of(const struct ibv_device *device)
{
    return card.bytes_per_ns * (device == &devices[card.count - 1] ? card.last_speed : 1);
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = zeroed((MAX_CARDS + 1) * sizeof(struct ibv_device *));
    for (int i = 0; i < card.count; i++)
        list[i] = &devices[i];
    if (num_devices)
        *num_devices = card.count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    start_clock();
    struct ibv_context *context = zeroed(sizeof *context);
    *context = (struct ibv_context){.device = device,
                                    .ops = {.alloc_mw = alloc_window,
                                            .dealloc_mw = dealloc_window,
                                            .poll_cq = poll_cq,
                                            .req_notify_cq = req_notify_cq,
                                            .post_srq_recv = post_srq_recv,
                                            .post_send = post_send,
                                            .post_recv = post_recv},
                                    .cmd_fd = -1,
                                    .async_fd = eventfd(0, EFD_CLOEXEC),
                                    .num_comp_vectors = 2};
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    take_control_time();
    struct ibv_pd *pd = zeroed(sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    take_control_time();
    free(pd);
    return 0;
}

/* NOLINTBEGIN(misc-unused-parameters): these are rdma-core's signatures */
#pragma GCC diagnostic ignored "-Wunused-parameter"

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    *device_attr = (struct ibv_device_attr){.fw_ver = "model",
                                            .max_mr_size = UINT64_MAX,
                                            .page_size_cap = ~0xfffULL,
                                            .vendor_id = 0x02c9,
                                            .max_qp = MAX_QPS,
                                            .max_qp_wr = MAX_WORK,
                                            .device_cap_flags = IBV_DEVICE_MEM_WINDOW |
                                                                IBV_DEVICE_MEM_WINDOW_TYPE_2B |
                                                                IBV_DEVICE_MEM_MGT_EXTENSIONS,
                                            .max_sge = MAX_SGE,
                                            .max_sge_rd = MAX_SGE,
                                            .max_cq = MAX_QPS,
                                            .max_cqe = MAX_ENTRIES,
                                            .max_mr = MAX_KEYS,
                                            .max_pd = MAX_QPS,
                                            .max_qp_rd_atom = card.read_depth,
                                            .max_res_rd_atom = card.read_depth * (int)MAX_QPS,
                                            .max_qp_init_rd_atom = card.read_depth,
                                            .max_mw = MAX_KEYS,
                                            .max_srq = MAX_QPS,
                                            .max_srq_wr = MAX_WORK - 1,
                                            .max_srq_sge = MAX_SGE,
                                            .max_pkeys = 1,
                                            .phys_port_cnt = 1};
    return 0;
}

/* The caller's struct may be an old one, which ends before the last fields. */
int(ibv_query_port)(struct ibv_context *context, uint8_t port_num,
                    struct _compat_ibv_port_attr *port_attr)
{
    const struct ibv_port_attr port = {.state = IBV_PORT_ACTIVE,
                                       .max_mtu = IBV_MTU_4096,
                                       .active_mtu = IBV_MTU_4096,
                                       .gid_tbl_len = 1,
                                       .max_msg_sz = 1U << 30,
                                       .pkey_tbl_len = 1,
                                       .lid = 1,
                                       .active_width = 2,   /* It has four lanes, */
                                       .active_speed = 128, /* each of 100 Gb/s. */
                                       .phys_state = 5,
                                       .link_layer = IBV_LINK_LAYER_INFINIBAND};
    mempcpy(port_attr, &port, offsetof(struct ibv_port_attr, flags));
    return port_num == 1 ? 0 : EINVAL;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = 1}};
    return port_num == 1 && !index ? 0 : -1;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    *entry = (struct ibv_gid_entry){.port_num = 1, .gid_type = IBV_GID_TYPE_IB};
    return ibv_query_gid(context, (uint8_t)port_num, (int)gid_index, &entry->gid) ? EINVAL : 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    return max_entries && !_ibv_query_gid_ex(context, 1, 0, entries, 0, entry_size) ? 1 : -EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    *pkey = 0xffff;
    return port_num == 1 && !index ? 0 : -1;
}

/* Nothing ever happens to the device or its port, but a library may bind all its names at once. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    errno = EAGAIN;
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
    return "an event of the card";
}

int ibv_fork_init(void)
{
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

/* NOLINTEND(misc-unused-parameters) */

const char *ibv_port_state_str(enum ibv_port_state port_state)
{
    return port_state == IBV_PORT_ACTIVE ? "active" : "down";
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const reasons[] = {
        [IBV_WC_SUCCESS] = "it succeeded",
        [IBV_WC_LOC_PROT_ERR] = "the local key does not cover the bytes",
        [IBV_WC_WR_FLUSH_ERR] = "the queue pair had stopped",
        [IBV_WC_MW_BIND_ERR] = "the window cannot be bound or invalidated",
        [IBV_WC_REM_INV_REQ_ERR] = "the receive is too short, or the peer takes no READs",
        [IBV_WC_REM_ACCESS_ERR] = "the remote key does not allow it",
        [IBV_WC_RETRY_EXC_ERR] = "the peer's queue pair is not ready",
        [IBV_WC_RNR_RETRY_EXC_ERR] = "the peer has no receive posted"};
    return status < VBL_COUNT(reasons) && reasons[status] ? reasons[status] : "unknown";
}
