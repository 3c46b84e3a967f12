/* What a program can ask about a connection or a listener. */
#include "common/sized.h"
#include "listen/listener.h"

void *vbl_event_owner(const vbl_loop *loop, const struct vbl_event *event)
{
    const struct vbl_list *conns = &vbl_conn_loop_of(loop)->conns, *node = conns->prev;
    if (!event->conn)
        return NULL;
    /* A request may be another thread's by now. If it is not, it is among our newest. */
    for (; event->type == VBL_REQUEST && node != &event->conn->node; node = node->prev)
        if (node == conns)
            return NULL;
    return event->conn->settings.options.owner;
}

static const char *why_not(const vbl_conn *conn, enum vbl_path_kind kind)
{
    bool matters = !conn->links.count || vbl_is_better(kind, conn->diag.path.kind);
    return matters ? conn->diag.why_not[vbl_rank(kind)] : "";
}

int vbl_conn_info(const vbl_conn *conn, struct vbl_conn_info *info)
{
    const struct vbl_path_info *path = &conn->diag.path;
    const struct vbl_link *link =
        conn->links.active || conn->role->dials ? conn->links.active : vbl_accepted_of(conn)->first;
    /* The strings must outlast the link, so they are the connection's copy. */
    if (link && link->path->info.changes)
        vbl_diag_set_path((vbl_conn *)conn, link->path);
    struct vbl_conn_info ours = {
        .path = conn->links.count ? path->kind : 0,
        .epoch = conn->links.count,
        .local = path->local,
        .remote = path->remote,
        .device = path->device,
        .peer_node = conn->params.peer_node,
        .why_not_shm = why_not(conn, VBL_SHM),
        .why_not_rdma = why_not(conn, VBL_RDMA),
        .stage = vbl_stage_names[conn->status.stage],
        .error = conn->status.error.text,
        .max_message = conn->params.max_message,
        .acknowledged = conn->stream.queue.end - conn->tx.marks - vbl_queued(conn),
        .resuming = conn->status.state == VBL_CONN_RESUMING,
        .keyed = conn->settings.key.size > 0,
        .encrypted = conn->diag.encrypted,
        .manager = path->manager ? path->manager : "",
        .qp_state = path->qp_state ? path->qp_state : "",
        .local_record = path->local_record,
        .remote_record = path->remote_record,
        .mtu = path->mtu,
    };
    return vbl_sized_out(info, &ours, sizeof ours);
}

int vbl_conn_counters(const vbl_conn *conn, struct vbl_counters *counters)
{
    struct vbl_counters ours = {.queue_pairs =
                                    conn->links.active && conn->diag.path.kind == VBL_RDMA};
    vbl_conn_add_traffic(conn, &ours);
    return vbl_sized_out(counters, &ours, sizeof ours);
}

int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info)
{
    const struct vbl_acceptor *rdma = &listener->acceptors[vbl_rank(VBL_RDMA)];
    struct vbl_listener_info ours = {
        .address = listener->address,
        .port = vbl_ip_port(&listener->ip),
        .paths = vbl_offered(listener),
        .why_not_shm = listener->acceptors[vbl_rank(VBL_SHM)].why_not.text,
        .why_not_rdma = rdma->why_not.text,
    };
    if (ours.paths & VBL_RDMA)
        ours.rdma_port = listener->offers[VBL_OFFER_RDMA_CM].count ? rdma->port : ours.port;
    return vbl_sized_out(info, &ours, sizeof ours);
}
