/* A SEND is copied to the peer's next receive and completes at once. There is just enough of
 * RDMA-CM for one connection, and nothing of that is ever destroyed.
 *
 * Callgrind stops counting inside the functions that are named uncounted_*. */
#include "provider.h"

#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <time.h>

#define RING 8192U

struct cq {
    struct ibv_cq verbs;
    struct ibv_wc entries[RING];
    unsigned head, tail;
    bool armed;
};

struct srq {
    struct ibv_srq verbs;
    struct {
        uint64_t id;
        struct ibv_sge part;
    } entries[RING];
    unsigned head, tail;
};

struct completion_channel {
    struct ibv_comp_channel verbs;
    struct ibv_cq *fired;
};

struct event_channel {
    struct rdma_event_channel cm;
    struct rdma_cm_event event;
};

struct tally tally;
uint64_t clock_ns = 1000000000;

static struct ibv_device card = {.name = "null0", .transport_type = IBV_TRANSPORT_IB};
static struct rdma_cm_id *listening, *dialling, *accepted;

static void *make(size_t size)
{
    void *made = calloc(1, size);
    if (!made)
        give_up("out of memory");
    return made;
}

static int make_bell(void)
{
    return eventfd(0, EFD_NONBLOCK);
}

static bool has_rung(int bell)
{
    eventfd_t count;
    return !eventfd_read(bell, &count);
}

/* ---- The data path ---- */

static void complete(struct ibv_cq *verbs, struct ibv_wc completion)
{
    struct cq *cq = (struct cq *)verbs;
    cq->entries[cq->tail++ % RING] = completion;
    if (!cq->armed)
        return;
    cq->armed = false;
    ((struct completion_channel *)verbs->channel)->fired = verbs;
    eventfd_write(verbs->channel->fd, 1);
}

static void deliver(struct ibv_qp *to, const struct ibv_send_wr *request)
{
    struct srq *srq = (struct srq *)to->srq;
    if (request->opcode != IBV_WR_SEND || request->num_sge != 1 || srq->head == srq->tail)
        give_up("a work request is not a plain SEND, or finds no receive");
    unsigned slot = srq->head++ % RING;
    struct ibv_sge from = *request->sg_list, into = srq->entries[slot].part;
    if (from.length > into.length)
        give_up("a SEND is longer than its receive");
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): verbs has addresses as numbers */
    memcpy((void *)(uintptr_t)into.addr, (void *)(uintptr_t)from.addr, from.length);
    complete(to->recv_cq, (struct ibv_wc){.wr_id = srq->entries[slot].id,
                                          .opcode = IBV_WC_RECV,
                                          .byte_len = from.length,
                                          .qp_num = to->qp_num});
}

static int uncounted_post_send(struct ibv_qp *qp, struct ibv_send_wr *request,
                               struct ibv_send_wr **refused)
{
    (void)refused;
    tally.doorbells++;
    for (; request; request = request->next) {
        deliver(qp == dialling->qp ? accepted->qp : dialling->qp, request);
        if (!(request->send_flags & IBV_SEND_SIGNALED))
            continue;
        tally.send_completions++;
        complete(qp->send_cq, (struct ibv_wc){.wr_id = request->wr_id, .qp_num = qp->qp_num});
    }
    return 0;
}

static int uncounted_post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request,
                                   struct ibv_recv_wr **refused)
{
    (void)refused;
    for (struct srq *srq = (struct srq *)verbs; request; request = request->next, srq->tail++) {
        srq->entries[srq->tail % RING].id = request->wr_id;
        srq->entries[srq->tail % RING].part = *request->sg_list;
    }
    return 0;
}

static int uncounted_poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
{
    struct cq *cq = (struct cq *)verbs;
    int count = 0;
    while (count < most && cq->head != cq->tail)
        completions[count++] = cq->entries[cq->head++ % RING];
    return count;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    (void)solicited_only;
    ((struct cq *)verbs)->armed = true;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    if (!has_rung(channel->fd))
        return -1;
    *cq = ((struct completion_channel *)channel)->fired;
    *cq_context = (*cq)->cq_context;
    return 0;
}

/* ---- The card's objects ---- */

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters): these are rdma-core's signatures */

