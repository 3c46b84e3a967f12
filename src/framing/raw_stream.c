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
                walk->mark = word > VBL_MESSAGE_MAX ? word : 0;
                walk->left = walk->mark ? 0 : word;
                step = VBL_RECORD_HEAD;
            }
            vbl_span_skip(&bytes, step);
            walk->stream_bytes += step;
        }
    }
}

static void acknowledge(vbl_conn *conn, uint64_t acked)
{
    if (acked <= conn->stream.acked)
        return;
    vbl_stream_ack(&conn->stream, acked);
    if (conn->refused || conn->closing)
        vbl_schedule(conn->loop, &conn->turn);
}

void vbl_raw_transmit(vbl_conn *conn)
{
    struct vbl_stream *stream = &conn->stream;
    struct vbl_path *path = conn->link->path;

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
        acknowledge(conn, stream->queue.sent);
    }
}

/* ---- Raw RDMA: a work request for each record ---- */

static void take_unsent(struct vbl_sendq *queue, uint8_t *to, size_t size)
{
    while (size) {
        struct iovec part;
        size_t step = size;
        vbl_sendq_gather(queue, &part, 1, &step);
        memcpy(to, part.iov_base, step);
        vbl_sendq_advance(queue, step);
        to += step;
        size -= step;
    }
}

static void take_completions(vbl_conn *conn)
{
    /* Marks that posted nothing count as done with the work before them. */
    uint64_t completed = conn->link->path->completed;
    acknowledge(conn, completed == conn->raw_posted ? conn->stream.queue.sent : completed);
}

/* The mark stays in the queue, and so unacknowledged, until the path has done with the close. */
static bool post_close(vbl_conn *conn)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    struct vbl_path *path = conn->link->path;
    if (conn->settings.options.stream && !conn->shut && conn->raw_posted <= queue->sent) {
        if (!path->ops->messages->room(path, 0))
            return false;
        conn->raw_posted = queue->sent + VBL_RECORD_HEAD;
        path->ops->messages->post(path, &(struct vbl_work){.kind = VBL_WORK_MESSAGE},
                                  conn->raw_posted);
    }
    path->ops->shut(path);
    if (!path->ops->drained(path))
        return false;
    vbl_sendq_advance(queue, VBL_RECORD_HEAD);
    return true;
}

static bool post_record(vbl_conn *conn)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    struct vbl_path *path = conn->link->path;
    struct iovec part;
    vbl_sendq_gather(queue, &part, 1, &(size_t){VBL_RECORD_HEAD});
    uint32_t word = vbl_get32(part.iov_base);
    if (word == VBL_RECORD_CLOSE)
        return post_close(conn);
    struct vbl_work work = {.kind = VBL_WORK_MESSAGE, .size = word <= VBL_MESSAGE_MAX ? word : 0};
    /* In a stream an empty SEND is the end, so it stands for that mark and for nothing else. */
    bool stream = conn->settings.options.stream;
    bool posts = word == VBL_RECORD_END ? stream : word || !stream;
    uint8_t *room = posts ? path->ops->messages->room(path, work.size) : NULL;
    if (posts && !room)
        return false;
    vbl_sendq_advance(queue, VBL_RECORD_HEAD);
    if (word == VBL_RECORD_WORK)
        take_unsent(queue, (uint8_t *)&work, sizeof work);
    else if (posts)
        take_unsent(queue, room, work.size);
    if (posts)
        path->ops->messages->post(path, &work, conn->raw_posted = queue->sent);
    return true;
}

void vbl_raw_post(vbl_conn *conn)
{
    while (conn->stream.queue.sent < conn->stream.queue.end && post_record(conn))
        ;
    take_completions(conn);
}

/* ---- Receiving ---- */

static void feed(vbl_conn *conn, uint32_t mark)
{
    int code = vbl_inbox_feed_raw(&conn->stream.inbox,
                                  &(struct vbl_span){conn->stream.inbox.word, 0}, mark);
    if (code)
        vbl_conn_garbled(conn, code);
}

bool vbl_raw_refill(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    struct vbl_path *path = link->path;
    bool stream = conn->settings.options.stream;
    /* A failed path is read to its end, which is near: the sender must hear of the failure. */
    if (conn->stream.inbox.backlog >= VBL_MIN(conn->stream.window, MOST_UNREAD) &&
        !path->error.code && !path->failing)
        return false;
    int got = vbl_link_recv(link);
    bool empty = got > 0 && !link->wire.in.size;
    if (path->ops->messages)
        take_completions(conn);
    if (conn->raw_ended) {
        link->wire.in.size = 0;
    } else if (path->eof || (empty && stream)) {
        conn->raw_ended = true;
        feed(conn, VBL_RECORD_END);
        return true;
    } else if (empty) {
        feed(conn, 0);
    }
    if (got >= 0)
        return got;
    /* On RDMA a close is a hang-up. The path has another error for one that it knows was none. */
    bool closed = path->ops->messages && got == -ECONNRESET && (conn->raw_ended || !stream);
    vbl_conn_lose_link(conn);
    if (closed)
        feed(conn, VBL_RECORD_CLOSE);
    return closed;
}
