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
