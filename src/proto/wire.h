/* A wire parses and frames the packets of one path. docs/internals/protocol.md has their format.
 * The end of this file says how RDMA and shared memory carry them. */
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

/* ---- Below the packets: RDMA ----
 *
 * Both ends start with a greeting of 28 bytes. On RDMA-CM it is the private data.
 *
 *   0 to 7     "verbline"
 *   8 to 11    the peer's first credit
 *   12 to 19   the loop of the connection to join, or zeros
 *   20 to 27   that connection's id, or zeros
 *
 * On iWARP the dialler adds two bytes, because some cards do not pass these numbers on: how many
 * READs it will have under way, and how many it answers. Without them, the listener has at most one
 * READ under way. On XRC the greeting ends a longer message (path/verbs/xrc/xrc.h).
 *
 * In an exchange over TCP, each end sends its greeting, then its MTU in bytes (32 bits), and then
 * its first record (path/verbs/oob/). The leading "v" tells such a stream from packets and from
 * TLS, so one port takes all three.
 *
 * A listener that cannot make a queue pair sends 148 bytes in place of its greeting: "vbl", then M
 * (memory), D (device), P (protocol) or B (busy), and then a sentence that is padded with NULs.
 *
 * A SEND has at most 8192 bytes: one 32-bit word, and then the path's next bytes. The word has:
 *
 *   bits 0 to 15   how many receives are newly granted to the peer
 *   bit 16         GRANT_ONLY: the SEND is empty, and costs the token in place of a credit
 *   bit 17         TOKEN: the peer has its token back
 *   bit 18         WANTS_CREDIT: more is waiting
 *   bit 19         SURPLUS: the SEND is empty, and uses up a credit that an idle sender can spare
 *   bit 20         STARVED: the SEND uses the last credit, and more is waiting
 *
 * Each end starts with one token, which stands for a receive that the peer keeps for grants of
 * credit. On iWARP the dialler sends first. */

/* ---- Below the packets: shared memory ----
 *
 * The listener has the abstract Unix socket "verbline/NAME". The dialler sends the byte 1 with a
 * memfd that is sealed against shrinking and holds two rings, the one that it writes first. After
 * that, any byte on the socket is a wake-up, and a hang-up ends the path. A byte that comes with a
 * descriptor brings a granted or shared region, whose key is the number of regions before it. A
 * GRANT with the key 0xffffffff has an address in the owner's process instead.
 *
 * Numbers are in the host's byte order. A ring (path/shm/ring.h) has these offsets:
 *
 *   0      64 bits: the position up to which the reader is done
 *   128    32 bits: the reader wants a wake-up
 *   256    32 bits: the writer wants a wake-up
 *   384    32 bits: how many exports the writer has closed
 *   512    32 bits: the writer raises it before and after each copy through a reader's export
 *   640    32 bits: how many of the reader's regions the writer could not map
 *   768    64 bits: a random word
 *   776    64 bits: the address at which the writer sees the other ring's random word. Reading the
 *          word at that address proves that a pid is still the peer's.
 *   4096   2 MiB of records, and then 64 KiB in which the last one may end, so that none is split
 *
 * A record starts on a 64-byte line, at its position modulo 2 MiB. It has at most 64 KiB, including
 * its first 64 bits, which are written last:
 *
 *   bits 0 to 15    the size of what follows
 *   bits 16 to 31   how many lines to skip before the next record; less than 2 MiB in all
 *   bits 32 to 63   the position divided by 64, with the top bit set */
