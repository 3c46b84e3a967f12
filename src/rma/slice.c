/* The slices of our ops, from their start until they have finished or must start again.
 *
 * A read that was on a lost rail can start again at once, since our end of the rail has stopped.
 * A write may still be on its way, and could land after its repeat and after a later write. So it
 * is parked until the owner has answered our DROP, which says that its end has stopped too. */
#include "rma/rma.h"

static const int errors[] = {
    [VBL_BAD_HANDLE] = -EBADF, [VBL_BAD_RANGE] = -ERANGE, [VBL_BAD_RIGHTS] = -EACCES};

bool vbl_slices_reserve(struct vbl_rma *rma)
{
    struct vbl_slice *slice = rma->slices.spare_count ? NULL : malloc(sizeof *slice);
    if (slice) {
        vbl_list_append(&rma->slices.spare, &slice->node);
        rma->slices.spare_count++;
    }
    return rma->slices.spare_count;
}

static struct vbl_slice *take_spare(struct vbl_rma *rma)
{
    rma->slices.spare_count--;
    struct vbl_slice *slice = CONTAINER_OF(rma->slices.spare.next, struct vbl_slice, node);
    vbl_list_remove(&slice->node);
    return slice;
}

static void discard(struct vbl_rma *rma, struct vbl_slice *slice)
{
    vbl_list_remove(&slice->node);
    if (rma->slices.spare_count == VBL_SPARES_MAX) {
        free(slice);
        return;
    }
    vbl_list_append(rma->slices.spare.next, &slice->node);
    rma->slices.spare_count++;
}

void vbl_slices_free(struct vbl_rma *rma)
{
    vbl_alarm_stop(rma->loop, &rma->slices.retry);
    VBL_EACH (slice, struct vbl_slice, &rma->slices.spare, node)
        free(slice);
}

bool vbl_op_open(struct vbl_rma *rma, struct vbl_op *op, uint64_t size)
{
    vbl_list_init(&op->todo);
    if (!op->count)
        return true;
    if (!vbl_slices_reserve(rma))
        return false;
    struct vbl_slice *whole = take_spare(rma);
    *whole = (struct vbl_slice){.op = op, .size = size, .reads = op->reads, .is_pull = op->offer};
    vbl_list_append(&op->todo, &whole->node);
    op->left = size;
    return true;
}

void vbl_op_stop(struct vbl_rma *rma, struct vbl_op *op, int status)
{
    op->status = op->status ? op->status : status;
    op->left = 0;
    VBL_EACH (slice, struct vbl_slice, &op->todo, node)
        discard(rma, slice);
}

/* ---- Starting and finishing ---- */

void vbl_slices_launch(struct vbl_rail *rail, struct vbl_flight *flight, struct vbl_op *op,
                       size_t size, size_t index, size_t offset)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_slice *rest = CONTAINER_OF(op->todo.next, struct vbl_slice, node), *slice = rest;
    if (size < rest->size) {
        *(slice = take_spare(rma)) = *rest;
        slice->size = size;
        rest->index = index;
        rest->offset = offset;
        rest->size -= size;
    } else {
        vbl_list_unlink(&slice->node);
    }
    slice->received = 0;
    slice->cookie = flight == &rail->direct ? ++rma->slices.cookies : 0;
    vbl_list_append(&flight->slices, &slice->node);
    flight->bytes += size;
    flight->count++;
    flight->own += !slice->is_pull;
    rma->slices.reading += slice->reads && !slice->is_pull;
    op->left -= size;
    op->out++;
    op->off_main += rail->index != 0;
    rma->progress++;
}

static struct vbl_slice *take_oldest(struct vbl_rail *rail, struct vbl_flight *flight)
{
    struct vbl_slice *slice = VBL_POP(struct vbl_slice, &flight->slices, node);
    flight->bytes -= slice->size;
    flight->count--;
    flight->own -= !slice->is_pull;
    rail->abandoned -= !slice->op && !slice->reads;
    rail->rma->slices.reading -= slice->reads && !slice->is_pull;
    return slice;
}

static void leave_op(struct vbl_rma *rma, struct vbl_slice *slice, bool off_main)
{
    struct vbl_op *op = slice->op;
    op->off_main -= off_main;
    if (!--op->out)
        vbl_rma_schedule(rma);
}

static void finish_oldest(struct vbl_rail *rail, struct vbl_flight *flight, int status)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_slice *slice = take_oldest(rail, flight);
    size_t moved = status ? 0 : slice->size;
    rail->bytes += moved;
    rma->counters->rail_bytes += rail->index ? moved : 0;
    rma->counters->direct_bytes += flight == &rail->direct ? moved : 0;
    rma->progress++;
    if (slice->op && status)
        vbl_op_stop(rma, slice->op, status);
    if (slice->op)
        leave_op(rma, slice, rail->index);
    discard(rma, slice);
}

void vbl_slices_reap(struct vbl_rail *rail)
{
    for (const struct vbl_slice *slice;
         (slice = VBL_FIRST(struct vbl_slice, &rail->direct.slices, node)) &&
         slice->cookie <= rail->link->path->completed;)
        finish_oldest(rail, &rail->direct, 0);
}

