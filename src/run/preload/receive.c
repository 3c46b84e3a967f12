/* A read, with its waiting. It sleeps in a real recv that peeks, so timeouts, signals and
 * cancellation are the kernel's own. */
#include "run/preload/io.h"
#include "run/preload/spin.h"

struct wait {
    struct spin spin;
    unsigned handled;
    uint64_t deadline; /* It is 0 until it has been read. */
    bool has_slept, saw_input;
};

/* These return a negative errno, or 0 to look again. */
static int spin_once(struct sock *sock, struct io *io, struct wait *wait)
{
    /* A lane's end and a tail have no record that is waiting, so those are found between rounds. */
    for (uint64_t end = wait->spin.now + SPIN_ROUND; wait->spin.now < end;) {
        sock_unlock(sock);
        bool goes_on = spin_goes_on(&wait->spin);
        if (!sock_relock(sock, io->generation))
            return IO_CLOSED;
        if (!goes_on || input_is_waiting(sock))
            break;
    }
    return 0;
}

static int peek(int fd, struct wait *wait)
{
    int before = errno, result = (int)REAL(recv)(fd, &(char){0}, 1, MSG_PEEK);
    wait->saw_input = result > 0;
    result = result < 0 ? -errno : 0;
    errno = before;
    return result;
}

static int poll_with_bell(struct pollfd fds[2], bool briefly, const struct wait *wait)
{
    uint64_t left = time_until(wait->deadline);
    struct timespec time = as_timespec(briefly ? VBL_MIN(left, VBL_MS) : left);
    int before = errno;
    REAL(ppoll)(fds, 2, left == VBL_NEVER && !briefly ? NULL : &time, NULL);
    errno = before;
    return left ? 0 : -EAGAIN;
}

static int sleep_once(struct sock *sock, struct io *io, struct wait *wait)
{
    const struct link *link = &sock->link;
    bool unaware = !sock_reads_lane(sock), relayed = !unaware && link->relayed;
    /* A second peek would start the timeout again. */
    bool polls = relayed || (wait->deadline && wait->deadline != VBL_NEVER);
    if (!wait->deadline && (relayed || (io->flags & MSG_WAITALL)))
        wait->deadline = io_deadline(sock, SO_RCVTIMEO);
    struct pollfd fds[] = {{link->is_held ? -1 : io->fd, POLLIN, 0},
                           {relayed ? link->bell.fd : -1, POLLIN, 0}};
    bool briefly = link->is_held || sock->sleepers;
    sock->unaware += unaware;
    sock_sleep(sock);
    int result = 0;
    if (!input_is_waiting(sock)) {
        sock_unlock(sock);
        chores_run();
        if (!guard_interrupted(wait->handled))
            result = polls ? poll_with_bell(fds, briefly, wait) : peek(io->fd, wait);
        if (!sock_relock(sock, io->generation))
            return IO_CLOSED;
    }
    sock_wake(sock);
    sock->unaware -= unaware;
    wait->has_slept = true;
    if (!result || result == -EAGAIN || result == -EINTR)
        return result;
    /* The peek has taken the socket's error, and records may come before that. */
    sock->error = -result;
    sock_settle(sock);
    return 0;
}

static int wait_once(struct sock *sock, struct io *io, struct wait *wait)
{
    bool waits = !sock->nonblocking && !(io->flags & MSG_DONTWAIT);
    if ((!waits || wait->has_slept || sock->error) && input_probe(sock))
        return 0;
    if (!waits)
        return -EAGAIN;
    if (guard_interrupted(wait->handled))
        return -EINTR;
    if (sock_reads_lane(sock) && spin_goes_on(&wait->spin))
        return spin_once(sock, io, wait);
    return sleep_once(sock, io, wait);
}

static int take_error(struct sock *sock)
{
    int error = sock->error;
    sock->error = 0;
    sock_settle(sock);
    return -error;
}

