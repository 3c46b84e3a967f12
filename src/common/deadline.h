/* One timer for many deadlines. It is never put off, so calls that finish in time cost it nothing.
 * When it fires, its owner resets it, ends what is overdue, and gives it the rest again. */
#pragma once

#include <limits.h>
#include <time.h>
#include <verbline/verbline.h>

#define VBL_NO_DEADLINE UINT64_MAX
#define VBL_NS_PER_MS 1000000

struct vbl_deadlines {
    vbl_timer *timer;
    uint64_t first;
};

static inline uint64_t vbl_read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000 * VBL_NS_PER_MS + (uint64_t)time.tv_nsec;
}

static inline uint64_t vbl_now(void)
{
    return vbl_read_clock(CLOCK_MONOTONIC);
}

/* A negative time is never. */
static inline uint64_t vbl_deadline_in(int ms)
{
    return ms < 0 ? VBL_NO_DEADLINE : vbl_now() + (uint64_t)ms * VBL_NS_PER_MS;
}

/* Gives it as a timeout again, rounded up. */
static inline int vbl_ms_until(uint64_t deadline)
{
    if (deadline == VBL_NO_DEADLINE)
        return -1;
    uint64_t now = vbl_now(), ms = deadline > now ? (deadline - now - 1) / VBL_NS_PER_MS + 1 : 0;
    return ms < INT_MAX ? (int)ms : INT_MAX;
}

static inline void vbl_deadlines_reset(struct vbl_deadlines *deadlines)
{
    deadlines->first = VBL_NO_DEADLINE;
}

static inline int vbl_deadlines_open(struct vbl_deadlines *deadlines, vbl_loop *loop, void *user)
{
    vbl_deadlines_reset(deadlines);
    return vbl_timer_open(loop, user, &deadlines->timer);
}

static inline void vbl_deadlines_add(struct vbl_deadlines *deadlines, uint64_t deadline)
{
    if (deadline >= deadlines->first)
        return;
    deadlines->first = deadline;
    vbl_timer_set(deadlines->timer, vbl_ms_until(deadline), 0);
}
