/* Buffers, and the words of XDR. */
#ifndef VBL_RPC_UTIL_H
#define VBL_RPC_UTIL_H

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <verbline/rpc.h>

#include "common/last_error.h"
#include "common/list.h"
#include "common/sized.h"

#define RPC_KIB ((size_t)1 << 10)
#define RPC_MIB ((size_t)1 << 20)
#define RPC_TEXT_MAX 400

struct buffer {
    char *bytes;
    size_t size, room;
};

/* Makes room for `size` bytes in all. */
bool vbl_rpc_grow(struct buffer *buffer, size_t size);
bool vbl_rpc_append(struct buffer *buffer, const void *bytes, size_t size);

static inline void buffer_free(struct buffer *buffer)
{
    free(buffer->bytes);
    *buffer = (struct buffer){0};
}

static inline uint32_t word_at(const void *bytes, size_t index)
{
    uint32_t word;
    memcpy(&word, (const char *)bytes + 4 * index, sizeof word);
    return ntohl(word);
}

static inline size_t padding(size_t size)
{
    return -size % 4;
}

static inline int no_memory(void)
{
    vbl_fail(-ENOMEM, "out of memory");
    return -ENOMEM;
}

#endif
