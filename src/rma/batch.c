/* Checks the program's ranges, and copies them with each run of neighbours merged into one. */
#include <inttypes.h>
#include <sys/mman.h>

#include "rma/rma.h"

#define HUGE_PAGE (2 * VBL_MIB)

/* `handle` is the last range's, if that was good. */
static int check(const struct vbl_rma *rma, const struct vbl_range *range, bool reads,
                 const struct vbl_handle **handle)
{
    int code = vbl_region_check(range->region, range->local, range->size);
    if (code)
        return code;
    if (reads && !(range->region->rights & VBL_LOCAL_WRITE))
        return VBL_FAIL(-EINVAL, VBL_NEEDS_LOCAL_WRITE);
    if ((!*handle || (*handle)->number != range->handle) &&
        !(*handle = vbl_handle_find(rma, range->handle)))
        return VBL_FAIL(-EBADF, "the handle has been revoked, or was not granted on this "
                                "connection");
    enum vbl_rma_outcome outcome =
        vbl_allows((*handle)->size, (*handle)->rights, reads ? VBL_REMOTE_READ : VBL_REMOTE_WRITE,
                   range->remote, range->size);
    if (outcome == VBL_BAD_RIGHTS)
        return VBL_FAIL(-EACCES, "the handle gives no right to %s", reads ? "read" : "write");
    if (outcome)
        return VBL_FAIL(-ERANGE,
                        "%zu bytes at offset %" PRIu64 " are outside the %" PRIu64
                        " that the handle covers",
                        range->size, range->remote, (*handle)->size);
    return 0;
}

static bool continues(const struct vbl_range *last, const struct vbl_range *next)
{
    return (uint8_t *)last->local + last->size == next->local &&
           last->remote + last->size == next->remote && last->handle == next->handle &&
           last->region == next->region;
}

/* A plan uses a region once for each run of ranges in it. */
static void add(struct vbl_plan *plan, const struct vbl_range *range,
                const struct vbl_handle *handle)
{
    struct vbl_range *last = plan->count ? &plan->ranges[plan->count - 1] : NULL;
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): those counted are set */
    if (!last || last->region != range->region) {
        vbl_region_get(range->region);
        plan->one_region = !last;
    }
    plan->space = !last || plan->space == handle->space ? handle->space : 0;
    if (last && continues(last, range))
        last->size += range->size;
    else
        plan->ranges[plan->count++] = *range;
    plan->size += range->size;
    plan->local_from = VBL_MIN(plan->local_from, (uintptr_t)range->local);
    plan->local_to = VBL_MAX(plan->local_to, (uintptr_t)range->local + range->size);
    plan->remote_from = VBL_MIN(plan->remote_from, handle->place + range->remote);
    plan->remote_to = VBL_MAX(plan->remote_to, handle->place + range->remote + range->size);
}

/* A long list comes fresh from the kernel, and a fault for each small page would double the cost
 * of a range. */
static struct vbl_range *allocate(size_t count)
{
    size_t size = count * sizeof(struct vbl_range);
    uint8_t *list = count <= PTRDIFF_MAX / sizeof(struct vbl_range) ? malloc(size) : NULL;
    size_t skip = -(uintptr_t)list % HUGE_PAGE;
    if (list && size >= 8 * HUGE_PAGE)
        madvise(list + skip, (size - skip) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return (struct vbl_range *)list;
}

int vbl_plan_make(struct vbl_plan *plan, const struct vbl_rma *rma, const struct vbl_range *ranges,
                  size_t count, bool reads, size_t *bad)
{
    *plan = (struct vbl_plan){
        .ranges = &plan->one, .reads = reads, .local_from = UINTPTR_MAX, .remote_from = UINT64_MAX};
    if (count > 1 && !(plan->ranges = allocate(count)))
        return VBL_NO_MEMORY();
    const struct vbl_handle *handle = NULL;
    for (size_t i = 0; i < count; i++) {
        int code = check(rma, &ranges[i], reads, &handle);
        if (code) {
            *bad = i;
            vbl_plan_free(plan);
            return code;
        }
        /* An empty transfer still goes to the owner, and so shows that the handle holds. */
        if (ranges[i].size || count == 1)
            add(plan, &ranges[i], handle);
    }
    return 0;
}

void vbl_plan_free(struct vbl_plan *plan)
{
    const vbl_region *last = NULL;
    for (size_t i = 0; i < plan->count && !(i && plan->one_region); i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): likewise */
        if (plan->ranges[i].region != last)
            vbl_region_put(plan->ranges[i].region);
        last = plan->ranges[i].region;
    }
    if (plan->ranges != &plan->one)
        free(plan->ranges);
}

bool vbl_plans_conflict(const struct vbl_plan *a, const struct vbl_plan *b)
{
    bool here = a->local_from < b->local_to && b->local_from < a->local_to;
    bool there = !a->space || a->space != b->space ||
                 (a->remote_from < b->remote_to && b->remote_from < a->remote_to);
    return (here && (a->reads || b->reads)) || (there && !(a->reads && b->reads));
}
