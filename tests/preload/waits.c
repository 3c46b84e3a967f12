/* poll, select and epoll. */
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <sys/select.h>

#include "rig.h"

static int watch(int fd, uint32_t events)
{
    int epoll = epoll_create1(0);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}), 0);
    return epoll;
}

static void change(int epoll, int fd, uint32_t events)
{
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &(struct epoll_event){events, {.fd = fd}}), 0);
}

/* Returns the events of the one descriptor that has any, or 0. */
static uint32_t next(int epoll, int fd, int ms)
{
    struct epoll_event events[4];
    int count = epoll_wait(epoll, events, COUNT(events), ms);
    CHECK(count == 0 || (count == 1 && events->data.fd == fd));
    return count ? events->events : 0;
}

static void *put_soon(void *fd)
{
    usleep(30000);
    put((int)(intptr_t)fd, 0, 100);
    return NULL;
}

TEST_ON(EVERYWHERE, each_kind_of_wait_wakes_and_times_out)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN);
    for (int kind = 0; kind < 12; kind++) {
        note("kind %d", kind);
        bool wakes = kind % 2;
        int ms = wakes ? 10000 : 20;
        struct timespec time = {ms / 1000, ms % 1000 * 1000000L};
        struct timeval left = {time.tv_sec, time.tv_nsec / 1000};
        struct pollfd one = {pair.b, POLLIN, 0};
        struct epoll_event event;
        fd_set set;
        FD_ZERO(&set);
        FD_SET(pair.b, &set);
        pthread_t writer = wakes ? start(put_soon, pair.a) : 0;
        int64_t began = now_ms();
        EQUAL(kind < 2    ? poll(&one, 1, ms)
              : kind < 4  ? ppoll(&one, 1, &time, NULL)
              : kind < 6  ? select(pair.b + 1, &set, NULL, NULL, &left)
              : kind < 8  ? pselect(pair.b + 1, &set, NULL, NULL, &time, NULL)
              : kind < 10 ? epoll_wait(epoll, &event, 1, ms)
                          : epoll_pwait2(epoll, &event, 1, &time, NULL),
              wakes);
        CHECK(wakes || now_ms() - began >= 19);
        CHECK(kind / 2 != 2 || (FD_ISSET(pair.b, &set) == wakes && left.tv_sec < 10));
        if (wakes) {
            get(pair.b, 0, 100);
            join(writer);
        }
    }
    promote(pair);
}

TEST_ON(SAME_HOST, poll_and_select_mix_lanes_with_other_descriptors)
{
    struct pair pair = pair_open();
    int other = eventfd(1, 0), closed = dup(other);
    close(closed);
    put_unread(pair, 100);
    struct pollfd fds[] = {{pair.b, POLLIN | POLLOUT, 0}, {-1, POLLIN, 1}, {other, POLLIN, 0},
                           {pair.a, POLLIN, 1},           {closed, 0, 0},  {pair.b, POLLIN, 0}};
    EQUAL(poll(fds, COUNT(fds), -1), 4);
    short wanted[] = {POLLIN | POLLOUT, 0, POLLIN, 0, POLLNVAL, POLLIN};
    for (size_t i = 0; i < COUNT(fds); i++)
        EQUAL(fds[i].revents, wanted[i]);
    fd_set in, out;
    FD_ZERO(&in);
    FD_SET(pair.a, &in);
    FD_SET(pair.b, &in);
    FD_SET(other, &in);
    out = in;
    EQUAL(select(FD_SETSIZE, &in, &out, NULL, NULL), 5);
    CHECK(!FD_ISSET(pair.a, &in) && FD_ISSET(pair.b, &in) && FD_ISSET(other, &in));
    FD_SET(closed, &in);
    FAILS(select(FD_SETSIZE, &in, NULL, NULL, NULL), EBADF);
}

TEST_ON(EVERYWHERE, a_level_repeats_until_all_is_read)
{
    struct pair pair = pair_fresh();
    int epoll = watch(pair.b, EPOLLIN | EPOLLRDHUP);
    promote(pair);
    EQUAL(next(epoll, pair.b, 0), 0);
    put_unread(pair, 100);
    for (size_t at = 0; at < 100; at += 25) {
        EQUAL(next(epoll, pair.b, 5000), EPOLLIN);
        get(pair.b, at, 25);
    }
    EQUAL(next(epoll, pair.b, 20), 0);
    close(pair.a);
    EQUAL(next(epoll, pair.b, 5000), EPOLLIN | EPOLLRDHUP);
    EQUAL(next(epoll, pair.b, 0), EPOLLIN | EPOLLRDHUP);
    close(pair.b);
    EQUAL(next(epoll, pair.b, 0), 0);
}

