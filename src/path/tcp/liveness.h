/* Whether a TCP peer's host lives: keepalive while the socket is idle, and the age of the last
 * acknowledgement while it is not. TCP_USER_TIMEOUT would kill a live peer whose window is shut. */
#pragma once

#include "path/tcp/socket.h"

struct vbl_tcp_watch {
    struct vbl_alarm alarm; /* set while bytes may be on their way */
    struct vbl_path *path;
    int fd, liveness_ms;
    bool was_waiting;
};

void vbl_tcp_watch_start(struct vbl_tcp_watch *watch, struct vbl_path *path, int fd,
                         int liveness_ms);
void vbl_tcp_watch_later(struct vbl_tcp_watch *watch);

static inline void vbl_tcp_watch_sent(struct vbl_tcp_watch *watch)
{
    if (!watch->alarm.at && watch->liveness_ms)
        vbl_tcp_watch_later(watch);
}

static inline void vbl_set_socket_int(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}
