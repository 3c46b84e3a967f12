/* What the program's calls and the kernel's events do to a sock's watches. */
#include "run/preload/watch.h"

void watches_hear(struct sock *sock, const struct epoll *epoll, const struct epoll_event *event,
                  uint64_t place)
{
    uint64_t tag = event->data.u64 - tag_base;
    bool is_bell = tag / TABLE_SIZE == TAG_BELL;
    if (is_bell)
        link_hear_bell(sock);
    else if ((uint16_t)sock->kernel & ~event->events)
        sock->kernel_changed = true; /* Another thread may have heard of a later event. */
    else
        sock->kernel = (short)event->events;
    for (struct watch *watch = sock->watches; watch; watch = watch->next) {
        if (watch->epoll != epoll || !watch->is_tagged)
            continue;
        watch->edges |= event->events & ~(uint32_t)WATCH_OUTPUT;
        watch->place = place;
        watch_heat(watch);
    }
}

void watches_hear_of_orphans(struct sock *sock)
{
    sock->kernel_changed = true;
    for (struct watch *watch = sock->watches; watch; watch = watch->next) {
        if (watch->fd >= 0)
            continue;
        watch->edges |= ~(uint32_t)WATCH_OUTPUT;
        watch_heat(watch);
    }
}

void watches_forget(struct sock *sock, int fd, bool is_last)
{
    bool lives_on = false;
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        if (watch->fd != fd && !is_last)
            continue;
        /* The kernel keeps a watch as long as any descriptor has the socket. */
        bool outlives = watch->is_wanted && !is_last;
        lives_on |= outlives;
        if (outlives && watch->is_tagged) {
            watch->fd = -1;
            watch->is_pinned = true;
            watch->epoll->has_orphans = true;
            continue;
        }
        if (!watch->is_wanted && (!is_last || sock->barred))
            watch_tell_kernel(watch, EPOLL_CTL_DEL, watch->event);
        watch_remove(watch);
    }
    if (lives_on)
        sock_demote(sock, WHY_EPOLL);
}

void watches_forget_epoll(struct sock *sock, const struct epoll *epoll)
{
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        if (watch->epoll == epoll)
            watch_remove(watch);
    }
}

static int control_tagged(struct watch *watch, int op, const struct epoll_event *event)
{
    if (watch->is_wanted == (op == EPOLL_CTL_ADD))
        return watch->is_wanted ? -EEXIST : -ENOENT;
    watch->is_wanted = op != EPOLL_CTL_DEL;
    watch->has_fired = false;
    watch->edges = UINT32_MAX;
    if (watch->is_wanted) {
        watch->event = *event;
        watch_changed(watch);
    } else {
        watch_set_armed(watch, false);
    }
    return 0;
}

static struct watch *find(const struct sock *sock, const struct epoll *epoll, int fd)
{
    struct watch *watch = sock->watches;
    while (watch && (watch->epoll != epoll || watch->fd != fd))
        watch = watch->next;
    return watch;
}

int watches_control(struct sock *sock, struct epoll *epoll, int op, int fd,
                    struct epoll_event *event)
{
    bool sets = op != EPOLL_CTL_DEL;
    if (sets && ((event->events & EPOLLEXCLUSIVE) || epoll->is_nested))
        sock_demote(sock, WHY_EPOLL);
    struct watch *watch = find(sock, epoll, fd);
    if (watch && watch->is_tagged && (sets || !watch->is_pinned)) {
        int code = control_tagged(watch, op, event);
        /* A fired watch may have been kept for this. */
        if (!sock->active)
            sock_settle(sock);
        return code;
    }
    bool is_new = !watch;
    if (!watch && !(watch = watch_add(sock, epoll, fd)))
        return -ENOMEM;
    int code = sock->active && sets                  ? watch_tag(watch, op)
               : epoll_ctl(epoll->fd, op, fd, event) ? -errno
                                                     : 0;
    if (code ? is_new : !sets)
        watch_remove(watch);
    if (code || !sets)
        return code;
    watch->is_wanted = true;
    watch->event = *event;
    watch->set_at = ++epoll->sets;
    if (watch->is_tagged && !watch_add_bell(watch))
        sock_demote(sock, WHY_RESOURCES);
    return watch->is_tagged ? control_tagged(watch, EPOLL_CTL_MOD, event) : 0;
}
