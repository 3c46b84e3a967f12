#include "dial/dialler.h"
#include "rma/rma.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

vbl_conn *vbl_conn_new(struct vbl_loop *loop, const struct vbl_settings *settings)
{
    static atomic_uint made;
    vbl_conn *conn = calloc(1, sizeof *conn);
    if (!conn)
        return NULL;
    const struct vbl_options *options = &settings->options;
    conn->loop = loop;
    conn->number = ++made;
    conn->settings = *settings;
    conn->max_message = options->max_message;
    conn->quick_limit = options->send_queue;
    conn->stage = VBL_STAGE_HELLO;
    conn->deadline.lenient = conn->progress.lenient = true;
    conn->stream.hold = UINT64_MAX;
    conn->stream.queue.cache = &loop->blocks;
    conn->stream.inbox = (struct vbl_inbox){.stream = options->stream,
                                            .large = options->large,
                                            .cache = &loop->blocks,
                                            .batch = &loop->batch,
                                            .conn = conn,
                                            .user = options->user};
    if (settings->raw)
        vbl_stream_start(&conn->stream, options->window, VBL_MESSAGE_MAX);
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
    if (conn->access)
        vbl_access_free(conn->access);
    vbl_alarm_stop(conn->loop, &conn->deadline);
    vbl_cancel(&conn->turn);
    vbl_cancel(&conn->tidy);
    vbl_cancel(&conn->ack);
    vbl_list_remove(&conn->node);
    free(conn->answer);
    vbl_settings_wipe(&conn->settings);
    explicit_bzero(conn->secret, sizeof conn->secret);
    conn->loop->blocks.freed += sizeof *conn;
    free(conn);
}

void vbl_conn_rouse(vbl_conn *conn)
{
    conn->dozes = false;
    if (conn->state != VBL_CONN_OPEN)
        return;
    vbl_conn_watch_progress(conn);
    if (conn->dialler)
        vbl_schedule(conn->loop, &conn->dialler->step);
}

void vbl_conn_log(const vbl_conn *conn, enum vbl_log_level level, const char *format, ...)
{
    if (!vbl_logs(conn->loop, level))
        return;
    char text[VBL_LOG_LINE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    vbl_log(conn->loop, level, "connection %u: %s", conn->number, text);
}

void vbl_handshake_failed(struct vbl_loop *loop, vbl_conn *conn, const char *text)
{
    (conn ? &conn->counters : &loop->counters)->handshake_errors++;
    if (conn)
        vbl_conn_log(conn, VBL_LOG_INFO, "handshake failed: %s", text);
    else
        vbl_log(loop, VBL_LOG_WARNING, "handshake failed: %s", text);
}
