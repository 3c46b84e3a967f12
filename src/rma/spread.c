/* Cuts an op into slices, and gives each to the rail that has the least under way. A rail takes
 * more as it finishes, so each moves a share that fits its speed. */
#include "rma/rma.h"

/* Completions keep showing that the peer lives, and a revocation or a cancel waits only briefly. */
#define MAX_SLICE VBL_PAYLOAD_MAX
#define SPREAD_SLICE (256 * VBL_KIB)
/* A rail has so many bytes under way. Among several, that falls as the op nears its end, so that a
 * slow one does not finish long after the others. */
#define MAX_UNDER_WAY (16 * VBL_MIB)
#define MIN_UNDER_WAY VBL_MIB
/* A message must wait for a write on an extra rail to finish, so small ones keep to the main. */
#define MAIN_HEAD_START (64 * VBL_KIB)
#define COPY_PER_TURN (4 * VBL_MIB) /* After so much, the rest of the loop has its turn. */

/* The next bytes of an op, which will be a slice. */
struct cut {
    const struct vbl_range *range;
    size_t offset, left, size;
    unsigned count;
};

enum outcome { STARTED, NO_ROOM, FAILED };

static struct cut begin_cut(const struct vbl_rma *rma, const struct vbl_op *op)
{
    const struct vbl_slice *rest = VBL_FIRST(struct vbl_slice, &op->todo, node);
    size_t max = rma->rail_count > 1 ? SPREAD_SLICE : MAX_SLICE;
    return (struct cut){&op->ranges[rest->index], rest->offset, .left = VBL_MIN(rest->size, max)};
}

static struct vbl_extent next_piece(const struct cut *cut)
{
    const struct vbl_range *range = cut->range;
    return (struct vbl_extent){range->region, (uint8_t *)range->local + cut->offset,
                               VBL_MIN(range->size - cut->offset, cut->left)};
}

static void take_piece(struct cut *cut, size_t size)
{
    cut->left -= size;
    cut->size += size;
    cut->count++;
    if ((cut->offset += size) == cut->range->size) {
        cut->range++;
        cut->offset = 0;
    }
}

static void launch(struct vbl_rail *rail, struct vbl_flight *flight, struct vbl_op *op,
                   const struct cut *cut)
{
    vbl_slices_launch(rail, flight, op, cut->size, (size_t)(cut->range - op->ranges), cut->offset);
}

static enum outcome start_directly(struct vbl_rail *rail, struct vbl_op *op,
                                   const struct vbl_import *import)
{
    struct vbl_pieces pieces;
    struct cut cut = begin_cut(rail->rma, op);
    enum vbl_reach reach = import->reach;
    for (uint64_t handle = cut.range->handle; cut.left && cut.count < VBL_PIECES_MAX;) {
        if (cut.range->handle != handle) {
            import = vbl_import_find(rail, op, handle = cut.range->handle);
            if (!import || import->reach != reach)
                break;
        }
        struct vbl_piece *piece = &pieces.at[cut.count];
        *piece = (struct vbl_piece){next_piece(&cut), import->remote};
        piece->remote.address += cut.range->remote + cut.offset;
        take_piece(&cut, piece->local.size);
    }
    struct vbl_path *path = rail->link->path;
    pieces.reads = op->reads;
    pieces.left = op->left;
    pieces.count = cut.count;
    int taken = path->direct->transfer(path, &pieces, rail->rma->slices.cookies + 1);
    if (taken < 0)
        return taken == -EAGAIN ? NO_ROOM : FAILED;
    if ((unsigned)taken < cut.count)
        for (cut = begin_cut(rail->rma, op); cut.count < (unsigned)taken;)
            take_piece(&cut, pieces.at[cut.count].local.size);
    launch(rail, &rail->direct, op, &cut);
    if (!path->direct->by_device) {
        rail->rma->slices.copied += cut.size + cut.count * VBL_KIB / 4;
        vbl_slices_reap(rail);
    }
    return STARTED;
}

/* Adds ranges to a request that has its first, as long as they can go the same way. */
static void add_list(struct vbl_rail *rail, const struct vbl_op *op, struct cut *cut,
                     struct vbl_entry first)
{
    struct vbl_lists *lists = rail->lists;
    vbl_entry_write(lists->entries_out, 0, first);
    lists->out[1] = rail->out;
    for (uint64_t handle = first.handle; cut->left && cut->count < VBL_LIST_MAX;) {
        if (cut->range->handle != handle) {
            const struct vbl_handle *next = vbl_handle_find(rail->rma, handle = cut->range->handle);
            if (!next || (next->import.reach == VBL_DIRECTLY && !op->copies))
                break;
        }
        struct vbl_extent piece = next_piece(cut);
        vbl_entry_write(lists->entries_out, cut->count,
                        (struct vbl_entry){handle, cut->range->remote, piece.size});
        lists->out[1 + cut->count] = (struct iovec){piece.bytes, piece.size};
        if (!op->reads)
            vbl_part_prefetch(lists->out[1 + cut->count]);
        take_piece(cut, piece.size);
    }
    lists->out[0] = (struct iovec){lists->entries_out, cut->count * VBL_ENTRY_SIZE};
}

/* A write whose handle is `revoked` goes with no bytes, in place of all that is left of it. The
 * owner has to refuse it, since our next message may say that it is done. */
