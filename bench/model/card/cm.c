/* RDMA-CM within one process. An address names a card, and a port a listener. */
#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/list.h"
#include "objects.h"

#define NO_LISTENER 8
#define REJECTED_BY_USER 28

struct id {
    struct rdma_cm_id cm;
    struct vbl_list node; /* A listener is on the list of them. */
    struct id *peer;
    uint32_t peer_qp;
    uint8_t max_reads, max_responses;
};

struct event {
    struct rdma_cm_event cm;
    struct vbl_list node;
    uint8_t data[UINT8_MAX];
};

/* It guards these three, and each id's peer and channel. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct vbl_list listeners = {&listeners, &listeners}, events = {&events, &events};
static struct ibv_context *contexts[MAX_CARDS];

static int result(int number)
{
    if (number)
        errno = number;
    return number ? -1 : 0;
}

/* ---- Events ---- */

/* The depths in an event are turned round, to be those of the end that gets it. */
static struct event *tell(struct id *id, enum rdma_cm_event_type type, int status,
                          const struct rdma_conn_param *param)
{
    struct event *event = zeroed(sizeof *event);
    event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
    if (param) {
        struct rdma_conn_param *told = &event->cm.param.conn;
        *told = *param;
        told->initiator_depth = id->max_reads = param->responder_resources;
        told->responder_resources = id->max_responses = param->initiator_depth;
        told->private_data = event->data;
        vbl_copy(event->data, param->private_data, param->private_data_len);
    }
    vbl_list_append(&events, &event->node);
    if (id->cm.channel)
        eventfd_write(id->cm.channel->fd, 1);
    return event;
}

/* Tells the id itself, or its peer. */
static int announce(struct rdma_cm_id *id, bool to_peer, enum rdma_cm_event_type type, int status,
                    const struct rdma_conn_param *param)
{
    pthread_mutex_lock(&lock);
    struct id *told = to_peer ? ((struct id *)id)->peer : (struct id *)id;
    if (told)
        tell(told, type, status, param);
    pthread_mutex_unlock(&lock);
    return result(told ? 0 : EINVAL);
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct rdma_event_channel *channel = zeroed(sizeof *channel);
    channel->fd = eventfd(0, EFD_CLOEXEC);
    return channel;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    close(channel->fd);
    free(channel);
}

static struct event *take_event(const struct rdma_event_channel *channel)
{
    struct event *found = NULL;
    pthread_mutex_lock(&lock);
    VBL_EACH (event, struct event, &events, node)
        if (!found && event->cm.id->channel == channel)
            found = event;
    if (found) {
        vbl_list_unlink(&found->node);
        eventfd_write(channel->fd, 1); /* There may be another. */
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int take_to(struct rdma_cm_id *id, enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    rdma_init_qp_attr(id, &attributes, &mask);
    return id->qp ? result(ibv_modify_qp(id->qp, &attributes, mask)) : 0;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    struct event *found;
    while (!(found = take_event(channel)))
        if (eventfd_read(channel->fd, &(eventfd_t){0}))
            return -1;
    struct rdma_cm_id *id = found->cm.id;
    if (found->cm.event == RDMA_CM_EVENT_CONNECT_RESPONSE && id->qp)
        found->cm.event = take_to(id, IBV_QPS_RTR) || take_to(id, IBV_QPS_RTS) || rdma_establish(id)
                              ? RDMA_CM_EVENT_CONNECT_ERROR
                              : RDMA_CM_EVENT_ESTABLISHED;
    *event = &found->cm;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    free(event);
    return 0;
}

/* ---- Ids ---- */

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space ps)
{
    struct id *made = zeroed(sizeof *made);
    made->cm = (struct rdma_cm_id){.channel = channel, .context = context, .ps = ps};
    *id = &made->cm;
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
    struct id *self = (struct id *)id;
    pthread_mutex_lock(&lock);
    vbl_list_remove(&self->node);
    if (self->peer)
        self->peer->peer = NULL;
    VBL_EACH (event, struct event, &events, node) {
        if (event->cm.id == id) {
            vbl_list_unlink(&event->node);
            free(event);
        }
    }
    pthread_mutex_unlock(&lock);
    free(self);
    return 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
    pthread_mutex_lock(&lock);
    id->channel = channel;
    pthread_mutex_unlock(&lock);
    return channel ? eventfd_write(channel->fd, 1) : 0;
}

struct ibv_context **rdma_get_devices(int *num_devices)
{
    struct ibv_device **devices = ibv_get_device_list(num_devices);
    struct ibv_context **list = zeroed((MAX_CARDS + 1) * sizeof(struct ibv_context *));
    pthread_mutex_lock(&lock);
    for (int i = 0; devices[i]; i++)
        list[i] = contexts[i] = contexts[i] ? contexts[i] : ibv_open_device(devices[i]);
    pthread_mutex_unlock(&lock);
    ibv_free_device_list(devices);
    return list;
}

void rdma_free_devices(struct ibv_context **list)
{
    free(list);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
    if (addr->sa_family != AF_INET)
        return result(EAFNOSUPPORT);
    uint32_t index = be32toh(((struct sockaddr_in *)addr)->sin_addr.s_addr) - FIRST_CARD_IP;
    struct ibv_context **list = rdma_get_devices(NULL);
    id->verbs = index < MAX_CARDS ? list[index] : NULL;
    rdma_free_devices(list);
    id->port_num = 1;
    id->route.addr.src_sin = *(struct sockaddr_in *)addr;
    return 0;
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
    return id->route.addr.src_sin.sin_port;
}

/* NOLINTBEGIN(misc-unused-parameters): these are rdma-core's signatures */
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* The options set timers and priorities, and this wire has no loss and no other traffic. */
int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
    return 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    pthread_mutex_lock(&lock);
    vbl_list_append(&listeners, &((struct id *)id)->node);
    pthread_mutex_unlock(&lock);
    return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
                      int timeout_ms)
{
    if (rdma_bind_addr(id, dst_addr))
        return -1;
    id->route.addr.dst_sin = id->route.addr.src_sin;
    id->route.addr.src_sin.sin_port = htobe16(49152);
    return announce(id, false, RDMA_CM_EVENT_ADDR_RESOLVED, 0, NULL);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    return announce(id, false, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL);
}

