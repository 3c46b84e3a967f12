/* The links that a connection uses or has used: the active one, and those on their way out. */
#include "conn/conn.h"

struct vbl_rma *vbl_conn_rma(vbl_conn *conn)
{
    if (!conn->rma &&
        (conn->rma = vbl_rma_new(conn->loop, &conn->stream, &conn->tasks.turn, &conn->counters)))
        conn->rma->link = conn->links.active;
    return conn->rma;
}

static struct vbl_link *deactivate(vbl_conn *conn)
{
    struct vbl_link *link = conn->links.active;
    if (conn->rma)
        vbl_rma_detach(conn->rma);
    conn->links.active = NULL;
    conn->links.claimable = NULL;
    conn->counters.doorbells += link->path->doorbells;
    if (link->path->info.changes)
        vbl_diag_set_path(conn, link->path);
    return link;
}

void vbl_links_supersede(vbl_conn *conn, struct vbl_link *link)
{
    vbl_link_set_state(link, VBL_LINK_SUPERSEDED, &conn->links.owner);
    vbl_link_set_task(link, NULL);
    vbl_list_add(&conn->links.superseded, &link->node);
}

void vbl_links_activate(vbl_conn *conn, struct vbl_link *link, uint64_t epoch)
{
    struct vbl_links *links = &conn->links;
    if (links->active)
        vbl_links_supersede(conn, deactivate(conn));
    links->active = link;
    links->claimable = link->path->ops->claim && !link->tls ? link->path : NULL;
    links->epoch = epoch;
    links->count++;
    if (conn->rma)
        conn->rma->link = link;
    vbl_diag_set_link(conn, link);
    vbl_link_set_state(link, VBL_LINK_ACTIVE, &links->owner);
    vbl_link_set_task(link, &conn->tasks.turn);
    vbl_link_release_rx(link); /* The handshake's bytes go back to the path. */
}

static void stop_awaiting(struct vbl_link *link)
{
    vbl_conn *conn = CONTAINER_OF(link->owner, vbl_conn, links.owner);
    link->owner = NULL;
    conn->links.draining = NULL;
    vbl_conn_schedule(conn);
}

void vbl_links_drop_retired(vbl_conn *conn)
{
    int code = conn->status.error.code;
    VBL_EACH (link, struct vbl_link, &conn->links.retired, node) {
        if (link->path->state != VBL_PATH_DRAINING) {
            vbl_link_close(link);
        } else if ((code && code != -EPIPE) || link->error.code) {
            vbl_link_drain(link, VBL_BRIEF_DRAIN, NULL);
        } else {
            /* The peer's close waits for our last acknowledgement. */
            uint64_t linger = vbl_ms(conn->settings.options.linger_ms);
            conn->links.draining = link;
            conn->links.owner.on_drained = stop_awaiting;
            vbl_link_drain(link, VBL_MAX(linger, VBL_BRIEF_DRAIN), &conn->links.owner);
        }
    }
}

static void retire(vbl_conn *conn, struct vbl_link *link)
{
    vbl_link_set_state(link, VBL_LINK_RETIRED, &conn->links.owner);
    vbl_link_set_task(link, NULL);
    vbl_list_add(&conn->links.retired, &link->node);
    /* Messages may lie in the link's memory. If so, it is dropped after the batch. */
    if (vbl_conn_has_lent(conn))
        vbl_defer(conn->loop, &conn->tasks.after_batch);
    else
        vbl_links_drop_retired(conn);
}

void vbl_links_retire_active(vbl_conn *conn)
{
    retire(conn, deactivate(conn));
}

void vbl_links_retire_superseded(vbl_conn *conn)
{
    VBL_EACH (link, struct vbl_link, &conn->links.superseded, node)
        retire(conn, link);
}

static void on_deadline(struct vbl_alarm *alarm)
{
    struct vbl_link *link = CONTAINER_OF(alarm, vbl_conn, status.deadline)->links.draining;
    if (link)
        stop_awaiting(link);
}

bool vbl_links_await_drain(vbl_conn *conn)
{
    if (conn->links.draining && !conn->status.deadline.at)
        vbl_conn_set_deadline(conn, vbl_clock() + VBL_BRIEF_DRAIN, on_deadline);
    return conn->links.draining != NULL;
}
