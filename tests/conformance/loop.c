/* Waiting, timers, watches and wake-ups. */
#include "rig.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

static vbl_timer *timer_in(int delay_ms, int repeat_ms, void *user)
{
    vbl_timer *timer;
    start(&client, NULL);
    OK(vbl_timer_open(client.loop, user, &timer));
    vbl_timer_set(timer, delay_ms, repeat_ms);
    return timer;
}

static vbl_watch *watch_for(int fd, int events)
{
    vbl_watch *watch;
    start(&client, NULL);
    OK(vbl_watch_open(client.loop, fd, events, &client, &watch));
    return watch;
}

TEST_ON(ONCE, wait_returns_0_after_its_timeout)
{
    start(&client, NULL);
    int fd = vbl_loop_fd(client.loop);
    EQUAL(turn(&client, 0), 0);
    int64_t began = now_ms();
    EQUAL(turn(&client, 50), 0);
    CHECK(now_ms() - began >= 50);
    CHECK(!readable(fd, 20));
}

TEST_ON(ONCE, timer_fires_once_and_not_early)
{
    int64_t began = now_ms();
    timer_in(40, 0, &began);
    CHECK(EXPECT(&client, VBL_TIMER)->user == &began);
    CHECK(now_ms() - began >= 40);
    QUIET(&client);
}

TEST_ON(ONCE, timer_ends_an_endless_wait)
{
    timer_in(20, 0, NULL);
    EQUAL(turn(&client, -1), 1);
    EXPECT(&client, VBL_TIMER);
}

TEST_ON(ONCE, timers_fire_in_order)
{
    /* A timer's deadline lies between the clock readings on either side of setting it. */
    struct span {
        int64_t from, to;
    } spans[300];
    uint64_t state = 1;
    client.batch = 3;
    for (size_t i = 0; i < COUNT(spans); i++) {
        int delay = (int)(next_random(&state) % 100);
        spans[i].from = now_ms() + delay;
        vbl_timer *timer = timer_in(delay, 0, &spans[i]);
        spans[i].to = now_ms() + delay + 1;
        if (i % 3 == 0)
            vbl_timer_close(timer);
    }
    int64_t reached = 0;
    for (int i = 0; i < 200; i++) {
        struct span *span = EXPECT(&client, VBL_TIMER)->user;
        CHECK((span - spans) % 3 != 0 && span->to >= reached && now_ms() >= span->from);
        reached = span->from > reached ? span->from : reached;
    }
    QUIET(&client);
}

TEST_ON(ONCE, timer_repeats_until_stopped)
{
    int64_t began = now_ms();
    vbl_timer *timer = timer_in(0, 10, NULL);
    client.batch = 1;
    for (int i = 0; i < 6; i++)
        EXPECT(&client, VBL_TIMER);
    CHECK(now_ms() - began >= 50);
    vbl_timer_set(timer, VBL_OFF, 10);
    QUIET(&client);
}

TEST_ON(ONCE, timer_set_replaces_the_deadline)
{
    vbl_timer *timer = timer_in(0, 0, NULL);
    vbl_timer_set(timer, 3600000, 0);
    QUIET(&client);
    vbl_timer_set(timer, 1, 0);
    EXPECT(&client, VBL_TIMER);
}

TEST_ON(ONCE, watch_is_level_triggered)
{
    int fds[2];
    char byte;
    EQUAL(pipe(fds), 0);
    watch_for(fds[0], VBL_IN);
    QUIET(&client);
    EQUAL(write(fds[1], "x", 1), 1);
    for (int i = 0; i < 3; i++) {
        struct vbl_event *event = EXPECT(&client, VBL_READY);
        CHECK(event->user == &client && event->status == VBL_IN);
    }
    EQUAL(read(fds[0], &byte, 1), 1);
    QUIET(&client);
    close(fds[1]);
    CHECK(EXPECT(&client, VBL_READY)->status & VBL_IN);
}

TEST_ON(ONCE, watch_can_be_changed_and_closed)
{
    int fds[2];
    EQUAL(pipe(fds), 0);
    vbl_watch *watch = watch_for(fds[1], 0), *second;
    QUIET(&client);
    OK(vbl_watch_set(watch, VBL_OUT));
    EQUAL(EXPECT(&client, VBL_READY)->status, VBL_OUT);
    CHECK(vbl_watch_open(client.loop, fds[1], VBL_OUT, NULL, &second) < 0);
    FAILS(vbl_watch_open(client.loop, 9999, VBL_IN, NULL, &second), EBADF);
    vbl_watch_close(watch);
    QUIET(&client);
    EQUAL(write(fds[1], "x", 1), 1);
}

TEST_ON(ONCE, watch_finds_a_regular_file_ready)
{
    int file = memfd_create("file", 0);
    CHECK(file >= 0);
    vbl_watch *watch = watch_for(file, VBL_IN | VBL_OUT);
    EQUAL(EXPECT(&client, VBL_READY)->status, VBL_IN | VBL_OUT);
    EXPECT(&client, VBL_READY);
    OK(vbl_watch_set(watch, 0));
    QUIET(&client);
    vbl_watch_close(watch);
    close(file);
}

