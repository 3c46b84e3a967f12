/* The two raw framings. A connection to a peer that is not verbline has the same queue and inbox as
 * any other, but the records' words stay on our side, and the path's own flow control stands in for
 * credit. It has no handshake beyond the path's.
 *
 * Of the library's promises, these are weaker on a raw path:
 *  - Acknowledged means that the peer's device has the bytes (RoCE, InfiniBand), or only that our
 *    kernel does (TCP, Soft-iWARP). A successful close says no more than that.
 *  - There is one path, and nothing is resumed. With no hello there is no key, encryption,
 *    peer_node, agreed max_message or VBL_LARGE.
 *  - A peer that is not verbline has no credit. TCP's window or RNR retry holds it back, and iWARP
 *    has neither. Our own memory stays bounded.
 *  - With fewer than 7 RNR retries, a busy peer is taken for dead.
 *  - A peer can read or change whatever the regions' rights allow.
 * The others hold as on any path. */
#include <stdlib.h>

#include "dial/dialler.h"
#include "framing/framing.h"
#include "listen/listener.h"

#define MAX_UNREAD (256 * VBL_KIB)
#define MAX_PER_SEND VBL_MIB

/* ---- Connecting ---- */

static int dial(struct vbl_candidate *candidate, struct vbl_link *link)
{
    int ready = vbl_attempt_ready(candidate, link);
    vbl_events_keep_data(candidate->dialler->conn, link->path->private_data);
    if (ready > 0)
        vbl_dial_use(candidate, link, &(struct vbl_control){0});
    return VBL_MIN(ready, 0);
}

static void serve(vbl_listener *listener, struct vbl_link *link)
{
    struct vbl_path *path = link->path;
    if (path->state == VBL_PATH_CONNECTING && !path->error.code)
        return;
    vbl_pending_remove(link);
    vbl_link_set_task(link, NULL);
    const char *fault = path->error.code ? path->error.text : NULL;
    fault = link->short_of_fds ? VBL_NO_DESCRIPTORS : fault;
    bool welcome = !fault && !listener->closed && !vbl_listener_is_full(listener);
    vbl_conn *conn = welcome ? vbl_accepted_new(listener, link, path->private_data) : NULL;
    if (conn)
        vbl_events_raise_request(conn, (struct vbl_event_filter){0});
    else
        vbl_pending_drop(link, fault ? fault : "a raw connection was turned away");
}

static void accept_request(vbl_conn *conn, struct vbl_link *link, struct vbl_span data)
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

static void refuse(struct vbl_link *link, const struct vbl_control *bye)
{
    if (link->path->state == VBL_PATH_REQUESTED)
        link->path->ops->answer(link->path, false, bye->data);
    vbl_link_close(link);
}

/* ---- The streams ---- */

static void init(vbl_conn *conn)
{
    vbl_stream_start(&conn->stream, conn->settings.options.window, VBL_MESSAGE_MAX);
}

static void on_ack(vbl_conn *conn, uint64_t acked)
{
    if (acked <= conn->stream.acked)
        return;
    vbl_stream_on_ack(&conn->stream, acked);
    if (conn->send.refused || vbl_conn_is_closing(conn))
        vbl_conn_schedule(conn);
}

static int parse(vbl_conn *conn)
{
    return vbl_inbox_feed_raw(&conn->stream.inbox, &conn->links.active->wire.in, 0);
}

/* Gives the inbox a mark, or an empty message for 0. */
static void feed(vbl_conn *conn, uint32_t mark)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    int code = vbl_inbox_feed_raw(inbox, &(struct vbl_span){inbox->word, 0}, mark);
    if (code)
        vbl_rx_fail(conn, code);
}

static void take_completions(vbl_conn *conn)
{
    /* Marks that posted nothing count as done with the work before them. */
    uint64_t completed = conn->links.active->path->completed;
    on_ack(conn, completed == conn->framing_state.posted ? conn->stream.queue.sent : completed);
}

