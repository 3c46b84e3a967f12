/* A helper thread that drives a loop while its owner is away. */
#include "access.h"
#include "proxy.h"

#include <dirent.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#define HELPED LOOP_OPTIONS(.flags = VBL_HELPER)

TEST(helper_serves_and_acknowledges)
{
    start(&server, HELPED);
    set_up(false);
    const struct vbl_range *ranges = scatter(grant(0, ROOM, BOTH), 300, SCALED(10000, 1000));
    SEND(&client, 1, 1000);
    const struct vbl_event *lent = receive_and_leave(&server);
    for (size_t i = 0; i < SCALED(10, 2); i++) {
        OK(move_all(i % 2, ranges, 300));
        await_done(0, 0);
        SEND(&client, i, 20000);
    }
    vbl_close(client.conn);
    CLOSED(&client, 0);
    check_bytes(lent, 1, 1000);

    server.stopped = false;
    server.handler = ignore_revoked;
    for (size_t i = 0; i < SCALED(10, 2); i++)
        RECEIVE(&server, i, 20000);
    CLOSED(&server, 0);
    CHECK(all_match(ranges, 300));
}

/* It has nothing to acknowledge by then, which would take the message along. */
TEST(helper_sends_what_was_held_for_more)
{
    start(&client, HELPED);
    connect_with(NULL, NULL);
    exchange(100);
    client.stopped = true;
    for (size_t way = 0; way < 3; way++) {
        void *room;
        run_for(50);
        if (way == 0) {
            OK(vbl_send(client.conn, bytes(way, 100), 100, VBL_MORE));
        } else if (way == 1) {
            struct vbl_part part = {bytes(way, 100), 100, 0};
            OK(vbl_sendv(client.conn, &part, 1, NULL, VBL_MORE));
        } else {
            OK(vbl_reserve(client.conn, 100, &room));
            memcpy(room, bytes(way, 100), 100);
            OK(vbl_commit(client.conn, 100, VBL_MORE));
        }
        RECEIVE(&server, way, 100);
    }
    client.stopped = false;
}

TEST_ON(ON_IP & ~ON_BEST_SHM, helper_resumes_and_keeps_what_was_lent)
{
    paths_may_fail = true;
    for (int at_dialler = 0; at_dialler < 2; at_dialler++) {
        struct end *away = at_dialler ? &client : &server, *other = at_dialler ? &server : &client;
        start(away, HELPED);
        connect_with(NULL, NULL);
        SEND(other, 1, 3000);
        const struct vbl_event *lent = receive_and_leave(away);
        for (unsigned epoch = other->epoch, i = 0; i < 3; i++) {
            OK(vbl_drop_path(other->conn));
            SEND(other, i + 2, 5000);
            UNTIL(other->epoch > epoch + i && !vbl_queued(other->conn));
            await_path(other->conn, target.path);
        }
        check_bytes(lent, 1, 3000);
        away->stopped = false;
        for (size_t i = 0; i < 3; i++)
            RECEIVE(away, i + 2, 5000);
        exchange(100);
        finish_both();
    }
}

/* The helper takes in the write and the bytes after it between VBL_READABLE and vbl_read. */
TEST(helper_lets_no_read_pass_a_refused_write)
{
    char buffer[16];
    paths_may_fail = is_direct(false);
    start(&server, HELPED);
    connect_with(NULL, OPTIONS(.stream = true));
    open_regions(false);
    uint64_t handle = grant(0, 1000, BOTH);
    OK(vbl_send(client.conn, "abc", 3, 0));
    EXPECT(&server, VBL_READABLE);
    client.stopped = server.stopped = true;
    OK(vbl_revoke(server.conn, handle));
    UNTIL(vbl_wait(server.loop, server.events, 1, 0) && server.events->type == VBL_REVOKED);
    OK(move(true, handle, 0, 0, 1000));
    OK(vbl_send(client.conn, "defg", 4, 0));
    client.stopped = false;
    await_done(0, -EBADF);
    UNTIL(!vbl_queued(client.conn));

    EQUAL(vbl_read(server.conn, buffer, sizeof buffer), 3);
    FAILS(vbl_read(server.conn, buffer, sizeof buffer), EAGAIN);
    server.stopped = false;
    EXPECT(&server, VBL_REFUSED);
    EXPECT(&server, VBL_READABLE);
    EQUAL(vbl_read(server.conn, buffer + 3, 13), 4);
    CHECK(!memcmp(buffer, "abcdefg", 7) && untouched(0, ROOM));
}

