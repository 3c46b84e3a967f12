#include "run/preload/pool.h"

#include <sys/mman.h>

#define SLAB (16 * VBL_KIB)

/* It lies before its object. */
struct pool_slot {
    struct pool_slot *next, *next_free;
};

static void grow(struct pool *pool)
{
    size_t stride = (sizeof(struct pool_slot) + pool->size + 63) / 64 * 64;
    char *slab = mmap(NULL, SLAB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t at = 0; slab != MAP_FAILED && at + stride <= SLAB; at += stride) {
        struct pool_slot *slot = (struct pool_slot *)(slab + at);
        *slot = (struct pool_slot){pool->all, pool->free};
        pool->all = pool->free = slot;
    }
}

void *pool_get(struct pool *pool)
{
    lock(&pool->lock);
    if (!pool->free)
        grow(pool);
    struct pool_slot *slot = pool->free;
    if (slot)
        pool->free = slot->next_free;
    unlock(&pool->lock);
    return slot ? slot + 1 : NULL;
}

void pool_put(struct pool *pool, void *object)
{
    struct pool_slot *slot = (struct pool_slot *)object - 1;
    lock(&pool->lock);
    slot->next_free = pool->free;
    pool->free = slot;
    unlock(&pool->lock);
}

void *pool_next(struct pool *pool, void *object)
{
    struct pool_slot *slot = object ? ((struct pool_slot *)object - 1)->next : pool->all;
    return slot ? slot + 1 : NULL;
}
