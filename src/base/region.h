/* A region is memory that devices may use. It belongs to the process, so any thread may use it, and
 * each device pins it once, when it first does. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <verbline/verbline.h>

#include "base/util.h"

/* This bit of `users` says that the region's loop has closed, so that its last user frees it. */
#define VBL_REGION_ORPHANED ((size_t)1 << (8 * sizeof(size_t) - 1))

struct vbl_region {
    struct vbl_list node;
    const struct vbl_loop *loop; /* It is closed with this one, which may be NULL. */
    uint64_t id;                 /* No other region of the process has had it. An arena has 0. */
    uint8_t *memory;
    size_t size;
    int rights;
    int fd;         /* It is -1 unless the library mapped the memory. */
    bool allocated; /* The program has no other way to that memory. */
    unsigned fork_depth;
    atomic_size_t users;
    pthread_mutex_t lock;         /* It is held while a pin is made. */
    struct vbl_pin *_Atomic pins; /* This list only grows, so it is read without the lock. */
};

struct vbl_pin {
    struct vbl_pin *next;
    /* Frees the pin. Once that returns, its device does not touch the memory. */
    void (*release)(struct vbl_pin *pin);
};

/* Returns a region with these bytes and rights, the loop's own before any other, or NULL. The
 * caller has become one of its users. */
vbl_region *vbl_region_find(const struct vbl_loop *loop, const void *bytes, size_t size,
                            int rights);
/* Closes the regions that go with the loop, or has their last users do that. */
void vbl_regions_close(const struct vbl_loop *loop);
void vbl_region_unpin(vbl_region *region);
void vbl_region_free(vbl_region *region);
/* Fails as a public call does, unless the region is this process's and holds these bytes. */
int vbl_region_check(const vbl_region *region, const void *bytes, size_t size);

static inline bool vbl_region_holds(const vbl_region *region, const void *bytes, size_t size)
{
    size_t offset = (uintptr_t)bytes - (uintptr_t)region->memory;
    return offset <= region->size && size <= region->size - offset;
}

static inline void vbl_region_get(vbl_region *region)
{
    atomic_fetch_add_explicit(&region->users, 1, memory_order_relaxed);
}

static inline void vbl_region_put(vbl_region *region)
{
    if (atomic_fetch_sub(&region->users, 1) == (VBL_REGION_ORPHANED | 1))
        vbl_region_free(region);
}
