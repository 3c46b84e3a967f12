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
    if (!link)
        return false;
    link->path->take = NULL;
    if (link->tls || !vbl_stream_at_boundary(stream, &link->wire))
        return false;
    struct vbl_batch *batch = &conn->loop->batch;
    struct vbl_path *path = link->path;
    int (*recv)(struct vbl_path *, struct vbl_span *) = path->ops->recv;
    struct vbl_span *in = &link->wire.in;
    int got = 1;
    while (!vbl_batch_full(batch) && (in->size || (got = recv(path, in)) > 0) &&
           vbl_stream_take_single(stream, *in, stream->recv_limit, &batch->events[batch->count])) {
        in->size = 0;
        batch->count++;
        conn->rx.lent_in = batch->serial;
        if (got == VBL_RECV_LAST) {
            got = 0;
            break;
        }
    }
    if (!vbl_sendq_is_trivial(&stream->queue))
        vbl_stream_trim(stream);
    return !got;
}

/* The last turn ended between messages. The next few need none, which puts off an acknowledgement
 * or the opening of the window by a sixteenth of the window at most. */
static inline void vbl_rx_expect_singles(vbl_conn *conn)
{
    const struct vbl_stream *stream = &conn->stream;
    conn->rx.at_once_until = VBL_MIN(stream->recv_limit, stream->received + stream->window / 16);
}

static inline bool vbl_rx_take_at_once(vbl_conn *conn, struct vbl_span bytes)
{
    struct vbl_batch *batch = &conn->loop->batch;
    if (batch->count >= batch->poller_max ||
        !vbl_stream_take_single(&conn->stream, bytes, conn->rx.at_once_until,
                                &batch->events[batch->count]))
        return false;
    batch->count++;
    conn->rx.lent_in = batch->serial;
    return true;
}

/* With a helper thread, vbl_rx_receive_singles only fetches a packet. This takes that one as a
 * copy, and returns whether it did. */
bool vbl_rx_copy_single(vbl_conn *conn);
void vbl_rx_leave_for_turn(vbl_conn *conn, struct vbl_span bytes);

/* The program is done with the messages of the last batch. */
static inline void vbl_rx_take_back(vbl_conn *conn)
{
    conn->rx.lent_in = 0;
    vbl_inbox_release(&conn->stream.inbox);
}
