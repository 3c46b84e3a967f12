/* Which path HOST:PORT gets, and why not a better one. */
#include "rig.h"

static const char *why_not_best(const vbl_conn *conn)
{
    return target.path == VBL_SHM ? info_of(conn).why_not_shm : info_of(conn).why_not_rdma;
}

static void settle_on_tcp(void)
{
    accept_request();
    await_connected(VBL_TCP);
    exchange(100000);
    QUIET(&client);
    for (int i = 0; i < 2; i++) {
        struct vbl_conn_info info = info_of(i ? server.conn : client.conn);
        EQUAL(info.path, VBL_TCP);
        EQUAL(info.epoch, 1);
        CHECK(info.why_not_shm[0] && info.why_not_rdma[0] && !info.device[0]);
    }
}

TEST(both_ends_can_ask_for_the_path)
{
    connect_with(NULL, NULL);
    for (int i = 0; i < 2; i++) {
        struct end *end = i ? &server : &client;
        UNTIL(end->epoch == info_of(end->conn).epoch);
        struct vbl_conn_info info = info_of(end->conn);
        /* A rise that comes before VBL_CONNECTED has been raised shares that event. */
        AT_MOST(1 + end->moves, info.epoch);
        AT_MOST(info.epoch, target.bit & ON_BEST ? 2 : 1);
        EQUAL(info.why_not_shm[0] != 0, target.path != VBL_SHM);
        EQUAL(info.why_not_rdma[0] != 0, target.path == VBL_TCP);
        EQUAL(info.device[0] != 0, target.path == VBL_RDMA);
        CHECK(info.local[0] && info.remote[0] && !info.error[0] && !info.peer_node[0]);
        EQUAL(info.max_message, 64 * MIB);
    }
    SAME_TEXT(vbl_path_name(target.path),
              target.bit & ON_NAMED_RDMA ? "rdma" : target.name + (target.bit & ON_BEST ? 5 : 0));
    SAME_TEXT(vbl_path_name(0), "none");
}

TEST_ON(ON_BEST, dialler_may_insist_on_tcp)
{
    listen_with(NULL);
    dial_with(OPTIONS(.paths = VBL_TCP));
    settle_on_tcp();
}

TEST_ON(ON_BEST, listener_may_insist_on_tcp)
{
    listen_with(OPTIONS(.paths = VBL_TCP));
    dial_with(NULL);
    settle_on_tcp();
}

TEST_ON(ON_BEST, one_listener_takes_named_schemes_too)
{
    listen_with(NULL);
    dial_to(text("tcp://%s", server.address), NULL);
    settle_on_tcp();
    if (target.path == VBL_RDMA) {
        dial_to(text("rdma://%s:%d", host, listener_info().rdma_port), NULL);
        establish();
        exchange(100000);
    }
}

TEST_ON(ON_BEST, best_path_dial_reaches_a_tcp_listener)
{
    listen_at(text("tcp://%s:0", host), NULL);
    dial_to(address_of(host, listener_info().port), NULL);
    settle_on_tcp();
}

TEST_ON(ON_BEST, tcp_can_be_forbidden)
{
    for (int i = 0; i < 2; i++) {
        listen_with(OPTIONS(.paths = i ? target.path : 0));
        dial_with(OPTIONS(.paths = i ? 0 : target.path));
        SEND(&client, 1, 1000);
        establish();
        RECEIVE(&server, 1, 1000);
        EQUAL(info_of(client.conn).epoch, 1);
        EQUAL(info_of(server.conn).epoch, 1);
        hang_up();
    }
}

TEST_ON(ON_BEST, no_path_in_common_is_an_error)
{
    server.handler = echo;
    for (int i = 0; i < 2; i++) {
        listen_with(OPTIONS(.paths = i ? target.path : VBL_TCP));
        dial_with(OPTIONS(.paths = i ? VBL_TCP : target.path));
        SEND(&client, 1, 10);
        CLOSED(&client, -ENOPROTOOPT);
        CHECK(info_of(client.conn).error[0]);
    }
    EQUAL(totals_of(&server).messages_received, 0);
}

TEST_ON(ON_TCP | ON_SHM | ON_NAMED_RDMA, forbidden_scheme_fails_at_once)
{
    struct vbl_options *others = OPTIONS(.paths = (VBL_SHM | VBL_RDMA | VBL_TCP) & ~target.path);
    listen_with(NULL);
    FAILS(vbl_dial(server.loop, server.address, others, &client.conn), EPERM);
    FAILS(vbl_listen(server.loop, fresh_address(), others, &client.listener), EPERM);
    setenv("VERBLINE_PATHS", target.path == VBL_TCP ? "shm,rdma" : "tcp", 1);
    FAILS(vbl_dial(server.loop, server.address, NULL, &client.conn), EPERM);
    MENTIONS(vbl_last_error(), "VERBLINE_PATHS");
}

