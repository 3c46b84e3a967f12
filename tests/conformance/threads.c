/* The server's loop listens, and hands its requests to loops that run on other threads. */
#include "proxy.h"

#include <pthread.h>
#include <stdatomic.h>

/* Its thread uses no CHECK, which would race with the test's over the line to report. */
struct worker {
    vbl_loop *loop;
    pthread_t thread;
    atomic_bool stop;
};

/* A connection as its worker sees it. */
struct served {
    struct worker *worker;
    atomic_bool connected, closed;
    atomic_int status, path, epoch;
};

static struct worker workers[3];

static void serve(struct worker *worker, struct vbl_event *event)
{
    struct served *served = event->user;
    struct vbl_conn_info info = VBL_INIT(info);
    if (!served || served->worker != worker || served->closed)
        fail("a worker got event %d of a connection that is not its own", event->type);
    if (event->type != VBL_CLOSED && served->connected == (event->type == VBL_CONNECTED))
        fail("a worker got event %d out of turn", event->type);
    vbl_conn_info(event->conn, &info);
    served->path = (int)info.path;
    served->epoch = (int)info.epoch;
    served->status = event->status;
    served->connected |= event->type == VBL_CONNECTED;
    echo(NULL, event);
    served->closed = event->type == VBL_CLOSED;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct vbl_event events[16];
    while (!worker->stop) {
        int count = vbl_wait(worker->loop, events, COUNT(events), -1);
        check_ok("a worker's vbl_wait", count);
        for (int i = 0; i < count; i++)
            if (events[i].type != VBL_WAKE && events[i].type != VBL_NONE)
                serve(worker, &events[i]);
    }
    return NULL;
}

static void start_worker(struct worker *worker)
{
    worker->stop = false;
    OK(vbl_loop_open(&worker->loop, NULL));
    EQUAL(pthread_create(&worker->thread, NULL, work, worker), 0);
}

static void stop_worker(struct worker *worker)
{
    worker->stop = true;
    vbl_wake(worker->loop);
    EQUAL(pthread_join(worker->thread, NULL), 0);
    vbl_loop_close(worker->loop);
}

static void hand_over(struct served *served, struct worker *worker)
{
    vbl_conn *conn = EXPECT(&server, VBL_REQUEST)->conn;
    *served = (struct served){.worker = worker};
    vbl_set_user(conn, served);
    OK(vbl_accept_on(worker->loop, conn, NULL, 0));
}

static void check_served(const struct served *served)
{
    await_connected(target.path);
    exchange(100000);
    UNTIL(served->path == (int)target.path);
}

static void hang_up_on(const struct served *served)
{
    hang_up();
    UNTIL(served->closed);
    EQUAL(served->status, 0);
}

/* Level 1 has a key, and level 2 encrypts too. */
static struct vbl_options secured(int level)
{
    return *OPTIONS(.key_file = level ? key_of('1') : NULL, .encrypt = level == 2,
                    .trust_network = level == 1, .timeout_ms = 60000);
}

TEST_ON(UNKEYED, threads_serve_what_is_handed_to_them)
{
    struct served served;
    start_worker(workers);
    for (int level = 0; level < 3; level++) {
        note("level %d", level);
        struct vbl_options options = secured(level);
        listen_with(&options);
        dial_with(&options);
        SEND(&client, 7, 5000);
        hand_over(&served, workers);
        await_connected(target.path);
        RECEIVE(&client, 7, 5000);
        EQUAL(info_of(client.conn).keyed + info_of(client.conn).encrypted, level);
        exchange(SCALED(3 * MIB, 300 * KIB));
        UNTIL(served.path == (int)target.path);
        hang_up_on(&served);
    }
    QUIET(&server);
    EQUAL(totals_of(&server).connections + totals_of(&server).messages_received, 0);
    stop_worker(workers);
}

TEST(threads_accept_carries_data_and_may_be_refused)
{
    vbl_loop *other;
    struct vbl_event event;
    OK(vbl_loop_open(&other, NULL));
    listen_with(NULL);
    dial_with(OPTIONS(.data = "question", .data_size = 9));
    vbl_conn *conn = EXPECT(&server, VBL_REQUEST)->conn;
    FAILS(vbl_accept_on(other, conn, bytes(0, 2000), VBL_DATA_MAX + 1), EINVAL);
    FAILS(vbl_accept_on(other, client.conn, NULL, 0), EINVAL);
    OK(vbl_accept_on(other, conn, "answer", 7));
    UNTIL(readable(vbl_loop_fd(other), 0) && vbl_wait(other, &event, 1, 0) == 1);
    CHECK(event.type == VBL_CONNECTED && event.conn == conn);
    SAME_TEXT(EXPECT(&client, VBL_CONNECTED)->data, "answer");
    vbl_loop_close(other);
    CLOSED(&client, -ECONNRESET);
}

TEST(threads_accept_on_the_same_loop_is_an_accept)
{
    listen_with(NULL);
    dial_with(NULL);
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    OK(vbl_accept_on(server.loop, server.conn, NULL, 0));
    await_connected(target.path);
    exchange(1000);
    hang_up();
}

