#include "rma/rma.h"

struct vbl_rma *vbl_rma_new(struct vbl_loop *loop, struct vbl_stream *stream, struct vbl_task *task,
                            struct vbl_counters *counters)
{
    struct vbl_rma *rma = calloc(1, sizeof *rma);
    if (!rma)
        return NULL;
    *rma = (struct vbl_rma){.loop = loop, .stream = stream, .task = task, .counters = counters};
    struct vbl_list *lists[] = {&rma->to_announce, &rma->closing,    &rma->closed, &rma->to_confirm,
                                &rma->waiting,     &rma->started,    &rma->done,   &rma->spare,
                                &rma->offers.all,  &rma->pulls.holes};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    rma->offers.oldest = rma->offers.next = &rma->offers.all;
    return rma;
}

void vbl_rma_free(struct vbl_rma *rma)
{
    vbl_alarm_stop(rma->loop, &rma->alarm);
    VBL_EACH (item, struct vbl_rma_op, &rma->spare, node)
        free(item);
    vbl_slots_free(&rma->grants);
    vbl_slots_free(&rma->handles);
    free(rma);
}

/* ---- Sending ---- */

/* Behind an endless row of payloads, an acknowledgement would never find the wire idle. */
static bool stream_can_send(const struct vbl_rma *rma)
{
    const struct vbl_stream *stream = rma->stream;
    bool contended = rma->result_count || !vbl_list_empty(&rma->waiting);
    return vbl_stream_sendable(stream) || vbl_stream_ack_is_due(stream) ||
           (contended && vbl_stream_owes_ack(stream));
}

bool vbl_rma_transmit(struct vbl_rma *rma)
{
    struct vbl_stream *stream = rma->stream;
    vbl_grants_announce(rma);
    vbl_handles_confirm_revoked(rma);
    vbl_pulls_answer(rma);
    /* A handle must be known before the message that carries it. */
    bool announcing = !vbl_list_empty(&rma->to_announce);
    uint64_t barrier = vbl_transfers_start(rma, false);
    stream->barrier = vbl_offers_step(rma, announcing ? 0 : barrier);

    /* Our transfers, the peer's and the stream take turns at the wire. */
    for (int i = 0; i < 3 && vbl_rma_wire_is_free(rma); i++) {
        rma->turn = (rma->turn + 1) % 3;
        if (rma->turn == 0) {
            barrier = vbl_transfers_start(rma, true);
            stream->barrier = vbl_offers_step(rma, announcing ? 0 : barrier);
        } else if (rma->turn == 1 && stream_can_send(rma)) {
            return true;
        } else if (rma->turn == 2) {
            vbl_serve_answer(rma);
        }
    }
    return false;
}

/* ---- Receiving ---- */

static int finish_packet(struct vbl_rma *rma)
{
    rma->link->wire.in_rma = false;
    if (rma->header.kind == VBL_RMA_WRITE)
        return vbl_serve_written(rma);
    return rma->header.kind == VBL_RMA_RESULT ? vbl_transfers_end_result(rma) : 0;
}

/* A packet of any other kind is ignored. */
static int (*const handlers[])(struct vbl_rma *rma) = {
    [VBL_RMA_GRANT] = vbl_handles_on_grant,
    [VBL_RMA_READY] = vbl_transfers_on_ready,
    [VBL_RMA_REVOKE] = vbl_handles_on_revoke,
    [VBL_RMA_REVOKED] = vbl_grants_on_revoked,
    [VBL_RMA_READ] = vbl_serve_read,
    [VBL_RMA_WRITE] = vbl_serve_write,
    [VBL_RMA_RESULT] = vbl_transfers_on_result,
    [VBL_RMA_OFFER] = vbl_pulls_on_offer,
    [VBL_RMA_ANSWER] = vbl_offers_on_answer,
    [VBL_RMA_REWIND] = vbl_pulls_on_rewind,
};

int vbl_rma_on_header(struct vbl_rma *rma, const struct vbl_packet *packet)
{
    rma->header = vbl_rma_header_read(packet->body);
    rma->to = NULL;
    size_t kind = rma->header.kind;
    int code = kind < VBL_COUNT(handlers) && handlers[kind] ? handlers[kind](rma) : 0;
    return code || packet->size ? code : finish_packet(rma);
}

void vbl_rma_filled(struct vbl_rma *rma, size_t size)
{
    rma->to = rma->to ? rma->to + size : NULL;
    rma->link->wire.in_body -= size;
    rma->progress += rma->header.kind == VBL_RMA_RESULT;
}

int vbl_rma_take_payload(struct vbl_rma *rma)
{
    struct vbl_wire *wire = &rma->link->wire;
    size_t size = VBL_MIN(wire->in.size, wire->in_body);
    if (size) {
        if (rma->to)
            memcpy(rma->to, wire->in.data, size);
        vbl_span_skip(&wire->in, size);
        vbl_rma_filled(rma, size);
    }
    return wire->in_body ? 0 : finish_packet(rma);
}

/* ---- Ending ---- */

void vbl_rma_detach(struct vbl_rma *rma)
{
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rma->link);
    struct vbl_path *path = rma->link->path;
    /* A software device may go on reading a range whose export has ended, and the message would
     * look whole. */
    if (rma->offers.open)
        vbl_path_fail(path, -ECANCELED, "the path was left while a message was on offer");
    bool peer_is_quiet = !direct || direct->stop_all(path);
    rma->result_count = 0;
    rma->written = NULL;
    rma->write_outcome = VBL_GOOD;
    vbl_grants_detach(rma, peer_is_quiet);
    vbl_handles_detach(rma);
    vbl_transfers_detach(rma);
    vbl_offers_detach(rma);
    vbl_pulls_detach(rma);
    rma->cookies = 0;
    rma->link = NULL;
    vbl_schedule(rma->loop, rma->task);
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
    return vbl_transfers_raise(rma) || vbl_grants_raise(rma);
}
