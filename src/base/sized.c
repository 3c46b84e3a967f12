#include "base/sized.h"

#include "base/error.h"

static int size_of(const void *theirs, size_t *size)
{
    *size = theirs ? *(const size_t *)theirs : 0;
    if (*size < sizeof *size || *size > 4096)
        return VBL_FAIL(-EINVAL, "the struct's size field is not set: declare it with VBL_INIT");
    return 0;
}

int vbl_sized_in(void *ours, size_t our_size, const void *theirs)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return 0;
    size_t size;
    if (size_of(theirs, &size))
        return -EINVAL;
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return VBL_FAIL(-EINVAL, "an option is set that this libverbline is too old to know");
    memcpy(ours, theirs, VBL_MIN(size, our_size));
    return 0;
}

int vbl_sized_out(void *theirs, const void *ours, size_t our_size)
{
    size_t size;
    if (size_of(theirs, &size))
        return -EINVAL;
    memset(theirs, 0, size);
    memcpy(theirs, ours, VBL_MIN(size, our_size));
    *(size_t *)theirs = size;
    return 0;
}
