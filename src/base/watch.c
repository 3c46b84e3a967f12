/* This file implements the program's own timers and descriptor watches. */
#include <poll.h>
#include <stdlib.h>

#include "base/helper.h"

struct vbl_timer {
    struct vbl_list node;
    struct vbl_loop *loop;
    struct vbl_alarm alarm;
    struct vbl_task task;
    uint64_t due, repeat;
    void *user;
};

struct vbl_watch {
    struct vbl_list node;
    struct vbl_loop *loop;
    struct vbl_io io;
    struct vbl_task task;
    int wanted, ready;
    bool is_file; /* epoll rejects it, so it counts as always ready. */
    bool muted;   /* It was ready while the owner was away, and must not keep waking the helper. */
    void *user;
};

static void timer_fire(struct vbl_alarm *alarm)
{
    vbl_timer *timer = CONTAINER_OF(alarm, vbl_timer, alarm);
    vbl_schedule(timer->loop, &timer->task);
    if (!timer->repeat)
        return;
    /* The timer stays on its schedule, and skips the periods that were missed. */
    timer->due += ((timer->loop->now - timer->due) / timer->repeat + 1) * timer->repeat;
    vbl_alarm_at(timer->loop, alarm, timer->due);
}

static void timer_run(struct vbl_task *task)
{
    vbl_timer *timer = CONTAINER_OF(task, vbl_timer, task);
    if (!vbl_postpone_if_away(timer->loop, task))
        vbl_emit(&timer->loop->batch, VBL_TIMER, NULL, timer->user);
}

int vbl_timer_open(vbl_loop *loop, void *user, vbl_timer **timer)
{
    VBL_ENTER(loop);
    vbl_timer *created = malloc(sizeof *created);
    if (!created)
        return VBL_NO_MEMORY();
    *created =
        (vbl_timer){.loop = loop, .alarm.fire = timer_fire, .task.run = timer_run, .user = user};
    vbl_list_add(&loop->timers, &created->node);
    *timer = created;
    return 0;
}

void vbl_timer_set(vbl_timer *timer, int delay_ms, int repeat_ms)
{
    VBL_ENTER(timer->loop);
    vbl_cancel(&timer->task);
    vbl_alarm_stop(timer->loop, &timer->alarm);
    if (delay_ms < 0)
        return;
    timer->due = vbl_clock() + vbl_ms(delay_ms);
    timer->repeat = vbl_ms(VBL_MAX(repeat_ms, 0));
    vbl_alarm_at(timer->loop, &timer->alarm, timer->due);
}

void vbl_timer_close(vbl_timer *timer)
{
    if (!timer)
        return;
    VBL_ENTER(timer->loop);
    vbl_timer_set(timer, VBL_OFF, 0);
    vbl_list_remove(&timer->node);
    free(timer);
}

/* poll has the same bits as epoll. */
static void set_ready(vbl_watch *watch, uint32_t events)
{
    watch->ready = events & (EPOLLERR | EPOLLHUP)
                       ? watch->wanted
                       : (events & EPOLLIN ? VBL_IN : 0) | (events & EPOLLOUT ? VBL_OUT : 0);
}

static void watch_ready(struct vbl_io *io, uint32_t events)
{
    vbl_watch *watch = CONTAINER_OF(io, vbl_watch, io);
    set_ready(watch, events);
    vbl_schedule(watch->loop, &watch->task);
}

static uint32_t epoll_events(int events)
{
    return (events & VBL_IN ? EPOLLIN : 0) | (events & VBL_OUT ? EPOLLOUT : 0);
}

static void watch_run(struct vbl_task *task)
{
    vbl_watch *watch = CONTAINER_OF(task, vbl_watch, task);
    bool away = vbl_postpone_if_away(watch->loop, task), was_muted = watch->muted;
    watch->muted = away && !watch->is_file;
    if (watch->muted || was_muted)
        vbl_io_change(watch->loop, &watch->io, away ? EPOLLET : epoll_events(watch->wanted));
    if (away)
        return;
    if (was_muted) {
        /* The owner may have read it meanwhile. */
        struct pollfd now = {watch->io.fd, (short)epoll_events(watch->wanted), 0};
        if (poll(&now, 1, 0) <= 0 || (now.revents & POLLNVAL))
            return;
        set_ready(watch, (uint16_t)now.revents);
    }
    vbl_emit(&watch->loop->batch, VBL_READY, NULL, watch->user)->status = watch->ready;
    if (watch->is_file)
        vbl_schedule(watch->loop, task);
}

int vbl_watch_set(vbl_watch *watch, int events)
{
    VBL_ENTER(watch->loop);
    if (events & ~(VBL_IN | VBL_OUT))
        return VBL_FAIL(-EINVAL, "a watch takes VBL_IN and VBL_OUT only");
    if (events == watch->wanted)
        return 0;
    /* It leaves epoll when no events are wanted, or a hang-up would keep waking the loop. */
    vbl_cancel(&watch->task);
    if (watch->wanted && !watch->is_file)
        vbl_io_stop(watch->loop, &watch->io);
    watch->muted = false;
    uint32_t mask = epoll_events(events);
    int code = events && !watch->is_file ? vbl_io_start(watch->loop, &watch->io, mask) : 0;
    watch->is_file |= code == -EPERM;
    bool failed = code && !watch->is_file;
    watch->wanted = watch->ready = failed ? 0 : events;
    if (watch->wanted && watch->is_file)
        vbl_schedule(watch->loop, &watch->task);
    return failed ? vbl_error_errno(vbl_thread_error(), "watch descriptor %d", watch->io.fd) : 0;
}

int vbl_watch_open(vbl_loop *loop, int fd, int events, void *user, vbl_watch **watch)
{
    VBL_ENTER(loop);
    if (fd < 0)
        return VBL_FAIL(-EBADF, "cannot watch descriptor %d", fd);
    vbl_watch *created = malloc(sizeof *created);
    if (!created)
        return VBL_NO_MEMORY();
    *created = (vbl_watch){
        .loop = loop, .io = {.fd = fd, .ready = watch_ready}, .task.run = watch_run, .user = user};
    int code = vbl_watch_set(created, events);
    if (code) {
        free(created);
        return code;
    }
    vbl_list_add(&loop->watches, &created->node);
    *watch = created;
    return 0;
}

void vbl_watch_close(vbl_watch *watch)
{
    if (!watch)
        return;
    VBL_ENTER(watch->loop);
    vbl_watch_set(watch, 0);
    vbl_list_remove(&watch->node);
    free(watch);
}

void vbl_close_watches(struct vbl_loop *loop)
{
    VBL_EACH (timer, vbl_timer, &loop->timers, node)
        vbl_timer_close(timer);
    VBL_EACH (watch, vbl_watch, &loop->watches, node)
        vbl_watch_close(watch);
}
