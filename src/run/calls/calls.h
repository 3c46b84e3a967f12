/* Each file here has a group of libc's names, and hands what concerns a socket to preload/.
 *
 * docs/guides/run.md has the limits that most users meet. A promoted socket also differs from
 * one on TCP in these ways:
 *
 *   - A read that is blocked while another thread closes its descriptor gets no more bytes.
 *   - epoll_wait gives up to 64 sockets in the order of their last writes, and not of their
 *     first. Between a promoted socket and one on TCP, that order is known only if the program
 *     was asleep or one thread wrote to both. A socket can lose its place if it changes its path
 *     between a wait and the next.
 *   - A writer learns that its reader was killed up to one kernel tick later than on loopback.
 *   - A connection holds up to 2 MiB more each way, or SO_SNDBUF if that is less.
 *   - TCP_INFO counts only the bytes that stay on TCP.
 *   - Both ends get ECONNRESET if one of them damages the shared memory. Bytes that cannot be
 *     delivered always give a reset, and never a gap or a clean end.
 *   - A write that bypasses libc after promotion, by a syscall instruction or a function looked
 *     up in libc itself, is delivered or resets the connection. But a write through libc that
 *     follows within a few milliseconds may overtake it.
 *   - A system call filter that the program sets itself is safe, unless a promoted socket has
 *     unread bytes at that moment. It sends all connections to TCP, as io_uring does.
 *   - It takes about 50 KiB in light use. What it takes in heavy use is given back within two
 *     idle seconds, if the process waits in poll, select or epoll_wait.
 *   - On one host it takes no descriptor, but for one while it has unread bytes after a fork.
 *     Between hosts it takes one, and goes back to TCP if the program runs out of them.
 *
 * A socket stays on TCP for good if:
 *
 *   - it has SO_RCVLOWAT, O_ASYNC, timestamps, zero copy, pacing, a filter or the kernel's TLS;
 *   - the program uses urgent data, control messages, splice, POSIX AIO or SHUT_RD on it;
 *   - it is descriptor 0, 1 or 2, or is given to fdopen or dprintf;
 *   - its epoll is itself waited for, was inherited across exec, or has it with EPOLLEXCLUSIVE;
 *   - it goes to another program, or in a message to another process;
 *   - the kernel has counted bytes that did not pass through libc. */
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
