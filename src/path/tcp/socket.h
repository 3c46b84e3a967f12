/* The TCP path shares these with the code that exchanges queue pairs over TCP. */
#pragma once

#include "path/drivers.h"

/* Returns a socket that is connecting, or an error. *number is connect's errno. */
int vbl_tcp_connect(const struct vbl_endpoint *to, int *number, struct vbl_error *error);
/* Makes the kernel fail an idle socket after `liveness_ms` of silence. */
void vbl_tcp_keep_alive(int fd, int liveness_ms);
/* Records the addresses of a socket that has connected, or fails the path. Returns true if good. */
bool vbl_tcp_connected(struct vbl_path *path, int fd);
