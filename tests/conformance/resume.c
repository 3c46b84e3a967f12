/* Connections that lose their path, behind a proxy that resets it. */
#include "proxy.h"

#include <inttypes.h>
#include <signal.h>

enum { RESETS = 200 };

static uint64_t state;
static struct tally {
    size_t sent, received;
    bool at_eof;
} tallies[2];

/* Some are short enough to fall within the handshake that follows a reset. */
static size_t random_gap(void)
{
    size_t most = next_random(&state) % 5 ? 400 * KIB : 700;
    return proxy.resets < RESETS ? 1 + next_random(&state) % most : 0;
}

static size_t size_of(size_t number)
{
    uint64_t mixed = number;
    return next_random(&mixed) % (number % 50 ? 3000 : 200 * KIB);
}

static bool check_in_order(struct end *end, struct vbl_event *event)
{
    struct tally *tally = &tallies[end == &server];
    if (event->type == VBL_CLOSED)
        fail("the %s got %s", end->name, describe(event));
    if (event->type == VBL_MESSAGE) {
        check_bytes(event, tally->received, size_of(tally->received));
        tally->received++;
    }
    tally->at_eof |= event->type == VBL_EOF;
    return true;
}

/* Returns whether all of the other end's messages have come. */
static bool keep_sending(struct end *end)
{
    struct tally *tally = &tallies[end == &server];
    while (proxy.resets < RESETS) {
        size_t size = size_of(tally->sent);
        int flags = tally->sent % 3 ? VBL_MORE : VBL_BORROW;
        int result = vbl_send(end->conn, bytes(tally->sent, size), size, flags);
        if (result == -EAGAIN)
            return false;
        OK(result);
        tally->sent++;
    }
    OK(vbl_shutdown(end->conn));
    return tally->at_eof;
}

TEST_ON(ON_TCP, resume_keeps_every_byte_through_200_resets)
{
    const char *seed = getenv("SEED");
    state = seed ? strtoull(seed, NULL, 0) : 1;
    note("SEED=%" PRIu64, state);
    connect_through_proxy(OPTIONS(.send_queue = 300 * KIB), OPTIONS(.send_queue = 300 * KIB));
    client.handler = server.handler = check_in_order;
    proxy.gap = random_gap;
    proxy.until_reset = random_gap();
    for (size_t resets = 1; resets <= RESETS; resets++)
        UNTIL((keep_sending(&client), keep_sending(&server), proxy.resets >= resets));
    UNTIL(keep_sending(&client) + keep_sending(&server) == 2);

    EQUAL(proxy.resets, RESETS);
    EQUAL(tallies[0].received, tallies[1].sent);
    EQUAL(tallies[1].received, tallies[0].sent);
    CHECK(tallies[0].received > RESETS && tallies[1].received > RESETS);
    CHECK(client.moves > RESETS / 2 && server.moves > RESETS / 2);
    UNTIL(!vbl_queued(client.conn) && !vbl_queued(server.conn));
    QUIET(&client);
    client.handler = server.handler = NULL;
    hang_up();
}

TEST_ON(ON_TCP, resume_delivers_a_close_that_is_cut_anywhere)
{
    listen_with(NULL);
    for (size_t offset = 1; !proxy.until_reset; offset++) {
        note("offset %zu", offset);
        dial_to(start_proxy(), NULL);
        establish();
        proxy.until_reset = offset;
        SEND(&client, offset, 20);
        vbl_close(client.conn);
        RECEIVE(&server, offset, 20);
        hang_up();
    }
    CHECK(proxy.resets > 40);
}

TEST_ON(ON_TCP, resume_is_seen_as_a_loss_and_a_new_path)
{
    connect_through_proxy(NULL, NULL);
    server.stopped = true;
    SEND(&client, 1, 1000);
    cut();
    UNTIL(client.losses == 1);
    CHECK(info_of(client.conn).resuming);
    SEND(&client, 2, 1000);
    SEND(&server, 3, 1000);
    QUIET(&client);
    server.stopped = false;
    RECEIVE(&server, 1, 1000);
    RECEIVE(&server, 2, 1000);
    RECEIVE(&client, 3, 1000);
    QUIET(&server);
    CHECK(client.moves == 1 && server.moves == 1 && !info_of(client.conn).resuming);
    EQUAL(info_of(client.conn).epoch, 2);
    hang_up();
}

