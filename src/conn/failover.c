/* Going from link to link. An upgrade to a better path and a failover are the same switch: each end
 * sends USE on the new link, and then sends again from the last acknowledged byte.
 *
 * A path notices its loss by a reset in path/tcp/tcp.c, a failed completion in
 * path/verbs/qp/post.c, a hang-up in path/shm/socket.c, or silence in the liveness.c beside the
 * first two. The connection's turn reads what had arrived, gets the error in read_link
 * (framing/native.c), and calls vbl_failover_on_link_error.
 *
 * Both ends wait out resume_ms unless they have proof that the peer has gone. That is its BYE; a
 * listener that does not know the connection, or has another key; the end of its process, if both
 * share a host and a pid namespace; or a FIN on a TCP path whose ends see the same addresses and
 * ports. With proof, a killed peer is reported within 2 s. A reset or a refusal is no proof, as a
 * firewall or a restarting proxy sends the same. */
#include <inttypes.h>

#include "base/system.h"
#include "base/units.h"
#include "conn/framing.h"

/* A peer on this host is checked again and again, since its sockets close before it has ended. */
#define FIRST_CHECK (2 * VBL_MS)
#define MAX_CHECK_INTERVAL (500 * VBL_MS)

void vbl_failover_switch(vbl_conn *conn, struct vbl_link *link, struct vbl_control *use)
{
    struct vbl_path *path = link->path;
    conn->failover.lost_at = 0;
    vbl_links_activate(conn, link, use->epoch);
    vbl_conn_set_state(conn, VBL_CONN_OPEN);
    vbl_events_on_path(conn);
    vbl_diag_log_path(conn);

    path->replaceable = vbl_conn_can_resume(conn);
    path->reuses_imports = conn->params.peer_features & VBL_TAKES_BATCHES;
    if (path->ops->monitor && conn->settings.options.liveness_ms)
        path->ops->monitor(path, conn->settings.options.liveness_ms);
    vbl_conn_arm_watchdog(conn);
    use->offset =
        vbl_stream_rewind(&conn->stream, conn->links.claimable && vbl_conn_has_no_replay(conn));
    use->confirmed = conn->confirm.ours;
    if (conn->framing->on_link)
        conn->framing->on_link(conn, use);
    vbl_tx_transmit(conn, true);
}

void vbl_failover_give_up(vbl_conn *conn, const char *why)
{
    uint64_t sent = conn->stream.queue.end - conn->tx.marks;
    if (vbl_conn_is_closing(conn) && !vbl_queued(conn) && !vbl_rma_has_transfers(conn->rma) &&
        !vbl_conn_awaits_confirmation(conn))
        vbl_conn_end(conn, VBL_BYE_DONE, 0, "%s", "");
    else
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ECONNRESET,
                     "%.180s%s%s; %" PRIu64 " of %" PRIu64 " bytes were acknowledged",
                     conn->failover.lost.text, *why ? ", and " : "", why, sent - vbl_queued(conn),
                     sent);
}

static void on_deadline(struct vbl_alarm *alarm);

static void check_later(vbl_conn *conn, uint64_t now)
{
    uint64_t end = conn->failover.lost_at + vbl_ms(conn->settings.options.resume_ms);
    uint64_t next = now + VBL_MIN(now - conn->failover.lost_at + FIRST_CHECK, MAX_CHECK_INTERVAL);
    vbl_conn_set_deadline(conn, conn->params.peer_pid ? VBL_MIN(next, end) : end, on_deadline);
}

static void on_deadline(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, status.deadline);
    int resume_ms = conn->settings.options.resume_ms;
    char why[VBL_TEXT_MAX];
    if (conn->params.peer_pid && vbl_process_has_ended(conn->params.peer_pid)) {
        vbl_failover_give_up(conn, "its process has ended");
    } else if (conn->loop->now < conn->failover.lost_at + vbl_ms(resume_ms)) {
        check_later(conn, conn->loop->now);
    } else {
        vbl_print(why, sizeof why,
                  conn->role->dials ? "no other path was found within %s"
                                    : "it did not come back within %s",
                  vbl_time_text(resume_ms).text);
        vbl_failover_give_up(conn, why);
    }
}

void vbl_failover_wait(vbl_conn *conn, const struct vbl_error *cause)
{
    conn->failover = (struct vbl_failover){vbl_clock(), *cause};
    check_later(conn, conn->failover.lost_at);
    conn->role->on_link_lost(conn);
}

void vbl_failover_on_link_error(vbl_conn *conn)
{
    struct vbl_link *link = conn->links.active;
    struct vbl_error lost = conn->failover.lost = *vbl_link_error(link);
    bool peer_at_fault = link->error.code || lost.code == -EPROTO;
    bool peer_has_gone = vbl_link_peer_has_gone(link);
    if (lost.code == -EBADMSG)
        vbl_path_drain(link->path); /* TLS's alert has to get out. */
    vbl_links_retire_active(conn);
    vbl_links_retire_superseded(conn);
    if (peer_at_fault) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, lost.code, "%s", lost.text);
    } else if (peer_has_gone || !vbl_conn_can_resume(conn)) {
        vbl_failover_give_up(conn, "");
    } else {
        vbl_conn_log(conn, VBL_LOG_WARNING, "lost the %s path: %s", conn->diag.path.name,
                     lost.text);
        vbl_conn_set_state(conn, VBL_CONN_RESUMING);
        vbl_failover_wait(conn, &lost);
    }
}

/* The connection's next turn then finds the error, just as if the device had reported it. */
int vbl_drop_path(vbl_conn *conn)
{
    VBL_ENTER(conn->loop);
    if (!conn->links.active || vbl_conn_has_ended(conn))
        return vbl_fail_const(-ENOTCONN, "the connection has no path to drop");
    if (!vbl_conn_can_resume(conn))
        return vbl_fail_const(-ENOTSUP, "shared memory and raw paths do not resume, nor does a "
                                        "connection with resuming off at either end");
    vbl_path_fail(conn->links.active->path, -ECONNRESET, "this program dropped it");
    return 0;
}
