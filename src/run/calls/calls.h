/* Each file here has a group of libc's names, and hands what concerns a socket to preload/. */
#pragma once

/* libc's checking and 64-bit forms are defined here under their own names. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <stdarg.h>
#include <unistd.h>

#include "run/preload/io.h"
#include "run/preload/process.h"

/* Makes a call that returns a new descriptor. Ours must never be what it lacks. */
#define WITH_DESCRIPTOR(call, failure)                                                             \
    ({                                                                                             \
        __typeof__(call) outcome;                                                                  \
        while ((outcome = (call)) == (failure) && process_gives_back())                            \
            ;                                                                                      \
        outcome;                                                                                   \
    })

/* libc's checking forms call this when a buffer is too small. */
_Noreturn void overflow(void) __asm__("__chk_fail");

/* Before a descriptor is closed or replaced. */
void forget(int fd);
/* After a call has made one, whose number may have been closed unseen. Returns it. */
int made(int fd);
/* Before a read that libc does not make, and that would miss unread bytes. */
void read_unseen(int fd, enum why why);
/* fork, but for the program's pthread_atfork handlers. */
pid_t fork_without_handlers(void);
