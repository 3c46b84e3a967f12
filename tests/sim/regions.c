/* Protection domains, regions and type 2B windows, and what their keys allow. */
#include "rdma.h"

#define REMOTE_RIGHTS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
/* The low byte of a window's key is its user's to choose. */
#define KEY_STEP 0x100u
#define MAX_WINDOW ((uint64_t)1 << 31)
#define PAGE 4096

struct pd {
    struct object object;
    struct ibv_pd verbs;
};

struct region {
    struct object object;
    struct ibv_mr verbs;
    struct region *next;
    int rights;
};

struct window {
    struct object object;
    struct ibv_mw verbs;
    struct window *next;
    uint32_t key;
    const struct qp *qp; /* NULL while it is not bound */
    struct ibv_mw_bind_info range;
};

bool peers_are_raw;

static struct region *regions, *recent[1024]; /* by key: a cluster has hundreds */
static struct window *windows;
static uint32_t last_key;

void regions_begin(void)
{
    regions = NULL;
    memset(recent, 0, sizeof recent);
    windows = NULL;
    last_key = 0;
    peers_are_raw = false;
}

static struct region **recent_place(uint32_t key)
{
    return &recent[key / KEY_STEP % LENGTH(recent)];
}

/* The one that has this as either key, or NULL. */
static const struct region *region_near(uint32_t key)
{
    struct region *region = *recent_place(key);
    if (!region || region->verbs.lkey / KEY_STEP != key / KEY_STEP)
        region = regions;
    while (region && region->verbs.lkey / KEY_STEP != key / KEY_STEP)
        region = region->next;
    return *recent_place(key) = region;
}

static bool lies_in(uint64_t address, size_t size, uint64_t start, size_t length)
{
    return address - start <= length && size <= length - (address - start);
}

struct ibv_pd *sim_ibv_alloc_pd(struct ibv_context *context)
{
    if (FAILS(ENOMEM) || is_removed(context))
        return NULL;
    struct pd *pd = NEW(struct pd);
    object_init(&pd->object, "protection domain", context);
    pd->verbs.context = context;
    return &pd->verbs;
}

int sim_ibv_dealloc_pd(struct ibv_pd *verbs)
{
    enter();
    return object_destroy(object_of(verbs), sizeof *verbs);
}

struct ibv_mr *sim_ibv_reg_mr(struct ibv_pd *pd, void *start, size_t size, int rights)
{
    if (FAILS(ENOMEM) || is_removed(&object_of(pd)->context->verbs))
        return NULL;
    REQUIRE(!(rights & IBV_ACCESS_REMOTE_WRITE) || (rights & IBV_ACCESS_LOCAL_WRITE),
            "REMOTE_WRITE needs LOCAL_WRITE");
    errno = EINVAL;
    /* It takes the worst case, because where malloc puts a buffer differs in a replay. */
    size_t spanned = ((uintptr_t)start | size) % PAGE ? size + PAGE - 1 : size;
    if ((rights & card_of(object_of(pd))->refused_rights) || !may_pin(spanned))
        return NULL;
    struct region *region = NEW(struct region);
    object_init(&region->object, "region", pd->context);
    object_pin(&region->object, spanned);
    object_of(pd)->users++;
    last_key += KEY_STEP;
    /* The two keys differ, as they may on hardware. */
    region->verbs = (struct ibv_mr){pd->context, pd, start, size, 0, last_key, last_key + 1};
    region->rights = rights;
    region->next = regions;
    regions = region;
    return &region->verbs;
}

/* What the header calls where the rights are not a constant. */
struct ibv_mr *sim_ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t size, uint64_t iova,
                                    int rights)
{
    await_firmware();
    REQUIRE(iova == (uintptr_t)start, "a region's own address space is not simulated");
    return sim_ibv_reg_mr(pd, start, size, rights);
}

int sim_ibv_dereg_mr(struct ibv_mr *verbs)
{
    await_firmware();
    enter();
    struct region *region = (struct region *)object_of(verbs), **link = &regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    *recent_place(verbs->lkey) = NULL;
    object_of(verbs->pd)->users--;
    return object_destroy(&region->object, sizeof *verbs);
}

void region_check(const struct ibv_pd *pd, uint32_t key, uint64_t address, size_t size, int rights)
{
    const struct region *region = region_near(key);
    REQUIRE(region && region->verbs.lkey == key && region->verbs.pd == pd,
            "the key %#x is not valid here", key);
    REQUIRE(lies_in(address, size, (uintptr_t)region->verbs.addr, region->verbs.length),
            "an access lies outside its region");
    REQUIRE((region->rights & rights) == rights, "an access needs the rights %#x, and has %#x",
            (unsigned)rights, (unsigned)region->rights);
}

void region_check_order(uint32_t key)
{
    REQUIRE(!(region_near(key)->rights & IBV_ACCESS_RELAXED_ORDERING),
            "a transfer lands where relaxed ordering may let an earlier one overwrite it");
}

size_t regions_size(int rights)
{
    size_t size = 0;
    for (const struct region *each = regions; each; each = each->next)
        if (each->object.context->process == self && (each->rights & rights) == rights)
            size += each->verbs.length;
    return size;
}

size_t regions_misplaced(void)
{
    size_t size = 0;
    for (const struct region *each = regions; each; each = each->next)
        if (each->object.context->process == self &&
            memory_node(each->verbs.addr) != device_node(each->object.context->device))
            size += each->verbs.length;
    return size;
}

