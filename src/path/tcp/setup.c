/* This file dials, listens on and adopts TCP sockets. */
#include <linux/tcp.h>
#include <stdlib.h>

#include "base/system.h"
#include "path/tcp/tcp.h"

static void record_addresses(struct vbl_path *path, int fd)
{
    union vbl_ip ip;
    socklen_t size = sizeof ip;
    if (!getsockname(fd, &ip.any, &size))
        vbl_path_set_ips(path, &ip.any, NULL);
    size = sizeof ip;
    if (!getpeername(fd, &ip.any, &size))
        vbl_path_set_ips(path, NULL, &ip.any);
}

bool vbl_tcp_connected(struct vbl_path *path, int fd)
{
    int number = 0;
    socklen_t size = sizeof number;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &number, &size);
    record_addresses(path, fd);
    /* A socket that dials a free local port can connect to itself. */
    if (!number && !strcmp(path->info.local, path->info.remote))
        number = ECONNREFUSED;
    if (number)
        vbl_path_fail_errno(path, number);
    return !number;
}

static void configure(int fd, const struct vbl_endpoint *end)
{
    vbl_set_socket_int(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    vbl_set_socket_int(fd, SOL_SOCKET, SO_OOBINLINE, 1); /* Urgent bytes are lost otherwise. */
    if (!end->options->tos)
        return;
    vbl_set_socket_int(fd, IPPROTO_IP, IP_TOS, end->options->tos);
    vbl_set_socket_int(fd, IPPROTO_IPV6, IPV6_TCLASS, end->options->tos);
}

static int open_socket(const struct vbl_endpoint *end, struct vbl_error *error)
{
    int fd = socket(end->ip.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return vbl_error_errno(error, "open a TCP socket");
    configure(fd, end);
    return fd;
}

/* If this process dies, a raw peer must not mistake the truncated stream for a complete one. */
static void set_raw(struct vbl_tcp *tcp, const struct vbl_endpoint *end)
{
    tcp->path.raw = end->raw;
    if (end->raw && !end->options->framed)
        vbl_tcp_reset_on_close(tcp->io.fd, true);
}

static int bind_socket(void *fd, union vbl_ip *ip)
{
    return bind(*(int *)fd, &ip->any, vbl_ip_size(ip));
}

int vbl_tcp_connect(const struct vbl_endpoint *to, int *number, struct vbl_error *error)
{
    int fd = open_socket(to, error);
    if (fd < 0)
        return fd;
    if (vbl_bind_source(to, bind_socket, &fd, error))
        return vbl_close_failed(fd, error->code);
    *number = connect(fd, &to->ip.any, vbl_ip_size(&to->ip)) && errno != EINPROGRESS ? errno : 0;
    return fd;
}

int vbl_tcp_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                 struct vbl_error *error)
{
    int number = 0, fd = vbl_tcp_connect(to, &number, error);
    if (fd < 0)
        return fd;
    struct vbl_tcp *tcp = vbl_tcp_wrap(loop, fd, error);
    if (!tcp)
        return vbl_close_failed(fd, error->code);
    *path = &tcp->path;
    set_raw(tcp, to);
    vbl_path_set_ips(*path, NULL, &to->ip.any);
    vbl_path_set_stage(*path, VBL_STAGE_CONNECT);
    if (number)
        vbl_path_fail_errno(*path, number);
    return 0;
}

int vbl_tcp_adopt(struct vbl_loop *loop, int fd, struct vbl_span bytes,
                  const struct vbl_endpoint *at, struct vbl_path **path, struct vbl_error *error)
{
    struct vbl_block *early = bytes.size ? vbl_block_copy(bytes) : NULL;
    if (bytes.size && !early)
        return vbl_error_set(error, -ENOMEM, "out of memory");
    struct vbl_tcp *tcp = vbl_tcp_wrap(loop, fd, error);
    if (!tcp) {
        free(early);
        return error->code;
    }
    configure(fd, at);
    record_addresses(&tcp->path, fd);
    tcp->early = early;
    set_raw(tcp, at);
    tcp->readable = true;
    vbl_path_set_state(&tcp->path, VBL_PATH_UP);
    *path = &tcp->path;
    return 0;
}

int vbl_tcp_detach(struct vbl_path *path)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    int fd = tcp->io.fd;
    if (path->raw)
        vbl_tcp_reset_on_close(fd, false);
    vbl_io_stop(path->loop, &tcp->io);
    vbl_disown(fd);
    tcp->io.fd = -1;
    return fd;
}

int vbl_tcp_listen(struct vbl_loop *loop, const struct vbl_endpoint *at,
                   struct vbl_listen_socket **listening, struct vbl_error *error)
{
    int fd = open_socket(at, error);
    if (fd < 0)
        return fd;
    vbl_set_socket_int(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (at->ip.any.sa_family == AF_INET6)
        vbl_set_socket_int(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    struct vbl_endpoint bound = *at;
    socklen_t size = sizeof bound.ip;
    if (bind_socket(&fd, &bound.ip) || getsockname(fd, &bound.ip.any, &size))
        return vbl_close_failed(fd,
                                vbl_error_errno(error, "listen on %s", vbl_ip_text(&at->ip).text));
    return vbl_socket_listen(loop, fd, &bound, vbl_tcp_adopt, listening, error);
}

int vbl_tcp_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                      struct vbl_error *error)
{
    (void)loop, (void)error;
    vbl_local_ips(&at->ip, NULL, NULL, ips);
    return 0; /* With none to offer, a dialler still has the address that it reached. */
}
