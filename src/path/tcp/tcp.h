#ifndef VBL_TCP_H
#define VBL_TCP_H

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
    bool readable, hung_up, full, direct;
};

/* Takes the socket, unless it fails. */
struct vbl_tcp *vbl_tcp_wrap(struct vbl_loop *loop, int fd, struct vbl_error *error);

#endif
