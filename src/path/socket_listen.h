/* A door that is a listening socket: TCP's and shared memory's. */
#pragma once

#include "path/drivers.h"

/* Listens on a bound socket, which it closes on failure. What `at` points to outlives the door. */
int vbl_socket_listen(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                      vbl_adopt_fn *take, struct vbl_listen_socket **listening,
                      struct vbl_error *error);
