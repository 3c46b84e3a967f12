#pragma once

#include "path/tcp/socket.h"

struct vbl_tcp {
    struct vbl_path path;
    struct vbl_io io;
    struct vbl_poller poller;
    struct vbl_block *lent;  /* The newest comes first. */
    struct vbl_block *early; /* These bytes were read before the socket was adopted. */

    size_t read_since_send; /* This counts the bytes read since the last send. */
    unsigned hot_reads;
    bool readable, full, in_place;
    bool hup_or_urgent; /* A hang-up or an urgent byte has come, and reads stop short of it. */
    bool reset;         /* A send has consumed the error, so a read will see only end-of-file. */

    struct vbl_alarm monitor; /* It is set while bytes may be in flight. See liveness.c. */
    int liveness_ms;
    uint64_t waiting_at; /* The last check found it waiting for an answer then, or this is 0. */
};

static inline void vbl_set_socket_int(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}

/* Unless this is on, the kernel closes a dead process's sockets with a FIN. */
static inline void vbl_tcp_reset_on_close(int fd, bool on)
{
    (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = on},
                     sizeof(struct linger));
}

/* Takes ownership of the socket, unless it fails. */
struct vbl_tcp *vbl_tcp_wrap(struct vbl_loop *loop, int fd, struct vbl_error *error);

void vbl_tcp_monitor(struct vbl_path *path, int liveness_ms);
void vbl_tcp_monitor_later(struct vbl_tcp *tcp);
