/* Structs that start with their own size, so that either side of the API may be the newer. */
#pragma once

#include <errno.h>
#include <string.h>
#include <verbline/verbline.h>

/* Returns 0, with the last error set, if the caller has left the size out. */
static inline size_t vbl_sized_size(const void *theirs)
{
    size_t size = theirs ? *(const size_t *)theirs : 0;
    if (size >= sizeof size && size <= 4096)
        return size;
    vbl_fail(-EINVAL, "the struct's size field is not set: declare it with VBL_INIT");
    return 0;
}

/* Fills ours from the caller's, which may be NULL. Fields that we do not know must be zero. */
static inline int vbl_sized_in(void *ours, size_t our_size, const void *theirs)
{
    size_t size = theirs ? vbl_sized_size(theirs) : 0;
    memset(ours, 0, our_size);
    if (theirs && !size)
        return -EINVAL;
    for (size_t i = our_size; i < size; i++) {
        if (((const char *)theirs)[i]) {
            vbl_fail(-EINVAL, "an option is set that this library is too old to know");
            return -EINVAL;
        }
    }
    if (theirs)
        memcpy(ours, theirs, size < our_size ? size : our_size);
    *(size_t *)ours = our_size;
    return 0;
}

/* Fills the caller's from ours, and zeroes the fields that we do not know. */
static inline int vbl_sized_out(void *theirs, const void *ours, size_t our_size)
{
    size_t size = vbl_sized_size(theirs);
    if (!size)
        return -EINVAL;
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    *(size_t *)theirs = size;
    return 0;
}
