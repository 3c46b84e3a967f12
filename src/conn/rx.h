/* What a connection's tasks need of rx.c on the path of every message, where a call would show. */
#pragma once

#include "conn/conn.h"

/* Takes the usual case, packets with one whole message each, without the checks that vbl_rx_receive
 * makes between its steps. Returns true if the link has no more; otherwise vbl_rx_receive has to
 * follow. Only the native framing ever gets past the first test, since no other is `synced`. */
static inline bool vbl_rx_receive_singles(vbl_conn *conn)
{
    struct vbl_link *link = conn->links.active;
    struct vbl_stream *stream = &conn->stream;
    if (!link || link->tls || link->wire.in.size || !vbl_stream_at_boundary(stream, &link->wire))
        return false;
    struct vbl_batch *batch = &conn->loop->batch;
    struct vbl_path *path = link->path;
    int (*recv)(struct vbl_path *, struct vbl_span *) = path->ops->recv;
    struct vbl_event *first = batch->events + batch->count, *end = batch->events + batch->max;
    struct vbl_event *event = first;
    int got = 1;
    while (event < end && (got = recv(path, &link->wire.in)) > 0 &&
           vbl_stream_take_single(stream, &link->wire, event)) {
        event++;
        if (got == VBL_RECV_LAST) {
            got = 0;
            break;
        }
    }
    batch->count += (int)(event - first);
    conn->rx.lent |= event > first;
    return !got;
}

/* The program is done with the messages of the last batch. */
static inline void vbl_rx_take_back(vbl_conn *conn)
{
    conn->rx.lent = false;
    vbl_inbox_release(&conn->stream.inbox);
}
