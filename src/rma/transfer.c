/* Our reads and writes. They start and finish in order, and hold back the messages that were sent
 * after them until they have started. From then on the path keeps the order. */
#include <inttypes.h>

#include "rma/rma.h"

#define MAX_QUEUED 1024U
#define MAX_SPARE 64U

static const int errors[] = {
    [VBL_BAD_HANDLE] = -EBADF, [VBL_BAD_RANGE] = -ERANGE, [VBL_BAD_RIGHTS] = -EACCES};

int vbl_transfer_add(struct vbl_rma *rma, const struct vbl_transfer *request, bool reads)
{
    const struct vbl_handle *handle = vbl_handle_find(rma, request->handle);
    if (!handle)
        return vbl_fail_const(-EBADF, "the handle has been revoked, or was not granted on this "
                                      "connection");
    enum vbl_outcome outcome =
        vbl_allows(handle->size, handle->rights, reads ? VBL_REMOTE_READ : VBL_REMOTE_WRITE,
                   request->remote, request->size);
    if (outcome == VBL_BAD_RIGHTS)
        return VBL_FAIL(-EACCES, "the handle gives no right to %s", reads ? "read" : "write");
    if (outcome)
        return VBL_FAIL(-ERANGE,
                        "%zu bytes at offset %" PRIu64 " are outside the %" PRIu64
                        " that the handle covers",
                        request->size, request->remote, handle->size);
    if (rma->transfer_count == MAX_QUEUED)
        return vbl_fail_const(-EAGAIN,
                              "too many reads and writes are under way (wait for VBL_DONE)");

    struct vbl_rma_op *item = VBL_POP(struct vbl_rma_op, &rma->spare, node);
    if (!item && !(item = malloc(sizeof *item)))
        return VBL_NO_MEMORY();
    *item = (struct vbl_rma_op){.request = *request,
                                .reads = reads,
                                .serial = ++rma->transfers,
                                .at = rma->stream->queue.end};
    vbl_list_add(&rma->waiting, &item->node);
    rma->transfer_count++;
    request->region->users++;
    return 0;
}

/* ---- Finishing ---- */

static void forget_start(struct vbl_rma *rma, struct vbl_rma_op *item)
{
    rma->started_count -= item->begun;
    rma->started_reads -= item->begun && item->reads;
    item->begun = false;
    item->started = item->received = 0;
}

static void finish(struct vbl_rma *rma, struct vbl_rma_op *item, int status)
{
    if (!status)
        rma->counters->transfers++;
    if (!status && item->begun && rma->started_direct)
        rma->counters->direct_bytes += item->request.size;
    forget_start(rma, item);
    item->status = status;
    rma->progress++;
    vbl_list_move(&rma->done, &item->node);
    vbl_schedule(rma->loop, rma->task);
}

static void finish_direct(struct vbl_rma *rma)
{
    VBL_EACH (item, struct vbl_rma_op, &rma->started, node) {
        if (!rma->started_direct || item->cookie > rma->link->path->completed)
            return;
        finish(rma, item, 0);
    }
}

int vbl_transfers_on_result(struct vbl_rma *rma)
{
    struct vbl_rma_op *item = VBL_FIRST(struct vbl_rma_op, &rma->started, node);
    size_t payload = rma->link->wire.in_body;
    if (!item || rma->started_direct || vbl_rma_is_sending(rma, item) ||
        payload > (item->reads ? item->request.size - item->received : 0))
        return -EPROTO;
    rma->to = (uint8_t *)item->request.local + item->received;
    item->received += payload;
    return 0;
}

int vbl_transfers_end_result(struct vbl_rma *rma)
{
    struct vbl_rma_op *item = VBL_FIRST(struct vbl_rma_op, &rma->started, node);
    uint32_t outcome = rma->header.word;
    if (!(rma->header.flags & VBL_RMA_LAST))
        return 0;
    if (!outcome && item->reads && item->received < item->request.size)
        return -EPROTO;
    finish(rma, item, outcome < VBL_COUNT(errors) ? errors[outcome] : -EIO);
    return 0;
}

/* ---- Starting ---- */

static void count_as_begun(struct vbl_rma *rma, struct vbl_rma_op *item, bool direct)
{
    if (item->begun)
        return;
    item->begun = true;
    rma->started_count++;
    rma->started_reads += item->reads;
    rma->started_direct = direct;
}

/* Returns whether nothing that was started before this one is unfinished. */
static bool is_alone(const struct vbl_rma *rma, const struct vbl_rma_op *item)
{
    return vbl_list_empty(&rma->started) &&
           (!item->begun || !rma->started_direct || item->cookie <= rma->link->path->completed);
}

/* Returns 1 when the whole has started, 0 to wait, or an error if packets must do it. */
static int start_direct(struct vbl_rma *rma, struct vbl_rma_op *item, struct vbl_handle *handle)
{
    const struct vbl_transfer *request = &item->request;
    struct vbl_path *path = rma->link->path;
    while (item->started < request->size) {
        struct vbl_range rest = {request->region, (uint8_t *)request->local + item->started,
                                 request->size - item->started};
        struct vbl_remote remote = {handle->remote.address + request->remote + item->started,
                                    handle->remote.key};
        ssize_t size = path->direct->transfer(path, item->reads, rest, remote, rma->cookies + 1);
        if (size < 0)
            return size == -EAGAIN ? 0 : (int)size;
        count_as_begun(rma, item, true);
        item->cookie = handle->cookie = ++rma->cookies;
        item->started += (size_t)size;
        rma->progress++;
    }
    return 1;
}

