/* Finding and locking socks, and counting those who sleep on one. */
#include "run/preload/sock.h"

#include <sched.h>

struct pool socks = POOL_OF(struct sock);

struct sock *sock_lock_slowly(int fd)
{
    for (struct sock *sock; (sock = table_get(fd, TABLE_SOCKET)); sched_yield()) {
        lock(&sock->lock);
        if (table_get(fd, TABLE_SOCKET) == sock &&
            (!sock->swapped.by || sock->swapped.by == &guard))
            return sock;
        sock_unlock(sock);
    }
    return NULL;
}

void sock_each(void (*visit)(struct sock *sock))
{
    POOL_EACH (sock, struct sock, &socks) {
        lock(&sock->lock);
        if (sock->fd_count)
            visit(sock);
        sock_unlock(sock);
    }
}

void sock_sleep(struct sock *sock)
{
    if (!sock->sleepers++ && sock_reads_lane(sock))
        sock->link.in.lane->gate |= LANE_ASLEEP;
}

void sock_wake(struct sock *sock)
{
    if (!--sock->sleepers && sock_reads_lane(sock))
        sock->link.in.lane->gate &= ~(uint64_t)LANE_ASLEEP;
}

void sock_note_why(struct sock *sock, enum why why)
{
    if (!sock->barred && sock->tally.why != why &&
        (sock->link.lanes || (why >= WHY_EXEC && sock->tally.used)))
        report_say_why(sock->fd, why);
    if (!sock->barred)
        sock->tally.why = why;
    if (why < WHY_EXEC)
        return;
    sock->barred = true;
    sock->next_call = UINT64_MAX;
    if (sock->family)
        sock->family->barred = true;
}
