#include "socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "rdma.h"

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 */
#endif
#define NEVER_SHORT 512 /* a new socket takes this much in any case */

struct socket *sockets, *listening_sockets;
size_t socket_buffer;

static uint64_t short_odds;
static bool old_kernel;

void sockets_begin(void)
{
    sockets = listening_sockets = NULL;
    socket_buffer = spread(4 * KIB, 512 * KIB);
    short_odds = one_in(2) ? 0 : spread(2, 16);
    old_kernel = one_in(2);
}

struct socket *socket_new(int family, int host)
{
    struct socket *socket = NEW(struct socket);
    socket->next = sockets;
    socket->family = family;
    socket->host = host;
    socket->options = (struct socket_options){0, 7200, 75, 9, 120000, false};
    socket->window_end = socket->told_window_end = socket_buffer;
    socket->reset_at = NEVER;
    return sockets = socket;
}

struct socket *socket_spawn(struct socket *listener, struct socket *caller)
{
    struct socket *socket = socket_new(caller->family, listener->host);
    socket->options = listener->options;
    socket->listener = listener;
    socket->local = caller->remote;
    socket->remote = caller->local;
    socket->route = reverse(caller->route);
    socket->peer = caller;
    return caller->peer = socket;
}

static struct socket *first_caller(const struct socket *listener)
{
    struct socket *oldest = NULL;
    for (struct socket *each = sockets; each != listener; each = each->next)
        if (each->listener == listener && each->state != HALF_OPEN)
            oldest = each;
    return oldest;
}

static size_t unread(const struct socket *socket)
{
    return socket->received - socket->ended - socket->read;
}

static size_t room(const struct socket *socket)
{
    return socket_buffer -
           LEAST(socket_buffer, socket->written - LEAST(socket->acked, socket->written));
}

static uint32_t poll_socket(struct file *file)
{
    struct socket *socket = (struct socket *)file;
    if (socket->state == LISTENING)
        return first_caller(socket) ? EPOLLIN : 0;
    if (socket->state == UNUSED)
        return EPOLLOUT | EPOLLHUP;
    if (socket->state == DEAD)
        return EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLHUP | (socket->error ? EPOLLERR : 0);
    if (socket->state != OPEN)
        return 0;
    bool writable = room(socket) >= socket_buffer / 3;
    socket->wants_room |= !writable;
    return (unread(socket) ? EPOLLIN : 0) | (socket->ended ? EPOLLIN | EPOLLRDHUP : 0) |
           (writable ? EPOLLOUT : 0);
}

static void transmit(struct socket *socket)
{
    if (socket->family != AF_UNIX) {
        tcp_transmit(socket);
        return;
    }
    socket->peer->received = socket->written + socket->shut;
    socket->peer->ended = socket->shut;
    file_changed(&socket->peer->file);
}

static void hang_up(struct socket *socket)
{
    socket->closed = socket->shut = true;
    socket->listener = NULL;
    if (socket->state == OPEN && socket->family == AF_UNIX) {
        transmit(socket);
        socket->peer->state = DEAD;
        socket->peer->error = unread(socket) ? ECONNRESET : 0;
    } else if (socket->state == OPEN && !unread(socket) && !socket->options.resets) {
        transmit(socket);
    } else if (socket->state == OPEN || socket->state == HALF_OPEN) {
        tcp_abort(socket);
    } else {
        socket->state = DEAD;
    }
}

/* A descriptor comes with the read that reaches `end`, which goes no further. */
struct parcel {
    struct parcel *next;
    struct file *file;
    uint64_t end;
};

static const struct file_kind socket_kind;

static void drop_parcel(const struct parcel *parcel)
{
    if (parcel && parcel->file->kind == &socket_kind)
        socket_kind.close(parcel->file);
}

/* NOLINTNEXTLINE(misc-no-recursion): a listener's sockets have none of their own */
static void close_socket(struct file *file)
{
    struct socket *socket = (struct socket *)file;
    for (; socket->parcels; socket->parcels = socket->parcels->next)
        drop_parcel(socket->parcels);
    for (struct socket *each = sockets; socket->state == LISTENING && each; each = each->next) {
        if (each->listener != socket)
            continue;
        if (each->family != AF_UNIX)
            tcp_abort(each);
        close_socket(&each->file);
    }
    hang_up(socket);
}

