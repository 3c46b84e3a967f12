#include "run/preload/watch.h"

#define INPUT (EPOLLIN | EPOLLRDNORM)
#define OUTPUT (EPOLLOUT | EPOLLWRNORM)
#define ALL_EDGES (EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET)

static struct pool watches = POOL_OF(struct watch);

static bool is_live(const struct watch *watch)
{
    return watch->is_wanted && !watch->has_fired;
}

void watch_set_armed(struct watch *watch, bool armed)
{
    armed = armed && is_live(watch) && (watch->event.events & INPUT);
    if (armed && !watch->is_armed)
        sock_sleep(watch->sock);
    else if (!armed && watch->is_armed)
        sock_wake(watch->sock);
    watch->is_armed = armed;
}

uint32_t watch_ready(struct watch *watch, bool *again)
{
    struct sock *sock = watch->sock;
    if (!is_live(watch))
        return 0;
    uint64_t records = sock_reads_lane(sock) ? sock->link.in.lane->gate / LANE_RECORD : 0;
    if (records != watch->records)
        watch->edges |= INPUT;
    watch->records = records;
    uint32_t ready =
        (uint16_t)sock_ready(sock, sock_kernel(sock), (short)watch->event.events, again);
    if (!(ready & OUTPUT))
        watch->edges |= OUTPUT;
    return !(watch->event.events & EPOLLET) || (ready & watch->edges) ? ready : 0;
}

static void heat(struct watch *watch)
{
    struct epoll *epoll = watch->epoll;
    watch->naps = 0;
    watch->active_at = 0;
    if (watch->is_hot)
        return;
    watch->is_hot = true;
    watch->next_heated = epoll->heated;
    while (!atomic_compare_exchange_weak(&epoll->heated, &watch->next_heated, watch))
        ;
}

static int tell_kernel(const struct watch *watch, int op, struct epoll_event event)
{
    return epoll_ctl(watch->epoll->fd, op, watch->fd, &event) ? -errno : 0;
}

static struct epoll_event all_edges(const struct watch *watch)
{
    return (struct epoll_event){ALL_EDGES, {.u64 = make_tag(TAG_SOCKET, watch->fd)}};
}

static void kick(struct watch *watch)
{
    /* Setting a watch anew makes an edge too, unless TCP is neither readable nor writable. */
    if (!epoll_kick(watch->epoll))
        tell_kernel(watch, EPOLL_CTL_MOD, all_edges(watch));
}

/* A wait that begins later finds it hot. One that is asleep must be told. */
static void changed(struct watch *watch)
{
    struct epoll *epoll = watch->epoll;
    heat(watch);
    if (!epoll->sleepers && !epoll->is_nested)
        return;
    watch_set_armed(watch, true);
    bool again = false;
    if (watch_ready(watch, &again) || again)
        kick(watch);
}

static bool add_bell(struct watch *watch)
{
    struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = make_tag(TAG_BELL, watch->fd)}};
    int bell = watch->sock->link.bell.fd;
    if (bell && !watch->has_bell)
        watch->has_bell =
            !epoll_ctl(watch->epoll->fd, EPOLL_CTL_ADD, bell, &event) || errno == EEXIST;
    return !bell || watch->has_bell;
}

static int tag(struct watch *watch, int op)
{
    int code = tell_kernel(watch, op, all_edges(watch));
    if (code)
        return code;
    watch->is_tagged = true;
    watch->sock->kernel_changed = true;
    return 0;
}

static void unlink_watch(struct watch *watch)
{
    struct watch **link = &watch->sock->watches;
    while (*link != watch)
        link = &(*link)->next;
    *link = watch->next;
    watch_set_armed(watch, false);
    watch->epoll->watch_count--;
    watch->is_tagged = false;
    /* Otherwise the wait that takes it off the hot list frees it. */
    watch->is_dead = true;
    if (!watch->is_hot)
        watch_free(watch);
}

void watch_free(struct watch *watch)
{
    pool_put(&watches, watch);
}

static void untag(struct watch *watch)
{
    struct epoll_event event = watch->event;
    if (watch->has_fired)
        event.events = EPOLLONESHOT;
    tell_kernel(watch, watch->is_wanted ? EPOLL_CTL_MOD : EPOLL_CTL_DEL, event);
    watch_set_armed(watch, false);
    watch->is_tagged = watch->has_bell = false;
    if (!watch->is_wanted)
        unlink_watch(watch);
}

