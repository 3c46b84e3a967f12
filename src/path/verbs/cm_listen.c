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
    struct rdma_cm_id *id;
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
    if (self->id)
        rdma_destroy_id(self->id);
    if (self->channel) {
        vbl_io_stop(door->loop, &door->io);
        rdma_destroy_event_channel(self->channel);
    }
    free(self);
}

static int open_door(struct cm_door *self, const struct vbl_endpoint *at, struct vbl_error *error)
{
    self->rdma = vbl_rdma_get(self->door.loop, error);
    self->channel = self->rdma ? vbl_cm_channel(error) : NULL;
    if (!self->channel)
        return error->code;
    if (rdma_create_id(self->channel, &self->id, NULL, RDMA_PS_TCP)) {
        self->id = NULL;
        return vbl_no_device(error, errno);
    }
    union vbl_ip ip = at->ip;
    int only_v6 = 0;
    if (ip.any.sa_family == AF_INET6 && vbl_ip_is_wildcard(&ip))
        rdma_set_option(self->id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only_v6, sizeof only_v6);
    vbl_cm_set_tos(self->id, at->options);
    /* The kernel would bind a loopback address to no device, and listen on them all. */
    if (vbl_ip_is_loopback(&ip))
        return vbl_cm_no_device_for(error, &ip);
    if (rdma_bind_addr(self->id, &ip.any) || rdma_listen(self->id, at->options->backlog) ||
        vbl_door_watch(&self->door, self->channel->fd))
        return errno == ENODEV
                   ? vbl_cm_no_device_for(error, &ip)
                   : vbl_error_errno(error, "listen for RDMA on %s", vbl_ip_text(&ip).text);
    vbl_ip_set_port(&self->door.ip, be16toh(rdma_get_src_port(self->id)));
    return 0;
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
    int code = open_door(self, at, error);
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
