/* A connection's two streams: offsets, acknowledgements and the byte window. They outlive paths. */
#ifndef VBL_STREAM_H
#define VBL_STREAM_H

#include "proto/inbox.h"
#include "proto/sendq.h"
#include "proto/wire.h"

#define VBL_WINDOW_LEAST (4 * VBL_KIB)
#define VBL_WINDOW_MOST ((size_t)1 << 30) /* offsets travel as their low 32 bits */
#define VBL_OUTPUT_PARTS 64

struct vbl_stream {
    struct vbl_sendq queue;
    uint64_t acked;      /* the peer has taken this much */
    uint64_t peer_limit; /* and allows this much */
    uint64_t hold;       /* bytes from here on wait for something that must go first */
    uint64_t sent_most;  /* on earlier paths, or offered */
    bool lossless;       /* the path needs no log */

    uint64_t received, limit;
    uint64_t told_received, told_limit;
    uint64_t repeats; /* bytes that the path will bring a second time */
    bool in_step;     /* the peer has said where its stream goes on */
    size_t window;
    struct vbl_inbox inbox;
};

/* What to hand to the path next. */
struct vbl_output {
    struct iovec parts[VBL_OUTPUT_PARTS];
    size_t count, size;
};

/* With the limits that both ends have agreed. */
void vbl_stream_start(struct vbl_stream *stream, size_t window, size_t max_message);

/* On a new path: returns the offset from which we send again. */
uint64_t vbl_stream_rewind(struct vbl_stream *stream, bool lossless);
/* The peer's bytes on this path start at `offset`. Fails with -EPROTO. */
int vbl_stream_expect(struct vbl_stream *stream, uint64_t offset);
/* Fails with -EPROTO if it covers bytes that were never sent. */
int vbl_stream_ack(struct vbl_stream *stream, uint64_t acked);

/* Takes a DATA packet's head. Fails with -EPROTO. */
static inline int vbl_stream_head(struct vbl_stream *stream, const struct vbl_packet *packet)
{
    uint32_t acked = packet->ack - (uint32_t)stream->acked;
    uint32_t allowed = packet->limit - (uint32_t)stream->peer_limit;
    if (!stream->in_step || allowed > INT32_MAX ||
        stream->received - stream->repeats + packet->size > stream->limit)
        return -EPROTO;
    stream->peer_limit += allowed;
    return acked ? vbl_stream_ack(stream, stream->acked + acked) : 0;
}

/* Whether the next bytes start a packet and a record, and a message could be delivered at once. */
static inline bool vbl_stream_is_between(const struct vbl_stream *stream,
                                         const struct vbl_wire *wire)
{
    const struct vbl_inbox *inbox = &stream->inbox;
    return !(wire->in_body | wire->in_head_size | stream->repeats | inbox->state |
             inbox->word_size | inbox->backlog) &&
           !(inbox->paused || inbox->stream || inbox->discard || inbox->ended || inbox->closed);
}

/* Then takes the bytes at hand if they are just one good packet with one message. */
static inline bool vbl_stream_take_single(struct vbl_stream *stream, struct vbl_wire *wire)
{
    const size_t heads = VBL_PACKET_HEAD + VBL_RECORD_HEAD;
    const uint8_t *bytes = wire->in.data;
    size_t size = wire->in.size - heads;
    if (wire->in.size < heads || size >= stream->inbox.large || size > stream->inbox.max_message ||
        vbl_get32(bytes) != (VBL_RECORD_HEAD + size) << 8 ||
        vbl_get32(bytes + VBL_PACKET_HEAD) != size)
        return false;
    struct vbl_packet packet = {
        .size = VBL_RECORD_HEAD + size, .ack = vbl_get32(bytes + 4), .limit = vbl_get32(bytes + 8)};
    if (vbl_stream_head(stream, &packet))
        return false;
    stream->received += packet.size;
    wire->in.size = 0;
    vbl_inbox_emit(&stream->inbox, bytes + heads, size);
    return true;
}

/* Takes what it can of the packet's body. Fails as the inbox does. */
int vbl_stream_body(struct vbl_stream *stream, struct vbl_wire *wire);

/* Extends the peer's credit. Not while messages are lent, for they may yet be put back. */
static inline void vbl_stream_open_window(struct vbl_stream *stream)
{
    if (stream->inbox.backlog < stream->window)
        stream->limit =
            VBL_MAX(stream->limit, stream->received - stream->inbox.backlog + stream->window);
}

/* Whether the peer should hear from us now, not only before we sleep. */
static inline bool vbl_stream_must_tell(const struct vbl_stream *stream)
{
    size_t step = stream->window / 4;
    return stream->received - stream->told_received >= VBL_MIN(step, 256 * VBL_KIB) ||
           stream->limit - stream->told_limit >= step;
}

static inline uint64_t vbl_stream_sendable(const struct vbl_stream *stream)
{
    uint64_t end = VBL_MIN(stream->queue.end, VBL_MIN(stream->peer_limit, stream->hold));
    return end - VBL_MIN(end, stream->queue.sent);
}

/* Returns whether there is anything to send. With `ack`, a bare acknowledgement counts. */
bool vbl_stream_output(struct vbl_stream *stream, struct vbl_wire *wire, bool ack,
                       struct vbl_output *output);
/* The path took the first `size` bytes of it. */
void vbl_stream_wrote(struct vbl_stream *stream, struct vbl_wire *wire,
                      const struct vbl_output *output, size_t size);

/* Moves the rest of a half-sent packet to the wire, which then needs the stream no more. */
int vbl_stream_detach(struct vbl_stream *stream, struct vbl_wire *wire);

/* Whether a message may skip the log: see vbl_stream_write_direct. */
static inline bool vbl_stream_is_direct(const struct vbl_stream *stream,
                                        const struct vbl_wire *wire, size_t size)
{
    return stream->lossless && !stream->queue.head && !wire->said && !vbl_wire_in_packet(wire) &&
           stream->queue.end + VBL_RECORD_HEAD + size <= VBL_MIN(stream->peer_limit, stream->hold);
}

/* Writes a whole packet with one message, in memory that the path is about to send. */
static inline void vbl_stream_write_direct(struct vbl_stream *stream, uint8_t *to, const void *data,
                                           size_t size)
{
    vbl_copy(to + VBL_PACKET_HEAD + VBL_RECORD_HEAD, data, size);
    vbl_packet_head(to, VBL_RECORD_HEAD + size, stream->received, stream->limit);
    vbl_put32(to + VBL_PACKET_HEAD, (uint32_t)size);
    stream->told_received = stream->received;
    stream->told_limit = stream->limit;
    struct vbl_sendq *queue = &stream->queue;
    queue->base = queue->sent = queue->end += VBL_RECORD_HEAD + size;
}

#endif
