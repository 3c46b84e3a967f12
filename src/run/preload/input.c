/* Puts a socket's input together: the unread bytes or a lane, and then TCP. */
#include <sys/ioctl.h>

#include "run/preload/sock.h"

/* The kernel cannot peek from an offset, so a second piece of TCP takes the unread bytes. */
static void peek_lane(struct sock *sock, struct vbl_gather *to, int flags)
{
    struct lane_reader ahead = sock->link.in;
    struct vbl_gather start = *to;
    enum step step = merge(sock, &ahead, to, flags);
    if (step == STEP_DAMAGED) {
        sock_reset(sock);
    } else if (step == STEP_OVER && to->left == start.left) {
        link_end_input(sock);
    } else if (step == STEP_OVER || step == STEP_PEEKS_FAR) {
        *to = start;
        sock_demote(sock, WHY_PEEK);
        unread_take(sock, to, flags);
    }
}

bool input_take(struct sock *sock, struct vbl_gather *to, int flags)
{
    if (sock->unread.bytes)
        unread_take(sock, to, flags);
    else if (sock_reads_lane(sock) && (flags & MSG_PEEK))
        peek_lane(sock, to, flags);
    else if (sock_reads_lane(sock))
        merge_take(sock, to, flags);
    return to->left && !sock_reads_lane(sock) && !sock->error &&
           !merge_tcp(sock, to, SIZE_MAX, flags);
}

static bool lane_has_news(struct sock *sock)
{
    struct lane_reader *in = &sock->link.in;
    return lane_next(in) || link_input_has_ended(sock) || in->promised > sock->received;
}

bool input_probe(struct sock *sock)
{
    struct link *link = &sock->link;
    link_hear_bell(sock);
    if (!sock_reads_lane(sock))
        return sock->error || sock->unread.bytes;
    struct vbl_gather one = vbl_gather_start(&(struct iovec){&(char){0}, 1}, 1);
    ssize_t got = merge_tcp(sock, &one, 1, MSG_PEEK);
    link->is_held = false;
    if (got < 0)
        return false;
    if (got ? lane_has_news(sock) : lane_next(&link->in) || link_input_has_ended(sock))
        return true;
    if (link->relayed) {
        link->is_held = true;
        return false;
    }
    /* The writer has died, or has sent without our knowledge. Had it died with its input in TCP,
     * the kernel would have sent a reset. */
    if (!got && !sock->error && link->output != FLOW_WAITING && lane_used(&link->out))
        sock->error = ECONNRESET;
    if (link_shut_input(sock))
        sock_reset(sock);
    else
        sock_demote(sock, got ? WHY_BYPASSED : WHY_PEER_LEFT);
    return true;
}

int input_size(struct sock *sock)
{
    int queued = 0;
    ioctl(sock->fd, FIONREAD, &queued);
    uint64_t end = sock->received + (uint64_t)queued, size = unread_size(sock);
    struct lane_reader ahead = sock->link.in;
    for (; sock_reads_lane(sock) && lane_next(&ahead) > 0; ahead.holds = false) {
        if (ahead.record.offset + ahead.record.has_tail > end || size > VBL_RING_SIZE)
            break;
        size += ahead.record.bytes.size;
    }
    if (sock->link.relayed && sock_reads_lane(sock) && !ahead.holds &&
        !(ahead.gate & LANE_FINISHED))
        end = VBL_MAX(VBL_MIN(end, ahead.promised), sock->received);
    return (int)VBL_MIN(size + end - sock->received, INT_MAX);
}
