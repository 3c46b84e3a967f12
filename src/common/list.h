/* Circular intrusive lists. A list needs vbl_list_init, but a zeroed node is on no list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

struct vbl_list {
    struct vbl_list *next, *prev;
};

/* Runs its body for each `type *item` that is on the list by its `member`. The body may remove that
 * item, and no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a type and a declared name cannot have any */
#define VBL_EACH(item, type, list, member)                                                         \
    for (type *item = CONTAINER_OF((list)->next, type, member), *item##_next;                      \
         (const char *)item + offsetof(type, member) != (const char *)(list) &&                    \
         (item##_next = CONTAINER_OF(item->member.next, type, member));                            \
         item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* These give the first item, or NULL. The second takes it off the list. */
#define VBL_FIRST(type, list, member) ((type *)vbl_list_first(list, offsetof(type, member)))
#define VBL_POP(type, list, member) ((type *)vbl_list_pop(list, offsetof(type, member)))

static inline void vbl_list_init(struct vbl_list *list)
{
    list->next = list->prev = list;
}

static inline bool vbl_list_empty(const struct vbl_list *list)
{
    return list->next == list;
}

static inline bool vbl_listed(const struct vbl_list *node)
{
    return node->next != NULL;
}

/* The node must be on no list. To put it first, append it to `list->next`. */
static inline void vbl_list_append(struct vbl_list *list, struct vbl_list *node)
{
    struct vbl_list *last = list->prev;
    node->next = list;
    last->next = list->prev = node;
    node->prev = last;
}

/* The node must be on a list. */
static inline void vbl_list_unlink(struct vbl_list *node)
{
    struct vbl_list *next = node->next, *prev = node->prev;
    prev->next = next;
    next->prev = prev;
    node->next = NULL;
}

/* Appends the node, unless it is on a list already. */
static inline void vbl_list_add(struct vbl_list *list, struct vbl_list *node)
{
    if (!vbl_listed(node))
        vbl_list_append(list, node);
}

static inline void vbl_list_remove(struct vbl_list *node)
{
    if (vbl_listed(node))
        vbl_list_unlink(node);
}

/* Appends the node, and takes it off any list that it is on. */
static inline void vbl_list_move(struct vbl_list *list, struct vbl_list *node)
{
    vbl_list_remove(node);
    vbl_list_append(list, node);
}

static inline void *vbl_list_first(const struct vbl_list *list, size_t offset)
{
    return vbl_list_empty(list) ? NULL : (char *)list->next - offset;
}

static inline void *vbl_list_pop(struct vbl_list *list, size_t offset)
{
    struct vbl_list *node = list->next;
    if (node == list)
        return NULL;
    list->next = node->next;
    node->next->prev = list;
    node->next = NULL;
    return (char *)node - offset;
}
