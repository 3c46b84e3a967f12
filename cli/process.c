#include "process.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <time.h>

static vbl_loop *signalled_loop;
static atomic_int signalled;
static atomic_bool hung_up;

static void on_signal(int number)
{
    signalled = number;
    vbl_wake(signalled_loop);
}

int caught_signal(void)
{
    return signalled;
}

void catch_signals(vbl_loop *loop)
{
    if (loop)
        signalled_loop = loop;
    struct sigaction action = {.sa_handler = loop ? on_signal : SIG_IGN, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    struct sigaction hang_up;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN) /* as by nohup */
        sigaction(SIGHUP, &action, NULL);
}

static void on_hang_up(int number)
{
    (void)number;
    hung_up = true;
    vbl_wake(signalled_loop);
}

void catch_hang_ups(void)
{
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = on_hang_up, .sa_flags = SA_RESTART}, NULL);
}

bool take_hang_up(void)
{
    return hung_up && atomic_exchange(&hung_up, false);
}

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

int start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

void take_all_descriptors(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}