/* Points the rail to the places of the bytes that the slice has yet to receive. */
static void aim(struct vbl_rail *rail, const struct vbl_slice *slice)
{
    const struct vbl_range *range = &slice->op->ranges[slice->index];
    struct iovec *parts = rail->lists ? rail->lists->in : &rail->in;
    size_t count = 0;
    for (size_t left = slice->size, offset = slice->offset; left; range++, offset = 0) {
        parts[count] =
            (struct iovec){(uint8_t *)range->local + offset, VBL_MIN(range->size - offset, left)};
        vbl_part_prefetch(parts[count]);
        left -= parts[count++].iov_len;
    }
    rail->to = (struct vbl_gather){.part = parts, .left = slice->size};
    vbl_gather_skip(&rail->to, slice->received);
}

/* Returns whether the slice's own request has yet to leave whole. */
static bool is_leaving(const struct vbl_rail *rail, const struct vbl_slice *slice)
{
    return slice == rail->leaving && rail->link->wire.out_payload.left;
}

int vbl_slices_on_result(struct vbl_rail *rail)
{
    struct vbl_slice *slice = VBL_FIRST(struct vbl_slice, &rail->requested.slices, node);
    size_t payload = rail->link->wire.in_body;
    if (!slice || is_leaving(rail, slice) ||
        payload > (slice->reads ? slice->size - slice->received : 0))
        return -EPROTO;
    if (payload && slice->op)
        aim(rail, slice);
    slice->received += payload;
    return 0;
}

int vbl_slices_end_result(struct vbl_rail *rail)
{
    const struct vbl_slice *slice = VBL_FIRST(struct vbl_slice, &rail->requested.slices, node);
    uint32_t outcome = rail->header.word;
    if (!(rail->header.flags & VBL_RMA_LAST))
        return 0;
    if (outcome ? slice->is_pull : slice->reads && slice->received < slice->size)
        return -EPROTO;
    if (rail->leaving == slice)
        rail->leaving = NULL;
    finish_oldest(rail, &rail->requested, outcome < VBL_COUNT(errors) ? errors[outcome] : -EIO);
    return 0;
}

/* ---- Giving up on them ---- */

bool vbl_op_is_in(const struct vbl_op *op, const struct vbl_flight *flight)
{
    VBL_EACH (slice, struct vbl_slice, &flight->slices, node)
        if (slice->op == op)
            return true;
    return false;
}

static void orphan(struct vbl_rma *rma, struct vbl_slice *slice, bool off_main)
{
    leave_op(rma, slice, off_main);
    slice->op->unsure |= !slice->reads;
    slice->op = NULL;
}

static void abandon_requests(struct vbl_rail *rail, const struct vbl_op *op)
{
    VBL_EACH (slice, struct vbl_slice, &rail->requested.slices, node) {
        if (slice->op != op)
            continue;
        if (!slice->reads && is_leaving(rail, slice))
            vbl_rail_stop_sending(rail);
        if (&slice->node == rail->requested.slices.next && rail->header.kind == VBL_RMA_RESULT)
            rail->to.left = 0;
        rail->abandoned += !slice->reads;
        orphan(rail->rma, slice, rail->index);
    }
}

void vbl_op_abandon(struct vbl_rma *rma, struct vbl_op *op, bool writes)
{
    if (!op->out || !(op->reads || writes))
        return;
    VBL_EACH_RAIL(rail, rma, 0)
    if (op->reads || !rail->index)
        abandon_requests(rail, op);
    VBL_EACH (slice, struct vbl_slice, &rma->slices.parked, node) {
        if (slice->op == op) {
            orphan(rma, slice, true);
            rma->slices.orphans++;
        }
    }
}

/* ---- Starting again ---- */

static void restart(struct vbl_rma *rma, struct vbl_slice *slice, bool off_main)
{
    struct vbl_op *op = slice->op;
    if (op)
        leave_op(rma, slice, off_main);
    if (!op || op->status) {
        discard(rma, slice);
        return;
    }
    vbl_list_move(&op->todo, &slice->node);
    op->left += slice->size;
    rma->slices.restarted = true;
}

static void unpark(struct vbl_rma *rma, struct vbl_slice *slice)
{
    rma->slices.orphans -= !slice->op;
    restart(rma, slice, true);
}

bool vbl_slices_take_back(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_flight *flights[] = {&rail->direct, &rail->requested};
    bool parked = false;
    vbl_slices_reap(rail);
    for (size_t i = 0; i < VBL_COUNT(flights); i++) {
        while (flights[i]->count) {
            struct vbl_slice *slice = take_oldest(rail, flights[i]);
            if (slice->reads || !rail->index) {
                if (slice->op)
                    slice->op->unsure |= !slice->reads;
                restart(rma, slice, rail->index);
                continue;
            }
            slice->cookie = rma->slices.drops_sent + 1;
            vbl_list_append(&rma->slices.parked, &slice->node);
            parked = true;
        }
    }
    rail->leaving = NULL;
    if (rail->index)
        return parked;
    /* The owner's READY on the next link will stand for the answers. */
    VBL_EACH (slice, struct vbl_slice, &rma->slices.parked, node) {
        if (slice->op)
            slice->op->unsure = true;
        unpark(rma, slice);
    }
    rma->slices.drops_sent = rma->slices.drops_taken = rma->slices.drops_answered = 0;
    return false;
}

int vbl_slices_on_dropped(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    if (rail->header.size > rma->slices.drops_sent)
        return -EPROTO;
    VBL_EACH (slice, struct vbl_slice, &rma->slices.parked, node)
        if (slice->cookie <= rail->header.size)
            unpark(rma, slice);
    return 0;
}
