/* Circular intrusive lists. A zeroed node is on no list. */
#ifndef VBL_LIST_H
#define VBL_LIST_H

#include "base/util.h"

struct vbl_list {
    struct vbl_list *next, *prev;
};

/* The body may remove `node`, and no other. */
#define VBL_EACH(node, list)                                                                       \
    for (struct vbl_list * (node) = (list)->next, *node##_next = (node)->next; (node) != (list);   \
         (node) = node##_next, node##_next = (node)->next)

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

/* These two are for a node that is known to be on no list, or on one. */
static inline void vbl_list_append(struct vbl_list *list, struct vbl_list *node)
{
    struct vbl_list *last = list->prev;
    node->next = list;
    last->next = list->prev = node;
    node->prev = last;
}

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

/* Removes and returns the first node, or NULL. */
static inline struct vbl_list *vbl_list_pop(struct vbl_list *list)
{
    struct vbl_list *node = list->next;
    if (node == list)
        return NULL;
    list->next = node->next;
    node->next->prev = list;
    node->next = NULL;
    return node;
}

#endif
