#include "pipe.h"

#include <stdio.h>

#define WORD 4

void pipe_begin(struct pipe *pipe, struct vbl_span first)
{
    pipe->word_left = WORD;
    /* The library's first packet is a control packet, whose head ends in its name. */
    if (pipe->kind == PIPE_UNKNOWN && first.size >= WORD + VBL_PACKET_HEAD)
        pipe->kind = memcmp(first.data + WORD + 4, "verbline", 8) ? PIPE_FOREIGN : PIPE_VERBLINE;
}

static void skip(struct vbl_span *bytes, size_t *left)
{
    size_t size = VBL_MIN(bytes->size, *left);
    vbl_span_skip(bytes, size);
    *left -= size;
}

/* Bytes that the peer reads in place never come through the pipe. */
static void on_note(struct pipe *pipe, struct vbl_rma_header note)
{
    if (note.kind == VBL_RMA_OFFER && (note.flags & VBL_RMA_AHEAD)) {
        pipe->message_left -= note.size;
    } else if (note.kind == VBL_RMA_OFFER) {
        pipe->offered = note.size;
    } else if (note.kind == VBL_RMA_ANSWER && (note.flags & VBL_RMA_DIRECT)) {
        /* The other thread leaves its stream alone until this answer has reached it. */
        pipe->back->message_left -= pipe->back->offered;
    } else if (note.kind == VBL_RMA_REWIND) {
        fputs("card: the stream went back, so every byte is moved from now on\n", stderr);
        pipe->kind = PIPE_LOST;
    }
}

static void take_head(struct pipe *pipe, struct vbl_span *bytes)
{
    uint8_t type = pipe->head_size ? pipe->head[0] : bytes->data[0];
    size_t note = type == VBL_PACKET_ACCESS ? VBL_RMA_HEADER_SIZE : 0;
    size_t size = VBL_MIN(bytes->size, VBL_PACKET_HEAD + note - pipe->head_size);
    mempcpy(pipe->head + pipe->head_size, bytes->data, size);
    vbl_span_skip(bytes, size);
    if ((pipe->head_size += size) < VBL_PACKET_HEAD + note)
        return;
    pipe->head_size = 0;
    pipe->packet_left = (vbl_get32(pipe->head) >> 8) - note;
    if (note)
        on_note(pipe, vbl_rma_header_read(pipe->head + VBL_PACKET_HEAD));
}

static void take_record(struct pipe *pipe, struct vbl_span *bytes)
{
    for (; bytes->size && pipe->packet_left && pipe->record_size < VBL_RECORD_HEAD;
         pipe->packet_left--, vbl_span_skip(bytes, 1))
        pipe->record[pipe->record_size++] = bytes->data[0];
    if (pipe->record_size < VBL_RECORD_HEAD)
        return;
    uint32_t word = vbl_get32(pipe->record);
    pipe->record_size = 0;
    pipe->message_left = word <= VBL_MESSAGE_MAX ? word : 0;
}

bool pipe_take(struct pipe *pipe, struct vbl_span *bytes)
{
    if (pipe->kind != PIPE_VERBLINE) {
        vbl_span_skip(bytes, bytes->size);
        return pipe->kind != PIPE_FOREIGN;
    }
    if (pipe->word_left) {
        skip(bytes, &pipe->word_left);
    } else if (!pipe->packet_left) {
        take_head(pipe, bytes);
    } else if (pipe->head[0] != VBL_PACKET_DATA) {
        skip(bytes, &pipe->packet_left);
        return pipe->head[0] != VBL_PACKET_ACCESS;
    } else if (!pipe->message_left) {
        take_record(pipe, bytes);
    } else {
        size_t size = VBL_MIN(bytes->size, VBL_MIN(pipe->packet_left, pipe->message_left));
        vbl_span_skip(bytes, size);
        pipe->packet_left -= size;
        pipe->message_left -= size;
        return false;
    }
    return true;
}
