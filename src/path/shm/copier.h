/* Copies long records into a ring, in the way that is faster between these two cores just now.
 *
 * Cores that share a cache are best served through it. Between those that do not, every line has
 * to be won back from the reader, and stores that bypass the cache are several times as fast. So
 * the first two stretches of each lap are written one way each, and timed. */
#pragma once

#include "path/path.h"

#define VBL_COPIER_LEAST (4 * VBL_KIB)
#define VBL_COPIER_TRIAL (32 * VBL_KIB)

struct vbl_copier {
    bool bypasses;
    uint64_t ns[2], bytes[2]; /* of this lap's trials; the second bypasses */
};

/* `offset` is that of `to` in the ring. */
void vbl_copier_copy(struct vbl_copier *copier, size_t offset, uint8_t *to,
                     struct vbl_gather *gather, size_t size);

/* Whether a long record at `offset` needs nothing but memcpy. */
static inline bool vbl_copier_is_plain(const struct vbl_copier *copier, size_t offset)
{
    return offset >= 2 * VBL_COPIER_TRIAL && !copier->bypasses &&
           !(copier->bytes[0] && copier->bytes[1]);
}
