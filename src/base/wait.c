/* vbl_wait polls what is busy, checks epoll for the rest now and then, and sleeps when idle.
 *
 * Whatever was busy within the last millisecond is polled. After spin_us with nothing to do, the
 * loop sends what it owes and sleeps. A connection has one turn in each batch, so a busy one cannot
 * starve the others. The helper thread runs the same tasks with no room for events, and a task that
 * has one to raise is put off until the next wait. */
#include <limits.h>
#include <sched.h>
#include <time.h>

#include "base/helper.h"

#define CLOCK_PASSES 32           /* The clock is read once in this many passes. */
#define EAGER_PASSES 64           /* These passes skip the CPU pause, to catch a quick reply. */
#define EPOLL_EVERY (50 * VBL_US) /* epoll is called this often while pollers do the work. */
#define EPOLL_BUSY_FOR VBL_MS     /* After an event, every pass calls epoll for this long. */
#define ALARM_GRACE (5 * VBL_MS)  /* A lenient alarm is postponed by this much. */
#define TICK VBL_MS               /* Each tick runs idle tasks and arms quiet pollers. */
#define BACKGROUND_SLICE (100 * VBL_US) /* No background task starts after this long. */

static void run_first(struct vbl_loop *loop, struct vbl_list *list)
{
    struct vbl_task *task = CONTAINER_OF(list->next, struct vbl_task, node);
    vbl_list_unlink(&task->node);
    task->run(task);
    VBL_CHECK(vbl_check_invariants(loop));
    (void)loop;
}

VBL_NOINLINE static void run_all(struct vbl_loop *loop, struct vbl_list *list)
{
    while (!vbl_list_empty(list))
        run_first(loop, list);
}

/* Each ready task runs once while the batch has room, so a busy one cannot starve the rest. */
static inline void run_round(struct vbl_loop *loop, struct vbl_list *list, struct vbl_list *end,
                             uint64_t until)
{
    vbl_list_append(list, end);
    while (list->next != end && (!vbl_batch_full(&loop->batch) || loop->away)) {
        run_first(loop, list);
        if (until != VBL_NEVER && vbl_clock() >= until)
            break;
    }
    vbl_list_unlink(end);
}

void vbl_run_background(struct vbl_task *turn)
{
    struct vbl_loop *loop = CONTAINER_OF(turn, struct vbl_loop, background_task);
    run_round(loop, &loop->background, &loop->background_end, vbl_clock() + BACKGROUND_SLICE);
    if (!vbl_list_empty(&loop->background))
        vbl_schedule(loop, turn);
    loop->quick_passes = 0; /* This pass was long, so the next one reads the clock. */
}

static void arm_pollers(struct vbl_loop *loop, bool all)
{
    VBL_EACH (poller, struct vbl_poller, &loop->pollers, node) {
        if (all || !poller->busy) {
            vbl_list_remove(&poller->node);
            poller->arm(poller);
            /* Arming may find new work and restart the poller, at the end of the list. */
            if (vbl_listed(&poller->node))
                break;
        }
        poller->busy = false;
    }
}

static void run_epoll(struct vbl_loop *loop, int timeout_ms)
{
    struct epoll_event events[64];
    int count = epoll_wait(loop->epoll_fd, events, (int)VBL_COUNT(events), timeout_ms);
    if (timeout_ms) {
        loop->interrupted = count < 0 && (loop->options.flags & VBL_INTERRUPTIBLE);
        loop->now = vbl_clock();
        loop->woke_soon = loop->now - loop->active_at < loop->long_spin;
    }
    loop->epoll_called_at = loop->now;
    loop->epoll_has_more = count == VBL_COUNT(events);
    for (int i = 0; i < count; i++) {
        struct vbl_io *io = events[i].data.ptr;
        if (!io->polled)
            loop->epoll_event_at = loop->now;
        io->ready(io, events[i].events);
    }
}

static bool epoll_is_busy(const struct vbl_loop *loop)
{
    return vbl_list_empty(&loop->pollers) || loop->now - loop->epoll_event_at < EPOLL_BUSY_FOR;
}

