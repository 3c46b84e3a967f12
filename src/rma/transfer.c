/* Our reads and writes. They start and finish in order, and hold back the messages that were sent
 * after them until they have started, from when the path keeps the order. */
#include <inttypes.h>
#include <stdlib.h>

#include "rma/rma.h"

#define QUEUED_MOST 1024U
#define SPARE_MOST 64U

struct item {
    struct vbl_list node;
    struct vbl_transfer wish;
    bool reads;
    uint64_t serial;
    uint64_t at;     /* where the stream ended when it was asked for */
    size_t started;  /* bytes, on this path */
    bool begun;      /* it is among the `started_count`, though it may still be `waiting` */
    size_t received; /* of a read, in packets */
    uint64_t cookie; /* of its last move */
    int status;
};

static const int errors[] = {
    [VBL_BAD_HANDLE] = -EBADF, [VBL_BAD_RANGE] = -ERANGE, [VBL_BAD_RIGHTS] = -EACCES};

static struct item *first(const struct vbl_list *list)
{
    return vbl_list_empty(list) ? NULL : CONTAINER_OF(list->next, struct item, node);
}

static void put(struct vbl_list *list, struct item *item)
{
    vbl_list_remove(&item->node);
    vbl_list_add(list, &item->node);
}

static int check(vbl_conn *conn, const struct vbl_transfer *wish, bool reads)
{
    if (!conn->may_send)
        return vbl_conn_refuse(conn, 0);
    const struct vbl_handle *handle = vbl_handle_find(conn->access, wish->handle);
    if (!handle)
        return vbl_fail_const(-EBADF, "the handle has been revoked, or was not granted on this "
                                      "connection");
    enum vbl_outcome outcome =
        vbl_allows(handle->size, handle->rights, reads ? VBL_REMOTE_READ : VBL_REMOTE_WRITE,
                   wish->remote, wish->size);
    if (outcome == VBL_BAD_RIGHTS)
        return VBL_FAIL(-EACCES, "the handle gives no right to %s", reads ? "read" : "write");
    if (outcome)
        return VBL_FAIL(-ERANGE,
                        "%zu bytes at offset %" PRIu64 " are outside the %" PRIu64
                        " that the handle covers",
                        wish->size, wish->remote, handle->size);
    if (conn->access->transfer_count == QUEUED_MOST)
        return vbl_fail_const(-EAGAIN,
                              "too many reads and writes are under way (wait for VBL_DONE)");
    return 0;
}

int vbl_transfer_add(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    int code = check(conn, transfer, reads);
    if (code)
        return code;
    struct vbl_access *access = conn->access;
    struct item *item = first(&access->spare);
    if (item)
        vbl_list_remove(&item->node);
    else if (!(item = malloc(sizeof *item)))
        return VBL_NO_MEMORY();
    *item = (struct item){.wish = *transfer,
                          .reads = reads,
                          .serial = ++access->transfers,
                          .at = conn->stream.queue.end};
    vbl_list_add(&access->waiting, &item->node);
    access->transfer_count++;
    transfer->region->users++;
    vbl_conn_transmit(conn, false);
    return 0;
}

/* ---- Finishing ---- */

static void finish(struct vbl_access *access, struct item *item, int status)
{
    vbl_conn *conn = access->conn;
    if (item->begun) {
        access->started_count--;
        access->started_reads -= item->reads;
    }
    if (!status)
        conn->counters.transfers++;
    if (!status && item->begun && access->started_direct)
        conn->counters.direct_bytes += item->wish.size;
    item->status = status;
    access->steps++;
    put(&access->done, item);
    vbl_schedule(conn->loop, &conn->turn);
}

static void finish_moves(struct vbl_access *access)
{
    uint64_t completed = access->conn->link->path->completed;
    for (struct item *item;
         access->started_direct && (item = first(&access->started)) && item->cookie <= completed;)
        finish(access, item, 0);
}

int vbl_transfers_hear_result(struct vbl_access *access, size_t payload)
{
    struct item *item = first(&access->started);
    if (!item || access->started_direct || vbl_access_is_sending(access, item) ||
        payload > (item->reads ? item->wish.size - item->received : 0))
        return -EPROTO;
    access->to = (uint8_t *)item->wish.local + item->received;
    item->received += payload;
    return 0;
}

int vbl_transfers_heard_result(struct vbl_access *access)
{
    struct item *item = first(&access->started);
    uint32_t outcome = access->note.word;
    if (!(access->note.flags & VBL_RMA_LAST))
        return 0;
    if (!outcome && item->reads && item->received < item->wish.size)
        return -EPROTO;
    finish(access, item, outcome < VBL_COUNT(errors) ? errors[outcome] : -EIO);
    return 0;
}

/* ---- Starting ---- */

static void count_as_begun(struct vbl_access *access, struct item *item, bool direct)
{
    if (item->begun)
        return;
    item->begun = true;
    access->started_count++;
    access->started_reads += item->reads;
    access->started_direct = direct;
}

static void forget_start(struct vbl_access *access, struct item *item)
{
    access->started_count -= item->begun;
    access->started_reads -= item->begun && item->reads;
    item->begun = false;
    item->started = item->received = 0;
}

/* Whether nothing that was started before this one is unfinished. */
static bool is_alone(const struct vbl_access *access, const struct item *item)
{
    return vbl_list_empty(&access->started) &&
           (!item->begun || !access->started_direct ||
            item->cookie <= access->conn->link->path->completed);
}

