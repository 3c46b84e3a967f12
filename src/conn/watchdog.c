/* Ends a connection that makes no progress within its linger or its ack_deadline_ms. */
#include "base/units.h"
#include "conn/conn.h"

void vbl_watchdog_fire(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, status.watchdog);
    const struct vbl_options *options = &conn->settings.options;
    uint64_t now = conn->loop->now;
    size_t queued = vbl_queued(conn);
    bool transfers = vbl_rma_has_transfers(conn->rma);
    uint64_t progress = conn->stream.acked + (conn->rma ? conn->rma->progress : 0);
    bool advanced = progress != conn->watchdog.progress;
    conn->watchdog.progress = progress;
    if (advanced || !conn->watchdog.progress_at)
        conn->watchdog.progress_at = now;
    if (advanced || (options->linger_ms && conn->status.state == VBL_CONN_DIALLING))
        conn->watchdog.linger_from = now;

    bool late = options->ack_deadline_ms &&
                now - conn->watchdog.progress_at >= vbl_ms(options->ack_deadline_ms);
    bool lingers =
        !vbl_conn_is_closing(conn) || now < conn->watchdog.linger_from + vbl_ms(options->linger_ms);
    if (transfers && !queued && (late || !lingers))
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ETIMEDOUT, "a read or write made no progress for %s",
                     vbl_time_text(late ? options->ack_deadline_ms : options->linger_ms).text);
    else if (queued && late)
        vbl_conn_end(
            conn, VBL_BYE_ABORTED, -ETIMEDOUT,
            "the peer acknowledged nothing for %s; delivery of the last %zu bytes is unknown",
            vbl_time_text(options->ack_deadline_ms).text, queued);
    else if (!queued && !transfers && !vbl_conn_is_closing(conn))
        vbl_conn_set_idle(conn);
    else if (lingers)
        vbl_conn_arm_watchdog(conn);
    else if (queued)
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ETIMEDOUT,
                     "delivery of the last %zu bytes is unknown: the peer did not "
                     "acknowledge them within the linger of %s",
                     queued, vbl_time_text(options->linger_ms).text);
    else if (vbl_conn_awaits_confirmation(conn))
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ETIMEDOUT,
                     "the peer did not confirm the end of the stream within the linger of %s",
                     vbl_time_text(options->linger_ms).text);
    else
        vbl_conn_end(conn, VBL_BYE_DONE, 0, "%s", "");
    if (!queued && !transfers)
        conn->watchdog.progress_at = 0;
}

void vbl_watchdog_start_linger(vbl_conn *conn)
{
    conn->watchdog.linger_from = vbl_clock();
    vbl_conn_arm_watchdog(conn);
}
