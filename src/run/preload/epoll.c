/* The life of an epoll of the program's. */
#include <sys/random.h>

#include "run/preload/watch.h"

struct pool epolls = POOL_OF(struct epoll);

static void choose_tags(void)
{
    uint64_t random = vbl_clock();
    (void)!getrandom(&random, sizeof random, GRND_NONBLOCK);
    /* These top bits are in no pointer and no small number. */
    tag_base = (random >> 4 | (uint64_t)0xa << 60) / TABLE_SIZE * TABLE_SIZE;
}

void epoll_opened(int fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct epoll *epoll = fd >= 0 && fd < TABLE_SIZE ? pool_get(&epolls) : NULL;
    if (!epoll)
        return;
    lock(&epoll->lock);
    pthread_once(&once, choose_tags);
    epoll->fd = fd;
    epoll->fd_count = 1;
    epoll->is_nested = false;
    epoll->has_orphans = false;
    vbl_list_init(&epoll->hot);
    table_set(fd, TABLE_EPOLL, epoll);
    unlock(&epoll->lock);
}

static struct epoll *lock_epoll(int fd)
{
    struct epoll *epoll = table_get(fd, TABLE_EPOLL);
    if (!epoll)
        return NULL;
    lock(&epoll->lock);
    if (table_get(fd, TABLE_EPOLL) == epoll)
        return epoll;
    unlock(&epoll->lock);
    return NULL;
}

void epoll_copied(int fd, int copy)
{
    if (copy >= TABLE_SIZE)
        epoll_nest(fd);
    struct epoll *epoll = copy < TABLE_SIZE ? lock_epoll(fd) : NULL;
    if (!epoll)
        return;
    epoll->fd_count++;
    table_set(copy, TABLE_EPOLL, epoll);
    unlock(&epoll->lock);
}

static void cool(struct watch *watch)
{
    struct sock *sock = watch->sock;
    lock(&sock->lock);
    watch_free(watch);
    sock_unlock(sock);
}

static void end(struct epoll *epoll)
{
    for (struct sock *sock = NULL; epoll->watch_count && (sock = pool_next(&socks, sock));) {
        lock(&sock->lock);
        watches_forget_epoll(sock, epoll);
        sock_unlock(sock);
    }
    for (struct watch *watch = atomic_exchange(&epoll->heated, NULL), *next; watch; watch = next) {
        next = watch->next_heated;
        cool(watch);
    }
    for (struct watch *watch; (watch = VBL_POP(struct watch, &epoll->hot, node));)
        cool(watch);
    lock(&epoll->kick_lock);
    own_close(&epoll->kick);
    unlock(&epoll->kick_lock);
    epoll->generation++;
}

void epoll_forget(int fd)
{
    struct epoll *epoll = lock_epoll(fd);
    if (!epoll)
        return;
    bool last = !--epoll->fd_count;
    if (last)
        end(epoll);
    else if (epoll->fd == fd)
        epoll->fd = table_twin(fd);
    table_set(fd, TABLE_EPOLL, NULL);
    unlock(&epoll->lock);
    if (last)
        pool_put(&epolls, epoll);
}

static void demote_if_nested(struct sock *sock)
{
    for (const struct watch *watch = sock->watches; watch; watch = watch->next) {
        if (watch->epoll->is_nested) {
            sock_demote(sock, WHY_EPOLL);
            return;
        }
    }
}

void epoll_nest(int fd)
{
    struct epoll *epoll = table_get(fd, TABLE_EPOLL);
    if (epoll && !atomic_exchange(&epoll->is_nested, true) && epoll->watch_count)
        sock_each(demote_if_nested);
}

void epoll_release_kicks(void)
{
    POOL_EACH (epoll, struct epoll, &epolls) {
        lock(&epoll->kick_lock);
        if (!epoll->sleepers && !epoll->is_nested)
            own_close(&epoll->kick);
        unlock(&epoll->kick_lock);
    }
}
