/* The monitor detects a dead host by keepalive while the socket is idle, and otherwise by the age
 * of the last acknowledgement. TCP_USER_TIMEOUT would kill a live peer that has a zero window.
 *
 * Before Linux 6.15, probes of a zero window become as rare as one in two minutes. A loss during
 * a long stall is then noticed only after two of them. */
#include <linux/tcp.h>

#include "path/tcp/tcp.h"

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 added it. */
#endif

#define MAX_PROBES 127 /* The kernel allows no more. */

void vbl_tcp_monitor_later(struct vbl_tcp *tcp)
{
    vbl_alarm_in(tcp->path.loop, &tcp->monitor,
                 VBL_MIN(vbl_ms(tcp->liveness_ms) / 8, 500 * VBL_MS));
}

/* Returns whether a live host would have answered by now. The kernel probes a zero window ever more
 * rarely, so there an old acknowledgement means nothing until probes have gone unanswered. */
static bool is_waiting(const struct tcp_info *info)
{
    if (info->tcpi_snd_wnd >= info->tcpi_snd_mss)
        return info->tcpi_unacked || info->tcpi_probes;
    return info->tcpi_probes >= 2 ||
           (info->tcpi_unacked && info->tcpi_last_data_sent < info->tcpi_last_ack_recv);
}

static void check(struct vbl_alarm *alarm)
{
    struct vbl_tcp *tcp = CONTAINER_OF(alarm, struct vbl_tcp, monitor);
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    if (getsockopt(tcp->io.fd, IPPROTO_TCP, TCP_INFO, &info, &size))
        return;
    /* It takes two checks with no answer between them, because the segment or probe may have left
     * just now. If the process has stood still, they are far apart. */
    bool waiting = is_waiting(&info);
    uint64_t now = vbl_clock(), silence = info.tcpi_last_ack_recv * VBL_MS;
    if (waiting && tcp->waiting_at &&
        silence >= VBL_MAX(vbl_ms(tcp->liveness_ms), now - tcp->waiting_at))
        vbl_path_fail_errno(&tcp->path, ETIMEDOUT);
    else if (info.tcpi_unacked || info.tcpi_notsent_bytes)
        vbl_tcp_monitor_later(tcp);
    tcp->waiting_at = waiting ? now : 0;
}

void vbl_tcp_keep_alive(int fd, int liveness_ms)
{
    /* The kernel counts whole seconds, up to 32767 for each wait. */
    int seconds = VBL_MIN((liveness_ms - 1) / 1000 + 1, 60000);
    int idle = VBL_MAX(seconds / 2, 1), interval = VBL_MAX(seconds / 10, 1);
    vbl_set_socket_int(fd, IPPROTO_TCP, TCP_KEEPIDLE, idle);
    vbl_set_socket_int(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
    vbl_set_socket_int(fd, IPPROTO_TCP, TCP_KEEPCNT, VBL_MAX((seconds - idle) / interval, 1));
    vbl_set_socket_int(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    /* A kernel that has this option also probes a zero window at this pace. */
    vbl_set_socket_int(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, VBL_MIN(idle, 120) * 1000);
}

void vbl_tcp_monitor(struct vbl_path *path, int liveness_ms)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    tcp->monitor.fire = check;
    tcp->liveness_ms = liveness_ms;
    tcp->waiting_at = 0;
    vbl_tcp_keep_alive(tcp->io.fd, liveness_ms);
    /* A host's probes to itself are lost only when thousands at once overflow its receive queue,
     * and a peer that has gone is found by the reset that answers one. */
    if (vbl_ip_same_host(&path->local, &path->peer))
        vbl_set_socket_int(tcp->io.fd, IPPROTO_TCP, TCP_KEEPCNT, MAX_PROBES);
    vbl_tcp_monitor_later(tcp);
}
