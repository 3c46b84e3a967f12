#include "base/region.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/system.h"
#include "base/units.h"

static struct vbl_list regions = {&regions, &regions};
static uint64_t last_id;

static void reset_in_child(void)
{
    vbl_list_init(&regions);
}

/* This lock guards the two above. */
VBL_GLOBAL(guard, reset_in_child);

/* ---- Opening ---- */

static int add(vbl_loop *loop, vbl_region model, vbl_region **region)
{
    if (!model.memory || !model.size ||
        (model.rights & ~(VBL_REMOTE_READ | VBL_REMOTE_WRITE | VBL_LOCAL_WRITE | VBL_UNLISTED)))
        return vbl_fail_const(-EINVAL,
                              "a region takes memory, a size, and rights that the header names");
    vbl_region *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = model;
    made->loop = loop;
    made->fork_depth = vbl_fork_depth;
    pthread_mutex_init(&made->lock, NULL);
    pthread_mutex_lock(&guard.lock);
    made->id = ++last_id;
    vbl_list_append(&regions, &made->node);
    pthread_mutex_unlock(&guard.lock);
    *region = made;
    return 0;
}

int vbl_region_open(vbl_loop *loop, void *memory, size_t size, int rights, vbl_region **region)
{
    return add(loop, (vbl_region){.memory = memory, .size = size, .rights = rights, .fd = -1},
               region);
}

/* Takes the model's descriptor, and closes it on failure. */
static int map(vbl_loop *loop, vbl_region model, void **memory, vbl_region **region)
{
    void *bytes = mmap(NULL, model.size, PROT_READ | PROT_WRITE, MAP_SHARED, model.fd, 0);
    if (bytes == MAP_FAILED)
        return vbl_close_failed(model.fd,
                                vbl_error_errno(vbl_thread_error(), "map a region of %s to write",
                                                vbl_size_text(model.size).text));
    madvise(bytes, model.size, MADV_DONTFORK);
    model.memory = bytes;
    int code = add(loop, model, region);
    if (code) {
        munmap(bytes, model.size);
        return vbl_close_failed(model.fd, code);
    }
    vbl_own(model.fd);
    *memory = bytes;
    return 0;
}

int vbl_region_alloc(vbl_loop *loop, size_t size, int rights, void **memory, vbl_region **region)
{
    if (!size || size > PTRDIFF_MAX)
        return vbl_fail_const(-EINVAL, "a region takes a size above 0 that fits in memory");
    int fd = vbl_memfd_open("the region", size, vbl_thread_error());
    if (fd < 0)
        return fd;
    return map(loop, (vbl_region){.size = size, .rights = rights, .fd = fd, .allocated = true},
               memory, region);
}

int vbl_region_map(vbl_loop *loop, int fd, size_t size, int rights, void **memory,
                   vbl_region **region)
{
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (fstat(fd, &file))
        return vbl_error_errno(vbl_thread_error(), "make a region of descriptor %d", fd);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return vbl_fail_const(-EINVAL, "a region takes a memfd that cannot shrink (create it with "
                                       "MFD_ALLOW_SEALING, and add F_SEAL_SHRINK)");
    if (!size || size > (uint64_t)file.st_size)
        return VBL_FAIL(-EINVAL, "a region of this memfd takes a size from 1 to %jd",
                        (intmax_t)file.st_size);
    int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (own < 0)
        return vbl_error_errno(vbl_thread_error(), "make a region of descriptor %d", fd);
    return map(loop, (vbl_region){.size = size, .rights = rights, .fd = own}, memory, region);
}

/* ---- Using ---- */

int vbl_region_check(const vbl_region *region, const void *bytes, size_t size)
{
    if (!region || !vbl_region_holds(region, bytes, size))
        return vbl_fail_const(-EINVAL, "the bytes are not inside the region");
    if (region->fork_depth != vbl_fork_depth)
        return vbl_fail_const(-ECHILD,
                              "the region belongs to the parent process (open it after the fork)");
    return 0;
}

vbl_region *vbl_region_find(const struct vbl_loop *loop, const void *bytes, size_t size, int rights)
{
    vbl_region *found = NULL;
    pthread_mutex_lock(&guard.lock);
    VBL_EACH (region, vbl_region, &regions, node) {
        if (!vbl_region_holds(region, bytes, size) ||
            (region->rights & (rights | VBL_UNLISTED)) != rights)
            continue;
        found = region;
        if (!region->loop || region->loop == loop)
            break;
    }
    if (found) {
        vbl_region_get(found);
        vbl_list_unlink(&found->node);
        vbl_list_append(regions.next, &found->node); /* It is likely to be sought again. */
    }
    pthread_mutex_unlock(&guard.lock);
    return found;
}

/* ---- Closing ---- */

void vbl_region_unpin(vbl_region *region)
{
    for (struct vbl_pin *pin = region->pins, *next; pin; pin = next) {
        next = pin->next;
        pin->release(pin);
    }
    pthread_mutex_destroy(&region->lock);
}

void vbl_region_free(vbl_region *region)
{
    vbl_region_unpin(region);
    if (region->fd >= 0) {
        /* A mapping of huge pages can only be ended whole. */
        struct stat file;
        size_t page = region->allocated || fstat(region->fd, &file) ? 1 : (size_t)file.st_blksize;
        munmap(region->memory, (region->size + page - 1) / page * page);
        vbl_disown(region->fd);
        close(region->fd);
    }
    free(region);
}

int vbl_region_close(vbl_region *region)
{
    if (!region || region->fork_depth != vbl_fork_depth)
        return 0;
    pthread_mutex_lock(&guard.lock);
    bool busy = atomic_load(&region->users);
    if (!busy)
        vbl_list_unlink(&region->node);
    pthread_mutex_unlock(&guard.lock);
    if (busy)
        return vbl_fail_const(-EBUSY, "the region is in use (wait for each VBL_DONE, VBL_REVOKED "
                                      "and VBL_SENT that concerns it)");
    vbl_region_free(region);
    return 0;
}

void vbl_regions_close(const struct vbl_loop *loop)
{
    struct vbl_list idle = {&idle, &idle};
    pthread_mutex_lock(&guard.lock);
    VBL_EACH (region, vbl_region, &regions, node) {
        if (region->loop != loop)
            continue;
        vbl_list_unlink(&region->node);
        if (!atomic_fetch_or(&region->users, VBL_REGION_ORPHANED))
            vbl_list_append(&idle, &region->node);
    }
    pthread_mutex_unlock(&guard.lock);
    VBL_EACH (region, vbl_region, &idle, node)
        vbl_region_free(region);
}
