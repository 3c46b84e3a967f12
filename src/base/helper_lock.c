/* The lock by which a loop's owner and its helper thread take turns. */
#include <sys/eventfd.h>

#include "base/helper.h"

void vbl_helper_take(struct vbl_helper *helper)
{
    pthread_mutex_lock(&helper->lock);
    atomic_store_explicit(&helper->holder, pthread_self(), memory_order_relaxed);
}

void vbl_helper_give(struct vbl_helper *helper)
{
    atomic_store_explicit(&helper->holder, 0, memory_order_relaxed);
    pthread_mutex_unlock(&helper->lock);
}

static void count_wait(struct vbl_helper *helper, bool in_wait)
{
    unsigned waits = atomic_load_explicit(&helper->waits, memory_order_relaxed);
    atomic_store_explicit(&helper->waits, waits + 1, memory_order_relaxed);
    helper->in_wait = in_wait;
}

struct vbl_helper *vbl_helper_lock(const struct vbl_loop *loop)
{
    struct vbl_helper *helper = loop->helper;
    if (loop->fork_depth != vbl_fork_depth ||
        atomic_load_explicit(&helper->holder, memory_order_relaxed) == pthread_self())
        return NULL;
    atomic_store_explicit(&helper->wanted, true, memory_order_relaxed);
    vbl_helper_take(helper);
    atomic_store_explicit(&helper->wanted, false, memory_order_relaxed);
    return helper;
}

void vbl_helper_unlock(struct vbl_helper *helper)
{
    bool wakes = helper->sleeps;
    helper->sleeps = false;
    if (helper->in_wait)
        count_wait(helper, false);
    vbl_helper_give(helper);
    if (wakes) {
        int saved = errno;
        eventfd_write(helper->wake_fd, 1);
        errno = saved;
    }
}

void vbl_helper_unlock_if_held(void *context)
{
    struct vbl_helper *helper = context;
    if (helper->holder == pthread_self())
        vbl_helper_unlock(helper);
}

void vbl_helper_on_wait(struct vbl_helper *helper)
{
    count_wait(helper, true);
    helper->reserved = NULL;
    helper->copied = 0;
}
