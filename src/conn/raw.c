/* A connection to a peer that is not verbline. It has the same queue and inbox as any other, but
 * the records' words stay on our side, and the path's own flow control stands in for credit. */
#include "conn/conn.h"

#define MOST_PER_SEND VBL_MIB
#define MOST_UNREAD (256 * VBL_KIB)

struct walk {
    size_t left; /* of the current message */
    size_t stream_bytes;
    uint32_t mark; /* that it stopped after */
    struct iovec payload[VBL_OUTPUT_PARTS];
    size_t count, size;
};

/* Goes over the unsent records, until `most` bytes of payload or a mark. The queue keeps a
 * record's word in one piece. */
static void walk_records(const vbl_conn *conn, size_t most, struct walk *walk)
{
    struct iovec parts[VBL_OUTPUT_PARTS];
    size_t size = SIZE_MAX;
    size_t count = vbl_sendq_gather(&conn->stream.queue, parts, VBL_COUNT(parts), &size);
    walk->left = conn->raw_left;
    walk->stream_bytes = walk->count = walk->size = walk->mark = 0;
    for (size_t i = 0; i < count; i++) {
        for (struct vbl_span bytes = {parts[i].iov_base, parts[i].iov_len}; bytes.size;) {
            size_t step = VBL_MIN(VBL_MIN(bytes.size, walk->left), most - walk->size);
            if (walk->mark || (walk->left && (!step || walk->count == VBL_COUNT(walk->payload))))
                return;
            if (walk->left) {
                walk->payload[walk->count++] = (struct iovec){(void *)bytes.data, step};
                walk->size += step;
                walk->left -= step;
            } else {
                uint32_t word = vbl_get32(bytes.data);
                walk->mark = word > VBL_MESSAGE_MOST ? word : 0;
                walk->left = walk->mark ? 0 : word;
                step = VBL_RECORD_HEAD;
            }
            vbl_span_skip(&bytes, step);
            walk->stream_bytes += step;
        }
    }
}

void vbl_raw_transmit(vbl_conn *conn)
{
    struct vbl_stream *stream = &conn->stream;
    struct vbl_path *path = conn->link->path;
    uint64_t before = stream->acked;
    struct walk walk;
    for (bool whole = true; whole && stream->queue.sent < stream->queue.end;) {
        walk_records(conn, MOST_PER_SEND, &walk);
        size_t taken = walk.count ? path->ops->send(path, walk.payload, walk.count) : 0;
        whole = taken == walk.size;
        if (!whole)
            walk_records(conn, taken, &walk);
        if (walk.mark)
            path->ops->shut(path);
        conn->raw_left = walk.left;
        vbl_sendq_advance(&stream->queue, walk.stream_bytes);
        vbl_stream_ack(stream, stream->queue.sent);
    }
    if (stream->acked != before && (conn->refused || conn->closing))
        vbl_schedule(conn->loop, &conn->turn);
}

bool vbl_raw_refill(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    struct vbl_inbox *inbox = &conn->stream.inbox;
    /* A failed path is read to its end, which is near: the sender must hear of the failure. */
    if (inbox->backlog >= VBL_MIN(conn->stream.window, MOST_UNREAD) && !link->path->error.code &&
        !link->path->doomed)
        return false;
    int got = vbl_link_recv(link);
    if (got < 0)
        vbl_conn_lose_link(conn);
    if (got || !link->path->eof || conn->raw_ended)
        return got > 0;
    conn->raw_ended = true;
    int code = vbl_inbox_feed_raw(inbox, &link->wire.in, VBL_RECORD_END);
    if (code)
        vbl_conn_garbled(conn, code);
    return true;
}
