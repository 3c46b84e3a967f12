/* The sender's half of a lent message. The peer first maps the message's region, which it keeps for
 * later ones. The stream then skips the message, and a packet says where it lies (borrow.c).
 *
 * A loan is out until the peer returns it or has left the path, even if the connection has ended.
 */
#include "rma/rma.h"

/* The peer's mapping keeps a region's memory alive, so one that is not in use is ended. */
#define IDLE_AFTER (1000 * VBL_MS)

struct share {
    enum { UNUSED, ASKED, MAPPED, REFUSED } state;
    uint64_t region;
    struct vbl_export *exported;
    unsigned out;
    bool used_lately, expired;
};

struct loan {
    struct vbl_list node;
    vbl_region *region;
    struct vbl_segment *segment; /* It has this until it is lent. */
    uint64_t at, end;            /* Its record lies between these offsets of the stream. */
    struct share *share;
    const void *token;
    int status;
};

struct vbl_loans {
    struct vbl_rma *rma;
    struct vbl_list waiting, out, over;
    uint64_t lent, returned;
    struct share shares[VBL_SHARES_MAX];
    bool any_expired;
    struct vbl_alarm alarm;
};

static void expire(struct vbl_alarm *alarm)
{
    struct vbl_loans *loans = CONTAINER_OF(alarm, struct vbl_loans, alarm);
    for (struct share *share = loans->shares; share < loans->shares + VBL_SHARES_MAX; share++) {
        share->expired = share->state > ASKED && !share->used_lately && !share->out;
        share->used_lately = false;
        loans->any_expired |= share->expired;
        if (share->state && !share->expired)
            vbl_alarm_in(loans->rma->loop, alarm, IDLE_AFTER);
    }
    if (loans->any_expired)
        vbl_rma_schedule(loans->rma);
}

bool vbl_loans_add(struct vbl_rma *rma, struct vbl_segment *segment, vbl_region *region)
{
    struct vbl_loans *loans = rma->loans;
    if (!loans) {
        if (!(loans = rma->loans = calloc(1, sizeof *loans)))
            return false;
        loans->rma = rma;
        loans->alarm.fire = expire;
        vbl_list_init(&loans->waiting);
        vbl_list_init(&loans->out);
        vbl_list_init(&loans->over);
    }
    struct loan *loan = malloc(sizeof *loan);
    if (!loan)
        return false;
    uint64_t end = rma->stream->queue.end;
    *loan = (struct loan){
        .region = region, .segment = segment, .at = end - segment->size - VBL_RECORD_HEAD};
    vbl_list_append(&loans->waiting, &loan->node);
    return true;
}

static void free_loan(struct loan *loan)
{
    vbl_list_remove(&loan->node);
    vbl_region_put(loan->region);
    free(loan);
}

/* ---- Sharing regions ---- */

static void end_share(struct vbl_rma *rma, struct share *share)
{
    struct vbl_path *path = rma->main.link->path;
    if (share->exported) {
        path->direct->unexport(path, share->exported);
        vbl_rail_send(&rma->main,
                      (struct vbl_rma_header){.kind = VBL_RMA_UNSHARE,
                                              .handle = (uint64_t)(share - rma->loans->shares)});
    }
    *share = (struct share){0};
}

static void end_expired_shares(struct vbl_rma *rma)
{
    struct vbl_loans *loans = rma->loans;
    for (struct share *share = loans->shares; share < loans->shares + VBL_SHARES_MAX; share++) {
        if (!vbl_rail_is_free(&rma->main))
            return;
        if (share->expired)
            end_share(rma, share);
    }
    loans->any_expired = false;
}

/* Returns the region's, or else one that can become that, or NULL if all have loans out. */
static struct share *find_share(struct vbl_loans *loans, const vbl_region *region)
{
    struct share *other = NULL;
    for (struct share *share = loans->shares; share < loans->shares + VBL_SHARES_MAX; share++) {
        if (share->region == region->id)
            return share;
        if (!share->out && (!other || (other->state && !share->state)))
            other = share;
    }
    return other;
}

static void ask(struct vbl_rma *rma, struct share *share, vbl_region *region)
{
    struct vbl_path *path = rma->main.link->path;
    struct vbl_remote remote;
    int code = path->direct->export(path, (struct vbl_extent){region, region->memory, region->size},
                                    0, &share->exported, &remote);
    if (code == -EAGAIN)
        return;
    share->region = region->id;
    share->state = code ? REFUSED : ASKED;
    if (!code)
        vbl_rail_send(&rma->main, (struct vbl_rma_header){VBL_RMA_SHARE, 0, remote.key,
                                                          (uint64_t)(share - rma->loans->shares),
                                                          remote.address, region->size});
    if (!rma->loans->alarm.at)
        vbl_alarm_in(rma->loop, &rma->loans->alarm, IDLE_AFTER);
}

int vbl_loans_on_shared(struct vbl_rail *rail)
{
    struct vbl_loans *loans = rail->rma->loans;
    const struct vbl_rma_header *header = &rail->header;
    if (!loans || header->handle >= VBL_SHARES_MAX || loans->shares[header->handle].state != ASKED)
        return -EPROTO;
    loans->shares[header->handle].state = header->flags & VBL_RMA_DIRECT ? MAPPED : REFUSED;
    return 0;
}

