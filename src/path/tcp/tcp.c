/* The TCP path makes one system call per batch, and reads the busiest socket without epoll. */
#include "path/tcp/tcp.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define EVENTS (EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET)
/* After a read in place more large messages are likely, so little but a header is buffered. */
#define PEEK_SIZE 512
/* Up to this size, copying the parts together is cheaper than having the kernel gather them. */
#define FLATTEN_SIZE 1024
/* A socket leaves epoll after this many reads while polled, which saves each packet a wake-up. */
#define HOT_READS 16
/* A short send after reading this much is assumed to acknowledge a one-way stream. */
#define QUICKACK_AFTER (128 * VBL_KIB)

static void ready(struct vbl_io *io, uint32_t events)
{
    struct vbl_tcp *tcp = CONTAINER_OF(io, struct vbl_tcp, io);
    if (!vbl_path_is_up(&tcp->path) && !tcp->path.error.code &&
        vbl_tcp_connected(&tcp->path, io->fd))
        vbl_path_set_state(&tcp->path, VBL_PATH_UP);
    tcp->hup_or_urgent |= (events & (EPOLLPRI | EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    tcp->readable |= (events & EPOLLIN) || tcp->hup_or_urgent;
    tcp->path.error_pending |= (events & EPOLLERR) != 0;
    /* After the end of the stream, no read would report the error. */
    if (tcp->path.half_closed && tcp->path.error_pending)
        vbl_path_fail_errno(&tcp->path, ECONNRESET);
    tcp->full &= !(events & EPOLLOUT);
    vbl_path_notify(&tcp->path);
}

static void poll_socket(struct vbl_poller *poller)
{
    struct vbl_tcp *tcp = CONTAINER_OF(poller, struct vbl_tcp, poller);
    tcp->readable = true;
    vbl_path_notify(&tcp->path);
}

static void return_to_epoll(struct vbl_tcp *tcp)
{
    if (tcp->hot_reads >= HOT_READS && vbl_io_start(tcp->path.loop, &tcp->io, EVENTS))
        vbl_path_fail_errno(&tcp->path, errno);
    tcp->hot_reads = 0;
}

static void arm_socket(struct vbl_poller *poller)
{
    struct vbl_tcp *tcp = CONTAINER_OF(poller, struct vbl_tcp, poller);
    tcp->io.polled = false;
    return_to_epoll(tcp);
}

/* Polling costs a system call, so only a socket that was read twice in a row is polled. */
static void track_read(struct vbl_tcp *tcp)
{
    struct vbl_loop *loop = tcp->path.loop;
    if (loop->last_socket == &tcp->poller) {
        tcp->io.polled = true;
        vbl_poller_touch(loop, &tcp->poller);
        if (tcp->hot_reads < HOT_READS && !tcp->full && ++tcp->hot_reads == HOT_READS)
            vbl_io_stop(loop, &tcp->io);
        return;
    }
    if (loop->last_socket) {
        vbl_list_remove(&loop->last_socket->node);
        arm_socket(loop->last_socket);
    }
    loop->last_socket = &tcp->poller;
    loop->active = true;
}

static size_t read_some(struct vbl_tcp *tcp, const struct iovec *parts, size_t count)
{
    if (!tcp->readable || tcp->path.error.code || tcp->path.half_closed)
        return 0;
    size_t size = vbl_gather_start(parts, count).left;
    ssize_t got =
        count == 1
            ? recv(tcp->io.fd, parts->iov_base, size, MSG_DONTWAIT)
            : recvmsg(tcp->io.fd,
                      &(struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = count},
                      MSG_DONTWAIT);
    if (got > 0) {
        /* epoll is edge-triggered, and what a read stops short of makes no second edge. */
        tcp->readable = (size_t)got == size || tcp->hup_or_urgent;
        tcp->read_since_send += (size_t)got;
        track_read(tcp);
        return (size_t)got;
    }
    tcp->readable = false;
    tcp->path.got_fin = got == 0 && !tcp->reset;
    if (got == 0 && tcp->path.raw && !tcp->path.error_pending)
        tcp->path.half_closed = true;
    else if (got == 0 || errno != EAGAIN)
        vbl_path_fail_errno(&tcp->path, got ? errno : ECONNRESET);
    return 0;
}

static int tcp_recv(struct vbl_path *path, struct vbl_span *bytes)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    if (tcp->early) {
        *bytes = tcp->early->span;
        tcp->lent = tcp->early;
        tcp->early = NULL;
        return 1;
    }
    if (!tcp->readable)
        return path->error.code;
    struct vbl_block *block = vbl_block_get(&path->loop->blocks, VBL_BLOCK_SIZE);
    if (!block) {
        vbl_path_fail(path, -ENOMEM, "out of memory");
        return path->error.code;
    }
    size_t got = read_some(
        tcp, &(struct iovec){block->bytes, tcp->in_place ? PEEK_SIZE : VBL_BLOCK_SIZE}, 1);
    if (!got) {
        vbl_block_put(&path->loop->blocks, block);
        return path->error.code;
    }
    tcp->in_place = false;
    block->next = tcp->lent;
    tcp->lent = block;
    *bytes = (struct vbl_span){block->bytes, got};
    return 1;
}

static size_t tcp_recv_into(struct vbl_path *path, const struct iovec *parts, size_t count)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    tcp->in_place = true;
    return read_some(tcp, parts, count);
}

