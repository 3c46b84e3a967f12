#include "rma/rma.h"

struct vbl_rma *vbl_rma_new(const struct vbl_rma *owner)
{
    struct vbl_rma *rma = malloc(sizeof *rma);
    if (!rma)
        return NULL;
    *rma = *owner;
    struct vbl_list *lists[] = {
        &rma->grants.granted, &rma->grants.to_announce, &rma->grants.closing,  &rma->grants.closed,
        &rma->grants.spare,   &rma->handles.to_confirm, &rma->slices.spare,    &rma->slices.parked,
        &rma->transfers.open, &rma->transfers.done,     &rma->transfers.spare, &rma->offers.all,
        &rma->pulls.holes};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    rma->transfers.starting = rma->transfers.holding = &rma->transfers.open;
    rma->offers.oldest = rma->offers.next = &rma->offers.all;
    vbl_rail_init(&rma->main, rma);
    return rma;
}

void vbl_rma_free(struct vbl_rma *rma)
{
    vbl_alarm_stop(rma->loop, &rma->grants.alarm);
    vbl_transfers_free(rma);
    vbl_slices_free(rma);
    vbl_loans_free(rma);
    vbl_block_put_all(&rma->loop->blocks, &rma->refusals.waiting.head);
    vbl_slots_free(&rma->grants.slots);
    vbl_slots_free(&rma->handles.slots);
    free(rma->borrowed);
    free(rma->main.lists);
    free(rma);
}

/* ---- Sending ---- */

/* Behind an endless row of payloads, an acknowledgement would never find the wire idle. */
static bool stream_can_send(const struct vbl_rma *rma)
{
    const struct vbl_stream *stream = rma->stream;
    bool contended = rma->main.result_count || rma->transfers.starting != &rma->transfers.open;
    return vbl_stream_sendable(stream) || vbl_stream_ack_is_due(stream) ||
           (contended && vbl_stream_owes_ack(stream));
}

static void start_ours(struct vbl_rma *rma, bool may_send)
{
    uint64_t barrier = vbl_transfers_start(rma, may_send);
    if (rma->pulls.served)
        vbl_pulls_start(rma, may_send);
    /* A handle must be known before the message that carries it. */
    if (!vbl_list_empty(&rma->grants.to_announce))
        barrier = 0;
    rma->stream->barrier =
        rma->loans ? vbl_loans_step(rma, barrier) : vbl_offers_step(rma, barrier);
}

bool vbl_rma_transmit(struct vbl_rma *rma)
{
    vbl_grants_announce(rma);
    vbl_rails_answer(rma);
    vbl_pulls_answer(rma);
    if (rma->borrowed)
        vbl_borrowed_answer(rma);
    VBL_EACH_RAIL(rail, rma, 1)
    vbl_rail_transmit(rail);
    VBL_EACH_RAIL(rail, rma, 0)
    vbl_slices_reap(rail);
    vbl_handles_confirm_revoked(rma);
    start_ours(rma, false);

    /* Our transfers, the peer's and the stream take turns at the wire. */
    for (int i = 0; i < 3 && vbl_rail_is_free(&rma->main); i++) {
        rma->turn = (rma->turn + 1) % 3;
        if (rma->turn == 0)
            start_ours(rma, true);
        else if (rma->turn == 1 && stream_can_send(rma))
            return true;
        else if (rma->turn == 2)
            vbl_serve_answer(&rma->main);
    }
    return false;
}

/* ---- Receiving ---- */

static int on_taken(struct vbl_rail *rail)
{
    rail->ready = true;
    return 0;
}

