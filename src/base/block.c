#include "base/block.h"

#include <stdlib.h>

/* For each kind of block, the cache holds a default send queue and a little more. */
#define CACHE_BYTES (6 * VBL_MIB)

static struct vbl_block *reset(struct vbl_block *block)
{
    block->next = NULL;
    block->span = (struct vbl_span){block->bytes, 0};
    block->users = 0;
    return block;
}

struct vbl_block *vbl_block_new(size_t size)
{
    struct vbl_block *block = malloc(sizeof *block + size);
    if (!block)
        return NULL;
    block->capacity = size;
    return reset(block);
}

struct vbl_block *vbl_block_copy(struct vbl_span bytes)
{
    struct vbl_block *block = vbl_block_new(bytes.size);
    if (block) {
        vbl_copy(block->bytes, bytes.data, bytes.size);
        block->span.size = bytes.size;
    }
    return block;
}

static void free_block(struct vbl_blocks *cache, struct vbl_block *block)
{
    cache->freed += block->capacity;
    free(block);
}

struct vbl_block *vbl_block_get(struct vbl_blocks *cache, size_t size)
{
    if (size <= VBL_BLOCK_SIZE) {
        struct vbl_block *block = cache->standard;
        if (!block)
            return vbl_block_new(VBL_BLOCK_SIZE);
        cache->standard = block->next;
        cache->standard_bytes -= VBL_BLOCK_SIZE;
        cache->min_standard = VBL_MIN(cache->min_standard, cache->standard_bytes);
        return reset(block);
    }
    cache->large_used = true;
    /* Blocks of the wrong size are freed, so that the cache follows the sizes in use. */
    while (cache->large) {
        struct vbl_block *block = cache->large;
        cache->large = block->next;
        cache->large_bytes -= block->capacity;
        if (block->capacity >= size && block->capacity / 2 <= size)
            return reset(block);
        free_block(cache, block);
    }
    return vbl_block_new(size);
}

void vbl_block_put(struct vbl_blocks *cache, struct vbl_block *block)
{
    bool large = block->capacity > VBL_BLOCK_SIZE;
    struct vbl_block **chain = large ? &cache->large : &cache->standard;
    size_t *bytes = large ? &cache->large_bytes : &cache->standard_bytes;
    if (block->capacity < VBL_BLOCK_SIZE || *bytes + block->capacity > CACHE_BYTES) {
        free_block(cache, block);
        return;
    }
    block->next = *chain;
    *chain = block;
    *bytes += block->capacity;
}

void vbl_block_put_all(struct vbl_blocks *cache, struct vbl_block **chain)
{
    while (*chain) {
        struct vbl_block *block = *chain;
        *chain = block->next;
        vbl_block_put(cache, block);
    }
}

static void free_first(struct vbl_blocks *cache, struct vbl_block **chain, size_t *bytes,
                       size_t size)
{
    for (size_t left = *bytes - size; *bytes > left;) {
        struct vbl_block *block = *chain;
        *chain = block->next;
        *bytes -= block->capacity;
        free_block(cache, block);
    }
}

void vbl_blocks_shrink(struct vbl_blocks *cache)
{
    free_first(cache, &cache->standard, &cache->standard_bytes, cache->min_standard);
    if (!cache->large_used)
        free_first(cache, &cache->large, &cache->large_bytes, cache->large_bytes);
    cache->min_standard = cache->standard_bytes;
    cache->large_used = false;
}

void vbl_blocks_free(struct vbl_blocks *cache)
{
    free_first(cache, &cache->standard, &cache->standard_bytes, cache->standard_bytes);
    free_first(cache, &cache->large, &cache->large_bytes, cache->large_bytes);
}
