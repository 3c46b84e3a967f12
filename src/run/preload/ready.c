/* What poll and epoll say of a socket. */
#include "run/preload/sock.h"

#define READABLE (POLLIN | POLLRDNORM)
#define WRITABLE (POLLOUT | POLLWRNORM)
#define ENDED (POLLRDHUP | POLLHUP | POLLERR)

/* TCP can overtake a relay, and then its news is held back until the relay has caught up. */
static short hold_back(struct sock *sock, short kernel)
{
    struct link *link = &sock->link;
    struct lane_reader *in = &link->in;
    short held = in->lane->gate & LANE_FINISHED ? 0 : ENDED;
    if (held && !lane_next(in) && in->promised <= sock->received)
        held |= READABLE;
    link->is_held = kernel & held;
    return (short)(kernel & ~held);
}

short sock_ready(struct sock *sock, short kernel, short wanted, bool *again)
{
    short ready = kernel;
    if (kernel & ENDED)
        sock->link.checked_at = 0;
    if (sock->link.relayed && sock_reads_lane(sock)) {
        ready = hold_back(sock, kernel);
        /* One sleeper may empty the bell before another has seen it. */
        *again |= sock->link.is_held || sock->sleepers > 1;
    }
    if (input_is_waiting(sock))
        ready |= READABLE;
    if (sock->error && !sock_reads_lane(sock))
        ready |= POLLERR;
    if ((wanted & WRITABLE) && !(kernel & (POLLHUP | POLLERR)) && output_is_full(sock)) {
        ready &= ~WRITABLE;
        *again = true;
    }
    return (short)(ready & (wanted | POLLHUP | POLLERR | POLLNVAL));
}

short sock_kernel(struct sock *sock)
{
    /* Another thread may have read after the edge was reported, and some reads clear errors. */
    bool in_doubt = (sock->kernel & (POLLERR | POLLPRI)) ||
                    ((sock->kernel & (POLLIN | POLLRDHUP)) == POLLIN &&
                     (!sock_reads_lane(sock) || sock->link.in.lane->promised <= sock->received));
    if (sock->kernel_changed || in_doubt) {
        struct pollfd state = {sock->fd, POLLIN | POLLOUT | POLLPRI | POLLRDHUP, 0};
        poll(&state, 1, 0);
        sock->kernel = state.revents;
        sock->kernel_changed = false;
    }
    return (short)(sock->kernel | (sock->kernel & POLLIN ? READABLE : 0) |
                   (sock->kernel & POLLOUT ? WRITABLE : 0));
}