static struct ibv_context the_context = {.device = &card,
                                         .cmd_fd = -1,
                                         .ops = {.post_send = uncounted_post_send,
                                                 .post_srq_recv = uncounted_post_srq_recv,
                                                 .poll_cq = uncounted_poll_cq,
                                                 .req_notify_cq = req_notify_cq}};

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    static struct ibv_device *list[] = {&card, NULL};
    if (num_devices)
        *num_devices = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    the_context.async_fd = make_bell();
    return &the_context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    *device_attr = (struct ibv_device_attr){.vendor_id = 0x02c9, /* mlx5, which needs no loopback */
                                            .max_qp_wr = RING,
                                            .max_cqe = RING,
                                            .max_srq = 2,
                                            .max_srq_wr = RING,
                                            .max_qp_rd_atom = 16,
                                            .max_qp_init_rd_atom = 16};
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return make(sizeof(struct ibv_pd));
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    struct ibv_mr *region = make(sizeof *region);
    *region = (struct ibv_mr){.addr = addr, .length = length};
    return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    return (ibv_reg_mr)(pd, addr, length, 0);
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct completion_channel *channel = make(sizeof *channel);
    channel->verbs.fd = make_bell();
    return &channel->verbs;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    struct cq *cq = make(sizeof *cq);
    cq->verbs = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context};
    return &cq->verbs;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    struct srq *srq = make(sizeof *srq);
    srq->verbs.context = &the_context;
    return &srq->verbs;
}

/* The library makes these to try the card out, and destroys them unused. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    return make(sizeof(struct ibv_qp));
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DESTROY(function, type, object)                                                            \
    int function(struct type *object)                                                              \
    {                                                                                              \
        free(object);                                                                              \
        return 0;                                                                                  \
    }
DESTROY(ibv_destroy_qp, ibv_qp, qp)
DESTROY(ibv_destroy_cq, ibv_cq, cq)
DESTROY(ibv_destroy_srq, ibv_srq, srq)
DESTROY(ibv_dereg_mr, ibv_mr, mr)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- RDMA-CM ---- */

static int tell(struct rdma_cm_id *id, enum rdma_cm_event_type type,
                const struct rdma_conn_param *param)
{
    struct rdma_cm_event *event = &((struct event_channel *)id->channel)->event;
    *event = (struct rdma_cm_event){.id = id, .event = type};
    if (param)
        event->param.conn = *param;
    return eventfd_write(id->channel->fd, 1);
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct event_channel *channel = make(sizeof *channel);
    channel->cm.fd = make_bell();
    return &channel->cm;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    *event = &((struct event_channel *)channel)->event;
    return has_rung(channel->fd) ? 0 : -1;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    return 0;
}

struct ibv_context **rdma_get_devices(int *num_devices)
{
    return NULL;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space ps)
{
    *id = make(sizeof **id);
    **id = (struct rdma_cm_id){.verbs = &the_context, .channel = channel, .context = context};
    return 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
    id->channel = channel;
    return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
    return 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
    id->route.addr.src_sin = id->route.addr.dst_sin = *(struct sockaddr_in *)addr;
    return 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    listening = id;
    return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
                      int timeout_ms)
{
    rdma_bind_addr(id, dst_addr);
    return tell(id, RDMA_CM_EVENT_ADDR_RESOLVED, NULL);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    return tell(id, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    id->qp = make(sizeof *id->qp);
    *id->qp = (struct ibv_qp){.context = &the_context,
                              .send_cq = qp_init_attr->send_cq,
                              .recv_cq = qp_init_attr->recv_cq,
                              .srq = qp_init_attr->srq,
                              .qp_num = id == accepted ? 2 : 1};
    return 0;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    dialling = id;
    accepted = make(sizeof *accepted);
    *accepted = *listening;
    return tell(accepted, RDMA_CM_EVENT_CONNECT_REQUEST, conn_param);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    return tell(dialling, RDMA_CM_EVENT_ESTABLISHED, conn_param) ||
           tell(id, RDMA_CM_EVENT_ESTABLISHED, NULL);
}

/* ---- The rest of the machine: CMakeLists.txt sends the library's calls here ---- */

int uncounted_clock_gettime(clockid_t clock, struct timespec *time)
{
    uint64_t ns = clock == CLOCK_MONOTONIC_COARSE ? clock_ns - clock_ns % 4000000 : clock_ns;
    *time = (struct timespec){(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
    tally.clock_reads++;
    return 0;
}

/* Both ends are on one thread, so nobody would wake a sleeper. */
int tallied_epoll_wait(int epoll_fd, struct epoll_event *events, int most, int timeout_ms)
{
    tally.epoll_calls++;
    return epoll_pwait(epoll_fd, events, most, 0, NULL);
}

int boundless_getrlimit(int resource, struct rlimit *limit)
{
    *limit = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

/* The library gets the functions above in place of rdma-core's. */
void *nearest_dlvsym(void *library, const char *name, const char *version)
{
    void *ours = dlsym(RTLD_DEFAULT, name);
    return ours ? ours : dlsym(library, name);
}

int forbidden_socket(int domain, int type, int protocol)
{
    errno = EAFNOSUPPORT;
    return -1;
}

/* NOLINTEND(misc-unused-parameters) */
