/* A connection's two streams have offsets, acknowledgements and a window, which outlive paths. */
#pragma once

#include "proto/inbox.h"
#include "proto/sendq.h"

#define VBL_WINDOW_MIN (4 * VBL_KIB)
#define VBL_ACK_EVERY (256 * VBL_KIB)
#define VBL_WINDOW_MAX ((size_t)1 << 30) /* Offsets travel as their low 32 bits. */

struct vbl_stream {
    struct vbl_sendq queue;
    uint64_t acked;      /* The peer has acknowledged this much. */
    uint64_t send_limit; /* The peer's window ends here. */
    uint64_t barrier;    /* Bytes from here on wait for something that must go first. */
    uint64_t sent_max;   /* This much was sent on earlier paths, or offered. */
    bool no_replay;      /* The path cannot fail while both ends live, so it needs no log. */

    uint64_t received, recv_limit; /* We have this much, and our window ends here. */
    uint64_t first_hole;           /* Bytes from here on may be missing. See rma/pull.c. */
    uint64_t advertised_ack, advertised_limit;
    uint64_t duplicates; /* The path will bring this many bytes a second time. */
    bool synced;         /* The peer has said at which offset its stream continues. */
    bool skips;          /* What comes now is dropped, as the peer will send it again. */
    bool copies_out;     /* No message is delivered in a path's buffer. */
    size_t window;
    size_t single_limit; /* A message of this size is large, or over the limit. */
    struct vbl_inbox inbox;
};

/* Returns the offset that we acknowledge. */
static inline uint64_t vbl_stream_taken(const struct vbl_stream *stream)
{
    return VBL_MIN(stream->received, stream->first_hole);
}

static inline bool vbl_stream_owes_ack(const struct vbl_stream *stream)
{
    return vbl_stream_taken(stream) != stream->advertised_ack;
}

/* Goes past the next bytes of the current message, which will be written in place later. */
void vbl_stream_leave_hole(struct vbl_stream *stream, size_t size);
/* The first hole has been filled. `next` is the offset of the next, or UINT64_MAX. */
void vbl_stream_hole_filled(struct vbl_stream *stream, uint64_t next);

/* Starts the streams with the limits that both ends have agreed. */
void vbl_stream_start(struct vbl_stream *stream, size_t window, size_t max_message);

static inline void vbl_stream_copy_out(struct vbl_stream *stream)
{
    stream->copies_out = true;
    stream->single_limit = 0;
}

/* Prepares for a new path, and returns the offset from which we resend. */
uint64_t vbl_stream_rewind(struct vbl_stream *stream, bool no_replay);
/* Records that the peer's bytes on this path start at `offset`. Fails with -EPROTO. */
int vbl_stream_expect(struct vbl_stream *stream, uint64_t offset);
/* Applies an acknowledgement. Fails with -EPROTO if it covers bytes that were never sent. */
int vbl_stream_on_ack(struct vbl_stream *stream, uint64_t acked);
/* Releases what need not be sent again. */
void vbl_stream_trim(struct vbl_stream *stream);

/* Applies a DATA packet's header. Fails with -EPROTO. */
static inline int vbl_stream_on_data_header(struct vbl_stream *stream,
                                            const struct vbl_packet *packet)
{
    uint32_t acked = packet->ack - (uint32_t)stream->acked;
    uint32_t allowed = packet->limit - (uint32_t)stream->send_limit;
    if (!stream->synced || allowed > INT32_MAX ||
        stream->received - stream->duplicates + packet->size > stream->recv_limit)
        return -EPROTO;
    stream->send_limit += allowed;
    return acked ? vbl_stream_on_ack(stream, stream->acked + acked) : 0;
}

/* Returns whether the next bytes start a packet and a record, and could be delivered at once. */
static inline bool vbl_stream_at_boundary(const struct vbl_stream *stream,
                                          const struct vbl_wire *wire)
{
    const struct vbl_inbox *inbox = &stream->inbox;
    return stream->synced &&
           !(wire->in_body | wire->in_head_size | stream->duplicates | inbox->state |
             inbox->word_size | inbox->backlog | inbox->held_count) &&
           !(inbox->paused | inbox->byte_mode | inbox->discard | inbox->ended | inbox->closed);
}

/* In that state, this takes the bytes if they are exactly one valid packet with one message, which
 * ends by `limit`. It frees nothing of the log, so vbl_stream_trim must follow in time. */
