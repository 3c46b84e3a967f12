/* The sender's half of a large message with no copy. When the stream comes to borrowed bytes in a
 * region, the sender exports and offers them, and the receiver's device reads them (pull.c).
 *
 * At first the stream waits for the answer to each offer. Once one has been taken, it goes AHEAD of
 * the next ones, and takes their acknowledgement for the answer. If the receiver declines one of
 * those, it skips all that follows until the stream has gone back there. */
#include "rma/rma.h"

/* The limit keeps acknowledgements coming, and spares a new path from starting all over. */
#define MAX_OFFER (8 * VBL_MIB)
#define MAX_OPEN 64U
/* An offer that is declined costs a round trip. So after one, parts shorter than the first size are
 * not offered for as many bytes of the stream as the second. */
#define ALWAYS_OFFERED (256 * VBL_KIB)
#define BACK_OFF (4 * VBL_MIB)

struct offer {
    struct vbl_list node;
    struct vbl_segment *segment; /* The send queue keeps it while it is exported. */
    uint64_t at;                 /* This is the offer's offset in the stream. */
    size_t offset, size;         /* It covers these bytes of the segment. */
    size_t message_size;
    struct vbl_export *exported;
    bool over; /* The peer has no more use for the export. */
};

static struct offer *offer_at(const struct vbl_offers *offers, struct vbl_list *node)
{
    return node == &offers->all ? NULL : CONTAINER_OF(node, struct offer, node);
}

void vbl_offers_add(struct vbl_rma *rma, struct vbl_segment *segment, size_t message_size)
{
    struct vbl_offers *offers = &rma->offers;
    if (segment->size < rma->link->path->min_offer || message_size < offers->min_message)
        return;
    /* The receiver wants to see the first bytes before it names a buffer. */
    for (size_t done = VBL_HEAD_SIZE; done < segment->size; done += MAX_OFFER) {
        struct offer *offer = malloc(sizeof *offer);
        if (!offer)
            return;
        *offer = (struct offer){.segment = segment,
                                .at = rma->stream->queue.end - segment->size + done,
                                .offset = done,
                                .size = VBL_MIN(segment->size - done, MAX_OFFER),
                                .message_size = message_size};
        vbl_list_append(&offers->all, &offer->node);
        if (offers->oldest == &offers->all)
            offers->oldest = &offer->node;
        if (offers->next == &offers->all)
            offers->next = &offer->node;
    }
}

static bool is_worth_making(const struct vbl_rma *rma, const struct offer *offer)
{
    return offer->at >= rma->stream->queue.sent && offer->message_size >= rma->offers.min_message &&
           offer->segment->size >= rma->link->path->min_offer &&
           (offer->segment->size >= ALWAYS_OFFERED || offer->at >= rma->offers.back_off_until);
}

static int make(struct vbl_rma *rma, struct offer *offer)
{
    struct vbl_offers *offers = &rma->offers;
    struct vbl_stream *stream = rma->stream;
    struct vbl_path *path = rma->link->path;
    struct vbl_segment *segment = offer->segment;
    struct vbl_range range = {segment->source.region, (uint8_t *)segment->data + offer->offset,
                              offer->size};
    struct vbl_remote remote;
    int code = path->direct->export(path, range, VBL_REMOTE_READ, &offer->exported, &remote);
    if (code)
        return code;
    offer->over = false;
    segment->source.users++;
    offers->open++;
    vbl_rma_send(rma, (struct vbl_rma_header){VBL_RMA_OFFER, offers->ahead ? VBL_RMA_AHEAD : 0,
                                              remote.key, offer->at, remote.address, offer->size});
    stream->sent_max = VBL_MAX(stream->sent_max, offer->at + offer->size);
    if (offers->ahead)
        vbl_sendq_advance(&stream->queue, offer->size);
    else
        offers->awaited = &offer->node;
    return 0;
}

/* Returns the open offer at this offset, or NULL. */
static struct offer *find(const struct vbl_offers *offers, uint64_t at)
{
    for (struct vbl_list *node = offers->oldest; node != offers->next; node = node->next) {
        struct offer *offer = offer_at(offers, node);
        if (offer->at == at && offer->exported && !offer->over)
            return offer;
    }
    return NULL;
}

