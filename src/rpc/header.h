/* RPC-over-RDMA version 1 on the wire: the transport header (RFC 8166) and the private data of a
 * connection (RFC 8797). Bytes in, bytes out.
 *
 * Remote invalidation and calls from server to client (RFC 8167) are not implemented. A client
 * drops a reply that it cannot parse, and fails a call whose chunks come back changed. */
#ifndef VBL_RPC_HEADER_H
#define VBL_RPC_HEADER_H

#include "rpc/util.h"

#define MOST_SEGMENTS 128 /* in all the lists of a header */
#define MOST_WRITE_CHUNKS 8
#define HEADER_LEAST 28
#define HEADER_MOST (HEADER_LEAST + 24 * MOST_SEGMENTS + 8 * MOST_WRITE_CHUNKS + 4)
#define INLINE_LEAST RPC_KIB
#define INLINE_MOST (256 * RPC_KIB)
#define GREETING_SIZE 8
/* What our client asks for as credits in a call that expects no reply. Any server takes that as a
 * wish for many. Ours also returns the call's credit if the program does not answer, with an
 * RDMA_NOMSG that has no chunks, which other clients would take for a bad reply. */
#define ONE_WAY_CREDITS 0x7631

enum header_type { RDMA_MSG, RDMA_NOMSG, RDMA_MSGP, RDMA_DONE, RDMA_ERROR };
enum header_error { ERR_VERS = 1, ERR_CHUNK };

struct segment {
    uint32_t position; /* in the read list */
    uint32_t handle, length;
    uint64_t offset;
};

struct chunk {
    uint32_t first, count; /* among the header's segments */
};

struct header {
    uint32_t xid, version, credits, type;
    uint32_t error;      /* of an RDMA_ERROR */
    uint32_t read_count; /* the read list comes first among the segments, in order of position */
    uint32_t write_count, segment_count;
    struct chunk writes[MOST_WRITE_CHUNKS];
    bool has_reply;
    struct chunk reply;
    struct segment segments[MOST_SEGMENTS];
};

/* Version 1, with empty lists. */
void vbl_rpc_header_init(struct header *header, uint32_t xid, uint32_t credits, uint32_t type);

/* Returns the header's size; 0 for a message to drop without an answer; or -ERR_VERS or -ERR_CHUNK,
 * with the xid and version set. */
int vbl_rpc_header_read(struct header *header, const void *bytes, size_t size);

/* Returns its size. */
size_t vbl_rpc_header_write(const struct header *header, char to[HEADER_MOST]);

uint64_t vbl_rpc_chunk_size(const struct header *header, struct chunk chunk);

/* Bytes of a call: `size` of them belong at `at`, and lie at `from` in a segment or the body. */
struct piece {
    enum { PIECE_BODY, PIECE_SEGMENT, PIECE_PADDING } kind;
    const struct segment *segment;
    uint64_t at, from, size;
};

/* Puts a call together from the body that follows its header and its read chunks. Returns its
 * size, or -1 if the positions make no sense. `visit` may be NULL. */
int64_t vbl_rpc_lay_out(const struct header *header, size_t body_size,
                        void (*visit)(void *context, const struct piece *piece), void *context);

struct inline_sizes {
    size_t send, recv;
};

void vbl_rpc_greeting_write(struct inline_sizes ours, uint8_t to[GREETING_SIZE]);

/* The sizes that hold, seen from our end. A peer that says nothing takes 1 KiB. */
struct inline_sizes vbl_rpc_greeting_read(struct inline_sizes ours, const void *data, size_t size);

#endif
