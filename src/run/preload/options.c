#include "run/preload/options.h"

#include <netinet/tcp.h>

#include "run/preload/sock.h"

/* With any other value than `usual`, each changes what reads, writes or waits do. */
static const struct option {
    int level, name, usual;
} needing_tcp[] = {
    {SOL_SOCKET, SO_RCVLOWAT, 1},      {SOL_SOCKET, SO_TIMESTAMP, 0},
    {SOL_SOCKET, SO_TIMESTAMPNS, 0},   {SOL_SOCKET, SO_TIMESTAMPING, 0},
    {SOL_SOCKET, SO_ZEROCOPY, 0},      {SOL_SOCKET, SO_PEEK_OFF, -1},
    {SOL_SOCKET, SO_ATTACH_FILTER, 0}, {SOL_SOCKET, SO_MAX_PACING_RATE, -1},
    {IPPROTO_TCP, TCP_ULP, 0},         {IPPROTO_TCP, TCP_REPAIR, 0},
    {IPPROTO_TCP, TCP_INQ, 0},
};

bool options_need_tcp(int fd)
{
    for (size_t i = 0; i < VBL_COUNT(needing_tcp); i++) {
        const struct option *option = &needing_tcp[i];
        int value = option->usual;
        /* SO_ATTACH_FILTER takes the size as a count of instructions. */
        if (option->name != SO_ATTACH_FILTER || option->level != SOL_SOCKET)
            getsockopt(fd, option->level, option->name, &value, &(socklen_t){sizeof value});
        if (value != option->usual)
            return true;
    }
    return false;
}

static bool needs_tcp(int level, int name, int value)
{
    for (size_t i = 0; i < VBL_COUNT(needing_tcp); i++)
        if (needing_tcp[i].level == level && needing_tcp[i].name == name)
            return value != needing_tcp[i].usual;
    return level == SOL_SOCKET && name == SO_ATTACH_BPF;
}

/* Returns where a link keeps the program's value, or NULL. */
static int *kept(struct sock *sock, int level, int name)
{
    if (!sock->link.lanes || level != IPPROTO_TCP)
        return NULL;
    return name == TCP_NODELAY ? &sock->link.no_delay : name == TCP_CORK ? &sock->link.cork : NULL;
}

int option_set(int fd, int level, int name, const void *value, socklen_t size)
{
    struct sock *sock = value ? sock_lock(fd) : NULL;
    if (!sock)
        return REAL(setsockopt)(fd, level, name, value, size);
    int number = 0, result = 0;
    memcpy(&number, value, VBL_MIN(size, sizeof number));
    if (needs_tcp(level, name, number))
        sock_demote(sock, WHY_OPTION);
    /* TLS in the kernel would begin after bytes that are its own. */
    if (level == IPPROTO_TCP && name == TCP_ULP && unread_size(sock))
        result = -EBUSY;
    else if (kept(sock, level, name) && size >= sizeof number)
        *kept(sock, level, name) = number != 0;
    else if (REAL(setsockopt)(fd, level, name, value, size))
        result = -errno;
    if (sock->link.lanes && level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE))
        link_measure(sock);
    sock_unlock(sock);
    return (int)as_libc(result);
}

int option_get(int fd, int level, int name, void *value, socklen_t *size)
{
    int result = REAL(getsockopt)(fd, level, name, value, size);
    struct sock *sock = result ? NULL : sock_lock(fd);
    if (!sock)
        return result;
    if (kept(sock, level, name))
        vbl_copy(value, kept(sock, level, name), *size);
    if (level == SOL_SOCKET && name == SO_ERROR && sock->error) {
        vbl_copy(value, &sock->error, *size);
        sock->error = 0;
        sock_settle(sock);
    }
    sock_unlock(sock);
    return result;
}
