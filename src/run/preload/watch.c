#include "run/preload/watch.h"

#include <sys/eventfd.h>

#define ALL_EDGES (EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET)

uint64_t tag_base;
static struct pool watches = POOL_OF(struct watch);

static bool is_live(const struct watch *watch)
{
    return watch->is_wanted && !watch->has_fired;
}

void watch_set_armed(struct watch *watch, bool armed)
{
    armed = armed && is_live(watch) && (watch->event.events & WATCH_INPUT);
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
        watch->edges |= WATCH_INPUT;
    watch->records = records;
    uint32_t ready =
        (uint16_t)sock_ready(sock, sock_kernel(sock), (short)watch->event.events, again);
    if (!(ready & WATCH_OUTPUT))
        watch->edges |= WATCH_OUTPUT;
    return !(watch->event.events & EPOLLET) || (ready & watch->edges) ? ready : 0;
}

void watch_heat(struct watch *watch)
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

int watch_tell_kernel(const struct watch *watch, int op, struct epoll_event event)
{
    return epoll_ctl(watch->epoll->fd, op, watch->fd, &event) ? -errno : 0;
}

static struct epoll_event all_edges(const struct watch *watch)
{
    return (struct epoll_event){ALL_EDGES, {.u64 = make_tag(TAG_SOCKET, watch->fd)}};
}

/* Each write to the eventfd is an edge, so it is never read. */
bool epoll_kick(struct epoll *epoll)
{
    lock(&epoll->kick_lock);
    struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = make_tag(TAG_KICK, 0)}};
    if (!epoll->kick.fd &&
        own_adopt(&epoll->kick, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), &epoll->kick_lock))
        epoll_ctl(epoll->fd, EPOLL_CTL_ADD, epoll->kick.fd, &event);
    bool kicked = epoll->kick.fd && !eventfd_write(epoll->kick.fd, 1);
    unlock(&epoll->kick_lock);
    return kicked;
}

static void kick(struct watch *watch)
{
    /* Setting a watch anew makes an edge too, unless TCP is neither readable nor writable. */
    if (!epoll_kick(watch->epoll))
        watch_tell_kernel(watch, EPOLL_CTL_MOD, all_edges(watch));
}

/* A wait that begins later finds it hot. One that is asleep must be told. */
void watch_changed(struct watch *watch)
{
    struct epoll *epoll = watch->epoll;
    watch_heat(watch);
    if (!epoll->sleepers && !epoll->is_nested)
        return;
    watch_set_armed(watch, true);
    bool again = false;
    if (watch_ready(watch, &again) || again)
        kick(watch);
}

bool watch_add_bell(struct watch *watch)
{
    struct epoll_event event = {EPOLLIN | EPOLLET, {.u64 = make_tag(TAG_BELL, watch->fd)}};
    int bell = watch->sock->link.bell.fd;
    if (bell && !watch->has_bell)
        watch->has_bell =
            !epoll_ctl(watch->epoll->fd, EPOLL_CTL_ADD, bell, &event) || errno == EEXIST;
    return !bell || watch->has_bell;
}

int watch_tag(struct watch *watch, int op)
{
    int code = watch_tell_kernel(watch, op, all_edges(watch));
    if (code)
        return code;
    watch->is_tagged = true;
    watch->sock->kernel_changed = true;
    return 0;
}

void watch_remove(struct watch *watch)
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
    watch_tell_kernel(watch, watch->is_wanted ? EPOLL_CTL_MOD : EPOLL_CTL_DEL, watch->event);
    watch_set_armed(watch, false);
    watch->is_tagged = watch->has_bell = false;
    if (!watch->is_wanted)
        watch_remove(watch);
}

bool watches_tag(struct sock *sock)
{
    bool all = true;
    for (struct watch *watch = sock->watches; watch; watch = watch->next) {
        /* Only the kernel knows whether a one-shot watch has fired, until it is set again. */
        if (!watch->is_tagged && !(watch->event.events & EPOLLONESHOT) &&
            !watch_tag(watch, EPOLL_CTL_MOD)) {
            /* The kernel gives its edges anew, but for that of room, which it may have reported. */
            if ((int)(watch->set_at - watch->epoll->drained) > 0)
                watch->edges |= WATCH_OUTPUT;
            watch_changed(watch);
        }
        all &= watch->is_tagged && watch_add_bell(watch);
    }
    return all;
}

/* Has them looked at again, or gives them back to the kernel if the sock is no longer active. */
static void settle(struct sock *sock)
{
    for (struct watch *watch = sock->watches, *next; watch; watch = next) {
        next = watch->next;
        watch->has_bell &= sock->link.bell.fd != 0;
        /* The next lane counts from 0, and may reach the old count before a wait looks at it. */
        if (!sock->link.lanes)
            watch->records = 0;
        /* Giving a watch back makes an edge, and lets a fired one report a hang-up. */
        bool stays = watch->is_pinned || watch->has_fired ||
                     ((watch->event.events & EPOLLET) && !sock->barred);
        if (watch->is_tagged && (sock->active || stays))
            watch_heat(watch);
        else if (watch->is_tagged)
            untag(watch);
        if (sock->active && watch->is_tagged && !sock->link.lanes) {
            watch->edges |= WATCH_INPUT;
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
        watch->edges |= WATCH_OUTPUT;
        if (watch->is_tagged && (watch->event.events & WATCH_OUTPUT))
            watch_changed(watch);
    }
}

struct watch *watch_add(struct sock *sock, struct epoll *epoll, int fd)
{
    struct watch *watch = pool_get(&watches);
    if (!watch)
        return NULL;
    *watch = (struct watch){.sock = sock, .epoll = epoll, .next = sock->watches, .fd = fd};
    epoll->watch_count++;
    return sock->watches = watch;
}

void sock_settle(struct sock *sock)
{
    sock->active = sock->link.lanes || sock->unread.bytes || sock->error;
    sock->kernel_changed = true;
    settle(sock);
}
