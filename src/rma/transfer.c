/* Our reads and writes start and finish in order, unless they are cancelled.
 *
 * The main rail keeps the order of what has started on it, and of the messages that follow. Nothing
 * keeps it between rails. So a transfer stays off the extra rails while an earlier one that touches
 * the same memory is under way, and a message waits until no earlier write is on one of them.
 * A batch counts as touching all memory from its lowest range to its highest. */
#include "rma/rma.h"

#define NOWHERE UINT64_MAX
/* A cancelled transfer's slices have this long for each step, before their rails are stopped. */
#define GRACE (1000 * VBL_MS)

struct transfer {
    struct vbl_list node;
    struct vbl_rma *rma;
    struct vbl_op op;
    void *token;
    uint64_t at; /* The stream ended here when it was asked for. It is NOWHERE if none need wait. */
    struct vbl_segment *message; /* This begins there. */
    bool is_clear;               /* No earlier transfer is in conflict with it any more. */
    bool cancelled, given_up;
    unsigned last_out; /* It had so many slices under way when its grace began. */
    struct vbl_alarm alarm;
    struct vbl_plan plan;
};

static struct transfer *transfer_at(const struct vbl_transfers *transfers, struct vbl_list *node)
{
    return node == &transfers->open ? NULL : CONTAINER_OF(node, struct transfer, node);
}

/* ---- Finishing ---- */

static void cut_message(struct vbl_rma *rma, struct transfer *transfer)
{
    if (!transfer->message)
        return;
    size_t size = transfer->message->size;
    vbl_sendq_cut(&rma->stream->queue, transfer->message);
    transfer->message = NULL;
    for (struct transfer *later = transfer;
         (later = transfer_at(&rma->transfers, later->node.next));)
        later->at -= later->at == NOWHERE ? 0 : size;
    vbl_offers_shift(rma, transfer->at, size);
    vbl_loans_shift(rma, transfer->at, size);
}

static void finish(struct vbl_rma *rma, struct transfer *transfer)
{
    struct vbl_transfers *transfers = &rma->transfers;
    if (transfer->op.status)
        cut_message(rma, transfer);
    if (transfer->cancelled && transfer->op.unsure)
        transfer->op.status = -EINPROGRESS;
    if (transfer->message) {
        rma->counters->messages_sent++;
        rma->counters->bytes_sent += transfer->message->size - VBL_RECORD_HEAD;
    }
    rma->counters->transfers += !transfer->op.status;
    rma->progress++;
    transfers->cancelled -= transfer->cancelled;
    if (transfers->starting == &transfer->node)
        transfers->starting = transfer->node.next;
    if (transfers->holding == &transfer->node)
        transfers->holding = transfer->node.next;
    vbl_alarm_stop(rma->loop, &transfer->alarm);
    vbl_list_move(&transfers->done, &transfer->node);
    vbl_rma_schedule(rma);
}

static void finish_those_over(struct vbl_rma *rma)
{
    bool is_first = true;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it takes the list's end for NULL */
    VBL_EACH (transfer, struct transfer, &rma->transfers.open, node) {
        if ((is_first || transfer->cancelled) && vbl_op_is_over(&transfer->op) &&
            (!transfer->op.unsure || transfer->given_up))
            finish(rma, transfer);
        else if (rma->transfers.cancelled)
            is_first = false;
        else
            return;
    }
}

bool vbl_transfers_raise(struct vbl_rma *rma)
{
    struct transfer *transfer = VBL_POP(struct transfer, &rma->transfers.done, node);
    if (!transfer)
        return false;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_DONE);
    event->status = transfer->op.status;
    event->data = transfer->token;
    vbl_plan_free(&transfer->plan);
    rma->transfers.count--;
    if (rma->transfers.spare_count == VBL_SPARES_MAX) {
        free(transfer);
    } else {
        vbl_list_append(rma->transfers.spare.next, &transfer->node);
        rma->transfers.spare_count++;
    }
    return true;
}

void vbl_transfers_free(struct vbl_rma *rma)
{
    VBL_EACH (transfer, struct transfer, &rma->transfers.spare, node)
        free(transfer);
}

/* ---- Cancelling ---- */

/* Returns whether it has stopped any. The peer then confirms that, unless it is away. */
static bool stop_rails_of(struct vbl_rma *rma, const struct vbl_op *op)
{
    bool any = vbl_op_is_in(op, &rma->main.direct);
    if (any)
        vbl_path_fail(rma->main.link->path, -ETIMEDOUT, "a cancelled transfer did not finish");
    VBL_EACH_RAIL(rail, rma, 1)
    {
        if (vbl_op_is_in(op, &rail->direct) || vbl_op_is_in(op, &rail->requested)) {
            vbl_rail_lose(rail, VBL_LOG_WARNING, "a cancelled transfer did not finish");
            any = true;
        }
    }
    return any;
}

