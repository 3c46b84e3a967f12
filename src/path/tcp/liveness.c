#include "path/tcp/liveness.h"

#include <linux/tcp.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 */
#endif

#define MOST_PROBES 127 /* that the kernel allows */

void vbl_tcp_watch_later(struct vbl_tcp_watch *watch)
{
    vbl_alarm_in(watch->path->loop, &watch->alarm,
                 VBL_MIN(vbl_ms(watch->liveness_ms) / 8, 500 * VBL_MS));
}

/* Whether a live host would have answered by now. Behind a shut window the kernel asks ever more
 * rarely, so there an old acknowledgement means nothing until questions have gone unanswered. */
static bool is_waiting(const struct tcp_info *info)
{
    if (info->tcpi_snd_wnd >= info->tcpi_snd_mss)
        return info->tcpi_unacked || info->tcpi_probes;
    return info->tcpi_probes >= 2 ||
           (info->tcpi_unacked && info->tcpi_last_data_sent < info->tcpi_last_ack_recv);
}

static void check(struct vbl_alarm *alarm)
{
    struct vbl_tcp_watch *watch = CONTAINER_OF(alarm, struct vbl_tcp_watch, alarm);
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    if (getsockopt(watch->fd, IPPROTO_TCP, TCP_INFO, &info, &size))
        return;
    /* Twice running, because the question may have left just now. */
    bool waiting = is_waiting(&info);
    if (waiting && watch->was_waiting && info.tcpi_last_ack_recv >= (unsigned)watch->liveness_ms)
        vbl_path_fail_errno(watch->path, ETIMEDOUT);
    else if (info.tcpi_unacked || info.tcpi_notsent_bytes)
        vbl_tcp_watch_later(watch);
    watch->was_waiting = waiting;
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
    /* Where the kernel can, it keeps asking about a shut window at this pace too. */
    vbl_set_socket_int(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, VBL_MIN(idle, 120) * 1000);
}

void vbl_tcp_watch_start(struct vbl_tcp_watch *watch, struct vbl_path *path, int fd,
                         int liveness_ms)
{
    *watch = (struct vbl_tcp_watch){
        .alarm.fire = check, .path = path, .fd = fd, .liveness_ms = liveness_ms};
    vbl_tcp_keep_alive(fd, liveness_ms);
    /* A host's probes to itself are lost only when thousands at once overflow its receive queue,
     * and a peer that has gone is found by the reset that answers one. */
    if (vbl_ip_same_host(&path->local, &path->peer))
        vbl_set_socket_int(fd, IPPROTO_TCP, TCP_KEEPCNT, MOST_PROBES);
    vbl_tcp_watch_later(watch);
}