static inline bool vbl_stream_take_single(struct vbl_stream *stream, struct vbl_span in,
                                          uint64_t limit, struct vbl_event *event)
{
    const size_t heads = VBL_PACKET_HEAD + VBL_RECORD_HEAD;
    size_t size = in.size - heads; /* It wraps to a huge value if the input is shorter. */
    if (size >= stream->single_limit)
        return false;
    uint64_t received = stream->received + VBL_RECORD_HEAD + size;
    uint64_t acked = stream->acked + (vbl_get32(in.data + 4) - (uint32_t)stream->acked);
    uint32_t allowed = vbl_get32(in.data + 8) - (uint32_t)stream->send_limit;
    if (vbl_get32(in.data) != (VBL_RECORD_HEAD + size) << 8 ||
        vbl_get32(in.data + VBL_PACKET_HEAD) != size || received > limit || allowed > INT32_MAX ||
        acked > stream->queue.sent)
        return false;
    stream->send_limit += allowed;
    stream->acked = acked;
    stream->received = received;
    vbl_inbox_emit_at(&stream->inbox, event, in.data + heads, size);
    return true;
}

/* Consumes what it can of the packet's body. Fails as the inbox does. */
int vbl_stream_on_data(struct vbl_stream *stream, struct vbl_wire *wire);

/* Extends the window for the peer. It must wait while messages are lent, which may be put back. */
static inline void vbl_stream_open_window(struct vbl_stream *stream)
{
    if (stream->inbox.backlog < stream->window)
        stream->recv_limit =
            VBL_MAX(stream->recv_limit, stream->received - stream->inbox.backlog + stream->window);
}

/* Returns whether to acknowledge now, rather than with data, on a tick or before sleeping. In the
 * middle of a long message the sender could free nothing yet, but at the end it may be waiting to
 * free the whole message. */
static inline bool vbl_stream_ack_is_due(const struct vbl_stream *stream)
{
    const struct vbl_inbox *inbox = &stream->inbox;
    uint64_t unacked = vbl_stream_taken(stream) - stream->advertised_ack;
    return (unacked >= VBL_ACK_EVERY && (!inbox->left || inbox->size < VBL_ACK_EVERY)) ||
           (inbox->gave_large && unacked && inbox->size >= VBL_ACK_EVERY) ||
           unacked >= stream->window / 4 ||
           stream->recv_limit - stream->advertised_limit >= stream->window / 4;
}

static inline uint64_t vbl_stream_sendable(const struct vbl_stream *stream)
{
    uint64_t end = VBL_MIN(stream->queue.end, VBL_MIN(stream->send_limit, stream->barrier));
    return end - VBL_MIN(end, stream->queue.sent);
}

/* Returns whether there is anything to send. With `ack`, a bare acknowledgement counts. */
bool vbl_stream_output(struct vbl_stream *stream, struct vbl_wire *wire, bool ack,
                       struct vbl_output *output);
/* Records that the path took the first `size` bytes of the output. */
void vbl_stream_wrote(struct vbl_stream *stream, struct vbl_wire *wire,
                      const struct vbl_output *output, size_t size);

/* Copies the rest of a half-sent packet into the wire, which then no longer needs the stream. */
int vbl_stream_detach(struct vbl_stream *stream, struct vbl_wire *wire);

/* Returns whether a message can go as a packet of its own, with nothing queued before it. */
static inline bool vbl_stream_can_skip_queue(const struct vbl_stream *stream,
                                             const struct vbl_wire *wire, size_t size)
{
    uint64_t end = stream->queue.end + VBL_RECORD_HEAD + size;
    return stream->queue.sent == stream->queue.end && end <= stream->send_limit &&
           end <= stream->barrier &&
           !((uintptr_t)wire->control_out | wire->out_head_left | wire->out_body);
}

/* Writes that packet straight into the path's ring or buffer. `data` is not NULL. */
static inline void vbl_stream_write_single(struct vbl_stream *stream, uint8_t *to, const void *data,
                                           size_t size)
{
    vbl_packet_head(to, VBL_RECORD_HEAD + size, stream->advertised_ack = vbl_stream_taken(stream),
                    stream->advertised_limit = stream->recv_limit);
    vbl_put32(to + VBL_PACKET_HEAD, (uint32_t)size);
    memcpy(to + VBL_PACKET_HEAD + VBL_RECORD_HEAD, data, size);
}
