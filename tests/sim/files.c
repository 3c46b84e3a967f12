/* Descriptors, and the kinds that only wake: epoll, eventfd and timerfd. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "sim.h"

struct interest {
    struct interest *next;
    struct file *file;
    struct epoll_event event;
    uint64_t edges; /* of the file, when it was last reported */
};

struct epoll {
    struct file file;
    struct interest *interests;
};

struct counter {
    struct file file;
    uint64_t value;
    struct timer timer;
};

static const struct file_kind epoll_kind;

int file_install(struct file *file, const struct file_kind *kind, bool nonblocking)
{
    int fd = 3;
    while (self->files[fd])
        REQUIRE(++fd < MAX_FDS, "descriptors pile up");
    *file = (struct file){.kind = kind, .process = self, .edges = 1, .nonblocking = nonblocking};
    self->files[fd] = file;
    return fd;
}

static struct file *find(int fd)
{
    return fd >= 0 && fd < MAX_FDS ? self->files[fd] : NULL;
}

struct file *file_get(int fd, const struct file_kind *kind)
{
    struct file *file = find(fd);
    REQUIRE(file, "descriptor %d is not open", fd);
    REQUIRE(!kind || file->kind == kind, "descriptor %d is a %s, not a %s", fd, file->kind->name,
            kind->name);
    return file;
}

static struct interest **interest_in(struct epoll *epoll, const struct file *file)
{
    struct interest **link = &epoll->interests;
    while (*link && (*link)->file != file)
        link = &(*link)->next;
    return link;
}

void file_take(struct process *process, int fd)
{
    struct file *file = process->files[fd];
    process->files[fd] = NULL;
    for (int other = 0; other < MAX_FDS; other++) {
        if (!process->files[other] || process->files[other]->kind != &epoll_kind)
            continue;
        struct interest **link = interest_in((struct epoll *)process->files[other], file);
        if (*link)
            *link = (*link)->next;
    }
    file->process = NULL;
}

void file_close(struct process *process, int fd)
{
    struct file *file = process->files[fd];
    REQUIRE(process->killed || !process->ended, "%s leaks a %s", process->name, file->kind->name);
    file_take(process, fd);
    if (file->kind->close)
        file->kind->close(file);
}

void file_changed(struct file *file)
{
    file->edges++;
    if (!file->process)
        return;
    file->process->edges++;
    process_wake(file->process);
}

int sim_close(int fd)
{
    enter();
    file_get(fd, NULL);
    file_close(self, fd);
    return 0;
}

void await_readable(int fd)
{
    struct file *file = file_get(fd, NULL);
    for (enter(); !(file->kind->poll(file) & EPOLLIN); enter())
        await(NEVER);
}

int sim_poll(struct pollfd *all, nfds_t count, int timeout_ms)
{
    enter();
    for (uint64_t deadline = timeout_ms < 0 ? NEVER : now + (uint64_t)timeout_ms * MS;;) {
        int ready = 0;
        for (struct pollfd *one = all; one < all + count; one++) {
            struct file *file = one->fd < 0 ? NULL : file_get(one->fd, NULL);
            uint32_t state = file ? file->kind->poll(file) : 0;
            one->revents = (short)(state & (uint32_t)(one->events | POLLERR | POLLHUP));
            ready += one->revents != 0;
        }
        if (ready || now >= deadline)
            return ready;
        await(deadline);
    }
}

/* ---- epoll ---- */

static uint64_t edges_of(const struct file *file)
{
    return file->kind == &epoll_kind ? file->process->edges + 1 : file->edges;
}

static uint32_t news(struct interest *interest)
{
    struct file *file = interest->file;
    if ((interest->event.events & EPOLLET) && interest->edges == edges_of(file))
        return 0;
    return file->kind->poll(file) & (interest->event.events | EPOLLERR | EPOLLHUP);
}

static uint32_t poll_epoll(struct file *file)
{
    for (struct interest *each = ((struct epoll *)file)->interests; each; each = each->next)
        if (news(each))
            return EPOLLIN;
    return 0;
}

