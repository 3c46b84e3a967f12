/* The links that a connection has beside its active one. They carry only ACCESS packets, and raise
 * no event, so each is read in a task of its own. rma/rail.c closes them. */
#include "conn/conn.h"

#define SPANS_PER_TURN 64

static int parse(struct vbl_rail *rail)
{
    struct vbl_wire *wire = &rail->link->wire;
    struct vbl_packet packet;
    if (wire->in_rma)
        return vbl_rma_on_payload(rail);
    int got = vbl_wire_next(wire, &packet);
    if (got <= 0 || packet.type > VBL_PACKET_ACCESS)
        return VBL_MIN(got, 0);
    return packet.type == VBL_PACKET_ACCESS ? vbl_rma_on_header(rail, &packet) : -EPROTO;
}

static void on_link_error(vbl_conn *conn, struct vbl_rail *rail)
{
    struct vbl_error error = *vbl_link_error(rail->link);
    if (rail->link->error.code || error.code == -EPROTO)
        vbl_conn_end(conn, VBL_BYE_ABORTED, error.code, "%s", error.text);
    else if (conn->tx.state == VBL_TX_CLOSE_QUEUED)
        vbl_rail_close(rail); /* The peer has read our CLOSE mark. */
    else
        vbl_rail_lose(rail, error.code == -ECONNRESET ? VBL_LOG_INFO : VBL_LOG_WARNING, error.text);
}

/* Returns whether the rail is still there. */
static bool receive(vbl_conn *conn, struct vbl_rail *rail)
{
    struct vbl_link *link = rail->link;
    int got = 1, spans = 0;
    while (got > 0 && spans < SPANS_PER_TURN && vbl_rma_may_read(conn->rma)) {
        if (!link->wire.in.size) {
            vbl_link_release_rx(link);
            got = vbl_rail_read_in_place(rail) ? 1 : vbl_link_recv(link);
            spans++;
            continue;
        }
        int code = parse(rail);
        if (code) {
            vbl_rx_fail(conn, code);
            return false;
        }
    }
    if (got < 0)
        on_link_error(conn, rail);
    else if (spans == SPANS_PER_TURN)
        vbl_path_notify(link->path);
    return got >= 0;
}

static void on_ready(struct vbl_link *link)
{
    vbl_conn *conn = CONTAINER_OF(link->owner, vbl_conn, rails.owner);
    struct vbl_rail **rail = conn->rma->rails;
    while (!*rail || (*rail)->link != link)
        rail++;
    if (receive(conn, *rail))
        vbl_rail_transmit(*rail);
    if (vbl_rma_has_refusals(conn->rma))
        vbl_events_hurry(conn);
    vbl_conn_schedule(conn);
}

bool vbl_rails_have_room(const vbl_conn *conn)
{
    return conn->links.active && conn->stream.synced && !vbl_conn_has_no_replay(conn) &&
           (conn->rma ? conn->rma->rail_count : 1) < conn->params.rails;
}

bool vbl_rails_add(vbl_conn *conn, struct vbl_link *link, uint64_t number)
{
    const struct vbl_link *main = conn->links.active;
    struct vbl_path *path = link->path;
    struct vbl_rail *rail = NULL;
    if (vbl_rails_have_room(conn) && path->info.kind == main->path->info.kind &&
        !link->tls == !main->tls && vbl_conn_rma(conn) && !vbl_rail_find(conn->rma, number))
        rail = vbl_rail_add(conn->rma, link, number);
    if (!rail)
        return false;
    conn->rails.owner.on_ready = on_ready;
    vbl_link_set_state(link, VBL_LINK_RAIL, &conn->rails.owner);
    vbl_link_set_task(link, &link->task);
    path->replaceable = true;
    if (path->ops->monitor && conn->settings.options.liveness_ms)
        path->ops->monitor(path, conn->settings.options.liveness_ms);
    /* The listener may yet refuse it, so the dialler waits to hear that it has not. */
    rail->ready = !conn->role->dials;
    if (rail->ready &&
        vbl_wire_queue_rma(&link->wire, &(struct vbl_rma_header){.kind = VBL_RMA_READY}))
        vbl_path_fail(path, -ENOMEM, "out of memory");
    vbl_conn_log(conn, VBL_LOG_INFO, "added a rail to %s%s%s", path->info.remote,
                 *path->info.device ? " on " : "", path->info.device);
    return true;
}
