#include "path/path.h"

#include <poll.h>
#include <stdlib.h>

#include "base/state.h"
#include "base/system.h"

const char *const vbl_stage_names[] = {
    [VBL_STAGE_HELLO] = "hello",
    [VBL_STAGE_LOOK_UP_NAME] = "look up name",
    [VBL_STAGE_OPEN_DEVICE] = "open device",
    [VBL_STAGE_RESOLVE_ADDRESS] = "resolve address",
    [VBL_STAGE_RESOLVE_ROUTE] = "resolve route",
    [VBL_STAGE_CREATE_QP] = "create queue pair",
    [VBL_STAGE_EXCHANGE_RECORDS] = "exchange records",
    [VBL_STAGE_WAIT_FOR_SHARED_QP] = "wait for the shared queue pair",
    [VBL_STAGE_CONNECT] = "connect",
    [VBL_STAGE_RECIPROCAL_CONNECT] = "reciprocal connect",
    [VBL_STAGE_CHOOSE_PATH] = "choose path",
    [VBL_STAGE_CONNECTED] = "connected",
    [VBL_STAGE_RESUME] = "resume",
};

/*   REQUESTED <-> CONNECTING -> UP -> DRAINING
 *
 * Only an incoming RDMA path is REQUESTED, so that its queue pair is made on the right loop. */
static const struct vbl_state states[] = {
    [VBL_PATH_CONNECTING] = {"connecting", VBL_TO(VBL_PATH_REQUESTED) | VBL_TO(VBL_PATH_UP)},
    [VBL_PATH_REQUESTED] = {"requested", VBL_TO(VBL_PATH_CONNECTING)},
    [VBL_PATH_UP] = {"up", VBL_TO(VBL_PATH_DRAINING)},
    [VBL_PATH_DRAINING] = {"draining", 0},
};

void vbl_path_set_state(struct vbl_path *path, enum vbl_path_state state)
{
    VBL_TRANSITION(path->loop, states, path->state, state, "%s path to %s", path->info.name,
                   path->info.remote);
}

void vbl_path_fail(struct vbl_path *path, int code, const char *format, ...)
{
    vbl_path_notify(path);
    if (path->error.code)
        return;
    path->error.code = code;
    VBL_FORMAT(path->error.text, sizeof path->error.text, format);
}

void vbl_path_fail_errno(struct vbl_path *path, int number)
{
    const char *remote = path->info.remote, *kind = path->info.name;
    if (number == ECONNREFUSED)
        vbl_path_fail(path, -ECONNREFUSED,
                      "nobody is listening for %s at %s (start the server, or check the address)",
                      kind, remote);
    else if (number == ENETUNREACH || number == EHOSTUNREACH || number == ENETDOWN ||
             number == EHOSTDOWN)
        vbl_path_fail(path, -EHOSTUNREACH,
                      "no route to %s (check the address, the link and ip route)", remote);
    else if (number == EACCES || number == EPERM) /* To the user, -EACCES means "rejected". */
        vbl_path_fail(path, -EHOSTUNREACH, "no route to %s: a firewall or policy forbids it",
                      remote);
    else if (number == EPIPE || number == ECONNRESET)
        vbl_path_fail(path, -ECONNRESET, "the peer at %s hung up", remote);
    else if (number == ETIMEDOUT)
        vbl_path_fail(path, -ETIMEDOUT, "%s stopped answering over %s (it is down, or the link is)",
                      remote, kind);
    else
        vbl_path_fail(path, -number, "the %s path to %s failed: %s", kind, remote,
                      strerror(number));
}

void vbl_path_set_stage(struct vbl_path *path, enum vbl_stage stage)
{
    path->stage = stage;
    vbl_log(path->loop, VBL_LOG_DEBUG, "%s %s: %s", path->info.name, path->info.remote,
            vbl_stage_names[stage]);
}

void vbl_path_set_ips(struct vbl_path *path, const struct sockaddr *local,
                      const struct sockaddr *remote)
{
    if (local) {
        path->local = vbl_ip_from(local);
        vbl_print(path->info.local, VBL_ADDRESS_MAX, "%s", vbl_ip_text(&path->local).text);
    }
    if (remote) {
        path->peer = vbl_ip_from(remote);
        vbl_print(path->info.remote, VBL_ADDRESS_MAX, "%s", vbl_ip_text(&path->peer).text);
    }
}

static void listen_socket_ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_listen_socket *listening = CONTAINER_OF(io, struct vbl_listen_socket, io);
    vbl_schedule(listening->loop, listening->task);
}

int vbl_listen_socket_start(struct vbl_listen_socket *listening, int fd)
{
    listening->io = (struct vbl_io){.fd = fd, .ready = listen_socket_ready};
    return vbl_io_adopt(listening->loop, &listening->io, EPOLLIN | EPOLLET);
}

bool vbl_listen_socket_has_client(const struct vbl_listen_socket *listening)
{
    return poll(&(struct pollfd){.fd = listening->io.fd, .events = POLLIN}, 1, 0) > 0;
}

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
    return code ? vbl_close_failed(fd, code) : 1;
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
        int code = vbl_close_failed(fd, vbl_error_errno(error, "listen"));
        free(self);
        return code;
    }
    vbl_spares_take(loop);
    *listening = &self->listening;
    return 0;
}

/* Daemons listen on these, so libtirpc skips them too (Debian's /etc/bindresvport.blacklist). */
static bool is_a_service(uint16_t port)
{
    return port == 995 || port == 993 || port == 921 || port == 873 || port == 783 || port == 774;
}

int vbl_bind_source(const struct vbl_endpoint *to, int (*bind_to)(void *context, union vbl_ip *ip),
                    void *context, struct vbl_error *error)
{
    bool privileged = to->options->privileged_port;
    union vbl_ip ip = to->source;
    if (!ip.any.sa_family && !privileged)
        return 0;
    ip.any.sa_family = to->ip.any.sa_family;
    /* Linux's own clients use the same range of ports. */
    for (uint16_t port = privileged ? 1023 : 0;; port--) {
        if (is_a_service(port))
            continue;
        vbl_ip_set_port(&ip, port);
        if (!bind_to(context, &ip))
            return 0;
        if (errno == EACCES)
            return vbl_error_set(error, -EPERM,
                                 "a port below 1024 needs root or CAP_NET_BIND_SERVICE");
        /* RDMA-CM says EADDRNOTAVAIL for a port in use, if either address is a wildcard. */
        if ((errno != EADDRINUSE && errno != EADDRNOTAVAIL) || port <= 665)
            return vbl_error_errno(error, "dial from %s", vbl_ip_host_text(&ip).text);
    }
}
