/* Takes a lane's records and TCP's bytes in turn, as the records' offsets say. */
#include <netinet/tcp.h>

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
    /* While the writer promises each byte, more can only come with a new edge. */
    if (sock->received == link->in.lane->promised && !(sock->kernel & POLLRDHUP) &&
        !(link->in.lane->gate & (LANE_FINISHED | LANE_SHUT)) && !link->relayed)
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

ssize_t merge_tcp(struct sock *sock, struct vbl_gather *to, size_t size, int flags)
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
        ssize_t size = merge_tcp(sock, to, until - *at, flags);
        *at += (uint64_t)VBL_MAX(size, 0);
        return !size && got ? STEP_DAMAGED : *at == until ? STEP_ON : STEP_STOP;
    }
    uint8_t byte;
    struct vbl_gather one = vbl_gather_start(&(struct iovec){&byte, 1}, 1);
    ssize_t tail = takes_tail ? merge_tcp(sock, &one, 1, flags & MSG_PEEK) : 0;
    if (tail < 0)
        return STEP_STOP;
    size_t before = to->left;
    copy(to, &record->bytes, flags);
    if (!(flags & MSG_PEEK)) {
        sock->tally.bytes_fast += before - to->left;
        sock->link.taken += before - to->left;
    }
    copy(to, &(struct vbl_span){&byte, (size_t)tail}, flags);
    *at += (uint64_t)tail;
    in->holds = record->bytes.size != 0;
    return STEP_ON;
}

enum step merge(struct sock *sock, struct lane_reader *in, struct vbl_gather *to, int flags)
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

void merge_take(struct sock *sock, struct vbl_gather *to, int flags)
{
    enum step step = merge(sock, &sock->link.in, to, flags);
    if (step == STEP_DAMAGED)
        sock_reset(sock);
    else if (step == STEP_OVER)
        link_end_input(sock);
}