TEST_ON(ONCE, busy_watches_starve_nothing)
{
    int fds[2];
    bool served[8] = {0};
    start(&client, NULL);
    client.batch = 1;
    EQUAL(pipe(fds), 0);
    for (int i = 0; i < 6; i++) {
        vbl_watch *watch;
        OK(vbl_watch_open(client.loop, dup(fds[1]), VBL_OUT, &served[i], &watch));
    }
    timer_in(0, 0, &served[6]);
    vbl_wake(client.loop);
    for (int64_t deadline = patience(); memchr(served, 0, sizeof served);) {
        struct vbl_event event;
        CHECK(now_ms() < deadline);
        EQUAL(vbl_wait(client.loop, &event, 1, -1), 1);
        *(event.type == VBL_WAKE ? &served[7] : (bool *)event.user) = true;
    }
}

TEST_ON(ONCE, wakes_merge_into_one)
{
    start(&client, NULL);
    for (int i = 0; i < 3; i++)
        vbl_wake(client.loop);
    EXPECT(&client, VBL_WAKE);
    QUIET(&client);
}

enum { WAKES = 2000 };
static int answers[2];

static void *wake_often(void *loop)
{
    char answer;
    for (int i = 0; i < WAKES; i++) {
        vbl_wake(loop);
        if (read(answers[0], &answer, 1) != 1)
            fail("no answer");
    }
    return NULL;
}

TEST_ON(ONCE, wake_from_a_thread_is_never_lost)
{
    pthread_t thread;
    start(&client, NULL);
    EQUAL(pipe(answers), 0);
    EQUAL(pthread_create(&thread, NULL, wake_often, client.loop), 0);
    for (int i = 0; i < WAKES; i++) {
        EQUAL(turn(&client, -1), 1);
        EXPECT(&client, VBL_WAKE);
        EQUAL(write(answers[1], "x", 1), 1);
    }
    pthread_join(thread, NULL);
}

static volatile sig_atomic_t signals;

static void wake_on_the_fifth(int number)
{
    (void)number;
    if (++signals == 5)
        vbl_wake(client.loop);
}

TEST_ON(ONCE, signal_ends_a_wait_only_through_wake)
{
    timer_t timer;
    struct sigevent delivery = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    struct itimerspec every_10_ms = {{0, 10000000}, {0, 10000000}};
    start(&client, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = wake_on_the_fifth}, NULL);
    EQUAL(timer_create(CLOCK_MONOTONIC, &delivery, &timer), 0);
    EQUAL(timer_settime(timer, 0, &every_10_ms, NULL), 0);
    EQUAL(turn(&client, -1), 1);
    EXPECT(&client, VBL_WAKE);
    int64_t began = now_ms();
    EQUAL(turn(&client, 60), 0);
    CHECK(now_ms() - began >= 60);
    timer_delete(timer);
}

TEST_ON(ONCE, signal_ends_an_interruptible_wait)
{
    timer_t timer;
    struct sigevent delivery = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    struct itimerspec every_10_ms = {{0, 10000000}, {0, 10000000}};
    vbl_loop *loop;
    FAILS(vbl_loop_open(&loop, LOOP_OPTIONS(.flags = 4)), EINVAL);
    start(&client, LOOP_OPTIONS(.flags = VBL_INTERRUPTIBLE));
    signals = 5;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = wake_on_the_fifth, .sa_flags = SA_RESTART},
              NULL);
    EQUAL(timer_create(CLOCK_MONOTONIC, &delivery, &timer), 0);
    EQUAL(timer_settime(timer, 0, &every_10_ms, NULL), 0);
    FAILS(vbl_wait(client.loop, client.events, 1, -1), EINTR);
    CHECK(signals > 5);
    timer_delete(timer);
    EQUAL(turn(&client, 20), 0);
}

static void *fail_differently(void *unused)
{
    int ms;
    vbl_parse_time("elsewhere", &ms);
    return unused;
}

TEST_ON(ONCE, last_error_is_the_threads_own)
{
    int ms;
    pthread_t thread;
    FAILS(vbl_parse_time("mine", &ms), EINVAL);
    EQUAL(pthread_create(&thread, NULL, fail_differently, NULL), 0);
    pthread_join(thread, NULL);
    OK(vbl_parse_time("1s", &ms));
    MENTIONS(vbl_last_error(), "mine");
}

TEST(loop_close_frees_all_that_was_made_from_it)
{
    connect_with(NULL, NULL); /* librdmacm keeps the devices that it has once opened */
    finish_both();
    UNTIL(!has_other_threads());
    int before = open_descriptors();
    connect_with(NULL, NULL);
    OK(vbl_send(client.conn, bytes(0, MIB), MIB, VBL_BORROW));
    timer_in(1000, 0, NULL);
    int file = memfd_create("file", 0);
    CHECK(file >= 0);
    watch_for(file, 0);
    dial_with(NULL);
    finish_both();
    close(file);
    UNTIL(!has_other_threads());
    EQUAL(open_descriptors(), before);
    EQUAL(kernel_queue_pairs(), 0);
}

TEST(spinning_wait_returns_where_another_would_sleep)
{
    struct vbl_event event;
    connect_with(NULL, NULL);
    EQUAL(vbl_wait(server.loop, &event, 1, VBL_SPIN), 0);
    client.stopped = server.stopped = true;
    SEND(&client, 1, 10);
    UNTIL(vbl_wait(server.loop, &event, 1, VBL_SPIN) == 1 && event.type == VBL_MESSAGE);
    check_bytes(&event, 1, 10);
}