/* No data can overtake the last step of connecting. */
int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
    return result(EISCONN);
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
    return event == RDMA_CM_EVENT_REJECTED ? "a rejection" : "an event of the connection manager";
}

/* NOLINTEND(misc-unused-parameters) */

/* ---- Connecting ---- */

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
    const struct id *self = (struct id *)id;
    enum ibv_qp_state state = qp_attr->qp_state;
    *qp_attr =
        (struct ibv_qp_attr){.qp_state = state,
                             .path_mtu = IBV_MTU_4096,
                             .dest_qp_num = self->peer_qp,
                             .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                             .ah_attr = {.dlid = 1, .port_num = 1},
                             .max_rd_atomic = self->max_reads,
                             .max_dest_rd_atomic = self->max_responses,
                             .port_num = 1};
    *qp_attr_mask = IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_ACCESS_FLAGS | IBV_QP_PORT
                                    : state == IBV_QPS_RTR
                                        ? IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_MAX_DEST_RD_ATOMIC
                                    : state == IBV_QPS_RTS ? IBV_QP_MAX_QP_RD_ATOMIC
                                                           : 0);
    return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    return (id->qp = ibv_create_qp(pd, qp_init_attr)) ? take_to(id, IBV_QPS_INIT) : -1;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
    ibv_destroy_qp(id->qp);
    id->qp = NULL;
}

static bool is_too_deep(const struct rdma_conn_param *param)
{
    return param->initiator_depth > card.read_depth || param->responder_resources > card.read_depth;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    struct id *self = (struct id *)id, *listener = NULL;
    if (is_too_deep(conn_param))
        return result(EINVAL);
    pthread_mutex_lock(&lock);
    VBL_EACH (each, struct id, &listeners, node)
        if (each->cm.ps == id->ps &&
            rdma_get_src_port(&each->cm) == id->route.addr.dst_sin.sin_port)
            listener = each;
    if (listener) {
        struct id *theirs = self->peer = zeroed(sizeof *theirs);
        theirs->cm = listener->cm;
        theirs->cm.verbs = id->verbs;
        theirs->cm.route.addr.src_sin = id->route.addr.dst_sin;
        theirs->cm.route.addr.dst_sin = id->route.addr.src_sin;
        theirs->peer = self;
        theirs->peer_qp = id->qp ? id->qp->qp_num : conn_param->qp_num;
        tell(theirs, RDMA_CM_EVENT_CONNECT_REQUEST, 0, conn_param)->cm.listen_id = &listener->cm;
    } else {
        tell(self, RDMA_CM_EVENT_REJECTED, NO_LISTENER, NULL);
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    struct id *self = (struct id *)id;
    if (is_too_deep(conn_param))
        return result(EINVAL);
    self->max_reads = conn_param->initiator_depth;
    self->max_responses = conn_param->responder_resources;
    if (take_to(id, IBV_QPS_RTR) || take_to(id, IBV_QPS_RTS))
        return -1;
    pthread_mutex_lock(&lock);
    if (self->peer)
        self->peer->peer_qp = id->qp ? id->qp->qp_num : conn_param->qp_num;
    pthread_mutex_unlock(&lock);
    return announce(id, true, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, conn_param);
}

int rdma_establish(struct rdma_cm_id *id)
{
    return announce(id, true, RDMA_CM_EVENT_ESTABLISHED, 0, NULL);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
    struct rdma_conn_param param = {private_data, .private_data_len = private_data_len};
    return announce(id, true, RDMA_CM_EVENT_REJECTED, REJECTED_BY_USER, &param);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
    take_to(id, IBV_QPS_ERR);
    announce(id, true, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
    return announce(id, false, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
}
