/* The sender's half of a large message with no copy. When the stream comes to borrowed bytes in a
 * region, the sender exports them on each rail and offers them, and the receiver's devices read
 * them (pull.c). Without an export, an offer lets the receiver spread the bytes over the rails.
 *
 * At first the stream waits for the answer to each offer. Once one has been taken, it goes AHEAD of
 * the next ones, and takes their acknowledgement for the answer. If the receiver declines one of
 * those, it skips all that follows until the stream has gone back there. */
#include "rma/rma.h"

/* The limit keeps acknowledgements coming, and spares a new path from starting all over. */
#define MAX_OFFER (8 * VBL_MIB)
#define MIN_SPREAD (256 * VBL_KIB) /* A shorter offer is exported on the main rail alone. */
/* An offer that is declined costs a round trip. So after one, parts shorter than the first size are
 * not offered for as many bytes of the stream as the second. */
#define ALWAYS_OFFERED (256 * VBL_KIB)
#define BACK_OFF (4 * VBL_MIB)

struct offer {
    struct vbl_list node;
    struct vbl_segment *segment; /* The send queue keeps it while it is open. */
    uint64_t at;                 /* This is the offer's offset in the stream. */
    size_t offset, size;         /* It covers these bytes of the segment. */
    size_t message_size;
    struct vbl_export *exported[VBL_RAILS_MAX];
    bool open, served;
    bool over; /* The peer has no more use for it. */
};

static struct offer *offer_at(const struct vbl_offers *offers, struct vbl_list *node)
{
    return node == &offers->all ? NULL : CONTAINER_OF(node, struct offer, node);
}

static bool can_export(const struct vbl_rma *rma, const struct vbl_segment *segment)
{
    return segment->source.region && vbl_link_has_device(rma->main.link) &&
           segment->size >= rma->main.link->path->min_offer;
}

static bool is_long_enough(const struct vbl_rma *rma, const struct vbl_segment *segment,
                           size_t message_size)
{
    return message_size >= rma->offers.min_message &&
           (can_export(rma, segment) ||
            (rma->rail_count > 1 && segment->size >= VBL_WORTH_SPREADING));
}

void vbl_offers_add(struct vbl_rma *rma, struct vbl_segment *segment, size_t message_size)
{
    struct vbl_offers *offers = &rma->offers;
    if (!is_long_enough(rma, segment, message_size))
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
    return offer->at >= rma->stream->queue.sent &&
           is_long_enough(rma, offer->segment, offer->message_size) &&
           (offer->segment->size >= ALWAYS_OFFERED || offer->at >= rma->offers.back_off_until);
}

static struct vbl_extent extent_of(const struct offer *offer)
{
    const struct vbl_segment *segment = offer->segment;
    return (struct vbl_extent){segment->source.region, (uint8_t *)segment->data + offer->offset,
                               offer->size};
}

/* A rail that is too busy for it is left out. Its KEY follows the export there, as a device needs.
 */
static void export_on_extra(struct vbl_rail *rail, struct offer *offer)
{
    struct vbl_path *path = rail->link->path;
    struct vbl_remote remote;
    if (!rail->ready || !vbl_link_has_device(rail->link) || offer->size < path->min_offer / 2 ||
        !vbl_rail_is_free(rail) ||
        path->direct->export(path, extent_of(offer), VBL_REMOTE_READ, &offer->exported[rail->index],
                             &remote))
        return;
    vbl_rail_send(rail, (struct vbl_rma_header){VBL_RMA_KEY, 0, remote.key, rail->rma->offers.made,
                                                remote.address, 0});
    vbl_rail_flush(rail);
}

static int make(struct vbl_rma *rma, struct offer *offer)
{
    struct vbl_offers *offers = &rma->offers;
    struct vbl_stream *stream = rma->stream;
    struct vbl_path *path = rma->main.link->path;
    struct vbl_remote remote = {0};
    offer->served = !can_export(rma, offer->segment);
    int code = offer->served ? 0
                             : path->direct->export(path, extent_of(offer), VBL_REMOTE_READ,
                                                    &offer->exported[0], &remote);
    if (code)
        return code;
    offer->open = true;
    offer->over = false;
    offer->segment->source.users++;
    offers->open++;
    offers->made++;
    offers->ahead &= !offer->served;
    if (!offer->served && offer->segment->size >= MIN_SPREAD)
        VBL_EACH_RAIL(rail, rma, 1)
    export_on_extra(rail, offer);
    uint8_t flags = offer->served ? VBL_RMA_SERVED : offers->ahead ? VBL_RMA_AHEAD : 0;
    vbl_rail_send(&rma->main, (struct vbl_rma_header){VBL_RMA_OFFER, flags, remote.key, offer->at,
                                                      remote.address, offer->size});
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
        if (offer->at == at && offer->open && !offer->over)
            return offer;
    }
    return NULL;
}

