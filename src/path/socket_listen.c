#include "path/socket_listen.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

struct stream_socket {
    struct vbl_listen_socket listening;
    struct vbl_endpoint at;
    vbl_adopt_fn *adopt;
};

static int on_accept(struct vbl_listen_socket *listening, struct vbl_path **path,
                     struct vbl_error *error)
{
    struct stream_socket *self = (struct stream_socket *)listening;
    int fd = accept4(listening->io.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno == EAGAIN ? 0 : vbl_error_errno(error, "accept a connection");
    int code = self->adopt(listening->loop, fd, (struct vbl_span){0}, &self->at, path, error);
    if (code)
        close(fd);
    return code ? code : 1;
}

static void on_close(struct vbl_listen_socket *listening)
{
    vbl_io_close(listening->loop, &listening->io);
    free(listening);
}

int vbl_socket_listen(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                      vbl_adopt_fn *adopt, struct vbl_listen_socket **listening,
                      struct vbl_error *error)
{
    struct stream_socket *self = malloc(sizeof *self);
    if (self)
        *self = (struct stream_socket){
            .listening = {.accept = on_accept, .close = on_close, .loop = loop, .ip = at->ip},
            .at = *at,
            .adopt = adopt,
        };
    if (!self || listen(fd, at->options->backlog) ||
        vbl_listen_socket_start(&self->listening, fd)) {
        int code = vbl_error_errno(error, "listen");
        close(fd);
        free(self);
        return code;
    }
    vbl_spares_take(loop);
    *listening = &self->listening;
    return 0;
}
