/* Raw RDMA: messages, streams, setting up and ending. */
#include "raw_rdma.h"

TEST_ON(ON_RAW, raw_messages_keep_their_bounds)
{
    static const size_t sizes[] = {1, 0, 0, 4, 63, 64, 65, 1024, 1025, 0, 8193, 128 * KIB, 3};
    connect_raw(NULL, NULL);
    EQUAL(info_of(client.conn).max_message, 128 * KIB);
    FAILS(vbl_send(client.conn, bytes(0, 128 * KIB + 1), 128 * KIB + 1, 0), EMSGSIZE);
    for (int more = 0; more <= VBL_MORE; more++) {
        for (size_t i = 0; i < COUNT(sizes); i++) {
            OK(vbl_send(client.conn, bytes(i, sizes[i]), sizes[i], more));
            OK(vbl_send(server.conn, bytes(i + 50, sizes[i]), sizes[i], more));
        }
        for (size_t i = 0; i < COUNT(sizes); i++) {
            RECEIVE(&server, i, sizes[i]);
            RECEIVE(&client, i + 50, sizes[i]);
        }
    }
    UNTIL(vbl_queued(client.conn) == 0);
    EQUAL(counters_of(client.conn).messages_sent, 2 * COUNT(sizes));
    EQUAL(counters_of(client.conn).messages_received, 2 * COUNT(sizes));
    hang_up();
}

TEST_ON(ON_RAW, raw_message_may_be_borrowed_gathered_or_built_in_place)
{
    const char *data = bytes(1, 90000);
    struct vbl_part parts[] = {
        {data, 10, 0}, {data + 10, 80000, VBL_BORROW}, {data + 80010, 9990, 0}};
    void *room;
    connect_raw(NULL, NULL);
    OK(vbl_sendv(client.conn, parts, COUNT(parts), parts, 0));
    OK(vbl_reserve(client.conn, 5000, &room));
    memcpy(room, bytes(2, 3000), 3000);
    OK(vbl_commit(client.conn, 3000, 0));
    RECEIVE(&server, 1, 90000);
    RECEIVE(&server, 2, 3000);
    struct vbl_event *sent = EXPECT(&client, VBL_SENT);
    CHECK(sent->data == parts && sent->status == 0);
}

TEST_ON(ON_RAW, raw_sends_are_queued_during_the_dial)
{
    go_raw();
    listen_with(NULL);
    dial_with(NULL);
    for (size_t i = 0; i < 10; i++)
        SEND(&client, i, i * 1000);
    establish();
    for (size_t i = 0; i < 10; i++)
        RECEIVE(&server, i, i * 1000);
}

/* The status is whatever the device makes of the fault. */
static void expect_both_to_fail(void)
{
    CHECK(EXPECT(&server, VBL_CLOSED)->status < 0);
    CHECK(info_of(server.conn).error[0]);
    EXPECT(&client, VBL_CLOSED);
}

TEST_ON(ON_RAW, raw_message_longer_than_the_receive_ends_the_connection)
{
    connect_raw(OPTIONS(.max_message = 5000), OPTIONS(.rdma_recv_size = 4096));
    EQUAL(info_of(client.conn).max_message, 5000);
    EQUAL(info_of(server.conn).max_message, 4096);
    exchange(4096);
    SEND(&client, 1, 4097);
    expect_both_to_fail();
}

TEST_ON(ON_RAW, raw_receives_can_be_large)
{
    struct vbl_options *large = OPTIONS(.rdma_recv_size = MIB + 100, .rdma_recv_depth = 2);
    connect_raw(large, large);
    for (int i = 0; i < 3; i++)
        exchange(MIB + 100);
}

