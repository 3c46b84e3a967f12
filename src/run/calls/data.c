/* Reading and writing. */
#include "run/calls/calls.h"

#include <sys/uio.h>

#include "run/preload/parcel.h"
#include "run/preload/poll.h"
#include "run/preload/spin.h"
#include "run/preload/watch.h"

#define ONE(fd, data, size, flags)                                                                 \
    {                                                                                              \
        fd, &(struct iovec){(void *)(data), size}, 1, flags, 0, NULL, 0                            \
    }

EXPORT ssize_t read(int fd, void *buf, size_t nbytes)
{
    struct io io = ONE(fd, buf, nbytes, 0);
    return nbytes && io_receive(&io) ? io.result : io_received(&io, REAL(read)(fd, buf, nbytes));
}

static bool has_bytes(const struct iovec *parts, int count)
{
    for (int i = 0; parts && i < count && count <= IOV_MAX; i++)
        if (parts[i].iov_len)
            return true;
    return false;
}

static bool receives(struct io *io)
{
    return table_get(io->fd, TABLE_SOCKET) && has_bytes(io->parts, (int)io->count) &&
           io_receive(io);
}

EXPORT ssize_t readv(int fd, const struct iovec *iovec, int count)
{
    struct io io = {.fd = fd, .parts = iovec, .count = (size_t)count};
    return receives(&io) ? io.result : io_received(&io, REAL(readv)(fd, iovec, count));
}

static int as_socket_flags(int flags)
{
    return flags & RWF_NOWAIT ? MSG_DONTWAIT : 0;
}

/* With an offset of -1 these two work on a socket. */
EXPORT ssize_t preadv2(int fp, const struct iovec *iovec, int count, off_t offset, int flags)
{
    struct io io = {fp, iovec, (size_t)count, .flags = as_socket_flags(flags)};
    return offset == -1 && receives(&io)
               ? io.result
               : io_received(&io, REAL(preadv2)(fp, iovec, count, offset, flags));
}
ALIAS(preadv64v2, preadv2);

EXPORT ssize_t pwritev2(int fd, const struct iovec *iodev, int count, off_t offset, int flags)
{
    struct io io = {fd, iodev, (size_t)count, .flags = as_socket_flags(flags)};
    return offset == -1 && io_send(&io)
               ? io.result
               : io_sent(&io, REAL(pwritev2)(fd, iodev, count, offset, flags));
}
ALIAS(pwritev64v2, pwritev2);

EXPORT ssize_t recv(int fd, void *buf, size_t n, int flags)
{
    struct io io = ONE(fd, buf, n, flags);
    return io_receive(&io) ? io.result : io_received(&io, REAL(recv)(fd, buf, n, flags));
}

EXPORT ssize_t recvfrom(int fd, void *buf, size_t n, int flags, __SOCKADDR_ARG addr,
                        socklen_t *addr_len)
{
    struct io io = ONE(fd, buf, n, flags);
    if (!io_receive(&io))
        return io_received(&io, REAL(recvfrom)(fd, buf, n, flags, addr, addr_len));
    if (io.result >= 0 && addr.__sockaddr__ && addr_len)
        *addr_len = 0;
    return io.result;
}

static size_t descriptor_count(const struct msghdr *message, const struct cmsghdr *head)
{
    size_t room = message->msg_controllen - (size_t)((char *)head - (char *)message->msg_control);
    if (head->cmsg_level != SOL_SOCKET || head->cmsg_type != SCM_RIGHTS ||
        head->cmsg_len < CMSG_LEN(0) || head->cmsg_len > room)
        return 0;
    return (head->cmsg_len - CMSG_LEN(0)) / sizeof(int);
}

static void each_descriptor(struct msghdr *message, void (*visit)(int *fd, void *context),
                            void *context)
{
    if (inside() || !message->msg_control)
        return;
    for (struct cmsghdr *head = CMSG_FIRSTHDR(message); head; head = CMSG_NXTHDR(message, head))
        for (size_t i = 0; i < descriptor_count(message, head); i++)
            visit((int *)CMSG_DATA(head) + i, context);
}

static void arrived(int *fd, void *context) /* NOLINT(readability-non-const-parameter) */
{
    (void)context;
    made(*fd);
    if (!is_filtered)
        parcel_open(*fd);
}

EXPORT ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    struct io io = {.fd = fd, .flags = flags};
    if (message && table_get(fd, TABLE_SOCKET))
        io = (struct io){fd, message->msg_iov, message->msg_iovlen, .flags = flags};
    if (!message || !io_receive(&io)) {
        ssize_t got = io_received(&io, REAL(recvmsg)(fd, message, flags));
        if (got >= 0 && message)
            each_descriptor(message, arrived, NULL);
        return got;
    }
    if (io.result >= 0) {
        message->msg_namelen = message->msg_name ? 0 : message->msg_namelen;
        message->msg_controllen = 0;
        message->msg_flags = flags & MSG_CMSG_CLOEXEC;
    }
    return io.result;
}

EXPORT int recvmmsg(int fd, struct mmsghdr *vmessages, unsigned vlen, int flags,
                    struct timespec *tmo)
{
    if (!table_get(fd, TABLE_SOCKET) || !vmessages) {
        int count = REAL(recvmmsg)(fd, vmessages, vlen, flags, tmo);
        for (int i = 0; vmessages && i < count; i++)
            each_descriptor(&vmessages[i].msg_hdr, arrived, NULL);
        return count;
    }
    uint64_t deadline = tmo ? deadline_after(from_timespec(tmo)) : VBL_NEVER;
    unsigned count = 0;
    for (; count < VBL_MIN(vlen, IOV_MAX) && (!count || time_until(deadline)); count++) {
        int more = count && (flags & MSG_WAITFORONE) ? MSG_DONTWAIT : 0;
        ssize_t got = recvmsg(fd, &vmessages[count].msg_hdr, (flags & ~MSG_WAITFORONE) | more);
        if (got < 0)
            return count ? (int)count : -1;
        vmessages[count].msg_len = (unsigned)got;
    }
    return (int)count;
}

