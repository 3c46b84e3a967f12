/* Walks over an array of buffers. */
#pragma once

#include <sys/uio.h>

#include "base/util.h"

/* A place in an array of buffers. */
struct vbl_gather {
    const struct iovec *part;
    size_t offset, left;
};

static inline struct vbl_gather vbl_gather_start(const struct iovec *parts, size_t count)
{
    struct vbl_gather gather = {.part = parts};
    for (size_t i = 0; i < count; i++)
        gather.left += parts[i].iov_len;
    return gather;
}

/* Takes at most `size` bytes that lie together. */
static inline struct vbl_span vbl_gather_next(struct vbl_gather *gather, size_t size)
{
    const struct iovec *part = gather->part;
    struct vbl_span span = {(const uint8_t *)part->iov_base + gather->offset,
                            VBL_MIN(size, part->iov_len - gather->offset)};
    gather->left -= span.size;
    gather->offset += span.size;
    if (gather->offset == part->iov_len) {
        gather->part++;
        gather->offset = 0;
    }
    return span;
}

static inline void vbl_gather_copy(struct vbl_gather *gather, uint8_t *to, size_t size)
{
    for (struct vbl_span span; size; to += span.size, size -= span.size) {
        span = vbl_gather_next(gather, size);
        memcpy(to, span.data, span.size);
    }
}

/* Copies the other way, into the buffers. */
static inline void vbl_gather_fill(struct vbl_gather *gather, const uint8_t *from, size_t size)
{
    for (struct vbl_span span; size; from += span.size, size -= span.size) {
        span = vbl_gather_next(gather, size);
        vbl_copy((void *)span.data, from, span.size);
    }
}

static inline void vbl_gather_skip(struct vbl_gather *gather, size_t size)
{
    while (size)
        size -= vbl_gather_next(gather, size).size;
}
