/* The links that a connection uses or has used: the active one, and those on their way out. */
#include "conn/conn.h"

struct vbl_rma *vbl_conn_rma(vbl_conn *conn)
{
    if (conn->rma)
        return conn->rma;
    const struct vbl_options *options = &conn->settings.options;
    conn->rma = vbl_rma_new(&(struct vbl_rma){.loop = conn->loop,
                                              .stream = &conn->stream,
                                              .task = &conn->tasks.turn,
                                              .rails_task = &conn->tasks.rails,
                                              .counters = &conn->counters,
                                              .peer_features = &conn->params.peer_features,
                                              .takes_loans = options->lend && !options->stream,
                                              .main.link = conn->links.active});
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
        conn->rma->main.link = link;
    vbl_diag_set_link(conn, link);
    vbl_link_set_state(link, VBL_LINK_ACTIVE, &links->owner);
    vbl_link_set_task(link, &conn->tasks.turn);
    vbl_link_release_rx(link); /* The handshake's bytes go back to the path. */
}

static void end_loans(vbl_conn *conn)
{
    vbl_loans_end(conn->rma, conn->status.error.code ? conn->status.error.code : -EPIPE);
}

static void stop_awaiting(struct vbl_link *link)
{
    vbl_conn *conn = CONTAINER_OF(link->owner, vbl_conn, links.owner);
    link->owner = NULL;
    conn->links.draining = NULL;
    end_loans(conn);
    vbl_conn_schedule(conn);
}

/* What the peer has lent goes with the path, so messages that are still to be read are copied. */
static void keep_borrowed(vbl_conn *conn)
{
    static const struct vbl_error lost = {.code = -ENOMEM,
                                          .text = "out of memory for an incoming message"};
    if (!vbl_borrowed_copy(conn->rma))
        return;
    vbl_inbox_lose(&conn->stream.inbox);
    vbl_conn_replace_error(conn, &lost);
}

void vbl_links_drop_retired(vbl_conn *conn)
{
    int code = conn->status.error.code;
    VBL_EACH (link, struct vbl_link, &conn->links.retired, node) {
        bool drains = link->path->state == VBL_PATH_DRAINING;
        bool is_orderly = drains && (!code || code == -EPIPE) && !link->error.code;
        if (link->path->direct && link->path->direct->hang_up) {
            keep_borrowed(conn);
            link->awaits_hang_up = vbl_loans_are_out(conn->rma);
        }
        if (is_orderly || link->awaits_hang_up) {
            /* The peer's close waits for our last acknowledgement. */
            uint64_t linger = is_orderly ? vbl_ms(conn->settings.options.linger_ms) : 0;
            conn->links.draining = link;
            conn->links.owner.on_drained = stop_awaiting;
            vbl_link_drain(link, drains ? VBL_MAX(linger, VBL_BRIEF_DRAIN) : 0, &conn->links.owner);
        } else if (drains) {
            vbl_link_drain(link, VBL_BRIEF_DRAIN, NULL);
        } else {
            vbl_link_close(link);
        }
    }
}

void vbl_links_write_off_loans(vbl_conn *conn)
{
    struct vbl_link *link = conn->links.draining;
    if (!link || !link->awaits_hang_up || !vbl_loans_go_with_loop(conn->rma))
        return;
    link->awaits_hang_up = false;
    end_loans(conn);
}

static void retire(vbl_conn *conn, struct vbl_link *link)
{
    vbl_link_set_state(link, VBL_LINK_RETIRED, &conn->links.owner);
    vbl_link_set_task(link, NULL);
    vbl_list_add(&conn->links.retired, &link->node);
    /* Messages may lie in the link's memory, or in the peer's. If so, it is dropped after the
     * batch. */
    if (vbl_conn_has_lent_link(conn) ||
        (vbl_conn_has_lent(conn) && conn->rma && conn->rma->borrowed))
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
    if (conn->links.draining && !conn->links.draining->awaits_hang_up && !conn->status.deadline.at)
        vbl_conn_set_deadline(conn, vbl_clock() + VBL_BRIEF_DRAIN, on_deadline);
    return conn->links.draining != NULL;
}
