/* Making and ending a link. A link turns TCP_NODELAY on and TCP_CORK off, so that a tail leaves at
 * once, and keeps the program's values for it. */
#include <fcntl.h>
#include <netinet/tcp.h>

#include "run/preload/ps.h"

/* Each takes a mapping, of which a process may have 65,530 by default. */
#define MAX_LINKS 16384

static _Atomic unsigned link_count;

static int swap_option(int fd, int name, int value)
{
    int old = 0;
    getsockopt(fd, IPPROTO_TCP, name, &old, &(socklen_t){sizeof old});
    if (old != value)
        setsockopt(fd, IPPROTO_TCP, name, &value, sizeof value);
    return old;
}

bool link_attach(struct sock *sock, int memory, bool relayed)
{
    struct link *link = &sock->link;
    if (link_count >= MAX_LINKS ||
        !(link->lanes = lanes_map(memory, sock->dialled, &link->out, &link->in)))
        return false;
    link_count++;
    link->relayed = relayed;
    link->no_delay = swap_option(sock->fd, TCP_NODELAY, 1);
    link->cork = swap_option(sock->fd, TCP_CORK, 0);
    link->budget = INT64_MAX;
    if (settings.promotion == PROMOTE_RANDOM)
        link->budget = (int64_t)(meet_random() % ((uint64_t)64 << meet_random() % 17));
    sock->nonblocking = fcntl(sock->fd, F_GETFL) & O_NONBLOCK;
    link_measure(sock);
    sock_settle(sock);
    return true;
}

void link_measure(struct sock *sock)
{
    int size = 0;
    getsockopt(sock->fd, SOL_SOCKET, SO_SNDBUF, &size, &(socklen_t){sizeof size});
    sock->link.capacity = VBL_MIN((size_t)size, VBL_RING_SIZE);
}

static void drop_if_over(struct sock *sock)
{
    struct link *link = &sock->link;
    ps_write_path(sock);
    if (link->input != FLOW_OVER ||
        (link->output != FLOW_OVER && !(link->out.lane->gate & LANE_SHUT)))
        return;
    if (!sock->barred)
        sock->tally.why = WHY_PEER_LEFT;
    link_drop(sock);
}

void link_end_output(struct sock *sock)
{
    sock->link.output = FLOW_OVER;
    link_ring(sock, atomic_fetch_or(&sock->link.out.lane->gate, LANE_FINISHED));
    drop_if_over(sock);
}

void link_end_input(struct sock *sock)
{
    sock->link.input = FLOW_OVER;
    sock->link.in.lane->gate |= LANE_SHUT;
    sock->kernel_changed = true;
    drop_if_over(sock);
}

bool link_shut_input(struct sock *sock)
{
    struct link *link = &sock->link;
    if (link->input != FLOW_OPEN)
        return false;
    link->in.lane->gate |= link->relayed ? LANE_LEAVING : LANE_SHUT;
    link_ring(sock, LANE_ASLEEP);
    return lane_next(&link->in) || !link_input_has_ended(sock);
}

void link_drop(struct sock *sock)
{
    struct link *link = &sock->link;
    if (link->lanes) {
        lanes_leave(link->lanes, &link->out, &link->in);
        link_count--;
        /* This wakes a thread that polls the bell. */
        if (link->bell.fd)
            shutdown(link->bell.fd, SHUT_RDWR);
        own_close(&link->bell);
        swap_option(sock->fd, TCP_NODELAY, link->no_delay);
        swap_option(sock->fd, TCP_CORK, link->cork);
        sock->must_push = !link->no_delay;
        *link = (struct link){0};
        meet_cancel(sock);
        meet_later(sock);
        ps_write_path(sock);
    }
    sock_settle(sock);
}

/* Answers in a lane carry no acknowledgement, so the last tail may still lack one. Nagle's
 * algorithm would then hold the first write after the link for 40 ms. */
void link_push(struct sock *sock)
{
    sock->must_push = false;
    int cork = 0;
    getsockopt(sock->fd, IPPROTO_TCP, TCP_CORK, &cork, &(socklen_t){sizeof cork});
    if (!cork && !swap_option(sock->fd, TCP_NODELAY, 1))
        swap_option(sock->fd, TCP_NODELAY, 0);
}

void link_ring(struct sock *sock, uint64_t flags)
{
    if (!sock->link.relayed || !(flags & LANE_ASLEEP))
        return;
    sock->link.out.lane->gate &= ~(uint64_t)LANE_ASLEEP;
    /* If the bell is full, it is ringing already. */
    (void)send(sock->link.bell.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}
