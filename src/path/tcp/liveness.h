/* The monitor detects a dead host by keepalive while the socket is idle, and otherwise by the age
 * of the last acknowledgement. TCP_USER_TIMEOUT would kill a live peer that has a zero window. */
#pragma once

#include "path/tcp/socket.h"

struct vbl_tcp_monitor {
    struct vbl_alarm alarm; /* It is set while bytes may be in flight. */
    struct vbl_path *path;
    int fd, liveness_ms;
    bool was_waiting;
};

void vbl_tcp_monitor_start(struct vbl_tcp_monitor *monitor, struct vbl_path *path, int fd,
                           int liveness_ms);
void vbl_tcp_monitor_later(struct vbl_tcp_monitor *monitor);

static inline void vbl_tcp_monitor_sent(struct vbl_tcp_monitor *monitor)
{
    if (!monitor->alarm.at && monitor->liveness_ms)
        vbl_tcp_monitor_later(monitor);
}

static inline void vbl_set_socket_int(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}