TEST_ON(ON_TCP, resume_keeps_what_a_paused_reader_holds)
{
    connect_through_proxy(OPTIONS(.send_queue = 64 * KIB), OPTIONS(.window = 64 * KIB));
    client.handler = ignore_writable;
    OK(vbl_pause(server.conn, NULL));
    size_t sent = send_until_full(&client, 5000);
    cut_and_resume();
    vbl_unpause(server.conn);
    for (size_t i = 0; i < sent; i++)
        RECEIVE(&server, i, 5000);
    hang_up();
}

TEST_ON(ON_TCP, resume_outlives_the_listener)
{
    connect_through_proxy(NULL, NULL);
    vbl_listener_close(server.listener);
    cut_and_resume();
    exchange(100);
}

/* One message is acknowledged, and then the path goes for good with a second on its way. */
static void lose_second_message(void)
{
    SEND(&client, 1, 96);
    RECEIVE(&server, 1, 96);
    UNTIL(vbl_queued(client.conn) == 0);
    proxy.deaf = true;
    SEND(&client, 2, 46);
    cut();
    CLOSED(&client, -ECONNRESET);
    MENTIONS(info_of(client.conn).error, "100 of 150 bytes were acknowledged");
    EQUAL(info_of(client.conn).acknowledged, 100);
    CLOSED(&server, -ECONNRESET);
    QUIET(&client);
    QUIET(&server);
}

TEST_ON(ON_TCP, resume_window_ends_with_one_error)
{
    connect_through_proxy(OPTIONS(.resume_ms = 600000), OPTIONS(.resume_ms = 300));
    int64_t began = now_ms();
    lose_second_message();
    CHECK(now_ms() - began >= 300);
    MENTIONS(info_of(client.conn).error, "no other path was found within 300 ms");
    MENTIONS(info_of(server.conn).error, "did not come back within 300 ms");
}

TEST_ON(ON_TCP, resume_is_off_if_either_end_says_so)
{
    for (int i = 0; i < 2; i++) {
        connect_through_proxy(OPTIONS(.resume_ms = i ? VBL_OFF : 600000),
                              OPTIONS(.resume_ms = i ? 600000 : VBL_OFF));
        lose_second_message();
        CHECK(!readable(proxy.listener, 0));
        proxy.deaf = false;
        finish_both();
    }
}

TEST_ON(ON_TCP, resume_never_takes_a_restarted_peer_for_the_old_one)
{
    connect_through_proxy(OPTIONS(.resume_ms = 600000), OPTIONS(.resume_ms = 600000, .node = "a"));
    exchange(100);
    cut();
    finish(&server);
    listen_with(OPTIONS(.node = "a"));
    const char *address = start_proxy();
    vbl_conn *old = client.conn;
    SEND(&client, 1, 100);
    dial_to(address, NULL);
    /* The old connection may end before this comes, or after. */
    OK(vbl_accept(EXPECT(&server, VBL_REQUEST)->conn, NULL, 0));
    UNTIL(*info_of(old).error);
    MENTIONS(info_of(old).error, "the peer has been restarted");
    EXPECT(&server, VBL_CONNECTED);
    QUIET(&server);
    EQUAL(totals_of(&server).messages_received, 0);
}

/* With ten minutes to resume, only proof ends this. */
TEST(killed_listener_is_reported)
{
    pid_t child = spawn_echo_server(OPTIONS(.resume_ms = 600000));
    dial_with(OPTIONS(.resume_ms = 600000));
    await_connected(target.path);
    exchange(100);
    paths_may_fail = true;
    kill(child, SIGKILL);
    CLOSED(&client, -ECONNRESET);
    MENTIONS(info_of(client.conn).error, "bytes were acknowledged");
}