/* The device takes `depth` messages by itself, and no more until the receiver's loop runs. */
static void check_depth(size_t depth, size_t size)
{
    depth += on_iwarp(); /* there, one more shows whether a peer keeps within the depth */
    turn(&server, 0);    /* posts the used receives again */
    server.stopped = true;
    for (size_t i = 0; i < depth; i++)
        SEND(&client, i, size);
    UNTIL(vbl_queued(client.conn) == 0);
    if (!is_simulated()) { /* which takes a wait for a receive for a fault */
        SEND(&client, depth++, size);
        QUIET(&client);
        CHECK(vbl_queued(client.conn) > 0);
    }
    server.stopped = false;
    for (size_t i = 0; i < depth; i++)
        RECEIVE(&server, i, size);
    turn(&server, 0);
}

TEST_ON(ON_RAW, raw_depth_is_the_number_of_receives)
{
    connect_raw(NULL, OPTIONS(.rdma_recv_depth = 5));
    check_depth(5, 1000);
    check_depth(5, 1000);
    connect_raw(NULL, NULL);
    check_depth(32, 1000);
}

/* Uses up the receives that were posted before. */
static void resize_server(size_t size, int depth)
{
    OK(vbl_resize_receives(server.conn, size, depth));
    for (int i = 0; i < 8 + on_iwarp(); i++)
        exchange(100);
}

TEST_ON(ON_RAW, raw_receives_can_be_resized)
{
    connect_raw(NULL, OPTIONS(.rdma_recv_size = 1000, .rdma_recv_depth = 8));
    uint64_t small = totals_of(&server).pinned_bytes;
    FAILS(vbl_resize_receives(server.conn, 1000, 9), EINVAL);
    FAILS(vbl_resize_receives(server.conn, 1000, 0), EINVAL);
    FAILS(vbl_resize_receives(server.conn, 0, 8), EINVAL);
    resize_server(100000, 3);
    check_depth(3, 100000);
    CHECK(totals_of(&server).pinned_bytes >= 300000);
    resize_server(1000, 8);
    check_depth(8, 1000);
    EQUAL(totals_of(&server).pinned_bytes, small);
    SEND(&client, 1, 1001);
    expect_both_to_fail();
}

TEST_ON(ON_RAW, raw_paused_reader_holds_its_sender_back)
{
    connect_raw(OPTIONS(.send_queue = 256 * KIB), OPTIONS(.rdma_recv_depth = 4));
    client.handler = ignore_writable;
    OK(vbl_pause(server.conn, NULL));
    size_t count = send_until_full(&client, 50000);
    AT_MOST(count * 50000, 8 * MIB);
    QUIET(&server);
    vbl_unpause(server.conn);
    for (size_t i = 0; i < count; i++)
        RECEIVE(&server, i, 50000);
    hang_up();
}

/* More than the 256 at which the count of credit wraps, and to a listener that sends first. */
TEST_ON(ON_RAW, raw_sender_never_overruns_the_receives)
{
    struct vbl_options *options = OPTIONS(.rdma_recv_size = KIB, .rdma_recv_depth = 200);
    connect_raw(options, options);
    for (int i = 0; i < 2; i++) {
        struct end *sender = i ? &client : &server, *reader = i ? &server : &client;
        reader->stopped = true;
        for (size_t n = 0; n < 300; n++)
            SEND(sender, n, 100);
        UNTIL(vbl_queued(sender->conn) <= 100 * (100 + sizeof(uint32_t)));
        QUIET(sender);
        reader->stopped = false;
        for (size_t n = 0; n < 300; n++)
            RECEIVE(reader, n, 100);
    }
    hang_up();
}

static void check_private_data(const struct vbl_event *event, size_t seed, size_t size)
{
    CHECK(event->size >= size && memcmp(event->data, bytes(seed, size), size) == 0);
    for (size_t i = size; i < event->size; i++)
        EQUAL(((const char *)event->data)[i], 0);
}

static vbl_conn *request_with(size_t size)
{
    dial_with(OPTIONS(.data = bytes(1, size), .data_size = size));
    struct vbl_event *request = EXPECT(&server, VBL_REQUEST);
    check_private_data(request, 1, size);
    CHECK(request->size == size || !on_iwarp());
    return server.conn = request->conn;
}

