#include "path/verbs/device/pool.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/loop.h"
#include "base/units.h"

#define HUGE_SLAB (2 * VBL_MIB)
#define SMALL_SLAB (128 * VBL_KIB) /* It serves where a limit leaves no room for a huge page. */
#define FEW_LEASES 32U             /* A pool may grow for so many, even with no memory to spare. */

size_t vbl_pool_allowance(const struct vbl_pool *pool)
{
    return VBL_MIN(pool->loop->options.pinned_budget, vbl_memlock_limit() / 2);
}

/* It yields to a policy of the program's, such as numactl's. A failure costs only speed. */
static void prefer_node(void *start, size_t size, int node)
{
    int policy;
    if (node < 0 || node >= 64 || syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) ||
        policy != MPOL_DEFAULT)
        return;
    unsigned long nodes = 1UL << node;
    syscall(SYS_mbind, start, size, MPOL_PREFERRED, &nodes, 8 * sizeof nodes + 1, 0U);
}

uint8_t *vbl_map_for_device(const struct vbl_device *device, size_t size)
{
    size_t spare = size >= HUGE_SLAB ? HUGE_SLAB : 0;
    uint8_t *wide =
        mmap(NULL, size + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    size_t before = spare ? -(uintptr_t)wide % spare : 0;
    if (before)
        munmap(wide, before);
    if (spare) {
        munmap(wide + before + size, spare - before);
        madvise(wide + before, size, MADV_HUGEPAGE);
    }
    /* After a fork, copy-on-write could leave the device with the child's pages. */
    madvise(wide + before, size, MADV_DONTFORK);
    prefer_node(wide + before, size, device->numa_node);
    return wide + before;
}

struct vbl_slab *vbl_slab_new(struct vbl_pool *pool, size_t count, size_t size, unsigned access,
                              struct vbl_error *error)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), stride = (size + 63) / 64 * 64;
    size_t whole = (count * stride + page - 1) / page * page;
    size_t pinned = pool->loop->counters.pinned_bytes + whole;
    size_t budget = pool->loop->options.pinned_budget;
    if (pinned > budget) {
        vbl_error_set(error, -ENOMEM,
                      "cannot pin %s on %s: the pinned-memory budget is %s (raise it with "
                      "VERBLINE_PINNED_BUDGET)",
                      vbl_size_text(pinned).text, pool->device->name, vbl_size_text(budget).text);
        return NULL;
    }
    struct vbl_slab *slab = malloc(sizeof *slab + count * sizeof slab->buffers[0]);
    uint8_t *bytes = slab ? vbl_map_for_device(pool->device, whole) : NULL;
    if (!bytes) {
        vbl_error_set(error, -ENOMEM, "out of memory");
        free(slab);
        return NULL;
    }
    *slab = (struct vbl_slab){.size = whole};
    slab->region = ibv_reg_mr(pool->device->pd, bytes, whole, IBV_ACCESS_LOCAL_WRITE | access);
    if (!slab->region) {
        vbl_cannot_pin(pool->device->name, pinned, error);
        munmap(bytes, whole);
        free(slab);
        return NULL;
    }
    for (size_t i = 0; i < count; i++)
        slab->buffers[i] = (struct vbl_pool_buffer){
            .request = {.wr_id = (uintptr_t)&slab->buffers[i].handler,
                        .sg_list = &slab->buffers[i].part,
                        .num_sge = 1},
            .part = {(uintptr_t)(bytes + i * stride), (uint32_t)size, slab->region->lkey},
            .bytes = bytes + i * stride,
            .slab = slab};
    pool->loop->counters.pinned_bytes = pinned;
    vbl_memlock_add(whole);
    return slab;
}

void vbl_slab_free(struct vbl_pool *pool, struct vbl_slab *slab)
{
    void *bytes = slab->region->addr;
    ibv_dereg_mr(slab->region);
    munmap(bytes, slab->size);
    pool->loop->counters.pinned_bytes -= slab->size;
    vbl_memlock_remove(slab->size);
    free(slab);
}

static bool add_slab(struct vbl_pool *pool, size_t size, struct vbl_error *error)
{
    size_t count = size / VBL_BUFFER_SIZE;
    /* A buffer is read only after its completion, which relaxed writes do not pass. */
    struct vbl_slab *slab =
        vbl_slab_new(pool, count, VBL_BUFFER_SIZE, vbl_relaxed(pool->device), error);
    if (!slab)
        return false;
    while (count--)
        vbl_pool_give(pool, &slab->buffers[count], false);
    slab->next = pool->slabs;
    pool->slabs = slab;
    pool->pinned += size;
    pool->lease_limit = VBL_MIN(vbl_pool_allowance(pool) / 2 / VBL_BUFFER_SIZE, pool->max_leases);
    vbl_pool_trim_later(pool);
    return true;
}

/* A huge slab leaves as much again, for the loop's other devices. */
static bool grow(struct vbl_pool *pool, struct vbl_error *error)
{
    struct vbl_error unused;
    bool huge = pool->loop->counters.pinned_bytes + 2 * HUGE_SLAB <= vbl_pool_allowance(pool) &&
                vbl_memlock_can_spare(2 * HUGE_SLAB);
    return (huge && add_slab(pool, HUGE_SLAB, &unused)) || add_slab(pool, SMALL_SLAB, error);
}