static pthread_t owner;
static int lines, lines_elsewhere, posted;

static void log_line(void *context, enum vbl_log_level level, const char *line)
{
    (void)context, (void)level;
    lines += strstr(line, "lost the tcp path") != NULL;
    lines_elsewhere += !pthread_equal(pthread_self(), owner);
}

static void count_post(void *context)
{
    (void)context;
    posted++;
}

TEST_ON(ON_TCP, helper_leaves_events_and_callbacks_to_the_owner)
{
    int fds[2];
    vbl_timer *timer;
    vbl_watch *watch;
    owner = pthread_self();
    paths_may_fail = true;
    start(&server, LOOP_OPTIONS(.flags = VBL_HELPER, .log = log_line));
    connect_with(NULL, NULL);
    server.stopped = true;
    CHECK(!pipe(fds) && write(fds[1], "x", 1) == 1);
    OK(vbl_timer_open(server.loop, NULL, &timer));
    vbl_timer_set(timer, 1, 0);
    OK(vbl_watch_open(server.loop, fds[0], VBL_IN, NULL, &watch));
    OK(vbl_loop_post(server.loop, count_post, NULL));
    vbl_wake(server.loop);
    OK(vbl_drop_path(client.conn));
    SEND(&client, 1, 10);
    UNTIL(!vbl_queued(client.conn));
    dial_with(NULL);
    run_for(50);
    int64_t cpu = begin_cpu_count();
    run_for(300);
    AT_MOST(cpu_us() - cpu, 100000);
    end_hurry();
    EQUAL(lines + posted, 0);

    const unsigned all = 1U << VBL_TIMER | 1U << VBL_READY | 1U << VBL_WAKE | 1U << VBL_PATH |
                         1U << VBL_MESSAGE | 1U << VBL_REQUEST;
    unsigned seen = 0;
    for (int64_t deadline = patience(); seen != all && now_ms() < deadline;)
        if (vbl_wait(server.loop, server.events, 1, 5))
            seen |= 1U << server.events->type;
    EQUAL(seen, all);
    CHECK(lines == 1 && posted == 1 && !lines_elsewhere);
}

/* Counts the other threads of this process, which must all block this signal. */
static int count_threads_that_block(int signal)
{
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (const struct dirent *task; (task = readdir(tasks));) {
        char status[4096] = "";
        long id = strtol(task->d_name, NULL, 10);
        FILE *file =
            id && id != getpid() ? fopen(text("/proc/self/task/%ld/status", id), "re") : NULL;
        if (!file)
            continue;
        CHECK(fread(status, 1, sizeof status - 1, file) && !fclose(file));
        CHECK(strtoull(strstr(status, "SigBlk:") + 7, NULL, 16) >> (signal - 1) & 1);
        count++;
    }
    closedir(tasks);
    return count;
}

TEST_ON(ONCE, helper_blocks_signals_and_ends_with_its_loop)
{
    start(&server, HELPED); /* A sanitizer starts a thread of its own with the first. */
    start(&client, NULL);
    int before = count_threads_that_block(SIGINT), descriptors = open_descriptors();
    finish(&client);
    start(&client, HELPED);
    EQUAL(count_threads_that_block(SIGTERM), before + 1);
    finish(&client);
    setenv("VERBLINE_HELPER", "0", 1);
    start(&client, HELPED);
    UNTIL(count_threads_that_block(SIGINT) == before);
    EQUAL(open_descriptors(), descriptors);
    setenv("VERBLINE_HELPER", "yes", 1);
    FAILS(vbl_loop_open(&(vbl_loop *){0}, NULL), EINVAL);
}