static bool read_link(vbl_conn *conn)
{
    struct vbl_link *link = conn->links.active;
    bool rdma = conn->framing == &vbl_raw_rdma_framing, stream = conn->settings.options.stream;
    /* A failed path is read to its end, which is near, because the sender must hear of that. */
    if (conn->stream.inbox.backlog >= VBL_MIN(conn->stream.window, MAX_UNREAD) &&
        !link->path->error.code && !link->path->error_pending)
        return false;
    int got = vbl_link_recv(link);
    if (rdma)
        take_completions(conn);
    bool empty = got > 0 && !link->wire.in.size;
    if (conn->framing_state.eof) {
        link->wire.in.size = 0;
    } else if (link->path->half_closed || empty) {
        conn->framing_state.eof = link->path->half_closed || stream;
        feed(conn, conn->framing_state.eof ? VBL_RECORD_END : 0);
        return true;
    }
    if (got >= 0)
        return got;
    /* On RDMA a close is a hang-up. The path has another error for one known to be no close. */
    bool closed = rdma && got == -ECONNRESET && (conn->framing_state.eof || !stream);
    vbl_failover_on_link_error(conn);
    if (closed)
        feed(conn, VBL_RECORD_CLOSE);
    return closed;
}

#define RAW_FRAMING                                                                                \
    .always_transmits = true, .dial = dial, .serve = serve, .accept = accept_request,              \
    .refuse = refuse, .init = init, .read = read_link, .parse = parse

