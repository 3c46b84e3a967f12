/* TCP and shared memory share this code for listening on a stream socket. */
#pragma once

#include "path/drivers.h"

/* Listens on a bound socket, and closes it on failure. What `at` points to must outlive it. */
int vbl_socket_listen(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                      vbl_adopt_fn *adopt, struct vbl_listen_socket **listening,
                      struct vbl_error *error);