EXPORT ssize_t checked_read(int fd, void *to, size_t size, size_t room) __asm__("__read_chk");
ssize_t checked_read(int fd, void *to, size_t size, size_t room)
{
    if (size > room)
        overflow();
    return read(fd, to, size);
}

EXPORT ssize_t checked_recv(int fd, void *to, size_t size, size_t room,
                            int flags) __asm__("__recv_chk");
ssize_t checked_recv(int fd, void *to, size_t size, size_t room, int flags)
{
    if (size > room)
        overflow();
    return recv(fd, to, size, flags);
}

EXPORT ssize_t checked_recvfrom(int fd, void *to, size_t size, size_t room, int flags,
                                struct sockaddr *from, socklen_t *length) __asm__("__recvfrom_chk");
ssize_t checked_recvfrom(int fd, void *to, size_t size, size_t room, int flags,
                         struct sockaddr *from, socklen_t *length)
{
    if (size > room)
        overflow();
    return recvfrom(fd, to, size, flags, from, length);
}

EXPORT ssize_t write(int fd, const void *buf, size_t n)
{
    struct io io = ONE(fd, buf, n, 0);
    return io_send(&io) ? io.result : io_sent(&io, REAL(write)(fd, buf, n));
}

EXPORT ssize_t writev(int fd, const struct iovec *iovec, int count)
{
    struct io io = {.fd = fd, .parts = iovec, .count = (size_t)count};
    return io_send(&io) ? io.result : io_sent(&io, REAL(writev)(fd, iovec, count));
}

EXPORT ssize_t send(int fd, const void *buf, size_t n, int flags)
{
    struct io io = ONE(fd, buf, n, flags);
    return io_send(&io) ? io.result : io_sent(&io, REAL(send)(fd, buf, n, flags));
}

EXPORT ssize_t sendto(int fd, const void *buf, size_t n, int flags, __CONST_SOCKADDR_ARG addr,
                      socklen_t addr_len)
{
    struct io io = ONE(fd, buf, n, flags);
    return io_send(&io) ? io.result : io_sent(&io, REAL(sendto)(fd, buf, n, flags, addr, addr_len));
}

static void leaves(int *fd, void *context)
{
    bool *has_unread = context;
    epoll_nest(*fd);
    struct sock *sock = sock_lock(*fd);
    if (!sock)
        return;
    sock_demote(sock, WHY_PASSED);
    *has_unread |= unread_size(sock) != 0;
    sock_unlock(sock);
}

/* The kernel takes no more in one message. */
struct parcels {
    int fds[253];
    size_t count;
};

static void wrap(int *fd, void *context)
{
    struct parcels *parcels = context;
    struct sock *sock = parcels->count < VBL_COUNT(parcels->fds) ? sock_lock(*fd) : NULL;
    if (!sock)
        return;
    int parcel = parcel_make(sock);
    if (parcel >= 0)
        *fd = parcels->fds[parcels->count++] = parcel;
    sock_unlock(sock);
}

static ssize_t send_parcels(int fd, struct msghdr message, int flags)
{
    struct scratch scratch;
    struct parcels parcels = {.count = 0};
    void *control = scratch_get(&scratch, message.msg_controllen);
    if (!control)
        return as_libc(-ENOBUFS);
    message.msg_control = memcpy(control, message.msg_control, message.msg_controllen);
    each_descriptor(&message, wrap, &parcels);
    ssize_t sent = REAL(sendmsg)(fd, &message, flags);
    enter();
    while (parcels.count)
        close(parcels.fds[--parcels.count]);
    scratch_put(&scratch);
    leave();
    return sent;
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (!message)
        return REAL(sendmsg)(fd, message, flags);
    bool has_unread = false;
    if (message->msg_controllen) {
        fd_demote(fd, WHY_CALL);
        each_descriptor((struct msghdr *)message, leaves, &has_unread);
    }
    if (has_unread)
        return send_parcels(fd, *message, flags);
    struct io io = {fd, message->msg_iov, message->msg_iovlen, .flags = flags};
    return io_send(&io) ? io.result : io_sent(&io, REAL(sendmsg)(fd, message, flags));
}

static bool passes_descriptors(struct mmsghdr *messages, unsigned count)
{
    bool has_unread = false;
    for (unsigned i = 0; i < count; i++)
        each_descriptor(&messages[i].msg_hdr, leaves, &has_unread);
    return has_unread;
}

EXPORT int sendmmsg(int fd, struct mmsghdr *vmessages, unsigned vlen, int flags)
{
    vlen = VBL_MIN(vlen, IOV_MAX);
    if (!vmessages || (!table_get(fd, TABLE_SOCKET) && !passes_descriptors(vmessages, vlen)))
        return REAL(sendmmsg)(fd, vmessages, vlen, flags);
    for (unsigned count = 0; count < vlen; count++) {
        const struct msghdr *message = &vmessages[count].msg_hdr;
        ssize_t sent = sendmsg(fd, message, flags);
        if (sent < 0)
            return count ? (int)count : -1;
        vmessages[count].msg_len = (unsigned)sent;
        if ((size_t)sent < vbl_gather_start(message->msg_iov, message->msg_iovlen).left)
            return (int)count + 1;
    }
    return (int)vlen;
}
