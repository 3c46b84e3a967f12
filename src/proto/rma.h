/* The ACCESS packet (type 8) carries grants, reads and writes. It has the head of a control packet,
 * with a size of up to 16 MiB, and no fields. Its body is a header of 32 bytes and then, for some
 * kinds, a payload that is no part of the stream or of its window.
 *
 *   byte 0   kind       bytes 2 and 3   zero       bytes 8 to 15    handle
 *   byte 1   flags      bytes 4 to 7    word       bytes 16 to 23   offset
 *                                                  bytes 24 to 31   size
 *
 * The owner of the memory sends these:
 *
 *   1   GRANT     It has a handle, a size and rights. With DIRECT, word and offset are the export's
 *                 key and address. Without, offset is its place relative to the other such grants.
 *   2   READY     Every grant has been announced on this path. Offset is how much of the stream the
 *                 owner has, and size is the serial number of the last write that it refused.
 *   3   REVOKE    The handle is withdrawn.
 *   7   RESULT    It answers each READ and WRITE in order, in pieces up to LAST. Word is 0, or says
 *                 what was wrong: 1 the handle, 2 the range, 3 the rights.
 *
 * The user of the memory sends these:
 *
 *   4   REVOKED   The user has stopped using the handle's export.
 *   5   READ      It has a handle, an offset and a size.
 *   6   WRITE     It has a handle and an offset. Size is the write's serial number, and LAST marks
 *                 its last piece. If the handle was revoked before it left, it has no payload.
 *
 * The payload of a LISTED READ or WRITE starts with `word` entries, at most 256. Each has a handle,
 * an offset and a size of 64 bits. Their bytes, at most 1 MiB in all, follow in the WRITE or come
 * in one RESULT. A handle's low 17 bits are its slot. A peer without VBL_TAKES_BATCHES gets no
 * lists, and at most VBL_FEW_GRANTS grants.
 *
 * The sender of a large message can let the receiver read it in place:
 *
 *   8   OFFER     The stream's next `size` bytes, at the stream offset in `handle`, can be read
 *                 from an export. With AHEAD the stream goes on after them, and without it the
 *                 stream waits for the ANSWER.
 *   9   ANSWER    The receiver answers the offer at `handle`. With DIRECT it has read the bytes,
 *                 and without it they are to be sent. With AHEAD, later offers may be AHEAD until
 *                 one is declined. Size is the shortest message that is worth offering.
 *   10  REWIND    The sender's stream goes back to the offset in `handle`.
 *   11  KEY       On an extra rail, word and offset are the export of an OFFER. Handle is the
 *                 number of that OFFER, counted from 1 on the main path.
 *
 * An AHEAD offer is answered only if it is declined, and counts as read once it is acknowledged.
 * After declining one, the receiver drops every DATA body and OFFER until the REWIND. A SERVED
 * offer has no export. The receiver fetches its bytes with SERVED READs, on any rail, whose handle
 * is the offer's.
 *
 * An extra rail carries only READ, WRITE, RESULT, KEY, and a GRANT with each grant's export there.
 * It closes with the main path. Either end sends these about rails:
 *
 *   12  DROP      This end has closed the extra rail whose number is in `handle`.
 *   13  DROPPED   This end has closed its end of the rails of the first `size` DROPs.
 *
 * A sender lends messages with these, but only to a peer that has VBL_TAKES_LOANS:
 *
 *   14  SHARE     The sender will lend from a region of `size` bytes, whose key and address are in
 *                 word and offset. Handle is a slot below 64.
 *   15  SHARED    With DIRECT, the receiver has mapped that slot's region.
 *   16  UNSHARE   The sender's slot is free again.
 *   17  LEND      The stream's next record is a message of `size` bytes, at this offset in the
 *                 slot's region. The record itself is not sent.
 *   18  RETURN    The receiver has let go of the first `size` loans. At most 1024 are out. */
#pragma once

#include "base/util.h"