TEST_ON(ON_RAW_CM, raw_private_data_goes_both_ways)
{
    static const size_t sizes[][2] = {{0, 0}, {8, 8}, {56, 196}, {0, 172}, {0, 173}};
    go_raw();
    listen_with(NULL);
    FAILS(vbl_dial(server.loop, server.address, OPTIONS(.data = bytes(1, 57), .data_size = 57),
                   &client.conn),
          EINVAL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        FAILS(vbl_accept(request_with(sizes[i][0]), bytes(2, 197), 197), EINVAL);
        OK(vbl_accept(server.conn, bytes(2, sizes[i][1]), sizes[i][1]));
        check_private_data(EXPECT(&client, VBL_CONNECTED), 2, sizes[i][1]);
        EXPECT(&server, VBL_CONNECTED);
        exchange(100);
        hang_up();
    }
}

TEST_ON(ON_RAW_CM, raw_reject_carries_private_data)
{
    go_raw();
    listen_with(NULL);
    FAILS(vbl_reject(request_with(8), bytes(3, 149), 149), EINVAL);
    OK(vbl_reject(server.conn, bytes(3, 148), 148));
    struct vbl_event *closed = EXPECT(&client, VBL_CLOSED);
    EQUAL(closed->status, -EACCES);
    check_private_data(closed, 3, 148);
    CLOSED(&server, -ECANCELED);
}

TEST_ON(ON_RAW, raw_dial_finds_nobody_listening)
{
    go_raw();
    listen_with(NULL);
    vbl_listener_close(server.listener);
    dial_with(NULL);
    CLOSED(&client, -ECONNREFUSED);
}

TEST_ON(ON_RAW, raw_unanswered_request_times_out)
{
    go_raw();
    listen_with(OPTIONS(.timeout_ms = hurry(SCALED(500, 2000))));
    dial_with(OPTIONS(.timeout_ms = 600000));
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    end_hurry();
    CLOSED(&server, -ETIMEDOUT);
    CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
}

static long port_of(const char *address)
{
    return strtol(strrchr(address, ':') + 1, NULL, 10);
}

TEST_ON(ON_RAW, raw_dial_from_a_source_and_a_privileged_port)
{
    if (geteuid() != 0)
        skip("it takes root");
    if (is_simulated())
        skip("a simulated dialler does not keep the port that it binds");
    connect_raw(OPTIONS(.source = host), NULL);
    CHECK(port_of(info_of(server.conn).remote) >= 1024);
    for (int i = 0; i < 4; i++) { /* each finds the ports before it taken */
        dial_with(OPTIONS(.source = i % 3 ? host : NULL, .privileged_port = true));
        establish();
        exchange(100);
        MENTIONS(info_of(server.conn).remote, host);
        AT_MOST(port_of(info_of(server.conn).remote), 1023);
        EQUAL(port_of(info_of(client.conn).local), port_of(info_of(server.conn).remote));
    }
    finish(&client); /* RDMA-CM's descriptor does not survive a change of user */
    EQUAL(setuid(65534), 0);
    dial_with(OPTIONS(.privileged_port = true));
    CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
    MENTIONS(info_of(client.conn).error, "CAP_NET_BIND_SERVICE");
}

static bool ignore_stream_events(struct end *end, struct vbl_event *event)
{
    return event->type == VBL_READABLE || event->type == VBL_EOF || ignore_writable(end, event);
}

static void read_to_the_end(struct end *end, size_t seed, size_t size)
{
    char buffer[7001];
    ssize_t got;
    for (size_t at = 0;; at += (size_t)got) {
        UNTIL((got = vbl_read(end->conn, buffer, sizeof buffer)) != -EAGAIN);
        OK(got);
        if (got == 0) {
            EQUAL(at, size);
            return;
        }
        AT_MOST(at + (size_t)got, size);
        CHECK(memcmp(buffer, bytes(seed, size) + at, (size_t)got) == 0);
    }
}

