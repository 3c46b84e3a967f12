/* A call is an RDMA-CM connect that carries a message. It lasts only until it is answered, because
 * if the connection stayed, so would a queue pair for its number. */
#include "path/verbs/xrc/xrc.h"

bool vbl_xrc_read_message(const struct vbl_cm_event *event, struct vbl_xrc_message *message)
{
    const uint8_t *bytes = event->data;
    if (event->size < VBL_XRC_MESSAGE_SIZE + VBL_QP_GREETING_SIZE ||
        memcmp(bytes, VBL_XRC_MAGIC, strlen(VBL_XRC_MAGIC)) != 0)
        return false;
    *message = (struct vbl_xrc_message){.kind = bytes[3],
                                        .port = (uint16_t)vbl_get32(bytes + 4),
                                        .alone = bytes[6] & 1,
                                        .target = vbl_get32(bytes + 8),
                                        .initiator = vbl_get32(bytes + 12),
                                        .srq = vbl_get32(bytes + 16),
                                        .tag = vbl_get32(bytes + 20),
                                        .peer_tag = vbl_get32(bytes + 24)};
    return true;
}

struct rdma_conn_param vbl_xrc_write_message(struct vbl_xrc *xrc, enum vbl_xrc_kind kind,
                                             uint32_t target, uint32_t initiator)
{
    const struct vbl_qp *qp = &xrc->cm.qp;
    uint8_t *bytes = xrc->cm.ours;
    memcpy(bytes, VBL_XRC_MAGIC, sizeof VBL_XRC_MAGIC);
    bytes[3] = (uint8_t)kind;
    vbl_put32(bytes + 4, vbl_ip_port(&xrc->port->ip));
    bytes[6] = !qp->options.resume_ms;
    vbl_put32(bytes + 8, target);
    vbl_put32(bytes + 12, initiator);
    vbl_put32(bytes + 16, qp->srq->number);
    vbl_put32(bytes + 20, qp->rq.srq_key);
    vbl_put32(bytes + 24, xrc->peer.tag);
    return (struct rdma_conn_param){.private_data = xrc->cm.ours,
                                    .private_data_len = VBL_XRC_MESSAGE_SIZE + VBL_QP_GREETING_SIZE,
                                    .retry_count = (uint8_t)qp->options.rdma_retries,
                                    .rnr_retry_count = (uint8_t)qp->options.rdma_rnr_retries};
}

static void drop_id(struct rdma_cm_id **id, struct ibv_qp **reserved)
{
    vbl_cm_drop_id(id);
    if (*reserved)
        ibv_destroy_qp(*reserved);
    *reserved = NULL;
}

void vbl_xrc_end_call(struct vbl_xrc *xrc)
{
    vbl_cm_stop_ping(&xrc->cm);
    drop_id(&xrc->cm.id, &xrc->reserved_out);
}

void vbl_xrc_start_call(struct vbl_xrc *xrc)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct vbl_endpoint to = {
        .ip = qp->path.peer, .source = qp->path.local, .options = &qp->options};
    vbl_xrc_end_call(xrc);
    if (!xrc->cm.dialled || vbl_listed(&xrc->cm.node)) {
        vbl_ip_set_port(&to.ip, xrc->peer.port);
        qp->options.privileged_port = false;
    }
    if (!vbl_cm_resolve(&xrc->cm, &to))
        vbl_xrc_end_call(xrc);
}

/* InfiniBand's connection manager takes a number that it has seen before for a stale connection. */
int vbl_xrc_reserve(struct vbl_xrc *xrc, struct ibv_qp **reserved, uint32_t *number)
{
    struct vbl_qp *qp = &xrc->cm.qp;
    struct ibv_qp_init_attr attributes = {
        .send_cq = qp->srq->cq->cq,
        .recv_cq = qp->srq->cq->cq,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1}};
    if (!(*reserved = ibv_create_qp(qp->device->pd, &attributes)))
        return errno;
    *number = (*reserved)->qp_num;
    return 0;
}

bool vbl_xrc_is_on_our_device(const struct vbl_xrc *xrc)
{
    return xrc->cm.id->verbs->device == xrc->cm.qp.device->context->device;
}

void vbl_xrc_drop_incoming(struct vbl_xrc *xrc)
{
    drop_id(&xrc->incoming, &xrc->reserved_in);
}

void vbl_xrc_hold_incoming(struct vbl_xrc *xrc, struct rdma_cm_id *id)
{
    vbl_xrc_drop_incoming(xrc);
    xrc->incoming = id;
    id->context = &xrc->handler;
}

/* ---- The port, at which calls come in ---- */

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
    struct search search = {(struct vbl_cm_channel *)((struct vbl_rdma *)loop->verbs)->cm, error};
    union vbl_ip any_port = at->ip;
    vbl_ip_set_port(&any_port, 0);
    vbl_no_device_for(error, &at->ip);
    ips->count = 0;
    if (vbl_ip_is_wildcard(&at->ip) || has_xrc(&search, any_port))
        vbl_local_ips(&at->ip, has_xrc, &search, ips);
    return ips->count ? 0 : error->code;
}
