/* Memory that the user has set aside for reads and writes. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/system.h"
#include "base/units.h"
#include "rma/rma.h"

int vbl_region_open(vbl_loop *loop, void *memory, size_t size, int rights, vbl_region **region)
{
    if (!memory || !size || (rights & ~(VBL_REMOTE_READ | VBL_REMOTE_WRITE | VBL_LOCAL_WRITE)))
        return vbl_fail_const(-EINVAL,
                              "a region takes memory, a size, and rights that the header names");
    vbl_region *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = (vbl_region){.loop = loop, .memory = memory, .size = size, .rights = rights, .fd = -1};
    vbl_list_init(&made->pins);
    vbl_list_add(&loop->regions, &made->node);
    *region = made;
    return 0;
}

int vbl_region_alloc(vbl_loop *loop, size_t size, int rights, void **memory, vbl_region **region)
{
    if (!size || size > PTRDIFF_MAX)
        return vbl_fail_const(-EINVAL, "a region takes a size above 0 that fits in memory");
    int fd = vbl_memfd_open("the region", size, vbl_thread_error());
    if (fd < 0)
        return fd;
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int code = bytes == MAP_FAILED ? vbl_error_errno(vbl_thread_error(), "allocate a region of %s",
                                                     vbl_size_text(size).text)
                                   : vbl_region_open(loop, bytes, size, rights, region);
    if (code) {
        if (bytes != MAP_FAILED)
            munmap(bytes, size);
        close(fd);
        return code;
    }
    madvise(bytes, size, MADV_DONTFORK);
    vbl_own(fd);
    (*region)->fd = fd;
    *memory = bytes;
    return 0;
}

int vbl_region_close(vbl_region *region)
{
    if (!region)
        return 0;
    if (region->users)
        return vbl_fail_const(-EBUSY, "the region is in use (wait for each VBL_DONE, VBL_REVOKED "
                                      "and VBL_SENT that concerns it)");
    vbl_region_unpin(region);
    if (region->fd >= 0) {
        munmap(region->memory, region->size);
        vbl_disown(region->fd);
        close(region->fd);
    }
    vbl_list_remove(&region->node);
    free(region);
    return 0;
}

vbl_region *vbl_region_find(vbl_loop *loop, const void *bytes, size_t size, int rights)
{
    VBL_EACH (region, vbl_region, &loop->regions, node)
        if (vbl_region_holds(region, bytes, size) && (region->rights & rights) == rights)
            return region;
    return NULL;
}