static void dial_and_stay(void)
{
    dial_with(OPTIONS(.resume_ms = 600000));
    await_connected(target.path);
    SEND(&client, 1, 100);
    for (;;)
        pump(-1);
}

TEST(killed_dialler_is_reported)
{
    pid_t child = spawn_client(dial_and_stay, OPTIONS(.resume_ms = 600000));
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, 100);
    paths_may_fail = true;
    kill(child, SIGKILL);
    CLOSED(&server, -ECONNRESET);
    MENTIONS(info_of(server.conn).error, "bytes were acknowledged");
}

TEST(ack_deadline_gives_up_on_a_wedged_peer)
{
    connect_with(OPTIONS(.ack_deadline_ms = 200), NULL);
    server.stopped = true;
    run_for(400);
    QUIET(&client); /* it owes nothing yet */
    int64_t began = now_ms();
    SEND(&client, 1, 96);
    CLOSED(&client, -ETIMEDOUT);
    CHECK(now_ms() - began >= 200);
    MENTIONS(info_of(client.conn).error, "acknowledged nothing for 200 ms");
    MENTIONS(info_of(client.conn).error, "last 100 bytes");
}

/* The queue is never empty at the sender's turn, but it keeps moving. */
TEST_ON(ON_TCP, ack_deadline_spares_a_peer_that_keeps_up)
{
    connect_with(OPTIONS(.ack_deadline_ms = 2000), NULL);
    need_no_stall_of(900);
    client.stopped = server.stopped = true;
    for (int64_t end = now_ms() + 2500; now_ms() < end;) {
        SEND(&client, 1, 100);
        turn(&client, 5);
        server.stopped = false;
        RECEIVE(&server, 1, 100);
        turn(&server, 0);
        server.stopped = true;
    }
    client.stopped = server.stopped = false;
    hang_up();
}

TEST_ON(ON_TCP, resume_before_the_listener_has_heard_of_the_path)
{
    listen_with(NULL);
    dial_to(start_proxy(), NULL);
    accept_request();
    server.stopped = true;
    client.stopped = true;
    run_for(50);           /* the proxy passes the welcome on */
    proxy.until_reset = 1; /* and the dialler's USE is next */
    client.stopped = false;
    EXPECT(&client, VBL_CONNECTED);
    UNTIL(proxy.resets == 1);
    server.stopped = false;
    EXPECT(&server, VBL_CONNECTED);
    exchange(100);
}

TEST_ON(ON_IP & ~ON_BEST_SHM, resume_after_either_end_drops_the_path)
{
    connect_with(NULL, NULL);
    paths_may_fail = true;
    for (int drops = 1; drops <= 4; drops++) {
        struct end *dropper = drops % 2 ? &client : &server;
        unsigned epoch = info_of(dropper->conn).epoch;
        int losses = dropper->losses;
        for (size_t i = 0; i < 8; i++) {
            SEND(&client, i, 100 * KIB);
            SEND(&server, i + 8, 100 * KIB);
        }
        OK(vbl_drop_path(dropper->conn));
        for (size_t i = 0; i < 8; i++) {
            RECEIVE(&server, i, 100 * KIB);
            RECEIVE(&client, i + 8, 100 * KIB);
        }
        UNTIL(dropper->losses > losses && info_of(dropper->conn).epoch > epoch);
        exchange(100);
    }
    hang_up();
}

TEST(resume_off_keeps_the_path_from_being_dropped)
{
    listen_with(OPTIONS(.resume_ms = target.path == VBL_SHM ? 0 : VBL_OFF));
    dial_with(NULL);
    FAILS(vbl_drop_path(client.conn), ENOTCONN);
    establish();
    FAILS(vbl_drop_path(client.conn), ENOTSUP);
    FAILS(vbl_drop_path(server.conn), ENOTSUP);
    exchange(100);
    hang_up();
}
