/* The kernel reports an epoll's sockets in the order in which they became ready. Programs count on
 * that when a client writes to one connection and then to another.
 *
 * So each lane has the time of its last write. Sockets on TCP have none, and keep the kernel's
 * order from ORDER_OF_TCP on. Lanes come after them, until their writer goes on to write to such a
 * socket. Both ends count a socket as on TCP while its lane is opening, and once it has ended. */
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

static bool writes_lane(const struct link *link)
{
    return link->output == FLOW_OPEN &&
           (link->out.lane->gate & (LANE_OPEN | LANE_SHUT)) == LANE_OPEN;
}

bool order_before_write(struct sock *next)
{
    if (!recent.count || writes_lane(&next->link))
        return true;
    unsigned generation = next->generation;
    sock_unlock(next);
    for (size_t i = 0; i < VBL_MIN(recent.count, VBL_COUNT(recent.fds)); i++) {
        struct sock *sock = sock_lock(recent.fds[i]);
        if (sock && sock->link.lanes)
            sock->link.out.lane->written_at &= ORDER_OF_TCP - 1;
        if (sock)
            sock_unlock(sock);
    }
    recent.count = 0;
    return sock_relock(next, generation);
}

uint64_t order_of(struct sock *sock)
{
    struct lane_reader *in = &sock->link.in;
    if (!sock_reads_lane(sock) || ((in->lane->gate & LANE_FINISHED) && !lane_next(in)))
        return 0;
    return in->lane->written_at;
}
