/* Uniform registered buffers, for one device and loop. They are never open to remote access.
 *
 * A queue pair owns a few and leases more. Leases are capped, so that busy connections cannot
 * take what a newcomer needs. After a burst the newest slabs are unwanted, and each goes once its
 * buffers are back (trim.c). */
#pragma once

#include "path/verbs/device/device.h"

#define VBL_BUFFER_SIZE ((uint32_t)8192)
#define VBL_MOST_LEASES 2048U
#define VBL_POOL_SLACK 128U /* buffers that stay beyond the need */

struct vbl_buffer {
    _Alignas(8) struct ibv_recv_wr request; /* that posts it */
    struct ibv_sge part;
    struct vbl_buffer *next;
    uint8_t *bytes;
    struct vbl_slab *slab;
    uint32_t size;
    /* While an SRQ has it. */
    bool doubted;
    struct vbl_srq *srq;
    struct vbl_list node;
};

/* Equal buffers in one registration. */
struct vbl_slab {
    struct vbl_slab *next;
    struct ibv_mr *region;
    size_t size, users;
    bool unwanted;
    struct vbl_buffer buffers[];
};

struct vbl_pool {
    struct vbl_loop *loop;
    struct vbl_device *device;
    struct vbl_slab *slabs;                /* the newest first */
    struct vbl_buffer *free, *last_resort; /* the second are those of unwanted slabs */
    size_t pinned;
    size_t owned, leased, lease_limit;
    size_t most_leased; /* since the last trim */
    bool shrinks;       /* some slab is unwanted */
    struct vbl_alarm trim;
};

void vbl_pool_init(struct vbl_pool *pool, struct vbl_loop *loop, struct vbl_device *device,
                   void (*trim)(struct vbl_alarm *));
void vbl_pool_free(struct vbl_pool *pool);

/* A slab that is not the pool's, though it counts against the same budget. */
struct vbl_slab *vbl_slab_new(struct vbl_pool *pool, size_t count, size_t size,
                              unsigned remote_access, struct vbl_error *error);
void vbl_slab_free(struct vbl_pool *pool, struct vbl_slab *slab);

struct vbl_buffer *vbl_pool_take(struct vbl_pool *pool, struct vbl_error *error);
struct vbl_buffer *vbl_pool_lease(struct vbl_pool *pool);

/* If the buffer's slab is unwanted and another has a free one, returns that in its place. */
struct vbl_buffer *vbl_pool_exchange(struct vbl_pool *pool, struct vbl_buffer *buffer);

/* Sets the alarm, if the pool is large enough to shrink. */
void vbl_pool_trim_later(struct vbl_pool *pool);
/* Marks the slabs that are not needed, and frees those of them that nobody uses. Returns whether
 * it has marked another. */
bool vbl_pool_trim(struct vbl_pool *pool);

static inline void vbl_pool_give(struct vbl_pool *pool, struct vbl_buffer *buffer, bool leased)
{
    struct vbl_buffer **list = buffer->slab->unwanted ? &pool->last_resort : &pool->free;
    buffer->next = *list;
    *list = buffer;
    pool->leased -= leased;
}