#define VBL_RMA_HEADER_SIZE 32
#define VBL_GRANTS_MAX 131072U  /* This is per connection. A handle's low bits are its slot. */
#define VBL_FEW_GRANTS 4096U    /* This is the limit with a peer that lacks VBL_TAKES_BATCHES. */
#define VBL_REQUESTS_MAX 64U    /* This many reads and writes may await their RESULT on a path. */
#define VBL_PAYLOAD_MAX VBL_MIB /* The ranges of a list, and our payloads, have at most this. */
#define VBL_LIST_MAX 256U       /* A list has at most so many entries. */
#define VBL_ENTRY_SIZE ((size_t)24)
#define VBL_SHARES_MAX 64U /* Messages are lent from at most so many regions at a time. */
#define VBL_LOANS_MAX 1024U

enum vbl_rma_kind {
    VBL_RMA_GRANT = 1,
    VBL_RMA_READY, /* Every grant has been advertised on this path. */
    VBL_RMA_REVOKE,
    VBL_RMA_REVOKED,
    VBL_RMA_READ,
    VBL_RMA_WRITE,
    VBL_RMA_RESULT,
    VBL_RMA_OFFER, /* The stream's next bytes can be read from an export. */
    VBL_RMA_ANSWER,
    VBL_RMA_REWIND, /* The stream has gone back to an offer that was declined. */
    VBL_RMA_KEY,    /* On an extra rail, this is an offer's export there. */
    VBL_RMA_DROP,   /* The sender has closed an extra rail. */
    VBL_RMA_DROPPED,
    VBL_RMA_SHARE, /* Messages will be lent from this region. */
    VBL_RMA_SHARED,
    VBL_RMA_UNSHARE,
    VBL_RMA_LEND, /* The stream's next record is a message that lies in a shared region. */
    VBL_RMA_RETURN,
};

enum {
    VBL_RMA_RIGHTS = 3,  /* These bits hold VBL_REMOTE_READ (1) and VBL_REMOTE_WRITE (2). */
    VBL_RMA_DIRECT = 4,  /* A GRANT has an export, or an ANSWER says that the bytes were read. */
    VBL_RMA_LAST = 8,    /* This is the last packet of a write or a result. */
    VBL_RMA_AHEAD = 16,  /* The stream goes on past an OFFER, or an ANSWER says that it may. */
    VBL_RMA_LISTED = 32, /* The payload of a READ or a WRITE starts with a list of ranges. */
    VBL_RMA_SERVED = 64, /* An OFFER has no export, or a READ is of such an offer. */
};

enum vbl_rma_outcome { VBL_GOOD, VBL_BAD_HANDLE, VBL_BAD_RANGE, VBL_BAD_RIGHTS };

/* This header precedes the payload of an ACCESS packet. */
struct vbl_rma_header {
    uint8_t kind, flags;
    uint32_t word; /* It holds a key or an outcome. */
    uint64_t handle, offset, size;
};

static inline void vbl_rma_header_write(uint8_t *to, const struct vbl_rma_header *header)
{
    vbl_put32(to, header->kind | (uint32_t)header->flags << 8);
    vbl_put32(to + 4, header->word);
    vbl_put64(to + 8, header->handle);
    vbl_put64(to + 16, header->offset);
    vbl_put64(to + 24, header->size);
}

static inline struct vbl_rma_header vbl_rma_header_read(const uint8_t *from)
{
    return (struct vbl_rma_header){from[0],
                                   from[1],
                                   vbl_get32(from + 4),
                                   vbl_get64(from + 8),
                                   vbl_get64(from + 16),
                                   vbl_get64(from + 24)};
}

struct vbl_entry {
    uint64_t handle, offset, size;
};

static inline void vbl_entry_write(uint8_t *list, size_t index, struct vbl_entry entry)
{
    uint8_t *to = list + index * VBL_ENTRY_SIZE;
    vbl_put64(to, entry.handle);
    vbl_put64(to + 8, entry.offset);
    vbl_put64(to + 16, entry.size);
}

static inline struct vbl_entry vbl_entry_read(const uint8_t *list, size_t index)
{
    const uint8_t *from = list + index * VBL_ENTRY_SIZE;
    return (struct vbl_entry){vbl_get64(from), vbl_get64(from + 8), vbl_get64(from + 16)};
}

/* Checks whether a grant of `size` bytes with these rights allows the access. */
static inline enum vbl_rma_outcome vbl_allows(uint64_t size, int rights, int needed,
                                              uint64_t offset, uint64_t length)
{
    if (!(rights & needed))
        return VBL_BAD_RIGHTS;
    return offset > size || length > size - offset ? VBL_BAD_RANGE : VBL_GOOD;
}
