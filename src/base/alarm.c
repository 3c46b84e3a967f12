/* Alarms are kept in an intrusive pairing heap, so setting one cannot fail. */
#include "base/loop.h"

static void link_at(struct vbl_alarm **link, struct vbl_alarm *alarm)
{
    *link = alarm;
    if (alarm)
        alarm->link = link;
}

/* Merges two heaps and returns the root, which has no sibling. */
static struct vbl_alarm *meld(struct vbl_alarm *a, struct vbl_alarm *b)
{
    if (!a || (b && b->at < a->at)) {
        struct vbl_alarm *later = a;
        a = b;
        b = later;
    }
    if (b) {
        link_at(&b->sibling, a->child);
        link_at(&a->child, b);
    }
    if (a)
        a->sibling = NULL;
    return a;
}

/* Merges siblings in two passes, pairs first, because that keeps the heap shallow. */
static struct vbl_alarm *meld_siblings(struct vbl_alarm *next)
{
    struct vbl_alarm *pairs = NULL, *heap = NULL;
    while (next) {
        struct vbl_alarm *a = next, *b = a->sibling;
        next = b ? b->sibling : NULL;
        a = meld(a, b);
        a->sibling = pairs;
        pairs = a;
    }
    for (; pairs; pairs = next) {
        next = pairs->sibling;
        heap = meld(heap, pairs);
    }
    return heap;
}

void vbl_alarm_at(struct vbl_loop *loop, struct vbl_alarm *alarm, uint64_t at)
{
    vbl_alarm_stop(loop, alarm);
    alarm->at = VBL_MAX(at, 1);
    alarm->postponed = false;
    alarm->child = NULL;
    link_at(&loop->alarms, meld(loop->alarms, alarm));
    if (loop->must_signal)
        vbl_loop_signal(loop);
}

void vbl_alarm_stop(struct vbl_loop *loop, struct vbl_alarm *alarm)
{
    if (!alarm->at)
        return;
    alarm->at = 0;
    link_at(alarm->link, alarm->sibling);
    link_at(&loop->alarms, meld(loop->alarms, meld_siblings(alarm->child)));
}
