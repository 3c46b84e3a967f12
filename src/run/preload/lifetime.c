/* A sock lives as long as this process has a descriptor for its socket. */
#include "run/preload/ps.h"
#include "run/preload/watch.h"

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
    ps_remove(sock);
    sock->generation++;
}

/* It unlocks. */
static void remove_descriptor(struct sock *sock, int fd, bool is_closed)
{
    bool last = sock->fd_count == 1;
    /* The number may be another file's by now. */
    if (sock->fd == fd && (is_closed || !last))
        sock->fd = last ? -1 : table_twin(fd);
    watches_forget(sock, fd, last);
    if (last)
        end(sock);
    sock->fd_count--;
    table_set(fd, TABLE_SOCKET, NULL);
    sock_unlock(sock);
    if (last)
        pool_put(&socks, sock);
}

void fd_forget(int fd, bool is_closed)
{
    struct sock *sock = sock_lock(fd);
    if (sock)
        remove_descriptor(sock, fd, is_closed);
}

bool fd_forget_if_plain(int fd)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return false;
    bool is_plain = sock->fd_count == 1 && !sock->active && !sock->family && !sock->barred &&
                    !sock->meeting.first_call && !sock->meeting.step;
    if (is_plain)
        remove_descriptor(sock, fd, false);
    else
        sock_unlock(sock);
    return is_plain;
}
