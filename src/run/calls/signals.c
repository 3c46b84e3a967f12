/* Setting signal handlers. See guard.c. */
#include "run/calls/calls.h"

EXPORT int sigaction(int sig, const struct sigaction *act, struct sigaction *oact)
{
    return guard_set_action(sig, act, oact);
}
ALIAS(__sigaction, sigaction);

EXPORT sighandler_t signal(int sig, sighandler_t handler)
{
    return guard_set_handler(REAL(signal), sig, handler);
}
ALIAS(bsd_signal, signal);
ALIAS(ssignal, signal);

EXPORT sighandler_t sysv_signal(int sig, sighandler_t handler)
{
    return guard_set_handler(REAL(sysv_signal), sig, handler);
}
ALIAS(__sysv_signal, sysv_signal);

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
EXPORT sighandler_t sigset(int sig, sighandler_t disp)
{
    return guard_set_handler(REAL(sigset), sig, disp);
}
