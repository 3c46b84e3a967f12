/* A handler may use a socket or jump away, so it must not run while its thread holds a lock of
 * ours. Blocking signals would take two system calls for each read and write. So the program's
 * handlers are wrapped, and a signal that comes at a bad time is sent again and blocked until then.
 * The wrapper also counts handlers, so that a wait that is still polling gives EINTR. */
#include "run/preload/guard.h"

#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* These are the flags in which the kernel's action may differ from the program's. */
#define OUR_FLAGS (SA_SIGINFO | (int)SA_RESETHAND)

typedef void handler_fn(int, siginfo_t *, void *);

THREAD_LOCAL struct guard guard;

static struct wrapped {
    handler_fn *_Atomic handler;
    _Atomic int flags;
} wrapped[NSIG];

static bool is_fault(int number)
{
    return number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE ||
           number == SIGTRAP || number == SIGSYS || number == SIGABRT;
}

static bool defer(int number, siginfo_t *info, ucontext_t *context)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    if (REAL(syscall)(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, info))
        return false;
    sigaddset(&context->uc_sigmask, number);
    sigaddset(&guard.deferred, number);
    return guard.has_deferred = true;
}

static void wrapper(int number, siginfo_t *info, void *context)
{
    int error = errno;
    bool deferred = inside() && !is_fault(number) && defer(number, info, context);
    errno = error;
    if (deferred)
        return;
    handler_fn *handler = wrapped[number].handler;
    struct sigaction action;
    if ((wrapped[number].flags & (int)SA_RESETHAND) && !guard_set_action(number, NULL, &action)) {
        action.sa_handler = SIG_DFL;
        REAL(sigaction)(number, &action, NULL);
    }
    guard.last_handled = number;
    guard.handled++;
    handler(number, info, context);
}

void guard_run_deferred(void)
{
    /* No signal is deferred now, so nothing adds to the set. A handler may empty it. */
    sigset_t set = guard.deferred;
    sigemptyset(&guard.deferred);
    guard.has_deferred = false;
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

bool guard_interrupted(unsigned since)
{
    struct sigaction action;
    return guard.handled != since && !REAL(sigaction)(guard.last_handled, NULL, &action) &&
           !(action.sa_flags & SA_RESTART);
}

int guard_set_action(int number, const struct sigaction *action, struct sigaction *old)
{
    if (number < 1 || number >= NSIG)
        return REAL(sigaction)(number, action, old);
    handler_fn *handler = wrapped[number].handler;
    int flags = wrapped[number].flags;
    struct sigaction ours;
    if (action && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
        action->sa_sigaction != wrapper) {
        ours = *action;
        wrapped[number].handler = ours.sa_sigaction;
        wrapped[number].flags = ours.sa_flags & OUR_FLAGS;
        ours.sa_sigaction = wrapper;
        ours.sa_flags = (ours.sa_flags & ~OUR_FLAGS) | SA_SIGINFO;
        action = &ours;
    }
    int result = REAL(sigaction)(number, action, old);
    if (!result && old && old->sa_sigaction == wrapper) {
        old->sa_sigaction = handler;
        old->sa_flags = (old->sa_flags & ~OUR_FLAGS) | flags;
    }
    return result;
}

sighandler_t guard_set_handler(sighandler_t (*set)(int, sighandler_t), int number,
                               sighandler_t handler)
{
    struct sigaction old = {.sa_handler = set(number, handler)}, now;
    if (old.sa_handler == SIG_ERR)
        return SIG_ERR;
    if (old.sa_sigaction == wrapper)
        old.sa_sigaction = wrapped[number].handler;
    if (handler != SIG_DFL && handler != SIG_IGN && !REAL(sigaction)(number, NULL, &now))
        guard_set_action(number, &now, NULL);
    return old.sa_handler;
}
