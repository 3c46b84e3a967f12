/* A write, with its waiting. Whatever goes on TCP goes in a real send, so errors, SIGPIPE and
 * timeouts are the kernel's own. */
#include "run/preload/io.h"
#include "run/preload/spin.h"
#include "run/preload/watch.h"

/* Any other flag asks for something that only TCP has. */
#define PLAIN_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR | MSG_CONFIRM | MSG_DONTROUTE)
#define SHORT 1 /* The kernel has taken only part, so the call is over. */

static ssize_t send_parts(int fd, struct msghdr *message, int flags)
{
    int before = errno;
    const struct iovec *part = message->msg_iov;
    ssize_t sent = message->msg_iovlen == 1 ? REAL(send)(fd, part->iov_base, part->iov_len, flags)
                                            : REAL(sendmsg)(fd, message, flags);
    sent = sent < 0 ? -errno : sent;
    errno = before;
    return sent;
}

/* These return 0 to go on, SHORT, or a negative errno. */
static int send_on_tcp(struct sock *sock, struct io *io, struct vbl_gather *from, int flags)
{
    struct iovec parts[SLICE_PARTS];
    size_t promised = output_promise(sock, from->left), size = 0;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = slice(*from, promised, parts)};
    for (size_t i = 0; i < message.msg_iovlen; i++)
        size += parts[i].iov_len;
    /* With the lock, no other write can come between a record and its tail. */
    if (!(flags & MSG_DONTWAIT))
        sock_unlock(sock);
    ssize_t sent = send_parts(io->fd, &message, flags);
    vbl_gather_skip(from, (size_t)VBL_MAX(sent, 0));
    if (!(flags & MSG_DONTWAIT) && !sock_relock(sock, io->generation))
        return IO_CLOSED;
    output_sent(sock, promised, (size_t)VBL_MAX(sent, 0));
    return sent < 0 ? (int)sent : (size_t)sent < size ? SHORT : 0;
}

static int wait_for_room(struct sock *sock, struct io *io, struct spin *spin, uint64_t *deadline)
{
    bool spins = spin_goes_on(spin);
    if (!spins && !*deadline)
        *deadline = io_deadline(sock, SO_SNDTIMEO);
    if (!spins && !time_until(*deadline))
        return -EAGAIN;
    sock_unlock(sock);
    int before = errno;
    if (!spins)
        nanosleep(&(struct timespec){.tv_nsec = OUTPUT_SLICE}, NULL);
    errno = before;
    return sock_relock(sock, io->generation) ? 0 : IO_CLOSED;
}

/* Returns with the sock unlocked. */
static ssize_t transmit(struct sock *sock, struct io *io, struct vbl_gather from)
{
    size_t size = from.left;
    bool waits = !sock->nonblocking && !(io->flags & MSG_DONTWAIT);
    unsigned handled = guard.handled;
    struct spin spin = {0};
    uint64_t deadline = 0;
    int result = 0;
    while (from.left && !result) {
        struct vbl_gather start = from;
        size_t before = from.left;
        /* Once some bytes have gone, TCP raises no SIGPIPE. */
        int flags = (io->flags & MSG_NOSIGNAL) | (from.left < size ? MSG_NOSIGNAL : 0);
        enum output output = sock->error ? OUTPUT_TO_TCP : output_put(sock, &from);
        bool owes_tail = output == OUTPUT_PUT && sock->link.promised > sock->sent;
        if (sock->error) {
            result = -sock->error;
            sock->error = from.left < size ? sock->error : 0;
            sock_settle(sock);
        } else if (output == OUTPUT_TO_TCP || owes_tail) {
            result = send_on_tcp(sock, io, &from, flags | MSG_DONTWAIT);
            /* The kernel starts the timeout again for each piece. */
            bool blocks = waits && (result == SHORT || result == -EAGAIN);
            if (blocks && !deadline)
                deadline = io_deadline(sock, SO_SNDTIMEO);
            if (blocks && time_until(deadline))
                result = send_on_tcp(sock, io, &from, flags);
            /* Nobody will read the record, so the write fails as a whole. */
            if (result == -EPIPE || result == -ECONNRESET) {
                from = owes_tail ? start : from;
                sock->link.checked_at = 0;
            }
        } else if (output == OUTPUT_FULL) {
            result = waits ? wait_for_room(sock, io, &spin, &deadline) : -EAGAIN;
        }
        if (result == IO_CLOSED)
            break;
        /* The error is for the next call, as this one has a count to return. */
        if (from.left < size && (result == -ECONNRESET || result == -ETIMEDOUT)) {
            sock->error = -result;
            sock_settle(sock);
        }
        if (from.left != before) {
            spin_end(&spin);
            io_moved(sock, before - from.left, false);
        }
        if (from.left && from.left != before && !result) {
            io_check_budget(sock);
            meet_count(sock);
            link_advance(sock);
        }
        if (!result && guard.handled != handled && (from.left < size || guard_interrupted(handled)))
            result = -EINTR;
    }
    if (result != IO_CLOSED) {
        if (from.left)
            watches_refused(sock);
        sock_unlock(sock);
    }
    return from.left < size ? (ssize_t)(size - from.left) : result == IO_CLOSED ? -EBADF : result;
}

bool io_send(struct io *io)
{
    struct sock *sock = io_begin(io);
    if (!sock || !order_before_write(sock))
        return false;
    if (io->flags & ~PLAIN_FLAGS)
        sock_demote(sock, WHY_CALL);
    struct vbl_gather from = {0};
    if (!io_gather(io, &from) || !from.left || (io->flags & ~PLAIN_FLAGS) ||
        !(sock->active || io_may_be_promoted(sock, from.left))) {
        io->sock = sock;
        sock->sending++;
        sock_unlock(sock);
        return false;
    }
    io->result = as_libc(transmit(sock, io, from));
    return true;
}

ssize_t io_sent(const struct io *io, ssize_t result)
{
    struct sock *sock = io->sock;
    if (!sock || !sock_relock(sock, io->generation))
        return result;
    sock->sending--;
    sock->kernel_changed = true;
    /* sendfile has no parts, and so always counts as cut short. */
    if (sock->watches &&
        (result < 0 || !io->parts || (size_t)result < vbl_gather_start(io->parts, io->count).left))
        watches_refused(sock);
    if (result > 0) {
        sock->sent += (uint64_t)result;
        sock->tally.bytes_tcp += (uint64_t)result;
        io_moved(sock, (size_t)result, false);
        if (sock->must_push && !(io->flags & MSG_MORE))
            link_push(sock);
    }
    link_advance(sock);
    sock_unlock(sock);
    return result;
}