TEST_ON(PLAIN | PROMOTED, an_edge_comes_once_for_each_arrival)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN | EPOLLET);
    for (size_t at = 0; at < 300; at += 100) {
        EQUAL(next(epoll, pair.b, 30), 0);
        put(pair.a, at, 100);
        EQUAL(next(epoll, pair.b, 5000), EPOLLIN);
    }
    change(epoll, pair.b, EPOLLIN | EPOLLET);
    EQUAL(next(epoll, pair.b, 0), EPOLLIN);
    get(pair.b, 0, 300);
}

/* Each round's lane has as many records as the last had when the epoll looked at it. */
TEST_ON(PLAIN | NOW, an_edge_comes_after_a_second_promotion)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN | EPOLLET);
    for (int round = 0; round < 10; round++) {
        EQUAL(status_of(IN_CHILD()), 0);
        promote(pair);
        put(pair.a, 0, 100);
        EQUAL(next(epoll, pair.b, 5000), EPOLLIN);
        get(pair.b, 0, 100);
    }
}

static void *get_all(void *fd)
{
    usleep(50000);
    get((int)(intptr_t)fd, 0, 32 * MIB);
    return NULL;
}

TEST_ON(EVERYWHERE, an_edge_follows_each_refused_write)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.a, EPOLLOUT | EPOLLET);
    uint8_t *bytes = malloc(32 * MIB);
    stream_fill(bytes, 0, 32 * MIB);
    pthread_t reader = start(get_all, pair.b);
    for (size_t at = 0; at < 32 * MIB;) {
        ssize_t sent = send(pair.a, bytes + at, 32 * MIB - at, MSG_DONTWAIT);
        at += sent > 0 ? (size_t)sent : 0;
        if (at < 32 * MIB)
            EQUAL(next(epoll, pair.a, 10000), EPOLLOUT);
    }
    join(reader);
    free(bytes);
}

TEST_ON(EVERYWHERE, one_shot_fires_once_until_it_is_set_again)
{
    struct pair pair = pair_fresh();
    int epoll = watch(pair.b, EPOLLIN | EPOLLONESHOT);
    for (int round = 0; round < 5; round++) {
        put(pair.a, 0, 100);
        EQUAL(next(epoll, pair.b, 5000), EPOLLIN);
        put(pair.a, 100, 100);
        EQUAL(next(epoll, pair.b, 10), 0);
        change(epoll, pair.b, EPOLLIN | EPOLLONESHOT);
        EQUAL(next(epoll, pair.b, 0), EPOLLIN);
        get(pair.b, 0, 200);
        change(epoll, pair.b, EPOLLIN | EPOLLONESHOT);
    }
    promote(pair);
}

TEST_ON(EVERYWHERE, epoll_ctl_refuses_what_the_kernel_would)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN);
    struct epoll_event event = {EPOLLOUT, {.fd = pair.b}};
    FAILS(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &event), EEXIST);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_DEL, pair.b, NULL), 0);
    FAILS(epoll_ctl(epoll, EPOLL_CTL_DEL, pair.b, NULL), ENOENT);
    FAILS(epoll_ctl(epoll, EPOLL_CTL_MOD, pair.b, &event), ENOENT);
    FAILS(epoll_ctl(epoll, EPOLL_CTL_MOD, pair.a, &event), ENOENT);
    FAILS(epoll_ctl(pair.a, EPOLL_CTL_ADD, pair.b, &event), EINVAL);
    put(pair.a, 0, 100);
    EQUAL(next(epoll, pair.b, 10), 0);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &event), 0);
    EQUAL(next(epoll, pair.b, 0), EPOLLOUT);
}

