/* This file has the clock, the descriptors that a loop watches or holds spare, and vbl_loop_fd. */
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "base/helper.h"

#define HEADROOM 16U /* A very low limit leaves a quarter of itself instead. */

int vbl_io_start(struct vbl_loop *loop, struct vbl_io *io, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = io};
    return epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, io->fd, &event) ? -errno : 0;
}

int vbl_io_adopt(struct vbl_loop *loop, struct vbl_io *io, uint32_t events)
{
    int code = vbl_io_start(loop, io, events);
    if (!code)
        vbl_own(io->fd);
    return code;
}

void vbl_io_change(struct vbl_loop *loop, struct vbl_io *io, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = io};
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_MOD, io->fd, &event);
}

void vbl_io_stop(struct vbl_loop *loop, struct vbl_io *io)
{
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, io->fd, NULL);
}

void vbl_close_fd(int *fd)
{
    if (*fd < 0)
        return;
    vbl_disown(*fd);
    close(*fd);
    *fd = -1;
}

void vbl_io_close(struct vbl_loop *loop, struct vbl_io *io)
{
    if (io->fd < 0)
        return;
    /* Closing alone leaves it in epoll while a forked child has a copy. */
    vbl_io_stop(loop, io);
    vbl_close_fd(&io->fd);
}

/* The kernel hands out the lowest free number, so a new descriptor shows how many are in use. */
bool vbl_descriptors_are_short(void)
{
    int next = eventfd(0, EFD_CLOEXEC);
    if (next < 0)
        return errno == EMFILE || errno == ENFILE;
    close(next);
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) &&
           (rlim_t)next >= limit.rlim_cur - VBL_MIN(HEADROOM, limit.rlim_cur / 4);
}

void vbl_spares_take(struct vbl_loop *loop)
{
    for (int fd;
         loop->spare_count < VBL_COUNT(loop->spares) && (fd = eventfd(0, EFD_CLOEXEC)) >= 0;) {
        vbl_own(fd);
        loop->spares[loop->spare_count++] = fd;
    }
}

void vbl_spares_release(struct vbl_loop *loop)
{
    while (loop->spare_count)
        vbl_close_fd(&loop->spares[--loop->spare_count]);
}

void vbl_loop_close_outer(struct vbl_loop *loop)
{
    vbl_close_fd(&loop->outer.epoll_fd);
    vbl_close_fd(&loop->outer.signal_fd);
    vbl_close_fd(&loop->outer.timer_fd);
}

/* The outer descriptor is a second epoll around the loop's, made only on request. Work that has no
 * descriptor shows through signal_fd and timer_fd, which the loop's own sleep never sees. */
int vbl_loop_fd(vbl_loop *loop)
{
    VBL_ENTER(loop);
    if (loop->outer.epoll_fd >= 0)
        return loop->outer.epoll_fd;
    loop->outer.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->outer.signal_fd = eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK);
    loop->outer.timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    loop->outer.signalled = true;
    const int inner[] = {loop->epoll_fd, loop->outer.signal_fd, loop->outer.timer_fd};
    for (size_t i = 0; i < VBL_COUNT(inner); i++) {
        struct epoll_event event = {.events = EPOLLIN};
        if (loop->outer.epoll_fd < 0 || inner[i] < 0 ||
            epoll_ctl(loop->outer.epoll_fd, EPOLL_CTL_ADD, inner[i], &event)) {
            int code = vbl_error_errno(vbl_thread_error(), "make the loop's descriptor");
            vbl_loop_close_outer(loop);
            return code;
        }
        vbl_own(inner[i]);
    }
    vbl_own(loop->outer.epoll_fd);
    return loop->outer.epoll_fd;
}

void vbl_loop_signal(struct vbl_loop *loop)
{
    loop->must_signal = false;
    if (!loop->outer.signalled)
        eventfd_write(loop->outer.signal_fd, 1);
    loop->outer.signalled = true;
}

void vbl_loop_clear_signal(struct vbl_loop *loop)
{
    eventfd_t count;
    if (loop->outer.signalled)
        eventfd_read(loop->outer.signal_fd, &count);
    loop->outer.signalled = false;
    loop->must_signal = true;

    uint64_t at = loop->alarms ? loop->alarms->at : 0, second = 1000 * VBL_MS;
    if (at == loop->outer.timer_at)
        return;
    struct itimerspec when = {.it_value = {(time_t)(at / second), (long)(at % second)}};
    timerfd_settime(loop->outer.timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
    loop->outer.timer_at = at;
}
