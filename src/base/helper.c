#include "base/helper.h"

#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/thread.h"

/* The owner counts as away once it has not waited for a whole tick. */
#define TICK_MS 5
#define MAX_HALT_MS 1000

/* ---- Forks and the exit ---- */

/* No helper may be inside OpenSSL as the process forks, or while that is being cleaned up. */
static atomic_uint halts, driving;

static void halt_all(void)
{
    halts++;
    for (int ms = 0; driving && ms < MAX_HALT_MS; ms++)
        poll(NULL, 0, 1);
}

static void resume_all(void)
{
    halts--;
}

static void reset_in_child(void)
{
    halts = driving = 0;
}

static void register_handlers(void)
{
    pthread_atfork(halt_all, resume_all, reset_in_child);
    (void)atexit(halt_all);
}

/* ---- The thread ---- */

static bool must_yield(const void *context)
{
    const struct vbl_helper *helper = context;
    return atomic_load_explicit(&helper->wanted, memory_order_relaxed) || halts;
}

/* Returns for how many milliseconds the loop has no work, or -1 for ever. */
static int drive(struct vbl_helper *helper)
{
    driving++;
    int sleep_ms = vbl_run_unattended(helper->loop, must_yield, helper);
    driving--;
    return sleep_ms;
}

static void *run(void *context)
{
    struct vbl_helper *helper = context;
    for (unsigned seen = UINT_MAX; !helper->stops;) {
        struct pollfd fds[] = {{helper->wake_fd, POLLIN, 0}, {helper->loop->epoll_fd, POLLIN, 0}};
        nfds_t count = 1;
        int sleep_ms = TICK_MS;
        /* While the owner sleeps in vbl_wait, this thread sleeps on the lock. */
        if (helper->waits == seen) {
            vbl_helper_take(helper);
            if (helper->waits == seen) {
                bool stays_out = helper->reserved && *helper->reserved;
                sleep_ms = stays_out ? -1 : drive(helper);
                helper->sleeps = sleep_ms != 0;
                count += helper->sleeps && !stays_out;
                sleep_ms = helper->sleeps ? sleep_ms : 1;
            }
            vbl_helper_give(helper);
        }
        seen = helper->waits;
        /* A call has woken it, and more are likely to follow. */
        if (poll(fds, count, sleep_ms) > 0 && fds[0].revents &&
            !eventfd_read(helper->wake_fd, &(eventfd_t){0}) && !helper->stops)
            poll(fds, 1, 1);
    }
    return NULL;
}

static void free_helper(struct vbl_loop *loop)
{
    vbl_close_fd(&loop->helper->wake_fd);
    pthread_mutex_destroy(&loop->helper->lock);
    free(loop->helper);
    free(loop->held_log);
    loop->helper = NULL;
    loop->held_log = NULL;
}

int vbl_helper_start(struct vbl_loop *loop)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_handlers);
    struct vbl_helper *helper = loop->helper = calloc(1, sizeof *helper);
    if (!helper)
        return VBL_NO_MEMORY();
    helper->loop = loop;
    pthread_mutex_init(&helper->lock, NULL);
    if ((helper->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0) {
        vbl_own(helper->wake_fd);
        if ((!loop->options.log || (loop->held_log = vbl_held_log_new())) &&
            !(errno = vbl_thread_start(&helper->thread, run, helper)))
            return 0;
    }
    int code = vbl_error_errno(vbl_thread_error(),
                               "start the helper thread, which VERBLINE_HELPER=0 does without");
    free_helper(loop);
    return code;
}

void vbl_helper_stop(struct vbl_loop *loop)
{
    struct vbl_helper *helper = loop->helper;
    if (!helper)
        return;
    vbl_helper_unlock_if_held(helper);
    helper->stops = helper->wanted = true;
    eventfd_write(helper->wake_fd, 1);
    pthread_join(helper->thread, NULL);
    vbl_hand_back(loop);
    free_helper(loop);
}
