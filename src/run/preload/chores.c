/* There is no thread of ours, so the program's calls do these, and its waits end in time for them.
 */
#include "run/preload/sock.h"

_Atomic uint64_t chores_due[CHORE_KINDS] = {VBL_NEVER, VBL_NEVER};
static struct sock *_Atomic lists[CHORE_KINDS];

void chore_at(struct sock *sock, enum chore chore, uint64_t due, void (*work)(struct sock *))
{
    sock->chores[chore].work = work;
    sock->chores[chore].due = due;
    if (!sock->chores[chore].listed) {
        sock->chores[chore].listed = true;
        struct sock **next = &sock->chores[chore].next;
        for (*next = lists[chore]; !atomic_compare_exchange_weak(&lists[chore], next, sock);)
            ;
    }
    for (uint64_t first = chores_due[chore];
         due < first && !atomic_compare_exchange_weak(&chores_due[chore], &first, due);)
        ;
}

static void run(enum chore chore, uint64_t now)
{
    enter();
    chores_due[chore] = VBL_NEVER;
    for (struct sock *sock = atomic_exchange(&lists[chore], NULL), *next; sock; sock = next) {
        lock(&sock->lock);
        next = sock->chores[chore].next;
        sock->chores[chore].listed = false;
        if (sock->fd_count && sock->chores[chore].due > now)
            chore_at(sock, chore, sock->chores[chore].due, sock->chores[chore].work);
        else if (sock->fd_count)
            sock->chores[chore].work(sock);
        sock_unlock(sock);
    }
    leave();
}

uint64_t chores_run(void)
{
    if (chores_due[CHORE_MEET] == VBL_NEVER && chores_due[CHORE_TRIM] == VBL_NEVER)
        return VBL_NEVER;
    uint64_t now = vbl_clock(), first = VBL_NEVER;
    for (enum chore chore = 0; chore < CHORE_KINDS; chore++) {
        if (chores_due[chore] <= now)
            run(chore, now);
        first = VBL_MIN(first, chores_due[chore]);
    }
    return first;
}
