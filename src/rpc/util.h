/* Buffers, and the words of XDR. */
#ifndef VBL_RPC_UTIL_H
#define VBL_RPC_UTIL_H

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <verbline/rpc.h>

#include "common/last_error.h"
#include "common/sized.h"

#define RPC_KIB ((size_t)1 << 10)
#define RPC_MIB ((size_t)1 << 20)
#define RPC_TEXT_MAX 400
#define RPC_OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* A ring. Its head, and a node that is in no list, point to themselves. */
struct list {
    struct list *next, *previous;
};

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

static inline void list_add(struct list *list, struct list *node)
{
    *node = (struct list){list, list->previous};
    list->previous->next = node;
    list->previous = node;
}

/* NULL if there is none. */
static inline struct list *list_pop(struct list *list)
{
    struct list *node = list->next;
    if (node == list)
        return NULL;
    list->next = node->next;
    node->next->previous = list;
    list_init(node);
    return node;
}

static inline void list_put_back(struct list *list, struct list *node)
{
    list_add(list->next, node);
}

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
