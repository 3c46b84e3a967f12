/* Alarms are kept in an intrusive pairing heap, so setting one cannot fail. */
#pragma once

#include "base/util.h"

struct vbl_alarm {
    void (*fire)(struct vbl_alarm *alarm);
    uint64_t at; /* It is 0 while the alarm is not set. */
    /* A lenient alarm times out a peer. It is postponed once, so a stalled loop can read first. */
    bool lenient, postponed;
    struct vbl_alarm *child, *sibling;
    struct vbl_alarm **link; /* This is the pointer that points to this alarm. */
};

/* `*heap` is the earliest alarm, or NULL. */
void vbl_heap_add(struct vbl_alarm **heap, struct vbl_alarm *alarm, uint64_t at);
void vbl_heap_remove(struct vbl_alarm **heap, struct vbl_alarm *alarm);
