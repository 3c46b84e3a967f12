/* Listening over RDMA-CM. A door has a channel of its own, so that the requests it has no room
 * for wait in the kernel's backlog. */
#include "path/verbs/cm.h"

#include <stdlib.h>

#include "path/verbs/cm_refusal.h"

struct cm_door {
    struct vbl_door door;
    struct vbl_rdma *rdma;
    const struct vbl_options *options;
    struct rdma_event_channel *channel;
    struct rdma_cm_id *ids[2];
    size_t count;
};

static int admit(struct vbl_cm_path *cm, const struct vbl_cm_event *request)
{
    struct vbl_path *path = &cm->qp.path;
    vbl_path_set_ips(path, NULL, rdma_get_peer_addr(cm->id));
    if (!vbl_qp_read_greeting(&cm->qp, request->data, request->size))
        return vbl_error_set(&path->error, -EPROTO, "the peer at %s is not verbline",
                             path->facts.remote);
    if (rdma_migrate_id(cm->id, cm->rdma->channel))
        return vbl_error_errno(&path->error, "take an RDMA connection");
    if (vbl_cm_prepare(cm))
        return path->error.code;
    if (rdma_accept(cm->id, &cm->param))
        return vbl_error_errno(&path->error, "accept an RDMA connection");
    path->up = true;
    return 0;
}

static void refuse(struct rdma_cm_id *id, const struct vbl_error *error)
{
    char data[VBL_CM_REFUSAL_SIZE];
    vbl_cm_write_refusal(data, error);
    rdma_reject(id, data, sizeof data);
}

static int door_accept(struct vbl_door *door, struct vbl_path **path, struct vbl_error *error)
{
    struct cm_door *self = (struct cm_door *)door;
    struct vbl_cm_event event;
    while (vbl_cm_next_event(self->channel, &event)) {
        if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || event.type == RDMA_CM_EVENT_ADDR_CHANGE) {
            door->gone = true;
            return vbl_error_set(error, -ENODEV, "the listener's RDMA device or address has gone");
        }
        if (event.type != RDMA_CM_EVENT_CONNECT_REQUEST)
            continue;
        struct vbl_cm_path *cm = vbl_cm_path_new(self->rdma, self->options);
        if (!cm) {
            vbl_error_set(error, -ENOMEM, "out of memory");
            refuse(event.id, error);
            rdma_destroy_id(event.id);
            return error->code;
        }
        cm->id = event.id;
        cm->id->context = cm;
        if (admit(cm, &event))
            refuse(cm->id, &cm->qp.path.error);
        *path = &cm->qp.path;
        return 1;
    }
    return 0;
}

static void door_close(struct vbl_door *door)
{
    struct cm_door *self = (struct cm_door *)door;
    while (self->count)
        rdma_destroy_id(self->ids[--self->count]);
    if (self->channel) {
        vbl_io_stop(door->loop, &door->io);
        rdma_destroy_event_channel(self->channel);
    }
    free(self);
}

/* Sets the port of `ip` to the one that was bound. */
static int listen_on(struct cm_door *self, union vbl_ip *ip, struct vbl_error *error)
{
    if (rdma_create_id(self->channel, &self->ids[self->count], NULL, RDMA_PS_TCP))
        return vbl_no_device(error, errno);
    struct rdma_cm_id *id = self->ids[self->count++];
    int one_family = 1;
    rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family, sizeof one_family);
    vbl_cm_set_tos(id, self->options);
    if (rdma_bind_addr(id, &ip->any) || rdma_listen(id, self->options->backlog))
        return errno == ENODEV
                   ? vbl_cm_no_device_for(error, ip)
                   : vbl_error_errno(error, "listen for RDMA on %s", vbl_ip_text(ip).text);
    vbl_ip_set_port(ip, be16toh(rdma_get_src_port(id)));
    return 0;
}

static int open_door(struct cm_door *self, struct vbl_error *error)
{
    union vbl_ip *ip = &self->door.ip;
    self->rdma = vbl_rdma_get(self->door.loop, error);
    self->channel = self->rdma ? vbl_cm_channel(error) : NULL;
    if (!self->channel)
        return error->code;
    if (vbl_door_watch(&self->door, self->channel->fd))
        return vbl_error_errno(error, "listen for RDMA");
    /* The kernel would bind a loopback address to no device, and listen on them all. */
    if (vbl_ip_is_loopback(ip))
        return vbl_cm_no_device_for(error, ip);
    int code = listen_on(self, ip, error);
    if (code || ip->any.sa_family != AF_INET6 || !vbl_ip_is_wildcard(ip))
        return code;
    /* iWARP cannot take IPv4 on an IPv6 listener. */
    union vbl_ip v4 = {.v4 = {.sin_family = AF_INET, .sin_port = ip->v6.sin6_port}};
    return listen_on(self, &v4, error);
}

int vbl_rdma_listen(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_door **door,
                    struct vbl_error *error)
{
    struct cm_door *self = calloc(1, sizeof *self);
    if (!self)
        return vbl_error_set(error, -ENOMEM, "out of memory");
    self->door = (struct vbl_door){
        .accept = door_accept, .close = door_close, .io.fd = -1, .loop = loop, .ip = at->ip};
    self->options = at->options;
    int code = open_door(self, error);
    if (code)
        door_close(&self->door);
    else
        *door = &self->door;
    return code;
}

static bool has_device(void *context, union vbl_ip ip)
{
    struct vbl_rdma *rdma = context;
    struct rdma_cm_id *id;
    if (rdma_create_id(rdma->channel, &id, NULL, RDMA_PS_TCP))
        return false;
    bool found = !rdma_bind_addr(id, &ip.any) && id->verbs;
    rdma_destroy_id(id);
    return found;
}

void vbl_rdma_addresses(struct vbl_loop *loop, const union vbl_ip *bound, struct vbl_ips *ips)
{
    vbl_local_ips(bound, has_device, loop->verbs, ips);
}
