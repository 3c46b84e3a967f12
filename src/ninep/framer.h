/* Whole messages out of pieces, and the buffers that hold them. */
#ifndef VBL_9P_FRAMER_H
#define VBL_9P_FRAMER_H

#include "codec.h"

struct buffer {
    struct buffer *next;
    size_t capacity, size;
    size_t unused; /* keeps `bytes` as aligned as malloc's result */
    uint8_t bytes[];
};

/* Free buffers by size, so that steady traffic allocates nothing. */
struct buffers {
    struct buffer *free[12];
    size_t bytes;
};

/* For at most VBL_9P_MSIZE_MAX bytes. NULL if there is no memory. */
struct buffer *vbl_9p_buffer_get(struct buffers *cache, size_t size);
void vbl_9p_buffer_put(struct buffers *cache, struct buffer *buffer);
void vbl_9p_buffers_free(struct buffers *cache);

/* Each message is copied to a buffer of its own, because the core only lends its bytes, and a peer
 * on shared memory can still change them. */
struct framer {
    struct buffers *cache;
    bool whole;  /* each piece must be one message */
    size_t most; /* the longest message */
    uint8_t head[4];
    size_t have;
    struct buffer *buffer;
};

/* Takes bytes off the piece. Returns 1 with a message, 0 when the piece is used up, -EPROTO or
 * -ENOMEM. */
int vbl_9p_frame(struct framer *framer, struct vbl_event *piece, struct buffer **message);

#endif
