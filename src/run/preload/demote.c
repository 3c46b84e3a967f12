/* The way back to TCP. A link ends when its reader shuts the gate, which needs nothing of the
 * writer. The records that are left, and TCP's bytes between them, become the unread bytes. */
#include "run/preload/sock.h"

/* Its TCP bytes have been sent, and a relay may be moving to another path. */
#define PATIENCE (2000 * VBL_MS)
#define RELAY_PATIENCE (30000 * VBL_MS)
/* No one wait counts for more, because this process may have been stopped meanwhile. */
#define LONGEST_WAIT (10 * VBL_MS)

/* Reading on would take TCP's bytes after the last record, and so a sleeping thread's tail. */
static size_t next_size(const struct sock *sock)
{
    const struct lane_record *record = &sock->link.in.record;
    return record->offset > sock->received ? record->offset - sock->received : record->bytes.size;
}

static void gather(struct sock *sock)
{
    struct link *link = &sock->link;
    struct unread gathered = {.socket = unread_inode(sock->fd)};
    uint64_t patience = link->relayed ? RELAY_PATIENCE : PATIENCE, waited = 0, then = vbl_clock();
    bool failed = false;
    for (int got; !failed && sock_reads_lane(sock) &&
                  ((got = lane_next(&link->in)) || !link_input_has_ended(sock));) {
        if ((failed = got < 0 || (gathered.size == gathered.room && !unread_grow(&gathered))))
            break;
        size_t size = got ? VBL_MIN(next_size(sock), gathered.room - gathered.size) : 0;
        struct iovec part = {gathered.bytes->data + gathered.size, size};
        struct vbl_gather to = vbl_gather_start(&part, 1);
        if (size)
            merge_take(sock, &to, 0);
        else
            link->in.holds = false;
        gathered.size += size - to.left;
        if (got && (!size || to.left < size))
            continue;
        struct pollfd fds[] = {{got ? sock->fd : -1, POLLIN, 0},
                               {link->relayed && !got ? link->bell.fd : -1, 0, 0}};
        ppoll(fds, VBL_COUNT(fds), &(struct timespec){.tv_nsec = 50 * VBL_US}, NULL);
        uint64_t now = vbl_clock();
        waited += VBL_MIN(now - then, LONGEST_WAIT);
        then = now;
        failed = waited > patience ||
                 (fds[1].revents && !(link->in.lane->gate & LANE_FINISHED)) /* The relay died. */;
    }
    sock->unread = gathered;
    if (failed)
        sock_reset(sock);
    else if (!gathered.size)
        unread_drop(sock);
}

void sock_demote(struct sock *sock, enum why why)
{
    sock_note_why(sock, why);
    meet_cancel(sock);
    if (sock->link.lanes && link_shut_input(sock))
        gather(sock);
    link_drop(sock);
}

void fd_demote(int fd, enum why why)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return;
    sock_demote(sock, why);
    sock_unlock(sock);
}

void link_hear_bell(struct sock *sock)
{
    struct link *link = &sock->link;
    ssize_t got = 1;
    for (int i = 0; link->relayed && got > 0 && i < 1000; i++)
        got = recv(link->bell.fd, &(char){0}, 1, MSG_DONTWAIT);
    if (got > 0 || (got < 0 && errno == EAGAIN))
        return;
    /* A relay ends both lanes before it hangs up, unless it has lost bytes or has died. */
    if ((link->input == FLOW_OPEN && !(link->in.lane->gate & LANE_FINISHED)) ||
        (link->out.records && !(link->out.lane->gate & LANE_SHUT)))
        sock_reset(sock);
    else
        sock_demote(sock, WHY_PEER_LEFT);
}
