/* How a connection ends: by a close from either end, an abort, or a fault. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/units.h"
#include "dial/dialler.h"
#include "listen/listener.h"
#include "rma/rma.h"

static void say_bye(vbl_conn *conn, enum vbl_bye reason)
{
    struct vbl_link *link = conn->link;
    if (conn->settings.raw) {
        /* A queue pair must go at once: it may have work in the user's memory. */
        if (!conn->error.code && !link->path->ops->messages)
            vbl_path_drain(link->path);
    } else if (!vbl_stream_detach(&conn->stream, &link->wire)) {
        const char *text = conn->error.code == -ECANCELED ? "" : conn->error.text;
        vbl_path_drain(link->path);
        vbl_link_say(link, VBL_PACKET_BYE,
                     &(struct vbl_control){.reason = reason,
                                           .offset = conn->stream.received,
                                           .confirmed = conn->confirmed,
                                           .text = vbl_span_of(text)});
        vbl_link_flush(link);
    }
    vbl_conn_retire_link(conn);
}

static void stop_waiting_for_farewell(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, deadline);
    if (conn->farewell)
        conn->farewell->holder = NULL;
    conn->farewell = NULL;
    vbl_schedule(conn->loop, &conn->turn);
}

void vbl_conn_wait_for_farewell(vbl_conn *conn)
{
    conn->deadline.fire = stop_waiting_for_farewell;
    if (!conn->deadline.at)
        vbl_alarm_in(conn->loop, &conn->deadline, VBL_BRIEF_PATIENCE);
}

void vbl_conn_end(vbl_conn *conn, enum vbl_bye reason, int code, const char *format, ...)
{
    if (conn->state == VBL_CONN_ENDED)
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(conn->error.text, sizeof conn->error.text, format, arguments);
    va_end(arguments);
    conn->error.code = code;

    vbl_conn_stop_awaiting(conn);
    if (conn->dialler)
        vbl_dialler_free(conn->dialler);
    if (conn->listener)
        vbl_listener_forget(conn, reason);
    conn->state = VBL_CONN_ENDED;
    conn->may_send = false;
    vbl_alarm_stop(conn->loop, &conn->progress);
    if (conn->link)
        say_bye(conn, reason);
    vbl_conn_drop_former(conn);
    vbl_sendq_drop(&conn->stream.queue, conn->stream.acked, code ? code : -EPIPE);
    if (conn->access)
        vbl_access_end(conn->access, code ? code : -EPIPE);
    vbl_schedule(conn->loop, &conn->turn);
}

void vbl_conn_garbled(vbl_conn *conn, int code)
{
    const char *text = code == -ENOMEM     ? "out of memory for an incoming message"
                       : code == -EMSGSIZE ? "the peer sent a message over the agreed limit"
                                           : "the peer broke the protocol";
    code = code == -ENOMEM ? code : -EPROTO;
    vbl_conn_end(conn, code == -EPROTO ? VBL_BYE_PROTOCOL : VBL_BYE_ABORTED, code, "%s", text);
    if (!conn->judged)
        vbl_error_set(&conn->error, code, "%s", text);
    conn->judged = true;
    vbl_inbox_cut(&conn->stream.inbox);
    vbl_budget_leave(conn);
}

void vbl_conn_give_up(vbl_conn *conn, const char *why)
{
    if (conn->closing && !vbl_queued(conn) && !vbl_has_transfers(conn) &&
        !vbl_conn_awaits_confirmation(conn)) {
        vbl_conn_end(conn, VBL_BYE_DONE, 0, "%s", "");
        return;
    }
    uint64_t sent = conn->stream.queue.end - conn->marks;
    vbl_conn_end(conn, VBL_BYE_ABORTED, -ECONNRESET,
                 "%.180s%s%s; %" PRIu64 " of %" PRIu64 " bytes were acknowledged", conn->lost.text,
                 *why ? ", and " : "", why, sent - vbl_queued(conn), sent);
}

/* The peer forgets the connection when it reads the close mark. Were the path to fail just then,
 * we could never learn what it had taken, so the mark waits until we know. It waits for a
 * confirmation only if we have given ours, or else both ends could wait for ever. */
static void queue_close_mark(vbl_conn *conn)
{
    if (conn->state == VBL_CONN_ENDED || vbl_has_transfers(conn) ||
        (conn->confirmed_eof && vbl_conn_awaits_confirmation(conn)) ||
        (vbl_queued(conn) && (!conn->link || vbl_conn_can_resume(conn))))
        return;
    conn->close_queued = !vbl_conn_send_mark(conn, VBL_RECORD_CLOSE);
    if (!conn->close_queued)
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
}

