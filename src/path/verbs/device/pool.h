/* A pool has registered buffers of 8 KiB for one nic. They are never open to remote access.
 *
 * A queue pair owns three: one to send, one to receive and one for grants. While it is busy it
 * leases more. Leases are capped, at 16 MiB or less, so that busy connections cannot take what a
 * newcomer needs. After a burst the newest slabs are unwanted, and each goes once its buffers are
 * back.
 *
 * Within seconds the pool shrinks to what the remaining connections need and 1 MiB more, or to 2
 * MiB. Idle peers help with that, so their loops must run. A nic with no queue pair frees its
 * whole pool once another has failed to pin. */
#pragma once

#include "path/verbs/device/memlock.h"

#define VBL_BUFFER_SIZE ((uint32_t)8192)
#define VBL_POOL_SLACK 128U /* So many buffers stay beyond the need. */

struct vbl_handler;
typedef void vbl_complete_fn(struct vbl_handler *handler, const struct ibv_wc *completion);

/* Every wr_id points to one of these, which is embedded in the owner of the work. */
struct vbl_handler {
    vbl_complete_fn *complete;
};

struct vbl_pool_buffer {
    struct ibv_recv_wr request; /* This posts it, and comes first so that the two can be cast. */
    struct vbl_handler handler;
    void *owner; /* This is the SRQ or the queue pair that it is posted to. */
    struct ibv_sge part;
    struct vbl_pool_buffer *next;
    uint8_t *bytes;
    struct vbl_slab *slab;
    uint32_t size;
    bool suspect; /* Only an SRQ uses these two. */
    struct vbl_list node;
};

struct vbl_fifo {
    struct vbl_pool_buffer *head, *tail;
    unsigned count;
};

/* A slab holds equal buffers in one registration. */
struct vbl_slab {
    struct vbl_slab *next;
    struct ibv_mr *region;
    size_t size, users;
    bool unwanted;
    struct vbl_pool_buffer buffers[];
};

struct vbl_pool {
    struct vbl_loop *loop;
    struct vbl_device *device;
    struct vbl_slab *slabs;                     /* The newest comes first. */
    struct vbl_pool_buffer *free, *last_resort; /* The second list has those of unwanted slabs. */
    size_t pinned;
    size_t owned, leased, lease_limit;
    unsigned max_leases; /* An SRQ has room for so many, whatever the limit becomes. */
    size_t max_leased;   /* This is the peak since the last trim. */
    bool shrinks;        /* Some slab is unwanted. */
    struct vbl_alarm trim;
};

/* Returns how much its loop may pin. */
size_t vbl_pool_allowance(const struct vbl_pool *pool);
/* Maps whole pages near the device, huge ones if it can, that a child does not inherit. Returns
 * NULL on failure. */
uint8_t *vbl_map_for_device(const struct vbl_device *device, size_t size);

/* Leaves it as good as new. */
void vbl_pool_free(struct vbl_pool *pool);

/* Makes a slab that is not the pool's, though it counts against the same budget. */
struct vbl_slab *vbl_slab_new(struct vbl_pool *pool, size_t count, size_t size, unsigned access,
                              struct vbl_error *error);
void vbl_slab_free(struct vbl_pool *pool, struct vbl_slab *slab);

struct vbl_pool_buffer *vbl_pool_take(struct vbl_pool *pool, struct vbl_error *error);
struct vbl_pool_buffer *vbl_pool_lease(struct vbl_pool *pool);

/* If the buffer's slab is unwanted and another has a free one, returns that in its place. */
struct vbl_pool_buffer *vbl_pool_exchange(struct vbl_pool *pool, struct vbl_pool_buffer *buffer);
void vbl_fifo_exchange(struct vbl_pool *pool, struct vbl_fifo *buffers);

/* Sets the alarm, if the pool is large enough to shrink. */
void vbl_pool_trim_later(struct vbl_pool *pool);
/* Marks the slabs that are not needed, and frees those of them that nobody uses. Returns whether
 * it has marked another. */
bool vbl_pool_trim(struct vbl_pool *pool);

static inline void vbl_pool_give(struct vbl_pool *pool, struct vbl_pool_buffer *buffer, bool leased)
{
    struct vbl_pool_buffer **list = buffer->slab->unwanted ? &pool->last_resort : &pool->free;
    buffer->next = *list;
    *list = buffer;
    pool->leased -= leased;
}

static inline void vbl_fifo_push(struct vbl_fifo *fifo, struct vbl_pool_buffer *buffer)
{
    buffer->next = NULL;
    if (fifo->count++)
        fifo->tail->next = buffer;
    else
        fifo->head = buffer;
    fifo->tail = buffer;
}

static inline struct vbl_pool_buffer *vbl_fifo_pop(struct vbl_fifo *fifo)
{
    struct vbl_pool_buffer *buffer = fifo->head;
    fifo->head = buffer->next;
    fifo->count--;
    return buffer;
}

/* Appends all of `from`, which must not be empty. */
static inline void vbl_fifo_join(struct vbl_fifo *fifo, struct vbl_fifo *from)
{
    *(fifo->count ? &fifo->tail->next : &fifo->head) = from->head;
    fifo->tail = from->tail;
    fifo->count += from->count;
    from->count = 0;
}
