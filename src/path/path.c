#include "path/path.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>

void vbl_path_fail(struct vbl_path *path, int code, const char *format, ...)
{
    vbl_path_notify(path);
    if (path->error.code)
        return;
    path->error.code = code;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(path->error.text, sizeof path->error.text, format, arguments);
    va_end(arguments);
}

void vbl_path_fail_errno(struct vbl_path *path, int number)
{
    const char *remote = path->facts.remote, *kind = vbl_path_name(path->facts.kind);
    switch (number) {
    case ECONNREFUSED:
        vbl_path_fail(path, -ECONNREFUSED,
                      "nobody is listening for %s at %s (start the server, or check the address)",
                      kind, remote);
        break;
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ENETDOWN:
    case EHOSTDOWN:
        vbl_path_fail(path, -EHOSTUNREACH,
                      "no route to %s (check the address, the link and ip route)", remote);
        break;
    case EACCES: /* the user's -EACCES means "rejected" */
    case EPERM:
        vbl_path_fail(path, -EHOSTUNREACH, "no route to %s: a firewall or policy forbids it",
                      remote);
        break;
    case EPIPE:
    case ECONNRESET:
        vbl_path_fail(path, -ECONNRESET, "the peer at %s hung up", remote);
        break;
    case ETIMEDOUT:
        vbl_path_fail(path, -ETIMEDOUT, "%s stopped answering over %s (it is down, or the link is)",
                      remote, kind);
        break;
    default:
        vbl_path_fail(path, -number, "the %s path to %s failed: %s", kind, remote,
                      strerror(number));
    }
}

void vbl_path_set_stage(struct vbl_path *path, const char *stage)
{
    path->stage = stage;
    vbl_log(path->loop, VBL_LOG_DEBUG, "%s %s: %s", vbl_path_name(path->facts.kind),
            path->facts.remote, stage);
}

void vbl_path_set_ips(struct vbl_path *path, const struct sockaddr *local,
                      const struct sockaddr *remote)
{
    if (local) {
        path->local = vbl_ip_from(local);
        vbl_print(path->facts.local, VBL_ADDRESS_MAX, "%s", vbl_ip_text(&path->local).text);
    }
    if (remote) {
        path->peer = vbl_ip_from(remote);
        vbl_print(path->facts.remote, VBL_ADDRESS_MAX, "%s", vbl_ip_text(&path->peer).text);
    }
}

static void door_ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_door *door = CONTAINER_OF(io, struct vbl_door, io);
    vbl_schedule(door->loop, door->task);
}

int vbl_door_watch(struct vbl_door *door, int fd)
{
    door->io = (struct vbl_io){.fd = fd, .ready = door_ready};
    return vbl_io_adopt(door->loop, &door->io, EPOLLIN | EPOLLET);
}

bool vbl_door_has_caller(const struct vbl_door *door)
{
    return poll(&(struct pollfd){.fd = door->io.fd, .events = POLLIN}, 1, 0) > 0;
}

/* Daemons listen on these, so libtirpc leaves them too (Debian's /etc/bindresvport.blacklist). */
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
    /* The range that Linux's own clients use. */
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
