#include "framing/raw.h"

#include "dial/dialler.h"
#include "listen/listener.h"

#define MAX_UNREAD (256 * VBL_KIB)

/* ---- Connecting ---- */

int vbl_raw_dial(struct vbl_candidate *candidate, struct vbl_link *link)
{
    int ready = vbl_attempt_ready(candidate, link);
    vbl_events_keep_data(candidate->dialler->conn, link->path->private_data);
    if (ready > 0)
        vbl_dial_use(candidate, link, &(struct vbl_control){0});
    return VBL_MIN(ready, 0);
}

void vbl_raw_serve(vbl_listener *listener, struct vbl_link *link)
{
    struct vbl_path *path = link->path;
    if (path->state == VBL_PATH_CONNECTING && !path->error.code)
        return;
    vbl_pending_remove(link);
    vbl_link_route(link, NULL);
    const char *fault = link->short_of_fds ? VBL_NO_DESCRIPTORS
                        : path->error.code ? path->error.text
                                           : NULL;
    vbl_conn *conn = fault || listener->closed || vbl_listener_is_full(listener)
                         ? NULL
                         : vbl_accepted_new(listener, link, path->private_data);
    if (conn)
        vbl_events_raise_request(conn, (struct vbl_event_filter){0});
    else
        vbl_pending_drop(link, fault ? fault : "a raw connection was turned away");
}

void vbl_raw_accept(vbl_conn *conn, struct vbl_link *link, struct vbl_span data)
{
    struct vbl_path *path = link->path;
    if (path->state == VBL_PATH_REQUESTED)
        path->ops->answer(path, true, data);
    /* A socket that has failed may still have bytes to read, but a queue pair has none. */
    if (path->error.code && path->ops->messages)
        vbl_conn_end(conn, VBL_BYE_ABORTED, path->error.code, "%s", path->error.text);
    else
        vbl_standby_use(conn, link, 0);
}

void vbl_raw_refuse(struct vbl_link *link, const struct vbl_control *bye)
{
    if (link->path->state == VBL_PATH_REQUESTED)
        link->path->ops->answer(link->path, false, bye->data);
    vbl_link_close(link);
}

/* ---- The streams ---- */

void vbl_raw_init(vbl_conn *conn)
{
    vbl_stream_start(&conn->stream, conn->settings.options.window, VBL_MESSAGE_MAX);
}

void vbl_raw_acknowledge(vbl_conn *conn, uint64_t acked)
{
    if (acked <= conn->stream.acked)
        return;
    vbl_stream_ack(&conn->stream, acked);
    if (conn->send.refused || vbl_conn_is_closing(conn))
        vbl_conn_schedule(conn);
}

int vbl_raw_parse(vbl_conn *conn)
{
    return vbl_inbox_feed_raw(&conn->stream.inbox, &conn->links.active->wire.in, 0);
}

void vbl_raw_feed(vbl_conn *conn, uint32_t mark)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    int code = vbl_inbox_feed_raw(inbox, &(struct vbl_span){inbox->word, 0}, mark);
    if (code)
        vbl_rx_fail(conn, code);
}

/* A failed path is read to its end, which is near, because the sender must hear of the failure. */
bool vbl_raw_is_full(const vbl_conn *conn)
{
    const struct vbl_path *path = conn->links.active->path;
    return conn->stream.inbox.backlog >= VBL_MIN(conn->stream.window, MAX_UNREAD) &&
           !path->error.code && !path->failing;
}

int vbl_raw_take(vbl_conn *conn, int got)
{
    struct vbl_link *link = conn->links.active;
    bool empty = got > 0 && !link->wire.in.size;
    if (conn->framer.eof) {
        link->wire.in.size = 0;
    } else if (link->path->eof || (empty && conn->settings.options.stream)) {
        conn->framer.eof = true;
        vbl_raw_feed(conn, VBL_RECORD_END);
        return 1;
    } else if (empty) {
        vbl_raw_feed(conn, 0);
    }
    return got;
}
