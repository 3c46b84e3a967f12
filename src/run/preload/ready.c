/* Whether a socket can be read or written. Nothing here changes its link. */
#include "run/preload/sock.h"

#define READABLE (POLLIN | POLLRDNORM)
#define WRITABLE (POLLOUT | POLLWRNORM)
#define ENDED (POLLRDHUP | POLLHUP | POLLERR)
#define STALLED (10 * VBL_MS)
#define ENOUGH_ROOM (128 * VBL_KIB)   /* A lane counts as writable with so much room. */
#define WORTH_WAITING (256 * VBL_KIB) /* A smaller lane overflows into TCP at once. */

static bool unread_is_waiting(const struct sock *sock)
{
    const struct unread *unread = &sock->unread;
    return unread->bytes && unread->bytes->position != unread->size;
}

bool input_is_waiting(struct sock *sock)
{
    if (!sock_reads_lane(sock))
        return unread_is_waiting(sock) || sock->error;
    struct lane_reader *in = &sock->link.in;
    int got = lane_next(in);
    return got < 0 || (got && in->record.offset <= sock->received && !in->record.has_tail);
}

bool output_may_use_lane(const struct sock *sock)
{
    const struct link *link = &sock->link;
    return link->output == FLOW_OPEN && link->promised == sock->sent && !sock->sending;
}

bool output_is_worth_waiting(struct link *link)
{
    uint64_t released = link->out.ring.at - lane_used(&link->out);
    if (link->capacity < WORTH_WAITING || released < link->out.wrapped_at ||
        (link->out.lane->gate & LANE_SHUT))
        return false;
    uint64_t now = vbl_clock(), progress = released + link->out.lane->taken + 1;
    if (progress != link->progress) {
        link->progress = progress;
        link->progress_at = now;
    }
    return now - link->progress_at < STALLED;
}

bool output_is_full(struct sock *sock)
{
    struct link *link = &sock->link;
    return output_may_use_lane(sock) &&
           vbl_ring_free(&link->out.ring, VBL_RING_SIZE - link->capacity + ENOUGH_ROOM) <
               VBL_RING_SIZE - link->capacity + ENOUGH_ROOM &&
           output_is_worth_waiting(link);
}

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
