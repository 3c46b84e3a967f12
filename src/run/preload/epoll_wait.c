/* A wait asks the kernel once, takes the tags out of the result, and adds the events of the hot
 * watches, which are those that were recently active. Any other watch keeps its gate asleep, so it
 * costs nothing until a tail makes it hot again. */
#include "run/preload/spin.h"
#include "run/preload/watch.h"

/* A watch cools after this many sleeps or this long without an event, so idle ones cost nothing. */
#define MAX_NAPS 2
#define MAX_IDLE (10 * VBL_MS)
#define MAX_ORDERED 64

struct wait {
    struct epoll *epoll;
    unsigned generation;
    int fd;
    struct epoll_event *events;
    int max, count;
    bool is_exact;
    const sigset_t *mask;
    bool again;       /* See sock_ready. */
    bool leaves_some; /* Another thread's wait would find events too. */
    uint64_t now;
    uint64_t *times; /* The first events are in the order of these: see order.c. */
    uint64_t known;  /* Up to this time in that order, it has missed no write. */
    bool has_put_off;
};

enum look { LOOK, ARM, COLLECT };

static void insert(struct wait *wait, uint64_t time, struct epoll_event event)
{
    int at = wait->count++;
    if (at < MAX_ORDERED) {
        for (; at && wait->times[at - 1] > time; at--) {
            wait->times[at] = wait->times[at - 1];
            wait->events[at] = wait->events[at - 1];
        }
        wait->times[at] = time;
    }
    wait->events[at] = event;
}

static void report(struct wait *wait, struct watch *watch, uint32_t ready)
{
    uint64_t time = order_of(watch->sock);
    /* What the kernel has yet to report has come since the wait asked it. */
    time = time ? time : watch->place ? watch->place : wait->known;
    insert(wait, time, (struct epoll_event){ready, watch->event.data});
    watch->edges &= ~ready;
    watch->has_fired = watch->event.events & EPOLLONESHOT;
    watch->naps = 0;
    watch->active_at = 0;
    wait->leaves_some |= !(watch->event.events & (EPOLLET | EPOLLONESHOT));
}

static bool is_idle(const struct wait *wait, struct watch *watch, enum look look)
{
    watch->naps += look == ARM;
    watch->active_at = watch->active_at ? watch->active_at : wait->now;
    return watch->naps > MAX_NAPS || wait->now - watch->active_at > MAX_IDLE;
}

/* Returns whether it has events. */
static bool look_at(struct wait *wait, struct watch *watch, enum look look)
{
    struct epoll *epoll = wait->epoll;
    bool again = false, cools = !watch->is_tagged;
    uint32_t ready = 0;
    if (watch->is_tagged) {
        cools = look != LOOK && is_idle(wait, watch, look);
        watch_set_armed(watch, cools || epoll->sleepers || epoll->is_nested);
        ready = watch_ready(watch, &again);
    }
    wait->again |= again;
    watch->place = ready ? watch->place : 0;
    if (look == COLLECT) {
        /* A write during this look may follow one that it has missed. Once is enough to find that
         * one, and a writer that never pauses must not starve its reader. */
        watch->is_put_off = ready && !watch->is_put_off && order_of(watch->sock) > wait->known;
        wait->has_put_off |= watch->is_put_off;
    }
    if (ready && look == COLLECT && !watch->is_put_off) {
        report(wait, watch, ready);
        /* The others come first next time. */
        vbl_list_move(&epoll->hot, &watch->node);
    } else if (cools && !ready && !again) {
        vbl_list_remove(&watch->node);
        watch->is_hot = false;
        if (watch->is_dead)
            watch_free(watch);
    }
    return ready;
}

/* Returns whether any hot watch has events. Only COLLECT goes on after the first that has. */
static bool look_at_all(struct wait *wait, enum look look)
{
    struct epoll *epoll = wait->epoll;
    bool found = false;
    lock(&epoll->lock);
    bool is_open = epoll->generation == wait->generation;
    if (is_open && epoll->heated)
        for (struct watch *watch = atomic_exchange(&epoll->heated, NULL); watch;
             watch = watch->next_heated)
            vbl_list_append(&epoll->hot, &watch->node);
    struct vbl_list *node = epoll->hot.next, *last = epoll->hot.prev;
    for (bool done = !is_open || node == &epoll->hot; !done;) {
        struct watch *watch = CONTAINER_OF(node, struct watch, node);
        struct sock *sock = watch->sock;
        done = node == last;
        node = node->next;
        lock(&sock->lock);
        found |= look_at(wait, watch, look);
        sock_unlock(sock);
        if (look == COLLECT ? wait->count == wait->max : found) {
            wait->leaves_some |= !done && look == COLLECT;
            break;
        }
    }
    unlock(&epoll->lock);
    return found;
}

static void hear(struct wait *wait, const struct epoll_event *event, uint64_t *time)
{
    uint64_t tag = event->data.u64 - tag_base;
    struct sock *sock = tag / TABLE_SIZE == TAG_KICK ? NULL : sock_lock((int)(tag % TABLE_SIZE));
    if (sock) {
        watches_hear(sock, wait->epoll, event, *time);
        if (event->events & EPOLLIN)
            *time = VBL_MAX(*time, order_of(sock));
        sock_unlock(sock);
    }
    if (wait->epoll->has_orphans)
        sock_each(watches_hear_of_orphans);
}

