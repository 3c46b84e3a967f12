/* A door that is a listening socket: TCP's and shared memory's. */
#pragma once

#include "path/path.h"

/* Listens on a bound socket, which it closes on failure. What `at` points to outlives the door. */
int vbl_socket_door_open(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                         vbl_take_fn *take, struct vbl_door **door, struct vbl_error *error);
