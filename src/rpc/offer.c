/* A client's chunks: which of them a call needs, and what the server says that it did with them. */
#include "rpc/client.h"

#define CHUNK_SEGMENTS ((size_t)16)          /* as many as every NFS server takes (RFC 8267) */
#define REPLY_OVERHEAD (24 + MAX_AUTH_BYTES) /* before the results */
#define WRAP_OVERHEAD (12 + MAX_AUTH_BYTES)  /* two lengths, a sequence number and a checksum */
#define LEAST_GUESS (64 * RPC_KIB)

/* ---- Landings ---- */

static void free_landing(struct landing *landing)
{
    vbl_rpc_unpin(&landing->pin);
    free(landing->bytes);
    free(landing);
}

void vbl_rpc_landings_free(struct channel *channel)
{
    for (struct landing *landing; (landing = VBL_POP(struct landing, &channel->landings, node));)
        free_landing(landing);
}

static struct landing *idle_landing(struct channel *channel, size_t size)
{
    struct landing *best = NULL;
    VBL_EACH (landing, struct landing, &channel->landings, node) {
        if (landing->size >= size && (!best || landing->size < best->size))
            best = landing;
    }
    return best;
}

static int land(struct channel *channel, struct sink *sink, size_t size)
{
    struct landing *landing = idle_landing(channel, size);
    if (!landing) {
        /* So that there are never more than were in use at once. */
        if (!vbl_list_empty(&channel->landings))
            free_landing(VBL_POP(struct landing, &channel->landings, node));
        if (!(landing = malloc(sizeof *landing)))
            return no_memory();
        *landing = (struct landing){.bytes = calloc(1, size + !size), .size = size};
        int code = landing->bytes ? vbl_rpc_pin(&channel->link, landing->bytes, size, PEER_WRITES,
                                                &landing->pin)
                                  : no_memory();
        if (code) {
            free_landing(landing);
            return code;
        }
    }
    vbl_list_remove(&landing->node);
    *sink = (struct sink){landing->bytes, size, landing, landing->pin};
    return 0;
}

static void withdraw_sink(struct channel *channel, struct sink *sink)
{
    if (!sink->landing)
        vbl_rpc_unpin(&sink->pin);
    else if (!channel->link.ended)
        vbl_list_append(&channel->landings, &sink->landing->node);
    else
        free_landing(sink->landing);
    *sink = (struct sink){0};
}

void vbl_rpc_offer_withdraw(struct channel *channel, struct offer *offer)
{
    vbl_rpc_unpin(&offer->message_pin);
    vbl_rpc_unpin(&offer->item_pin);
    withdraw_sink(channel, &offer->item);
    withdraw_sink(channel, &offer->reply);
}

/* ---- Calls ---- */

/* Few enough that four chunks leave room in a header of either direction. */
static size_t segment_size(const struct channel *channel, size_t size)
{
    size_t wanted = channel->client->settings.options.segment_size;
    size_t most =
        MIN(CHUNK_SEGMENTS, MIN(channel->link.sizes.send, channel->link.sizes.recv) / 128);
    return wanted ? MAX(wanted, (size + most - 1) / most) : size;
}

static struct chunk describe(const struct channel *channel, struct header *header, size_t first,
                             const struct pin *pin, struct bytes bytes, size_t position)
{
    struct chunk chunk = {(uint32_t)first, 0};
    size_t step = segment_size(channel, bytes.size);
    for (size_t at = 0; at < bytes.size; at += step) {
        struct segment *segment = &header->segments[first + chunk.count++];
        *segment = vbl_rpc_segment(pin, bytes.data + at, MIN(step, bytes.size - at));
        segment->position = (uint32_t)position;
    }
    return chunk;
}

/* The first two places are the read list's. */
static struct chunk describe_sink(const struct channel *channel, struct header *header,
                                  size_t place, const struct sink *sink)
{
    return describe(channel, header, place * CHUNK_SEGMENTS, sink->pin,
                    (struct bytes){sink->bytes, sink->size}, 0);
}

static size_t size_of(const struct header *header)
{
    char bytes[HEADER_MOST];
    return vbl_rpc_header_write(header, bytes);
}

static bool returns_nothing(xdrproc_t decode)
{
    return decode == vbl_rpc_nothing || (void (*)(void))decode == (void (*)(void))xdr_void;
}

static int offer_sinks(struct channel *channel, struct call *call, size_t guess,
                       struct header *header)
{
    const struct vbl_rpc_options *options = &channel->client->settings.options;
    struct offer *offer = &call->offer;
    if (returns_nothing(call->given.decode))
        return 0;
    size_t results = call->binding->max_results ? call->binding->max_results : guess;
    size_t rest = REPLY_OVERHEAD + MIN(results, options->max_message);
    size_t item = MIN(call->item_bound, options->max_message);
    if (call->wrapped) {
        rest += WRAP_OVERHEAD + RNDUP(item);
        item = 0;
    }
    rest = MIN(rest, options->max_message);
    int code;
    if (item && HEADER_LEAST + rest + item + padding(item) > channel->link.sizes.recv) {
        offer->item = (struct sink){.bytes = call->item_buffer, .size = item};
        code = call->item_buffer ? vbl_rpc_pin(&channel->link, call->item_buffer, item, PEER_WRITES,
                                               &offer->item.pin)
                                 : land(channel, &offer->item, item);
        if (code)
            return code;
        header->writes[header->write_count++] = describe_sink(channel, header, 2, &offer->item);
    }
    if (size_of(header) + rest <= channel->link.sizes.recv)
        return 0;
    if ((code = land(channel, &offer->reply, rest)))
        return code;
    header->has_reply = true;
    header->reply = describe_sink(channel, header, 3, &offer->reply);
    return 0;
}

