/* The ACCESS packet carries grants, reads and writes. docs/internals/protocol.md has the format. */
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
    VBL_RMA_RIGHTS = 3,  /* These bits hold VBL_REMOTE_READ and VBL_REMOTE_WRITE. */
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