static void tcp_release(struct vbl_path *path, bool keep_last)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    if (tcp->lent)
        vbl_block_put_all(&path->loop->blocks, keep_last ? &tcp->lent->next : &tcp->lent);
}

static size_t tcp_send(struct vbl_path *path, const struct iovec *parts, size_t count)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    if (tcp->full || path->error.code)
        return 0;
    struct vbl_gather gather = vbl_gather_start(parts, count);
    size_t size = gather.left;
    ssize_t sent;
    if (size <= FLATTEN_SIZE) {
        uint8_t flat[FLATTEN_SIZE];
        vbl_gather_copy(&gather, flat, size);
        sent = send(tcp->io.fd, flat, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    } else {
        struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
        sent = sendmsg(tcp->io.fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
    int number = errno;
    /* Linux takes any reply for interactive use and delays its ACKs, which stalls the stream. */
    if (tcp->read_since_send >= QUICKACK_AFTER && size <= FLATTEN_SIZE)
        vbl_set_socket_int(tcp->io.fd, IPPROTO_TCP, TCP_QUICKACK, 1);
    tcp->read_since_send = 0;
    tcp->full = sent != (ssize_t)size;
    if (tcp->full)
        return_to_epoll(tcp);
    if (sent >= 0) {
        path->doorbells++;
        path->loop->active = true;
        if (!tcp->monitor.at && tcp->liveness_ms)
            vbl_tcp_monitor_later(tcp);
        return (size_t)sent;
    }
    if (number != EAGAIN && ((number != EPIPE && number != ECONNRESET) || path->half_closed)) {
        vbl_path_fail_errno(path, number);
    } else if (number != EAGAIN) {
        /* The peer's last bytes may be waiting. Reading finds them, and then the end. */
        tcp->readable = tcp->hup_or_urgent = path->error_pending = true;
        tcp->reset |= number == ECONNRESET; /* It is EPIPE if a FIN came first. */
        vbl_path_notify(path);
    }
    return 0;
}

/* Closing with unread bytes resets the connection, which drops whatever has not left. */
static bool tcp_drained(struct vbl_path *path)
{
    int unsent = 0;
    return path->half_closed ||
           ioctl(((struct vbl_tcp *)path)->io.fd, path->raw ? SIOCOUTQ : SIOCOUTQNSD, &unsent) ||
           !unsent;
}

static void tcp_shut(struct vbl_path *path)
{
    int fd = ((struct vbl_tcp *)path)->io.fd;
    if (path->raw)
        vbl_tcp_reset_on_close(fd, false);
    shutdown(fd, SHUT_WR);
}

static void stop_polling(struct vbl_tcp *tcp)
{
    struct vbl_loop *loop = tcp->path.loop;
    vbl_alarm_stop(loop, &tcp->monitor);
    vbl_list_remove(&tcp->poller.node);
    tcp->io.polled = false;
    tcp->hot_reads = 0;
    if (loop->last_socket == &tcp->poller)
        loop->last_socket = NULL;
}

static void tcp_migrate(struct vbl_path *path, struct vbl_loop *to)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    if (!to) {
        stop_polling(tcp);
        vbl_io_stop(path->loop, &tcp->io);
        return;
    }
    path->loop = to;
    if (vbl_io_start(to, &tcp->io, EVENTS))
        vbl_path_fail_errno(path, errno);
}

static void tcp_close(struct vbl_path *path)
{
    struct vbl_tcp *tcp = (struct vbl_tcp *)path;
    tcp_release(path, false);
    free(tcp->early);
    stop_polling(tcp);
    /* The peer must see the close even if a forked child still has the descriptor. Only a finished
     * connection ends with a FIN, because a raw peer takes that for a complete stream, and any
     * other peer for proof that it need not resume. */
    if (tcp->io.fd >= 0 && path->state != VBL_PATH_DRAINING)
        (void)connect(tcp->io.fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                      sizeof(struct sockaddr));
    else if (tcp->io.fd >= 0)
        tcp_shut(path);
    vbl_io_close(path->loop, &tcp->io);
    free(tcp);
}

static const struct vbl_path_ops ops = {
    .send = tcp_send,
    .recv = tcp_recv,
    .release = tcp_release,
    .close = tcp_close,
    .migrate = tcp_migrate,
    .monitor = vbl_tcp_monitor,
    .shut = tcp_shut,
    .drained = tcp_drained,
    .recv_into = tcp_recv_into,
};

struct vbl_tcp *vbl_tcp_wrap(struct vbl_loop *loop, int fd, struct vbl_error *error)
{
    struct vbl_tcp *tcp = malloc(sizeof *tcp);
    if (tcp)
        *tcp = (struct vbl_tcp){
            .path = {.ops = &ops,
                     .loop = loop,
                     .flush_size = 60 * VBL_KIB,
                     .closes_with_fin = true,
                     .info = {.kind = VBL_TCP, .name = "tcp"}},
            .io = {.fd = fd, .ready = ready},
            .poller = {.poll = poll_socket, .arm = arm_socket},
        };
    if (!tcp || vbl_io_adopt(loop, &tcp->io, EVENTS)) {
        vbl_error_errno(error, "set up a TCP path");
        free(tcp);
        return NULL;
    }
    return tcp;
}
