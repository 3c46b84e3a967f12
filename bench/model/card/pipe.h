/* Follows the packets and records in a queue pair's SENDs, to tell the bytes that the library
 * parses from the bodies of messages. docs/internals/protocol.md has the formats. */
#pragma once

#include "proto/wire.h"

enum pipe_kind { PIPE_UNKNOWN, PIPE_VERBLINE, PIPE_FOREIGN, PIPE_LOST };

struct pipe {
    enum pipe_kind kind;
    struct pipe *back; /* This one runs the other way. */
    size_t word_left;  /* This much is left of the word that starts a SEND. */
    uint8_t head[VBL_PACKET_HEAD + VBL_RMA_HEADER_SIZE], record[VBL_RECORD_HEAD];
    size_t head_size, record_size;
    size_t packet_left, message_left;
    size_t offered; /* The stream waits for the answer to an offer of so many bytes. */
};

/* Starts a SEND, which has these bytes in its first part. */
void pipe_begin(struct pipe *pipe, struct vbl_span first);
/* Takes the next run of bytes that are all parsed or all body. Returns whether they are parsed. */
bool pipe_take(struct pipe *pipe, struct vbl_span *bytes);