/* Does the part of a pass that needs the clock or a system call. */
static void run_slow_pass(struct vbl_loop *loop, bool must_epoll, int sleep_ms)
{
    loop->now = vbl_clock();
    if (loop->active)
        loop->active_at = loop->now;
    loop->active = false;
    if (must_epoll || epoll_is_busy(loop) || loop->now - loop->epoll_called_at >= EPOLL_EVERY)
        run_epoll(loop, sleep_ms);
    while (loop->alarms && loop->alarms->at <= loop->now) {
        struct vbl_alarm *alarm = loop->alarms;
        if (alarm->lenient && !alarm->postponed) {
            vbl_alarm_at(loop, alarm, loop->now + ALARM_GRACE);
            alarm->postponed = true;
        } else {
            vbl_alarm_stop(loop, alarm);
            alarm->fire(alarm);
            VBL_CHECK(vbl_check_invariants(loop));
        }
    }
    if (loop->now - loop->ticked_at >= TICK) {
        loop->ticked_at = loop->now;
        run_all(loop, &loop->idle);
        arm_pollers(loop, false);
        vbl_trim_consider(loop);
    }
    loop->quick_passes = epoll_is_busy(loop) ? 0 : CLOCK_PASSES - 1;
}

static bool has_tasks(const struct vbl_loop *loop)
{
    return !vbl_list_empty(&loop->tasks) || (!vbl_list_empty(&loop->deferred) && !loop->away);
}

/* Runs idle tasks and arms all pollers. Returns whether only epoll or an alarm can bring work. */
static bool go_idle(struct vbl_loop *loop)
{
    run_all(loop, &loop->idle);
    arm_pollers(loop, true);
    vbl_trim_consider(loop);
    loop->active = false; /* Our own acknowledgements are no reason to stay awake. */
    return !has_tasks(loop) && vbl_list_empty(&loop->pollers) && !loop->epoll_has_more;
}

/* Any spinning past spin_us yields, because a software device needs the CPU to bring the reply. */
static bool has_spun_enough(struct vbl_loop *loop)
{
    uint64_t idle = loop->now - loop->active_at, spin = (uint64_t)loop->options.spin_us * VBL_US;
    if (idle < spin)
        return false;
    if (!spin || !loop->woke_soon || idle >= loop->long_spin || loop->now < loop->no_yield_until ||
        !loop->counters.queue_pairs)
        return true;
    sched_yield();
    /* After a yield a busy thread keeps the CPU for its whole slice, but a sleeper preempts it. */
    uint64_t resumed = vbl_clock();
    if (resumed - loop->now > 2 * loop->long_spin)
        loop->no_yield_until = resumed + 8 * (resumed - loop->now);
    return false;
}

static int sleep_time(const struct vbl_loop *loop, uint64_t deadline)
{
    if (loop->alarms)
        deadline = VBL_MIN(deadline, loop->alarms->at);
    if (deadline == VBL_NEVER)
        return -1;
    if (deadline <= loop->now)
        return 0;
    return (int)VBL_MIN((deadline - loop->now + VBL_MS - 1) / VBL_MS, INT_MAX);
}

static bool coarse_clock_moved(struct vbl_loop *loop)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    long before = loop->coarse_clock;
    loop->coarse_clock = time.tv_nsec ^ (long)time.tv_sec;
    return loop->coarse_clock != before;
}

VBL_NOINLINE static void run_tasks(struct vbl_loop *loop)
{
    run_round(loop, &loop->tasks, &loop->tasks_end, VBL_NEVER);
}

static inline void poll_and_run(struct vbl_loop *loop)
{
    loop->batch.poller_max = vbl_list_empty(&loop->tasks) ? loop->batch.max : 0;
    for (struct vbl_list *node = loop->pollers.next, *next; node != &loop->pollers; node = next) {
        struct vbl_poller *poller = CONTAINER_OF(node, struct vbl_poller, node);
        next = node->next;
        poller->poll(poller);
    }
    loop->batch.poller_max = 0;
    if (!vbl_list_empty(&loop->tasks))
        run_tasks(loop);
}

static void run_until_events(struct vbl_loop *loop, int timeout_ms, bool must_epoll)
{
    uint64_t deadline = timeout_ms < 0 ? VBL_NEVER : 0;
    int sleep_ms = 0, eager = EAGER_PASSES;
    for (;;) {
        if (!vbl_list_empty(&loop->deferred))
            run_all(loop, &loop->deferred);
        bool did_epoll = must_epoll;
        bool slow_pass = must_epoll || --loop->quick_passes < 0 || vbl_list_empty(&loop->pollers);
        if (slow_pass)
            run_slow_pass(loop, must_epoll, sleep_ms);
        sleep_ms = 0;
        poll_and_run(loop);
        if (loop->batch.count)
            return;
        must_epoll = timeout_ms == 0;
        if (eager)
            eager--;
        else
            vbl_relax();
        if (!slow_pass)
            continue;

        if (!deadline)
            deadline = loop->now + vbl_ms(timeout_ms);
        if (loop->interrupted)
            return;
        if (loop->now >= deadline) {
            /* Finish what is under way, but do not let a busy peer hold the caller. */
            if (did_epoll && (!has_tasks(loop) || loop->now >= deadline + TICK))
                return;
            must_epoll = true;
        } else if (!has_tasks(loop) && !loop->active && has_spun_enough(loop) && go_idle(loop)) {
            if (timeout_ms == VBL_SPIN)
                return;
            sleep_ms = sleep_time(loop, deadline);
            must_epoll = true;
        }
    }
}