static const struct file_kind socket_kind = {"socket", poll_socket, close_socket};

static struct socket *socket_of(int fd)
{
    return (struct socket *)file_get(fd, &socket_kind);
}

static int install(struct socket *socket, int flags)
{
    REQUIRE((flags & SOCK_NONBLOCK) && (flags & SOCK_CLOEXEC),
            "a socket could block, or outlive an exec");
    return file_install(&socket->file, &socket_kind, true);
}

/* ---- Connecting ---- */

int sim_socket(int family, int type)
{
    return FAILS(EMFILE) ? -1 : install(socket_new(family, self->host), type);
}

static struct socket *find_named(const struct sockaddr *address, socklen_t size)
{
    struct sockaddr_un name = {0};
    memcpy(&name, address, size);
    struct socket *each = sockets;
    while (each && (each->closed || each->host != self->host ||
                    memcmp(&each->name, &name, sizeof name) != 0))
        each = each->next;
    return each;
}

int sim_bind(int fd, const struct sockaddr *address, socklen_t size)
{
    if (FAILS(ENOMEM))
        return -1;
    struct socket *socket = socket_of(fd);
    if (socket->family == AF_UNIX) {
        if (find_named(address, size))
            return refuse(EADDRINUSE);
        memcpy(&socket->name, address, size);
        return 0;
    }
    union address local = address_from(address);
    int host, cable;
    if (!address_locate(&local, self->host, &host, &cable) || host != self->host)
        return refuse(EADDRNOTAVAIL);
    if (!local.v4.sin_port)
        local.v4.sin_port = address_free_port();
    if (tcp_listens(host, &local) || iwarp_listens(host, &local))
        return refuse(EADDRINUSE);
    socket->local = local;
    return 0;
}

int sim_listen(int fd)
{
    if (FAILS(EADDRINUSE))
        return -1;
    struct socket *socket = socket_of(fd);
    if (socket->state == LISTENING)
        return 0;
    socket->state = LISTENING;
    socket->next_listening = listening_sockets;
    listening_sockets = socket;
    return 0;
}

int sim_accept4(int fd, struct sockaddr *address, const socklen_t *size, int flags)
{
    REQUIRE(!address && !size, "accept's address is not simulated");
    if (FAILS(EMFILE))
        return -1;
    struct socket *socket = first_caller(socket_of(fd));
    if (!socket)
        return refuse(EAGAIN);
    socket->listener = NULL;
    return install(socket, flags);
}

int sim_connect(int fd, const struct sockaddr *address, socklen_t size)
{
    if (address->sa_family == AF_UNSPEC) {
        enter();
        if (socket_of(fd)->state == OPEN)
            tcp_abort(socket_of(fd));
        return 0;
    }
    if (FAILS(ENOBUFS))
        return -1;
    struct socket *socket = socket_of(fd);
    if (socket->family == AF_UNIX) {
        struct socket *listener = find_named(address, size);
        if (!listener || listener->state != LISTENING)
            return refuse(ECONNREFUSED);
        socket->state = socket_spawn(listener, socket)->state = OPEN;
        file_changed(&listener->file);
        return 0;
    }
    socket->remote = address_from(address);
    int number = net_route(self->host, &socket->remote, &socket->route);
    if (number)
        return refuse(number);
    if (!socket->local.any.sa_family || address_is_wildcard(&socket->local))
        socket->local = address_on(self->host, socket->route.cable, socket->family);
    socket->local.v4.sin_port = address_free_port();
    tcp_connect(socket);
    return refuse(EINPROGRESS);
}

int sim_shutdown(int fd, int how)
{
    enter();
    struct socket *socket = socket_of(fd);
    REQUIRE(how == SHUT_WR, "only SHUT_WR is simulated");
    if (socket->state != OPEN)
        return refuse(ENOTCONN);
    socket->shut = true;
    transmit(socket);
    return 0;
}

/* ---- Bytes ---- */

static int take_error(struct socket *socket)
{
    int number = socket->error;
    socket->error = 0;
    return number;
}

