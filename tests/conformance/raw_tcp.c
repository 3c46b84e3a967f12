/* tcp+raw:// against plain sockets. */
#include "rig.h"

#include <sys/socket.h>

/* Connects one of the ends to a plain socket, and returns that. */
static int meet(struct end *end, const struct vbl_options *options)
{
    int fd;
    note("as the %s", end->name);
    if (end == &server) {
        listen_at(text("tcp+raw://%s:0", host), options);
        MENTIONS(server.address, "tcp+raw://");
        fd = plain_dial(listener_info().port);
        accept_request();
    } else {
        int port, listener = plain_listen(&port);
        dial_to(text("tcp+raw://%s:%d", host, port), options);
        fd = plain_accept(listener);
        close(listener);
    }
    EXPECT(end, VBL_CONNECTED);
    EQUAL(info_of(end->conn).path, VBL_TCP);
    return fd;
}

#define RAW_TEST(name)                                                                             \
    static void name##_at(struct end *end);                                                        \
    TEST_ON(ONCE, name)                                                                            \
    {                                                                                              \
        name##_at(&client);                                                                        \
        finish_both();                                                                             \
        name##_at(&server);                                                                        \
    }                                                                                              \
    static void name##_at(struct end *end)

static void plain_expect(int fd, const char *wanted, size_t size)
{
    static char buffer[256 * KIB];
    for (size_t done = 0; done < size;) {
        UNTIL(readable(fd, 0));
        ssize_t got =
            recv(fd, buffer, size - done < sizeof buffer ? size - done : sizeof buffer, 0);
        CHECK(got > 0 && memcmp(buffer, wanted + done, (size_t)got) == 0);
        done += (size_t)got;
    }
}

/* 0 for the end of the stream, or the error. */
static int plain_ending(int fd)
{
    char byte;
    UNTIL(readable(fd, 0));
    ssize_t got = recv(fd, &byte, 1, 0);
    CHECK(got <= 0);
    return got ? errno : 0;
}

static void expect_pieces(struct end *end, const char *wanted, size_t size)
{
    for (size_t done = 0; done < size;) {
        const struct vbl_event *piece = EXPECT(end, VBL_MESSAGE);
        CHECK(piece->size > 0 && piece->size <= size - done);
        CHECK(memcmp(piece->data, wanted + done, piece->size) == 0);
        done += piece->size;
    }
}

RAW_TEST(raw_short_write_is_followed_by_writable)
{
    int fd = meet(end, OPTIONS(.send_queue = 16 * KIB));
    run_for(20);
    ssize_t taken = vbl_write(end->conn, bytes(1, 64 * KIB), 64 * KIB, 0);
    CHECK(taken > 0 && (size_t)taken <= 16 * KIB);
    EXPECT(end, VBL_WRITABLE);
    plain_expect(fd, bytes(1, 64 * KIB), (size_t)taken);
}

RAW_TEST(raw_messages_are_bare_bytes)
{
    int fd = meet(end, NULL);
    OK(vbl_send(end->conn, "ab", 2, VBL_MORE));
    OK(vbl_send(end->conn, NULL, 0, 0));
    OK(vbl_sendv(end->conn, (struct vbl_part[]){{"c", 1, 0}, {"de", 2, 0}}, 2, NULL, 0));
    plain_expect(fd, "abcde", 5);
    for (size_t i = 0; i < 3000; i++)
        OK(vbl_send(end->conn, bytes(1, 300000) + i * 100, 100, VBL_MORE));
    plain_expect(fd, bytes(1, 300000), 300000);
    plain_send(fd, bytes(2, 3 * MIB), 3 * MIB);
    expect_pieces(end, bytes(2, 3 * MIB), 3 * MIB);
    EQUAL(vbl_queued(end->conn), 0);
    vbl_close(end->conn);
    CLOSED(end, 0);
    EQUAL(plain_ending(fd), 0);
}

RAW_TEST(raw_stream_is_read_to_its_end)
{
    char buffer[8];
    int fd = meet(end, OPTIONS(.stream = true));
    FAILS(vbl_read(end->conn, buffer, sizeof buffer), EAGAIN);
    plain_send(fd, "hello", 5);
    shutdown(fd, SHUT_WR);
    EXPECT(end, VBL_READABLE);
    EQUAL(vbl_read(end->conn, buffer, 2), 2);
    EQUAL(vbl_read(end->conn, buffer + 2, 6), 3);
    CHECK(memcmp(buffer, "hello", 5) == 0);
    EXPECT(end, VBL_EOF);
    EQUAL(vbl_read(end->conn, buffer, sizeof buffer), 0);
    EQUAL(vbl_write(end->conn, "bye", 3, 0), 3);
    vbl_close(end->conn);
    CLOSED(end, 0);
    plain_expect(fd, "bye", 3);
    EQUAL(plain_ending(fd), 0);
}

RAW_TEST(raw_half_close_leaves_the_other_way_open)
{
    int fd = meet(end, NULL);
    SEND(end, 1, 8 * MIB);
    OK(vbl_shutdown(end->conn));
    plain_expect(fd, bytes(1, 8 * MIB), 8 * MIB);
    EQUAL(plain_ending(fd), 0);
    plain_send(fd, "late", 4);
    close(fd);
    expect_pieces(end, "late", 4);
    EXPECT(end, VBL_EOF);
    vbl_close(end->conn);
    CLOSED(end, 0);
}