int vbl_run_unattended(struct vbl_loop *loop, bool (*must_yield)(const void *context),
                       const void *context)
{
    int max = loop->batch.max, sleep_ms = 0;
    loop->batch.max = loop->batch.count;
    loop->away = true;
    while (!must_yield(context)) {
        run_slow_pass(loop, true, 0);
        poll_and_run(loop);
        if (!has_tasks(loop) && !loop->active && has_spun_enough(loop) && go_idle(loop) &&
            (sleep_ms = sleep_time(loop, VBL_NEVER)))
            break;
    }
    loop->away = false;
    loop->batch.max = max;
    return sleep_ms;
}

void vbl_hand_back(struct vbl_loop *loop)
{
    for (struct vbl_task *task; (task = VBL_POP(struct vbl_task, &loop->postponed, node));)
        vbl_schedule(loop, task);
    if (loop->held_log)
        vbl_held_log_pass_on(loop);
}

VBL_NOINLINE static int finish_wait(struct vbl_loop *loop, int timeout_ms, bool must_epoll)
{
    if (!loop->batch.count)
        run_until_events(loop, timeout_ms, must_epoll);
    int count = loop->batch.count;
    if (loop->outer.epoll_fd < 0) {
        if (!count)
            run_all(loop, &loop->idle);
    } else if (!count && go_idle(loop)) {
        vbl_loop_clear_signal(loop);
    } else {
        /* An edge-triggered caller stops after a wait with no events, so it needs a new edge. */
        loop->outer.signalled &= count > 0;
        vbl_loop_signal(loop);
    }
    return count || !loop->interrupted ? count
                                       : vbl_fail_const(-EINTR, "a signal interrupted the wait");
}

__attribute__((always_inline)) static inline int
start_wait(vbl_loop *loop, struct vbl_event *events, int max, int timeout_ms)
{
    VBL_CHECK(vbl_check_invariants(loop));
    loop->must_signal = loop->interrupted = false;
    loop->batch.events = events;
    loop->batch.count = 0;
    loop->batch.max = max;
    loop->batch.serial++;
    if (coarse_clock_moved(loop))
        return finish_wait(loop, timeout_ms, true);
    /* A busy loop finds its events in the first pass, which needs none of the rest. */
    if (!vbl_list_empty(&loop->deferred))
        run_all(loop, &loop->deferred);
    if (--loop->quick_passes < 0)
        return finish_wait(loop, timeout_ms, false);
    poll_and_run(loop);
    if (loop->batch.count && loop->outer.epoll_fd < 0)
        return loop->batch.count;
    return finish_wait(loop, timeout_ms, timeout_ms == 0);
}

VBL_NOINLINE static int wait_with_checks(vbl_loop *loop, struct vbl_event *events, int max,
                                         int timeout_ms)
{
    if (loop->posts.running)
        return vbl_fail_const(-EDEADLK, "a posted function cannot call vbl_wait on its loop");
    VBL_ENTER(loop);
    vbl_hand_back(loop);
    vbl_helper_on_wait(loop->helper);
    int count;
    pthread_cleanup_push(vbl_helper_unlock_if_held, loop->helper);
    count = start_wait(loop, events, max, timeout_ms);
    pthread_cleanup_pop(false);
    return count;
}

int vbl_wait(vbl_loop *loop, struct vbl_event *events, int max, int timeout_ms)
{
    if (!events || max < 1)
        return VBL_FAIL(-EINVAL, "vbl_wait needs room for at least one event");
    if (loop->fork_depth != vbl_fork_depth)
        return VBL_FAIL(-ECHILD, "the loop belongs to the parent process (open it after the fork)");
    if (loop->posts.running | (uintptr_t)loop->helper)
        return wait_with_checks(loop, events, max, timeout_ms);
    return start_wait(loop, events, max, timeout_ms);
}
