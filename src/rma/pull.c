/* The receiver's half of a large message with no copy. If the program has named a buffer in a
 * region, our device reads the offered bytes there. Otherwise we decline, and they come in packets.
 *
 * Once the reading has started, the stream goes on and leaves a hole behind. Nothing from the first
 * hole on is acknowledged or delivered. So if the link is lost, the next one brings those bytes
 * again, and the holes are filled from there. */
#include "rma/rma.h"

struct vbl_hole {
    struct vbl_list node;
    uint64_t at;            /* This is its offset in the stream. */
    struct vbl_range range; /* It has a region while our device may write there. */
    struct vbl_remote remote;
    size_t started;
    uint64_t cookie;
    bool ahead; /* The peer has not waited, and wants no answer unless we decline. */
};

static struct vbl_hole *first_hole(const struct vbl_rma *rma)
{
    return VBL_FIRST(struct vbl_hole, &rma->pulls.holes, node);
}

static void leave_region(struct vbl_hole *hole)
{
    if (hole->range.region)
        hole->range.region->users--;
    hole->range.region = NULL;
}

static void free_hole(struct vbl_hole *hole)
{
    leave_region(hole);
    free(hole);
}

static void answer(struct vbl_rma *rma, uint64_t at, uint8_t flags)
{
    const struct vbl_inbox *inbox = &rma->stream->inbox;
    rma->pulls.answer =
        (struct vbl_rma_header){.kind = VBL_RMA_ANSWER,
                                .flags = flags,
                                .handle = at,
                                .size = inbox->byte_mode ? UINT64_MAX : inbox->large};
}

static void decline(struct vbl_rma *rma, uint64_t at, bool ahead)
{
    answer(rma, at, 0);
    rma->stream->skips = ahead;
}

static void start_reading(struct vbl_rma *rma)
{
    struct vbl_hole *hole = rma->pulls.starting;
    struct vbl_path *path = rma->link->path;
    while (hole->started < hole->range.size) {
        struct vbl_range rest = {hole->range.region, hole->range.bytes + hole->started,
                                 hole->range.size - hole->started};
        struct vbl_remote remote = {hole->remote.address + hole->started, hole->remote.key};
        ssize_t size = path->direct->transfer(path, true, rest, remote, rma->cookies + 1);
        if (size < 0 && size != -EAGAIN && path->completed >= hole->cookie) {
            decline(rma, hole->at, hole->ahead);
            rma->pulls.starting = NULL;
            free_hole(hole);
        }
        if (size < 0)
            return;
        hole->cookie = ++rma->cookies;
        hole->started += (size_t)size;
    }
    rma->pulls.starting = NULL;
    vbl_list_append(&rma->pulls.holes, &hole->node);
    vbl_stream_leave_hole(rma->stream, hole->range.size);
}

int vbl_pulls_on_offer(struct vbl_rma *rma)
{
    const struct vbl_rma_header *header = &rma->header;
    const struct vbl_stream *stream = rma->stream;
    const struct vbl_inbox *inbox = &stream->inbox;
    if (stream->skips)
        return 0;
    if (rma->pulls.starting || header->handle != stream->received - stream->duplicates)
        return -EPROTO;
    bool ahead = header->flags & VBL_RMA_AHEAD;
    bool named = inbox->state == VBL_INBOX_BODY && !inbox->block && !inbox->discard &&
                 !vbl_inbox_stalled(inbox) && !inbox->backlog && !stream->duplicates;
    vbl_region *region =
        named && vbl_link_has_device(rma->link) && header->size && header->size <= inbox->left
            ? vbl_region_find(rma->loop, inbox->to, (size_t)header->size, VBL_LOCAL_WRITE)
            : NULL;
    struct vbl_hole *hole = region ? malloc(sizeof *hole) : NULL;
    if (!hole) {
        decline(rma, header->handle, ahead);
        return 0;
    }
    *hole = (struct vbl_hole){.at = header->handle,
                              .range = {region, inbox->to, (size_t)header->size},
                              .remote = {header->offset, header->word},
                              .ahead = ahead};
    region->users++;
    rma->pulls.starting = hole;
    start_reading(rma);
    return 0;
}

int vbl_pulls_on_rewind(struct vbl_rma *rma)
{
    struct vbl_stream *stream = rma->stream;
    if (!stream->skips || rma->pulls.starting ||
        rma->header.handle != stream->received - stream->duplicates)
        return -EPROTO;
    stream->skips = false;
    return 0;
}

static void close_first_hole(struct vbl_rma *rma)
{
    free_hole(VBL_POP(struct vbl_hole, &rma->pulls.holes, node));
    const struct vbl_hole *next = first_hole(rma);
    vbl_stream_hole_filled(rma->stream, next ? next->at : UINT64_MAX);
}

static void finish_reading(struct vbl_rma *rma)
{
    for (const struct vbl_hole *hole; (hole = first_hole(rma)) && hole->range.region &&
                                      hole->cookie <= rma->link->path->completed;) {
        rma->counters->direct_bytes += hole->range.size;
        if (!hole->ahead)
            answer(rma, hole->at, VBL_RMA_DIRECT | VBL_RMA_AHEAD);
        close_first_hole(rma);
    }
}

void vbl_pulls_step(struct vbl_rma *rma)
{
    if (rma->pulls.starting && !rma->stream->skips)
        start_reading(rma);
    finish_reading(rma);
}

void vbl_pulls_answer(struct vbl_rma *rma)
{
    if (!rma->pulls.answer.kind || !vbl_rma_wire_is_free(rma))
        return;
    vbl_rma_send(rma, rma->pulls.answer);
    rma->pulls.answer.kind = 0;
}

void vbl_pulls_refill(struct vbl_rma *rma, struct vbl_span bytes)
{
    const struct vbl_stream *stream = rma->stream;
    uint64_t from = stream->received - stream->duplicates;
    uint64_t end = from + VBL_MIN(bytes.size, stream->duplicates);
    for (const struct vbl_hole *hole; (hole = first_hole(rma)) && hole->at < end;) {
        uint64_t start = VBL_MAX(hole->at, from), hole_end = hole->at + hole->range.size;
        memcpy(hole->range.bytes + (start - hole->at), bytes.data + (start - from),
               (size_t)(VBL_MIN(end, hole_end) - start));
        if (end < hole_end)
            return;
        close_first_hole(rma);
    }
}

void vbl_pulls_detach(struct vbl_rma *rma)
{
    finish_reading(rma);
    if (rma->pulls.starting)
        free_hole(rma->pulls.starting);
    rma->pulls.starting = NULL;
    rma->pulls.answer.kind = 0;
    VBL_EACH (hole, struct vbl_hole, &rma->pulls.holes, node)
        leave_region(hole);
}

void vbl_pulls_end(struct vbl_rma *rma)
{
    if (!vbl_list_empty(&rma->pulls.holes))
        vbl_inbox_drop_unfilled(&rma->stream->inbox);
    for (struct vbl_hole *hole; (hole = VBL_POP(struct vbl_hole, &rma->pulls.holes, node));)
        free_hole(hole);
}
