#include "run/preload/poll.h"

#include <sys/mman.h>

#include "run/preload/spin.h"
#include "run/preload/watch.h"

#define INPUT (POLLIN | POLLRDNORM)
#define OUTPUT (POLLOUT | POLLWRNORM)

/* A sock in the set, for one round of a wait. */
struct member {
    struct sock *sock;
    unsigned generation;
    nfds_t index, bell; /* These are places in the kernel's set. `bell` is 0 for none. */
    bool sleeps, is_unaware;
};

struct wait {
    struct pollfd *fds, *kernel; /* The second is what the kernel is asked. */
    nfds_t count, kernel_count;
    struct member *members;
    size_t member_count;
    bool again; /* See sock_ready. */
};

/* One mapping is kept between calls, because a large set is likely to come again. */
static void *_Atomic spare;

void *scratch_get(struct scratch *scratch, size_t size)
{
    scratch->mapped = NULL;
    if (size <= sizeof scratch->room)
        return scratch->room;
    size += sizeof(max_align_t);
    size_t *block = atomic_exchange(&spare, NULL);
    if (block && *block < size) {
        munmap(block, *block);
        block = NULL;
    }
    if (!block) {
        block = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED)
            return NULL;
        *block = 2 * size;
    }
    scratch->mapped = block;
    return (char *)block + sizeof(max_align_t);
}

void scratch_put(struct scratch *scratch)
{
    size_t *block = scratch->mapped ? atomic_exchange(&spare, scratch->mapped) : NULL;
    if (block)
        munmap(block, *block);
}

bool poll_minds(int fd)
{
    if (!table_entry(fd))
        return false;
    epoll_nest(fd);
    const struct sock *sock = table_get(fd, TABLE_SOCKET);
    /* Another thread or a meeting may promote it meanwhile. */
    return sock && (sock->active || chores_due[CHORE_MEET] != VBL_NEVER ||
                    (!__libc_single_threaded && !sock->barred));
}

bool poll_is_plain(struct pollfd *fds, nfds_t count)
{
    bool minds = false;
    if (inside() || !fds || count > TABLE_SIZE)
        return true;
    for (nfds_t i = 0; i < count; i++)
        minds |= poll_minds(fds[i].fd);
    return !minds;
}

/* Prepares the kernel's part for a sock. Returns whether it has input that the kernel lacks. */
static bool join(struct wait *wait, struct member *member, bool sleeps)
{
    struct sock *sock = member->sock;
    struct pollfd *asked = &wait->kernel[member->index];
    bool reads = asked->events & INPUT;
    link_advance(sock);
    if (sleeps && reads) {
        member->sleeps = true;
        member->is_unaware = !sock_reads_lane(sock);
        sock->unaware += member->is_unaware;
        sock_sleep(sock);
    }
    if (!sock->active)
        return false;
    if (sleeps && sock->link.bell.fd) {
        member->bell = wait->kernel_count++;
        wait->kernel[member->bell] = (struct pollfd){sock->link.bell.fd, POLLIN, 0};
        wait->again |= sock->link.is_held || sock->sleepers > 1;
        asked->fd = sock->link.is_held ? -1 : asked->fd;
    }
    if ((asked->events & OUTPUT) && output_is_full(sock)) {
        asked->events &= ~OUTPUT;
        wait->again = true;
    }
    return reads && input_is_waiting(sock);
}

static bool begin_round(struct wait *wait, bool sleeps)
{
    bool found = wait->again = false;
    memcpy(wait->kernel, wait->fds, wait->count * sizeof *wait->fds);
    wait->kernel_count = wait->count;
    wait->member_count = 0;
    for (nfds_t i = 0; i < wait->count; i++) {
        struct sock *sock = sock_lock(wait->fds[i].fd);
        if (!sock)
            continue;
        struct member *member = &wait->members[wait->member_count++];
        *member = (struct member){.sock = sock, .generation = sock->generation, .index = i};
        found |= join(wait, member, sleeps && !found);
        sock_unlock(sock);
    }
    return found;
}

