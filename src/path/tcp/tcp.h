#pragma once

#include "path/tcp/liveness.h"

struct vbl_tcp {
    struct vbl_path path;
    struct vbl_io io;
    struct vbl_poller poller;
    struct vbl_tcp_watch watch;
    struct vbl_block *lent;  /* newest first */
    struct vbl_block *early; /* read before the socket was ours */

    size_t unanswered; /* bytes read since the last send */
    unsigned hot_reads;
    bool readable, full, direct;
    bool has_mark; /* a hang-up or an urgent byte has come, and a read stops short of either */
    bool reset;    /* a send has taken its error, so a read will find only an end */
};

/* The kernel closes the sockets of a process that dies with a FIN, unless this is on. */
static inline void vbl_tcp_reset_on_close(int fd, bool on)
{
    (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = on},
                     sizeof(struct linger));
}

/* Takes the socket, unless it fails. */
struct vbl_tcp *vbl_tcp_wrap(struct vbl_loop *loop, int fd, struct vbl_error *error);