TEST_ON(ON_BEST, environment_takes_paths_away)
{
    listen_with(NULL);
    setenv("VERBLINE_PATHS", "tcp", 1);
    dial_with(NULL);
    settle_on_tcp();
    MENTIONS(why_not_best(client.conn), "VERBLINE_PATHS");
}

TEST_ON(ON_BEST, environment_cannot_add_paths)
{
    setenv("VERBLINE_PATHS", "shm,rdma,tcp", 1);
    listen_with(NULL);
    dial_with(OPTIONS(.paths = VBL_TCP));
    settle_on_tcp();
}

/* Accepts, lets the answer leave, and stops the server until the dialler has given up waiting. */
static void start_on_tcp(const struct vbl_options *dialling)
{
    listen_with(NULL);
    dial_with(dialling);
    accept_request();
    client.stopped = true;
    turn(&server, 0);
    server.stopped = true;
    client.stopped = false;
}

TEST_ON(ON_BEST, slow_path_is_taken_up_in_mid_stream)
{
    const size_t size = 30011, count = SCALED(1000, 60);
    int64_t began = now_ms();
    start_on_tcp(NULL);
    EXPECT(&client, VBL_CONNECTED);
    CHECK(now_ms() - began >= 250);
    EQUAL(info_of(client.conn).path, VBL_TCP);
    CHECK(why_not_best(client.conn)[0]);

    client.handler = server.handler = ignore_writable;
    for (size_t i = 0; i < count; i++) {
        server.stopped = i < 30;
        SEND(&client, i, size);
        SEND(&server, count + i, size);
        pump(0);
    }
    EXPECT(&server, VBL_CONNECTED);
    for (size_t i = 0; i < count; i++) {
        RECEIVE(&server, i, size);
        RECEIVE(&client, count + i, size);
    }
    await_path(client.conn, target.path);
    await_path(server.conn, target.path);
    exchange(size);
    EQUAL(client.moves, 1);
    EQUAL(info_of(client.conn).epoch, 2);
    SAME_TEXT(why_not_best(client.conn), "");
    hang_up();
}

TEST_ON(ON_BEST, slow_path_is_taken_up_in_mid_message)
{
    const size_t size = SCALED(32 * MIB, 6 * MIB);
    start_on_tcp(NULL);
    OK(vbl_send(client.conn, bytes(1, size), size, VBL_BORROW));
    EXPECT(&client, VBL_CONNECTED);
    EQUAL(info_of(client.conn).path, VBL_TCP);
    server.stopped = false;
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, size);
    EQUAL(EXPECT(&client, VBL_SENT)->status, 0);
    await_path(client.conn, target.path);
    exchange(10);
    hang_up();
}

TEST_ON(ON_BEST, close_does_not_wait_for_a_slow_path)
{
    start_on_tcp(NULL);
    EXPECT(&client, VBL_CONNECTED);
    SEND(&client, 1, 100000);
    vbl_close(client.conn);
    server.stopped = false;
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, 100000);
    CLOSED(&server, 0);
    CLOSED(&client, 0);
    UNTIL(totals_of(&client).queue_pairs + totals_of(&server).queue_pairs == 0);
}

TEST_ON(ON_BEST, forbidden_tcp_is_no_stopgap)
{
    start_on_tcp(OPTIONS(.paths = target.path, .timeout_ms = 30000));
    run_for(500);
    QUIET(&client);
    server.stopped = false;
    await_connected(target.path);
    EQUAL(info_of(client.conn).epoch, 1);
}

static void dial_as_nobody(void)
{
    EQUAL(setuid(65534), 0);
    dial_with(NULL);
    await_connected(VBL_TCP);
    exchange(10);
    UNTIL(strstr(info_of(client.conn).why_not_shm, "user"));
    hang_up();
}

TEST_ON(ON_BEST_SHM, shared_memory_is_for_the_same_user)
{
    if (geteuid() != 0)
        skip("it takes root to be two users");
    server.handler = echo;
    await_exit(spawn_client(dial_as_nobody, OPTIONS(.paths = VBL_SHM | VBL_TCP)));
}

/* The dialler finds the answer and its own time-out together. */
TEST_ON(ON_BEST_SHM, path_that_answers_too_late_is_not_moved_to)
{
    int timeout_ms = hurry(2000);
    start_on_tcp(OPTIONS(.timeout_ms = timeout_ms));
    EXPECT(&client, VBL_CONNECTED);
    end_hurry();
    EQUAL(info_of(client.conn).path, VBL_TCP);
    client.stopped = true;
    run_for(timeout_ms);
    turn(&client, 0); /* the deadline now waits for one more look */
    server.stopped = false;
    EXPECT(&server, VBL_CONNECTED);
    run_for(100);
    client.stopped = false;
    exchange(1000);
    UNTIL(info_of(client.conn).path == VBL_SHM);
    exchange(1000);
}