RAW_TEST(raw_sender_is_held_back)
{
    int fd = meet(end, OPTIONS(.send_queue = 256 * KIB));
    end->handler = ignore_writable;
    size_t sent = send_until_full(end, 50000);
    end->handler = NULL;
    /* The kernel may have made room since, and the handler has then had that refusal's event. */
    while (vbl_send(end->conn, bytes(sent, 50000), 50000, 0) == 0)
        sent++;
    for (size_t i = 0; i < sent; i++)
        plain_expect(fd, bytes(i, 50000), 50000);
    EXPECT(end, VBL_WRITABLE);
}

RAW_TEST(raw_pause_holds_the_peer_back)
{
    const char *data = bytes(1, 64 * MIB);
    int fd = meet(end, NULL);
    OK(vbl_pause(end->conn, NULL));
    int64_t heap = heap_bytes();
    size_t sent = 0;
    for (ssize_t step; (step = send(fd, data + sent, MIB, MSG_DONTWAIT)) > 0; run_for(10))
        AT_MOST(sent += (size_t)step, 60 * MIB);
    QUIET(end);
    AT_MOST(heap_bytes() - heap, MIB);
    vbl_unpause(end->conn);
    expect_pieces(end, data, sent);
}

RAW_TEST(raw_borrowed_buffer_is_free_once_the_kernel_has_it)
{
    const char *data = bytes(1, 48 * MIB);
    int fd = meet(end, NULL);
    OK(vbl_send(end->conn, data, 48 * MIB, VBL_BORROW));
    QUIET(end);
    plain_expect(fd, data, 48 * MIB);
    const struct vbl_event *sent = EXPECT(end, VBL_SENT);
    CHECK(sent->data == data && sent->status == 0);
}

RAW_TEST(raw_close_delivers_what_is_queued)
{
    int fd = meet(end, NULL);
    SEND(end, 1, 16 * MIB);
    vbl_close(end->conn);
    plain_expect(fd, bytes(1, 16 * MIB), 16 * MIB);
    EQUAL(plain_ending(fd), 0);
    CLOSED(end, 0);
}

/* The kernel finishes the job, so closing the loop must not wait for this reader. */
RAW_TEST(raw_close_leaves_the_last_bytes_to_the_kernel)
{
    int fd = meet(end, OPTIONS(.linger_ms = 600000));
    shutdown(fd, SHUT_WR);
    EXPECT(end, VBL_EOF);
    SEND(end, 1, 512 * KIB);
    vbl_close(end->conn);
    CLOSED(end, 0);
    finish(end);
    plain_expect(fd, bytes(1, 512 * KIB), 512 * KIB);
    EQUAL(plain_ending(fd), 0);
}

RAW_TEST(raw_reset_is_an_error)
{
    int fd = meet(end, NULL);
    plain_send(fd, "last", 4);
    expect_pieces(end, "last", 4);
    plain_reset(fd);
    CLOSED(end, -ECONNRESET);
    FAILS(vbl_send(end->conn, "x", 1, 0), EPIPE);
}

RAW_TEST(raw_reset_after_a_half_close_is_an_error)
{
    int fd = meet(end, NULL);
    shutdown(fd, SHUT_WR);
    EXPECT(end, VBL_EOF);
    plain_reset(fd);
    CLOSED(end, -ECONNRESET);
}

RAW_TEST(raw_abort_is_a_reset)
{
    int fd = meet(end, NULL);
    vbl_abort(end->conn);
    CLOSED(end, -ECANCELED);
    EQUAL(plain_ending(fd), ECONNRESET);
}

TEST_ON(ONCE, raw_dial_is_refused_where_nobody_listens)
{
    dial_to(text("tcp+raw://%s", dead_address() + strlen(target.scheme)), NULL);
    CLOSED(&client, -ECONNREFUSED);
}

RAW_TEST(raw_urgent_byte_is_one_like_any_other)
{
    int fd = meet(end, NULL);
    plain_send(fd, "before", 6);
    EQUAL(send(fd, "!", 1, MSG_OOB), 1);
    plain_send(fd, "after", 5);
    expect_pieces(end, "before!after", 12);
}

/* The child dials the port, or listens there, and dies in the midst of its stream or at its end. */
static int ending_after_death(bool listens, bool shuts, bool framed)
{
    int port, fd, listener = plain_listen(&port), told[2];
    EQUAL(pipe(told), 0);
    pid_t child = fork();
    if (!child) {
        struct end *end = listens ? &server : &client;
        if (listens) {
            listen_at(text("tcp+raw://%s:0", host), OPTIONS(.framed = framed));
            port = listener_info().port;
            EQUAL(write(told[1], &port, sizeof port), sizeof port);
            accept_request();
        } else {
            dial_to(text("tcp+raw://%s:%d", host, port), OPTIONS(.framed = framed));
        }
        EXPECT(end, VBL_CONNECTED);
        SEND(end, 1, 100);
        if (shuts)
            OK(vbl_shutdown(end->conn));
        _exit(0);
    }
    CHECK(!listens || read(told[0], &port, sizeof port) == sizeof port);
    fd = listens ? plain_dial(port) : plain_accept(listener);
    await_exit(child);
    plain_expect(fd, bytes(1, 100), 100);
    return plain_ending(fd);
}

TEST_ON(ONCE, raw_stream_that_a_death_cuts_short_is_reset)
{
    for (int listens = 0; listens < 2; listens++) {
        EQUAL(ending_after_death(listens, false, false), ECONNRESET);
        EQUAL(ending_after_death(listens, true, false), 0);
        EQUAL(ending_after_death(listens, false, true), 0);
    }
}
