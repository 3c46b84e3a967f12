/* Copying, closing and making descriptors. */
#include "run/calls/calls.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "run/preload/watch.h"

static bool minds(int fd)
{
    return table_entry(fd) && !inside() && !in_vfork_child();
}

static bool is_own(int fd)
{
    return table_get(fd, TABLE_OWN) && !inside();
}

void forget(int fd)
{
    if (fd_forget_if_plain(fd) || !minds(fd))
        return;
    fd_forget(fd, false);
    epoll_forget(fd);
}

int made(int fd)
{
    if (minds(fd)) {
        fd_forget(fd, true);
        epoll_forget(fd);
        own_vacate(fd, false);
    }
    return fd;
}

static int made_two(int result, const int fds[2])
{
    for (int i = 0; !result && i < 2; i++)
        made(fds[i]);
    return result;
}

EXPORT int close(int fd)
{
    if (is_own(fd))
        return (int)as_libc(-EBADF);
    forget(fd);
    return REAL(close)(fd);
}

EXPORT int close_range(unsigned fd, unsigned max_fd, int flags)
{
    if (fd > max_fd || (flags & ~(int)CLOSE_RANGE_UNSHARE) || inside() || in_vfork_child())
        return REAL(close_range)(fd, max_fd, flags);
    /* Nothing is forgotten if the kernel lacks the call. */
    if (REAL(close_range)(UINT_MAX, UINT_MAX, flags))
        return -1;
    unsigned end = VBL_MIN(max_fd, TABLE_SIZE) + 1, first = fd;
    for (unsigned at = fd; at < VBL_MIN(end, (unsigned)table_end); at++)
        if (!is_own((int)at))
            forget((int)at);
    for (unsigned at = fd; at < VBL_MIN(end, (unsigned)table_end); at++) {
        if (!is_own((int)at))
            continue;
        if (first < at)
            REAL(close_range)(first, at - 1, flags);
        first = at + 1;
    }
    return first <= max_fd ? REAL(close_range)(first, max_fd, flags) : 0;
}

EXPORT void closefrom(int lowfd)
{
    if (!close_range((unsigned)VBL_MAX(lowfd, 0), UINT_MAX, 0))
        return;
    for (; lowfd < table_end; lowfd++)
        close(lowfd);
    REAL(closefrom)(lowfd);
}

static int copied(int fd, int copy)
{
    if (copy < 0 || copy == fd)
        return copy;
    made(copy);
    if (minds(fd)) {
        fd_copied(fd, copy);
        epoll_copied(fd, copy);
    }
    return copy;
}

EXPORT int dup(int fd)
{
    return is_own(fd) ? (int)as_libc(-EBADF) : copied(fd, WITH_DESCRIPTOR(REAL(dup)(fd), -1));
}

/* Returns false if `fd` is not the program's to copy. */
static bool make_way(int fd, int copy)
{
    if (is_own(fd))
        return false;
    if (fd != copy && minds(copy) && REAL(fcntl)(fd, F_GETFD) >= 0) {
        own_vacate(copy, true);
        forget(copy);
    }
    return true;
}

EXPORT int dup2(int fd, int fd2)
{
    return make_way(fd, fd2) ? copied(fd, REAL(dup2)(fd, fd2)) : (int)as_libc(-EBADF);
}

EXPORT int dup3(int fd, int fd2, int flags)
{
    if (flags & ~O_CLOEXEC)
        return REAL(dup3)(fd, fd2, flags);
    return make_way(fd, fd2) ? copied(fd, REAL(dup3)(fd, fd2, flags)) : (int)as_libc(-EBADF);
}

EXPORT int fcntl(int fd, int cmd, ...)
{
    va_list values;
    va_start(values, cmd);
    intptr_t value = va_arg(values, intptr_t);
    va_end(values);
    if (is_own(fd))
        return (int)as_libc(-EBADF);
    if (cmd == F_DUPFD || cmd == F_DUPFD_CLOEXEC)
        return copied(fd, WITH_DESCRIPTOR(REAL(fcntl)(fd, cmd, value), -1));
    int result = REAL(fcntl)(fd, cmd, value);
    struct sock *sock = !result && cmd == F_SETFL ? sock_lock(fd) : NULL;
    if (sock) {
        sock->nonblocking = value & O_NONBLOCK;
        if (value & O_ASYNC)
            sock_demote(sock, WHY_OPTION);
        sock_unlock(sock);
    }
    return result;
}
ALIAS(fcntl64, fcntl);

/* ---- These make descriptors that are no sockets of ours ---- */

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list values;                                                                            \
        va_start(values, flags);                                                                   \
        mode_t mode =                                                                              \
            ((flags)&O_CREAT) || ((flags)&O_TMPFILE) == O_TMPFILE ? va_arg(values, mode_t) : 0;    \
        va_end(values);                                                                            \
        mode;                                                                                      \
    })

EXPORT int open(const char *file, int oflag, ...)
{
    mode_t given = MODE_AFTER(oflag);
    return made(WITH_DESCRIPTOR(REAL(open)(file, oflag, given), -1));
}
ALIAS(open64, open);

EXPORT int openat(int fd, const char *file, int oflag, ...)
{
    mode_t given = MODE_AFTER(oflag);
    return made(WITH_DESCRIPTOR(REAL(openat)(fd, file, oflag, given), -1));
}
ALIAS(openat64, openat);

EXPORT FILE *fopen(const char *filename, const char *modes)
{
    FILE *stream = WITH_DESCRIPTOR(REAL(fopen)(filename, modes), NULL);
    made(stream ? fileno(stream) : -1);
    return stream;
}
ALIAS(fopen64, fopen);

EXPORT int pipe(int pipedes[2])
{
    return made_two(WITH_DESCRIPTOR(REAL(pipe)(pipedes), -1), pipedes);
}

EXPORT int pipe2(int pipedes[2], int flags)
{
    return made_two(WITH_DESCRIPTOR(REAL(pipe2)(pipedes, flags), -1), pipedes);
}

EXPORT int socketpair(int domain, int type, int protocol, int fds[2])
{
    return made_two(WITH_DESCRIPTOR(REAL(socketpair)(domain, type, protocol, fds), -1), fds);
}

EXPORT int eventfd(unsigned count, int flags)
{
    return made(WITH_DESCRIPTOR(REAL(eventfd)(count, flags), -1));
}