static void ring_copy(uint8_t *ring, uint64_t at, uint8_t *bytes, size_t size, bool in)
{
    for (size_t step; size; size -= step, bytes += step, at += step) {
        size_t offset = at % (2 * socket_buffer);
        step = LEAST(size, 2 * socket_buffer - offset);
        memcpy(in ? ring + offset : bytes, in ? bytes : ring + offset, step);
    }
}

/* A socket has one owner, so its sender is left with a dead one. The library uses it no more. */
static struct file *give_up(int fd)
{
    struct file *file = file_get(fd, NULL);
    if (file->kind != &socket_kind)
        return file;
    struct socket *dead = socket_new(AF_UNIX, self->host);
    file_take(self, fd);
    dead->state = DEAD;
    dead->file = (struct file){.kind = &socket_kind, .process = self, .nonblocking = true};
    self->files[fd] = &dead->file;
    return file;
}

ssize_t sim_sendmsg(int fd, const struct msghdr *message, int flags)
{
    struct socket *socket = socket_of(fd);
    REQUIRE(flags & MSG_NOSIGNAL, "a send could raise SIGPIPE");
    if (FAILS(ENOBUFS))
        return -1;
    if (socket->state != CONNECTING && (socket->state != OPEN || socket->shut))
        return refuse(socket->error ? take_error(socket) : EPIPE);
    size_t most = socket->state == OPEN ? room(socket) : 0, done = 0;
    if (most && socket->family != AF_UNIX && one_in(short_odds))
        most = spread(socket->written < NEVER_SHORT ? NEVER_SHORT : 1, MOST(most, NEVER_SHORT));
    most = LEAST(most, room(socket));
    if (!socket->ring)
        socket->ring = run_bytes(2 * socket_buffer);
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        size_t step = LEAST(message->msg_iov[i].iov_len, most - done);
        ring_copy(socket->ring, socket->written + done, message->msg_iov[i].iov_base, step, true);
        done += step;
        if (step < message->msg_iov[i].iov_len) {
            COUNT("socket: short write");
            socket->wants_room = true;
            break;
        }
    }
    if (!done)
        return refuse(EAGAIN);
    socket->written += done;
    if (message->msg_controllen) {
        struct parcel **last = &socket->peer->parcels;
        while (*last)
            last = &(*last)->next;
        *last = NEW(struct parcel);
        (*last)->file = give_up(*(int *)CMSG_DATA(CMSG_FIRSTHDR(message)));
        (*last)->end = socket->written;
    }
    transmit(socket);
    return (ssize_t)done;
}

ssize_t sim_send(int fd, void *bytes, size_t size, int flags)
{
    struct iovec part = {bytes, size};
    return sim_sendmsg(fd, &(struct msghdr){.msg_iov = &part, .msg_iovlen = 1}, flags);
}

/* Reads are short because segments are: like Linux, this takes all that has come. */
static ssize_t receive(int fd, const struct iovec *parts, size_t count)
{
    if (FAILS(ENOMEM))
        return -1;
    struct socket *socket = socket_of(fd);
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    size = LEAST(size, unread(socket));
    if (socket->parcels)
        size = LEAST(size, socket->parcels->end - socket->read);
    if (!size && socket->error && (!socket->ended || socket->family == AF_UNIX))
        return refuse(take_error(socket));
    if (!size && (socket->ended || socket->state == DEAD))
        return 0;
    if (!size)
        return refuse(socket->state == UNUSED ? ENOTCONN : EAGAIN);
    for (size_t left = size, step; left; left -= step, socket->read += step, parts++) {
        step = LEAST(left, parts->iov_len);
        ring_copy(socket->peer->ring, socket->read, parts->iov_base, step, false);
    }
    if (socket->family == AF_UNIX)
        socket->peer->acked = socket->read;
    else
        tcp_open_window(socket);
    return (ssize_t)size;
}

ssize_t sim_recv(int fd, void *to, size_t size)
{
    return receive(fd, &(struct iovec){to, size}, 1);
}

