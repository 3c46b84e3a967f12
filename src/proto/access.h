/* The ACCESS packet: grants, reads and writes. docs/protocol.md has the format. */
#pragma once

#include "base/util.h"

#define VBL_NOTE_SIZE 32
#define VBL_GRANTS_MOST 4096U /* per connection; a handle's low bits are its slot */
#define VBL_ASKED_MOST 64U    /* reads and writes that await their RESULT */

enum vbl_note_kind {
    VBL_NOTE_GRANT = 1,
    VBL_NOTE_READY, /* every grant has been told on this path */
    VBL_NOTE_REVOKE,
    VBL_NOTE_REVOKED,
    VBL_NOTE_READ,
    VBL_NOTE_WRITE,
    VBL_NOTE_RESULT,
    VBL_NOTE_OFFER, /* the stream's next bytes can be read from a window */
    VBL_NOTE_ANSWER,
};

enum {
    VBL_NOTE_RIGHTS = 3, /* VBL_REMOTE_READ and VBL_REMOTE_WRITE */
    VBL_NOTE_DIRECT = 4, /* GRANT: it has a window. ANSWER: the bytes were read */
    VBL_NOTE_LAST = 8,   /* of a write or a result */
};

enum vbl_outcome { VBL_GOOD, VBL_BAD_HANDLE, VBL_BAD_RANGE, VBL_BAD_RIGHTS };

/* What an ACCESS packet says before its payload. */
struct vbl_note {
    uint8_t kind, flags;
    uint32_t word; /* a key or an outcome */
    uint64_t handle, offset, size;
};

static inline void vbl_note_write(uint8_t *to, const struct vbl_note *note)
{
    vbl_put32(to, note->kind | (uint32_t)note->flags << 8);
    vbl_put32(to + 4, note->word);
    vbl_put64(to + 8, note->handle);
    vbl_put64(to + 16, note->offset);
    vbl_put64(to + 24, note->size);
}

static inline struct vbl_note vbl_note_read(const uint8_t *from)
{
    return (struct vbl_note){from[0],
                             from[1],
                             vbl_get32(from + 4),
                             vbl_get64(from + 8),
                             vbl_get64(from + 16),
                             vbl_get64(from + 24)};
}

/* Whether a grant of `size` bytes with these rights allows the access. */
static inline enum vbl_outcome vbl_allows(uint64_t size, int rights, int needed, uint64_t offset,
                                          uint64_t length)
{
    if (!(rights & needed))
        return VBL_BAD_RIGHTS;
    return offset > size || length > size - offset ? VBL_BAD_RANGE : VBL_GOOD;
}
