/* Dialling, each way for it to fail, and the hello. */
#include "rig.h"

#include <ctype.h>
#include <sys/socket.h>

static void dial_fails(int error)
{
    CLOSED(&client, -error);
    struct vbl_conn_info info = info_of(client.conn);
    CHECK(info.error[0] && info.stage[0]);
    FAILS(vbl_send(client.conn, "x", 1, 0), EPIPE);
    vbl_close(client.conn);
}

TEST_ON(ONCE, bad_addresses_fail_at_once)
{
    static const char *const cases[] = {
        "",        "127.0.0.1", "127.0.0.1:", "127.0.0.1:65536",   "127.0.0.1:-1", "127.0.0.1:1x",
        "[::1:80", "[::1]",     "[nope]:80",  "ftp://127.0.0.1:1", "shm://",       "tcp://"};
    start(&client, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("\"%s\"", cases[i]);
        FAILS(vbl_dial(client.loop, cases[i], NULL, &client.conn), EINVAL);
        FAILS(vbl_listen(client.loop, cases[i], NULL, &client.listener), EINVAL);
    }
    QUIET(&client);
    EQUAL(totals_of(&client).connections, 0);
}

TEST_ON(ONCE, bad_options_fail_at_once)
{
    char long_node[VBL_NODE_MAX + 2] = {0};
    memset(long_node, 'n', VBL_NODE_MAX + 1);
    const struct vbl_options *cases[] = {
        OPTIONS(.max_message = 1024 * MIB + 1),
        OPTIONS(.window = 4 * KIB - 1),
        OPTIONS(.node = long_node),
        OPTIONS(.peer_node = long_node),
        OPTIONS(.data = bytes(0, VBL_DATA_MAX + 1), .data_size = VBL_DATA_MAX + 1),
        OPTIONS(.source = "not an address"),
        OPTIONS(.tos = 256),
        OPTIONS(.rdma_ack_timeout = 32),
        OPTIONS(.rdma_retries = 8),
        OPTIONS(.rdma_rnr_retries = 8),
        OPTIONS(.rdma_send_depth = 1),
        OPTIONS(.rdma_recv_depth = 1),
    };
    listen_with(NULL);
    start(&client, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        FAILS(vbl_dial(client.loop, server.address, cases[i], &client.conn), EINVAL);
    }
    QUIET(&client);
    QUIET(&server);
}

TEST(address_may_be_untidy)
{
    char address[VBL_ADDRESS_MAX + 8];
    listen_with(NULL);
    snprintf(address, sizeof address, " \t%s/ \n", server.address);
    for (size_t i = 0; i < strlen(target.scheme); i++)
        address[2 + i] = (char)toupper(address[2 + i]);
    dial_to(address, NULL);
    establish();
}

TEST(dial_finds_nobody_listening)
{
    listen_at(dead_address(), NULL);
    vbl_listener_close(server.listener);
    dial_with(NULL);
    dial_fails(ECONNREFUSED);
}

TEST_ON(ON_IP, dial_finds_no_such_name)
{
    isolate();
    dial_to(address_of("no-such-host.invalid", 7471), OPTIONS(.timeout_ms = 15000));
    CLOSED(&client, -ENXIO);
    MENTIONS(info_of(client.conn).error, "no-such-host.invalid");
}

TEST_ON(ON_IP, dial_finds_no_route)
{
    isolate();
    dial_to(address_of("198.51.100.9", 7471), NULL);
    dial_fails(EHOSTUNREACH);
}

TEST(dial_times_out_on_a_listener_that_does_not_run)
{
    listen_with(NULL);
    server.stopped = true;
    int64_t began = now_ms();
    dial_with(OPTIONS(.timeout_ms = 200));
    /* However late the loop runs, it ends the dial before a second timer: one more look is all that
     * a deadline waits for. */
    vbl_timer *timer;
    OK(vbl_timer_open(client.loop, NULL, &timer));
    for (int timers = 0; !info_of(client.conn).error[0]; timers++) {
        CHECK(timers < 2);
        vbl_timer_set(timer, 200, 0);
        UNTIL(client.first);
        if (client.first->event.type == VBL_TIMER)
            EXPECT(&client, VBL_TIMER);
    }
    vbl_timer_close(timer);
    CHECK(now_ms() - began >= 200);
    dial_fails(ETIMEDOUT);
}

TEST_ON(ON_TCP, dial_times_out_after_5_s_by_default)
{
    int port;
    plain_listen(&port);
    int64_t began = now_ms();
    struct vbl_options options = for_target(NULL);
    options.timeout_ms = 0;
    start(&client, NULL);
    OK(vbl_dial(client.loop, address_of(host, port), &options, &client.conn));
    dial_fails(ETIMEDOUT);
    CHECK(now_ms() - began >= 5000);
    MENTIONS(info_of(client.conn).error, "within 5 s");
}

TEST_ON(ON_TCP_PORT | ON_OOB, dial_finds_another_protocol)
{
    static const char *const replies[] = {"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n",
                                          "SSH-2.0-OpenSSH_9.2\r\n", "-ERR unknown command\r\n"};
    int port, listener = plain_listen(&port);
    for (size_t i = 0; i < COUNT(replies); i++) {
        note("reply %zu", i);
        dial_to(address_of(host, port), NULL);
        int fd = plain_accept(listener);
        plain_send(fd, replies[i], strlen(replies[i]));
        dial_fails(EPROTO);
        close(fd);
    }
}

static bool ignore_connected(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_CONNECTED;
}