/* Returns whether the whole has started. A write whose handle is `revoked` goes with no bytes: the
 * owner has to refuse it, since our next message may say that it is done. */
static bool send_next(struct vbl_rma *rma, struct vbl_rma_op *item, bool revoked)
{
    const struct vbl_transfer *request = &item->request;
    if (revoked)
        item->started = request->size;
    struct vbl_rma_header header = {.kind = VBL_RMA_READ,
                                    .flags = VBL_RMA_LAST,
                                    .handle = request->handle,
                                    .offset = request->remote + item->started,
                                    .size = request->size};
    struct vbl_span payload = {0};
    if (!item->reads) {
        payload = (struct vbl_span){(uint8_t *)request->local + item->started,
                                    VBL_MIN(request->size - item->started, VBL_PAYLOAD_MAX)};
        item->started += payload.size;
        header.kind = VBL_RMA_WRITE;
        header.flags = item->started == request->size ? VBL_RMA_LAST : 0;
        header.size = item->serial;
    }
    vbl_wire_start_rma(&rma->link->wire, &header, payload);
    rma->source = item;
    rma->progress++;
    count_as_begun(rma, item, false);
    return header.flags == VBL_RMA_LAST;
}

/* Returns whether the transfer has left `waiting`. Direct transfers and packets are not under way
 * together, and a write waits for earlier reads, because nothing else would keep their order. */
static bool start(struct vbl_rma *rma, struct vbl_rma_op *item, bool may_send)
{
    bool in_packets = item->begun && !rma->started_direct;
    struct vbl_handle *handle = vbl_handle_find(rma, item->request.handle);
    if (!handle && item->reads) {
        if (!is_alone(rma, item))
            return false;
        finish(rma, item, -EBADF);
        return true;
    }
    if (!item->reads && rma->started_reads)
        return false;
    if (!in_packets && handle && handle->direct && item->request.size) {
        if (rma->started_count && !rma->started_direct)
            return false;
        int result = start_direct(rma, item, handle);
        if (result > 0)
            vbl_list_move(&rma->started, &item->node);
        if (result >= 0)
            return result;
    }
    if (!in_packets && rma->started_direct) {
        if (!is_alone(rma, item))
            return false;
        forget_start(rma, item);
    }
    if (!may_send || !vbl_rma_wire_is_free(rma) ||
        (!in_packets && rma->started_count == VBL_REQUESTS_MAX) || !send_next(rma, item, !handle))
        return false;
    vbl_list_move(&rma->started, &item->node);
    return true;
}

uint64_t vbl_transfers_start(struct vbl_rma *rma, bool may_send)
{
    struct vbl_rma_op *item;
    do {
        finish_direct(rma);
        item = VBL_FIRST(struct vbl_rma_op, &rma->waiting, node);
    } while (item && rma->got_ready && !rma->stream->inbox.closed && start(rma, item, may_send));
    return item ? item->at : UINT64_MAX;
}

/* ---- Changing path ---- */

void vbl_transfers_detach(struct vbl_rma *rma)
{
    finish_direct(rma);
    VBL_EACH (item, struct vbl_rma_op, &rma->waiting, node)
        vbl_list_move(&rma->started, &item->node);
    VBL_EACH (item, struct vbl_rma_op, &rma->started, node) {
        forget_start(rma, item);
        vbl_list_move(&rma->waiting, &item->node);
    }
}

/* A write that a later message has followed to the peer must not be repeated: the peer may have
 * put the memory to other use. It landed, unless the peer refused it. */
int vbl_transfers_on_ready(struct vbl_rma *rma)
{
    if (rma->got_ready)
        return -EPROTO;
    vbl_handles_on_ready(rma);
    uint64_t received = rma->header.offset, last_refused = rma->header.size;
    struct vbl_rma_op *last = NULL;
    VBL_EACH (item, struct vbl_rma_op, &rma->waiting, node)
        last = !item->reads && item->at < received ? item : last;
    for (struct vbl_rma_op *item = NULL; item != last;) {
        item = VBL_FIRST(struct vbl_rma_op, &rma->waiting, node);
        bool landed = item->serial > last_refused || vbl_handle_find(rma, item->request.handle);
        finish(rma, item, item->reads ? -EIO : landed ? 0 : -EBADF);
    }
    return 0;
}

void vbl_transfers_end(struct vbl_rma *rma, int status)
{
    for (struct vbl_rma_op *item; (item = VBL_FIRST(struct vbl_rma_op, &rma->waiting, node));)
        finish(rma, item, status);
}

bool vbl_transfers_raise(struct vbl_rma *rma)
{
    struct vbl_rma_op *item = VBL_POP(struct vbl_rma_op, &rma->done, node);
    if (!item)
        return false;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_DONE);
    event->status = item->status;
    event->data = item->request.token;
    item->request.region->users--;
    if (--rma->transfer_count < MAX_SPARE)
        vbl_list_add(&rma->spare, &item->node);
    else
        free(item);
    return true;
}
