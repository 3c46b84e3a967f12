/* The order in which writes to several connections are seen. */
#include <netinet/tcp.h>

#include "rig.h"

static int watch_both(const struct pair pairs[2])
{
    int epoll = epoll_create1(0);
    for (int i = 0; i < 2; i++) {
        struct epoll_event event = {EPOLLIN, {.fd = pairs[i].b}};
        EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pairs[i].b, &event), 0);
    }
    return epoll;
}

TEST_ON(PLAIN | NOW, epoll_reports_sockets_in_the_order_of_their_writes)
{
    struct pair pairs[5];
    struct epoll_event events[COUNT(pairs)];
    int epoll = epoll_create1(0), count = COUNT(pairs);
    for (int i = 0; i < count; i++) {
        pairs[i] = pair_open();
        EQUAL(setsockopt(pairs[i].a, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
        struct epoll_event event = {EPOLLIN, {.fd = pairs[i].b}};
        EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pairs[i].b, &event), 0);
    }
    for (int round = 0; round < 8; round++) {
        int step = 1 + round % 4;
        /* One of them is a plain descriptor from here on. */
        if (round == 4) {
            int ends[2];
            EQUAL(epoll_ctl(epoll, EPOLL_CTL_DEL, pairs[3].b, NULL), 0);
            EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
            pairs[3] = (struct pair){ends[0], ends[1]};
            struct epoll_event event = {EPOLLIN, {.fd = ends[1]}};
            EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &event), 0);
        }
        /* After a sleep, the writes have to wake the reader. */
        EQUAL(epoll_wait(epoll, events, count, round < 4 ? 0 : 20), 0);
        for (int i = 0; i < count; i++)
            put(pairs[i * step % count].a, 0, 100);
        EQUAL(epoll_wait(epoll, events, count, 0), count);
        for (int i = 0; i < count; i++) {
            EQUAL(events[i].data.fd, pairs[i * step % count].b);
            get(events[i].data.fd, 0, 100);
        }
    }
    promote(pairs[0]);
}

