/* Calls that move bytes between a socket and a file, or through stdio. */
#include "run/calls/calls.h"

#include <aio.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/sendfile.h>

#include "run/preload/poll.h"

#define PIECE (128 * VBL_KIB)

static bool has_unread(int fd, enum why why)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return false;
    sock_demote(sock, why);
    bool has = unread_size(sock);
    sock_unlock(sock);
    return has;
}

void read_unseen(int fd, enum why why)
{
    struct sock *sock = has_unread(fd, why) ? sock_lock(fd) : NULL;
    if (!sock)
        return;
    sock_reset(sock);
    sock_unlock(sock);
}

/* A pipe takes this much whole or not at all. */
static ssize_t move_unread(int from, int to, size_t size, unsigned flags)
{
    char bytes[PIPE_BUF];
    if ((flags & SPLICE_F_NONBLOCK) && !REAL(poll)(&(struct pollfd){to, POLLOUT, 0}, 1, 0))
        return as_libc(-EAGAIN);
    ssize_t moved = recv(from, bytes, VBL_MIN(size, sizeof bytes), MSG_PEEK);
    if (moved > 0 && (moved = write(to, bytes, (size_t)moved)) > 0)
        recv(from, bytes, (size_t)moved, 0);
    return moved;
}

EXPORT ssize_t splice(int fdin, off64_t *offin, int fdout, off64_t *offout, size_t len,
                      unsigned flags)
{
    fd_demote(fdout, WHY_CALL);
    if (has_unread(fdin, WHY_CALL) && len && !offin && !offout && fcntl(fdout, F_GETPIPE_SZ) > 0)
        return move_unread(fdin, fdout, len, flags);
    return REAL(splice)(fdin, offin, fdout, offout, len, flags);
}

/* Returns how much was sent, or -1. `*failed` says that the file cannot be read like this. */
static ssize_t copy_file(int to, int from, off_t at, size_t size, bool *failed)
{
    struct scratch scratch;
    char *bytes = scratch_get(&scratch, VBL_MIN(size, PIECE));
    size_t done = 0;
    ssize_t got = -1, sent = 0;
    while (bytes && done < size &&
           (got = pread(from, bytes, VBL_MIN(size - done, PIECE), at + (off_t)done)) > 0 &&
           (sent = send(to, bytes, (size_t)got, done ? MSG_NOSIGNAL : 0)) > 0) {
        done += (size_t)sent;
        if (sent < got)
            break;
    }
    scratch_put(&scratch);
    *failed = !done && got < 0;
    return done || sent >= 0 ? (ssize_t)done : -1;
}

EXPORT ssize_t sendfile(int out_fd, int in_fd, off_t *offset, size_t count)
{
    if (has_unread(in_fd, WHY_CALL) && count && !offset && fcntl(out_fd, F_GETPIPE_SZ) > 0)
        return move_unread(in_fd, out_fd, count, 0);
    struct io io = {.fd = out_fd};
    struct sock *sock = count ? io_begin(&io) : NULL;
    if (!sock)
        return REAL(sendfile)(out_fd, in_fd, offset, count);
    bool failed = false, is_linked = sock->link.lanes;
    sock->sending += !is_linked;
    io.sock = is_linked ? NULL : sock;
    sock_unlock(sock);
    if (is_linked) {
        off_t at = offset ? *offset : lseek(in_fd, 0, SEEK_CUR);
        ssize_t sent = copy_file(out_fd, in_fd, at, VBL_MIN(count, INT_MAX), &failed);
        if (sent > 0 && offset)
            *offset += sent;
        else if (sent > 0)
            lseek(in_fd, sent, SEEK_CUR);
        if (!failed)
            return sent;
        fd_demote(out_fd, WHY_CALL);
    }
    return io_sent(&io, REAL(sendfile)(out_fd, in_fd, offset, count));
}
ALIAS(sendfile64, sendfile);

/* ---- libc makes these calls without going through its public names ---- */

EXPORT FILE *fdopen(int fd, const char *modes)
{
    struct sock *sock = sock_lock(fd);
    if (sock) {
        stdio_may_use(sock);
        sock_unlock(sock);
    }
    return REAL(fdopen)(fd, modes);
}

EXPORT int fclose(FILE *stream)
{
    if (stream)
        forget(stream->_fileno);
    return REAL(fclose)(stream);
}

EXPORT int vdprintf(int fd, const char *fmt, va_list arg)
{
    fd_demote(fd, WHY_STDIO);
    return REAL(vdprintf)(fd, fmt, arg);
}

EXPORT int dprintf(int fd, const char *fmt, ...)
{
    va_list values;
    va_start(values, fmt);
    int size = vdprintf(fd, fmt, values);
    va_end(values);
    return size;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): libc's names */
EXPORT int __vdprintf_chk(int fd, int level, const char *format, va_list values)
{
    fd_demote(fd, WHY_STDIO);
    return REAL(__vdprintf_chk)(fd, level, format, values);
}

EXPORT int __dprintf_chk(int fd, int level, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    int size = __vdprintf_chk(fd, level, format, values);
    va_end(values);
    return size;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

EXPORT int aio_read(struct aiocb *aiocbp)
{
    read_unseen(aiocbp->aio_fildes, WHY_CALL);
    return REAL(aio_read)(aiocbp);
}
ALIAS(aio_read64, aio_read);

EXPORT int aio_write(struct aiocb *aiocbp)
{
    fd_demote(aiocbp->aio_fildes, WHY_CALL);
    return REAL(aio_write)(aiocbp);
}
ALIAS(aio_write64, aio_write);

EXPORT int lio_listio(int mode, struct aiocb *const list[], int nent, struct sigevent *sig)
{
    for (int i = 0; i < nent; i++)
        if (list[i] && list[i]->aio_lio_opcode == LIO_READ)
            read_unseen(list[i]->aio_fildes, WHY_CALL);
        else if (list[i])
            fd_demote(list[i]->aio_fildes, WHY_CALL);
    return REAL(lio_listio)(mode, list, nent, sig);
}
ALIAS(lio_listio64, lio_listio);
