/* Blocks are heap buffers. Each loop caches them, so that steady traffic allocates nothing. */
#pragma once

#include "base/region.h"

#define VBL_BLOCK_SIZE (64 * VBL_KIB)

struct vbl_block {
    struct vbl_block *next;
    size_t capacity;
    struct vbl_span span; /* These bytes are in use. It starts out empty, at `bytes`. */
    size_t users;
    struct vbl_arena *arena; /* It is NULL for a block from the heap. */
    /* A block with this stands for a message that the peer has lent, and is not ours to free. */
    void (*give_back)(struct vbl_block *block);
    uint8_t bytes[];
};

/* An arena is a region that is cut into blocks. Each that is out counts as a user of the region. */
struct vbl_arena {
    vbl_region region;
    struct vbl_block *free;
    const void *device; /* Only this one takes its blocks, as each other would pin it again. */
    bool used_lately;
};

/* Says where bytes of a stream lie, for a device that sends them from there. While it does, it is
 * one of the users of the block or, if the bytes are the program's, of the source. */
struct vbl_source {
    vbl_region *region;      /* It is NULL if a device cannot. */
    struct vbl_block *block; /* It is NULL if the bytes are borrowed. */
    unsigned users;
};

struct vbl_chain {
    struct vbl_block *head, *tail;
};

struct vbl_blocks {
    struct vbl_shelf {
        struct vbl_block *head;
        size_t bytes;
    } standard, large;
    size_t min_standard; /* This is the low-water mark of standard.bytes since the last shrink. */
    bool large_used;     /* A large block has been requested since the last shrink. */
    size_t freed;        /* This counts the bytes that were passed to free(), for trimming. */
};

/* Returns a block of at least `size` bytes and at least VBL_BLOCK_SIZE, or NULL. */
struct vbl_block *vbl_block_get(struct vbl_blocks *cache, size_t size);
/* Returns a block of exactly `size` bytes, or NULL. */
struct vbl_block *vbl_block_new(size_t size);
/* Returns a block that holds a copy of exactly these bytes, or NULL. */
struct vbl_block *vbl_block_copy(struct vbl_span bytes);
/* The arena must have a free one. */
struct vbl_block *vbl_arena_take(struct vbl_arena *arena);
void vbl_block_put(struct vbl_blocks *cache, struct vbl_block *block);
/* Returns every block of a chain to the cache, and empties the chain. */
void vbl_block_put_all(struct vbl_blocks *cache, struct vbl_block **chain);
/* Frees what has not been needed since the last call. */
void vbl_blocks_shrink(struct vbl_blocks *cache);
void vbl_blocks_free(struct vbl_blocks *cache);

static inline void vbl_block_unref(struct vbl_blocks *cache, struct vbl_block *block)
{
    if (block && !--block->users)
        vbl_block_put(cache, block);
}

/* These return where the next byte would go, and how many bytes fit there. */
static inline uint8_t *vbl_block_end(struct vbl_block *block)
{
    return block->bytes + (block->span.data - block->bytes) + block->span.size;
}

static inline size_t vbl_block_room(struct vbl_block *block)
{
    return (size_t)(block->bytes + block->capacity - vbl_block_end(block));
}

static inline void vbl_chain_add(struct vbl_chain *chain, struct vbl_block *block)
{
    block->next = NULL;
    *(chain->head ? &chain->tail->next : &chain->head) = block;
    chain->tail = block;
}