/* Returns an epoll that has two new pairs, of which the second stays on TCP. */
static int watch_lane_and_tcp(struct pair pairs[2])
{
    pairs[0] = pair_open();
    pairs[1] = pair_fresh();
    EQUAL(setsockopt(pairs[1].a, SOL_SOCKET, SO_TIMESTAMP, &(int){1}, sizeof(int)), 0);
    for (int i = 0; i < 2; i++)
        EQUAL(setsockopt(pairs[i].a, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
    return watch_both(pairs);
}

TEST_ON(PLAIN | NOW, epoll_keeps_a_threads_order_between_a_lane_and_tcp)
{
    struct pair pairs[2];
    struct epoll_event events[2];
    int epoll = watch_lane_and_tcp(pairs);
    for (int round = 0; round < 6; round++) {
        EQUAL(epoll_wait(epoll, events, 2, 0), 0);
        for (int i = 0; i < 2; i++)
            put(pairs[(round + i) % 2].a, 0, 100);
        EQUAL(epoll_wait(epoll, events, 2, 0), 2);
        for (int i = 0; i < 2; i++) {
            EQUAL(events[i].data.fd, pairs[(round + i) % 2].b);
            get(events[i].data.fd, 0, 100);
        }
    }
    promote(pairs[0]);
}

static void *put_to_tcp_and_then_lane(void *argument)
{
    const struct pair *pairs = argument;
    usleep(200);
    put(pairs[1].a, 0, 100);
    put(pairs[0].a, 0, 100);
    return NULL;
}

/* The threads share a core, so the writer wakes at some point within the reader's call. */
TEST_ON(PLAIN | NOW, epoll_keeps_the_order_of_writes_that_come_during_the_call)
{
    struct pair pairs[2];
    struct epoll_event events[2];
    int epoll = watch_lane_and_tcp(pairs);
    cpu_set_t core = {0};
    CPU_SET(sched_getcpu(), &core);
    EQUAL(sched_setaffinity(0, sizeof core, &core), 0);
    for (int round = 0; round < 100; round++) {
        EQUAL(epoll_wait(epoll, events, 2, 0), 0);
        pthread_t writer = start(put_to_tcp_and_then_lane, (intptr_t)pairs);
        while (!epoll_wait(epoll, events, 2, 0))
            ;
        EQUAL(events[0].data.fd, pairs[1].b);
        join(writer);
        for (int i = 0; i < 2; i++)
            get(pairs[i].b, 0, 100);
    }
    promote(pairs[0]);
}

enum { ROUNDS = 50 };

/* Asks on both connections in the order that it is told, and says when it has. */
static void ask_in_order(const struct pair pairs[2], int channel)
{
    for (int i = 0; i < 2; i++)
        close(pairs[i].b);
    for (int round = 0; round < ROUNDS; round++) {
        uint8_t first;
        EQUAL(read(channel, &first, 1), 1);
        put(pairs[first].a, 0, 100);
        put(pairs[!first].a, 0, 100);
        EQUAL(write(channel, &first, 1), 1);
        for (int i = 0; i < 2; i++)
            get(pairs[i].a, 0, 100);
    }
}

static void ask(struct pair pair)
{
    put(pair.a, 0, 100);
    get(pair.b, 0, 100);
    put(pair.b, 0, 100);
    get(pair.a, 0, 100);
}

/* The two connections leave TCP at different calls. With --promote random, they come back too. */
TEST_ON(SAME_HOST | LATE, epoll_keeps_the_order_while_sockets_change_their_path)
{
    unsigned seed = 1;
    for (int run = 0; run < 14; run++) {
        struct pair pairs[2] = {pair_fresh(), pair_fresh()};
        struct epoll_event events[2];
        int channel[2];
        EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, channel), 0);
        for (int i = 0; i < run % 7; i++)
            ask(pairs[0]);
        pid_t client = IN_CHILD(ask_in_order(pairs, channel[1]));
        close(channel[1]);
        close(pairs[0].a);
        close(pairs[1].a);
        int epoll = watch_both(pairs);
        for (int round = 0; round < ROUNDS; round++) {
            uint8_t first = rand_r(&seed) % 2;
            EQUAL(epoll_wait(epoll, events, 2, rand_r(&seed) % 4 == 0), 0);
            EQUAL(write(channel[0], &first, 1), 1);
            EQUAL(read(channel[0], &first, 1), 1);
            EQUAL(epoll_wait(epoll, events, 2, 0), 2);
            EQUAL(events[0].data.fd, pairs[first].b);
            for (int i = 0; i < 2; i++) {
                get(pairs[i].b, 0, 100);
                put(pairs[i].b, 0, 100);
            }
        }
        if (mode & (NOW | LATE))
            EQUAL(mappings_of_lanes(), 2);
        EQUAL(status_of(client), 0);
        close(channel[0]);
        close(pairs[0].b);
        close(pairs[1].b);
        close(epoll);
    }
}

TEST_ON(PLAIN | NOW, nagle_does_not_hold_the_first_write_after_a_return_to_tcp)
{
    struct pair pair = pair_open();
    /* The request's last byte goes on TCP, to wake its reader. The answer goes around TCP, and
     * so does not acknowledge it. */
    int epoll = epoll_create1(0);
    struct epoll_event event = {EPOLLIN, {0}};
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &event), 0);
    for (int nap = 0; nap < 4; nap++)
        EQUAL(epoll_wait(epoll, &event, 1, 1), 0);
    EQUAL(setsockopt(pair.b, IPPROTO_TCP, TCP_QUICKACK, &(int){0}, sizeof(int)), 0);
    ask(pair);
    EQUAL(status_of(IN_CHILD()), 0);
    put(pair.a, 0, 100);
    EQUAL(events_now(pair.b, POLLIN), POLLIN);
    int no_delay = -1;
    EQUAL(getsockopt(pair.a, IPPROTO_TCP, TCP_NODELAY, &no_delay, &(socklen_t){sizeof(int)}), 0);
    EQUAL(no_delay, 0);
}
