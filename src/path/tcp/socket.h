/* What the TCP path shares with the exchange of queue pairs over TCP. */
#pragma once

#include "path/drivers.h"

/* Returns a socket that is connecting, or an error. *number is connect's errno. */
int vbl_tcp_connect(const struct vbl_endpoint *to, int *number, struct vbl_error *error);
/* Has the kernel fail an idle socket after so much silence. */
void vbl_tcp_keep_alive(int fd, int liveness_ms);
/* Names the ends of a socket that has connected, or fails the path. Returns whether it is good. */
bool vbl_tcp_connected(struct vbl_path *path, int fd);
/* Takes a TCP path's socket from it. All that is left to do with the path is to close it. */
int vbl_tcp_detach(struct vbl_path *path);
