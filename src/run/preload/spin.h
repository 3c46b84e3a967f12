/* A thread polls briefly before it sleeps, but only while that has been paying off. */
#pragma once

#include <limits.h>
#include <time.h>

#include "base/system.h"
#include "run/preload/guard.h"

#define SPIN_ROUND (4 * VBL_US) /* Lanes are polled for this long between looks at the kernel. */

/* One call's wait. It starts as zeros. */
struct spin {
    uint64_t began, now, end;
    bool is_over;
};

/* Returns whether to go on polling. */
bool spin_goes_on(struct spin *spin);
/* Whether a spin that began now would. */
bool spin_is_likely(uint64_t now);
/* Says that the wait is over, which was in time unless the spin had ended. */
void spin_end(struct spin *spin);

static inline struct timespec as_timespec(uint64_t time)
{
    return (struct timespec){(time_t)(time / (1000 * VBL_MS)), (long)(time % (1000 * VBL_MS))};
}

static inline uint64_t from_timespec(const struct timespec *time)
{
    return time->tv_sec > INT_MAX
               ? VBL_NEVER
               : (uint64_t)time->tv_sec * 1000 * VBL_MS + (uint64_t)time->tv_nsec;
}

/* A wait's timeout is in nanoseconds, or VBL_NEVER. */
static inline uint64_t deadline_after(uint64_t timeout)
{
    return timeout && timeout < VBL_NEVER / 2 ? vbl_clock() + timeout : timeout ? VBL_NEVER : 0;
}

static inline uint64_t time_until(uint64_t deadline)
{
    if (!deadline || deadline == VBL_NEVER)
        return deadline;
    uint64_t now = vbl_clock();
    return deadline - VBL_MIN(deadline, now);
}
