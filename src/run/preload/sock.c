/* A sock's life: its descriptors, and its ways back to TCP. */
#include "run/preload/sock.h"

#include <sched.h>
#include <unistd.h>

#include "run/preload/watch.h"

struct pool socks = POOL_OF(struct sock);

static void add_descriptor(struct sock *sock, int fd)
{
    sock->fd_count++;
    table_set(fd, TABLE_SOCKET, sock);
    if (fd <= STDERR_FILENO)
        stdio_may_use(sock);
}

struct sock *sock_open(int fd)
{
    if (fd < 0 || fd >= TABLE_SIZE)
        return NULL;
    struct sock *sock = pool_get(&socks);
    if (!sock)
        return NULL;
    lock(&sock->lock);
    memset(&sock->fd, 0, sizeof *sock - offsetof(struct sock, fd));
    sock->fd = fd;
    add_descriptor(sock, fd);
    return sock;
}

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

void sock_settle(struct sock *sock)
{
    sock->active = sock->link.lanes || sock->unread.bytes || sock->error;
    sock->kernel_changed = true;
    watches_settle(sock);
}

void sock_demote(struct sock *sock, enum why why)
{
    if (!sock->barred && sock->tally.why != why &&
        (sock->link.lanes || (why >= WHY_EXEC && sock->tally.used)))
        report_say_why(sock->fd, why);
    if (!sock->barred)
        sock->tally.why = why;
    if (why >= WHY_EXEC) {
        sock->barred = true;
        sock->next_call = UINT64_MAX;
        family_bar(sock);
    }
    meet_cancel(sock);
    if (sock->link.lanes && link_shut_input(sock))
        unread_gather(sock);
    link_drop(sock);
}

void sock_reset(struct sock *sock)
{
    /* The reset comes first, or the peer could take the end of the lane for an orderly one. */
    (void)connect(sock->fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    (void)shutdown(sock->fd, SHUT_RDWR); /* Reads now end as they do after a reset. */
    int error;
    (void)getsockopt(sock->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    sock->error = ECONNRESET;
    link_drop(sock);
    unread_drop(sock);
    sock->barred = false;
    sock_demote(sock, WHY_DAMAGED);
}

void fd_demote(int fd, enum why why)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return;
    sock_demote(sock, why);
    sock_unlock(sock);
}

void fd_copied(int fd, int copy)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return;
    if (copy < TABLE_SIZE)
        add_descriptor(sock, copy);
    else
        sock_demote(sock, WHY_CALL);
    sock_unlock(sock);
}

static void end(struct sock *sock)
{
    meet_cancel(sock);
    meet_learn(sock);
    link_shut_input(sock);
    unread_abandon(sock);
    family_leave(sock);
    link_drop(sock);
    unread_drop(sock);
    report_add(sock->fd, &sock->tally);
    sock->generation++;
}

void fd_forget(int fd)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return;
    bool last = sock->fd_count == 1;
    watches_forget(sock, fd, last);
    if (last)
        end(sock);
    else if (sock->fd == fd)
        sock->fd = table_twin(fd);
    sock->fd_count--;
    table_set(fd, TABLE_SOCKET, NULL);
    sock_unlock(sock);
    if (last)
        pool_put(&socks, sock);
}
