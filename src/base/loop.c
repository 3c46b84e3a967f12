/* A loop's life and its descriptors. wait.c runs it. */
#include "base/loop.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "base/descriptors.h"
#include "base/job.h"
#include "base/mail.h"
#include "base/random.h"
#include "base/trim.h"

uint64_t vbl_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000 * VBL_MS + (uint64_t)time.tv_nsec;
}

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

void vbl_io_stop(struct vbl_loop *loop, struct vbl_io *io)
{
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, io->fd, NULL);
}

static void close_fd(int *fd)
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
    close_fd(&io->fd);
}

void vbl_wake(vbl_loop *loop)
{
    int saved = errno;
    atomic_store(&loop->woken, true);
    eventfd_write(loop->wake.fd, 1);
    errno = saved;
}

static void wake_ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_loop *loop = CONTAINER_OF(io, struct vbl_loop, wake);
    eventfd_t count;
    eventfd_read(io->fd, &count);
    vbl_schedule(loop, &loop->wake_task);
}

static void wake_run(struct vbl_task *task)
{
    struct vbl_loop *loop = CONTAINER_OF(task, struct vbl_loop, wake_task);
    if (atomic_exchange(&loop->woken, false))
        vbl_emit(&loop->batch, VBL_WAKE, NULL, NULL);
    vbl_jobs_collect(loop);
    vbl_mailbox_collect(loop);
}

int vbl_loop_init(struct vbl_loop *loop, const struct vbl_loop_options *options)
{
    loop->options = *options;
    vbl_list_init(&loop->tasks);
    vbl_list_init(&loop->deferred);
    vbl_list_init(&loop->lazy);
    vbl_list_init(&loop->pollers);
    vbl_list_init(&loop->chores);
    loop->chores_turn.run = vbl_run_chores;
    vbl_list_init(&loop->finished);
    vbl_list_init(&loop->mail.parcels);
    vbl_list_init(&loop->posts.due);
    loop->fork_depth = vbl_fork_depth;
    pthread_mutex_init(&loop->lock, NULL);
    loop->outer.epoll_fd = loop->outer.signal_fd = loop->outer.timer_fd = -1;
    loop->wake_task.run = wake_run;
    loop->wake.ready = wake_ready;
    loop->wake.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    loop->epoll_fd = loop->wake.fd < 0 ? -1 : epoll_create1(EPOLL_CLOEXEC);
    if (loop->epoll_fd < 0 || vbl_io_adopt(loop, &loop->wake, EPOLLIN))
        return vbl_error_errno(vbl_thread_error(), "open a loop");
    vbl_own(loop->epoll_fd);
    return vbl_random(&loop->id, sizeof loop->id, vbl_thread_error());
}

static void close_outer(struct vbl_loop *loop)
{
    close_fd(&loop->outer.epoll_fd);
    close_fd(&loop->outer.signal_fd);
    close_fd(&loop->outer.timer_fd);
}

void vbl_loop_free(struct vbl_loop *loop)
{
    if (loop->verbs)
        loop->verbs->destroy(loop->verbs);
    close_fd(&loop->wake.fd);
    close_fd(&loop->epoll_fd);
    vbl_blocks_free(&loop->blocks);
    vbl_trim_finish(loop);
    pthread_mutex_destroy(&loop->lock);
    free(loop);
}

void vbl_loop_destroy(struct vbl_loop *loop)
{
    close_outer(loop);
    vbl_spares_release(loop);
    loop->must_signal = false;
    loop->options.log = NULL;
    loop->shown_level = 0;
    vbl_jobs_abandon(loop);
}

/* The outer descriptor is an epoll of its own, around the loop's. Work that no descriptor stands
 * for shows through signal_fd and timer_fd, which the loop's own sleep never sees. */
int vbl_loop_fd(vbl_loop *loop)
{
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
            close_outer(loop);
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

void vbl_loop_hush(struct vbl_loop *loop)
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
