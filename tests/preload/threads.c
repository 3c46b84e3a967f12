/* Signals, threads and cancellation. */
#include <setjmp.h>

#include "rig.h"

static void *put_soon(void *fd)
{
    usleep(60000);
    put((int)(intptr_t)fd, 0, 100);
    return NULL;
}

TEST_ON(EVERYWHERE, a_signal_ends_a_read_unless_it_restarts)
{
    struct pair pair = pair_open();
    count_signal(SIGUSR1, 0);
    /* The early ones come while it still polls. They repeat in case one comes before the call. */
    for (int us = 30; us < 30000; us *= 3) {
        alarm_in(us, true);
        FAILS(read(pair.b, &(char){0}, 1), EINTR);
        FAILS(poll(&(struct pollfd){pair.b, POLLIN, 0}, 1, -1), EINTR);
    }
    count_signal(SIGUSR1, SA_RESTART);
    pthread_t writer = start(put_soon, pair.a);
    alarm_in(50, true);
    EQUAL(read(pair.b, (char[100]){0}, 100), 100);
    alarm_in(0, false);
    join(writer);
}

TEST_ON(EVERYWHERE, a_signal_ends_a_write_with_its_count)
{
    struct pair pair = pair_open();
    uint8_t *bytes = malloc(64 * MIB);
    stream_fill(bytes, 0, 64 * MIB);
    count_signal(SIGUSR1, SA_RESTART);
    alarm_in(100000, true);
    ssize_t sent = write(pair.a, bytes, 64 * MIB);
    alarm_in(0, false);
    CHECK(sent > 0 && sent < (ssize_t)(64 * MIB));
    get(pair.b, 0, (size_t)sent);
    free(bytes);
}

TEST_ON(EVERYWHERE, a_mask_lets_a_pending_signal_in)
{
    struct pair pair = pair_open();
    int epoll = epoll_create1(0);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &(struct epoll_event){.events = EPOLLIN}), 0);
    sigset_t set, none;
    sigemptyset(&none);
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    count_signal(SIGUSR1, SA_RESTART);
    raise(SIGUSR1);
    FAILS(ppoll(&(struct pollfd){pair.b, POLLIN, 0}, 1, NULL, &none), EINTR);
    raise(SIGUSR1);
    FAILS(epoll_pwait(epoll, &(struct epoll_event){0}, 1, -1, &none), EINTR);
    EQUAL(signals, 2);
}

static void do_nothing(int number)
{
    (void)number;
}

TEST_ON(EVERYWHERE, handlers_read_back_and_reset_as_they_were_set)
{
    struct sigaction old;
    CHECK(signal(SIGUSR1, do_nothing) == SIG_DFL);
    EQUAL(sigaction(SIGUSR1, NULL, &old), 0);
    CHECK(old.sa_handler == do_nothing && (old.sa_flags & (SA_SIGINFO | SA_RESTART)) == SA_RESTART);
    CHECK(signal(SIGUSR1, SIG_IGN) == do_nothing);
    count_signal(SIGUSR1, SA_RESETHAND);
    raise(SIGUSR1);
    EQUAL(signals, 1);
    CHECK(signal(SIGUSR1, SIG_DFL) == SIG_DFL);
    CHECK(signal(SIGKILL, do_nothing) == SIG_ERR);
}

static struct pair busy;
static sigjmp_buf escape;

static void write_in_handler(int number)
{
    (void)number;
    signals += write(busy.a, "hhhhhhhh", 8) == 8;
}

TEST_ON(EVERYWHERE, a_handler_may_write_to_the_socket_that_it_interrupts)
{
    busy = pair_open();
    signal(SIGUSR1, write_in_handler);
    alarm_in(200, true);
    for (int heard = 0; heard < 300;) {
        char word[8];
        EQUAL(write(busy.a, "mmmmmmmm", 8), 8);
        do {
            for (ssize_t at = 0, got; at < 8; at += got)
                CHECK((got = read(busy.b, word + at, (size_t)(8 - at))) > 0);
            CHECK(!memcmp(word, "mmmmmmmm", 8) || (!memcmp(word, "hhhhhhhh", 8) && ++heard));
        } while (*word == 'h');
    }
    alarm_in(0, false);
}

static void jump(int number)
{
    siglongjmp(escape, number);
}

TEST_ON(EVERYWHERE, a_handler_may_jump_out_of_a_read)
{
    busy = pair_open();
    signal(SIGUSR1, jump);
    for (volatile int us = 10; us < 20000; us = us * 3 / 2) {
        if (!sigsetjmp(escape, true)) {
            alarm_in(us, false);
            fail("a read gives %zd", read(busy.b, &(char){0}, 1));
        }
        put(busy.a, 0, 100);
        get(busy.b, 0, 100);
    }
}

static void *read_some(void *fd)
{
    return (void *)read((int)(intptr_t)fd, (char[50]){0}, 50);
}

TEST_ON(EVERYWHERE, a_cancelled_reader_takes_nothing_with_it)
{
    struct pair pair = pair_open();
    for (int us = 1; us < 30000; us *= 4) {
        pthread_t reader = start(read_some, pair.b);
        usleep((unsigned)us);
        pthread_cancel(reader);
        EQUAL(join(reader), (intptr_t)PTHREAD_CANCELED);
        put(pair.a, 0, 100);
        get(pair.b, 0, 100);
    }
}

TEST_ON(EVERYWHERE, one_write_wakes_two_readers)
{
    struct pair pair = pair_open();
    for (int us = 1; us < 30000; us *= 4) {
        pthread_t readers[] = {start(read_some, pair.b), start(read_some, pair.b)};
        usleep((unsigned)us);
        put(pair.a, 0, 100);
        EQUAL(join(readers[0]) + join(readers[1]), 100);
    }
}

TEST_ON(EVERYWHERE, shutdown_wakes_a_reader_and_a_fork_does_not_lose_one)
{
    struct pair pair = pair_open();
    pthread_t reader = start(read_some, pair.b);
    usleep(20000);
    EQUAL(status_of(IN_CHILD()), 0);
    put(pair.a, 0, 50);
    EQUAL(join(reader), 50);
    promote(pair);
    reader = start(read_some, pair.b);
    usleep(20000);
    EQUAL(shutdown(pair.b, SHUT_RDWR), 0);
    EQUAL(join(reader), 0);
}

static void *write_words(void *letter)
{
    char word[16];
    memset(word, (int)(intptr_t)letter, sizeof word);
    for (int i = 0; i < 5000; i++)
        EQUAL(write(busy.a, word, sizeof word), sizeof word);
    return NULL;
}

TEST_ON(EVERYWHERE, short_writes_of_several_threads_do_not_mix)
{
    busy = pair_open();
    pthread_t writers[] = {start(write_words, 0), start(write_words, 1), start(write_words, 2)};
    int counts[COUNT(writers)] = {0};
    for (size_t i = 0; i < 5000 * COUNT(writers); i++) {
        uint8_t word[16];
        EQUAL(recv(busy.b, word, sizeof word, MSG_WAITALL), sizeof word);
        CHECK(*word < COUNT(writers) && !memcmp(word, word + 1, sizeof word - 1));
        counts[*word]++;
    }
    for (size_t i = 0; i < COUNT(writers); i++) {
        join(writers[i]);
        EQUAL(counts[i], 5000);
    }
}
