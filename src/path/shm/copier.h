/* The copier writes long records into a ring in the way that is currently faster for two cores.
 *
 * Ordinary stores are best for cores that share a cache. Between others, every line has to be won
 * back from the reader, and stores that bypass the cache (on x86-64) are several times as fast. So
 * the first two stretches of each lap are written one way each, and timed. */
#pragma once

#include "path/path.h"

#define VBL_COPIER_MIN (4 * VBL_KIB)
#define VBL_COPIER_TRIAL (32 * VBL_KIB)

struct vbl_copier {
    bool bypasses;
    uint64_t ns[2], bytes[2]; /* These measure this lap's trials. The second bypasses the cache. */
};

/* `offset` is the position of `to` in the ring. */
void vbl_copier_copy(struct vbl_copier *copier, size_t offset, uint8_t *to,
                     struct vbl_gather *gather, size_t size);

/* Returns whether a long record at `offset` needs nothing but memcpy. */
static inline bool vbl_copier_is_plain(const struct vbl_copier *copier, size_t offset)
{
    return offset >= 2 * VBL_COPIER_TRIAL && !copier->bypasses &&
           !(copier->bytes[0] && copier->bytes[1]);
}

/* Copies between our memory and the mapped addresses of the pieces. */
void vbl_copy_pieces(const struct vbl_pieces *pieces);
