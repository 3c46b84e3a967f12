/* A listening socket has an event channel of its own, so that the requests it has no room for wait
 * in the kernel's backlog. */
#include "path/verbs/cm/cm.h"

#include <unistd.h>

#include "path/tcp/tcp.h"
#include "path/verbs/qp/refusal.h"

struct cm_socket {
    struct vbl_listen_socket base;
    const struct vbl_cm_scheme *scheme;
    struct vbl_cm_channel *channel;
    struct vbl_endpoint at;
    struct rdma_event_channel *events;
    struct rdma_cm_id *ids[2];
    size_t count;
    struct vbl_list node; /* It may be on the channel's `beside_tcp`. */
};

static void admit(struct cm_socket *self, struct vbl_cm_path *cm, struct vbl_cm_event *request)
{
    struct vbl_path *path = &cm->qp.path;
    vbl_path_set_ips(path, rdma_get_local_addr(cm->id), rdma_get_peer_addr(cm->id));
    vbl_print(path->info.device, sizeof path->info.device, "%s",
              ibv_get_device_name(cm->id->verbs->device));
    cm->max_reads = request->reads;
    /* irdma always says 0, and to answer more READs than will come does no harm. */
    cm->max_responses =
        vbl_cm_is_iwarp(cm->id) && !request->responses ? UINT8_MAX : request->responses;
    vbl_path_set_state(path, VBL_PATH_REQUESTED);
    size_t length = strlen(self->scheme->other_magic);
    if (self->scheme->take_request(cm, request)) {
        if (rdma_migrate_id(cm->id, cm->channel->events))
            vbl_error_errno(&path->error, "take an RDMA connection");
    } else if (request->size >= length &&
               !memcmp(request->data, self->scheme->other_magic, length)) {
        vbl_error_set(&path->error, -EPROTO, "it takes %s, and %s dialled another scheme",
                      self->scheme->name, path->info.remote);
    } else {
        vbl_error_set(&path->error, -EPROTO, "the peer at %s is not verbline", path->info.remote);
    }
    /* An id that stays on the listening socket's channel must not outlive this call. */
    if (path->error.code) {
        vbl_qp_answer(path, false, (struct vbl_span){0});
        vbl_cm_drop_id(&cm->id);
    }
}

void vbl_cm_answer(struct vbl_qp *qp, bool accept, struct vbl_span data)
{
    struct vbl_cm_path *cm = (struct vbl_cm_path *)qp;
    struct vbl_path *path = &qp->path;
    if (!cm->id)
        return;
    vbl_cm_set_private_data(cm, data);
    if (accept && !vbl_cm_prepare(cm)) {
        bool ready = !cm->by_hand ||
                     (!vbl_cm_modify_qp(cm, IBV_QPS_RTR) && !vbl_cm_modify_qp(cm, IBV_QPS_RTS));
        if (ready && !rdma_accept(cm->id, &cm->param)) {
            vbl_path_set_state(path, VBL_PATH_UP);
            return;
        }
        vbl_error_errno(&path->error, "accept an RDMA connection");
    }
    char refusal[VBL_REFUSAL_SIZE];
    if (!path->raw && path->error.code) {
        vbl_write_refusal(refusal, &path->error);
        data = (struct vbl_span){(const uint8_t *)refusal, sizeof refusal};
    }
    rdma_reject(cm->id, data.data, (uint8_t)(accept && path->raw ? 0 : data.size));
}

static int socket_accept(struct vbl_listen_socket *listening, struct vbl_path **path,
                         struct vbl_error *error)
{
    struct cm_socket *self = (struct cm_socket *)listening;
    struct vbl_cm_event event;
    while (vbl_cm_next_event(self->events, &event)) {
        if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || event.type == RDMA_CM_EVENT_ADDR_CHANGE) {
            listening->gone = true;
            return vbl_error_set(error, -ENODEV, "the listener's RDMA device or address has gone");
        }
        if (event.type != RDMA_CM_EVENT_CONNECT_REQUEST)
            continue;
        struct vbl_cm_path *cm = vbl_cm_new(self->scheme, self->channel, &self->at, error);
        if (!cm) {
            rdma_reject(event.id, NULL, 0);
            rdma_destroy_id(event.id);
            return error->code;
        }
        cm->id = event.id;
        cm->id->context = &cm->handler;
        admit(self, cm, &event);
        *path = &cm->qp.path;
        return 1;
    }
    return 0;
}

static void socket_close(struct vbl_listen_socket *listening)
{
    struct cm_socket *self = (struct cm_socket *)listening;
    vbl_list_remove(&self->node);
    while (self->count)
        rdma_destroy_id(self->ids[--self->count]);
    if (self->events)
        vbl_cm_end_events(listening->loop, self->events, &listening->io);
    free(self);
}

/* A list that cannot be had may have one too. */
static bool host_has_iwarp(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    bool found = !list;
    for (struct ibv_device **each = list; each && *each; each++)
        found |= (*each)->transport_type == IBV_TRANSPORT_IWARP;
    if (list)
        ibv_free_device_list(list);
    return found;
}

/* iWARP's ports are TCP's, but a card listens without asking the host's TCP, and then takes its
 * traffic. So we ask. Holding the port instead would make iwpmd map us to another. */
