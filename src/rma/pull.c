/* The receiver's half of a large message with no copy. If the program has named a buffer in a
 * region, our devices read the offered bytes there. An offer that has no export is read in packets,
 * over all the rails, into any buffer that the program has named. Otherwise we decline, and the
 * bytes come in the stream.
 *
 * Once the reading has started, the stream goes on and leaves a hole behind. Nothing from the first
 * hole on is acknowledged or delivered. So if the link is lost, the next one brings those bytes
 * again, and the holes are filled from there. */
#include "rma/rma.h"

struct vbl_hole {
    struct vbl_list node;
    struct vbl_range range; /* Its handle is its offset in the stream. */
    struct vbl_import offer;
    struct vbl_op op;
    bool is_read; /* It is being read on this link. */
    bool ahead;   /* The peer has not waited, and wants no answer unless we decline. */
};

static struct vbl_hole *first_hole(const struct vbl_rma *rma)
{
    return VBL_FIRST(struct vbl_hole, &rma->pulls.holes, node);
}

static void stop_reading(struct vbl_rma *rma, struct vbl_hole *hole)
{
    if (hole->range.region)
        vbl_region_put(hole->range.region);
    hole->range.region = NULL;
    hole->is_read = false;
    vbl_op_stop(rma, &hole->op, 0);
}