static void request(struct vbl_rail *rail, struct vbl_op *op, bool revoked)
{
    struct cut cut = begin_cut(rail->rma, op);
    struct vbl_extent piece = next_piece(&cut);
    struct vbl_entry entry = {cut.range->handle, cut.range->remote + cut.offset, piece.size};
    struct vbl_rma_header header = {.kind = op->reads ? VBL_RMA_READ : VBL_RMA_WRITE,
                                    .flags = VBL_RMA_LAST | (op->offer ? VBL_RMA_SERVED : 0),
                                    .handle = entry.handle,
                                    .offset = entry.offset,
                                    .size = op->reads ? entry.size : op->serial};
    const struct iovec *payload = &rail->out;
    size_t parts = !op->reads && !revoked;
    rail->out = (struct iovec){piece.bytes, piece.size};
    take_piece(&cut, piece.size);
    if (revoked) {
        cut.size = VBL_FIRST(struct vbl_slice, &op->todo, node)->size;
    } else if (cut.left && vbl_rma_peer_has(rail->rma, VBL_TAKES_BATCHES) && vbl_rail_lists(rail)) {
        add_list(rail, op, &cut, entry);
        header.flags |= VBL_RMA_LISTED;
        header.word = cut.count;
        payload = rail->lists->out;
        parts = op->reads ? 1 : 1 + cut.count;
    }
    vbl_wire_start_rma(&rail->link->wire, &header, payload, parts);
    launch(rail, &rail->requested, op, &cut);
    rail->leaving = CONTAINER_OF(rail->requested.slices.prev, struct vbl_slice, node);
    if (rail->index)
        vbl_rail_flush(rail);
}

static bool has_room(const struct vbl_rail *rail, const struct vbl_flight *flight,
                     const struct vbl_op *op)
{
    unsigned rails = rail->rma->rail_count;
    uint64_t share = rails > 1 ? VBL_MAX(op->left / 4 / rails, MIN_UNDER_WAY) : UINT64_MAX;
    return flight->bytes < VBL_MIN(share, MAX_UNDER_WAY);
}

/* Direct transfers and packets of the program's are not under way on a rail together, because
 * nothing would keep their order. */
static enum outcome start_on(struct vbl_rail *rail, struct vbl_op *op, bool may_send)
{
    struct vbl_rma *rma = rail->rma;
    struct cut cut = begin_cut(rma, op);
    const struct vbl_import *import = vbl_import_find(rail, op, cut.range->handle);
    if (!import && op->reads) {
        vbl_op_stop(rma, op, -EBADF);
        return STARTED;
    }
    enum vbl_reach reach = import && cut.left && !op->copies ? import->reach : VBL_BY_PACKETS;
    bool behind_packets = rail->requested.own && !op->offer;
    if (reach == VBL_DIRECTLY) {
        enum outcome outcome = behind_packets || !has_room(rail, &rail->direct, op)
                                   ? NO_ROOM
                                   : start_directly(rail, op, import);
        if (outcome != FAILED || rail->index)
            return outcome == STARTED ? STARTED : NO_ROOM;
        if (op->offer)
            return FAILED;
        op->copies = true;
    } else if (reach == VBL_EITHER_WAY && op->reads && !behind_packets &&
               op->count <= VBL_PIECES_MAX && start_directly(rail, op, import) == STARTED) {
        return STARTED;
    }
    /* What the main rail can do without the owner's loop must not come to wait for that. */
    if (rail->index &&
        (!import || (!op->copies &&
                     vbl_import_find(&rma->main, op, cut.range->handle)->reach != VBL_BY_PACKETS)))
        return NO_ROOM;
    if ((rail->direct.own && !op->offer) || rail->requested.count == VBL_REQUESTS_MAX ||
        !has_room(rail, &rail->requested, op) || !vbl_rail_is_free(rail))
        return NO_ROOM;
    if (!may_send && !rail->index)
        return op->offer ? NO_ROOM : FAILED;
    request(rail, op, !import);
    return STARTED;
}

/* Returns the least busy of the rails that have their bits in `rails`, or NULL. */
static struct vbl_rail *least_busy(struct vbl_rma *rma, unsigned rails)
{
    struct vbl_rail *best = NULL;
    size_t least = SIZE_MAX;
    VBL_EACH_RAIL(rail, rma, 0)
    {
        size_t load = rail->direct.bytes + rail->requested.bytes;
        load += rail->index ? MAIN_HEAD_START : 0;
        if ((rails >> rail->index & 1) && load < least &&
            (!rail->index || (rail->ready && !rail->link->path->error.code))) {
            best = rail;
            least = load;
        }
    }
    return best;
}

static void retry(struct vbl_alarm *alarm)
{
    vbl_rma_schedule(CONTAINER_OF(alarm, struct vbl_rma, slices.retry));
}

bool vbl_op_start(struct vbl_rma *rma, struct vbl_op *op, bool main_only, bool may_send)
{
    unsigned rails = main_only ? 1 : ~0U;
    for (struct vbl_rail *rail; !vbl_list_empty(&op->todo) && (rail = least_busy(rma, rails));) {
        if (rma->slices.copied >= COPY_PER_TURN) {
            rma->loop->quick_passes = 0; /* A deadline may have passed meanwhile. */
            vbl_rma_schedule(rma);
            break;
        }
        if (!vbl_slices_reserve(rma)) {
            rma->slices.retry.fire = retry;
            vbl_alarm_in(rma->loop, &rma->slices.retry, VBL_MS);
            break;
        }
        enum outcome outcome = start_on(rail, op, may_send);
        if (outcome == FAILED)
            return !op->offer;
        if (outcome == NO_ROOM)
            rails &= ~(1U << rail->index);
    }
    return true;
}