int vbl_offers_on_answer(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    const struct vbl_rma_header *header = &rma->header;
    bool taken = header->flags & VBL_RMA_DIRECT;
    struct offer *offer = offers->awaited ? offer_at(offers, offers->awaited)
                          : taken         ? NULL
                                          : find(offers, header->handle);
    if (!offer || offers->declined)
        return -EPROTO;
    for (struct vbl_list *node = &offer->node; node != offers->next; node = node->next)
        offer_at(offers, node)->over = true;
    if (taken) {
        rma->counters->direct_bytes += offer->size;
        vbl_sendq_advance(&rma->stream->queue, offer->size);
    } else {
        offers->back_off_until = offer->at + BACK_OFF;
        offers->declined = offers->awaited ? NULL : &offer->node;
        offer->segment->source.users += !offers->awaited; /* The stream will come back to it. */
    }
    offers->awaited = NULL;
    offers->ahead = taken && (header->flags & VBL_RMA_AHEAD);
    offers->min_message = header->size;
    return 0;
}

static void forget_export(struct vbl_offers *offers, struct offer *offer)
{
    offer->exported = NULL;
    offer->segment->source.users--;
    offers->open--;
}

/* The device ends exports in order, so several may be on their way out. */
static void end_exports(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    struct vbl_path *path = rma->link->path;
    for (struct vbl_list *node = offers->oldest; node != offers->next; node = node->next) {
        struct offer *offer = offer_at(offers, node);
        if (offer->exported && !offer->over) {
            if (node == offers->awaited || rma->stream->acked < offer->at + offer->size)
                return;
            rma->counters->direct_bytes += offer->size;
            offer->over = true;
        }
        if (offer->exported && path->direct->withdraw(path, offer->exported))
            forget_export(offers, offer);
        if (!offer->exported && node == offers->oldest)
            offers->oldest = node->next;
    }
}

/* The declined bytes travel as any others do, and the offers after them are made again. */
static void go_back(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    uint64_t at = offer_at(offers, offers->declined)->at;
    vbl_rma_send(rma, (struct vbl_rma_header){.kind = VBL_RMA_REWIND, .handle = at});
    rma->stream->sent_max = VBL_MAX(rma->stream->sent_max, rma->stream->queue.sent);
    vbl_sendq_seek(&rma->stream->queue, at);
    offer_at(offers, offers->declined)->segment->source.users--;
    offers->oldest = offers->next = offers->declined->next;
    offers->declined = NULL;
}

uint64_t vbl_offers_step(struct vbl_rma *rma, uint64_t barrier)
{
    struct vbl_offers *offers = &rma->offers;
    const struct vbl_sendq *queue = &rma->stream->queue;
    end_exports(rma);
    if (offers->declined && !offers->open && vbl_rma_wire_is_free(rma))
        go_back(rma);
    /* A peer that has closed takes nothing more. */
    if (rma->stream->inbox.closed)
        barrier = VBL_MIN(barrier, queue->sent);
    for (struct offer *offer; !offers->awaited && !offers->declined;
         offers->next = offers->next->next) {
        if (!(offer = offer_at(offers, offers->next)) || !vbl_link_has_device(rma->link) ||
            offer->at >= barrier)
            return barrier;
        if (is_worth_making(rma, offer) &&
            (offer->at > queue->sent || offers->open == MAX_OPEN || !vbl_rma_wire_is_free(rma) ||
             make(rma, offer) == -EAGAIN))
            return offer->at;
    }
    return VBL_MIN(barrier, queue->sent);
}

void vbl_offers_trim(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    VBL_EACH (offer, struct offer, &offers->all, node) {
        if (offer->at >= rma->stream->queue.base)
            return;
        if (offers->oldest == &offer->node)
            offers->oldest = offer->node.next;
        if (offers->next == &offer->node)
            offers->next = offer->node.next;
        vbl_list_unlink(&offer->node);
        free(offer);
    }
}

void vbl_offers_detach(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    VBL_EACH (offer, struct offer, &offers->all, node)
        if (offer->exported)
            forget_export(offers, offer);
    if (offers->declined)
        offer_at(offers, offers->declined)->segment->source.users--;
    offers->oldest = offers->next = offers->all.next;
    offers->awaited = offers->declined = NULL;
    offers->ahead = false;
}
