#include "call/body.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/fork.h"
#include "common/last_error.h"

#define MAX_IDLE (64 * VBL_MIB)
/* A device pins a region, and a daemon may keep any number of bodies. So past these limits, the
 * oldest buffers lose their regions, and are copied when they are sent. */
#define MAX_IN_REGIONS (256 * VBL_MIB)
#define MAX_REGIONS 512
#define MAX_LENDABLE 64 /* Each takes a descriptor, and a connection lends from no more. */

struct vbl_buffer {
    atomic_size_t users;
    size_t room; /* It is 0 in a small one, which has none of the fields below. */
    void *memory;
    vbl_region *region;
    bool lendable; /* The memory is the region's. */
    unsigned fork_depth;
    struct vbl_list idle, in_region;
    _Alignas(max_align_t) uint8_t bytes[];
};

static struct pool {
    struct vbl_list idle, in_regions; /* The oldest come first. */
    size_t idle_bytes, region_bytes, regions, lendable;
    size_t users;
} pool = {.idle = {&pool.idle, &pool.idle}, .in_regions = {&pool.in_regions, &pool.in_regions}};

static void reset_in_child(void)
{
    pool = (struct pool){0};
    vbl_list_init(&pool.idle);
    vbl_list_init(&pool.in_regions);
}

/* This lock guards the pool, and the regions of all buffers. */
VBL_GLOBAL(guard, reset_in_child);

/* Returns false while a device or a peer has it. */
static bool close_region(vbl_buffer *buffer)
{
    if (vbl_region_close(buffer->region))
        return false;
    if (vbl_listed(&buffer->in_region)) {
        vbl_list_unlink(&buffer->in_region);
        pool.region_bytes -= buffer->room;
        pool.regions--;
    }
    buffer->region = NULL;
    return true;
}

static void open_region(vbl_buffer *buffer)
{
    VBL_EACH (oldest, vbl_buffer, &pool.in_regions, in_region) {
        if (pool.regions < MAX_REGIONS && pool.region_bytes + buffer->room <= MAX_IN_REGIONS)
            break;
        close_region(oldest);
    }
    if (vbl_region_open(NULL, buffer->memory, buffer->room, VBL_LOCAL_WRITE, &buffer->region))
        return;
    vbl_list_append(&pool.in_regions, &buffer->in_region);
    pool.region_bytes += buffer->room;
    pool.regions++;
}

static void take_idle(vbl_buffer *buffer)
{
    vbl_list_unlink(&buffer->idle);
    pool.idle_bytes -= buffer->room;
}

static void trim(void)
{
    VBL_EACH (oldest, vbl_buffer, &pool.idle, idle) {
        if (pool.idle_bytes <= (pool.users ? MAX_IDLE : 0))
            break;
        if (!close_region(oldest))
            continue;
        take_idle(oldest);
        pool.lendable -= oldest->lendable;
        free(oldest);
    }
}

static vbl_buffer *new_large(size_t room, bool lendable)
{
    vbl_buffer *buffer = malloc(sizeof *buffer + (lendable ? 0 : room));
    if (!buffer)
        return NULL;
    *buffer = (vbl_buffer){
        .room = room, .memory = buffer->bytes, .lendable = lendable, .fork_depth = vbl_fork_depth};
    if (lendable &&
        vbl_region_alloc(NULL, room, VBL_LOCAL_WRITE, &buffer->memory, &buffer->region)) {
        free(buffer);
        return NULL;
    }
    pool.lendable += lendable;
    return buffer;
}

/* The newest is the likeliest to be in the cache. */
static vbl_buffer *find_idle(size_t room, bool lendable)
{
    for (struct vbl_list *node = pool.idle.prev; node != &pool.idle; node = node->prev) {
        vbl_buffer *buffer = CONTAINER_OF(node, vbl_buffer, idle);
        if (buffer->room == room && buffer->lendable == lendable) {
            take_idle(buffer);
            return buffer;
        }
    }
    return NULL;
}

/* There are eight sizes to each power of two, so that a buffer suits the next body too. */
static vbl_buffer *take_large(size_t size, bool lendable)
{
    size_t step = (size_t)1 << (60 - __builtin_clzll(size)), room = (size + step - 1) & -step;
    struct vbl_saved_error error;
    vbl_save_error(&error);
    pthread_mutex_lock(&guard.lock);
    vbl_buffer *buffer = find_idle(room, lendable);
    if (!buffer && lendable && pool.lendable < MAX_LENDABLE)
        buffer = new_large(room, true);
    if (!buffer && !(buffer = find_idle(room, false)))
        buffer = new_large(room, false);
    if (buffer && !buffer->region)
        open_region(buffer);
    else if (buffer && !buffer->lendable)
        vbl_list_move(&pool.in_regions, &buffer->in_region);
    pthread_mutex_unlock(&guard.lock);
    vbl_restore_error(&error);
    return buffer;
}

void vbl_buffer_put(vbl_buffer *buffer)
{
    if (!buffer || (buffer->users > 1 && --buffer->users))
        return;
    if (!buffer->room || buffer->fork_depth != vbl_fork_depth) {
        free(buffer);
        return;
    }
    pthread_mutex_lock(&guard.lock);
    vbl_list_append(&pool.idle, &buffer->idle);
    pool.idle_bytes += buffer->room;
    trim();
    pthread_mutex_unlock(&guard.lock);
}

void vbl_buffers_join(void)
{
    pthread_mutex_lock(&guard.lock);
    pool.users++;
    pthread_mutex_unlock(&guard.lock);
}

void vbl_buffers_leave(void)
{
    pthread_mutex_lock(&guard.lock);
    pool.users--;
    trim();
    pthread_mutex_unlock(&guard.lock);
}

int vbl_body_alloc(struct vbl_body *body, size_t size, int flags, void **memory)
{
    if (flags & ~VBL_LENDABLE)
        return VBL_FAIL(-EINVAL, "a flag is set that this call does not take");
    bool small = size < VBL_LARGE_BODY;
    vbl_buffer *buffer = small                    ? malloc(sizeof *buffer + size)
                         : size < PTRDIFF_MAX / 2 ? take_large(size, flags)
                                                  : NULL;
    if (!buffer)
        return VBL_NO_MEMORY();
    atomic_init(&buffer->users, 1);
    if (small)
        buffer->room = 0;
    *memory = small ? buffer->bytes : buffer->memory;
    *body = (struct vbl_body){*memory, size, buffer};
    return 0;
}

int vbl_body_copy(struct vbl_body *body, int flags)
{
    const void *data = body->data;
    void *memory;
    int code = vbl_body_alloc(body, body->size, flags, &memory);
    if (!code)
        vbl_copy(memory, data, body->size);
    return code;
}

int vbl_body_keep(struct vbl_body *body)
{
    if (!body->buffer)
        return vbl_body_copy(body, 0);
    body->buffer->users++;
    return 0;
}

void vbl_body_free(struct vbl_body *body)
{
    vbl_buffer_put(body->buffer);
    *body = (struct vbl_body){0};
}