TEST(threads_share_many_connections)
{
    static struct served served[30];
    vbl_conn *conns[COUNT(served)];
    size_t count = SCALED(COUNT(served), 6);
    struct vbl_options options = secured(0);
    for (size_t i = 0; i < COUNT(workers); i++)
        start_worker(&workers[i]);
    listen_with(&options);
    for (size_t i = 0; i < count; i++) {
        dial_with(&options);
        conns[i] = client.conn;
    }
    for (size_t i = 0; i < count; i++)
        hand_over(&served[i], &workers[i % COUNT(workers)]);
    for (size_t i = 0; i < count; i++)
        EXPECT(&client, VBL_CONNECTED);
    for (size_t i = 0; i < count; i++) {
        await_path(conns[i], target.path);
        OK(vbl_send(conns[i], bytes(i, 50000 + i), 50000 + i, 0));
    }
    for (size_t i = 0; i < count; i++) {
        const struct vbl_event *event = EXPECT(&client, VBL_MESSAGE);
        size_t which = event->size - 50000;
        CHECK(which < count && event->conn == conns[which]);
        check_bytes(event, which, event->size);
    }
    for (size_t i = 0; i < count; i++) {
        client.conn = conns[i];
        hang_up();
    }
    for (size_t i = 0; i < count; i++)
        UNTIL(served[i].closed);
    for (size_t i = 0; i < COUNT(workers); i++)
        stop_worker(&workers[i]);
}

/* One byte at a time, which not even plain TCP can split. */
static void serve_over(const char *scheme)
{
    struct served served;
    note("%s", scheme);
    start_worker(workers);
    listen_at(text("%s://%s:0", scheme, host), NULL);
    dial_with(NULL);
    SEND(&client, 7, 1);
    hand_over(&served, workers);
    await_connected(target.path);
    RECEIVE(&client, 7, 1);
    exchange(1);
    EQUAL(served.path, target.path);
    hang_up_on(&served);
    stop_worker(workers);
}

TEST_ON((ON_TCP | ON_RDMA) & UNKEYED, threads_serve_raw_connections)
{
    serve_over(target.path == VBL_TCP ? "tcp+raw" : "rdma+raw");
}

static void skip_on_iwarp(void *context, const struct vbl_port_info *port)
{
    (void)context;
    if (strcmp(port->transport, "iWARP") == 0)
        skip("iWARP cannot exchange queue pairs over TCP");
}

TEST_ON(ON_RDMA &UNKEYED, threads_serve_queue_pairs_exchanged_over_tcp)
{
    CHECK(vbl_survey(skip_on_iwarp, NULL) > 0);
    serve_over("rdma-oob");
    serve_over("rdma-oob+raw");
}

TEST(threads_outlive_the_listener_and_its_loop)
{
    struct served served;
    start_worker(workers);
    listen_with(NULL);
    dial_with(NULL);
    hand_over(&served, workers);
    vbl_listener_close(server.listener);
    check_served(&served);
    finish(&server);
    exchange(100000);
    hang_up_on(&served);
    stop_worker(workers);
}

TEST(threads_may_end_before_the_listener)
{
    struct served served;
    listen_with(NULL);
    for (int round = 0; round < 2; round++) {
        start_worker(workers);
        dial_with(NULL);
        hand_over(&served, workers);
        check_served(&served);
        stop_worker(workers);
        CLOSED(&client, -ECONNRESET);
    }
    QUIET(&server);
}

/* The request, or a better path for it, is on its way from one loop to the other. */
TEST(threads_any_end_may_close_during_the_hand_over)
{
    struct served served;
    paths_may_fail = true; /* one that is on its way has nobody to say goodbye on it */
    for (int round = 0; round < SCALED(90, 12); round++) {
        note("round %d", round);
        start_worker(workers);
        listen_with(OPTIONS(.timeout_ms = 60000));
        dial_with(OPTIONS(.timeout_ms = 60000));
        hand_over(&served, workers);
        for (int turns = round / 3 % 10; turns > 0; turns--)
            pump(SCALED(1, 20));
        if (round % 3 == 0) {
            finish(&server);
            UNTIL(client.first);
        } else if (round % 3 == 1) {
            vbl_abort(client.conn);
            UNTIL(!served.connected || served.closed);
        }
        stop_worker(workers);
        UNTIL(round % 3 == 1 || info_of(client.conn).error[0]);
        finish_both();
    }
}

TEST_ON(ON_TCP &UNKEYED, threads_resume_finds_the_owning_loop)
{
    struct served served;
    for (size_t i = 0; i < COUNT(workers); i++)
        start_worker(&workers[i]);
    for (int level = 0; level < 3; level++) {
        note("level %d", level);
        struct vbl_options options = secured(level);
        listen_with(&options);
        dial_to(start_proxy(), &options);
        hand_over(&served, &workers[level]);
        check_served(&served);
        for (int round = 0; round < 10; round++) {
            int epoch = served.epoch;
            proxy.until_reset = 1 + 9001 * (size_t)round;
            for (size_t i = 0; i < 5; i++)
                SEND(&client, i, 20000);
            for (size_t i = 0; i < 5; i++)
                RECEIVE(&client, i, 20000);
            UNTIL(served.epoch > epoch);
        }
        hang_up_on(&served);
    }
    for (size_t i = 0; i < COUNT(workers); i++)
        stop_worker(&workers[i]);
}

TEST_ON(ON_TCP, threads_resume_is_refused_once_either_loop_has_closed)
{
    struct served served;
    for (int listener_first = 0; listener_first < 2; listener_first++) {
        start_worker(workers);
        listen_with(NULL);
        dial_to(start_proxy(), OPTIONS(.resume_ms = listener_first ? 300 : 600000));
        hand_over(&served, workers);
        check_served(&served);
        proxy.deaf = listener_first;
        cut();
        if (listener_first)
            finish(&server);
        else
            stop_worker(workers);
        CLOSED(&client, -ECONNRESET);
        if (listener_first) {
            UNTIL(served.closed);
            EQUAL(served.status, -ECONNRESET);
            stop_worker(workers);
        }
    }
}