void rdma_check_unregistered(const void *start, size_t size)
{
    for (const struct region *each = regions; each; each = each->next) {
        uintptr_t theirs = (uintptr_t)each->verbs.addr, ours = (uintptr_t)start;
        /* Processes that share memory have it at one address here. */
        REQUIRE(each->object.context->process != self || theirs >= ours + size ||
                    ours >= theirs + each->verbs.length,
                "registered memory is freed");
    }
}

void regions_release(const struct process *process)
{
    memset(recent, 0, sizeof recent);
    for (struct window *each = windows; each; each = each->next)
        if (each->object.context->process == process)
            each->qp = NULL;
    for (struct region **link = &regions; *link;) {
        if ((*link)->object.context->process == process)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
}

/* ---- Windows ---- */

struct ibv_mw *sim_ibv_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    await_firmware();
    if (FAILS(ENOMEM) || is_removed(&object_of(pd)->context->verbs))
        return NULL;
    REQUIRE(type == IBV_MW_TYPE_2, "only windows of type 2 are simulated");
    errno = EOPNOTSUPP;
    const struct device *device = object_of(pd)->context->device;
    if (device->windows != HAS && !(device->windows && device->card->boasts))
        return NULL;
    struct window *window = NEW(struct window);
    object_init(&window->object, "window", pd->context);
    object_of(pd)->users++;
    window->key = last_key += KEY_STEP;
    window->verbs = (struct ibv_mw){pd->context, pd, window->key, 0, type};
    window->next = windows;
    windows = window;
    return &window->verbs;
}

static void unbind(struct window *window)
{
    if (window->qp)
        OWNER(window->range.mr, struct region, verbs)->object.users--;
    window->qp = NULL;
}

int sim_ibv_dealloc_mw(struct ibv_mw *verbs)
{
    await_firmware();
    enter();
    struct window *window = (struct window *)object_of(verbs), **link = &windows;
    while (*link != window)
        link = &(*link)->next;
    *link = window->next;
    unbind(window);
    object_of(verbs->pd)->users--;
    return object_destroy(&window->object, sizeof *verbs);
}

void window_bind(const struct qp *qp, const struct ibv_send_wr *request)
{
    struct window *window = OWNER(request->bind_mw.mw, struct window, verbs);
    const struct ibv_mw_bind_info *range = &request->bind_mw.bind_info;
    struct region *region = OWNER(range->mr, struct region, verbs);
    REQUIRE(!window->object.destroyed && !region->object.destroyed,
            "a window or its region is destroyed while its bind is posted");
    REQUIRE(!window->qp, "a window is bound again without being invalidated");
    REQUIRE(window->verbs.pd == qp->verbs.pd && region->verbs.pd == qp->verbs.pd,
            "a window is bound across protection domains");
    REQUIRE((request->bind_mw.rkey ^ window->key) < KEY_STEP, "a bind names another window's key");
    REQUIRE(region->rights & IBV_ACCESS_MW_BIND, "a window's region needs MW_BIND");
    REQUIRE(!(range->mw_access_flags & ~(unsigned)REMOTE_RIGHTS),
            "these rights of a window are not simulated");
    REQUIRE(!(range->mw_access_flags & IBV_ACCESS_REMOTE_WRITE) ||
                (region->rights & IBV_ACCESS_LOCAL_WRITE),
            "a window's REMOTE_WRITE needs its region's LOCAL_WRITE");
    REQUIRE(range->length && lies_in(range->addr, range->length, (uintptr_t)region->verbs.addr,
                                     region->verbs.length),
            "a window is empty, or lies outside its region");
    REQUIRE(range->length <= MAX_WINDOW, "a window is longer than a card takes");
    window->key = request->bind_mw.rkey;
    window->qp = qp;
    window->range = *range;
    region->object.users++;
}

static struct window *bound_window(uint32_t key)
{
    struct window *window = windows;
    while (window && (!window->qp || window->key != key))
        window = window->next;
    return window;
}

void window_invalidate(const struct qp *qp, uint32_t key)
{
    struct window *window = bound_window(key);
    REQUIRE(window && window->qp == qp, "the key %#x is not this queue pair's to invalidate", key);
    COUNT("rdma: a window is invalidated");
    unbind(window);
}

/* ---- Remote access ---- */

static bool trespass(const char *what)
{
    REQUIRE(peers_are_raw, "a remote access %s", what);
    NOTE("rdma: a remote access goes beyond its key");
    return false;
}

bool remote_allows(const struct qp *qp, const struct ibv_pd *pd, const struct work *work)
{
    uint32_t key = work->remote_key;
    unsigned right =
        work->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    const struct window *window = bound_window(key);
    const struct region *region = region_near(key);
    region = region && region->verbs.rkey == key ? region : NULL;
    if (!window && !region) {
        if (key < KEY_STEP || key >= last_key + KEY_STEP)
            return trespass("has a key that never was");
        NOTE("rdma: a remote access has a key that is gone");
        return false;
    }
    /* On XRC, the number of an SRQ that has gone may be another process's by now. */
    if (window ? window->qp != qp : region->verbs.pd != pd)
        return !qp->domain && trespass("has a key that is not for this queue pair");
    struct ibv_mw_bind_info range =
        window ? window->range
               : (struct ibv_mw_bind_info){NULL, (uintptr_t)region->verbs.addr,
                                           region->verbs.length, (unsigned)region->rights};
    if (!lies_in(work->remote_address, work->part.length, range.addr, range.length))
        return trespass("lies outside its region");
    if (range.mw_access_flags & right & IBV_ACCESS_REMOTE_WRITE)
        region_check_order(window ? range.mr->lkey : key);
    return (range.mw_access_flags & qp->rights & right) || trespass("lacks the right");
}
