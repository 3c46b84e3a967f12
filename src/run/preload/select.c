/* select, by way of poll. */
#include <fcntl.h>

#include "run/preload/poll.h"
#include "run/preload/table.h"

#define BITS ((int)sizeof(unsigned long) * 8)

static const short asks[3] = {POLLIN, POLLOUT, POLLPRI};
static const short answers[3] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};

/* A set may be longer than an fd_set, so libc's macros do not do. */
static unsigned long *word_of(fd_set *set, int fd)
{
    return (unsigned long *)set + fd / BITS;
}

static unsigned long bit_of(int fd)
{
    return 1UL << fd % BITS;
}

/* Programs pass their limit with sets of the usual size, and the kernel reads only as far as their
 * descriptors go. */
static int readable_count(int count)
{
    if (count <= FD_SETSIZE)
        return count;
    enter();
    bool is_open = fcntl(count - 1, F_GETFD) >= 0;
    leave();
    return is_open ? count : VBL_MIN(count, VBL_MAX(FD_SETSIZE, table_end));
}

/* Returns the first descriptor from `fd` on that is in a set, or `count`. */
static int next(int count, fd_set *sets[3], int fd)
{
    for (; fd < count; fd += BITS - fd % BITS) {
        unsigned long word = 0;
        for (int i = 0; i < 3; i++)
            word |= sets[i] ? *word_of(sets[i], fd) >> fd % BITS : 0;
        if (word)
            return VBL_MIN(fd + __builtin_ctzl(word), count);
    }
    return count;
}

bool select_is_plain(int count, fd_set *sets[3])
{
    bool minds = false;
    count = inside() ? 0 : VBL_MIN(count, table_end);
    for (int fd = 0; (fd = next(count, sets, fd)) < count; fd++)
        minds |= poll_minds(fd);
    return !minds;
}

static bool answers_set(const struct pollfd *fd, int set)
{
    return (fd->events & asks[set]) && (fd->revents & answers[set]);
}

/* poll also returns for a hang-up that select does not ask about, which is then left out. */
static int count_answers(struct pollfd *fds, nfds_t size)
{
    int total = 0;
    for (struct pollfd *fd = fds; fd != fds + size; fd++) {
        if (fd->revents & POLLNVAL)
            return -EBADF;
        int count = answers_set(fd, 0) + answers_set(fd, 1) + answers_set(fd, 2);
        fd->fd = fd->revents && !count ? -1 : fd->fd;
        total += count;
    }
    return total;
}

int select_await(int count, fd_set *sets[3], uint64_t deadline, const sigset_t *mask)
{
    nfds_t size = 0;
    count = readable_count(count);
    for (int fd = 0; (fd = next(count, sets, fd)) < count; fd++)
        size++;
    struct scratch scratch;
    struct pollfd *fds = scratch_get(&scratch, size * sizeof *fds), *end = fds;
    if (!fds)
        return -ENOMEM;
    for (int fd = 0; end != fds + size && (fd = next(count, sets, fd)) < count; fd++, end++) {
        *end = (struct pollfd){.fd = fd};
        for (int i = 0; i < 3; i++)
            if (sets[i] && (*word_of(sets[i], fd) & bit_of(fd)))
                end->events = (short)(end->events | asks[i]);
    }
    size = (nfds_t)(end - fds);
    int result;
    while ((result = poll_await(fds, size, deadline, mask)) > 0 &&
           !(result = count_answers(fds, size)))
        ;
    for (int i = 0; i < 3 && result >= 0; i++) {
        if (!sets[i])
            continue;
        memset(sets[i], 0, (size_t)((count + BITS - 1) / BITS) * sizeof(unsigned long));
        for (const struct pollfd *fd = fds; fd != end; fd++)
            if (answers_set(fd, i))
                *word_of(sets[i], fd->fd) |= bit_of(fd->fd);
    }
    scratch_put(&scratch);
    return result;
}
