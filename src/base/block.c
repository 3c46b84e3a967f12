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
    block->arena = NULL;
    block->give_back = NULL;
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

static struct vbl_block *take(struct vbl_shelf *shelf)
{
    struct vbl_block *block = shelf->head;
    shelf->head = block->next;
    shelf->bytes -= block->capacity;
    return block;
}

struct vbl_block *vbl_block_get(struct vbl_blocks *cache, size_t size)
{
    if (size <= VBL_BLOCK_SIZE) {
        if (!cache->standard.head)
            return vbl_block_new(VBL_BLOCK_SIZE);
        struct vbl_block *block = take(&cache->standard);
        cache->min_standard = VBL_MIN(cache->min_standard, cache->standard.bytes);
        return reset(block);
    }
    cache->large_used = true;
    /* Blocks of the wrong size are freed, so that the cache follows the sizes in use. */
    while (cache->large.head) {
        struct vbl_block *block = take(&cache->large);
        if (block->capacity >= size && block->capacity / 2 <= size)
            return reset(block);
        free_block(cache, block);
    }
    return vbl_block_new(size);
}

struct vbl_block *vbl_arena_take(struct vbl_arena *arena)
{
    struct vbl_block *block = arena->free;
    arena->free = block->next;
    arena->region.users++;
    arena->used_lately = true;
    return reset(block);
}

void vbl_block_put(struct vbl_blocks *cache, struct vbl_block *block)
{
    if (block->give_back) {
        block->give_back(block);
        return;
    }
    if (block->arena) {
        block->next = block->arena->free;
        block->arena->free = block;
        block->arena->region.users--;
        return;
    }
    struct vbl_shelf *shelf = block->capacity > VBL_BLOCK_SIZE ? &cache->large : &cache->standard;
    if (block->capacity < VBL_BLOCK_SIZE || shelf->bytes + block->capacity > CACHE_BYTES) {
        free_block(cache, block);
        return;
    }
    block->next = shelf->head;
    shelf->head = block;
    shelf->bytes += block->capacity;
}

void vbl_block_put_all(struct vbl_blocks *cache, struct vbl_block **chain)
{
    while (*chain) {
        struct vbl_block *block = *chain;
        *chain = block->next;
        vbl_block_put(cache, block);
    }
}

void vbl_blocks_shrink(struct vbl_blocks *cache)
{
    for (size_t needed = cache->standard.bytes - cache->min_standard;
         cache->standard.bytes > needed;)
        free_block(cache, take(&cache->standard));
    while (!cache->large_used && cache->large.head)
        free_block(cache, take(&cache->large));
    cache->min_standard = cache->standard.bytes;
    cache->large_used = false;
}

void vbl_blocks_free(struct vbl_blocks *cache)
{
    cache->min_standard = cache->standard.bytes;
    cache->large_used = false;
    vbl_blocks_shrink(cache);
}