static void begin_grace(struct transfer *transfer)
{
    transfer->last_out = transfer->op.out;
    vbl_alarm_in(transfer->rma->loop, &transfer->alarm, GRACE);
}

static void on_grace_over(struct vbl_alarm *alarm)
{
    struct transfer *transfer = CONTAINER_OF(alarm, struct transfer, alarm);
    struct vbl_rma *rma = transfer->rma;
    struct vbl_op *op = &transfer->op;
    if (op->out < transfer->last_out || stop_rails_of(rma, op)) {
        begin_grace(transfer);
    } else {
        vbl_op_abandon(rma, op, true);
        transfer->given_up = true;
    }
    finish_those_over(rma);
}

static void cancel(struct transfer *transfer, int status)
{
    struct vbl_rma *rma = transfer->rma;
    transfer->cancelled = true;
    rma->transfers.cancelled++;
    /* One that has only been waiting for those before it has landed whole. */
    if (!vbl_op_is_over(&transfer->op)) {
        vbl_op_stop(rma, &transfer->op, status);
        cut_message(rma, transfer);
    }
    vbl_op_abandon(rma, &transfer->op, false);
    transfer->alarm.fire = on_grace_over;
    transfer->alarm.lenient = true;
    begin_grace(transfer);
    vbl_rma_schedule(rma);
}

static void on_deadline(struct vbl_alarm *alarm)
{
    struct transfer *transfer = CONTAINER_OF(alarm, struct transfer, alarm);
    cancel(transfer, -ETIMEDOUT);
    finish_those_over(transfer->rma);
}

unsigned vbl_transfers_cancel(struct vbl_rma *rma, const void *token)
{
    unsigned found = 0;
    VBL_EACH (transfer, struct transfer, &rma->transfers.open, node) {
        found += transfer->token == token;
        if (transfer->token == token && !transfer->cancelled)
            cancel(transfer, -ECANCELED);
    }
    VBL_EACH (transfer, struct transfer, &rma->transfers.done, node)
        found += transfer->token == token;
    finish_those_over(rma);
    return found;
}

/* ---- Adding ---- */

/* Returns NULL if there is no memory. */
static struct vbl_segment *queue_message(struct vbl_sendq *queue, const void *data, size_t size)
{
    struct vbl_block *block =
        vbl_sendq_reserve_segments(queue, 1) ? vbl_block_new(VBL_RECORD_HEAD + size) : NULL;
    if (!block)
        return NULL;
    vbl_put32(block->bytes, (uint32_t)size);
    vbl_copy(block->bytes + VBL_RECORD_HEAD, data, size);
    block->users = 1;
    struct vbl_segment *segment = vbl_sendq_borrow(queue, block->bytes, block->capacity, NULL);
    segment->source.block = block;
    return segment;
}

int vbl_transfer_add(struct vbl_rma *rma, struct vbl_plan *plan,
                     const struct vbl_batch_options *options)
{
    struct vbl_transfers *transfers = &rma->transfers;
    struct vbl_sendq *queue = &rma->stream->queue;
    struct transfer *made = VBL_POP(struct transfer, &transfers->spare, node);
    transfers->spare_count -= made != NULL;
    if (!made && !(made = malloc(sizeof *made)))
        return VBL_NO_MEMORY();
    /* A batch that reads can be long, and a message may overtake it in any case. */
    bool holds = !plan->reads || plan->ranges == &plan->one || options->message;
    *made = (struct transfer){
        .rma = rma, .token = options->token, .at = holds ? queue->end : NOWHERE, .plan = *plan};
    if (plan->ranges == &plan->one)
        made->plan.ranges = &made->plan.one;
    made->op = (struct vbl_op){.ranges = made->plan.ranges,
                               .count = plan->count,
                               .reads = plan->reads,
                               .serial = ++transfers->serial};
    if (!vbl_op_open(rma, &made->op, plan->size) ||
        (options->message &&
         !(made->message = queue_message(queue, options->message, options->message_size)))) {
        vbl_op_stop(rma, &made->op, -ENOMEM);
        free(made);
        return VBL_NO_MEMORY();
    }
    vbl_list_append(&transfers->open, &made->node);
    if (transfers->starting == &transfers->open)
        transfers->starting = &made->node;
    if (transfers->holding == &transfers->open)
        transfers->holding = &made->node;
    transfers->count++;
    made->alarm.fire = on_deadline;
    if (options->timeout_ms > 0)
        vbl_alarm_in(rma->loop, &made->alarm, vbl_ms(options->timeout_ms));
    if (!rma->main.link)
        finish_those_over(rma);
    return 0;
}