/* ---- Lending ---- */

static void lend(struct vbl_rma *rma, struct loan *loan, struct share *share)
{
    struct vbl_stream *stream = rma->stream;
    struct vbl_segment *segment = loan->segment;
    vbl_rail_send(&rma->main, (struct vbl_rma_header){
                                  .kind = VBL_RMA_LEND,
                                  .handle = (uint64_t)(share - rma->loans->shares),
                                  .offset = (uint64_t)(segment->data - loan->region->memory),
                                  .size = segment->size});
    rma->counters->lent_bytes += segment->size;
    rma->counters->direct_bytes += segment->size;
    rma->loans->lent++;
    vbl_list_move(&rma->loans->out, &loan->node);
    loan->share = share;
    loan->token = segment->token;
    loan->end = loan->at + VBL_RECORD_HEAD + segment->size;
    loan->segment = NULL;
    share->out++;
    segment->notify = VBL_NONE;
    vbl_sendq_advance(&stream->queue, VBL_RECORD_HEAD + segment->size);
    vbl_stream_trim(stream);
}

/* Returns whether the stream can go on past it, having lent it or not. */
static bool try_to_lend(struct vbl_rma *rma, struct loan *loan)
{
    struct vbl_loans *loans = rma->loans;
    struct share *share = find_share(loans, loan->region);
    if (share && share->region != loan->region->id) {
        end_share(rma, share);
        if (vbl_rail_is_free(&rma->main))
            ask(rma, share, loan->region);
    }
    if (!share || share->state == REFUSED) {
        free_loan(loan);
        return true;
    }
    share->used_lately = true;
    share->expired = false;
    if (share->state != MAPPED || loans->lent - loans->returned == VBL_LOANS_MAX ||
        rma->stream->queue.sent >= rma->stream->send_limit)
        return false;
    if (!loans->alarm.at)
        vbl_alarm_in(rma->loop, &loans->alarm, IDLE_AFTER);
    lend(rma, loan, share);
    return true;
}

uint64_t vbl_loans_step(struct vbl_rma *rma, uint64_t barrier)
{
    const struct vbl_stream *stream = rma->stream;
    if (rma->loans->any_expired)
        end_expired_shares(rma);
    /* A peer that has closed takes nothing more. */
    if (stream->inbox.closed)
        barrier = VBL_MIN(barrier, stream->queue.sent);
    VBL_EACH (loan, struct loan, &rma->loans->waiting, node)
        if (loan->at >= barrier || loan->at > stream->queue.sent || !vbl_rail_is_free(&rma->main) ||
            !try_to_lend(rma, loan))
            return VBL_MIN(loan->at, barrier);
    return barrier;
}

void vbl_loans_shift(struct vbl_rma *rma, uint64_t at, size_t size)
{
    if (rma->loans)
        VBL_EACH (loan, struct loan, &rma->loans->waiting, node)
            loan->at -= loan->at > at ? size : 0;
}

/* ---- Getting them back ---- */

static void take_back(struct vbl_rma *rma, int status)
{
    struct loan *loan = VBL_POP(struct loan, &rma->loans->out, node);
    loan->share->out--;
    loan->status = rma->stream->acked >= loan->end ? 0 : status;
    rma->loans->returned++;
    vbl_list_append(&rma->loans->over, &loan->node);
    vbl_rma_schedule(rma);
}

int vbl_loans_on_return(struct vbl_rail *rail)
{
    struct vbl_loans *loans = rail->rma->loans;
    if (!loans || rail->header.size > loans->lent)
        return -EPROTO;
    while (loans->returned < rail->header.size)
        take_back(rail->rma, 0);
    return 0;
}

/* A connection never leaves shared memory, so this is its end. */
void vbl_loans_detach(struct vbl_rma *rma)
{
    if (!rma->loans)
        return;
    vbl_alarm_stop(rma->loop, &rma->loans->alarm);
    VBL_EACH (loan, struct loan, &rma->loans->waiting, node)
        free_loan(loan);
}

bool vbl_loans_are_out(const struct vbl_rma *rma)
{
    return rma && rma->loans && !vbl_list_empty(&rma->loans->out);
}

void vbl_loans_end(struct vbl_rma *rma, int status)
{
    while (vbl_loans_are_out(rma))
        take_back(rma, status);
}

bool vbl_loans_go_with_loop(const struct vbl_rma *rma)
{
    VBL_EACH (loan, struct loan, &rma->loans->out, node)
        if (loan->region->loop != rma->loop || !loan->region->allocated)
            return false;
    return true;
}

bool vbl_loans_raise(struct vbl_rma *rma)
{
    struct loan *loan = rma->loans ? VBL_FIRST(struct loan, &rma->loans->over, node) : NULL;
    if (!loan)
        return false;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_SENT);
    event->data = loan->token;
    event->status = loan->status;
    free_loan(loan);
    return true;
}

void vbl_loans_free(struct vbl_rma *rma)
{
    free(rma->loans);
}
