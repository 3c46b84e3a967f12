/* Between enter and leave a thread is inside this library. There it runs no signal handler of the
 * program's, cannot be cancelled and cannot change errno, and its calls go straight to libc. */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/single_threaded.h>

#include "run/preload/libc.h"

#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

struct guard {
    volatile unsigned depth;
    int error, cancel_state;
    volatile bool has_deferred;
    volatile unsigned handled; /* This counts the program's handlers that have run. */
    volatile int last_handled;
    sigset_t deferred;
};

extern THREAD_LOCAL struct guard guard;

void guard_run_deferred(void);

static inline bool inside(void)
{
    return guard.depth;
}

static inline void enter(void)
{
    if (guard.depth++)
        return;
    atomic_signal_fence(memory_order_seq_cst);
    guard.error = errno;
    guard.cancel_state = PTHREAD_CANCEL_DISABLE;
    if (!__libc_single_threaded)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
}

static inline void leave(void)
{
    if (guard.depth == 1) {
        errno = guard.error;
        if (guard.cancel_state != PTHREAD_CANCEL_DISABLE)
            pthread_setcancelstate(guard.cancel_state, NULL);
    }
    atomic_signal_fence(memory_order_seq_cst);
    if (!--guard.depth && VBL_UNLIKELY(guard.has_deferred))
        guard_run_deferred();
}

static inline void lock(pthread_mutex_t *mutex)
{
    enter();
    pthread_mutex_lock(mutex);
}

static inline void unlock(pthread_mutex_t *mutex)
{
    pthread_mutex_unlock(mutex);
    leave();
}

/* Whether a handler has run since `guard.handled` was `since`, and fails a read or write. */
bool guard_interrupted(unsigned since);

/* sigaction, with the handler wrapped so that it can be deferred. */
int guard_set_action(int number, const struct sigaction *action, struct sigaction *old);
/* Calls a function like signal, and wraps the handler that it has set. */
sighandler_t guard_set_handler(sighandler_t (*set)(int, sighandler_t), int number,
                               sighandler_t handler);

/* Turns a negative errno into libc's way of failing. */
static inline long as_libc(long result)
{
    if (result >= 0)
        return result;
    errno = (int)-result;
    return -1;
}
