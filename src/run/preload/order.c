/* The kernel reports an epoll's sockets in the order in which they became ready. Programs count on
 * that when a client writes to one connection and then to another.
 *
 * So each lane has the time of its last write. A socket on TCP has none, and takes its place at
 * ORDER_OF_TCP. Lanes come after that, until their writer goes on to write to such a socket. */
#include "run/preload/sock.h"

static THREAD_LOCAL struct {
    int fds[4];
    unsigned count;
} recent;

void order_note_lane_write(struct sock *sock)
{
    atomic_store_explicit(&sock->link.out.lane->written_at, ORDER_OF_TCP + vbl_clock(),
                          memory_order_relaxed);
    recent.fds[recent.count++ % VBL_COUNT(recent.fds)] = sock->fd;
}

void order_before_write(int fd)
{
    const struct sock *next = recent.count && !inside() ? table_get(fd, TABLE_SOCKET) : NULL;
    if (!next || __atomic_load_n(&next->link.output, __ATOMIC_RELAXED) == FLOW_OPEN)
        return;
    for (size_t i = 0; i < VBL_MIN(recent.count, VBL_COUNT(recent.fds)); i++) {
        struct sock *sock = sock_lock(recent.fds[i]);
        if (sock && sock->link.lanes)
            sock->link.out.lane->written_at &= ORDER_OF_TCP - 1;
        if (sock)
            sock_unlock(sock);
    }
    recent.count = 0;
}

uint64_t order_of(const struct sock *sock)
{
    return sock_reads_lane(sock) ? sock->link.in.lane->written_at : ORDER_OF_TCP;
}
