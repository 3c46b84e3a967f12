/* What a user can ask about a connection. */
#include "common/sized.h"
#include "conn/conn.h"

void vbl_set_user(vbl_conn *conn, void *user)
{
    const struct vbl_batch *batch = &conn->loop->batch;
    bool in_batch = conn->lent || conn->last_batch == batch->serial;
    for (int i = 0; in_batch && i < batch->count; i++)
        if (batch->events[i].conn == conn && batch->events[i].user == conn->stream.inbox.user)
            batch->events[i].user = user;
    conn->stream.inbox.user = user;
}

void *vbl_event_owner(const vbl_loop *loop, const struct vbl_event *event)
{
    const struct vbl_list *conns = &((const struct vbl_hub *)loop)->conns, *node = conns->prev;
    if (!event->conn)
        return NULL;
    /* A request may be another thread's by now. If it is not, it is among our newest. */
    for (; event->type == VBL_REQUEST && node != &event->conn->node; node = node->prev)
        if (node == conns)
            return NULL;
    return event->conn->settings.options.owner;
}

static const char *why_not(const vbl_conn *conn, enum vbl_path_kind path, const char *reason)
{
    return conn->paths_used && conn->info.kind <= path ? "" : reason;
}

int vbl_conn_info(const vbl_conn *conn, struct vbl_conn_info *info)
{
    /* An exchange of queue pairs may be going on. The strings must outlast its link. */
    const struct vbl_link *link = conn->link ? conn->link : conn->first;
    struct vbl_path_info *p = &((vbl_conn *)conn)->info;
    if (link && link->path->info.qp_state)
        *p = link->path->info;
    struct vbl_conn_info ours = {
        .path = conn->paths_used ? conn->info.kind : 0,
        .epoch = conn->paths_used,
        .local = conn->info.local,
        .remote = conn->info.remote,
        .device = conn->info.device,
        .peer_node = conn->peer_node,
        .why_not_shm = why_not(conn, VBL_SHM, conn->why_not_shm),
        .why_not_rdma = why_not(conn, VBL_RDMA, conn->why_not_rdma),
        .stage = vbl_stage_names[conn->stage],
        .error = conn->error.text,
        .max_message = conn->max_message,
        .acknowledged = conn->stream.queue.end - conn->marks - vbl_queued(conn),
        .resuming = vbl_conn_is_resuming(conn),
        .keyed = conn->settings.key.size > 0,
        .encrypted = conn->encrypted,
        .manager = p->manager ? p->manager : "",
        .qp_state = p->qp_state ? p->qp_state : "",
        .local_record = p->local_record,
        .remote_record = p->remote_record,
        .mtu = p->mtu,
    };
    return vbl_sized_out(info, &ours, sizeof ours);
}

void vbl_conn_add_traffic(const vbl_conn *conn, struct vbl_counters *sum)
{
    sum->messages_sent += conn->counters.messages_sent;
    sum->bytes_sent += conn->counters.bytes_sent;
    sum->messages_received += conn->stream.inbox.messages;
    sum->bytes_received += conn->stream.inbox.bytes;
    sum->doorbells += conn->counters.doorbells + (conn->link ? conn->link->path->doorbells : 0);
    sum->transfers += conn->counters.transfers;
    sum->direct_bytes += conn->counters.direct_bytes;
    sum->credit_stalls += conn->counters.credit_stalls;
    sum->handshake_errors += conn->counters.handshake_errors;
}

int vbl_conn_counters(const vbl_conn *conn, struct vbl_counters *counters)
{
    struct vbl_counters ours = {.queue_pairs = conn->link && conn->info.kind == VBL_RDMA};
    vbl_conn_add_traffic(conn, &ours);
    return vbl_sized_out(counters, &ours, sizeof ours);
}
