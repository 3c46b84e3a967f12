/* Puts a socket's input together: first the unread bytes, then records and TCP's bytes in turn. */
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include "run/preload/sock.h"

/* Replies go in a lane, so TCP would delay its acknowledgements until the writer's window of ten
 * segments had closed. They are asked for after this many. */
#define MAX_UNCONFIRMED 4

static void note_received(struct sock *sock, size_t size)
{
    struct link *link = &sock->link;
    sock->received += size;
    sock->tally.bytes_tcp += size;
    if (!sock_reads_lane(sock)) {
        sock->kernel_changed = true;
        return;
    }
    link->in.lane->taken = sock->received;
    /* More can only come with a new edge. */
    if (sock->received == link->in.lane->promised && !(sock->kernel & POLLRDHUP))
        sock->kernel &= ~POLLIN;
    else
        sock->kernel_changed = true;
    link->unconfirmed += size == 1 ? 1 : MAX_UNCONFIRMED / 2;
    if (link->unconfirmed >= MAX_UNCONFIRMED) {
        link->unconfirmed = 0;
        /* An even value sends one acknowledgement, and leaves the later ones delayed. */
        setsockopt(sock->fd, IPPROTO_TCP, TCP_QUICKACK, &(int){2}, sizeof(int));
    }
}

/* Returns how many bytes, 0 at the end or after an error, or -EAGAIN. */
static ssize_t take_tcp(struct sock *sock, struct vbl_gather *to, size_t size, int flags)
{
    struct iovec parts[SLICE_PARTS];
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = slice(*to, size, parts)};
    flags |= MSG_DONTWAIT;
    ssize_t got = message.msg_iovlen == 1 ? recv(sock->fd, parts->iov_base, parts->iov_len, flags)
                                          : recvmsg(sock->fd, &message, flags);
    if (got < 0 && errno == EAGAIN) {
        sock->kernel &= ~POLLIN;
        return -EAGAIN;
    }
    if (got <= 0) {
        sock->error = got < 0 ? errno : sock->error;
        sock->link.checked_at = 0;
        sock_settle(sock);
        return 0;
    }
    vbl_gather_skip(to, (size_t)got);
    if (!(flags & MSG_PEEK))
        note_received(sock, (size_t)got);
    return got;
}

static void copy(struct vbl_gather *to, struct vbl_span *from, int flags)
{
    size_t size = VBL_MIN(to->left, from->size);
    if (flags & MSG_TRUNC)
        vbl_gather_skip(to, size);
    else
        vbl_gather_fill(to, from->data, size);
    vbl_span_skip(from, size);
}

enum step { STEP_ON, STEP_STOP, STEP_OVER, STEP_DAMAGED, STEP_PEEKS_FAR };

/* `*at` is the TCP offset that has been reached. */
static enum step take_step(struct sock *sock, struct lane_reader *in, uint64_t *at,
                           struct vbl_gather *to, int flags)
{
    int got = lane_next(in);
    struct lane_record *record = &in->record;
    if (got < 0 || (got && record->offset < *at) || !(in->gate & LANE_STARTED))
        return STEP_DAMAGED;
    if (!got && (in->gate & (LANE_FINISHED | LANE_SHUT)))
        return STEP_OVER;
    uint64_t until = got ? record->offset : in->promised;
    if (!got && until <= *at)
        return STEP_STOP;
    /* A write must not appear without its last byte to a reader that has room for all of it. */
    bool takes_tail = until == *at && record->has_tail && to->left > record->bytes.size;
    if ((until > *at || takes_tail) && *at != sock->received)
        return STEP_PEEKS_FAR;
    if (until > *at) {
        ssize_t size = take_tcp(sock, to, until - *at, flags);
        *at += (uint64_t)VBL_MAX(size, 0);
        return !size && got ? STEP_DAMAGED : *at == until ? STEP_ON : STEP_STOP;
    }
    uint8_t byte;
    struct vbl_gather one = vbl_gather_start(&(struct iovec){&byte, 1}, 1);
    ssize_t tail = takes_tail ? take_tcp(sock, &one, 1, flags & MSG_PEEK) : 0;
    if (tail < 0)
        return STEP_STOP;
    size_t before = to->left;
    copy(to, &record->bytes, flags);
    if (!(flags & MSG_PEEK))
        sock->tally.bytes_fast += before - to->left;
    copy(to, &(struct vbl_span){&byte, (size_t)tail}, flags);
    *at += (uint64_t)tail;
    in->holds = record->bytes.size != 0;
    return STEP_ON;
}

static enum step take_lane(struct sock *sock, struct lane_reader *in, struct vbl_gather *to,
                           int flags)
{
    uint64_t at = sock->received;
    enum step step = STEP_ON;
    while (to->left && step == STEP_ON) {
        step = take_step(sock, in, &at, to, flags);
        /* Releasing as it goes lets both ends copy at once. */
        if (step == STEP_ON && !(flags & MSG_PEEK))
            lane_release(in);
    }
    return step == STEP_OVER && at != sock->received ? STEP_PEEKS_FAR : step;
}

void input_take_lane(struct sock *sock, struct vbl_gather *to, int flags)
{
    enum step step = take_lane(sock, &sock->link.in, to, flags);
    if (step == STEP_DAMAGED)
        sock_reset(sock);
    else if (step == STEP_OVER)
        link_end_input(sock);
}

/* The kernel cannot peek from an offset, so a second piece of TCP takes the unread bytes. */
static void peek_lane(struct sock *sock, struct vbl_gather *to, int flags)
{
    struct lane_reader ahead = sock->link.in;
    struct vbl_gather start = *to;
    enum step step = take_lane(sock, &ahead, to, flags);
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
        input_take_lane(sock, to, flags);
    return to->left && !sock_reads_lane(sock) && !sock->error &&
           !take_tcp(sock, to, SIZE_MAX, flags);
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
    ssize_t got = take_tcp(sock, &one, 1, MSG_PEEK);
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

bool input_is_waiting(struct sock *sock)
{
    if (!sock_reads_lane(sock))
        return unread_is_waiting(sock) || sock->error;
    struct lane_reader *in = &sock->link.in;
    int got = lane_next(in);
    return got < 0 || (got && in->record.offset <= sock->received && !in->record.has_tail);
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