/* Returns with the sock unlocked. */
static ssize_t receive(struct sock *sock, struct io *io, struct vbl_gather to)
{
    size_t size = to.left;
    bool peeks = io->flags & MSG_PEEK;
    struct wait wait = {.handled = guard.handled};
    int result = 0;
    for (;;) {
        size_t before = to.left;
        bool ended = input_take(sock, &to, io->flags & (MSG_PEEK | MSG_TRUNC));
        if (to.left != before) {
            spin_end(&wait.spin);
            wait.has_slept = false;
            io_moved(sock, peeks ? 0 : before - to.left, true);
        }
        if (!to.left || (to.left < size && (peeks || !(io->flags & MSG_WAITALL))))
            break;
        if (sock->error && !sock_reads_lane(sock) && to.left == size)
            result = take_error(sock);
        if (ended || result || (sock->error && !sock_reads_lane(sock)))
            break;
        if (to.left != before) {
            meet_count(sock);
            link_advance(sock);
        } else if ((result = wait_once(sock, io, &wait)) ||
                   (to.left < size && guard.handled != wait.handled)) {
            break;
        }
    }
    if (result != IO_CLOSED)
        sock_unlock(sock);
    else /* As after the shutdown that usually comes first, unless bytes have gone with it. */
        result = wait.saw_input ? -ECONNRESET : 0;
    return to.left < size ? (ssize_t)(size - to.left) : result;
}

/* Nothing wakes a peek at the unread bytes when more come after them, so it looks now and then. */
static ssize_t peek_all(struct sock *sock, struct io *io, struct vbl_gather to)
{
    unsigned handled = guard.handled;
    uint64_t deadline =
        sock->nonblocking || (io->flags & MSG_DONTWAIT) ? 0 : io_deadline(sock, SO_RCVTIMEO);
    for (;;) {
        struct pollfd state = {io->fd, POLLRDHUP, 0};
        bool ended = poll(&state, 1, 0) && sock_ready(sock, state.revents, POLLRDHUP, &(bool){0});
        ssize_t got = receive(sock, io, to);
        if (got <= 0 || (size_t)got == to.left || ended || guard.handled != handled ||
            !time_until(deadline))
            return got;
        nanosleep(&(struct timespec){.tv_nsec = VBL_MS}, NULL);
        if (!sock_relock(sock, io->generation))
            return got;
    }
}

/* A recv of no bytes waits for input as any other does. */
static ssize_t await_input(struct sock *sock, struct io *io)
{
    io->flags = (io->flags & MSG_DONTWAIT) | MSG_PEEK;
    ssize_t got = receive(sock, io, vbl_gather_start(&(struct iovec){&(char){0}, 1}, 1));
    return VBL_MIN(got, 0);
}

bool io_receive(struct io *io)
{
    struct sock *sock = io_begin(io);
    if (!sock)
        return false;
    struct vbl_gather to = {0};
    bool valid = io_gather(io, &to), is_stream = !(io->flags & (MSG_OOB | MSG_ERRQUEUE));
    bool in_pieces =
        (io->flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL && io_may_be_promoted(sock, to.left);
    if (!is_stream || !(sock->active || in_pieces)) {
        io->sock = is_stream ? sock : NULL;
        sock->unaware += is_stream;
        sock_unlock(sock);
        return false;
    }
    if (!valid) {
        sock_unlock(sock);
        io->result = io->count > IOV_MAX ? -EINVAL : -EFAULT;
    } else if (!to.left) {
        io->result = await_input(sock, io);
    } else if ((io->flags & (MSG_WAITALL | MSG_PEEK)) == (MSG_WAITALL | MSG_PEEK)) {
        io->result = peek_all(sock, io, to);
    } else {
        io->result = receive(sock, io, to);
    }
    io->result = as_libc(io->result);
    return true;
}

ssize_t io_received(const struct io *io, ssize_t result)
{
    struct sock *sock = io->sock;
    if (!sock || !sock_relock(sock, io->generation))
        return result;
    sock->unaware--;
    if (result > 0 && !(io->flags & MSG_PEEK)) {
        sock->received += (uint64_t)result;
        sock->tally.bytes_tcp += (uint64_t)result;
        sock->kernel_changed = true;
        io_moved(sock, (size_t)result, true);
    }
    link_advance(sock);
    sock_unlock(sock);
    return result;
}
