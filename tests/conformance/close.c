/* The ways in which a connection ends. */
#include "rig.h"

#include <signal.h>
#include <sys/wait.h>

TEST(close_delivers_what_is_queued)
{
    connect_with(NULL, OPTIONS(.window = 32 * KIB));
    for (size_t i = 0; i < 30; i++)
        OK(vbl_send(client.conn, bytes(i, 20000), 20000, VBL_MORE));
    vbl_close(client.conn);
    FAILS(vbl_send(client.conn, "x", 1, 0), EPIPE);
    CLOSED(&client, 0);
    SAME_TEXT(info_of(client.conn).error, "");
    EQUAL(info_of(client.conn).path, target.path);
    for (size_t i = 0; i < 30; i++)
        RECEIVE(&server, i, 20000);
    CLOSED(&server, 0);
    FAILS(vbl_send(server.conn, "x", 1, 0), EPIPE);
}

TEST(close_by_the_listening_end)
{
    connect_with(NULL, NULL);
    SEND(&server, 1, 100000);
    vbl_close(server.conn);
    RECEIVE(&client, 1, 100000);
    CLOSED(&client, 0);
    CLOSED(&server, 0);
}

TEST(close_right_after_accept_still_delivers)
{
    listen_with(NULL);
    dial_with(NULL);
    accept_request();
    SEND(&server, 1, 100000);
    vbl_close(server.conn);
    EXPECT(&client, VBL_CONNECTED);
    RECEIVE(&client, 1, 100000);
    CLOSED(&client, 0);
}

TEST(close_drops_what_is_unread)
{
    connect_with(NULL, NULL);
    OK(vbl_pause(server.conn, NULL));
    SEND(&client, 1, 1000);
    UNTIL(vbl_queued(client.conn) == 0);
    vbl_close(server.conn);
    CLOSED(&server, 0);
    CLOSED(&client, 0);
}

TEST(close_before_taking_everything_is_epipe)
{
    connect_with(NULL, OPTIONS(.window = 16 * KIB));
    OK(vbl_pause(server.conn, NULL));
    for (size_t i = 0; i < 100; i++)
        SEND(&client, i, 10000);
    QUIET(&client);
    vbl_close(server.conn);
    CLOSED(&client, -EPIPE);
    CHECK(info_of(client.conn).error[0]);
    CLOSED(&server, 0);
}

TEST(close_from_both_ends_at_once)
{
    connect_with(NULL, NULL);
    vbl_close(client.conn);
    vbl_close(server.conn);
    CLOSED(&client, 0);
    CLOSED(&server, 0);
}

TEST(close_from_both_ends_with_full_windows)
{
    struct vbl_options *options = OPTIONS(.window = 8 * KIB, .linger_ms = 600000);
    connect_with(options, options);
    SEND(&client, 1, 200000);
    SEND(&server, 2, 200000);
    vbl_close(client.conn);
    vbl_close(server.conn);
    for (int i = 0; i < 2; i++) {
        int status = EXPECT(i ? &server : &client, VBL_CLOSED)->status;
        CHECK(status == 0 || status == -EPIPE);
    }
}

TEST(linger_runs_out)
{
    connect_with(OPTIONS(.linger_ms = 200), NULL);
    server.stopped = true;
    SEND(&client, 1, 1000);
    int64_t began = now_ms();
    vbl_close(client.conn);
    CLOSED(&client, -ETIMEDOUT);
    CHECK(now_ms() - began >= 200);
    CHECK(info_of(client.conn).error[0]);
}

TEST(linger_counts_from_the_last_progress)
{
    const int linger_ms = SCALED(600, 1500) << earlier_runs();
    connect_with(OPTIONS(.linger_ms = linger_ms), OPTIONS(.window = 4 * KIB));
    need_no_stall_of(linger_ms / 4);
    server.batch = 1;
    for (size_t i = 0; i < 16; i++)
        SEND(&client, i, 4000);
    vbl_close(client.conn);
    for (size_t i = 0; i < 16; i++) {
        RECEIVE(&server, i, 4000);
        server.stopped = true;
        run_for(linger_ms / 10);
        server.stopped = false;
    }
    CLOSED(&client, 0);
}

TEST(abort_ends_at_once)
{
    connect_with(NULL, OPTIONS(.window = 16 * KIB));
    server.stopped = true;
    for (size_t i = 0; i < 3; i++)
        OK(vbl_send(client.conn, bytes(i, MIB), MIB, VBL_BORROW));
    vbl_abort(client.conn);
    FAILS(vbl_send(client.conn, "x", 1, 0), EPIPE);
    for (size_t i = 0; i < 3; i++) {
        struct vbl_event *sent = EXPECT(&client, VBL_SENT);
        CHECK(sent->data == bytes(i, MIB) && sent->status < 0);
    }
    CLOSED(&client, -ECANCELED);
    server.stopped = false;
    CLOSED(&server, -ECONNRESET);
    CHECK(info_of(server.conn).error[0]);
}

TEST(abort_cuts_a_close_short)
{
    connect_with(OPTIONS(.linger_ms = 600000), NULL);
    server.stopped = true;
    SEND(&client, 1, 1000);
    vbl_close(client.conn);
    QUIET(&client);
    vbl_abort(client.conn);
    CLOSED(&client, -ECANCELED);
}

TEST(handle_lives_until_closed_and_close)
{
    connect_with(NULL, NULL);
    vbl_close(client.conn);
    vbl_close(client.conn);
    CLOSED(&client, 0);
    vbl_close(client.conn);
    vbl_abort(client.conn);
    EQUAL(totals_of(&client).connections, 1);
    EQUAL(turn(&client, 0), 0);
    EQUAL(totals_of(&client).connections, 0);

    CLOSED(&server, 0);
    EQUAL(turn(&server, 20), 0);
    EQUAL(info_of(server.conn).path, target.path);
    EQUAL(totals_of(&server).connections, 1);
    vbl_abort(server.conn);
    EQUAL(turn(&server, 0), 0);
    EQUAL(totals_of(&server).connections, 0);
}

TEST(loop_close_aborts_open_connections)
{
    connect_with(NULL, NULL);
    finish(&client);
    CLOSED(&server, -ECONNRESET);
}

/* SIGPIPE keeps its default action here, so raising it would end the test. */
TEST(killed_peer_is_reported)
{
    pid_t peer = spawn_echo_server(OPTIONS(.resume_ms = 600000));
    dial_with(OPTIONS(.resume_ms = 600000));
    await_connected(target.path);
    exchange(100);
    paths_may_fail = true;
    EQUAL(kill(peer, SIGKILL), 0);
    EQUAL(waitpid(peer, NULL, 0), peer);
    for (int i = 0; i < 5; i++) {
        int result = vbl_send(client.conn, bytes(0, 20000), 20000, 0);
        CHECK(result == 0 || result == -EPIPE);
    }
    CLOSED(&client, -ECONNRESET);
}

TEST(busy_peer_is_not_taken_for_dead)
{
    struct vbl_options *options = OPTIONS(.timeout_ms = hurry(SCALED(500, 2500)), .linger_ms = 100);
    connect_with(options, options);
    end_hurry();
    server.stopped = true;
    SEND(&client, 1, 2 * MIB);
    run_for(options->timeout_ms + 200);
    QUIET(&client);
    server.stopped = false;
    RECEIVE(&server, 1, 2 * MIB);
}
