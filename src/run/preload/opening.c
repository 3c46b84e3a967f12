/* Each direction of a link opens in two steps: the writer starts to promise, and then the reader
 * opens the gate. Before its step, each compares its count of bytes with the kernel's. If they
 * differ, something goes around libc, and the socket stays on TCP. */
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>

#include "run/preload/ps.h"
#include "run/preload/watch.h"

/* These are the kernel's numbers, from a header that clashes with the one that has the counts. */
enum { ESTABLISHED = 1, FIN_WAIT1 = 4, FIN_WAIT2 = 5, CLOSE_WAIT = 8 };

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
    enum count count = sock->sending ? MOVING : count_sent(sock, &sent);
    /* The descriptor may also have been closed unseen, and then no write may go to the peer. */
    if (count == ENDED)
        link_end_output(sock);
    return count != COUNTED || sent == sock->sent;
}

/* ---- Opening ---- */

static void note_promotion(struct sock *sock)
{
    ps_write_path(sock);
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