static int end_round(struct wait *wait)
{
    for (size_t i = 0; i < wait->member_count; i++) {
        const struct member *member = &wait->members[i];
        struct sock *sock = member->sock;
        short *ready = &wait->kernel[member->index].revents;
        if (!sock_relock(sock, member->generation))
            continue;
        if (member->sleeps)
            sock_wake(sock);
        sock->unaware -= member->is_unaware;
        if (member->bell && wait->kernel[member->bell].revents)
            link_hear_bell(sock);
        if (sock->active)
            *ready = sock_ready(sock, *ready, wait->fds[member->index].events, &wait->again);
        sock_unlock(sock);
    }
    int count = 0;
    for (nfds_t i = 0; i < wait->count; i++)
        count += (wait->fds[i].revents = wait->kernel[i].revents) != 0;
    return count;
}

/* Returns whether a member has input, and sets `*has_lanes` if any could get some unseen. */
static bool look(const struct wait *wait, bool *has_lanes)
{
    bool found = false;
    for (size_t i = 0; i < wait->member_count && !found; i++) {
        const struct member *member = &wait->members[i];
        struct sock *sock = member->sock;
        if (!sock->active || !sock_relock(sock, member->generation))
            continue;
        if (wait->fds[member->index].events & INPUT) {
            *has_lanes |= sock_reads_lane(sock);
            found = input_is_waiting(sock);
        }
        sock_unlock(sock);
    }
    return found;
}

/* Returns whether it is time to sleep. */
static bool spin_round(const struct wait *wait, struct spin *spin)
{
    bool has_lanes = wait->again;
    for (uint64_t end = 0; !look(wait, &has_lanes);) {
        if (!has_lanes || !spin_goes_on(spin))
            return true;
        end = end ? end : spin->now + SPIN_ROUND;
        if (spin->now >= end)
            break;
    }
    return false;
}

static bool has_active(const struct wait *wait)
{
    for (nfds_t i = 0; i < wait->count; i++) {
        const struct sock *sock = table_get(wait->fds[i].fd, TABLE_SOCKET);
        if (sock && sock->active)
            return true;
    }
    return false;
}

static int await(struct wait *wait, uint64_t deadline, const sigset_t *mask)
{
    unsigned handled = guard.handled;
    struct spin spin = {0};
    for (bool is_first = true;; is_first = false) {
        bool sleeps = deadline && (is_first ? !has_active(wait) || !spin_is_likely(vbl_clock())
                                            : spin_round(wait, &spin));
        uint64_t chores = sleeps || chores_due[CHORE_MEET] != VBL_NEVER ? chores_run() : VBL_NEVER;
        bool found = begin_round(wait, sleeps);
        uint64_t timeout = sleeps && !found ? time_until(VBL_MIN(deadline, chores)) : 0;
        timeout = wait->again ? VBL_MIN(timeout, OUTPUT_SLICE) : timeout;
        struct timespec time = as_timespec(timeout);
        int before = errno;
        /* The kernel lets a signal in only if nothing is ready. */
        int got = timeout || (mask && !found)
                      ? REAL(ppoll)(wait->kernel, wait->kernel_count,
                                    timeout == VBL_NEVER ? NULL : &time, mask)
                      : REAL(poll)(wait->kernel, wait->kernel_count, 0);
        got = got < 0 ? -errno : 0;
        errno = before;
        for (nfds_t i = 0; got && i < wait->kernel_count; i++)
            wait->kernel[i].revents = 0;
        int count = end_round(wait);
        if (count && (!got || found))
            spin_end(&spin);
        if (got && !(found && got == -EINTR && count))
            return got;
        if (count)
            return count;
        if (guard.handled != handled)
            return -EINTR;
        if (!time_until(deadline))
            return 0;
    }
}

int poll_await(struct pollfd *fds, nfds_t count, uint64_t deadline, const sigset_t *mask)
{
    struct scratch scratch;
    struct wait wait = {.fds = fds, .count = count};
    wait.members = scratch_get(&scratch, count * (sizeof *wait.members + 2 * sizeof *fds));
    if (!wait.members)
        return -ENOMEM;
    wait.kernel = (struct pollfd *)(wait.members + count);
    int result = await(&wait, deadline, mask);
    scratch_put(&scratch);
    return result;
}
