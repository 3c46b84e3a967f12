/* vbl_wait: poll what is busy, ask epoll about the rest now and then, and sleep when idle. */
#include <limits.h>
#include <sched.h>
#include <time.h>

#include "base/trim.h"

#define CLOCK_PASSES 32         /* passes between readings of the clock */
#define EAGER_PASSES 64         /* with no pause, which is long beside a quick answer */
#define ASK_EVERY (50 * VBL_US) /* between calls of epoll while pollers do the work */
#define ASK_ALWAYS_FOR VBL_MS   /* epoll is asked on every pass for so long after it had news */
#define PATIENCE (5 * VBL_MS)   /* of a patient alarm */
#define TICK VBL_MS             /* lazy tasks run, and quiet pollers rest */
#define BACKGROUND_SLICE (100 * VBL_US) /* after which no further chore is begun */

static void run_first(struct vbl_loop *loop, struct vbl_list *list)
{
    struct vbl_task *task = CONTAINER_OF(list->next, struct vbl_task, node);
    vbl_list_unlink(&task->node);
    task->run(task);
    VBL_CHECK(vbl_check_invariants(loop));
    (void)loop;
}

static void run_all(struct vbl_loop *loop, struct vbl_list *list)
{
    while (!vbl_list_empty(list))
        run_first(loop, list);
}

/* Each task that is ready now gets one turn, while there is room for events. */
static void run_tasks(struct vbl_loop *loop)
{
    if (vbl_list_empty(&loop->tasks))
        return;
    struct vbl_list end = {0};
    vbl_list_add(&loop->tasks, &end);
    while (loop->tasks.next != &end && !vbl_batch_full(&loop->batch))
        run_first(loop, &loop->tasks);
    vbl_list_remove(&end);
}

void vbl_run_background(struct vbl_task *turn)
{
    struct vbl_loop *loop = CONTAINER_OF(turn, struct vbl_loop, background_task);
    uint64_t until = vbl_clock() + BACKGROUND_SLICE;
    struct vbl_list end = {0};
    vbl_list_add(&loop->background, &end);
    while (loop->background.next != &end && !vbl_batch_full(&loop->batch)) {
        run_first(loop, &loop->background);
        if (vbl_clock() >= until)
            break;
    }
    vbl_list_remove(&end);
    if (!vbl_list_empty(&loop->background))
        vbl_schedule(loop, turn);
    loop->passes = CLOCK_PASSES; /* this one was long */
}

static void rest_pollers(struct vbl_loop *loop, bool all)
{
    VBL_EACH (poller, struct vbl_poller, &loop->pollers, node) {
        if (all || !poller->busy) {
            vbl_list_remove(&poller->node);
            poller->arm(poller);
            /* Resting may find news and start it again, at the end of the list. */
            if (vbl_listed(&poller->node))
                break;
        }
        poller->busy = false;
    }
}

static void ask_epoll(struct vbl_loop *loop, int timeout_ms)
{
    struct epoll_event events[64];
    int count = epoll_wait(loop->epoll_fd, events, (int)VBL_COUNT(events), timeout_ms);
    if (timeout_ms) {
        loop->interrupted = count < 0 && (loop->options.flags & VBL_INTERRUPTIBLE);
        loop->now = vbl_clock();
        loop->woke_soon = loop->now - loop->active_at < loop->long_spin;
    }
    loop->polled_at = loop->now;
    loop->epoll_has_more = count == VBL_COUNT(events);
    for (int i = 0; i < count; i++) {
        struct vbl_io *io = events[i].data.ptr;
        if (!io->polled)
            loop->heard_at = loop->now;
        io->ready(io, events[i].events);
    }
}

static bool epoll_is_busy(const struct vbl_loop *loop)
{
    return vbl_list_empty(&loop->pollers) || loop->now - loop->heard_at < ASK_ALWAYS_FOR;
}