/* Adds the kernel's events. Returns how many it gave, tags included, or a negative errno. */
static int ask_kernel(struct wait *wait, uint64_t timeout)
{
    struct epoll_event *events = wait->events + wait->count;
    int room = wait->max - wait->count, before = errno, got;
    unsigned sets = wait->epoll ? wait->epoll->sets : 0;
    struct timespec time = as_timespec(timeout);
    if (wait->is_exact)
        got = REAL(epoll_pwait2)(wait->fd, events, room, timeout == VBL_NEVER ? NULL : &time,
                                 wait->mask);
    else
        got = REAL(epoll_pwait)(
            wait->fd, events, room,
            timeout == VBL_NEVER ? -1 : (int)VBL_MIN((timeout + VBL_MS - 1) / VBL_MS, INT_MAX),
            wait->mask);
    got = got < 0 ? -errno : got;
    if (wait->epoll && got >= 0 && got < room)
        wait->epoll->drained = sets;
    errno = before;
    return got;
}

/* A plain event has no time, but stays behind the tags that the kernel has put before it. */
static void take_tags(struct wait *wait, int got)
{
    uint64_t time = ORDER_OF_TCP;
    for (const struct epoll_event *event = wait->events + wait->count; got-- > 0; event++) {
        time++;
        if (is_tag(event->data.u64))
            hear(wait, event, &time);
        else
            insert(wait, time, *event);
    }
    wait->known = VBL_MAX(time, ORDER_OF_TCP + wait->now);
}

static bool has_hot(const struct epoll *epoll)
{
    return epoll->heated || __atomic_load_n(&epoll->hot.next, __ATOMIC_RELAXED) != &epoll->hot;
}

/* Returns whether the spin has ended without events. */
static bool spin_round(struct wait *wait, struct spin *spin)
{
    uint64_t end = 0;
    while (spin_goes_on(spin)) {
        end = end ? end : spin->now + SPIN_ROUND;
        if (spin->now >= end || look_at_all(wait, LOOK))
            return false;
    }
    return true;
}

static int sleep_once(struct wait *wait, uint64_t deadline)
{
    struct epoll *epoll = wait->epoll;
    uint64_t chores = chores_run();
    epoll->sleepers++;
    wait->again = false;
    bool is_ready = has_hot(epoll) && look_at_all(wait, ARM);
    uint64_t timeout = is_ready ? 0 : time_until(VBL_MIN(deadline, chores));
    int got = ask_kernel(wait, wait->again ? VBL_MIN(timeout, OUTPUT_SLICE) : timeout);
    epoll->sleepers--;
    return got;
}

static int await(struct wait *wait, uint64_t timeout)
{
    struct epoll *epoll = wait->epoll;
    uint64_t deadline = deadline_after(timeout);
    unsigned handled = guard.handled;
    struct spin spin = {0};
    int looks_after_end = 0;
    for (bool is_first = true;; is_first = false) {
        bool is_hot = has_hot(epoll);
        wait->now = is_hot ? vbl_clock() : 0;
        wait->has_put_off = false;
        if (is_hot && is_first && epoll->lanes_first)
            look_at_all(wait, COLLECT);
        bool has_collected = wait->count;
        bool sleeps =
            timeout && !wait->count &&
            (!is_hot || (is_first ? !spin_is_likely(wait->now) : spin_round(wait, &spin)));
        if (is_hot && !is_first)
            wait->now = vbl_clock(); /* It has spun. */
        int room = wait->max - wait->count, got = 0;
        if (room)
            got = sleeps ? sleep_once(wait, deadline) : ask_kernel(wait, 0);
        take_tags(wait, got);
        epoll->lanes_first = !has_collected && wait->count == wait->max;
        if (!has_collected && wait->count < wait->max && has_hot(epoll) && (got >= 0)) {
            wait->now = sleeps ? vbl_clock() : wait->now ? wait->now : vbl_clock();
            look_at_all(wait, COLLECT);
        }
        if (wait->count || got < 0) {
            spin_end(&spin);
            return wait->count ? wait->count : got;
        }
        if (timeout && guard.handled != handled)
            return -EINTR;
        /* Tags may have taken all the room, or have ended a link and so given its watch back. */
        if (got < room && !wait->has_put_off && !time_until(deadline) &&
            (!got || looks_after_end++))
            return 0;
    }
}

int epoll_await(int fd, struct epoll_event *events, int max, uint64_t timeout, bool is_exact,
                const sigset_t *mask)
{
    struct epoll *epoll = table_get(fd, TABLE_EPOLL);
    struct wait wait = {
        .epoll = epoll, .fd = fd, .events = events, .max = max, .is_exact = is_exact, .mask = mask};
    if (!epoll || inside() || max <= 0 || !events)
        return ask_kernel(&wait, timeout);
    uint64_t times[MAX_ORDERED];
    wait.times = times;
    wait.known = VBL_NEVER;
    wait.generation = epoll->generation;
    if (VBL_UNLIKELY(chores_due[CHORE_MEET] != VBL_NEVER))
        chores_run();
    int count = await(&wait, timeout);
    /* The kernel passes such events on to the next waiter too. */
    if ((wait.leaves_some || wait.has_put_off || (count == max && has_hot(epoll))) &&
        (epoll->sleepers || epoll->is_nested))
        epoll_kick(epoll);
    return count;
}
