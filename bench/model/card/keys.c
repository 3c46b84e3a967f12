/* Regions and type 2 memory windows. Nothing is really pinned. */
#include <pthread.h>

#include "objects.h"

#define WRITES (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define MAX_WINDOW (1ULL << 31)

struct key keys[MAX_KEYS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Returns the key of a free place, or 0. */
static uint32_t take_place(const struct ibv_pd *pd)
{
    take_control_time();
    pthread_mutex_lock(&lock);
    uint32_t place = 1;
    while (place < MAX_KEYS && keys[place].pd)
        place++;
    if (place < MAX_KEYS)
        keys[place].pd = pd;
    pthread_mutex_unlock(&lock);
    return place < MAX_KEYS ? place << 8 | ++keys[place].generation : 0;
}

static void free_place(uint32_t value)
{
    keys[value >> 8].value = 0;
    take_control_time();
    pthread_mutex_lock(&lock);
    keys[value >> 8].pd = NULL;
    pthread_mutex_unlock(&lock);
}

static void open_key(uint32_t value, uint64_t start, uint64_t size, unsigned access,
                     const struct qp *bound_to)
{
    struct key *key = &keys[value >> 8];
    key->start = start;
    key->size = size;
    key->access = access;
    key->bound_to = bound_to;
    atomic_store_explicit(&key->value, value, memory_order_release);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    if (!length || iova != (uintptr_t)addr ||
        ((access & WRITES) && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return refuse(EINVAL);
    uint32_t value = take_place(pd);
    if (!value)
        return refuse(ENOMEM);
    open_key(value, iova, length, access, NULL);
    struct ibv_mr *region = zeroed(sizeof *region);
    *region = (struct ibv_mr){pd->context, pd, addr, length, .lkey = value, .rkey = value};
    return region;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    free_place(mr->lkey);
    free(mr);
    return 0;
}

struct ibv_mw *alloc_window(struct ibv_pd *pd, enum ibv_mw_type type)
{
    if (type != IBV_MW_TYPE_2)
        return refuse(EOPNOTSUPP);
    uint32_t value = take_place(pd);
    if (!value)
        return refuse(ENOMEM);
    struct ibv_mw *window = zeroed(sizeof *window);
    *window = (struct ibv_mw){pd->context, pd, .rkey = value, .handle = value, .type = type};
    return window;
}

int dealloc_window(struct ibv_mw *window)
{
    free_place(window->handle);
    free(window);
    return 0;
}

enum ibv_wc_status bind_window(const struct qp *qp, const struct ibv_send_wr *request)
{
    const struct ibv_mw_bind_info *to = &request->bind_mw.bind_info;
    uint32_t place = request->bind_mw.mw->handle >> 8;
    unsigned needs =
        IBV_ACCESS_MW_BIND | (to->mw_access_flags & WRITES ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (keys[place].value || keys[place].pd != qp->verbs.pd || to->length > MAX_WINDOW ||
        !find_key(qp->verbs.pd, to->mr->lkey, to->addr, to->length, needs))
        return IBV_WC_MW_BIND_ERR;
    open_key(place << 8 | (uint8_t)request->bind_mw.rkey, to->addr, to->length, to->mw_access_flags,
             qp);
    return IBV_WC_SUCCESS;
}

enum ibv_wc_status invalidate_window(const struct qp *qp, uint32_t value)
{
    struct key *key = &keys[(value >> 8) % MAX_KEYS];
    if (!value || key->value != value || key->bound_to != qp)
        return IBV_WC_MW_BIND_ERR;
    atomic_store_explicit(&key->value, 0, memory_order_release);
    return IBV_WC_SUCCESS;
}
