/* This file creates, wakes, trims and frees a loop. wait.c runs it. */
#include "base/loop.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/job.h"
#include "base/mail.h"
#include "base/ps.h"
#include "base/system.h"

#define TRIM_MIN VBL_MIB /* Less than this is not worth waking up for. */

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

static void raise_wake(struct vbl_task *task)
{
    struct vbl_loop *loop = CONTAINER_OF(task, struct vbl_loop, wake_event);
    if (!vbl_postpone_if_away(loop, task))
        vbl_emit(&loop->batch, VBL_WAKE, NULL, NULL);
}

static void wake_run(struct vbl_task *task)
{
    struct vbl_loop *loop = CONTAINER_OF(task, struct vbl_loop, wake_task);
    bool woken = atomic_exchange(&loop->woken, false);
    vbl_jobs_collect(loop);
    vbl_mailbox_collect(loop);
    /* Functions that were posted before the wake run first, at the start of the next pass. */
    if (woken && vbl_list_empty(&loop->posts.due))
        raise_wake(&loop->wake_event);
    else if (woken)
        vbl_schedule(loop, &loop->wake_event);
}

/* free() returns only the top of the heap, so one allocation that outlives a burst pins all below
 * it. malloc_trim walks the whole heap, so it is put off until the rate of freeing has fallen. */
static void trim(struct vbl_alarm *alarm)
{
    struct vbl_loop *loop = CONTAINER_OF(alarm, struct vbl_loop, trim.alarm);
    struct vbl_blocks *blocks = &loop->blocks;
    size_t recent = blocks->freed - loop->trim.freed;
    loop->trim.peak = VBL_MAX(loop->trim.peak, recent);
    vbl_blocks_shrink(blocks);
    if (blocks->freed >= TRIM_MIN && recent <= loop->trim.peak / 4) {
        malloc_trim(0);
        blocks->freed = loop->trim.peak = 0;
    }
    loop->trim.freed = blocks->freed;
    vbl_trim_consider(loop);
}

void vbl_trim_consider(struct vbl_loop *loop)
{
    const struct vbl_blocks *blocks = &loop->blocks;
    if (blocks->standard.bytes + blocks->large.bytes + blocks->freed >= TRIM_MIN &&
        !loop->trim.alarm.at)
        vbl_alarm_at(loop, &loop->trim.alarm, loop->now + VBL_TRIM_EVERY);
}

int vbl_loop_init(struct vbl_loop *loop, const struct vbl_loop_options *options)
{
    loop->options = *options;
    loop->asked_level = vbl_ps_join();
    loop->batch.serial = 1;
    struct vbl_list *lists[] = {
        &loop->tasks,     &loop->deferred,   &loop->idle,      &loop->background, &loop->pollers,
        &loop->finished,  &loop->mail.items, &loop->posts.due, &loop->timers,     &loop->watches,
        &loop->postponed, &loop->draining,   &loop->listeners, &loop->peer_tables};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    loop->background_task.run = vbl_run_background;
    loop->fork_depth = vbl_fork_depth;
    pthread_mutex_init(&loop->lock, NULL);
    loop->outer.epoll_fd = loop->outer.signal_fd = loop->outer.timer_fd = -1;
    loop->trim.alarm.fire = trim;
    loop->wake_task.run = wake_run;
    loop->wake_event.run = raise_wake;
    loop->wake.ready = wake_ready;
    loop->wake.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    loop->epoll_fd = loop->wake.fd < 0 ? -1 : epoll_create1(EPOLL_CLOEXEC);
    if (loop->epoll_fd < 0 || vbl_io_adopt(loop, &loop->wake, EPOLLIN))
        return vbl_error_errno(vbl_thread_error(), "open a loop");
    vbl_own(loop->epoll_fd);
    return vbl_random(&loop->id, sizeof loop->id, vbl_thread_error());
}

void vbl_loop_free(struct vbl_loop *loop)
{
    if (loop->verbs)
        loop->verbs->destroy(loop->verbs);
    vbl_close_fd(&loop->wake.fd);
    vbl_close_fd(&loop->epoll_fd);
    vbl_block_put_all(&loop->blocks, &loop->lent.blocks);
    vbl_blocks_free(&loop->blocks);
    /* The threshold is more than a full cache, so that short-lived loops do not pay for a trim. */
    if (loop->blocks.freed >= 16 * TRIM_MIN)
        malloc_trim(0);
    pthread_mutex_destroy(&loop->lock);
    free(loop);
}

void vbl_loop_destroy(struct vbl_loop *loop)
{
    vbl_loop_close_outer(loop);
    vbl_spares_release(loop);
    loop->must_signal = false;
    loop->options.log = NULL;
    loop->stderr_level = 0;
    loop->asked_level = &vbl_ps_no_level;
    vbl_ps_leave();
    if (loop->verbs && loop->verbs->finish)
        loop->verbs->finish(loop->verbs);
    vbl_jobs_abandon(loop);
}

static void release_lent(struct vbl_task *task)
{
    struct vbl_loop *loop = CONTAINER_OF(task, struct vbl_loop, lent.task);
    vbl_block_put_all(&loop->blocks, &loop->lent.blocks);
}

void vbl_loop_lend_block(struct vbl_loop *loop, struct vbl_block *block)
{
    block->next = loop->lent.blocks;
    loop->lent.blocks = block;
    loop->lent.task.run = release_lent;
    vbl_defer(loop, &loop->lent.task);
}

const void *vbl_loop_lend(struct vbl_loop *loop, const void *data, size_t size)
{
    struct vbl_block *block = vbl_block_copy((struct vbl_span){data, size});
    if (!block)
        return NULL;
    vbl_loop_lend_block(loop, block);
    return block->bytes;
}