TEST_ON(SAME_HOST, neither_lanes_nor_other_descriptors_starve)
{
    struct pair pairs[] = {pair_open(), pair_open()};
    int epoll = watch(pairs[0].b, EPOLLIN), seen[64] = {0};
    int fds[] = {pairs[0].b, pairs[1].b, eventfd(1, 0), eventfd(1, 0)};
    for (size_t i = 1; i < COUNT(fds); i++)
        EQUAL(
            epoll_ctl(epoll, EPOLL_CTL_ADD, fds[i], &(struct epoll_event){EPOLLIN, {.fd = fds[i]}}),
            0);
    put_unread(pairs[0], 100);
    put_unread(pairs[1], 100);
    for (int i = 0; i < 40; i++) {
        struct epoll_event event;
        EQUAL(epoll_wait(epoll, &event, 1, 0), 1);
        seen[event.data.fd]++;
    }
    for (size_t i = 0; i < COUNT(fds); i++)
        CHECK(seen[fds[i]] >= 5);
}

static void *wait_once(void *epoll)
{
    struct epoll_event event;
    return (void *)(intptr_t)epoll_wait((int)(intptr_t)epoll, &event, 1, 10000);
}

TEST_ON(EVERYWHERE, adding_a_readable_socket_wakes_every_sleeper)
{
    struct pair pair = pair_open();
    int epoll = epoll_create1(0);
    /* Then TCP has no edge of its own to give. */
    fill(pair.b);
    pthread_t threads[] = {start(wait_once, epoll), start(wait_once, epoll)};
    put(pair.a, 0, 100);
    usleep(30000);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &(struct epoll_event){.events = EPOLLIN}), 0);
    EQUAL(join(threads[0]) + join(threads[1]), 2);
}

TEST_ON(EVERYWHERE, an_epoll_inside_another_shows_unread_bytes)
{
    for (int polls = 0; polls < 2; polls++) {
        struct pair pair = pair_open();
        int inner = watch(pair.b, EPOLLIN);
        put_unread(pair, 100);
        int outer = polls ? -1 : watch(inner, EPOLLIN);
        for (size_t at = 0; at < 200; at += 50) {
            EQUAL(polls ? (uint32_t)await(inner, POLLIN) : next(outer, inner, 5000), EPOLLIN);
            EQUAL(next(inner, pair.b, 0), EPOLLIN);
            get(pair.b, at, 50);
            if (at == 50)
                put(pair.a, 100, 100);
        }
    }
}

TEST_ON(EVERYWHERE, a_watch_outlives_its_descriptor_while_a_copy_is_open)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN), copy = dup(pair.b), twin = dup(epoll);
    close(epoll);
    put_unread(pair, 100);
    close(pair.b);
    EQUAL(next(twin, pair.b, 5000), EPOLLIN);
    get(copy, 0, 100);
    EQUAL(next(twin, pair.b, 0), 0);
    put(pair.a, 0, 100);
    EQUAL(next(twin, pair.b, 5000), EPOLLIN);
}

TEST_ON(EVERYWHERE, a_child_waits_in_its_parents_epoll)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN);
    put_unread(pair, 100);
    EQUAL(status_of(IN_CHILD(EQUAL(next(epoll, pair.b, 5000), EPOLLIN); get(pair.b, 0, 60))), 0);
    EQUAL(next(epoll, pair.b, 0), EPOLLIN);
    get(pair.b, 60, 40);
    EQUAL(next(epoll, pair.b, 0), 0);
    promote(pair);
}

TEST_ON(SAME_HOST, a_level_holds_for_bytes_that_the_peer_sends_after_it_has_left)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN);
    EQUAL(setsockopt(pair.a, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
    /* The watch cools, so the first write has a tail, and both have one edge. */
    for (int i = 0; i < 5; i++)
        EQUAL(next(epoll, pair.b, 5), 0);
    put(pair.a, 0, 100);
    EQUAL(dprintf(pair.a, "x"), 1);
    EQUAL(next(epoll, pair.b, 5000), EPOLLIN);
    get(pair.b, 0, 100);
    EQUAL(next(epoll, pair.b, 0), EPOLLIN);
}

TEST_ON(EVERYWHERE, a_fired_one_shot_does_not_report_a_hang_up)
{
    struct pair pair = pair_open();
    int epoll = watch(pair.b, EPOLLIN | EPOLLONESHOT);
    close(pair.a);
    EQUAL(next(epoll, pair.b, 5000), EPOLLIN);
    get_end(pair.b);
    EQUAL(shutdown(pair.b, SHUT_WR), 0);
    EQUAL(next(epoll, pair.b, 50), 0);
    change(epoll, pair.b, EPOLLIN | EPOLLONESHOT);
    EQUAL(next(epoll, pair.b, 5000), EPOLLIN | EPOLLHUP);
}
