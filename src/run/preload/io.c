#include "run/preload/io.h"

#include "run/preload/ps.h"
#include "run/preload/spin.h"

#define PROMISING_CALLS 4096

struct sock *io_begin(struct io *io)
{
    if (!table_get(io->fd, TABLE_SOCKET) || inside())
        return NULL;
    pthread_testcancel();
    if (VBL_UNLIKELY(chores_due[CHORE_MEET] != VBL_NEVER))
        chores_run();
    struct sock *sock = sock_lock(io->fd);
    if (!sock)
        return NULL;
    io->generation = sock->generation;
    io_check_budget(sock);
    meet_count(sock);
    if (VBL_UNLIKELY(settings.promotion) && !sock->meeting.has_waited && sock->meeting.step &&
        !meet_wait(sock))
        return NULL;
    if (sock->link.input == FLOW_WAITING || sock->link.output == FLOW_WAITING)
        link_advance(sock);
    return sock;
}

bool io_gather(const struct io *io, struct vbl_gather *gather)
{
    if (io->count > IOV_MAX || !io->parts)
        return false;
    for (size_t i = 0; i < io->count; i++)
        if (io->parts[i].iov_len > SSIZE_MAX / IOV_MAX ||
            (io->parts[i].iov_len && !io->parts[i].iov_base && !(io->flags & MSG_TRUNC)))
            return false;
    *gather = vbl_gather_start(io->parts, io->count);
    return true;
}

void io_moved(struct sock *sock, size_t size, bool in)
{
    sock->bytes[in] += size;
    ps_update(sock);
    sock->tally.used |= size != 0;
    sock->calls += size / (IO_LONG / 4);
    /* The budget is for bytes that can go in a lane. */
    bool is_fast = sock->link.out.records || sock->link.in.records;
    sock->link.budget -= is_fast ? (int64_t)size : 0;
    /* A writer that left now could not keep this write before its next one: see order.c. */
    if (in)
        io_check_budget(sock);
}

void io_check_budget(struct sock *sock)
{
    if (VBL_UNLIKELY(sock->link.budget < 0)) {
        sock_demote(sock, WHY_RANDOM);
        sock->meeting.has_waited = false;
    }
}

bool io_may_be_promoted(const struct sock *sock, size_t size)
{
    return size >= IO_LONG && !sock->barred && sock->calls < PROMISING_CALLS;
}

uint64_t io_deadline(const struct sock *sock, int option)
{
    struct timeval time = {0};
    getsockopt(sock->fd, SOL_SOCKET, option, &time, &(socklen_t){sizeof time});
    uint64_t timeout = (uint64_t)time.tv_sec * 1000 * VBL_MS + (uint64_t)time.tv_usec * VBL_US;
    return timeout ? deadline_after(timeout) : VBL_NEVER;
}
