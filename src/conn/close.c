/* The orderly ways to end, by a half-close or a close from either end, and the abort. */
#include "conn/framing.h"

int vbl_shutdown(vbl_conn *conn)
{
    VBL_ENTER(conn->loop);
    const struct vbl_options *options = &conn->settings.options;
    if (vbl_conn_has_queued_end(conn))
        return 0;
    if (conn->framing->eof_needs_streams && !options->stream)
        return vbl_fail_const(-ENOTSUP, "raw RDMA has a half-close only with the stream option");
    if (!vbl_conn_may_send(conn))
        return vbl_send_refuse(conn, 0);
    int code = vbl_tx_queue_mark(conn, VBL_RECORD_END,
                                 options->confirm_eof ? VBL_TX_END_UNCONFIRMED : VBL_TX_END_QUEUED);
    if (!code && options->confirm_eof)
        vbl_conn_schedule(conn);
    return code;
}

/* The peer forgets the connection when it reads the CLOSE mark. Were the path to fail just then,
 * we could never learn what it had taken, so the mark waits until we know. It waits for a
 * confirmation only if we have given ours, or else both ends could wait for ever. */
static void queue_close_mark(vbl_conn *conn)
{
    if (vbl_conn_has_ended(conn) || vbl_rma_has_transfers(conn->rma) ||
        (conn->confirm.eof && vbl_conn_awaits_confirmation(conn)) ||
        (vbl_queued(conn) && (!conn->links.active || vbl_conn_can_resume(conn))))
        return;
    if (vbl_tx_queue_mark(conn, VBL_RECORD_CLOSE, VBL_TX_CLOSE_QUEUED))
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
}

/* A path's error stands only until the peer's CLOSE mark turns up among the bytes it brought. */
void vbl_close_continue(vbl_conn *conn)
{
    const struct vbl_stream *stream = &conn->stream;
    if (conn->tx.state == VBL_TX_CLOSING)
        queue_close_mark(conn);
    bool acked = conn->tx.state == VBL_TX_CLOSE_QUEUED && stream->acked == stream->queue.end;
    if (conn->status.error_is_final || vbl_rma_device_is_busy(conn->rma) ||
        !(stream->inbox.closed || acked))
        return;
    struct vbl_error status = {0};
    if (vbl_queued(conn))
        vbl_error_set(&status, -EPIPE, "the peer closed before it took the last %zu bytes",
                      vbl_queued(conn));
    else if (vbl_conn_awaits_confirmation(conn))
        vbl_error_set(&status, -EPIPE,
                      "the connection was closed before the peer confirmed the end of the stream");
    vbl_conn_end_finally(conn, VBL_BYE_DONE, &status);
}

static void release(vbl_conn *conn)
{
    vbl_conn_set_disowned(conn);
    vbl_inbox_discard(&conn->stream.inbox);
    vbl_budget_leave(conn);
    vbl_conn_schedule(conn);
    vbl_defer(conn->loop, &conn->tasks.after_batch);
}

void vbl_close_start(vbl_conn *conn)
{
    vbl_confirm_seen(conn);
    release(conn);
    if (vbl_conn_has_ended(conn))
        return;
    vbl_conn_log(conn, VBL_LOG_DEBUG, "closing, with %zu bytes unacknowledged", vbl_queued(conn));
    vbl_tx_set_state(conn, VBL_TX_CLOSING);
    vbl_watchdog_start_linger(conn);
    vbl_tx_transmit(conn, false);
    queue_close_mark(conn);
}

void vbl_abort(vbl_conn *conn)
{
    static const struct vbl_error aborted = {.code = -ECANCELED,
                                             .text = "the connection was aborted here"};
    if (!conn)
        return;
    VBL_ENTER(conn->loop);
    if (!vbl_conn_has_ended(conn))
        vbl_conn_end_finally(conn, VBL_BYE_ABORTED, &aborted);
    release(conn);
}
