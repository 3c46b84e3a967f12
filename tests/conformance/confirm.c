/* The end of a stream, confirmed by the program that read it. */
#include "proxy.h"

#define CONFIRMING OPTIONS(.confirm_eof = true)

static void send_all(struct end *from, struct end *to)
{
    SEND(from, 1, 100);
    OK(vbl_shutdown(from->conn));
    RECEIVE(to, 1, 100);
    EXPECT(to, VBL_EOF);
    UNTIL(!vbl_queued(from->conn));
}

static bool ignore_shutdown(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_SHUTDOWN;
}

TEST(confirm_raises_shutdown_at_the_peer)
{
    connect_with(CONFIRMING, CONFIRMING);
    FAILS(vbl_confirm_eof(server.conn), EINVAL);
    send_all(&client, &server);
    QUIET(&client);
    OK(vbl_confirm_eof(server.conn));
    EXPECT(&client, VBL_SHUTDOWN);
    OK(vbl_confirm_eof(server.conn));
    QUIET(&client);
    hang_up();
}

TEST(confirm_is_not_awaited_from_a_peer_without_the_option)
{
    connect_with(CONFIRMING, NULL);
    send_all(&client, &server);
    EXPECT(&client, VBL_SHUTDOWN);
    send_all(&server, &client);
    hang_up();
}

TEST(confirm_decides_how_the_peers_close_ends)
{
    for (int confirms = 0; confirms < 2; confirms++) {
        connect_with(CONFIRMING, CONFIRMING);
        send_all(&server, &client);
        send_all(&client, &server);
        vbl_close(client.conn);
        EXPECT(&server, VBL_SHUTDOWN);
        QUIET(&client);
        (confirms ? vbl_close : vbl_abort)(server.conn);
        CLOSED(&client, confirms ? 0 : -ECONNRESET);
        CLOSED(&server, confirms ? 0 : -ECANCELED);
    }
}

TEST(confirm_covers_a_half_close_that_crosses_the_close)
{
    for (int sends_more = 0; sends_more < 2; sends_more++) {
        connect_with(CONFIRMING, CONFIRMING);
        SEND(&client, 1, 100);
        RECEIVE(&server, 1, 100);
        QUIET(&server);
        client.stopped = true;
        vbl_close(server.conn);
        if (sends_more)
            SEND(&client, 2, 0);
        OK(vbl_shutdown(client.conn));
        client.stopped = false;
        client.handler = ignore_shutdown;
        CLOSED(&client, sends_more ? -EPIPE : 0);
        CLOSED(&server, 0);
    }
}

TEST(confirm_leaves_out_the_messages_of_the_batch_at_hand)
{
    struct vbl_event event;
    connect_with(CONFIRMING, CONFIRMING);
    exchange(10);
    server.stopped = true;
    SEND(&client, 1, 100);
    OK(vbl_shutdown(client.conn));
    UNTIL(vbl_wait(server.loop, &event, 1, 0) == 1);
    EQUAL(event.type, VBL_MESSAGE);
    vbl_close(server.conn);
    server.stopped = false;
    CLOSED(&client, -EPIPE);
}

TEST(confirm_that_never_comes_is_an_error)
{
    connect_with(CONFIRMING, CONFIRMING);
    OK(vbl_pause(server.conn, NULL));
    SEND(&client, 1, 100);
    OK(vbl_shutdown(client.conn));
    UNTIL(!vbl_queued(client.conn));
    vbl_close(server.conn);
    CLOSED(&client, -EPIPE);
    CLOSED(&server, 0);

    connect_with(OPTIONS(.confirm_eof = true, .linger_ms = 200), CONFIRMING);
    send_all(&server, &client);
    send_all(&client, &server);
    vbl_close(client.conn);
    CLOSED(&client, -ETIMEDOUT);
    MENTIONS(info_of(client.conn).error, "did not confirm");
}

TEST_ON(ON_TCP, confirm_survives_a_lost_path)
{
    connect_through_proxy(CONFIRMING, CONFIRMING);
    for (int i = 0; i < 2; i++) {
        struct end *from = i ? &server : &client, *to = i ? &client : &server;
        send_all(from, to);
        cut();
        OK(vbl_confirm_eof(to->conn));
        EXPECT(from, VBL_SHUTDOWN);
    }
    hang_up();
}
