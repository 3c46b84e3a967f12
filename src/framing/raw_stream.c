/* Plain TCP. Messages leave back to back, and count as acknowledged once the kernel has them. */
#include "framing/raw.h"

#define MAX_PER_SEND VBL_MIB

struct walk {
    size_t left; /* So much of the current message is left. */
    size_t stream_bytes;
    uint32_t mark; /* It stopped after this mark. */
    struct iovec payload[VBL_OUTPUT_PARTS];
    size_t count, size;
};

/* Goes over the unsent records, until `max` bytes of payload or a mark. The queue keeps a
 * record's word in one piece. */
static void walk_records(const vbl_conn *conn, size_t max, struct walk *walk)
{
    struct iovec parts[VBL_OUTPUT_PARTS];
    size_t size = SIZE_MAX;
    size_t count = vbl_sendq_gather(&conn->stream.queue, parts, VBL_COUNT(parts), &size);
    walk->left = conn->framer.left;
    walk->stream_bytes = walk->count = walk->size = walk->mark = 0;
    for (size_t i = 0; i < count; i++) {
        for (struct vbl_span bytes = {parts[i].iov_base, parts[i].iov_len}; bytes.size;) {
            size_t step = VBL_MIN(VBL_MIN(bytes.size, walk->left), max - walk->size);
            if (walk->mark || (walk->left && (!step || walk->count == VBL_COUNT(walk->payload))))
                return;
            if (walk->left) {
                walk->payload[walk->count++] = (struct iovec){(void *)bytes.data, step};
                walk->size += step;
                walk->left -= step;
            } else {
                uint32_t word = vbl_get32(bytes.data);
                walk->mark = word > VBL_MESSAGE_MAX ? word : 0;
                walk->left = walk->mark ? 0 : word;
                step = VBL_RECORD_HEAD;
            }
            vbl_span_skip(&bytes, step);
            walk->stream_bytes += step;
        }
    }
}

static void transmit(vbl_conn *conn, bool ack)
{
    (void)ack;
    struct vbl_stream *stream = &conn->stream;
    struct vbl_path *path = conn->links.active->path;

    struct walk walk;
    for (bool whole = true; whole && stream->queue.sent < stream->queue.end;) {
        walk_records(conn, MAX_PER_SEND, &walk);
        size_t taken = walk.count ? path->ops->send(path, walk.payload, walk.count) : 0;
        whole = taken == walk.size;
        if (!whole)
            walk_records(conn, taken, &walk);
        if (walk.mark)
            path->ops->shut(path);
        conn->framer.left = walk.left;
        vbl_sendq_advance(&stream->queue, walk.stream_bytes);
        vbl_raw_acknowledge(conn, stream->queue.sent);
    }
}

static bool read_link(vbl_conn *conn)
{
    if (vbl_raw_is_full(conn))
        return false;
    int got = vbl_raw_take(conn, vbl_link_recv(conn->links.active));
    if (got < 0)
        vbl_failover_on_link_error(conn);
    return got > 0;
}

/* After an error the path is reset, so that the peer does not take the stream for a whole one. */
static void finish(vbl_conn *conn, enum vbl_bye reason)
{
    (void)reason;
    if (!conn->life.error.code)
        vbl_path_drain(conn->links.active->path);
}

const struct vbl_framing vbl_raw_stream_framing = {
    VBL_RAW_FRAMING,
    .rules = {.rdma_retries = 7,
              .rdma_recv_depth = 64,
              .min_recv_depth = 2,
              .max_message = 64 * VBL_MIB},
    .transmit = transmit,
    .read = read_link,
    .finish = finish,
};
