#include "common.h"

#include <stdio.h>
#include <time.h>

struct sentence vbl_9p_keep_error(void)
{
    struct sentence kept;
    (void)snprintf(kept.text, sizeof kept.text, "%s", vbl_last_error());
    return kept;
}

static int size_of(const void *theirs, size_t *size)
{
    *size = theirs ? *(const size_t *)theirs : 0;
    if (*size < sizeof *size || *size > 4096)
        return FAIL(-EINVAL, "the struct's size field is not set: declare it with VBL_INIT");
    return 0;
}

int vbl_9p_sized_in(void *ours, size_t our_size, const void *theirs)
{
    size_t size = 0;
    memset(ours, 0, our_size);
    if (theirs && size_of(theirs, &size))
        return -EINVAL;
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return FAIL(-EINVAL, "a field is set that this libverbline-9p is too old to know");
    if (theirs)
        memcpy(ours, theirs, MIN(size, our_size));
    *(size_t *)ours = our_size;
    return 0;
}

int vbl_9p_sized_out(void *theirs, const void *ours, size_t our_size)
{
    size_t size;
    if (size_of(theirs, &size))
        return -EINVAL;
    memset(theirs, 0, size);
    memcpy(theirs, ours, MIN(size, our_size));
    *(size_t *)theirs = size;
    return 0;
}

uint64_t vbl_9p_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 * MS + (uint64_t)now.tv_nsec;
}
