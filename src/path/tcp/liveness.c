#include "path/tcp/liveness.h"

#include <linux/tcp.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 added it. */
#endif

#define MAX_PROBES 127 /* The kernel allows no more. */

void vbl_tcp_monitor_later(struct vbl_tcp_monitor *self)
{
    vbl_alarm_in(self->path->loop, &self->alarm,
                 VBL_MIN(vbl_ms(self->liveness_ms) / 8, 500 * VBL_MS));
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
    struct vbl_tcp_monitor *self = CONTAINER_OF(alarm, struct vbl_tcp_monitor, alarm);
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    if (getsockopt(self->fd, IPPROTO_TCP, TCP_INFO, &info, &size))
        return;
    /* It takes two checks in a row, because the segment or probe may have left just now. */
    bool waiting = is_waiting(&info);
    if (waiting && self->was_waiting && info.tcpi_last_ack_recv >= (unsigned)self->liveness_ms)
        vbl_path_fail_errno(self->path, ETIMEDOUT);
    else if (info.tcpi_unacked || info.tcpi_notsent_bytes)
        vbl_tcp_monitor_later(self);
    self->was_waiting = waiting;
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

void vbl_tcp_monitor_start(struct vbl_tcp_monitor *self, struct vbl_path *path, int fd,
                           int liveness_ms)
{
    *self = (struct vbl_tcp_monitor){
        .alarm.fire = check, .path = path, .fd = fd, .liveness_ms = liveness_ms};
    vbl_tcp_keep_alive(fd, liveness_ms);
    /* A host's probes to itself are lost only when thousands at once overflow its receive queue,
     * and a peer that has gone is found by the reset that answers one. */
    if (vbl_ip_same_host(&path->local, &path->peer))
        vbl_set_socket_int(fd, IPPROTO_TCP, TCP_KEEPCNT, MAX_PROBES);
    vbl_tcp_monitor_later(self);
}
