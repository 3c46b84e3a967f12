/* Byte streams and half-close. */
#include "rig.h"

static bool ignore_readiness(struct end *end, struct vbl_event *event)
{
    return event->type == VBL_READABLE || ignore_writable(end, event);
}

TEST(stream_is_read_in_any_pieces)
{
    char buffer[16];
    connect_with(NULL, OPTIONS(.stream = true));
    FAILS(vbl_read(server.conn, buffer, sizeof buffer), EAGAIN);
    EQUAL(vbl_write(client.conn, "abc", 3, VBL_MORE), 3);
    OK(vbl_send(client.conn, NULL, 0, VBL_MORE));
    OK(vbl_send(client.conn, "defg", 4, 0));
    server.handler = ignore_readiness;
    UNTIL(vbl_queued(client.conn) == 0);
    server.handler = NULL;

    EXPECT(&server, VBL_READABLE);
    EQUAL(vbl_read(server.conn, buffer, 2), 2);
    EXPECT(&server, VBL_READABLE);
    OK(vbl_pause(server.conn, NULL));
    QUIET(&server);
    vbl_unpause(server.conn);
    EXPECT(&server, VBL_READABLE);
    EQUAL(vbl_read(server.conn, buffer + 2, 14), 5);
    CHECK(memcmp(buffer, "abcdefg", 7) == 0);
    FAILS(vbl_read(server.conn, buffer, sizeof buffer), EAGAIN);
    QUIET(&server);
}

TEST(write_takes_what_fits)
{
    const size_t size = SCALED(8 * MIB, MIB);
    const char *data = bytes(1, size);
    connect_with(OPTIONS(.send_queue = 100000), OPTIONS(.stream = true, .window = 50000));
    client.handler = server.handler = ignore_readiness;
    ssize_t result = vbl_write(client.conn, data, size, 0);
    CHECK(result > 0 && result <= 100000);

    size_t written = (size_t)result, read = 0;
    for (int64_t deadline = patience(); read < size; pump_before(deadline, "the stream")) {
        char buffer[33333];
        if (written < size &&
            (result = vbl_write(client.conn, data + written, size - written, 0)) != -EAGAIN) {
            CHECK(result > 0);
            written += (size_t)result;
        }
        while ((result = vbl_read(server.conn, buffer, sizeof buffer)) != -EAGAIN) {
            CHECK(result > 0 && memcmp(buffer, data + read, (size_t)result) == 0);
            read += (size_t)result;
        }
    }
}

TEST(write_is_not_bound_by_the_message_limit)
{
    connect_with(OPTIONS(.max_message = 100), NULL);
    ssize_t written = vbl_write(client.conn, bytes(1, 1000), 1000, 0);
    CHECK(written > 0);
    for (ssize_t got = 0; got < written;) {
        struct vbl_event *message = EXPECT(&server, VBL_MESSAGE);
        AT_MOST(message->size, 100);
        CHECK(memcmp(message->data, bytes(1, 1000) + got, message->size) == 0);
        got += (ssize_t)message->size;
    }
}

TEST(read_is_for_streams_only)
{
    char byte;
    connect_with(NULL, NULL);
    FAILS(vbl_read(server.conn, &byte, 1), EINVAL);
}

TEST(stream_ends_with_0_and_the_other_way_goes_on)
{
    char buffer[16];
    connect_with(NULL, OPTIONS(.stream = true));
    server.handler = ignore_readiness;
    EQUAL(vbl_write(client.conn, "last", 4, 0), 4);
    OK(vbl_shutdown(client.conn));
    FAILS(vbl_write(client.conn, "x", 1, 0), EPIPE);
    UNTIL(vbl_queued(client.conn) == 0);
    QUIET(&server);
    EQUAL(vbl_read(server.conn, buffer, sizeof buffer), 4);
    EXPECT(&server, VBL_EOF);
    EQUAL(vbl_read(server.conn, buffer, sizeof buffer), 0);
    SEND(&server, 1, 100000);
    RECEIVE(&client, 1, 100000);
    hang_up();
}

TEST(stream_is_readable_after_the_peer_has_closed)
{
    char buffer[16];
    connect_with(NULL, OPTIONS(.stream = true));
    server.handler = ignore_readiness;
    EQUAL(vbl_write(client.conn, "last", 4, 0), 4);
    vbl_close(client.conn);
    CLOSED(&client, 0);
    EQUAL(vbl_read(server.conn, buffer, sizeof buffer), 4);
    CLOSED(&server, 0);
    EQUAL(vbl_read(server.conn, buffer, sizeof buffer), 0);
}

TEST(stream_reports_an_abort)
{
    char byte;
    connect_with(NULL, OPTIONS(.stream = true));
    vbl_abort(client.conn);
    CLOSED(&server, -ECONNRESET);
    FAILS(vbl_read(server.conn, &byte, 1), ECONNRESET);
}

TEST(eof_follows_every_message)
{
    connect_with(NULL, OPTIONS(.window = 8 * KIB));
    for (size_t i = 0; i < 20; i++)
        SEND(&client, i, 5000);
    OK(vbl_shutdown(client.conn));
    FAILS(vbl_send(client.conn, "x", 1, 0), EPIPE);
    for (size_t i = 0; i < 20; i++)
        RECEIVE(&server, i, 5000);
    EXPECT(&server, VBL_EOF);

    SEND(&server, 1, 100);
    OK(vbl_shutdown(server.conn));
    RECEIVE(&client, 1, 100);
    EXPECT(&client, VBL_EOF);
    hang_up();
}

TEST(shutdown_during_the_dial_is_delivered)
{
    listen_with(NULL);
    dial_with(NULL);
    OK(vbl_shutdown(client.conn));
    establish();
    EXPECT(&server, VBL_EOF);
}
