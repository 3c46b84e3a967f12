/* A link's life. Each direction opens in two steps: the writer starts to promise, and then the
 * reader opens the gate. Before its step, each compares its count of bytes with the kernel's. */
#include <fcntl.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>

#include "run/preload/sock.h"
#include "run/preload/watch.h"

/* Each takes a mapping, of which a process may have 65,530 by default. */
#define MAX_LINKS 16384

/* These are the kernel's numbers, from a header that clashes with the one that has the counts. */
enum { ESTABLISHED = 1, FIN_WAIT1 = 4, FIN_WAIT2 = 5, CLOSE_WAIT = 8 };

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

/* ---- The kernel's counts ---- */

enum count { COUNTED, MOVING, ENDED };

static bool read_info(int fd, struct tcp_info *info)
{
    *info = (struct tcp_info){0};
    return !getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof *info});
}

/* Each count has two parts, and it takes a second look to see that nothing moved in between. */
static enum count count_sent(const struct sock *sock, uint64_t *sent)
{
    struct tcp_info info, again;
    int queued;
    if (!read_info(sock->fd, &info) || ioctl(sock->fd, SIOCOUTQ, &queued) ||
        !read_info(sock->fd, &again) ||
        (again.tcpi_state != ESTABLISHED && again.tcpi_state != CLOSE_WAIT))
        return ENDED;
    /* The dialler's count includes its SYN. */
    *sent = (uint64_t)info.tcpi_bytes_acked + (uint64_t)queued - sock->dialled;
    return info.tcpi_bytes_acked == again.tcpi_bytes_acked ? COUNTED : MOVING;
}

static enum count count_received(const struct sock *sock, uint64_t *received)
{
    struct tcp_info info, again;
    int queued;
    if (!read_info(sock->fd, &info) || ioctl(sock->fd, SIOCINQ, &queued) ||
        !read_info(sock->fd, &again) ||
        (again.tcpi_state != ESTABLISHED && again.tcpi_state != FIN_WAIT1 &&
         again.tcpi_state != FIN_WAIT2))
        return ENDED;
    *received = (uint64_t)info.tcpi_bytes_received - (uint64_t)queued;
    return info.tcpi_bytes_received == again.tcpi_bytes_received ? COUNTED : MOVING;
}

bool link_saw_all_sends(struct sock *sock)
{
    uint64_t sent;
    return sock->sending || count_sent(sock, &sent) != COUNTED || sent == sock->sent;
}

/* ---- Opening ---- */

static void note_promotion(struct sock *sock)
{
    if (sock->link.input != FLOW_OPEN || sock->link.output == FLOW_WAITING)
        return;
    report_say(sock->fd, sock->link.relayed ? "goes through the relay" : "is on shared memory");
    sock->tally.used = sock->tally.promoted = true;
}

static bool agrees(struct sock *sock, uint64_t *ours, uint64_t kernels)
{
    if (sock->miscounted)
        *ours = kernels;
    else if (*ours != kernels)
        sock_demote(sock, WHY_BYPASSED);
    return *ours == kernels;
}

static void open_output(struct sock *sock)
{
    struct link *link = &sock->link;
    uint64_t sent;
    enum count count = count_sent(sock, &sent);
    if (count == ENDED)
        link_end_output(sock);
    if (count != COUNTED || !agrees(sock, &sock->sent, sent))
        return;
    link->output = FLOW_OPEN;
    link->out.lane->promised = link->promised = sent;
    link_ring(sock, atomic_fetch_or(&link->out.lane->gate, LANE_STARTED));
    note_promotion(sock);
}

static void open_input(struct sock *sock)
{
    struct link *link = &sock->link;
    uint64_t received;
    enum count count = count_received(sock, &received);
    if (count == ENDED)
        link_end_input(sock);
    if (count != COUNTED || !agrees(sock, &sock->received, received))
        return;
    link->input = FLOW_OPEN;
    link->in.lane->taken = received;
    link->in.lane->gate |= LANE_OPEN | (sock->sleepers ? LANE_ASLEEP : 0);
    link_ring(sock, LANE_ASLEEP);
    note_promotion(sock);
}

void link_advance(struct sock *sock)
{
    struct link *link = &sock->link;
    if (!link->lanes || (link->input != FLOW_WAITING && link->output != FLOW_WAITING) ||
        !watches_tag(sock))
        return;
    if (link->output == FLOW_WAITING && !sock->sending)
        open_output(sock);
    if (!link->lanes || link->input != FLOW_WAITING)
        return;
    uint64_t gate = link->in.lane->gate;
    if (gate & LANE_FINISHED)
        link_end_input(sock);
    else if ((gate & LANE_STARTED) && !sock->unaware)
        open_input(sock);
}

/* ---- Ending ---- */

static void drop_if_over(struct sock *sock)
{
    struct link *link = &sock->link;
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

bool link_input_has_ended(const struct sock *sock)
{
    return sock->link.in.gate & (LANE_FINISHED | LANE_SHUT);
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
        link->out.lane->gate |= LANE_FINISHED;
        link->in.lane->gate |= LANE_SHUT;
        lanes_unmap(link->lanes);
        link_count--;
        /* This wakes a thread that polls the bell. */
        if (link->bell.fd)
            shutdown(link->bell.fd, SHUT_RDWR);
        own_close(&link->bell);
        swap_option(sock->fd, TCP_NODELAY, link->no_delay);
        swap_option(sock->fd, TCP_CORK, link->cork);
        *link = (struct link){0};
        meet_cancel(sock);
        meet_later(sock);
    }
    sock_settle(sock);
}

/* ---- Sleeping and waking ---- */

void link_ring(struct sock *sock, uint64_t flags)
{
    if (!sock->link.relayed || !(flags & LANE_ASLEEP))
        return;
    sock->link.out.lane->gate &= ~(uint64_t)LANE_ASLEEP;
    /* If the bell is full, it is ringing already. */
    (void)send(sock->link.bell.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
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

void sock_sleep(struct sock *sock)
{
    if (!sock->sleepers++ && sock_reads_lane(sock))
        sock->link.in.lane->gate |= LANE_ASLEEP;
}

void sock_wake(struct sock *sock)
{
    if (!--sock->sleepers && sock_reads_lane(sock))
        sock->link.in.lane->gate &= ~(uint64_t)LANE_ASLEEP;
}
