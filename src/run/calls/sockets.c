/* Making, connecting and setting up sockets. */
#include "run/calls/calls.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "run/preload/options.h"

static void track(int fd, int flags, bool is_accepted)
{
    struct sock *sock = sock_open(fd);
    if (!sock)
        return;
    sock->nonblocking = flags & SOCK_NONBLOCK;
    sock->dialled = !is_accepted;
    sock->tally.used = is_accepted;
    if (is_accepted && settings.promotion && !sock->barred)
        meet_on_call(sock);
    sock_unlock(sock);
}

EXPORT int socket(int domain, int type, int protocol)
{
    int fd = WITH_DESCRIPTOR(REAL(socket)(domain, type, protocol), -1);
    made(fd);
    if (fd >= 0 && !inside() && !is_filtered && (domain == AF_INET || domain == AF_INET6) &&
        (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
        (!protocol || protocol == IPPROTO_TCP))
        track(fd, type, false);
    return fd;
}

EXPORT int listen(int fd, int n)
{
    int result = REAL(listen)(fd, n);
    const struct sock *sock = result ? NULL : table_get(fd, TABLE_SOCKET);
    for (int twin; sock && sock->fd_count > 1 && (twin = table_twin(fd)) >= 0 && !inside();)
        forget(twin);
    if (sock)
        forget(fd);
    return result;
}

static int accepted(int fd, int flags)
{
    int protocol = 0;
    if (made(fd) < 0 || inside() || is_filtered)
        return fd;
    REAL(getsockopt)(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
    if (protocol == IPPROTO_TCP)
        track(fd, flags, true);
    if (chores_due[CHORE_MEET] != VBL_NEVER)
        chores_run();
    return fd;
}

EXPORT int accept4(int fd, __SOCKADDR_ARG addr, socklen_t *addr_len, int flags)
{
    return accepted(WITH_DESCRIPTOR(REAL(accept4)(fd, addr, addr_len, flags), -1), flags);
}

EXPORT int accept(int fd, __SOCKADDR_ARG addr, socklen_t *addr_len)
{
    return accepted(WITH_DESCRIPTOR(REAL(accept)(fd, addr, addr_len), -1), 0);
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG addr, socklen_t len)
{
    const struct sockaddr *address = addr.__sockaddr__;
    struct sock *sock;
    if (address && len >= sizeof address->sa_family && (sock = sock_lock(fd))) {
        /* That throws the connection away, with its input. */
        if (address->sa_family == AF_UNSPEC) {
            sock_demote(sock, WHY_CALL);
            unread_drop(sock);
        }
        sock_unlock(sock);
    }
    int result = REAL(connect)(fd, addr, len);
    if ((result && errno != EINPROGRESS) || !(sock = sock_lock(fd)))
        return result;
    sock->tally.used |= !result;
    if (settings.promotion && !sock->barred && !sock->calls)
        meet_on_call(sock);
    sock_unlock(sock);
    return result;
}

EXPORT int shutdown(int fd, int how)
{
    struct sock *sock = how >= SHUT_RD && how <= SHUT_RDWR ? sock_lock(fd) : NULL;
    if (!sock)
        return REAL(shutdown)(fd, how);
    /* The peer must learn that no record follows before TCP tells it of the end. */
    if (how != SHUT_WR && (sock->link.lanes || sock->meeting.step))
        sock_demote(sock, WHY_CALL);
    else if (sock->link.lanes)
        link_end_output(sock);
    int result = REAL(shutdown)(fd, how) ? -errno : 0;
    sock->kernel_changed = true;
    if (how != SHUT_WR)
        sock->next_call = UINT64_MAX;
    sock_unlock(sock);
    return (int)as_libc(result);
}

EXPORT int setsockopt(int fd, int level, int optname, const void *optval, socklen_t optlen)
{
    return option_set(fd, level, optname, optval, optlen);
}

EXPORT int getsockopt(int fd, int level, int optname, void *optval, socklen_t *optlen)
{
    return option_get(fd, level, optname, optval, optlen);
}

static void after_ioctl(struct sock *sock, unsigned long request, int *value)
{
    if (request == FIONBIO)
        sock->nonblocking = *value;
    else if (request == FIOASYNC && *value)
        sock_demote(sock, WHY_OPTION);
    else if (request == FIONREAD && sock->active)
        *value = input_size(sock);
    else if (request == SIOCATMARK && sock->active &&
             (input_is_waiting(sock) || sock->link.in.holds))
        *value = 0;
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
    va_list values;
    va_start(values, request);
    void *value = va_arg(values, void *);
    va_end(values);
    int result = REAL(ioctl)(fd, request, value);
    struct sock *sock = result ? NULL : sock_lock(fd);
    if (sock) {
        after_ioctl(sock, (uint32_t)request, value);
        sock_unlock(sock);
    }
    return result;
}

EXPORT int sockatmark(int fd)
{
    int answer;
    return ioctl(fd, SIOCATMARK, &answer) ? -1 : answer;
}
