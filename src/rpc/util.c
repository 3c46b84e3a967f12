#include "rpc/util.h"

bool vbl_rpc_grow(struct buffer *buffer, size_t size)
{
    if (size <= buffer->room)
        return true;
    size_t room = MAX(size + 128, 2 * buffer->room);
    char *bytes = realloc(buffer->bytes, room);
    if (!bytes)
        return false;
    buffer->bytes = bytes;
    buffer->room = room;
    return true;
}

bool vbl_rpc_append(struct buffer *buffer, const void *bytes, size_t size)
{
    if (!vbl_rpc_grow(buffer, buffer->size + size))
        return false;
    if (size)
        memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
    return true;
}

static int size_of(const void *theirs, size_t *size)
{
    *size = theirs ? *(const size_t *)theirs : 0;
    if (*size < sizeof *size || *size > 4096)
        return vbl_fail(-EINVAL, "the struct's size field is not set: declare it with VBL_INIT");
    return 0;
}

int vbl_rpc_sized_in(void *ours, size_t our_size, const void *theirs)
{
    size_t size = 0;
    if (theirs && size_of(theirs, &size))
        return -EINVAL;
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return vbl_fail(-EINVAL, "an option is set that this library is too old to know");
    if (size < our_size)
        memset(ours, 0, our_size);
    if (theirs)
        memcpy(ours, theirs, MIN(size, our_size));
    *(size_t *)ours = our_size;
    return 0;
}

int vbl_rpc_info_out(struct vbl_rpc_info *theirs, struct vbl_rpc_info ours)
{
    if (size_of(theirs, &ours.size))
        return -EINVAL;
    memset(theirs, 0, ours.size);
    memcpy(theirs, &ours, MIN(ours.size, sizeof ours));
    return 0;
}