TEST_ON(ON_RAW, raw_stream_is_half_closed_each_way)
{
    connect_raw(OPTIONS(.stream = true), OPTIONS(.stream = true));
    client.handler = server.handler = ignore_stream_events;
    for (size_t i = 0; i < 2; i++) {
        struct end *writer = i ? &server : &client, *reader = i ? &client : &server;
        for (size_t at = 0; at < MIB;) {
            ssize_t taken = vbl_write(writer->conn, bytes(i, MIB) + at, MIB - at, 0);
            OK(taken);
            at += (size_t)taken;
        }
        OK(vbl_shutdown(writer->conn));
        read_to_the_end(reader, i, MIB);
    }
    hang_up();
}

/* The other end takes messages, and so sees each SEND. */
TEST_ON(ON_RAW, raw_stream_ends_with_an_empty_send)
{
    connect_raw(OPTIONS(.stream = true), NULL);
    client.handler = ignore_stream_events;
    EQUAL(vbl_write(client.conn, "", 0, 0), 0);
    EQUAL(vbl_write(client.conn, bytes(2, 300), 300, 0), 300);
    OK(vbl_shutdown(client.conn));
    RECEIVE(&server, 2, 300);
    RECEIVE(&server, 0, 0);
    SEND(&server, 1, 5000);
    SEND(&server, 0, 0);
    read_to_the_end(&client, 1, 5000);
}

TEST_ON(ON_RAW, raw_close_delivers_what_is_queued)
{
    for (int i = 0; i < 2; i++) {
        struct end *closer = i ? &server : &client, *other = i ? &client : &server;
        connect_raw(NULL, NULL);
        exchange(10);
        for (size_t n = 0; n < 20; n++)
            SEND(closer, n, 100000);
        vbl_close(closer->conn);
        for (size_t n = 0; n < 20; n++)
            RECEIVE(other, n, 100000);
        CLOSED(other, 0);
        CLOSED(closer, 0);
        FAILS(vbl_send(other->conn, "x", 1, 0), EPIPE);
        vbl_close(other->conn);
    }
}

static bool ignore_messages(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_MESSAGE;
}

TEST_ON(ON_RAW, raw_abort_returns_borrowed_buffers_and_tells_the_peer)
{
    connect_raw(NULL, NULL);
    server.handler = ignore_messages;
    OK(vbl_send(client.conn, bytes(1, 100000), 100000, VBL_BORROW | VBL_MORE));
    vbl_abort(client.conn);
    CHECK(EXPECT(&client, VBL_SENT)->status < 0);
    CLOSED(&client, -ECANCELED);
    EXPECT(&server, VBL_CLOSED);
}

/* Without the empty SEND, the reader must not take what it has for the whole. */
TEST_ON(ON_RAW, raw_stream_that_is_cut_off_is_an_error)
{
    connect_raw(OPTIONS(.stream = true), OPTIONS(.stream = true));
    vbl_abort(client.conn);
    CLOSED(&client, -ECANCELED);
    CLOSED(&server, -ECONNRESET);
}

static void raw_cycle(int number)
{
    static char memory[8192];
    vbl_region *region;
    dial_with(NULL);
    if (number % 3 == 2) {
        OK(vbl_reject(EXPECT(&server, VBL_REQUEST)->conn, NULL, 0));
        CLOSED(&server, -ECANCELED);
        CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
        vbl_close(client.conn);
        return;
    }
    establish();
    OK(vbl_region_open(client.loop, memory, sizeof memory, VBL_REMOTE_READ, &region));
    OK(vbl_region_key(client.conn, region, &(uint32_t){0}));
    exchange(20000);
    if (number % 3) {
        vbl_abort(server.conn);
        CLOSED(&server, -ECANCELED);
        EXPECT(&client, VBL_CLOSED);
        vbl_close(client.conn);
    } else {
        hang_up();
    }
    OK(vbl_region_close(region));
}

TEST_ON(ON_RAW, raw_cycles_leave_nothing_behind)
{
    go_raw();
    check_nothing_stays_after(raw_cycle, SCALED(300, 45));
}
