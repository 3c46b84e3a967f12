#include "path/socket_door.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/descriptors.h"

struct socket_door {
    struct vbl_door door;
    struct vbl_endpoint at;
    vbl_take_fn *take;
};

static int door_accept(struct vbl_door *door, struct vbl_path **path, struct vbl_error *error)
{
    struct socket_door *self = (struct socket_door *)door;
    int fd = accept4(door->io.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno == EAGAIN ? 0 : vbl_error_errno(error, "accept a connection");
    int code = self->take(door->loop, fd, (struct vbl_span){0}, &self->at, path, error);
    if (code)
        close(fd);
    return code ? code : 1;
}

static void door_close(struct vbl_door *door)
{
    vbl_io_close(door->loop, &door->io);
    free(door);
}

int vbl_socket_door_open(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                         vbl_take_fn *take, struct vbl_door **door, struct vbl_error *error)
{
    struct socket_door *self = malloc(sizeof *self);
    if (self)
        *self = (struct socket_door){
            .door = {.accept = door_accept, .close = door_close, .loop = loop, .ip = at->ip},
            .at = *at,
            .take = take,
        };
    if (!self || listen(fd, at->options->backlog) || vbl_door_watch(&self->door, fd)) {
        int code = vbl_error_errno(error, "listen");
        close(fd);
        free(self);
        return code;
    }
    vbl_spares_take(loop);
    *door = &self->door;
    return 0;
}