ssize_t sim_recvmsg(int fd, struct msghdr *message)
{
    struct socket *socket = socket_of(fd);
    ssize_t got = receive(fd, message->msg_iov, message->msg_iovlen);
    if (got <= 0)
        return got;
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    struct parcel *parcel =
        socket->parcels && socket->parcels->end == socket->read ? socket->parcels : NULL;
    if (parcel)
        socket->parcels = parcel->next;
    if (!parcel || FAILS(EMFILE)) {
        drop_parcel(parcel);
        message->msg_flags = parcel ? MSG_CTRUNC : 0;
        message->msg_controllen = 0;
    } else {
        *header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        *(int *)CMSG_DATA(header) = parcel->file->kind == &socket_kind
                                        ? file_install(parcel->file, &socket_kind, true)
                                        : memfd_receive(parcel->file);
    }
    return got;
}

/* ---- Asking and setting ---- */

int sim_getsockname(int fd, union address *address)
{
    if (FAILS(ENOBUFS))
        return -1;
    *address = socket_of(fd)->local;
    return 0;
}

int sim_getpeername(int fd, union address *address)
{
    if (FAILS(ENOBUFS))
        return -1;
    if (socket_of(fd)->state != OPEN)
        return refuse(ENOTCONN);
    *address = socket_of(fd)->remote;
    return 0;
}

int sim_setsockopt(int fd, int level, int name, const int *value)
{
    struct socket *socket = socket_of(fd);
    if (level == SOL_SOCKET && name == SO_KEEPALIVE)
        socket->options.keepalive = *value;
    if (level == SOL_SOCKET && name == SO_LINGER)
        socket->options.resets = value[0] && !value[1];
    if (level == IPPROTO_TCP && name == TCP_KEEPIDLE)
        socket->options.keep_idle = *value;
    if (level == IPPROTO_TCP && name == TCP_KEEPINTVL)
        socket->options.keep_interval = *value;
    if (level == IPPROTO_TCP && name == TCP_KEEPCNT)
        socket->options.keep_count = *value;
    if (level == IPPROTO_TCP && name == TCP_RTO_MAX_MS && !old_kernel)
        socket->options.longest_retry_ms = *value;
    const struct socket_options *options = &socket->options;
    REQUIRE(options->keep_idle > 0 && options->keep_interval > 0 && options->keep_count > 0 &&
                options->keep_count < 128,
            "Linux refuses this keepalive setting");
    tcp_watch_idle(socket);
    return 0;
}

static uint32_t unsent(const struct socket *socket)
{
    return (uint32_t)(socket->written - LEAST(socket->written, socket->sent));
}

int sim_getsockopt(int fd, int level, int name, void *value, const socklen_t *size)
{
    enter();
    struct socket *socket = socket_of(fd);
    if (level == SOL_SOCKET && name == SO_ERROR) {
        *(int *)value = take_error(socket);
    } else if (level == SOL_SOCKET && name == SO_PEERCRED) {
        *(struct ucred *)value = (struct ucred){.uid = self->user};
    } else {
        REQUIRE(level == IPPROTO_TCP && name == TCP_INFO, "option %d is not simulated", name);
        struct tcp_info info = {
            .tcpi_state = socket->state == OPEN ? 1 : 7,
            .tcpi_retransmits = (uint8_t)socket->retransmits,
            .tcpi_probes = (uint8_t)socket->probes,
            .tcpi_backoff = (uint8_t)socket->backoff,
            .tcpi_unacked = socket->sent > socket->acked,
            .tcpi_last_data_recv = (uint32_t)((now - socket->heard_at) / MS),
            .tcpi_last_ack_recv = (uint32_t)((now - socket->heard_at) / MS),
            .tcpi_last_data_sent = (uint32_t)((now - socket->sent_at) / MS),
            .tcpi_snd_mss = 1448,
            .tcpi_snd_wnd =
                (uint32_t)(socket->window_end - LEAST(socket->acked, socket->window_end)),
            .tcpi_notsent_bytes = unsent(socket)};
        memcpy(value, &info, LEAST(*size, sizeof info));
    }
    return 0;
}

int sim_ioctl(int fd, unsigned long request, int *value)
{
    enter();
    REQUIRE(request == SIOCOUTQNSD, "ioctl %#lx is not simulated", request);
    *value = (int)unsent(socket_of(fd));
    return 0;
}
