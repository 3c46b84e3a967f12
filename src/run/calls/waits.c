/* poll, select and epoll. */
#include "run/calls/calls.h"

#include "run/preload/poll.h"
#include "run/preload/spin.h"
#include "run/preload/watch.h"

static uint64_t from_ms(int timeout)
{
    return timeout < 0 ? VBL_NEVER : vbl_ms(timeout);
}

static bool is_valid(const struct timespec *time)
{
    return !time || (time->tv_sec >= 0 && time->tv_nsec >= 0 && time->tv_nsec < 1000000000);
}

static uint64_t deadline_of(const struct timespec *time)
{
    return time ? deadline_after(from_timespec(time)) : VBL_NEVER;
}

EXPORT int poll(struct pollfd *fds, nfds_t nfds, int timeout)
{
    if (poll_is_plain(fds, nfds))
        return REAL(poll)(fds, nfds, timeout);
    return (int)as_libc(poll_await(fds, nfds, deadline_after(from_ms(timeout)), NULL));
}

EXPORT int ppoll(struct pollfd *fds, nfds_t nfds, const struct timespec *timeout,
                 const sigset_t *ss)
{
    if (poll_is_plain(fds, nfds) || !is_valid(timeout))
        return REAL(ppoll)(fds, nfds, timeout, ss);
    return (int)as_libc(poll_await(fds, nfds, deadline_of(timeout), ss));
}

EXPORT int checked_poll(struct pollfd *fds, nfds_t count, int timeout,
                        size_t room) __asm__("__poll_chk");
int checked_poll(struct pollfd *fds, nfds_t count, int timeout, size_t room)
{
    if (room / sizeof *fds < count)
        overflow();
    return poll(fds, count, timeout);
}

EXPORT int checked_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                         const sigset_t *mask, size_t room) __asm__("__ppoll_chk");
int checked_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                  const sigset_t *mask, size_t room)
{
    if (room / sizeof *fds < count)
        overflow();
    return ppoll(fds, count, timeout, mask);
}

EXPORT int select(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds,
                  struct timeval *timeout)
{
    fd_set *sets[] = {readfds, writefds, exceptfds};
    if (select_is_plain(nfds, sets) || (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0)))
        return REAL(select)(nfds, readfds, writefds, exceptfds, timeout);
    uint64_t deadline =
        timeout ? deadline_of(&(struct timespec){timeout->tv_sec, timeout->tv_usec * 1000})
                : VBL_NEVER;
    int result = select_await(nfds, sets, deadline, NULL);
    if (timeout && deadline != VBL_NEVER) {
        struct timespec left = as_timespec(time_until(deadline));
        *timeout = (struct timeval){left.tv_sec, left.tv_nsec / 1000};
    }
    return (int)as_libc(result);
}

EXPORT int pselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds,
                   const struct timespec *timeout, const sigset_t *sigmask)
{
    fd_set *sets[] = {readfds, writefds, exceptfds};
    if (select_is_plain(nfds, sets) || !is_valid(timeout))
        return REAL(pselect)(nfds, readfds, writefds, exceptfds, timeout, sigmask);
    return (int)as_libc(select_await(nfds, sets, deadline_of(timeout), sigmask));
}

static int opened(int fd)
{
    made(fd);
    if (!inside() && !is_filtered)
        epoll_opened(fd);
    return fd;
}

EXPORT int epoll_create(int size)
{
    return opened(WITH_DESCRIPTOR(REAL(epoll_create)(size), -1));
}

EXPORT int epoll_create1(int flags)
{
    return opened(WITH_DESCRIPTOR(REAL(epoll_create1)(flags), -1));
}

EXPORT int epoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
    bool is_valid = op == EPOLL_CTL_DEL || (event && (op == EPOLL_CTL_ADD || op == EPOLL_CTL_MOD));
    struct sock *sock = is_valid ? sock_lock(fd) : NULL;
    struct epoll *epoll = table_get(epfd, TABLE_EPOLL);
    if (!sock) {
        int result = REAL(epoll_ctl)(epfd, op, fd, event);
        if (!result && op == EPOLL_CTL_ADD && !inside())
            epoll_nest(fd);
        return result;
    }
    int result = epoll ? watches_control(sock, epoll, op, fd, event)
                 : REAL(epoll_ctl)(epfd, op, fd, event) ? -errno
                                                        : 0;
    if (!epoll && !result)
        sock_demote(sock, WHY_EPOLL);
    else if (sock->link.input == FLOW_WAITING)
        link_advance(sock);
    sock_unlock(sock);
    return (int)as_libc(result);
}

EXPORT int epoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
    if (!table_get(epfd, TABLE_EPOLL))
        return REAL(epoll_wait)(epfd, events, maxevents, timeout);
    return (int)as_libc(epoll_await(epfd, events, maxevents, from_ms(timeout), false, NULL));
}

EXPORT int epoll_pwait(int epfd, struct epoll_event *events, int maxevents, int timeout,
                       const sigset_t *ss)
{
    return (int)as_libc(epoll_await(epfd, events, maxevents, from_ms(timeout), false, ss));
}

EXPORT int epoll_pwait2(int epfd, struct epoll_event *events, int maxevents,
                        const struct timespec *timeout, const sigset_t *ss)
{
    if (!is_valid(timeout))
        return REAL(epoll_pwait2)(epfd, events, maxevents, timeout, ss);
    return (int)as_libc(epoll_await(epfd, events, maxevents,
                                    timeout ? from_timespec(timeout) : VBL_NEVER, true, ss));
}