static const struct file_kind epoll_kind = {"epoll", poll_epoll, NULL};

int sim_epoll_create1(void)
{
    return FAILS(EMFILE) ? -1 : file_install(&NEW(struct epoll)->file, &epoll_kind, false);
}

int sim_epoll_ctl(int epoll_fd, int operation, int fd, const struct epoll_event *event)
{
    if (operation == EPOLL_CTL_ADD && FAILS(ENOMEM))
        return -1;
    if (fd < 0)
        return refuse(EBADF);
    struct file *file = file_get(fd, NULL);
    struct interest **link = interest_in((struct epoll *)file_get(epoll_fd, &epoll_kind), file);
    if ((operation == EPOLL_CTL_ADD) != !*link)
        return refuse(*link ? EEXIST : ENOENT);
    if (operation == EPOLL_CTL_DEL) {
        *link = (*link)->next;
        return 0;
    }
    if (!*link)
        *link = NEW(struct interest);
    **link = (struct interest){(*link)->next, file, *event, 0};
    process_wake(self);
    return 0;
}

/* In no particular order. */
static int collect(struct epoll *epoll, struct epoll_event *events, int max)
{
    int count = 0;
    for (struct interest *each = epoll->interests; each && count < max; each = each->next) {
        uint32_t ready = news(each);
        each->edges = edges_of(each->file);
        if (!ready)
            continue;
        uint64_t place = below((uint64_t)count + 1);
        events[count++] = events[place];
        events[place] = (struct epoll_event){ready, each->event.data};
    }
    return count;
}

int sim_epoll_wait(int fd, struct epoll_event *events, int max, int timeout_ms)
{
    if (FAILS(EINTR))
        return -1;
    struct epoll *epoll = (struct epoll *)file_get(fd, &epoll_kind);
    uint64_t deadline = timeout_ms < 0 ? NEVER : now + (uint64_t)timeout_ms * MS;
    int count;
    while (!(count = collect(epoll, events, max)) && now < deadline)
        await(deadline);
    return count;
}

/* ---- eventfd and timerfd ---- */

static uint32_t poll_counter(struct file *file)
{
    return ((struct counter *)file)->value ? EPOLLIN : 0;
}

static const struct file_kind eventfd_kind = {"eventfd", poll_counter, NULL};
static const struct file_kind timerfd_kind = {"timerfd", poll_counter, NULL};

int sim_eventfd(unsigned value, int flags)
{
    if (FAILS(EMFILE))
        return -1;
    struct counter *counter = NEW(struct counter);
    counter->value = value;
    return file_install(&counter->file, &eventfd_kind, flags & EFD_NONBLOCK);
}

int sim_eventfd_write(int fd, eventfd_t value)
{
    enter();
    struct counter *counter = (struct counter *)file_get(fd, &eventfd_kind);
    counter->value += value;
    file_changed(&counter->file);
    return 0;
}

int sim_eventfd_read(int fd, eventfd_t *value)
{
    enter();
    struct counter *counter = (struct counter *)file_get(fd, &eventfd_kind);
    REQUIRE(counter->file.nonblocking, "reading an eventfd could block");
    *value = counter->value;
    counter->value = 0;
    return *value ? 0 : refuse(EAGAIN);
}

int sim_timerfd_create(void)
{
    return FAILS(EMFILE) ? -1 : file_install(&NEW(struct counter)->file, &timerfd_kind, true);
}

static void expire(struct timer *timer)
{
    struct counter *counter = OWNER(timer, struct counter, timer);
    counter->value = 1;
    file_changed(&counter->file);
}

int sim_timerfd_settime(int fd, int flags, const struct itimerspec *when)
{
    enter();
    struct counter *counter = (struct counter *)file_get(fd, &timerfd_kind);
    uint64_t at = (uint64_t)when->it_value.tv_sec * SECOND + (uint64_t)when->it_value.tv_nsec;
    counter->value = 0;
    timer_stop(&counter->timer);
    if (at)
        timer_set(&counter->timer, flags & TFD_TIMER_ABSTIME ? at : now + at, expire);
    return 0;
}
