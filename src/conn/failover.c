/* A connection's way from link to link. Rising to a better path and failing over are the same
 * switch: each end says USE on the new link, and sends again from the last acknowledged byte. */
#include "base/process.h"
#include "base/units.h"
#include "dial/dialler.h"
#include "rma/rma.h"

/* Between looks at a peer on this host. Its sockets close a moment before it counts as ended. */
#define LOOK_FIRST (2 * VBL_MS)
#define LOOK_MOST (500 * VBL_MS)

static atomic_size_t awaiting;

static struct vbl_link *take_link(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    if (conn->access)
        vbl_access_leave(conn->access);
    conn->link = NULL;
    conn->claimable = NULL;
    conn->counters.doorbells += link->path->doorbells;
    if (link->path->info.kind == VBL_RDMA)
        conn->info = link->path->info;
    vbl_link_hand_over(link, NULL);
    return link;
}

void vbl_conn_drop_retired(vbl_conn *conn)
{
    VBL_EACH (link, struct vbl_link, &conn->retired, node) {
        if (link->path->state != VBL_PATH_DRAINING) {
            vbl_link_close(link);
        } else if (conn->error.code && conn->error.code != -EPIPE) {
            vbl_link_dismiss(link, VBL_BRIEF_PATIENCE, NULL);
        } else {
            /* The peer's close waits for our last acknowledgement. */
            link->owner = &conn->turn;
            vbl_link_dismiss(link,
                             VBL_MAX(vbl_ms(conn->settings.options.linger_ms), VBL_BRIEF_PATIENCE),
                             &conn->farewell);
        }
    }
}

static void retire(vbl_conn *conn, struct vbl_link *link)
{
    vbl_list_remove(&link->node);
    vbl_list_add(&conn->retired, &link->node);
    /* Messages may lie in the link's memory. If so, `tidy` is due and drops it. */
    if (!conn->lent)
        vbl_conn_drop_retired(conn);
}

void vbl_conn_drop_former(vbl_conn *conn)
{
    VBL_EACH (link, struct vbl_link, &conn->former, node)
        retire(conn, link);
}

void vbl_conn_retire_link(vbl_conn *conn)
{
    retire(conn, take_link(conn));
}

static void log_path(vbl_conn *conn)
{
    vbl_conn_log(conn, VBL_LOG_INFO, "connected to %s via %s", conn->info.remote,
                 vbl_path_name(conn->info.kind));
    vbl_conn_log_reason(conn, VBL_SHM);
    vbl_conn_log_reason(conn, VBL_RDMA);
}

void vbl_conn_use(vbl_conn *conn, struct vbl_link *link, struct vbl_control *use)
{
    struct vbl_path *path = link->path;
    if (conn->link)
        vbl_list_add(&conn->former, &take_link(conn)->node);
    conn->link = link;
    conn->claimable = path->ops->claim && !link->tls ? path : NULL;
    conn->epoch = use->epoch;
    conn->encrypted = link->tls != NULL;
    /* Shared memory that was found by an IP address keeps that: its own name tells nothing. */
    if (path->info.kind == VBL_SHM && *conn->info.remote)
        conn->info.kind = VBL_SHM;
    else
        conn->info = path->info;
    if (!conn->due)
        conn->due = conn->paths_used ? VBL_PATH : VBL_CONNECTED;
    conn->paths_used++;
    conn->state = VBL_CONN_OPEN;
    conn->stage = VBL_STAGE_CONNECTED;
    vbl_conn_stop_awaiting(conn);
    vbl_link_hand_over(link, &conn->turn);
    vbl_link_release(link); /* what the greeting came in */
    log_path(conn);

    path->replaceable = vbl_conn_can_resume(conn);
    if (path->ops->monitor && conn->settings.options.liveness_ms)
        path->ops->monitor(path, conn->settings.options.liveness_ms);
    vbl_conn_watch_progress(conn);
    use->offset = vbl_stream_rewind(&conn->stream, conn->claimable && path->info.kind == VBL_SHM);
    use->confirmed = conn->confirmed;
    if (!conn->settings.raw)
        vbl_link_say(link, VBL_PACKET_USE, use);
    vbl_conn_transmit(conn, true);
}

static void set_next_look(vbl_conn *conn, uint64_t now)
{
    uint64_t end = conn->lost_at + vbl_ms(conn->settings.options.resume_ms);
    uint64_t next = now + VBL_MIN(now - conn->lost_at + LOOK_FIRST, LOOK_MOST);
    vbl_alarm_at(conn->loop, &conn->deadline, conn->peer_pid ? VBL_MIN(next, end) : end);
}

static void look_for_peer(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, deadline);
    int window = conn->settings.options.resume_ms;
    char why[VBL_TEXT_MAX];
    if (conn->peer_pid && vbl_process_has_ended(conn->peer_pid)) {
        vbl_conn_give_up(conn, "its process has ended");
    } else if (conn->loop->now < conn->lost_at + vbl_ms(window)) {
        set_next_look(conn, conn->loop->now);
    } else {
        vbl_print(why, sizeof why,
                  conn->dialler ? "no other path was found within %s"
                                : "it did not come back within %s",
                  vbl_time_text(window).text);
        vbl_conn_give_up(conn, why);
    }
}

void vbl_conn_await_link(vbl_conn *conn)
{
    awaiting += !conn->dialler;
    conn->lost_at = vbl_clock();
    conn->deadline.fire = look_for_peer;
    set_next_look(conn, conn->lost_at);
}

void vbl_conn_stop_awaiting(vbl_conn *conn)
{
    if (conn->lost_at && !conn->dialler)
        awaiting--;
    conn->lost_at = 0;
    vbl_alarm_stop(conn->loop, &conn->deadline);
}

size_t vbl_conns_awaiting(void)
{
    return awaiting;
}

void vbl_conn_lose_link(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    struct vbl_error *lost = &conn->lost;
    *lost = *vbl_link_error(link);
    bool peer_at_fault = link->error.code || lost->code == -EPROTO;
    bool peer_has_gone = vbl_link_peer_has_gone(link);
    if (lost->code == -EBADMSG)
        vbl_path_drain(link->path); /* so that the alert gets out */
    if (peer_at_fault)
        conn->error.code = lost->code;
    vbl_conn_retire_link(conn);
    vbl_conn_drop_former(conn);
    if (peer_at_fault) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, lost->code, "%s", lost->text);
    } else if (peer_has_gone || !vbl_conn_can_resume(conn)) {
        vbl_conn_give_up(conn, "");
    } else {
        vbl_conn_log(conn, VBL_LOG_WARNING, "lost the %s path: %s", vbl_path_name(conn->info.kind),
                     lost->text);
        conn->stage = VBL_STAGE_RESUME;
        vbl_conn_await_link(conn);
        if (conn->dialler)
            vbl_seek_again(conn->dialler);
    }
}