const uint8_t *vbl_offers_find(const struct vbl_rma *rma, struct vbl_entry entry)
{
    const struct offer *offer = find(&rma->offers, entry.handle);
    if (!offer || !offer->served || entry.offset > offer->size ||
        entry.size > offer->size - entry.offset)
        return NULL;
    return extent_of(offer).bytes + entry.offset;
}

static void count_as_read(struct vbl_rma *rma, const struct offer *offer)
{
    rma->counters->direct_bytes += offer->served ? 0 : offer->size;
    vbl_rma_add_to_play(rma, offer->size);
}

int vbl_offers_on_answer(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_offers *offers = &rma->offers;
    const struct vbl_rma_header *header = &rail->header;
    bool taken = header->flags & VBL_RMA_DIRECT;
    struct offer *offer = offers->awaited ? offer_at(offers, offers->awaited)
                          : taken         ? NULL
                                          : find(offers, header->handle);
    if (!offer || offers->declined)
        return -EPROTO;
    for (struct vbl_list *node = &offer->node; node != offers->next; node = node->next)
        offer_at(offers, node)->over = true;
    if (taken) {
        count_as_read(rma, offer);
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

static void close_offer(struct vbl_offers *offers, struct offer *offer)
{
    offer->open = false;
    offer->exported[0] = NULL;
    offer->segment->source.users--;
    offers->open--;
}

/* Returns whether nothing can read its bytes any more. */
static bool withdraw(struct vbl_rma *rma, struct offer *offer)
{
    bool all = true;
    if (offer->served)
        vbl_rails_stop_sending(rma, extent_of(offer).bytes, offer->size);
    VBL_EACH_RAIL(rail, rma, 0)
    {
        struct vbl_export **exported = &offer->exported[rail->index];
        if (*exported && rail->link->path->direct->withdraw(rail->link->path, *exported))
            *exported = NULL;
        all &= !*exported;
    }
    return all;
}

/* A device ends exports in order, so several may be on their way out. */
static void end_exports(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    for (struct vbl_list *node = offers->oldest; node != offers->next; node = node->next) {
        struct offer *offer = offer_at(offers, node);
        if (offer->open && !offer->over) {
            if (node == offers->awaited || rma->stream->acked < offer->at + offer->size)
                return;
            count_as_read(rma, offer);
            offer->over = true;
        }
        if (offer->open && withdraw(rma, offer))
            close_offer(offers, offer);
        if (!offer->open && node == offers->oldest)
            offers->oldest = node->next;
    }
}

/* The declined bytes travel as any others do, and the offers after them are made again. */
static void go_back(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    uint64_t at = offer_at(offers, offers->declined)->at;
    vbl_rail_send(&rma->main, (struct vbl_rma_header){.kind = VBL_RMA_REWIND, .handle = at});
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
    if (offers->declined && !offers->open && vbl_rail_is_free(&rma->main))
        go_back(rma);
    /* A peer that has closed takes nothing more. */
    if (rma->stream->inbox.closed)
        barrier = VBL_MIN(barrier, queue->sent);
    for (struct offer *offer; !offers->awaited && !offers->declined;
         offers->next = offers->next->next) {
        if (!(offer = offer_at(offers, offers->next)) || offer->at >= barrier)
            return barrier;
        if (is_worth_making(rma, offer) &&
            (offer->at > queue->sent || offers->open == VBL_OFFERS_OPEN ||
             !vbl_rail_is_free(&rma->main) || make(rma, offer) == -EAGAIN))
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

void vbl_offers_shift(struct vbl_rma *rma, uint64_t at, size_t size)
{
    VBL_EACH (offer, struct offer, &rma->offers.all, node)
        offer->at -= offer->at > at ? size : 0;
}

void vbl_offers_leave_rail(struct vbl_rail *rail)
{
    VBL_EACH (offer, struct offer, &rail->rma->offers.all, node)
        offer->exported[rail->index] = NULL;
}

void vbl_offers_detach(struct vbl_rma *rma)
{
    struct vbl_offers *offers = &rma->offers;
    VBL_EACH (offer, struct offer, &offers->all, node)
        if (offer->open)
            close_offer(offers, offer);
    if (offers->declined)
        offer_at(offers, offers->declined)->segment->source.users--;
    offers->oldest = offers->next = offers->all.next;
    offers->awaited = offers->declined = NULL;
    offers->ahead = false;
    offers->made = 0;
}
