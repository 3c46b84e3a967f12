/* A door that is a listening socket: TCP's and shared memory's. */
#ifndef VBL_SOCKET_DOOR_H
#define VBL_SOCKET_DOOR_H

#include "path/path.h"

/* Makes a path of an accepted socket, which it closes on failure. */
typedef int vbl_adopt_fn(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                         struct vbl_path **path, struct vbl_error *error);

/* Listens on a bound socket, which it closes on failure. What `at` points to outlives the door. */
int vbl_socket_door_open(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                         vbl_adopt_fn *adopt, struct vbl_door **door, struct vbl_error *error);

#endif
