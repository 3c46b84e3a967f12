/* Raw RDMA. Each record becomes one work request, and its completion acknowledges it. */
#include <stdlib.h>

#include "framing/raw.h"
#include "listen/listener.h"

/* ---- The streams ---- */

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
    uint64_t completed = conn->links.active->path->completed;
    vbl_raw_acknowledge(conn,
                        completed == conn->framer.posted ? conn->stream.queue.sent : completed);
}

/* The mark stays in the queue, and so unacknowledged, until the path has done with the close. */
static bool post_close(vbl_conn *conn)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    struct vbl_path *path = conn->links.active->path;
    if (conn->settings.options.stream && !vbl_conn_is_shut(conn) &&
        conn->framer.posted <= queue->sent) {
        if (!path->ops->messages->room(path, 0))
            return false;
        conn->framer.posted = queue->sent + VBL_RECORD_HEAD;
        path->ops->messages->post(path, &(struct vbl_work){.kind = VBL_WORK_MESSAGE},
                                  conn->framer.posted);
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
        path->ops->messages->post(path, &work, conn->framer.posted = queue->sent);
    return true;
}

static void transmit(vbl_conn *conn, bool ack)
{
    (void)ack;
    while (conn->stream.queue.sent < conn->stream.queue.end && post_record(conn))
        ;
    take_completions(conn);
}

static bool read_link(vbl_conn *conn)
{
    if (vbl_raw_is_full(conn))
        return false;
    int got = vbl_link_recv(conn->links.active);
    take_completions(conn);
    if ((got = vbl_raw_take(conn, got)) >= 0)
        return got;
    /* A close is a hang-up. The path has another error for one that it knows was no close. */
    bool closed = got == -ECONNRESET && (conn->framer.eof || !conn->settings.options.stream);
    vbl_failover_on_link_error(conn);
    if (closed)
        vbl_raw_feed(conn, VBL_RECORD_CLOSE);
    return closed;
}

/* ---- The program's calls ---- */

/* Returns NULL, as a failed call, unless the connection is on raw RDMA. */
static struct vbl_path *path_of(const vbl_conn *conn, int *code)
{
    bool ours = conn->framing == &vbl_raw_rdma_framing;
    *code = 0;
    if (ours && conn->links.active && conn->links.active->path->has_device)
        return conn->links.active->path;
    *code = ours && vbl_conn_has_ended(conn) ? vbl_fail_const(-EPIPE, "the connection has ended")
                                             : vbl_fail_const(-ENOTSUP, VBL_NEEDS_RAW_RDMA);
    return NULL;
}

int vbl_resize_receives(vbl_conn *conn, size_t size, int depth)
{
    int code;
    bool asks = conn->life.state == VBL_CONN_REQUESTED && conn->framing == &vbl_raw_rdma_framing;
    struct vbl_path *path = asks ? vbl_accepted_of(conn)->first->path : path_of(conn, &code);
    if (!path)
        return code;
    if (!size || size > VBL_MESSAGE_MAX || depth < 1)
        return vbl_fail_const(-EINVAL, "it takes at least one receive, of 1 byte to 1 GiB");
    struct vbl_error error;
    code = path->ops->messages->resize(path, size, (unsigned)depth, &error);
    return code ? VBL_FAIL(code, "%s", error.text) : 0;
}

int vbl_region_key(vbl_conn *conn, vbl_region *region, uint32_t *key)
{
    int code;
    struct vbl_path *path = path_of(conn, &code);
    if (!path)
        return code;
    if (!region || region->loop != conn->loop)
        return vbl_fail_const(-EINVAL, "the region is not one of this loop");
    uint32_t local_key;
    return path->ops->messages->pin(path, region, &local_key, key, vbl_thread_error());
}

static int start_transfer(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    int code;
    struct vbl_path *path = path_of(conn, &code);
    if (!path)
        return code;
    if (reads && !path->may_read)
        return vbl_fail_const(-EINVAL,
                              "the connection was made with no READs (it takes an rdma_read_depth "
                              "here, and a responder depth at the peer)");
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
        transfer->region->users++;
    return code;
}

static void on_work_done(struct vbl_event *event)
{
    struct vbl_work *work = (struct vbl_work *)event->data;
    work->transfer.region->users--;
    event->data = work->transfer.token;
    free(work);
}

/* It has no `finish`: a queue pair goes at once, since it may have work in the program's memory. */
const struct vbl_framing vbl_raw_rdma_framing = {
    VBL_RAW_FRAMING,
    /* Soft-RoCE takes 7 retries for endless, and nothing else tells a busy sender of a dead peer.
     */
    .rules = {.rdma_retries = 6, .rdma_recv_depth = 32, .min_recv_depth = 1},
    .eof_needs_streams = true,
    .transmit = transmit,
    .read = read_link,
    .transfer = start_transfer,
    .on_work_done = on_work_done,
};