/* ---- Starting ---- */

/* Returns whether all of it has started. A write waits for earlier reads, since not even one rail
 * keeps that order. */
static bool start(struct vbl_rma *rma, struct transfer *transfer, bool may_send)
{
    struct vbl_op *op = &transfer->op;
    if (vbl_list_empty(&op->todo))
        return true;
    if (!op->reads && rma->slices.reading)
        return false;
    bool conflicts = false;
    if (!transfer->is_clear && (rma->rail_count > 1 || !vbl_list_empty(&rma->slices.parked))) {
        for (const struct transfer *earlier = transfer;
             (earlier = transfer_at(&rma->transfers, earlier->node.prev));) {
            if (!earlier->op.out || !vbl_plans_conflict(&earlier->plan, &transfer->plan))
                continue;
            if (earlier->op.off_main)
                return false;
            conflicts = true;
        }
        transfer->is_clear = !conflicts;
    }
    /* A write that has been given up may still be in the main rail's packets. */
    vbl_op_start(rma, op, conflicts || rma->main.abandoned, may_send);
    return vbl_list_empty(&op->todo);
}

static bool holds_the_stream(const struct transfer *transfer)
{
    return transfer->at != NOWHERE && (transfer->message || !vbl_list_empty(&transfer->op.todo) ||
                                       (transfer->op.off_main && !transfer->op.reads));
}

uint64_t vbl_transfers_start(struct vbl_rma *rma, bool may_send)
{
    struct vbl_transfers *transfers = &rma->transfers;
    struct transfer *transfer;
    VBL_EACH_RAIL(rail, rma, 0)
    vbl_slices_reap(rail);
    if (rma->slices.restarted)
        transfers->starting = transfers->open.next;
    rma->slices.restarted = false;
    rma->slices.copied = 0;
    if (rma->handles.got_ready && !rma->stream->inbox.closed && !rma->slices.orphans)
        while ((transfer = transfer_at(transfers, transfers->starting)) &&
               start(rma, transfer, may_send))
            transfers->starting = transfer->node.next;
    finish_those_over(rma);
    while ((transfer = transfer_at(transfers, transfers->holding)) && !holds_the_stream(transfer))
        transfers->holding = transfer->node.next;
    return transfer ? transfer->at : UINT64_MAX;
}

/* ---- Changing path ---- */

void vbl_transfers_detach(struct vbl_rma *rma)
{
    finish_those_over(rma);
    VBL_EACH (transfer, struct transfer, &rma->transfers.open, node)
        transfer->op.copies = false;
    rma->transfers.holding = rma->transfers.open.next;
}

static bool has_all_handles(const struct vbl_rma *rma, const struct vbl_op *op)
{
    for (size_t i = 0; i < op->count; i++)
        if (!vbl_handle_find(rma, op->ranges[i].handle))
            return false;
    return true;
}

/* The owner has left the old link. A write that a later message has followed there must not be
 * repeated: the owner may have put the memory to other use. It landed, unless it was refused. */
int vbl_transfers_on_ready(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    if (rma->handles.got_ready)
        return -EPROTO;
    vbl_handles_on_ready(rma);
    uint64_t received = rail->header.offset, last_refused = rail->header.size;
    VBL_EACH (transfer, struct transfer, &rma->transfers.open, node) {
        struct vbl_op *op = &transfer->op;
        op->unsure = false;
        if (!op->reads && !transfer->message && transfer->at < received &&
            !vbl_list_empty(&op->todo))
            vbl_op_stop(rma, op,
                        op->serial > last_refused || has_all_handles(rma, op) ? 0 : -EBADF);
    }
    return 0;
}

void vbl_transfers_end(struct vbl_rma *rma, int status)
{
    /* That status says that a deadline has stopped the transfer, and that nothing more lands. */
    if (status == -ETIMEDOUT)
        status = -ECONNRESET;
    VBL_EACH (transfer, struct transfer, &rma->transfers.open, node) {
        transfer->message = NULL; /* It has gone with the send queue. */
        vbl_op_stop(rma, &transfer->op, status);
        finish(rma, transfer);
    }
}
