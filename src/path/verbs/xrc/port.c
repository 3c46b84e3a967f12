#include <stdlib.h>

#include "path/verbs/xrc/xrc.h"

#define BACKLOG 1024

/* Only the host that a path is with, and only with its tag, is let in. */
static bool dispatch(struct vbl_xrc_port *port, const struct vbl_cm_event *event)
{
    struct vbl_xrc_message message;
    if (!vbl_xrc_read_message(event, &message))
        return false;
    struct vbl_xrc *xrc = (struct vbl_xrc *)vbl_srq_find_xrc(port->nic, message.peer_tag);
    union vbl_ip caller = vbl_ip_from(rdma_get_peer_addr(event->id));
    return xrc && xrc->port == port && vbl_ip_same_host(&caller, &xrc->cm.qp.path.peer) &&
           (!xrc->knows_peer || xrc->peer.tag == message.tag) &&
           port->on_call(xrc, event, &message);
}

static void on_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct vbl_xrc_port *port = CONTAINER_OF(handler, struct vbl_xrc_port, handler);
    if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
        vbl_cm_device_removed(port->channel, port->nic);
    } else if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST && !dispatch(port, event)) {
        rdma_reject(event->id, NULL, 0);
        rdma_destroy_id(event->id);
    }
}

struct vbl_xrc_port *vbl_xrc_port_get(struct vbl_xrc *xrc, vbl_xrc_call_fn *on_call)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_cm_channel *channel = xrc->cm.channel;
    VBL_EACH (port, struct vbl_xrc_port, &channel->xrc_ports, node) {
        if (port->nic == qp->nic && vbl_ip_same_host(&port->ip, &qp->path.local)) {
            port->users++;
            return port;
        }
    }
    struct vbl_xrc_port *port = vbl_allocated(malloc(sizeof *port), &qp->path.error);
    if (!port)
        return NULL;
    *port = (struct vbl_xrc_port){.handler.on_event = on_event,
                                  .on_call = on_call,
                                  .channel = channel,
                                  .nic = qp->nic,
                                  .ip = qp->path.local,
                                  .users = 1};
    vbl_list_init(&port->initiators);
    vbl_ip_set_port(&port->ip, 0);
    if (rdma_create_id(channel->events, &port->id, &port->handler, RDMA_PS_TCP) ||
        rdma_bind_addr(port->id, &port->ip.any) || rdma_listen(port->id, BACKLOG)) {
        vbl_error_errno(&qp->path.error, "listen for XRC's reciprocal connects on %s",
                        vbl_ip_host_text(&port->ip).text);
        vbl_xrc_port_put(port);
        return NULL;
    }
    vbl_ip_set_port(&port->ip, be16toh(rdma_get_src_port(port->id)));
    vbl_list_add(&channel->xrc_ports, &port->node);
    return port;
}

void vbl_xrc_port_put(struct vbl_xrc_port *port)
{
    if (--port->users)
        return;
    vbl_list_remove(&port->node);
    vbl_cm_drop_id(&port->id);
    free(port);
}

struct search {
    struct vbl_cm_channel *channel;
    struct vbl_error *error;
};

static bool has_xrc(void *context, union vbl_ip ip)
{
    struct search *search = context;
    struct ibv_device_attr limits;
    struct rdma_cm_id *id;
    if (rdma_create_id(search->channel->events, &id, NULL, RDMA_PS_TCP))
        return false;
    bool found =
        !rdma_bind_addr(id, &ip.any) && id->verbs && !ibv_query_device(id->verbs, &limits) &&
        !vbl_xrc_check_device(&limits, ibv_get_device_name(id->verbs->device), search->error);
    rdma_destroy_id(id);
    return found;
}

int vbl_xrc_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                      struct vbl_error *error)
{
    const union vbl_ip *bound = &at->ip;
    struct search search = {(struct vbl_cm_channel *)((struct vbl_rdma *)loop->verbs)->cm, error};
    union vbl_ip any_port = *bound;
    vbl_ip_set_port(&any_port, 0);
    vbl_no_device_for(error, bound);
    ips->count = 0;
    if (vbl_ip_is_wildcard(bound) || has_xrc(&search, any_port))
        vbl_local_ips(bound, has_xrc, &search, ips);
    return ips->count ? 0 : error->code;
}
