#include "conn/conn.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/units.h"
#include "conn/dial.h"
#include "conn/listener.h"

vbl_conn *vbl_conn_new(struct vbl_loop *loop, const struct vbl_settings *settings)
{
    vbl_conn *conn = calloc(1, sizeof *conn);
    if (!conn)
        return NULL;
    const struct vbl_options *options = &settings->options;
    conn->loop = loop;
    conn->settings = *settings;
    conn->max_message = options->max_message;
    conn->stage = "hello";
    conn->stream.queue.cache = &loop->blocks;
    conn->stream.inbox = (struct vbl_inbox){.stream = options->stream,
                                            .large = options->large,
                                            .cache = &loop->blocks,
                                            .batch = &loop->batch,
                                            .conn = conn,
                                            .user = options->user};
    vbl_list_init(&conn->former);
    vbl_list_init(&conn->retired);
    vbl_list_init(&conn->guests);
    vbl_conn_init_tasks(conn);
    vbl_list_add(&vbl_hub_of(loop)->conns, &conn->node);
    return conn;
}

void vbl_conn_free(vbl_conn *conn)
{
    vbl_conn_add_traffic(conn, &conn->loop->counters);
    vbl_budget_leave(conn);
    vbl_inbox_discard(&conn->stream.inbox);
    vbl_inbox_cut(&conn->stream.inbox);
    vbl_inbox_release(&conn->stream.inbox);
    vbl_sendq_free(&conn->stream.queue);
    vbl_alarm_stop(conn->loop, &conn->deadline);
    vbl_cancel(&conn->turn);
    vbl_cancel(&conn->tidy);
    vbl_cancel(&conn->ack);
    vbl_list_remove(&conn->node);
    free(conn->answer);
    free(conn);
}

/* ---- The hello ---- */

struct vbl_control vbl_conn_hello(const struct vbl_settings *settings)
{
    return (struct vbl_control){.version = VBL_PROTOCOL,
                                .oldest_version = VBL_PROTOCOL,
                                .max_message = settings->options.max_message,
                                .window = settings->options.window,
                                .paths = settings->options.paths,
                                .node = vbl_span_of(settings->node)};
}

const char *vbl_hello_fault(const struct vbl_control *hello)
{
    if (hello->version < VBL_PROTOCOL || hello->oldest_version > VBL_PROTOCOL)
        return "the two ends have no protocol version in common (upgrade the older one)";
    if (!hello->max_message || hello->window < VBL_WINDOW_LEAST)
        return "the hello's limits are out of range";
    return NULL;
}

void vbl_conn_agree(vbl_conn *conn, const struct vbl_control *hello)
{
    vbl_copy(conn->peer_node, hello->node.data, hello->node.size);
    conn->max_message = (size_t)VBL_MIN(conn->max_message, hello->max_message);
    vbl_stream_start(&conn->stream, (size_t)VBL_MIN(conn->settings.options.window, hello->window),
                     conn->max_message);
}

void vbl_conn_take_reasons(vbl_conn *conn, const struct vbl_control *control)
{
    if (control->why_not_shm.size)
        vbl_span_text(control->why_not_shm, conn->why_not_shm, VBL_TEXT_MAX);
    if (control->why_not_rdma.size)
        vbl_span_text(control->why_not_rdma, conn->why_not_rdma, VBL_TEXT_MAX);
}

void vbl_handshake_failed(struct vbl_loop *loop, vbl_conn *conn, const char *text)
{
    (conn ? &conn->counters : &loop->counters)->handshake_errors++;
    vbl_log(loop, conn ? VBL_LOG_INFO : VBL_LOG_WARNING, "handshake failed: %s", text);
}

/* ---- Links ---- */

static struct vbl_link *take_link(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    conn->link = NULL;
    conn->counters.doorbells += link->path->doorbells;
    vbl_link_hand_over(link, NULL);
    return link;
}