/* A path's error stands only until the peer's close mark turns up among the bytes it brought. */
void vbl_conn_check_done(vbl_conn *conn)
{
    struct vbl_stream *stream = &conn->stream;
    if (conn->closing && !conn->close_queued)
        queue_close_mark(conn);
    if (conn->judged || vbl_access_is_moving(conn->access) ||
        !(stream->inbox.closed || (conn->close_queued && stream->acked == stream->queue.end)))
        return;
    conn->judged = true;
    struct vbl_error verdict = {0};
    if (vbl_queued(conn))
        vbl_error_set(&verdict, -EPIPE, "the peer closed before it took the last %zu bytes",
                      vbl_queued(conn));
    else if (vbl_conn_awaits_confirmation(conn))
        vbl_error_set(&verdict, -EPIPE,
                      "the connection was closed before the peer confirmed the end of the stream");
    vbl_conn_end(conn, VBL_BYE_DONE, verdict.code, "%s", verdict.text);
    conn->error = verdict;
}

static void check_progress(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, progress);
    const struct vbl_options *options = &conn->settings.options;
    uint64_t now = conn->loop->now;
    size_t queued = vbl_queued(conn);
    bool transfers = vbl_has_transfers(conn);
    uint64_t mark = conn->stream.acked + (conn->access ? conn->access->steps : 0);
    bool active = mark != conn->progress_mark;
    conn->progress_mark = mark;
    if (active || !conn->progress_at)
        conn->progress_at = now;
    if (active || (options->linger_ms && conn->state == VBL_CONN_DIALLING))
        conn->closing_at = now;

    bool late =
        options->ack_deadline_ms && now - conn->progress_at >= vbl_ms(options->ack_deadline_ms);
    bool lingers = !conn->closing || now < conn->closing_at + vbl_ms(options->linger_ms);
    if (transfers && !queued && (late || !lingers))
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ETIMEDOUT, "a read or write made no progress for %s",
                     vbl_time_text(late ? options->ack_deadline_ms : options->linger_ms).text);
    else if (queued && late)
        vbl_conn_end(
            conn, VBL_BYE_ABORTED, -ETIMEDOUT,
            "the peer acknowledged nothing for %s; delivery of the last %zu bytes is unknown",
            vbl_time_text(options->ack_deadline_ms).text, queued);
    else if (!queued && !transfers && !conn->closing)
        conn->dozes = true;
    else if (lingers)
        vbl_conn_watch_progress(conn);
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
        conn->progress_at = 0;
}

/* Looks now and then, so that sending need not read the clock. */
void vbl_conn_watch_progress(vbl_conn *conn)
{
    const struct vbl_options *options = &conn->settings.options;
    uint64_t limit = options->ack_deadline_ms ? vbl_ms(options->ack_deadline_ms) : VBL_NEVER;
    if (conn->closing)
        limit = VBL_MIN(limit, vbl_ms(options->linger_ms));
    if (limit == VBL_NEVER)
        return;
    conn->progress.fire = check_progress;
    uint64_t at = vbl_clock() + limit / 8;
    if (!conn->progress.at || at < conn->progress.at)
        vbl_alarm_at(conn->loop, &conn->progress, at);
}

static void release(vbl_conn *conn)
{
    conn->released = true;
    conn->may_send = false;
    vbl_inbox_discard(&conn->stream.inbox);
    vbl_budget_leave(conn);
    vbl_schedule(conn->loop, &conn->turn);
    vbl_defer(conn->loop, &conn->tidy);
}

void vbl_close(vbl_conn *conn)
{
    if (!conn || conn->released)
        return;
    if (conn->state == VBL_CONN_REQUESTED) {
        vbl_reject(conn, NULL, 0);
        return;
    }
    vbl_conn_confirm(conn);
    release(conn);
    if (conn->state == VBL_CONN_ENDED)
        return;
    vbl_conn_log(conn, VBL_LOG_DEBUG, "closing, with %zu bytes unacknowledged", vbl_queued(conn));
    conn->closing = true;
    conn->closing_at = vbl_clock();
    vbl_conn_watch_progress(conn);
    vbl_conn_transmit(conn, false);
    queue_close_mark(conn);
}

void vbl_abort(vbl_conn *conn)
{
    if (!conn)
        return;
    conn->judged |= conn->state != VBL_CONN_ENDED;
    vbl_conn_end(conn, VBL_BYE_ABORTED, -ECANCELED, "the connection was aborted here");
    release(conn);
}