bool watches_tag(struct sock *sock)
{
    bool all = true;
    for (struct watch *watch = sock->watches; watch; watch = watch->next) {
        /* Only the kernel knows whether a one-shot watch has fired, until it is set again. */
        if (!watch->is_tagged && !(watch->event.events & EPOLLONESHOT) &&
            !tag(watch, EPOLL_CTL_MOD)) {
            /* The kernel gives its edges anew, but for that of room, which it may have reported. */
            if ((int)(watch->set_at - watch->epoll->drained) > 0)
                watch->edges |= OUTPUT;
            changed(watch);
        }
        all &= watch->is_tagged && add_bell(watch);
    }
    return all;
}

void watches_settle(struct sock *sock)
{
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        watch->has_bell &= sock->link.bell.fd != 0;
        /* Giving a watch back makes an edge. */
        bool stays = watch->is_pinned || ((watch->event.events & EPOLLET) && !sock->barred);
        if (watch->is_tagged && (sock->active || stays))
            heat(watch);
        else if (watch->is_tagged)
            untag(watch);
        if (sock->active && watch->is_tagged && !sock->link.lanes) {
            watch->edges |= INPUT;
            if (watch->epoll->sleepers || watch->epoll->is_nested)
                kick(watch);
        }
    }
}

void watches_pin(struct sock *sock)
{
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        if (watch->is_tagged && !watch->is_wanted)
            untag(watch);
        else
            watch->is_pinned |= watch->is_tagged;
    }
}

void watches_refused(struct sock *sock)
{
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        watch->edges |= OUTPUT;
        if (watch->is_tagged && (watch->event.events & OUTPUT))
            changed(watch);
    }
}

void watches_hear(struct sock *sock, const struct epoll *epoll, const struct epoll_event *event)
{
    uint64_t tag = event->data.u64 - tag_base;
    bool is_bell = tag / TABLE_SIZE == TAG_BELL;
    if (is_bell)
        link_hear_bell(sock);
    else
        sock->kernel = (short)event->events;
    for (struct watch *watch = sock->watches; watch; watch = watch->next) {
        if (watch->epoll != epoll || !watch->is_tagged)
            continue;
        watch->edges |= event->events & ~(uint32_t)OUTPUT;
        heat(watch);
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
            watch->is_pinned = watch->epoll->has_orphans = true;
            continue;
        }
        if (!watch->is_wanted && (!is_last || sock->barred))
            tell_kernel(watch, EPOLL_CTL_DEL, watch->event);
        unlink_watch(watch);
    }
    if (lives_on)
        sock_demote(sock, WHY_EPOLL);
}

void watches_hear_of_orphans(struct sock *sock)
{
    sock->kernel_changed = true;
    for (struct watch *watch = sock->watches; watch; watch = watch->next) {
        if (watch->fd >= 0)
            continue;
        watch->edges |= ~(uint32_t)OUTPUT;
        heat(watch);
    }
}

void watches_forget_epoll(struct sock *sock, const struct epoll *epoll)
{
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        if (watch->epoll == epoll)
            unlink_watch(watch);
    }
}

static struct watch *add(struct sock *sock, struct epoll *epoll, int fd)
{
    struct watch *watch = pool_get(&watches);
    if (!watch)
        return NULL;
    *watch = (struct watch){.sock = sock, .epoll = epoll, .next = sock->watches, .fd = fd};
    epoll->watch_count++;
    return sock->watches = watch;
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
        changed(watch);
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
    if (watch && watch->is_tagged && (sets || !watch->is_pinned))
        return control_tagged(watch, op, event);
    bool is_new = !watch;
    if (!watch && !(watch = add(sock, epoll, fd)))
        return -ENOMEM;
    int code = sock->active && sets                  ? tag(watch, op)
               : epoll_ctl(epoll->fd, op, fd, event) ? -errno
                                                     : 0;
    if (code ? is_new : !sets)
        unlink_watch(watch);
    if (code || !sets)
        return code;
    watch->is_wanted = true;
    watch->event = *event;
    watch->set_at = ++epoll->sets;
    if (watch->is_tagged && !add_bell(watch))
        sock_demote(sock, WHY_RESOURCES);
    return watch->is_tagged ? control_tagged(watch, EPOLL_CTL_MOD, event) : 0;
}
