#include "base/descriptors.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#define HEADROOM 16U /* A very low limit leaves a quarter of itself instead. */

/* The kernel hands out the lowest free number, so a new descriptor shows how many are in use. */
bool vbl_descriptors_are_short(void)
{
    int next = eventfd(0, EFD_CLOEXEC);
    if (next < 0)
        return errno == EMFILE || errno == ENFILE;
    close(next);
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) &&
           (rlim_t)next >= limit.rlim_cur - VBL_MIN(HEADROOM, limit.rlim_cur / 4);
}

void vbl_spares_take(struct vbl_loop *loop)
{
    for (int fd;
         loop->spare_count < VBL_COUNT(loop->spares) && (fd = eventfd(0, EFD_CLOEXEC)) >= 0;) {
        vbl_own(fd);
        loop->spares[loop->spare_count++] = fd;
    }
}

void vbl_spares_release(struct vbl_loop *loop)
{
    while (loop->spare_count) {
        int fd = loop->spares[--loop->spare_count];
        vbl_disown(fd);
        close(fd);
    }
}