static void free_hole(struct vbl_rma *rma, struct vbl_hole *hole)
{
    stop_reading(rma, hole);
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

static void leave_hole(struct vbl_rma *rma, struct vbl_hole *hole)
{
    vbl_list_append(&rma->pulls.holes, &hole->node);
    vbl_stream_leave_hole(rma->stream, hole->range.size);
}

void vbl_pulls_start(struct vbl_rma *rma, bool may_send)
{
    /* What a lost rail has left of an offer can no longer be declined. */
    VBL_EACH (hole, struct vbl_hole, &rma->pulls.holes, node)
        if (!vbl_list_empty(&hole->op.todo) && !vbl_op_start(rma, &hole->op, false, may_send))
            vbl_path_fail(rma->main.link->path, -ENOMEM, "cannot pin the buffer of a message");
    struct vbl_hole *hole = rma->pulls.starting;
    if (!hole || rma->stream->skips)
        return;
    if (!vbl_op_start(rma, &hole->op, false, false) && !hole->op.out) {
        decline(rma, hole->range.handle, hole->ahead);
        rma->pulls.starting = NULL;
        free_hole(rma, hole);
    } else if (vbl_list_empty(&hole->op.todo)) {
        rma->pulls.starting = NULL;
        leave_hole(rma, hole);
    }
}

/* Returns NULL if we cannot read it. */
static struct vbl_hole *make_hole(struct vbl_rma *rma, const struct vbl_rma_header *header)
{
    const struct vbl_inbox *inbox = &rma->stream->inbox;
    bool served = header->flags & VBL_RMA_SERVED, ahead = header->flags & VBL_RMA_AHEAD;
    bool named = inbox->state == VBL_INBOX_BODY && !inbox->block && !inbox->discard &&
                 !vbl_inbox_stalled(inbox) && !inbox->backlog && !rma->stream->duplicates;
    if (!named || !header->size || header->size > inbox->left ||
        (served ? ahead : !vbl_link_has_device(rma->main.link)))
        return NULL;
    size_t size = (size_t)header->size;
    vbl_region *region =
        served ? NULL : vbl_region_find(rma->loop, inbox->to, size, VBL_LOCAL_WRITE);
    struct vbl_hole *hole = region || served ? malloc(sizeof *hole) : NULL;
    if (!hole) {
        if (region)
            vbl_region_put(region);
        return NULL;
    }
    *hole = (struct vbl_hole){
        .range = {region, inbox->to, size, header->handle, 0},
        .offer = {rma->pulls.seen,
                  {header->offset, header->word},
                  served ? VBL_BY_PACKETS : VBL_DIRECTLY},
        .op = {.ranges = &hole->range, .count = 1, .reads = true, .offer = &hole->offer},
        .is_read = true,
        .ahead = ahead};
    if (vbl_op_open(rma, &hole->op, size))
        return hole;
    free_hole(rma, hole);
    return NULL;
}

int vbl_pulls_on_offer(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    const struct vbl_rma_header *header = &rail->header;
    const struct vbl_stream *stream = rma->stream;
    rma->pulls.seen++;
    if (stream->skips)
        return 0;
    if (rma->pulls.starting || rma->pulls.served ||
        header->handle != stream->received - stream->duplicates)
        return -EPROTO;
    struct vbl_hole *hole = make_hole(rma, header);
    if (!hole) {
        decline(rma, header->handle, header->flags & VBL_RMA_AHEAD);
        return 0;
    }
    vbl_rma_add_to_play(rma, header->size);
    rma->pulls.served = hole->offer.reach == VBL_BY_PACKETS;
    if (rma->pulls.served)
        leave_hole(rma, hole);
    else
        rma->pulls.starting = hole;
    vbl_pulls_start(rma, false);
    return 0;
}

int vbl_pulls_on_key(struct vbl_rail *rail)
{
    const struct vbl_rma_header *header = &rail->header;
    if (!vbl_link_has_device(rail->link))
        return -EPROTO;
    rail->offers[header->handle % VBL_OFFERS_OPEN] =
        (struct vbl_import){header->handle, {header->offset, header->word}, VBL_DIRECTLY};
    return 0;
}

int vbl_pulls_on_rewind(struct vbl_rail *rail)
{
    struct vbl_stream *stream = rail->rma->stream;
    if (!stream->skips || rail->rma->pulls.starting ||
        rail->header.handle != stream->received - stream->duplicates)
        return -EPROTO;
    stream->skips = false;
    return 0;
}

static void close_first_hole(struct vbl_rma *rma)
{
    free_hole(rma, VBL_POP(struct vbl_hole, &rma->pulls.holes, node));
    const struct vbl_hole *next = first_hole(rma);
    vbl_stream_hole_filled(rma->stream, next ? next->range.handle : UINT64_MAX);
}

static void finish_reading(struct vbl_rma *rma)
{
    for (const struct vbl_hole *hole;
         (hole = first_hole(rma)) && hole->is_read && vbl_op_is_over(&hole->op);) {
        bool served = hole->offer.reach == VBL_BY_PACKETS;
        if (!hole->ahead)
            answer(rma, hole->range.handle, VBL_RMA_DIRECT | (served ? 0 : VBL_RMA_AHEAD));
        rma->pulls.served &= !served;
        close_first_hole(rma);
    }
}

void vbl_pulls_step(struct vbl_rma *rma)
{
    if (!rma->pulls.starting && vbl_list_empty(&rma->pulls.holes))
        return;
    VBL_EACH_RAIL(rail, rma, 0)
    vbl_slices_reap(rail);
    vbl_pulls_start(rma, false);
    finish_reading(rma);
}

void vbl_pulls_answer(struct vbl_rma *rma)
{
    if (!rma->pulls.answer.kind || !vbl_rail_is_free(&rma->main))
        return;
    vbl_rail_send(&rma->main, rma->pulls.answer);
    rma->pulls.answer.kind = 0;
}

void vbl_pulls_refill(struct vbl_rma *rma, struct vbl_span bytes)
{
    const struct vbl_stream *stream = rma->stream;
    uint64_t from = stream->received - stream->duplicates;
    uint64_t end = from + VBL_MIN(bytes.size, stream->duplicates);
    for (const struct vbl_hole *hole; (hole = first_hole(rma)) && hole->range.handle < end;) {
        uint64_t at = hole->range.handle;
        uint64_t start = VBL_MAX(at, from), hole_end = at + hole->range.size;
        memcpy((uint8_t *)hole->range.local + (start - at), bytes.data + (start - from),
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
        free_hole(rma, rma->pulls.starting);
    rma->pulls.starting = NULL;
    rma->pulls.served = false;
    rma->pulls.answer.kind = 0;
    rma->pulls.seen = 0;
    VBL_EACH (hole, struct vbl_hole, &rma->pulls.holes, node)
        stop_reading(rma, hole);
}

void vbl_pulls_end(struct vbl_rma *rma)
{
    if (!vbl_list_empty(&rma->pulls.holes))
        vbl_inbox_drop_unfilled(&rma->stream->inbox);
    for (struct vbl_hole *hole; (hole = VBL_POP(struct vbl_hole, &rma->pulls.holes, node));)
        free_hole(rma, hole);
}