static void describe_reads(const struct channel *channel, const struct call *call,
                           struct header *header)
{
    const struct offer *offer = &call->offer;
    header->read_count = 0;
    if (offer->message_pin) {
        struct bytes message = {call->message.bytes, call->message.size};
        header->type = RDMA_NOMSG;
        header->read_count = describe(channel, header, 0, offer->message_pin, message, 0).count;
    }
    if (offer->item_pin) {
        struct bytes item = {call->item.data, call->item.size};
        header->read_count += describe(channel, header, header->read_count, offer->item_pin, item,
                                       call->item.position)
                                  .count;
    }
}

/* Moves the item out of the SEND if it must, and then the rest. */
static int offer_sources(struct channel *channel, struct call *call, struct header *header)
{
    struct offer *offer = &call->offer;
    const struct link *link = &channel->link;
    size_t limit = link->sizes.send;
    int code = 0;
    if (call->item.data && size_of(header) + call->message.size + RNDUP(call->item.size) > limit) {
        code = vbl_rpc_pin(link, call->item.data, call->item.size, PEER_READS, &offer->item_pin);
        describe_reads(channel, call, header);
    }
    if (!code && size_of(header) + call->message.size > limit) {
        code = vbl_rpc_pin(link, call->message.bytes, call->message.size, PEER_READS,
                           &offer->message_pin);
        describe_reads(channel, call, header);
    }
    return code;
}

static int send_header(struct channel *channel, const struct call *call,
                       const struct header *header)
{
    static const char zeros[4];
    char bytes[HEADER_MOST];
    const struct buffer *message = &call->message;
    const struct item *item = &call->item;
    struct vbl_part parts[5] = {{bytes, vbl_rpc_header_write(header, bytes), 0},
                                {message->bytes, message->size, 0}};
    size_t count = header->type == RDMA_MSG ? 2 : 1;
    if (item->data && !call->offer.item_pin) {
        parts[1].size = item->position;
        parts[count++] = (struct vbl_part){item->data, item->size, 0};
        parts[count++] = (struct vbl_part){zeros, padding(item->size), 0};
        parts[count++] =
            (struct vbl_part){message->bytes + item->position, message->size - item->position, 0};
    }
    return vbl_sendv(channel->link.conn, parts, count, NULL, call->given.flags);
}

static int try_offer(struct channel *channel, struct call *call, size_t guess)
{
    struct header header;
    int credits = call->given.done ? channel->client->settings.options.credits : ONE_WAY_CREDITS;
    vbl_rpc_header_init(&header, call->xid, (uint32_t)credits, RDMA_MSG);
    int code;
    if ((code = offer_sinks(channel, call, guess, &header)) ||
        (code = offer_sources(channel, call, &header)) ||
        (code = send_header(channel, call, &header)))
        vbl_rpc_offer_withdraw(channel, &call->offer);
    return code;
}

int vbl_rpc_offer_send(struct channel *channel, struct call *call)
{
    size_t guess = channel->client->settings.options.max_results;
    int code = try_offer(channel, call, guess);
    /* Locked memory comes free as other calls end, or when idle landings go. */
    if (code == -ENOMEM && channel->in_flight)
        return -EAGAIN;
    /* Most results are far below the most that they may be, so less room beats no call. */
    for (; code == -ENOMEM && guess; guess = guess > LEAST_GUESS ? guess / 2 : 0) {
        vbl_rpc_landings_free(channel);
        code = try_offer(channel, call, guess);
    }
    channel->client->info.long_calls += call->offer.message_pin != NULL;
    channel->client->info.read_chunks += call->offer.item_pin != NULL;
    return code;
}

/* ---- Replies ---- */

/* The chunk must be the sink's own segments, filled in order. */
static bool find_written(const struct channel *channel, const struct header *header,
                         struct chunk chunk, const struct sink *sink, struct bytes *written)
{
    size_t step = segment_size(channel, sink->size);
    *written = (struct bytes){sink->bytes, 0};
    for (size_t i = 0; i < chunk.count; i++) {
        const struct segment *got = &header->segments[chunk.first + i];
        if (!got->length)
            continue;
        if (written->size != i * step || got->length > MIN(step, sink->size - written->size))
            return false;
        struct segment ours = vbl_rpc_segment(sink->pin, sink->bytes + written->size, 0);
        if (got->handle != ours.handle || got->offset != ours.offset)
            return false;
        written->size += got->length;
    }
    return true;
}

bool vbl_rpc_offer_collect(struct call *call, const struct header *header, struct bytes *message,
                           struct bytes *placed)
{
    const struct channel *channel = call->channel;
    struct offer *offer = &call->offer;
    struct bytes reply = {0};
    bool good =
        !header->read_count && header->write_count <= (offer->item.size > 0) &&
        (!header->write_count ||
         find_written(channel, header, header->writes[0], &offer->item, placed)) &&
        (!header->has_reply || find_written(channel, header, header->reply, &offer->reply, &reply));
    vbl_rpc_unpin(&offer->item_pin);
    if (!offer->item.landing)
        vbl_rpc_unpin(&offer->item.pin);
    if (!good || (header->type == RDMA_NOMSG) != (reply.size > 0))
        return false;
    if (reply.size)
        *message = reply;
    channel->client->info.long_replies += reply.size > 0;
    channel->client->info.write_chunks += placed->size > 0;
    return true;
}
