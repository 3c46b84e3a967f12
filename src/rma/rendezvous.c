/* Large messages with no copy. When the stream comes to borrowed bytes in a region, the sender
 * exports them, offers them and waits. If the receiver has named a buffer in a region of its
 * own, its device reads them there; otherwise it declines, and they travel as any others do. */
#include "rma/rma.h"

/* The limit keeps acknowledgements coming, and spares a new path from starting all over. */
#define MAX_OFFER (8 * VBL_MIB)

struct offer {
    struct vbl_list node;
    struct vbl_range range;
    uint64_t at; /* This is its offset in the stream. */
    bool passed; /* The stream need not wait for it on this link. */
};

/* ---- The sender ---- */

void vbl_rendezvous_add(struct vbl_rma *rma, vbl_region *region, const void *data, size_t size)
{
    /* The receiver wants to see the first bytes before it names a buffer. */
    for (size_t done = VBL_HEAD_SIZE; done < size; done += MAX_OFFER) {
        struct offer *offer = malloc(sizeof *offer);
        if (!offer)
            return;
        *offer = (struct offer){
            .range = {region, (uint8_t *)data + done, VBL_MIN(size - done, MAX_OFFER)},
            .at = rma->stream->queue.end - size + done};
        region->users++;
        vbl_list_add(&rma->offers, &offer->node);
    }
}

static struct offer *next_offer(const struct vbl_rma *rma)
{
    VBL_EACH (offer, struct offer, &rma->offers, node)
        if (!offer->passed && offer->at >= rma->stream->queue.sent)
            return offer;
    return NULL;
}

/* Returns whether the stream has to wait for it. */
static bool make_offer(struct vbl_rma *rma, struct offer *offer)
{
    struct vbl_path *path = rma->link->path;
    struct vbl_remote remote;
    int code = path->direct->export(path, offer->range, VBL_REMOTE_READ, &rma->on_offer, &remote);
    if (code) {
        offer->passed = code != -EAGAIN;
        return !offer->passed;
    }
    vbl_rma_send(rma, (struct vbl_rma_header){VBL_RMA_OFFER, 0, remote.key, offer->at,
                                              remote.address, offer->range.size});
    rma->stream->sent_max = VBL_MAX(rma->stream->sent_max, offer->at + offer->range.size);
    return true;
}

int vbl_rendezvous_on_answer(struct vbl_rma *rma)
{
    if (!rma->on_offer || rma->answer)
        return -EPROTO;
    rma->answer = rma->header.flags & VBL_RMA_DIRECT ? VBL_TAKEN : VBL_DECLINED;
    return 0;
}

static void act_on_answer(struct vbl_rma *rma)
{
    struct offer *offer = next_offer(rma);
    offer->passed = true;
    if (rma->answer == VBL_TAKEN) {
        rma->counters->direct_bytes += offer->range.size;
        vbl_sendq_advance(&rma->stream->queue, offer->range.size);
        (void)vbl_stream_on_ack(rma->stream, rma->stream->acked);
    }
    rma->on_offer = NULL;
    rma->answer = VBL_UNANSWERED;
}

void vbl_rendezvous_trim(struct vbl_rma *rma)
{
    VBL_EACH (offer, struct offer, &rma->offers, node) {
        if (offer->at >= rma->stream->queue.base)
            return;
        offer->range.region->users--;
        vbl_list_remove(&offer->node);
        free(offer);
    }
}

/* ---- The receiver ---- */

int vbl_rendezvous_on_offer(struct vbl_rma *rma)
{
    const struct vbl_rma_header *header = &rma->header;
    const struct vbl_inbox *inbox = &rma->stream->inbox;
    if (rma->pull.open || header->handle != rma->stream->received - rma->stream->duplicates)
        return -EPROTO;
    bool named = inbox->state == VBL_INBOX_BODY && !inbox->block && !inbox->discard &&
                 !vbl_inbox_stalled(inbox) && !inbox->backlog && !rma->stream->duplicates;
    rma->pull = (struct vbl_pull){.open = true, .remote = {header->offset, header->word}};
    if (!named || !vbl_link_has_device(rma->link) || !header->size || header->size > inbox->left)
        return 0;
    vbl_region *region = vbl_region_find(rma->loop, inbox->to, header->size, VBL_LOCAL_WRITE);
    rma->pull.range = (struct vbl_range){region, inbox->to, (size_t)header->size};
    if (region)
        region->users++;
    return 0;
}

static void stop_pull(struct vbl_pull *pull)
{
    if (pull->range.region)
        pull->range.region->users--;
    pull->range.region = NULL;
}

static void continue_pull(struct vbl_rma *rma)
{
    struct vbl_pull *pull = &rma->pull;
    struct vbl_path *path = rma->link->path;
    while (pull->started < pull->range.size) {
        struct vbl_range rest = {pull->range.region, pull->range.bytes + pull->started,
                                 pull->range.size - pull->started};
        struct vbl_remote remote = {pull->remote.address + pull->started, pull->remote.key};
        ssize_t size = path->direct->transfer(path, true, rest, remote, rma->cookies + 1);
        if (size < 0 && size != -EAGAIN && path->completed >= pull->cookie)
            stop_pull(pull); /* All of it comes again, as a copy. */
        if (size < 0)
            return;
        pull->cookie = ++rma->cookies;
        pull->started += (size_t)size;
    }
    if (path->completed < pull->cookie)
        return;
    struct vbl_stream *stream = rma->stream;
    vbl_inbox_filled(&stream->inbox, pull->range.size);
    stream->received += pull->range.size;
    stream->recv_limit = VBL_MAX(stream->recv_limit, stream->received);
    rma->counters->direct_bytes += pull->range.size;
    pull->taken = true;
    stop_pull(pull);
    vbl_schedule(rma->loop, rma->task);
}

/* ---- Both ---- */

uint64_t vbl_rendezvous_step(struct vbl_rma *rma, uint64_t barrier)
{
    struct vbl_pull *pull = &rma->pull;
    if (pull->range.region)
        continue_pull(rma);
    if (pull->open && !pull->range.region && vbl_rma_wire_is_free(rma)) {
        pull->open = false;
        vbl_rma_send(rma, (struct vbl_rma_header){.kind = VBL_RMA_ANSWER,
                                                  .flags = pull->taken ? VBL_RMA_DIRECT : 0});
    }
    if (rma->answer && rma->link->path->direct->unexport(rma->link->path, rma->on_offer))
        act_on_answer(rma);

    /* A peer that has closed takes nothing more. */
    if (rma->stream->inbox.closed)
        barrier = VBL_MIN(barrier, rma->stream->queue.sent);
    struct offer *offer;
    while (vbl_link_has_device(rma->link) && (offer = next_offer(rma)) && offer->at < barrier)
        if (rma->on_offer || offer->at > rma->stream->queue.sent || !vbl_rma_wire_is_free(rma) ||
            make_offer(rma, offer))
            return offer->at;
    return rma->on_offer ? VBL_MIN(barrier, rma->stream->queue.sent) : barrier;
}

void vbl_rendezvous_detach(struct vbl_rma *rma)
{
    stop_pull(&rma->pull);
    rma->pull.open = false;
    rma->on_offer = NULL;
    rma->answer = VBL_UNANSWERED;
    VBL_EACH (offer, struct offer, &rma->offers, node)
        offer->passed = false;
}
