/* Deadlines in an intrusive pairing heap: setting one cannot fail. */
#pragma once

#include "base/util.h"

struct vbl_alarm {
    void (*fire)(struct vbl_alarm *alarm);
    uint64_t at; /* 0 while it is not set */
    /* It judges a peer. The loop may have been away, so first it gets a moment to read. */
    bool lenient, postponed;
    struct vbl_alarm *child, *sibling;
    struct vbl_alarm **holder; /* the pointer that points here */
};

/* `*heap` is the earliest alarm, or NULL. */
void vbl_heap_add(struct vbl_alarm **heap, struct vbl_alarm *alarm, uint64_t at);
void vbl_heap_remove(struct vbl_alarm **heap, struct vbl_alarm *alarm);