static int check_tcp_port(const union vbl_ip *ip)
{
    int fd = socket(ip->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    vbl_set_socket_int(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    int result = bind(fd, &ip->any, vbl_ip_size(ip)), number = errno;
    close(fd);
    errno = number;
    return result;
}

/* The kernel has a wildcard id listen on each new device too. */
static void leave_tcp_ports(struct vbl_rdma *rdma)
{
    struct vbl_list *sockets = &((struct vbl_cm_channel *)rdma->cm)->beside_tcp;
    if (vbl_list_empty(sockets) || !host_has_iwarp())
        return;
    for (struct cm_socket *self; (self = VBL_POP(struct cm_socket, sockets, node));) {
        self->base.gone = true;
        vbl_schedule(rdma->loop, self->base.task);
    }
}

static int bind_and_listen(struct cm_socket *self, struct rdma_cm_id *id, union vbl_ip *ip)
{
    if (rdma_bind_addr(id, &ip->any))
        return -1;
    union vbl_ip bound = *ip;
    vbl_ip_set_port(&bound, be16toh(rdma_get_src_port(id)));
    bool iwarp = id->verbs ? vbl_cm_is_iwarp(id) : host_has_iwarp();
    if ((iwarp && check_tcp_port(&bound)) || rdma_listen(id, self->at.options->backlog))
        return -1;
    if (!iwarp && !id->verbs && !self->at.named) {
        vbl_list_add(&self->channel->beside_tcp, &self->node);
        self->channel->rdma->on_new_devices = leave_tcp_ports;
    }
    *ip = bound;
    return 0;
}

/* Sets the port of `ip` to the one that was bound. */
static int listen_on(struct cm_socket *self, union vbl_ip *ip, struct vbl_error *error)
{
    if (rdma_create_id(self->events, &self->ids[self->count], NULL, RDMA_PS_TCP))
        return vbl_no_device(error, errno);
    struct rdma_cm_id *id = self->ids[self->count++];
    int one_family = 1;
    rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family, sizeof one_family);
    vbl_cm_set_option(id, RDMA_OPTION_ID_TOS, self->at.options->tos);
    if (bind_and_listen(self, id, ip))
        return errno == ENODEV
                   ? vbl_no_device_for(error, ip)
                   : vbl_error_errno(error, "listen for RDMA on %s", vbl_ip_text(ip).text);
    return 0;
}

static int open_socket(struct cm_socket *self, struct vbl_error *error)
{
    union vbl_ip *ip = &self->base.ip;
    self->channel = vbl_cm_channel_get(self->base.loop, error);
    self->events = self->channel ? vbl_cm_open_events(error) : NULL;
    if (!self->events)
        return error->code;
    if (vbl_listen_socket_start(&self->base, self->events->fd))
        return vbl_error_errno(error, "listen for RDMA");
    /* The kernel would bind a loopback address to no device, and listen on them all. */
    if (vbl_ip_is_loopback(ip))
        return vbl_no_device_for(error, ip);
    int code = listen_on(self, ip, error);
    if (code || ip->any.sa_family != AF_INET6 || !vbl_ip_is_wildcard(ip))
        return code;
    /* iWARP cannot take IPv4 on an IPv6 listener. */
    union vbl_ip v4 = {.v4 = {.sin_family = AF_INET, .sin_port = ip->v6.sin6_port}};
    return listen_on(self, &v4, error);
}

int vbl_cm_listen(const struct vbl_cm_scheme *scheme, struct vbl_loop *loop,
                  const struct vbl_endpoint *at, struct vbl_listen_socket **listening,
                  struct vbl_error *error)
{
    struct cm_socket *self = vbl_allocated(calloc(1, sizeof *self), error);
    if (!self)
        return error->code;
    self->base = (struct vbl_listen_socket){
        .accept = socket_accept, .close = socket_close, .io.fd = -1, .loop = loop, .ip = at->ip};
    self->scheme = scheme;
    self->at = *at;
    int code = open_socket(self, error);
    if (code)
        socket_close(&self->base);
    else
        *listening = &self->base;
    return code;
}

struct search {
    struct vbl_loop *loop;
    struct vbl_error *lacks_xrc; /* It is NULL if any device will do. */
};

static bool has_device(void *context, union vbl_ip ip)
{
    const struct search *search = context;
    const struct vbl_rdma *rdma = (struct vbl_rdma *)search->loop->verbs;
    struct rdma_cm_id *id;
    if (rdma_create_id(((struct vbl_cm_channel *)rdma->cm)->events, &id, NULL, RDMA_PS_TCP))
        return false;
    bool found = !rdma_bind_addr(id, &ip.any) && id->verbs;
    if (found && search->lacks_xrc)
        found = !vbl_check_xrc(id->verbs->device, search->lacks_xrc);
    rdma_destroy_id(id);
    return found;
}

int vbl_rdma_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                       struct vbl_error *error)
{
    vbl_local_ips(&at->ip, has_device, &(struct search){loop, NULL}, ips);
    if (ips->count)
        return 0;
    if (vbl_check_any_reliable(error))
        return error->code;
    return vbl_error_set(error, -ENODEV,
                         "no RDMA device has an address that %s covers (see verbline doctor)",
                         vbl_ip_host_text(&at->ip).text);
}

int vbl_xrc_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                      struct vbl_error *error)
{
    struct search search = {loop, error};
    union vbl_ip any_port = at->ip;
    vbl_ip_set_port(&any_port, 0);
    vbl_no_device_for(error, &at->ip);
    ips->count = 0;
    if (vbl_ip_is_wildcard(&at->ip) || has_device(&search, any_port))
        vbl_local_ips(&at->ip, has_device, &search, ips);
    return ips->count ? 0 : error->code;
}