/* A packet of any other kind is ignored. */
static const struct {
    int (*on_main)(struct vbl_rail *rail), (*on_extra)(struct vbl_rail *rail);
} handlers[] = {
    [VBL_RMA_GRANT] = {vbl_handles_on_grant, vbl_handles_on_extra_grant},
    [VBL_RMA_READY] = {vbl_transfers_on_ready, on_taken},
    [VBL_RMA_REVOKE] = {vbl_handles_on_revoke, NULL},
    [VBL_RMA_REVOKED] = {vbl_grants_on_revoked, NULL},
    [VBL_RMA_READ] = {vbl_serve_request, vbl_serve_request},
    [VBL_RMA_WRITE] = {vbl_serve_request, vbl_serve_request},
    [VBL_RMA_RESULT] = {vbl_slices_on_result, vbl_slices_on_result},
    [VBL_RMA_OFFER] = {vbl_pulls_on_offer, NULL},
    [VBL_RMA_ANSWER] = {vbl_offers_on_answer, NULL},
    [VBL_RMA_REWIND] = {vbl_pulls_on_rewind, NULL},
    [VBL_RMA_KEY] = {NULL, vbl_pulls_on_key},
    [VBL_RMA_DROP] = {vbl_rails_on_drop, NULL},
    [VBL_RMA_DROPPED] = {vbl_slices_on_dropped, NULL},
    [VBL_RMA_SHARE] = {vbl_borrowed_on_share, NULL},
    [VBL_RMA_SHARED] = {vbl_loans_on_shared, NULL},
    [VBL_RMA_UNSHARE] = {vbl_borrowed_on_unshare, NULL},
    [VBL_RMA_LEND] = {vbl_borrowed_on_lend, NULL},
    [VBL_RMA_RETURN] = {vbl_loans_on_return, NULL},
};

static int finish_packet(struct vbl_rail *rail)
{
    uint8_t kind = rail->header.kind;
    rail->link->wire.in_rma = false;
    rail->to.left = 0;
    if (kind == VBL_RMA_READ || kind == VBL_RMA_WRITE)
        return vbl_serve_finish(rail);
    return kind == VBL_RMA_RESULT ? vbl_slices_end_result(rail) : 0;
}

int vbl_rma_on_header(struct vbl_rail *rail, const struct vbl_packet *packet)
{
    rail->header = vbl_rma_header_read(packet->body);
    size_t kind = rail->header.kind < VBL_COUNT(handlers) ? rail->header.kind : 0;
    int (*handle)(struct vbl_rail *) =
        rail->index ? handlers[kind].on_extra : handlers[kind].on_main;
    int code = handle ? handle(rail) : 0;
    return code || packet->size ? code : finish_packet(rail);
}

int vbl_rma_on_payload(struct vbl_rail *rail)
{
    vbl_rail_take_payload(rail);
    int code = rail->in_list && !rail->to.left ? vbl_serve_list(rail) : 0;
    return code || rail->link->wire.in_body ? code : finish_packet(rail);
}

/* ---- Ending ---- */

void vbl_rma_detach(struct vbl_rma *rma)
{
    VBL_EACH_RAIL(rail, rma, 1)
    vbl_rail_close(rail);
    bool peer_is_quiet = vbl_rail_stop(&rma->main);
    /* The link may yet drain, when its packet's parts are no longer ours. */
    if (rma->main.link->wire.out_payload.left && !rma->main.link->path->error.code)
        vbl_rail_stop_sending(&rma->main);
    vbl_slices_take_back(&rma->main);
    vbl_grants_detach(rma, peer_is_quiet);
    vbl_handles_detach(rma);
    vbl_transfers_detach(rma);
    vbl_offers_detach(rma);
    vbl_pulls_detach(rma);
    vbl_loans_detach(rma);
    rma->main.link = NULL;
    rma->main.bytes = 0;
    vbl_rma_schedule(rma);
}

void vbl_rma_end(struct vbl_rma *rma, int status)
{
    vbl_grants_end(rma);
    vbl_transfers_end(rma, status);
    vbl_pulls_end(rma);
}

bool vbl_rma_raise(struct vbl_rma *rma)
{
    vbl_offers_trim(rma);
    return vbl_refusals_raise(rma) || vbl_transfers_raise(rma) || vbl_grants_raise(rma) ||
           vbl_loans_raise(rma);
}

bool vbl_rma_device_is_busy(const struct vbl_rma *rma)
{
    if (!rma || !rma->main.link)
        return false;
    const struct vbl_path *path = rma->main.link->path;
    const struct vbl_list *slices = &rma->main.direct.slices;
    return rma->offers.open || rma->pulls.starting || path->transferring ||
           (!vbl_list_empty(slices) &&
            CONTAINER_OF(slices->prev, struct vbl_slice, node)->cookie > path->completed);
}