/* The calls come at the times at which the helper takes over, or has just done so. */
TEST(helper_takes_turns_with_calls_at_any_time)
{
    uint64_t state = 1;
    start(&client, HELPED);
    start(&server, HELPED);
    set_up(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    for (size_t round = 0; round < SCALED(40, 8); round++) {
        void *room;
        for (size_t i = 0; i < 4; i++) {
            usleep((useconds_t)(next_random(&state) % 9000));
            SEND(&client, i, 3000 * i);
            OK(vbl_reserve(server.conn, 100, &room));
            usleep(round % 8 ? 0 : 15000);
            memcpy(room, bytes(i, 100), 100);
            OK(vbl_commit(server.conn, 100, 0));
            CHECK(!*info_of(client.conn).error && vbl_queued(server.conn) <= 416);
        }
        OK(move(round % 2, handle, 0, 0, 200000));
        usleep((useconds_t)(next_random(&state) % 15000));
        for (size_t i = 0; i < 4; i++)
            RECEIVE(&server, i, 3000 * i);
        for (size_t got = 0, done = 0; got < 4 || !done;) {
            UNTIL(client.first);
            if (client.first->event.type == VBL_DONE && ++done)
                await_done(0, 0);
            else
                RECEIVE(&client, got++, 100);
        }
        UNTIL(!vbl_queued(server.conn));
    }
}

/* Each wait has room for one event, and the helper has taken over before the next. */
TEST_ON(ON_TCP | ON_SHM, helper_lets_nothing_starve)
{
    int fds[2];
    vbl_timer *timer;
    vbl_watch *watch;
    start(&server, HELPED);
    connect_with(NULL, NULL);
    vbl_conn *busy = client.conn;
    dial_with(NULL);
    establish();
    server.stopped = true;
    for (int i = 0; i < 200; i++)
        OK(vbl_send(busy, "busy", 4, 0));
    OK(vbl_timer_open(server.loop, NULL, &timer));
    vbl_timer_set(timer, 0, 1);
    CHECK(!pipe(fds));
    OK(vbl_watch_open(server.loop, fds[0], VBL_IN, NULL, &watch));
    bool heard = false, ready = false;
    for (int i = 0; i < 100 && !(heard && ready); i++) {
        if (i == 4) {
            OK(vbl_send(client.conn, "quiet", 5, 0));
            EQUAL(write(fds[1], "x", 1), 1);
        }
        run_for(25);
        EQUAL(vbl_wait(server.loop, server.events, 1, -1), 1);
        heard |= server.events->type == VBL_MESSAGE && server.events->size == 5;
        ready |= server.events->type == VBL_READY;
    }
    CHECK(heard && ready);
}

TEST_ON(ON_TCP | ON_SHM, helper_comes_back_after_a_dropped_reservation)
{
    void *room;
    start(&server, HELPED);
    connect_with(NULL, NULL);
    server.stopped = true;
    OK(vbl_reserve(server.conn, 100, &room));
    OK(vbl_reserve(server.conn, 200, &room));
    SEND(&server, 1, 10);
    RECEIVE(&client, 1, 10);
    SEND(&client, 2, 10);
    UNTIL(!vbl_queued(client.conn));
}

static sigjmp_buf way_out;

static void jump_out(int signal)
{
    siglongjmp(way_out, signal);
}

static void *wait_for_ever(void *loop)
{
    struct vbl_event event;
    vbl_wait(loop, &event, 1, -1);
    return NULL;
}

TEST_ON(ONCE, loop_with_a_helper_closes_after_a_wait_that_did_not_return)
{
    static vbl_loop *loop;
    pthread_t thread;
    void *result;
    start(&server, HELPED); /* What the process keeps for all its loops is made now. */
    int descriptors = open_descriptors();
    OK(vbl_loop_open(&loop, HELPED));
    EQUAL(pthread_create(&thread, NULL, wait_for_ever, loop), 0);
    usleep(50000);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    CHECK(signal(SIGVTALRM, jump_out) != SIG_ERR);
    if (!sigsetjmp(way_out, true)) {
        timer_t timer;
        struct sigevent how = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGVTALRM};
        CHECK(!timer_create(CLOCK_MONOTONIC, &how, &timer) &&
              !timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 200000000}, NULL));
        wait_for_ever(loop);
    }
    vbl_loop_close(loop);
    EQUAL(open_descriptors(), descriptors);
}

static int go_on[2];

static void idle_then_talk(void)
{
    vbl_sock *sock;
    struct vbl_options options = for_target(NULL);
    options.paths = target.path;
    OK(vbl_sock_dial(&sock, server.address, &options));
    EQUAL(read(go_on[0], &(char){0}, 1), 1);
    OK(vbl_sock_send(sock, bytes(1, 10), 10, -1));
    EQUAL(vbl_sock_close(sock), 0);
}

TEST_ON(ON_TCP | ON_RDMA, sock_survives_a_lost_path_while_idle)
{
    paths_may_fail = true;
    EQUAL(pipe(go_on), 0);
    pid_t peer = spawn_client(idle_then_talk, NULL);
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    OK(vbl_drop_path(server.conn));
    UNTIL(server.epoch == 2);
    EQUAL(write(go_on[1], "", 1), 1);
    RECEIVE(&server, 1, 10);
    CLOSED(&server, 0);
    await_exit(peer);
}