/* ---- On TCP, messages leave back to back, and are acknowledged once the kernel has them ---- */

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
    struct vbl_output output;
    vbl_output_clear(&output);
    vbl_sendq_gather(&conn->stream.queue, SIZE_MAX, &output);
    const struct iovec *parts = output.parts;
    walk->left = conn->framing_state.left;
    walk->stream_bytes = walk->count = walk->size = walk->mark = 0;
    for (size_t i = 0; i < output.count; i++) {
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

static void transmit_bytes(vbl_conn *conn, bool ack)
{
    (void)ack;
    struct vbl_sendq *queue = &conn->stream.queue;
    struct vbl_path *path = conn->links.active->path;
    struct walk walk;
    for (bool whole = true; whole && queue->sent < queue->end;) {
        walk_records(conn, MAX_PER_SEND, &walk);
        size_t taken = walk.count ? path->ops->send(path, walk.payload, walk.count) : 0;
        whole = taken == walk.size;
        if (!whole)
            walk_records(conn, taken, &walk);
        if (walk.mark)
            path->ops->shut(path);
        conn->framing_state.left = walk.left;
        vbl_sendq_advance(queue, walk.stream_bytes);
        on_ack(conn, queue->sent);
    }
}

/* After an error the path is reset, so that the peer does not take the stream for a whole one. */
static void finish(vbl_conn *conn, enum vbl_bye reason)
{
    (void)reason;
    if (!conn->status.error.code)
        vbl_path_drain(conn->links.active->path);
}

const struct vbl_framing vbl_raw_stream_framing = {
    RAW_FRAMING,
    .rules = {.rdma_retries = 7, .min_recv_depth = 2, .max_message = 64 * VBL_MIB},
    .transmit = transmit_bytes,
    .finish = finish,
};

/* ---- On RDMA, each record becomes one work request, and its completion acknowledges it ---- */

static void take_unsent(struct vbl_sendq *queue, uint8_t *to, size_t size)
{
    while (size) {
        struct vbl_span unsent = vbl_sendq_peek(queue);
        size_t step = VBL_MIN(size, unsent.size);
        memcpy(to, unsent.data, step);
        vbl_sendq_advance(queue, step);
        to += step;
        size -= step;
    }
}

/* The mark stays in the queue, and so unacknowledged, until the path has done with the close. */
static bool post_close(vbl_conn *conn, struct vbl_sendq *queue, struct vbl_path *path)
{
    if (conn->settings.options.stream && !vbl_conn_has_queued_end(conn) &&
        conn->framing_state.posted <= queue->sent) {
        if (!path->ops->messages->room(path, 0))
            return false;
        conn->framing_state.posted = queue->sent + VBL_RECORD_HEAD;
        path->ops->messages->post(path, &(struct vbl_work){.kind = VBL_WORK_MESSAGE},
                                  conn->framing_state.posted);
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
    struct vbl_path *path = conn->links.active->path;
    uint32_t word = vbl_get32(vbl_sendq_peek(queue).data);
    if (word == VBL_RECORD_CLOSE)
        return post_close(conn, queue, path);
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
        path->ops->messages->post(path, &work, conn->framing_state.posted = queue->sent);
    return true;
}

static void transmit_records(vbl_conn *conn, bool ack)
{
    (void)ack;
    while (conn->stream.queue.sent < conn->stream.queue.end && post_record(conn))
        ;
    take_completions(conn);
}

/* ---- The program's calls on raw RDMA ---- */

/* Fails as a public call does, unless the connection is on raw RDMA. */
static int check_path(const vbl_conn *conn)
{
    bool ours = conn->framing == &vbl_raw_rdma_framing;
    if (ours && conn->links.active && conn->links.active->path->has_device)
        return 0;
    return ours && vbl_conn_has_ended(conn) ? vbl_fail_const(-EPIPE, "the connection has ended")
                                            : vbl_fail_const(-ENOTSUP, VBL_NEEDS_RAW_RDMA);
}

int vbl_resize_receives(vbl_conn *conn, size_t size, int depth)
{
    VBL_ENTER(conn->loop);
    bool asks = conn->status.state == VBL_CONN_REQUESTED && conn->framing == &vbl_raw_rdma_framing;
    int code = asks ? 0 : check_path(conn);
    if (code)
        return code;
    struct vbl_path *path = (asks ? vbl_accepted_of(conn)->first : conn->links.active)->path;
    if (!size || size > VBL_MESSAGE_MAX || depth < 1)
        return vbl_fail_const(-EINVAL, "it takes at least one receive, of 1 byte to 1 GiB");
    return path->ops->messages->resize(path, size, (unsigned)depth, vbl_thread_error());
}

int vbl_region_key(vbl_conn *conn, vbl_region *region, uint32_t *key)
{
    VBL_ENTER(conn->loop);
    int code = check_path(conn);
    if (code)
        return code;
    struct vbl_path *path = conn->links.active->path;
    if ((code = vbl_region_check(region, region ? region->memory : NULL, 0)))
        return code;
    uint32_t local_key;
    return path->ops->messages->pin(path, region, &local_key, key, vbl_thread_error());
}

/* Transfers are queued in order with the sends. A message that follows a WRITE arrives after its
 * bytes, and a message or WRITE that follows a READ leaves once the READ is over. On iWARP a WRITE
 * is done once it has left, so its VBL_DONE may have status 0 even if the peer refuses it.
 *
 * Only RDMA-CM tells whether the peer answers READs. Nothing does on rdma-oob+raw://, or when an
 * iWARP card dials a peer that is not verbline, so there the protocol must know. A listener on
 * irdma or erdma is not told such a dialler's depth either, and its rdma_read_depth must not exceed
 * it. */
static int start_transfer(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    int code = check_path(conn);
    if (code)
        return code;
    struct vbl_path *path = conn->links.active->path;
    if (reads && !path->may_read)
        return vbl_fail_const(-EINVAL, "the connection was made with no READs (it takes an "
                                       "rdma_read_depth here, and a responder depth at the peer)");
    if (transfer->handle > UINT32_MAX)
        return vbl_fail_const(-EINVAL, "on raw RDMA the handle is the peer's key, of 32 bits");
    uint32_t local_key, key;
    code = path->ops->messages->pin(path, transfer->region, &local_key, &key, vbl_thread_error());
    if (code)
        return code;

    struct vbl_work *work = malloc(sizeof *work);
    if (!work)
        return VBL_NO_MEMORY();
    *work = (struct vbl_work){reads ? VBL_WORK_READ : VBL_WORK_WRITE, local_key, transfer->size,
                              *transfer};
    code = vbl_send_work(conn, work);
    if (code)
        free(work);
    else
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the queue has it. */
        vbl_region_get(transfer->region);
    return code;
}

static void on_work_done(struct vbl_event *event)
{
    struct vbl_work *work = (struct vbl_work *)event->data;
    vbl_region_put(work->transfer.region);
    event->data = work->transfer.token;
    free(work);
}

/* It has no `finish`: a queue pair goes at once, since it may have work in the program's memory. */
const struct vbl_framing vbl_raw_rdma_framing = {
    RAW_FRAMING,
    /* Soft-RoCE takes 7 retries for endless, and only they show a busy sender a dead peer. */
    .rules = {.rdma_retries = 6,
              .rdma_read_depth = 1,
              .rdma_send_depth = 64,
              .rdma_recv_depth = 32,
              .min_recv_depth = 1},
    .eof_needs_streams = true,
    .transmit = transmit_records,
    .transfer = start_transfer,
    .on_work_done = on_work_done,
};