void vbl_conn_drop_retired(vbl_conn *conn)
{
    VBL_EACH (node, &conn->retired) {
        struct vbl_link *link = VBL_OWNER(node, struct vbl_link, node);
        if (!link->path->ending) {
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
    VBL_EACH (node, &conn->former)
        retire(conn, VBL_OWNER(node, struct vbl_link, node));
}

void vbl_conn_use(vbl_conn *conn, struct vbl_link *link, uint64_t epoch)
{
    if (conn->link)
        vbl_list_add(&conn->former, &take_link(conn)->node);
    conn->link = link;
    conn->epoch = epoch;
    conn->facts = link->path->facts;
    conn->due |= conn->paths_used++ ? VBL_DUE_PATH : VBL_DUE_CONNECTED;
    conn->state = VBL_CONN_OPEN;
    conn->stage = "connected";
    vbl_alarm_stop(conn->loop, &conn->deadline);
    vbl_link_hand_over(link, &conn->turn);
    vbl_log(conn->loop, VBL_LOG_INFO, "connected to %s via %s", conn->facts.remote,
            vbl_path_name(conn->facts.kind));

    uint64_t offset = vbl_stream_rewind(&conn->stream, link->path->ops->claim != NULL);
    vbl_link_say(link, VBL_PACKET_USE, &(struct vbl_control){.epoch = epoch, .offset = offset});
    vbl_conn_transmit(conn, true);
}

void vbl_conn_lose_link(vbl_conn *conn)
{
    struct vbl_error cause = conn->link->path->error;
    retire(conn, take_link(conn));
    vbl_conn_end(conn, VBL_BYE_ABORTED, cause.code == -EPROTO ? -EPROTO : -ECONNRESET, "%s",
                 cause.text);
}

/* ---- Ending ---- */

static void say_bye(vbl_conn *conn, enum vbl_bye reason)
{
    struct vbl_link *link = take_link(conn);
    if (!vbl_stream_detach(&conn->stream, &link->wire)) {
        link->path->ending = true;
        vbl_link_say(
            link, VBL_PACKET_BYE,
            &(struct vbl_control){
                .reason = reason,
                .offset = conn->stream.received,
                .text = vbl_span_of(conn->error.code == -ECANCELED ? "" : conn->error.text),
            });
        vbl_link_flush(link);
    }
    retire(conn, link);
}

static void stop_waiting_for_farewell(struct vbl_alarm *alarm)
{
    vbl_conn *conn = VBL_OWNER(alarm, vbl_conn, deadline);
    if (conn->farewell)
        conn->farewell->holder = NULL;
    conn->farewell = NULL;
    vbl_schedule(conn->loop, &conn->turn);
}

void vbl_conn_wait_for_farewell(vbl_conn *conn)
{
    conn->deadline.ring = stop_waiting_for_farewell;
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
    vbl_log(conn->loop, VBL_LOG_DEBUG, "connection with %s ends: %s", conn->facts.remote,
            code ? conn->error.text : "closed");

    if (conn->dialler)
        vbl_dialler_free(conn->dialler);
    if (conn->listener)
        vbl_listener_forget(conn, reason);
    conn->state = VBL_CONN_ENDED;
    conn->may_send = false;
    vbl_alarm_stop(conn->loop, &conn->deadline);
    vbl_alarm_stop(conn->loop, &conn->linger);
    if (conn->link)
        say_bye(conn, reason);
    vbl_conn_drop_former(conn);
    vbl_sendq_drop(&conn->stream.queue, code ? code : -EPIPE);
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

/* A path's error stands only until the peer's close mark turns up among the bytes it brought. */
void vbl_conn_check_done(vbl_conn *conn)
{
    struct vbl_stream *stream = &conn->stream;
    if (conn->judged ||
        !(stream->inbox.closed || (conn->close_queued && stream->acked == stream->queue.end)))
        return;
    conn->judged = true;
    struct vbl_error verdict = {0};
    if (vbl_queued(conn))
        vbl_error_set(&verdict, -EPIPE, "the peer closed before it took the last %zu bytes",
                      vbl_queued(conn));
    vbl_conn_end(conn, VBL_BYE_DONE, verdict.code, "%s", verdict.text);
    conn->error = verdict;
}

static void check_linger(struct vbl_alarm *alarm)
{
    vbl_conn *conn = VBL_OWNER(alarm, vbl_conn, linger);
    int linger_ms = conn->settings.options.linger_ms;
    if (vbl_listed(&conn->turn.node) && !conn->linger_looked) {
        /* We may be the ones who were away. */
        conn->linger_looked = true;
        vbl_alarm_in(conn->loop, alarm, VBL_MS);
    } else if (conn->stream.acked != conn->linger_acked ||
               (linger_ms && conn->state == VBL_CONN_DIALLING)) {
        conn->linger_acked = conn->stream.acked;
        conn->linger_looked = false;
        vbl_alarm_in(conn->loop, alarm, vbl_ms(linger_ms));
    } else if (vbl_queued(conn)) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ETIMEDOUT,
                     "delivery of the last %zu bytes is unknown: the peer did not "
                     "acknowledge them within the linger of %s",
                     vbl_queued(conn), vbl_time_words(linger_ms).text);
    } else {
        vbl_conn_end(conn, VBL_BYE_DONE, 0, "%s", "");
    }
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
    release(conn);
    if (conn->state == VBL_CONN_ENDED)
        return;
    if (vbl_conn_send_mark(conn, VBL_RECORD_CLOSE)) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
        return;
    }
    conn->close_queued = true;
    conn->linger_acked = conn->stream.acked;
    conn->linger.ring = check_linger;
    vbl_alarm_in(conn->loop, &conn->linger, vbl_ms(conn->settings.options.linger_ms));
}

void vbl_abort(vbl_conn *conn)
{
    if (!conn)
        return;
    conn->judged |= conn->state != VBL_CONN_ENDED;
    vbl_conn_end(conn, VBL_BYE_ABORTED, -ECANCELED, "the connection was aborted here");
    release(conn);
}
