/* A link belongs to one process, so a fork sends every connection back to TCP. The processes that
 * then hold a socket count themselves in shared memory, and the last one may promote it again. */
#include <sys/mman.h>
#include <unistd.h>

#include "run/preload/ps.h"
#include "run/preload/watch.h"

/* A fork maps one block for the sockets that have no family yet, and frees those that are unused.
 */
#define MAX_BLOCKS 256

static struct block {
    struct family *families;
    size_t count;
    bool is_used;
} blocks[MAX_BLOCKS];

static pid_t pid;
_Atomic bool is_filtered;

void family_start(void)
{
    pid = is_filtered ? 0 : getpid();
}

bool in_vfork_child(void)
{
    return pid && !is_filtered && getpid() != pid;
}

bool family_is_alone(struct sock *sock)
{
    struct family *family = sock->family;
    if (!family)
        return true;
    int one = 1;
    if (!family->barred && !atomic_compare_exchange_strong(&family->holders, &one, 0)) {
        sock->tally.why = sock->barred ? sock->tally.why : WHY_FORK;
        return false;
    }
    sock->family = NULL;
    sock->miscounted = true;
    if (family->barred)
        sock_demote(sock, WHY_EXEC);
    return !sock->barred;
}

void family_leave(struct sock *sock)
{
    if (sock->family)
        sock->family->holders--;
}

void family_rejoin(struct sock *sock)
{
    /* The last holder may have promoted it, and then we would miss bytes. */
    if (sock->family && !sock->family->holders++ && !sock->family->barred) {
        sock->family->holders--;
        sock->family = NULL;
        sock->error = ECONNRESET;
        sock_demote(sock, WHY_EXEC);
    }
}

static void note_use(const struct family *family)
{
    for (struct block *block = blocks; block != blocks + MAX_BLOCKS; block++) {
        if (block->families <= family && family < block->families + block->count) {
            block->is_used = true;
            return;
        }
    }
}

static struct family *make_families(size_t count)
{
    struct block *free = NULL;
    for (struct block *block = blocks; block != blocks + MAX_BLOCKS; block++) {
        if (block->families && !block->is_used) {
            munmap(block->families, block->count * sizeof(struct family));
            *block = (struct block){0};
        }
        block->is_used = false;
        free = free || block->families ? free : block;
    }
    if (!free || !count)
        return NULL;
    struct family *families = mmap(NULL, count * sizeof *families, PROT_READ | PROT_WRITE,
                                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (families == MAP_FAILED)
        return NULL;
    *free = (struct block){families, count, false};
    return families;
}

void family_before_fork(void)
{
    lock(&socks.lock);
    lock(&epolls.lock);
    POOL_EACH (epoll, struct epoll, &epolls)
        lock(&epoll->lock);
    size_t count = 0;
    POOL_EACH (sock, struct sock, &socks) {
        lock(&sock->lock);
        if (!sock->fd_count)
            continue;
        if (sock->link.lanes || sock->meeting.step)
            sock_demote(sock, WHY_FORK);
        if (!sock->unread.is_shared)
            unread_share(sock);
        watches_pin(sock);
        ps_remove(sock); /* Its counts would miss the other process's calls. */
        if (!family_is_alone(sock) && sock->family)
            note_use(sock->family);
        count += !sock->family && !sock->barred;
    }
    struct family *families = make_families(count);
    POOL_EACH (sock, struct sock, &socks) {
        if (sock->fd_count && !sock->family && !sock->barred && families) {
            sock->family = families++;
            sock->family->holders = 1;
        }
        if (sock->fd_count && sock->family)
            sock->family->holders++;
        else if (sock->fd_count)
            sock_demote(sock, WHY_EXEC);
    }
    POOL_EACH (epoll, struct epoll, &epolls)
        lock(&epoll->kick_lock);
}

void family_after_fork(bool in_child)
{
    if (in_child) {
        family_start();
        report_forget();
        ps_forget(!is_filtered);
    }
    POOL_EACH (sock, struct sock, &socks) {
        if (in_child) {
            sock->tally = (struct tally){.why = sock->tally.why};
            sock->unaware = sock->sending = 0;
            sock->swapped.by = NULL;
        }
        sock_unlock(sock);
    }
    POOL_EACH (epoll, struct epoll, &epolls) {
        if (in_child)
            epoll->sleepers = 0;
        unlock(&epoll->kick_lock);
        unlock(&epoll->lock);
    }
    unlock(&epolls.lock);
    unlock(&socks.lock);
}