/* Everything that needs the clock or a system call. */
static void look_around(struct vbl_loop *loop, bool must_ask, int sleep_ms)
{
    loop->passes = 0;
    loop->now = vbl_clock();
    if (loop->active)
        loop->active_at = loop->now;
    loop->active = false;
    if (must_ask || epoll_is_busy(loop) || loop->now - loop->polled_at >= ASK_EVERY)
        ask_epoll(loop, sleep_ms);
    while (loop->alarms && loop->alarms->at <= loop->now) {
        struct vbl_alarm *alarm = loop->alarms;
        if (alarm->lenient && !alarm->postponed) {
            vbl_alarm_at(loop, alarm, loop->now + PATIENCE);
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
        rest_pollers(loop, false);
        vbl_trim_consider(loop);
    }
}

static bool has_tasks(const struct vbl_loop *loop)
{
    return !vbl_list_empty(&loop->tasks) || !vbl_list_empty(&loop->deferred);
}

/* Returns whether only a descriptor or an alarm can bring more work. */
static bool settle(struct vbl_loop *loop)
{
    run_all(loop, &loop->idle);
    rest_pollers(loop, true);
    vbl_trim_consider(loop);
    loop->active = false; /* our own acknowledgements are nothing to stay up for */
    return !has_tasks(loop) && vbl_list_empty(&loop->pollers) && !loop->epoll_has_more;
}

/* Past spin_us it gives way, for a device in software needs the processor to bring the answer. */
static bool has_spun_enough(struct vbl_loop *loop)
{
    uint64_t idle = loop->now - loop->active_at, spin = (uint64_t)loop->options.spin_us * VBL_US;
    if (idle < spin)
        return false;
    if (!spin || !loop->woke_soon || idle >= loop->long_spin || loop->now < loop->no_yield_until ||
        !loop->counters.queue_pairs)
        return true;
    sched_yield();
    /* A busy neighbour keeps the processor for its whole turn, but not from a sleeper. */
    uint64_t back = vbl_clock();
    if (back - loop->now > 2 * loop->long_spin)
        loop->no_yield_until = back + 8 * (back - loop->now);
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

static bool was_away(struct vbl_loop *loop)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    long before = loop->coarse_clock;
    loop->coarse_clock = time.tv_nsec ^ (long)time.tv_sec;
    return loop->coarse_clock != before;
}

static void run_until_events(struct vbl_loop *loop, int timeout_ms)
{
    uint64_t deadline = timeout_ms < 0 ? VBL_NEVER : 0;
    bool must_ask = was_away(loop);
    int sleep_ms = 0, eager = EAGER_PASSES;
    for (;;) {
        run_all(loop, &loop->deferred);
        bool asked = must_ask;
        bool looked = must_ask || ++loop->passes >= CLOCK_PASSES || epoll_is_busy(loop);
        if (looked)
            look_around(loop, must_ask, sleep_ms);
        sleep_ms = 0;
        VBL_EACH (poller, struct vbl_poller, &loop->pollers, node) {
            poller->poll(poller);
        }
        run_tasks(loop);
        if (loop->batch.count)
            return;
        must_ask = timeout_ms == 0;
        if (eager)
            eager--;
        else
            vbl_relax();
        if (!looked)
            continue;

        if (!deadline)
            deadline = loop->now + vbl_ms(timeout_ms);
        if (loop->interrupted)
            return;
        if (loop->now >= deadline) {
            /* Finish what is under way, but do not let a busy peer hold the caller. */
            if (asked && (!has_tasks(loop) || loop->now >= deadline + TICK))
                return;
            must_ask = true;
        } else if (!has_tasks(loop) && !loop->active && has_spun_enough(loop) && settle(loop)) {
            if (timeout_ms == VBL_SPIN)
                return;
            sleep_ms = sleep_time(loop, deadline);
            must_ask = true;
        }
    }
}

int vbl_wait(vbl_loop *loop, struct vbl_event *events, int max, int timeout_ms)
{
    if (!events || max < 1)
        return VBL_FAIL(-EINVAL, "vbl_wait needs room for at least one event");
    if (loop->fork_depth != vbl_fork_depth)
        return VBL_FAIL(-ECHILD, "the loop belongs to the parent process (open it after the fork)");
    if (loop->posts.running)
        return vbl_fail_const(-EDEADLK, "a posted function cannot call vbl_wait on its loop");
    VBL_CHECK(vbl_check_invariants(loop));
    loop->must_signal = loop->interrupted = false;
    loop->batch =
        (struct vbl_batch){.events = events, .max = max, .serial = loop->batch.serial + 1};
    run_until_events(loop, timeout_ms);

    int count = loop->batch.count;
    if (loop->outer.epoll_fd < 0) {
        if (!count)
            run_all(loop, &loop->idle);
    } else if (!count && settle(loop)) {
        vbl_loop_clear_signal(loop);
    } else {
        /* After no events, an edge-triggered watcher stops calling: it needs a new edge. */
        loop->outer.signalled &= count > 0;
        vbl_loop_signal(loop);
    }
    return count || !loop->interrupted ? count
                                       : vbl_fail_const(-EINTR, "a signal interrupted the wait");
}
