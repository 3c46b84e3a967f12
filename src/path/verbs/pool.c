#include "path/verbs/pool.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/units.h"

#define HUGE_SLAB (2 * VBL_MIB)
#define SMALL_SLAB (128 * VBL_KIB) /* where a limit leaves no room for a huge page */
#define MOST_LEASED (16 * VBL_MIB)

struct vbl_slab {
    struct vbl_slab *next;
    struct ibv_mr *region;
    struct vbl_buffer buffers[];
};

/* The most that may be there to pin. A card's own queues count against the limit too. */
static size_t allowance(const struct vbl_pool *pool)
{
    return VBL_MIN(pool->loop->options.pinned_budget, vbl_locked_memory_limit() / 2);
}

void vbl_pool_init(struct vbl_pool *pool, struct vbl_loop *loop, struct vbl_device *device)
{
    *pool = (struct vbl_pool){.loop = loop, .device = device};
    pool->lease_limit = VBL_MIN(allowance(pool) / 2, MOST_LEASED) / VBL_BUFFER_SIZE;
}

static uint8_t *map_aligned(size_t size)
{
    uint8_t *wide =
        mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)wide % size;
    if (before)
        munmap(wide, before);
    munmap(wide + before + size, size - before);
    madvise(wide + before, size, MADV_HUGEPAGE);
    /* After a fork, copy-on-write could leave the device with the child's pages. */
    madvise(wide + before, size, MADV_DONTFORK);
    return wide + before;
}

static int add_slab(struct vbl_pool *pool, size_t size, struct vbl_error *error)
{
    size_t count = size / VBL_BUFFER_SIZE;
    struct vbl_slab *slab = malloc(sizeof *slab + count * sizeof slab->buffers[0]);
    uint8_t *bytes = slab ? map_aligned(size) : NULL;
    if (!bytes) {
        free(slab);
        return vbl_error_set(error, -ENOMEM, "out of memory");
    }
    slab->region = ibv_reg_mr(pool->device->pd, bytes, size, IBV_ACCESS_LOCAL_WRITE);
    if (!slab->region) {
        int code = vbl_cannot_pin(pool->device->name, pool->pinned + size, error);
        munmap(bytes, size);
        free(slab);
        return code;
    }
    while (count--) {
        slab->buffers[count] = (struct vbl_buffer){.bytes = bytes + count * VBL_BUFFER_SIZE,
                                                   .key = slab->region->lkey};
        vbl_pool_give(pool, &slab->buffers[count], false);
    }
    slab->next = pool->slabs;
    pool->slabs = slab;
    pool->pinned += size;
    pool->loop->counters.pinned_bytes += size;
    return 0;
}

static int grow(struct vbl_pool *pool, struct vbl_error *error)
{
    size_t pinned = pool->loop->counters.pinned_bytes, budget = pool->loop->options.pinned_budget;
    if (pinned + HUGE_SLAB <= allowance(pool) && !add_slab(pool, HUGE_SLAB, error))
        return 0;
    if (pinned + SMALL_SLAB <= budget)
        return add_slab(pool, SMALL_SLAB, error);
    return vbl_error_set(error, -ENOMEM,
                         "cannot pin %s on %s: the pinned-memory budget is %s (raise it with "
                         "VERBLINE_PINNED_BUDGET)",
                         vbl_size_words(pinned + SMALL_SLAB).text, pool->device->name,
                         vbl_size_words(budget).text);
}

struct vbl_buffer *vbl_pool_take(struct vbl_pool *pool, struct vbl_error *error)
{
    if (!pool->free && grow(pool, error)) {
        /* This is all there is, so asking again for every lease would be wasted. */
        pool->lease_limit = VBL_MIN(pool->lease_limit, pool->pinned / VBL_BUFFER_SIZE / 2);
        return NULL;
    }
    struct vbl_buffer *buffer = pool->free;
    if (buffer)
        pool->free = buffer->next;
    return buffer;
}

struct vbl_buffer *vbl_pool_lease(struct vbl_pool *pool)
{
    struct vbl_error unused;
    struct vbl_buffer *buffer =
        pool->leased < pool->lease_limit ? vbl_pool_take(pool, &unused) : NULL;
    pool->leased += buffer != NULL;
    return buffer;
}

void vbl_pool_free(struct vbl_pool *pool)
{
    while (pool->slabs) {
        struct vbl_slab *slab = pool->slabs;
        pool->slabs = slab->next;
        size_t size = slab->region->length;
        ibv_dereg_mr(slab->region);
        munmap(slab->buffers[0].bytes, size);
        free(slab);
    }
    pool->loop->counters.pinned_bytes -= pool->pinned;
}
