/* A watch is one socket in one epoll of the program's.
 *
 * Until the socket is active, the kernel has what the program asked for. Then the watch is tagged:
 * the kernel has every edge of the socket, with data that names it, and the program's interest is
 * kept here, so changing it takes no system call. A tagged watch is hot while waits look at it, and
 * armed while it keeps the gate asleep. It is always hot, armed, or without interest in input. */
#pragma once

#include <sys/epoll.h>

#include "run/preload/sock.h"

struct epoll {
    pthread_mutex_t lock;      /* It guards the hot list, and is taken before a sock's. */
    pthread_mutex_t kick_lock; /* It guards `kick`, and is taken after a sock's. */
    unsigned generation;
    _Atomic int fd; /* This is one of its descriptors. */
    unsigned fd_count;
    _Atomic bool is_nested; /* Something that we cannot see waits for it. */
    _Atomic bool has_orphans;
    _Atomic unsigned sleepers, watch_count;
    /* Untagged watches have been set so often, and so often before the last wait that took all. */
    _Atomic unsigned sets, drained;
    struct watch *_Atomic heated; /* These have yet to join the hot list. */
    struct vbl_list hot;
    struct own kick;
    bool lanes_first; /* The kernel filled the last wait, so it is the others' turn. */
};

struct watch {
    struct sock *sock; /* Its lock guards the rest, but for the links of the hot list. */
    struct epoll *epoll;
    struct watch *next, *next_heated;
    struct vbl_list node;
    int fd;         /* It is -1 for an orphan, whose descriptor is closed. */
    bool is_pinned; /* It stays tagged, as an orphan or because a forked epoll has the tag too. */
    struct epoll_event event;
    bool is_wanted, is_tagged, has_bell, is_hot, is_armed, has_fired, is_dead;
    bool is_put_off;  /* The last look left its event to the next. */
    uint32_t edges;   /* With EPOLLET, these may be reported. */
    uint64_t records; /* This is the gate's count at the last look. */
    unsigned naps;    /* The epoll has slept so often since its last event. */
    unsigned set_at;  /* This was the epoll's `sets` once the program had set it. */
    uint64_t active_at;
    uint64_t place; /* The kernel's last event had this time in the order, or 0. See order.c. */
};

/* A tag has a random number, a kind and a descriptor. */
enum tag_kind { TAG_SOCKET, TAG_BELL, TAG_KICK, TAG_KINDS = 4 };
extern uint64_t tag_base;

static inline bool is_tag(uint64_t data)
{
    return data - tag_base < (uint64_t)TAG_KINDS * TABLE_SIZE;
}

static inline uint64_t make_tag(enum tag_kind kind, int fd)
{
    return tag_base + (uint64_t)kind * TABLE_SIZE + (uint64_t)fd;
}

#define WATCH_INPUT (EPOLLIN | EPOLLRDNORM)
#define WATCH_OUTPUT (EPOLLOUT | EPOLLWRNORM)

/* ---- watch.c: the sock's lock is held ---- */

/* Returns NULL without memory. */
struct watch *watch_add(struct sock *sock, struct epoll *epoll, int fd);
void watch_remove(struct watch *watch);
void watch_free(struct watch *watch);
/* These two return 0 or a negative errno. */
int watch_tell_kernel(const struct watch *watch, int op, struct epoll_event event);
int watch_tag(struct watch *watch, int op);
bool watch_add_bell(struct watch *watch);
void watch_heat(struct watch *watch);
void watch_changed(struct watch *watch);
void watch_set_armed(struct watch *watch, bool armed);
/* Returns the events that are to be reported. See sock_ready for `again`. */
uint32_t watch_ready(struct watch *watch, bool *again);

/* Returns whether all are tagged. */
bool watches_tag(struct sock *sock);
/* Before a fork. */
void watches_pin(struct sock *sock);
/* A write was cut short, so room is an edge. */
void watches_refused(struct sock *sock);
/* Wakes a thread that sleeps in it. That takes a descriptor, and returns false without one. */
bool epoll_kick(struct epoll *epoll);

/* ---- watches.c: likewise ---- */

/* epoll_ctl. Returns 0 or a negative errno. */
int watches_control(struct sock *sock, struct epoll *epoll, int op, int fd,
                    struct epoll_event *event);
void watches_forget(struct sock *sock, int fd, bool is_last);
void watches_forget_epoll(struct sock *sock, const struct epoll *epoll);
/* These take an event with one of the sock's tags, and one that may be an orphan's. */
void watches_hear(struct sock *sock, const struct epoll *epoll, const struct epoll_event *event,
                  uint64_t place);
void watches_hear_of_orphans(struct sock *sock);

/* ---- epoll.c: these take their own locks ---- */

extern struct pool epolls;

void epoll_opened(int fd);
void epoll_copied(int fd, int copy);
void epoll_forget(int fd);
/* If `fd` is an epoll, its sockets go back to TCP, where the kernel shows that it is ready. */
void epoll_nest(int fd);
void epoll_release_kicks(void);

/* ---- epoll_wait.c ---- */

/* Returns a count or a negative errno. `timeout` is in nanoseconds, which the kernel is given as
 * such if `is_exact`. */
int epoll_await(int fd, struct epoll_event *events, int max, uint64_t timeout, bool is_exact,
                const sigset_t *mask);
