#include "proto/stream.h"

void vbl_stream_start(struct vbl_stream *stream, size_t window, size_t max_message)
{
    stream->window = window;
    stream->send_limit = stream->recv_limit = stream->advertised_limit = window;
    stream->inbox.max_message = max_message;
    stream->single_limit = VBL_MIN(max_message + 1, stream->inbox.large);
}

void vbl_stream_trim(struct vbl_stream *stream)
{
    struct vbl_sendq *queue = &stream->queue;
    vbl_sendq_trim(queue, stream->no_replay ? queue->sent : VBL_MIN(stream->acked, queue->sent));
}

uint64_t vbl_stream_rewind(struct vbl_stream *stream, bool no_replay)
{
    stream->sent_max = VBL_MAX(stream->sent_max, stream->queue.sent);
    vbl_sendq_seek(&stream->queue, stream->acked);
    stream->no_replay = no_replay;
    vbl_stream_trim(stream);
    stream->synced = stream->skips = false;
    /* What we advertised on the old path may not have arrived. */
    stream->advertised_ack = 0;
    stream->advertised_limit = stream->window;
    return stream->acked;
}

int vbl_stream_expect(struct vbl_stream *stream, uint64_t offset)
{
    if (stream->synced || offset > vbl_stream_taken(stream))
        return -EPROTO;
    stream->duplicates = stream->received - offset;
    stream->synced = true;
    return 0;
}

int vbl_stream_on_ack(struct vbl_stream *stream, uint64_t acked)
{
    if (acked < stream->acked || acked > VBL_MAX(stream->sent_max, stream->queue.sent))
        return -EPROTO;
    stream->acked = acked;
    vbl_stream_trim(stream);
    return 0;
}

static int feed_copies(struct vbl_inbox *inbox, struct vbl_span *bytes)
{
    struct vbl_batch *batch = inbox->batch;
    struct vbl_span all = *bytes;
    int first = batch->count, code = vbl_inbox_feed(inbox, bytes);
    for (int i = first; i < batch->count; i++) {
        struct vbl_event *event = &batch->events[i];
        if ((uintptr_t)event->data - (uintptr_t)all.data <= all.size &&
            vbl_inbox_copy_out(inbox, event)) {
            batch->count = i;
            vbl_inbox_lose(inbox);
            return -ENOMEM;
        }
    }
    return code;
}

int vbl_stream_on_data(struct vbl_stream *stream, struct vbl_wire *wire)
{
    struct vbl_span bytes = {wire->in.data, VBL_MIN(wire->in.size, wire->in_body)};
    size_t size = bytes.size;
    int code = 0;
    if (stream->skips) {
        /* These bytes come again. */
    } else if (stream->duplicates) {
        size = (size_t)VBL_MIN(size, stream->duplicates);
        stream->duplicates -= size;
    } else {
        code = vbl_inbox_stalled(&stream->inbox) ? vbl_inbox_spill(&stream->inbox, &bytes)
               : stream->copies_out              ? feed_copies(&stream->inbox, &bytes)
                                                 : vbl_inbox_feed(&stream->inbox, &bytes);
        size -= bytes.size;
        stream->received += size;
    }
    vbl_span_skip(&wire->in, size);
    wire->in_body -= size;
    return code;
}

void vbl_stream_leave_hole(struct vbl_stream *stream, size_t size)
{
    stream->first_hole = VBL_MIN(stream->first_hole, stream->received);
    stream->received += size;
    stream->recv_limit = VBL_MAX(stream->recv_limit, stream->received);
    vbl_inbox_filled(&stream->inbox, size);
    stream->inbox.holes++;
}

void vbl_stream_hole_filled(struct vbl_stream *stream, uint64_t next)
{
    stream->first_hole = next;
    stream->inbox.holes_filled++;
}

bool vbl_stream_output(struct vbl_stream *stream, struct vbl_wire *wire, bool ack,
                       struct vbl_output *output)
{
    vbl_output_clear(output);
    if (vbl_wire_in_packet(wire)) {
        size_t left = wire->out_head_left;
        vbl_output_add(output, wire->out_head + sizeof wire->out_head - left, left, NULL);
        for (struct vbl_gather rest = wire->out_payload;
             rest.left && output->count < VBL_OUTPUT_PARTS;) {
            struct vbl_span part = vbl_gather_next(&rest, rest.left);
            vbl_output_add(output, part.data, part.size, NULL);
        }
        if (!wire->out_payload.left)
            vbl_sendq_gather(&stream->queue, wire->out_body, output);
        return true;
    }
    if (wire->control_out) {
        size_t sent = wire->control_out_sent;
        vbl_output_add(output, wire->control_out + sent, wire->control_out_size - sent, NULL);
        return true;
    }
    uint64_t size = vbl_stream_sendable(stream);
    if (!size && !vbl_stream_ack_is_due(stream) && !(ack && vbl_stream_owes_ack(stream)))
        return false;
    vbl_output_add(output, wire->out_head + VBL_RMA_HEADER_SIZE, VBL_PACKET_HEAD, NULL);
    vbl_packet_head(wire->out_head + VBL_RMA_HEADER_SIZE,
                    vbl_sendq_gather(&stream->queue, (size_t)VBL_MIN(size, VBL_PACKET_MAX), output),
                    vbl_stream_taken(stream), stream->recv_limit);
    return true;
}

void vbl_stream_wrote(struct vbl_stream *stream, struct vbl_wire *wire,
                      const struct vbl_output *output, size_t size)
{
    if (!size)
        return;
    if (!vbl_wire_in_packet(wire)) {
        if (wire->control_out) {
            vbl_wire_control_sent(wire, size);
            return;
        }
        /* Once its first byte is sent, the packet can no longer change. */
        wire->out_head_left = VBL_PACKET_HEAD;
        wire->out_body = output->size - VBL_PACKET_HEAD;
        stream->advertised_ack = vbl_stream_taken(stream);
        stream->advertised_limit = stream->recv_limit;
    }
    size_t head = VBL_MIN(size, wire->out_head_left);
    wire->out_head_left -= head;
    wire->out_body -= size - head;
    if (wire->out_payload.left) {
        vbl_gather_skip(&wire->out_payload, size - head);
        return;
    }
    vbl_sendq_advance(&stream->queue, size - head);
    /* During a replay, the acknowledgement can be ahead of what has been resent. */
    if (stream->no_replay || stream->acked > stream->queue.base)
        vbl_stream_trim(stream);
}

int vbl_stream_detach(struct vbl_stream *stream, struct vbl_wire *wire)
{
    size_t rest = wire->out_head_left + wire->out_body, waiting = wire->control_out_size;
    if (!rest)
        return 0;
    if (!vbl_wire_append(wire, rest))
        return -ENOMEM;
    uint8_t *to = wire->control_out;
    memmove(to + rest, to, waiting);
    while (vbl_wire_in_packet(wire)) {
        struct vbl_output output;
        vbl_stream_output(stream, wire, false, &output);
        for (size_t i = 0; i < output.count; to += output.parts[i++].iov_len)
            memcpy(to, output.parts[i].iov_base, output.parts[i].iov_len);
        vbl_stream_wrote(stream, wire, &output, output.size);
    }
    return 0;
}
