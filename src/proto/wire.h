/* A wire parses and frames the packets of one path. docs/internals/protocol.md has the formats. */
#pragma once

#include <errno.h>

#include "base/gather.h"
#include "proto/rma.h"

#define VBL_PACKET_HEAD 12
#define VBL_PACKET_MAX (2 * VBL_MIB) /* We send no more. The format allows 16 MiB less a byte. */
#define VBL_CONTROL_MAX 8192

/* A stream is a sequence of records. Each is a size word followed by a message, or a mark. */
#define VBL_RECORD_HEAD ((size_t)4)
#define VBL_RECORD_END 0x80000001U   /* No more messages follow. */
#define VBL_RECORD_CLOSE 0x80000002U /* No more follow, and no more are read. */
#define VBL_RECORD_WORK 0x80000003U  /* A vbl_work follows. Only raw RDMA uses it, locally. */
#define VBL_MESSAGE_MAX ((size_t)1 << 30)

enum vbl_packet_type {
    VBL_PACKET_DATA,
    VBL_PACKET_HELLO,   /* The dialler asks for a new connection. */
    VBL_PACKET_WELCOME, /* The listener accepts it. */
    VBL_PACKET_JOIN,    /* The dialler adds a path to a connection. */
    VBL_PACKET_JOINED,  /* The listener allows that path to be used. */
    VBL_PACKET_USE,     /* The sender's stream continues on this path, from this offset. */
    VBL_PACKET_NOTE,    /* Either end confirms, or the dialler says why it skipped better paths. */
    VBL_PACKET_BYE,     /* This last packet is a refusal, an abort or an orderly end. */
    VBL_PACKET_ACCESS,  /* It has an RMA header, and perhaps a payload. */
};

struct vbl_packet {
    unsigned type;
    size_t size;         /* For ACCESS, this is the size of the payload, which is still unread. */
    uint32_t ack, limit; /* Only DATA has these. */
    const uint8_t *body; /* The other types have this private copy, valid until the next packet. */
};

struct vbl_wire {
    struct vbl_span in; /* The path has lent these bytes, and they are not parsed yet. */
    size_t in_body;     /* This much is left of a DATA packet's body or an RMA payload. */
    bool in_rma;        /* in_body counts an RMA payload. */
    size_t in_head_size, control_size;
    uint8_t in_head[VBL_PACKET_HEAD + VBL_RMA_HEADER_SIZE];
    uint8_t *control;

    uint8_t out_head[VBL_RMA_HEADER_SIZE + VBL_PACKET_HEAD]; /* The header is at its end. */
    size_t out_head_left, out_body; /* This much of the current packet is unsent. */
    struct vbl_gather out_payload;  /* This is the rest of its body, unless that is stream data. */
    uint8_t *control_out;           /* These control packets wait to be sent. */
    size_t control_out_size, control_out_sent;
};

static inline void vbl_packet_head(uint8_t *to, size_t size, uint64_t ack, uint64_t limit)
{
    vbl_put32(to, (uint32_t)size << 8 | VBL_PACKET_DATA);
    vbl_put32(to + 4, (uint32_t)ack);
    vbl_put32(to + 8, (uint32_t)limit);
}

static inline void vbl_wire_begin_data(struct vbl_wire *wire, uint32_t word, const uint8_t *head,
                                       struct vbl_packet *packet)
{
    *packet = (struct vbl_packet){
        .size = word >> 8, .ack = vbl_get32(head + 4), .limit = vbl_get32(head + 8)};
    wire->in_body = packet->size;
}

int vbl_wire_next_slowly(struct vbl_wire *wire, struct vbl_packet *packet);

/* Call it between packet bodies. Returns 1 with the header of a DATA or ACCESS packet or with the
 * whole of any other, 0 when `in` is used up, -EPROTO or -ENOMEM. */
static inline int vbl_wire_next(struct vbl_wire *wire, struct vbl_packet *packet)
{
    if (wire->in_head_size || wire->in.size < VBL_PACKET_HEAD)
        return vbl_wire_next_slowly(wire, packet);
    uint32_t word = vbl_get32(wire->in.data);
    if ((uint8_t)word != VBL_PACKET_DATA)
        return vbl_wire_next_slowly(wire, packet);
    vbl_wire_begin_data(wire, word, wire->in.data, packet);
    vbl_span_skip(&wire->in, VBL_PACKET_HEAD);
    return 1;
}

static inline bool vbl_wire_in_packet(const struct vbl_wire *wire)
{
    return wire->out_head_left || wire->out_body;
}

/* Returns room for `size` bytes after the queued control packets, or NULL. */
uint8_t *vbl_wire_append(struct vbl_wire *wire, size_t size);
/* Writes the header of any packet but DATA. */
void vbl_control_head(uint8_t *to, enum vbl_packet_type type, size_t size);
/* Starts an ACCESS packet, when nothing else is being sent. Neither the payload nor its list of
 * parts is copied. */
void vbl_wire_start_rma(struct vbl_wire *wire, const struct vbl_rma_header *header,
                        const struct iovec *payload, size_t count);
/* Queues one with no payload, behind the control packets. Fails with -ENOMEM. */
int vbl_wire_queue_rma(struct vbl_wire *wire, const struct vbl_rma_header *header);
/* Records that `size` bytes of `control_out` have been sent. */
void vbl_wire_control_sent(struct vbl_wire *wire, size_t size);
void vbl_wire_free(struct vbl_wire *wire);
