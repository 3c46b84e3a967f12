/* What a program can ask about a connection or a listener. */
#include "common/sized.h"
#include "listen/listener.h"

void *vbl_event_owner(const vbl_loop *loop, const struct vbl_event *event)
{
    VBL_ENTER(loop);
    const struct vbl_list *conns = &vbl_conn_loop_of(loop)->conns, *node = conns->prev;
    if (!event->conn)
        return NULL;
    /* A request may be another thread's by now. If it is not, it is among our newest. */
    for (; event->type == VBL_REQUEST && node != &event->conn->node; node = node->prev)
        if (node == conns)
            return NULL;
    return event->conn->settings.options.owner;
}

static const char *why_not(const vbl_conn *conn, const struct vbl_diag *diag,
                           enum vbl_path_kind kind)
{
    bool matters = !conn->links.count || vbl_is_better(kind, diag->path.kind);
    return matters ? diag->why_not[vbl_rank(kind)] : "";
}

/* Copies what a helper thread or the end of a rail could take away before the next wait. */
static struct vbl_shown *show(vbl_conn *conn)
{
    size_t rails = (size_t)conn->settings.options.rails;
    if (!conn->shown &&
        !(conn->shown = malloc(sizeof *conn->shown + rails * sizeof *conn->shown->rails)))
        return NULL;
    struct vbl_rail_info *to = conn->shown->rails;
    conn->shown->diag = conn->diag;
    memcpy(conn->shown->error, conn->status.error.text, VBL_TEXT_MAX);
    memcpy(conn->shown->peer_node, conn->params.peer_node, sizeof conn->shown->peer_node);
    if (!conn->rma || conn->rma->rail_count == 1)
        return conn->shown;
    VBL_EACH_RAIL(rail, conn->rma, 0)
    {
        const struct vbl_path_info *path = &rail->link->path->info;
        memcpy(to->device, path->device, sizeof to->device);
        memcpy(to->local, path->local, sizeof to->local);
        memcpy(to->remote, path->remote, sizeof to->remote);
        to++->bytes = rail->bytes;
    }
    return conn->shown;
}

int vbl_conn_info(const vbl_conn *conn, struct vbl_conn_info *info)
{
    VBL_ENTER(conn->loop);
    const struct vbl_link *link =
        conn->links.active || conn->role->dials ? conn->links.active : vbl_accepted_of(conn)->first;
    /* The strings must outlast the link, so they are the connection's copy. */
    if (link && link->path->info.changes)
        vbl_diag_set_path((vbl_conn *)conn, link->path);
    size_t rails = conn->rma && conn->rma->rail_count > 1 ? conn->rma->rail_count : 0;
    const struct vbl_shown *shown = rails || conn->loop->helper ? show((vbl_conn *)conn) : NULL;
    /* Few callers look at the result, so the strings are there even without memory. */
    static const struct vbl_shown blank;
    bool lacks_memory = !shown && (rails || conn->loop->helper);
    if (lacks_memory) {
        shown = &blank;
        rails = 0;
    }
    const struct vbl_diag *diag = shown ? &shown->diag : &conn->diag;
    const struct vbl_path_info *path = &diag->path;
    struct vbl_conn_info ours = {
        .path = conn->links.count ? conn->diag.path.kind : 0,
        .epoch = conn->links.count,
        .local = path->local,
        .remote = path->remote,
        .device = path->device,
        .peer_node = shown ? shown->peer_node : conn->params.peer_node,
        .why_not_shm = why_not(conn, diag, VBL_SHM),
        .why_not_rdma = why_not(conn, diag, VBL_RDMA),
        .stage = vbl_stage_names[conn->status.stage],
        .error = shown ? shown->error : conn->status.error.text,
        .max_message = conn->params.max_message,
        .acknowledged = conn->stream.queue.end - conn->tx.marks - vbl_queued(conn),
        .resuming = conn->status.state == VBL_CONN_RESUMING,
        .keyed = conn->settings.key.size > 0,
        .encrypted = diag->encrypted,
        .manager = path->manager ? path->manager : "",
        .qp_state = path->qp_state ? path->qp_state : "",
        .local_record = path->local_record,
        .remote_record = path->remote_record,
        .mtu = path->mtu,
        .rails = rails ? shown->rails : NULL,
        .rail_count = rails,
    };
    int code = vbl_sized_out(info, &ours, sizeof ours);
    return !code && lacks_memory ? VBL_NO_MEMORY() : code;
}

int vbl_conn_counters(const vbl_conn *conn, struct vbl_counters *counters)
{
    VBL_ENTER(conn->loop);
    struct vbl_counters ours = {0};
    vbl_conn_add_traffic(conn, &ours);
    if (conn->links.active && conn->diag.path.kind == VBL_RDMA)
        ours.queue_pairs = 1 + ours.extra_rails;
    return vbl_sized_out(counters, &ours, sizeof ours);
}

int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info)
{
    VBL_ENTER(listener->loop);
    const struct vbl_acceptor *rdma = &listener->acceptors[vbl_rank(VBL_RDMA)];
    struct vbl_listener_info ours = {
        .address = listener->address,
        .port = vbl_ip_port(&listener->ip),
        .paths = vbl_offered(listener),
        .why_not_shm = listener->acceptors[vbl_rank(VBL_SHM)].why_not.text,
        .why_not_rdma = rdma->why_not.text,
    };
    /* A helper thread may look for devices again. */
    if (listener->loop->helper)
        ours.why_not_rdma =
            memcpy(((vbl_listener *)listener)->shown, ours.why_not_rdma, VBL_TEXT_MAX);
    if (ours.paths & VBL_RDMA)
        ours.rdma_port = listener->offers[VBL_OFFER_RDMA_CM].count ? rdma->port : ours.port;
    return vbl_sized_out(info, &ours, sizeof ours);
}