/* Each round lets the handshake go one turn further, until it is complete. */
static void cancel_at_every_stage(const char *address, bool by_abort)
{
    client.handler = ignore_connected;
    bool complete = false;
    for (int turns = 0; !complete; turns++) {
        note("after %d turns", turns);
        AT_MOST(turns, 200);
        dial_to(address, NULL);
        OK(vbl_send(client.conn, "early", 5, 0));
        for (int i = 0; i < turns; i++)
            pump(100);
        complete = info_of(client.conn).path == target.path && vbl_queued(client.conn) == 0;
        if (by_abort) {
            vbl_abort(client.conn);
            UNTIL(client.first && client.last->event.type == VBL_CLOSED);
            while (client.first->event.type == VBL_MESSAGE)
                EXPECT(&client, VBL_MESSAGE);
            CLOSED(&client, -ECANCELED);
        } else {
            finish(&client);
            client.handler = ignore_connected;
        }
    }
    UNTIL((turn(&server, 0), totals_of(&server).connections + totals_of(&server).queue_pairs == 0));
}

TEST(dial_can_be_aborted_at_every_stage)
{
    listen_with(NULL);
    server.handler = echo;
    cancel_at_every_stage(server.address, true);
    QUIET(&client);
    UNTIL(totals_of(&client).queue_pairs == 0);
}

TEST(diallers_loop_can_close_at_every_stage)
{
    listen_with(NULL);
    server.handler = echo;
    cancel_at_every_stage(server.address, false);
}

TEST_ON(ON_TCP, dial_can_be_aborted_during_look_up)
{
    listen_at("tcp://localhost:0", NULL);
    server.handler = echo;
    cancel_at_every_stage(address_of("localhost", listener_info().port), true);
    finish(&client);
    cancel_at_every_stage(address_of("localhost", listener_info().port), false);
}

TEST(abort_does_not_wait_for_a_listener_that_does_not_run)
{
    listen_with(NULL);
    server.stopped = true;
    dial_with(OPTIONS(.timeout_ms = 60000));
    run_for(SCALED(50, 700));
    int64_t began = now_ms();
    vbl_abort(client.conn);
    CLOSED(&client, -ECANCELED);
    AT_MOST(now_ms() - began, BLOCKED_MS);
}

TEST(aborted_dial_ends_its_request)
{
    listen_with(OPTIONS(.timeout_ms = 60000));
    dial_with(NULL);
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    vbl_abort(client.conn);
    CLOSED(&client, -ECANCELED);
    CLOSED(&server, -ECONNRESET);
}

TEST(sends_are_queued_during_the_dial)
{
    listen_with(NULL);
    dial_with(NULL);
    EQUAL(info_of(client.conn).path, 0);
    EQUAL(info_of(client.conn).epoch, 0);
    for (size_t i = 0; i < 20; i++)
        SEND(&client, i, i * 1000);
    EQUAL(vbl_queued(client.conn), 190000 + 20 * 4);
    establish();
    for (size_t i = 0; i < 20; i++)
        RECEIVE(&server, i, i * 1000);
}

TEST(close_during_the_dial_still_delivers)
{
    listen_with(NULL);
    dial_with(NULL);
    SEND(&client, 1, 100000);
    vbl_close(client.conn);
    client.handler = ignore_connected;
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, 100000);
    CLOSED(&server, 0);
    CLOSED(&client, 0);
}

TEST(failed_dial_returns_borrowed_buffers)
{
    listen_with(NULL);
    dial_with(NULL);
    OK(vbl_send(client.conn, bytes(1, 50000), 50000, VBL_BORROW));
    OK(vbl_reject(EXPECT(&server, VBL_REQUEST)->conn, NULL, 0));
    struct vbl_event *sent = EXPECT(&client, VBL_SENT);
    CHECK(sent->data == bytes(1, 50000) && sent->status < 0);
    dial_fails(EACCES);
    CLOSED(&server, -ECANCELED);
}

TEST(node_ids_are_exchanged)
{
    char longest[VBL_NODE_MAX + 1] = {0};
    memset(longest, 'n', VBL_NODE_MAX);
    connect_with(OPTIONS(.node = "dialler", .peer_node = longest), OPTIONS(.node = longest));
    SAME_TEXT(info_of(client.conn).peer_node, longest);
    SAME_TEXT(info_of(server.conn).peer_node, "dialler");
}

TEST(wrong_node_is_caught_before_any_data)
{
    static const char *const nodes[] = {"osd-12", "osd-", NULL};
    for (size_t i = 0; i < COUNT(nodes); i++) {
        listen_with(OPTIONS(.node = nodes[i]));
        dial_with(OPTIONS(.peer_node = "osd-1"));
        SEND(&client, 1, 10);
        CLOSED(&client, -ESTALE);
        MENTIONS(info_of(client.conn).error, "osd-1");
    }
    QUIET(&server);
}

TEST(smaller_message_limit_wins)
{
    for (int i = 0; i < 2; i++) {
        connect_with(OPTIONS(.max_message = i ? 1000 : 9000),
                     OPTIONS(.max_message = i ? 9000 : 1000));
        EQUAL(info_of(client.conn).max_message, 1000);
        EQUAL(info_of(server.conn).max_message, 1000);
        FAILS(vbl_send(client.conn, bytes(0, 1001), 1001, 0), EMSGSIZE);
        FAILS(vbl_send(server.conn, bytes(0, 1001), 1001, 0), EMSGSIZE);
        exchange(1000);
        hang_up();
    }
}

TEST(early_send_over_the_peers_limit_ends_the_connection)
{
    listen_with(OPTIONS(.max_message = 1000));
    server.handler = echo;
    dial_with(NULL);
    client.handler = ignore_connected;
    SEND(&client, 1, 1001);
    CLOSED(&client, -EMSGSIZE);
    EQUAL(totals_of(&server).messages_received, 0);
}