/* Returns 1 when the whole has started, 0 to wait, or an error if packets must do it. */
static int start_moves(struct vbl_access *access, struct item *item, struct vbl_handle *handle)
{
    const struct vbl_transfer *wish = &item->wish;
    struct vbl_path *path = access->conn->link->path;
    while (item->started < wish->size) {
        struct vbl_range rest = {wish->region, (uint8_t *)wish->local + item->started,
                                 wish->size - item->started};
        struct vbl_remote remote = {handle->remote.address + wish->remote + item->started,
                                    handle->remote.key};
        ssize_t size = path->direct->transfer(path, item->reads, rest, remote, access->cookies + 1);
        if (size < 0)
            return size == -EAGAIN ? 0 : (int)size;
        count_as_begun(access, item, true);
        item->cookie = handle->cookie = ++access->cookies;
        item->started += (size_t)size;
        access->steps++;
    }
    return 1;
}

/* Returns whether the whole has started. A write whose handle is `revoked` goes with no bytes: the
 * owner has to refuse it, since our next message may say that it is done. */
static bool say_next(struct vbl_access *access, struct item *item, bool revoked)
{
    const struct vbl_transfer *wish = &item->wish;
    if (revoked)
        item->started = wish->size;
    struct vbl_rma_header note = {.kind = VBL_RMA_READ,
                                  .flags = VBL_RMA_LAST,
                                  .handle = wish->handle,
                                  .offset = wish->remote + item->started,
                                  .size = wish->size};
    struct vbl_span payload = {0};
    if (!item->reads) {
        payload = (struct vbl_span){(uint8_t *)wish->local + item->started,
                                    VBL_MIN(wish->size - item->started, VBL_PAYLOAD_MAX)};
        item->started += payload.size;
        note.kind = VBL_RMA_WRITE;
        note.flags = item->started == wish->size ? VBL_RMA_LAST : 0;
        note.size = item->serial;
    }
    vbl_wire_start_rma(&access->conn->link->wire, &note, payload);
    access->source = item;
    access->steps++;
    count_as_begun(access, item, false);
    return note.flags == VBL_RMA_LAST;
}

/* Returns whether the transfer has left `waiting`. Moves and packets are not under way together,
 * and a write waits for earlier reads, because nothing else would keep their order. */
static bool start(struct vbl_access *access, struct item *item, bool may_say)
{
    bool in_packets = item->begun && !access->started_direct;
    struct vbl_handle *handle = vbl_handle_find(access, item->wish.handle);
    if (!handle && item->reads) {
        if (!is_alone(access, item))
            return false;
        finish(access, item, -EBADF);
        return true;
    }
    if (!item->reads && access->started_reads)
        return false;
    if (!in_packets && handle && handle->direct && item->wish.size) {
        if (access->started_count && !access->started_direct)
            return false;
        int result = start_moves(access, item, handle);
        if (result > 0)
            put(&access->started, item);
        if (result >= 0)
            return result;
    }
    if (!in_packets && access->started_direct) {
        if (!is_alone(access, item))
            return false;
        forget_start(access, item);
    }
    if (!may_say || !vbl_access_may_say(access) ||
        (!in_packets && access->started_count == VBL_REQUESTS_MAX) ||
        !say_next(access, item, !handle))
        return false;
    put(&access->started, item);
    return true;
}

uint64_t vbl_transfers_start(struct vbl_access *access, bool may_say)
{
    struct item *item;
    do {
        finish_moves(access);
        item = first(&access->waiting);
    } while (item && access->heard_ready && !access->conn->stream.inbox.closed &&
             start(access, item, may_say));
    return item ? item->at : UINT64_MAX;
}

/* ---- Changing path ---- */

void vbl_transfers_leave(struct vbl_access *access)
{
    finish_moves(access);
    VBL_EACH (item, struct item, &access->waiting, node)
        put(&access->started, item);
    VBL_EACH (item, struct item, &access->started, node) {
        forget_start(access, item);
        put(&access->waiting, item);
    }
}

/* A write that a later message has followed to the peer must not be repeated: the peer may have
 * put the memory to other use. It landed, unless the peer refused it. */
void vbl_transfers_hear_ready(struct vbl_access *access)
{
    uint64_t received = access->note.offset, last_refused = access->note.size;
    struct item *last = NULL;
    VBL_EACH (item, struct item, &access->waiting, node) {
        last = !item->reads && item->at < received ? item : last;
    }
    for (struct item *item = NULL; item != last;) {
        item = first(&access->waiting);
        bool landed = item->serial > last_refused || vbl_handle_find(access, item->wish.handle);
        finish(access, item, item->reads ? -EIO : landed ? 0 : -EBADF);
    }
}

void vbl_transfers_end(struct vbl_access *access, int status)
{
    for (struct item *item; (item = first(&access->waiting));)
        finish(access, item, status);
}

bool vbl_transfers_raise(struct vbl_access *access)
{
    struct item *item = first(&access->done);
    if (!item)
        return false;
    struct vbl_event *event = vbl_conn_emit(access->conn, VBL_DONE);
    event->status = item->status;
    event->data = item->wish.token;
    item->wish.region->users--;
    vbl_list_remove(&item->node);
    if (--access->transfer_count < SPARE_MOST)
        vbl_list_add(&access->spare, &item->node);
    else
        free(item);
    return true;
}

void vbl_transfers_free(struct vbl_access *access)
{
    VBL_EACH (item, struct item, &access->spare, node)
        free(item);
}