VBL_NOINLINE static bool make_room(struct vbl_pool *pool, bool for_lease, struct vbl_error *error)
{
    if (for_lease && pool->leased >= FEW_LEASES && !vbl_memlock_can_spare(SMALL_SLAB))
        return false;
    if (grow(pool, error))
        return true;
    /* This is all there is, so asking again for every lease would be wasted. */
    pool->lease_limit = VBL_MIN(pool->lease_limit, pool->pinned / VBL_BUFFER_SIZE / 2);
    return false;
}

static inline struct vbl_pool_buffer *take(struct vbl_pool *pool, bool for_lease,
                                           struct vbl_error *error)
{
    if (!pool->free && !pool->last_resort && !make_room(pool, for_lease, error))
        return NULL;
    struct vbl_pool_buffer **list = pool->free ? &pool->free : &pool->last_resort, *buffer = *list;
    if (buffer)
        *list = buffer->next;
    return buffer;
}

struct vbl_pool_buffer *vbl_pool_take(struct vbl_pool *pool, struct vbl_error *error)
{
    return take(pool, false, error);
}

struct vbl_pool_buffer *vbl_pool_lease(struct vbl_pool *pool)
{
    struct vbl_error unused;
    struct vbl_pool_buffer *buffer =
        pool->leased < pool->lease_limit ? take(pool, true, &unused) : NULL;
    pool->leased += buffer != NULL;
    pool->max_leased = VBL_MAX(pool->max_leased, pool->leased);
    return buffer;
}

struct vbl_pool_buffer *vbl_pool_exchange(struct vbl_pool *pool, struct vbl_pool_buffer *buffer)
{
    struct vbl_pool_buffer *other = pool->free;
    if (!buffer->slab->unwanted || !other)
        return buffer;
    pool->free = other->next;
    vbl_pool_give(pool, buffer, false);
    return other;
}

void vbl_fifo_exchange(struct vbl_pool *pool, struct vbl_fifo *buffers)
{
    for (unsigned left = buffers->count; left; left--)
        vbl_fifo_push(buffers, vbl_pool_exchange(pool, vbl_fifo_pop(buffers)));
}

void vbl_pool_trim_later(struct vbl_pool *pool)
{
    if (pool->pinned > HUGE_SLAB && !pool->trim.at)
        vbl_alarm_in(pool->loop, &pool->trim, VBL_TRIM_EVERY);
}

/* Returns whether it has marked another. */
static bool mark_unwanted(struct vbl_pool *pool)
{
    size_t need = pool->owned + VBL_MAX(pool->max_leased, pool->leased) + VBL_POOL_SLACK;
    size_t keep = VBL_MAX(need * VBL_BUFFER_SIZE, HUGE_SLAB), older = pool->pinned;
    bool more = false;
    for (struct vbl_slab *slab = pool->slabs; slab; slab = slab->next) {
        older -= slab->size;
        more |= older >= keep && !slab->unwanted;
        slab->unwanted = older >= keep;
        slab->users = slab->size / VBL_BUFFER_SIZE;
    }
    return more;
}

/* Puts each buffer on its list afresh, unless its slab is about to go. */
static void sort_buffers(struct vbl_pool *pool)
{
    struct vbl_pool_buffer *lists[] = {pool->free, pool->last_resort};
    pool->free = pool->last_resort = NULL;
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        for (const struct vbl_pool_buffer *buffer = lists[i]; buffer; buffer = buffer->next)
            buffer->slab->users--;
    for (size_t i = 0; i < VBL_COUNT(lists); i++) {
        for (struct vbl_pool_buffer *buffer = lists[i], *next; buffer; buffer = next) {
            next = buffer->next;
            if (!buffer->slab->unwanted || buffer->slab->users)
                vbl_pool_give(pool, buffer, false);
        }
    }
}

bool vbl_pool_trim(struct vbl_pool *pool)
{
    bool more = mark_unwanted(pool);
    if (more || pool->shrinks)
        sort_buffers(pool);
    pool->shrinks = false;
    for (struct vbl_slab **link = &pool->slabs, *slab; (slab = *link);) {
        if (slab->unwanted && !slab->users) {
            *link = slab->next;
            pool->pinned -= slab->size;
            vbl_slab_free(pool, slab);
        } else {
            pool->shrinks |= slab->unwanted;
            link = &slab->next;
        }
    }
    return more;
}

void vbl_pool_free(struct vbl_pool *pool)
{
    vbl_alarm_stop(pool->loop, &pool->trim);
    for (struct vbl_slab *slab = pool->slabs, *next; slab; slab = next) {
        next = slab->next;
        vbl_slab_free(pool, slab);
    }
    *pool = (struct vbl_pool){.loop = pool->loop,
                              .device = pool->device,
                              .max_leases = pool->max_leases,
                              .trim.fire = pool->trim.fire};
}
