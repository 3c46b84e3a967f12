/* Messages, the ways to send them, and back-pressure. */
#include "rig.h"

TEST(small_messages_of_every_size)
{
    const size_t count = SCALED(2100, 300);
    connect_with(NULL, NULL);
    OK(vbl_send(client.conn, NULL, 0, 0));
    for (size_t size = 1; size < count; size++)
        SEND(&client, size, size);
    for (size_t size = 0; size < count; size++)
        RECEIVE(&server, size, size);
}

TEST(sizes_around_buffer_boundaries)
{
    static const size_t edges[] = {4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB};
    connect_with(NULL, NULL);
    for (size_t i = 0; i < COUNT(edges); i++) {
        size_t step = in_lab && edges[i] != 8 * KIB ? 12 : 1;
        for (size_t size = edges[i] - 72; size <= edges[i] + 12; size += step) {
            note("%zu bytes", size);
            exchange(size);
        }
    }
}

TEST(largest_message_passes_and_no_larger)
{
    const size_t size = SCALED(64 * MIB, 9 * MIB);
    connect_with(OPTIONS(.max_message = in_lab ? size : 0), NULL);
    FAILS(vbl_send(client.conn, bytes(0, size + 1), size + 1, 0), EMSGSIZE);
    SEND(&client, 1, size);
    SEND(&server, 2, size);
    RECEIVE(&server, 1, size);
    RECEIVE(&client, 2, size);
    hang_up();
}

TEST_ON(ON_TCP | ON_SHM, message_limit_can_be_raised)
{
    connect_with(OPTIONS(.max_message = 1024 * MIB), OPTIONS(.max_message = 1024 * MIB));
    SEND(&client, 1, 65 * MIB);
    RECEIVE(&server, 1, 65 * MIB);
}

TEST(plain_send_copies)
{
    static char buffer[MIB];
    connect_with(NULL, NULL);
    for (size_t size = 16; size <= MIB; size *= 16) {
        OK(vbl_send(client.conn, memcpy(buffer, bytes(size, size), size), size, 0));
        memset(buffer, 0, size);
        RECEIVE(&server, size, size);
    }
    QUIET(&client);
}

/* Each leaves from the caller's buffer, and sooner or later one finds room for only a part. */
TEST(plain_send_copies_what_has_not_left)
{
    static char buffer[300007];
    size_t count = 0;
    connect_with(OPTIONS(.send_queue = SCALED(32, 2) * MIB), NULL);
    while (!vbl_send(client.conn, memcpy(buffer, bytes(count, sizeof buffer), sizeof buffer),
                     sizeof buffer, 0))
        count++;
    memset(buffer, 0, sizeof buffer);
    client.handler = ignore_writable;
    for (size_t i = 0; i < count; i++)
        RECEIVE(&server, i, sizeof buffer);
}

TEST(send_leaves_without_a_wait)
{
    connect_with(NULL, NULL);
    exchange(10);
    QUIET(&client);
    client.stopped = true;
    SEND(&client, 1, 100);
    RECEIVE(&server, 1, 100);
}

TEST(more_batches_and_leaves_by_the_next_wait)
{
    connect_with(NULL, NULL);
    exchange(10);
    QUIET(&client);
    uint64_t before = counters_of(client.conn).doorbells;
    for (size_t i = 0; i < 100; i++)
        OK(vbl_send(client.conn, bytes(i, 32), 32, VBL_MORE));
    CHECK(readable(vbl_loop_fd(client.loop), 0));
    turn(&client, 0);
    client.stopped = true;
    for (size_t i = 0; i < 100; i++)
        RECEIVE(&server, i, 32);
    AT_MOST(counters_of(client.conn).doorbells - before, 10);
}

TEST(unmarked_send_takes_marked_ones_along)
{
    connect_with(NULL, NULL);
    QUIET(&client);
    client.stopped = true;
    OK(vbl_send(client.conn, bytes(1, 32), 32, VBL_MORE));
    SEND(&client, 2, 32);
    RECEIVE(&server, 1, 32);
    RECEIVE(&server, 2, 32);
}

TEST(borrowed_buffer_is_free_after_sent)
{
    static const size_t sizes[] = {0, 1, 5000, 70000, 5 * MIB};
    connect_with(NULL, NULL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        note("%zu bytes", sizes[i]);
        char *buffer = malloc(sizes[i] + 1);
        CHECK(buffer);
        OK(vbl_send(client.conn, memcpy(buffer, bytes(i, sizes[i]), sizes[i]), sizes[i],
                    VBL_BORROW));
        struct vbl_event *sent = EXPECT(&client, VBL_SENT);
        CHECK(sent->data == buffer && sent->status == 0 && sent->conn == client.conn);
        explicit_bzero(buffer, sizes[i]);
        free(buffer);
        RECEIVE(&server, i, sizes[i]);
        UNTIL(vbl_queued(client.conn) == 0);
    }
    QUIET(&client);
}

TEST(gathered_parts_make_one_message)
{
    const char *all = bytes(1, 300000);
    char header[16];
    struct vbl_part parts[] = {{memcpy(header, all, 16), 16, 0},
                               {all + 16, 199984, VBL_BORROW},
                               {NULL, 0, 0},
                               {all + 200000, 7, 0},
                               {all + 200007, 99993, VBL_BORROW}};
    connect_with(NULL, NULL);
    OK(vbl_sendv(client.conn, parts, COUNT(parts), header, 0));
    memset(header, 0, sizeof header);
    RECEIVE(&server, 1, 300000);
    CHECK(EXPECT(&client, VBL_SENT)->data == header);

    OK(vbl_sendv(client.conn, NULL, 0, NULL, 0));
    RECEIVE(&server, 0, 0);
    QUIET(&client);
}

TEST(gather_takes_more_parts_than_any_device)
{
    static struct vbl_part parts[1500];
    const size_t each = 700, size = COUNT(parts) * each;
    connect_with(NULL, NULL);
    for (int flags = 0; flags <= VBL_BORROW; flags += VBL_BORROW) {
        for (size_t i = 0; i < COUNT(parts); i++)
            parts[i] = (struct vbl_part){bytes(1, size) + i * each, each, flags};
        OK(vbl_sendv(client.conn, parts, COUNT(parts), parts, 0));
        RECEIVE(&server, 1, size);
    }
    CHECK(EXPECT(&client, VBL_SENT)->data == parts);
    QUIET(&client);
}

TEST(refused_send_keeps_nothing)
{
    struct vbl_part wrapping[] = {{"x", SIZE_MAX, VBL_BORROW}, {"xx", 2, 0}};
    void *room;
    connect_with(OPTIONS(.max_message = 100), NULL);
    FAILS(vbl_send(client.conn, bytes(0, 101), 101, VBL_BORROW), EMSGSIZE);
    FAILS(vbl_sendv(client.conn, wrapping, 2, NULL, 0), EMSGSIZE);
    FAILS(vbl_reserve(client.conn, 101, &room), EMSGSIZE);
    EQUAL(vbl_queued(client.conn), 0);
    QUIET(&client);
    exchange(100);
}

TEST(commit_sends_the_start_of_the_room)
{
    connect_with(NULL, NULL);
    for (size_t size = 0; size < 2 * MIB; size = size * 7 + 1) {
        void *room;
        note("%zu bytes", size);
        OK(vbl_reserve(client.conn, size + size % 3 * 50, &room));
        memcpy(room, bytes(size, size), size);
        OK(vbl_commit(client.conn, size, 0));
        RECEIVE(&server, size, size);
    }
}

TEST(reservation_is_dropped_by_another_call)
{
    void *room;
    connect_with(NULL, NULL);
    CHECK(vbl_commit(client.conn, 0, 0) < 0);
    OK(vbl_reserve(client.conn, 100, &room));
    CHECK(vbl_commit(client.conn, 101, 0) < 0);

    OK(vbl_reserve(client.conn, 100, &room));
    memset(room, 'x', 100);
    SEND(&client, 1, 10);
    CHECK(vbl_commit(client.conn, 100, 0) < 0);
    RECEIVE(&server, 1, 10);

    OK(vbl_reserve(client.conn, 200000, &room));
    turn(&client, 0);
    exchange(20);
    hang_up();
}

TEST(acknowledge_needs_no_further_wait)
{
    struct vbl_event event = {0};
    connect_with(NULL, NULL);
    exchange(10);
    server.stopped = true;
    SEND(&client, 1, 100);
    UNTIL(vbl_wait(server.loop, &event, 1, 0) == 1);
    EQUAL(event.type, VBL_MESSAGE);
    QUIET(&client);
    CHECK(vbl_queued(client.conn) > 0);
    vbl_acknowledge(server.conn);
    UNTIL(vbl_queued(client.conn) == 0);
    server.stopped = false;
}

TEST(queued_counts_until_acknowledged)
{
    connect_with(NULL, NULL);
    server.stopped = true;
    SEND(&client, 1, 100);
    SEND(&client, 2, 0);
    QUIET(&client);
    EQUAL(vbl_queued(client.conn), 108);
    server.stopped = false;
    UNTIL(vbl_queued(client.conn) == 0);
}

TEST(full_queue_refuses_then_says_writable_once)
{
    connect_with(OPTIONS(.send_queue = 64 * KIB), NULL);
    server.stopped = true;
    size_t sent = send_until_full(&client, 1000);
    CHECK(sent >= 65 && sent <= 66);
    void *room;
    FAILS(vbl_reserve(client.conn, 1000, &room), EAGAIN);
    FAILS(vbl_send(client.conn, bytes(0, 60000), 60000, VBL_BORROW), EAGAIN);
    QUIET(&client);

    server.stopped = false;
    EXPECT(&client, VBL_WRITABLE);
    OK(vbl_send(client.conn, bytes(sent, 60000), 60000, 0));
    for (size_t i = 0; i < sent; i++)
        RECEIVE(&server, i, 1000);
    RECEIVE(&server, sent, 60000);
    QUIET(&client);
}

TEST(empty_queue_takes_any_allowed_size)
{
    connect_with(OPTIONS(.send_queue = 1), OPTIONS(.window = 4 * KIB));
    SEND(&client, 1, 300000);
    FAILS(vbl_send(client.conn, "x", 1, 0), EAGAIN);
    EXPECT(&client, VBL_WRITABLE);
    SEND(&client, 2, 300000);
    RECEIVE(&server, 1, 300000);
    RECEIVE(&server, 2, 300000);
    CHECK(counters_of(client.conn).credit_stalls > 0);
}

TEST(events_carry_the_user_pointer)
{
    int other;
    connect_with(OPTIONS(.user = &client), OPTIONS(.user = &server));
    CHECK(client.taken->event.user == &client && server.taken->event.user == &server);
    vbl_set_user(server.conn, &other);
    exchange(10);
    CHECK(client.taken->event.user == &client && server.taken->event.user == &other);
    hang_up();
    CHECK(client.taken->event.user == &client && server.taken->event.user == &other);
}

TEST_ON(ON_TCP | ON_SHM, long_message_is_acknowledged_in_the_wait_that_delivers_it)
{
    connect_with(NULL, NULL);
    for (size_t i = 0, size = MIB + 1000; i < 4; i++, size += 300 * KIB) {
        server.stopped = false;
        OK(vbl_send(client.conn, bytes(i, size), size, VBL_BORROW));
        RECEIVE(&server, i, size);
        server.stopped = true;
        EXPECT(&client, VBL_SENT);
    }
    server.stopped = false;
}

/* Short messages never let the queue run empty, and take what room there is before each retry. */
static void retry_after_short_ones(size_t refused, size_t size)
{
    const size_t limit = 64 * KIB;
    connect_with(OPTIONS(.send_queue = limit), NULL);
    server.stopped = true;
    SEND(&client, 0, 100);
    FAILS(vbl_send(client.conn, bytes(1, refused), refused, 0), EAGAIN);
    server.stopped = false;
    RECEIVE(&server, 0, 100);
    EXPECT(&client, VBL_WRITABLE);
    size_t sent = 0;
    while (vbl_send(client.conn, bytes(sent, 1000), 1000, 0) == 0)
        sent++;
    CHECK(sent > 0);
    OK(vbl_send(client.conn, bytes(1, size), size, 0));
    FAILS(vbl_send(client.conn, bytes(1, size), size, 0), EAGAIN);
    AT_MOST(vbl_queued(client.conn), limit + size + 4);
    for (size_t i = 0; i < sent; i++)
        RECEIVE(&server, i, 1000);
    RECEIVE(&server, 1, size);
}

TEST(long_message_is_not_starved_by_short_ones)
{
    retry_after_short_ones(200 * KIB, 200 * KIB);
}

TEST(long_message_is_not_starved_if_it_has_grown)
{
    retry_after_short_ones(200 * KIB, 300 * KIB);
}

TEST(long_message_is_not_starved_if_it_has_shrunk)
{
    retry_after_short_ones(200 * KIB, 190 * KIB);
}

static bool send_at_each_echo(struct end *end, struct vbl_event *event)
{
    if (event->type == VBL_MESSAGE)
        OK(vbl_send(end->conn, "again", 5, 0));
    return event->type == VBL_MESSAGE;
}

TEST(writable_comes_though_the_queue_is_never_empty)
{
    connect_with(OPTIONS(.send_queue = 64 * KIB), NULL);
    server.handler = echo;
    client.handler = send_at_each_echo;
    client.batch = 1;
    for (int i = 0; i < 4; i++)
        SEND(&client, 0, 100);
    FAILS(vbl_send(client.conn, bytes(1, 64 * KIB), 64 * KIB, 0), EAGAIN);
    EXPECT(&client, VBL_WRITABLE);
    OK(vbl_send(client.conn, bytes(1, 64 * KIB), 64 * KIB, 0));
}

TEST_ON(ONCE, last_error_outlasts_calls_that_succeed)
{
    connect_with(OPTIONS(.send_queue = 1000), NULL);
    FAILS(vbl_send(client.conn, "", 65 * MIB, 0), EMSGSIZE);
    FAILS(vbl_read(client.conn, NULL, 0), EINVAL);
    const char *sentence = text("%s", vbl_last_error());
    MENTIONS(sentence, "stream option");
    CHECK(vbl_write(client.conn, bytes(1, 5000), 5000, 0) > 0);
    SAME_TEXT(vbl_last_error(), sentence);
    dial_with(OPTIONS(.key_file = key_of('1'), .networks = "127.0.0.0/8", .source = "127.0.0.1"));
    SAME_TEXT(vbl_last_error(), sentence);

    vbl_peers *table;
    vbl_peer *peer;
    struct vbl_peers_options options =
        VBL_INIT(options, .connection = OPTIONS(.node = "a", .paths = VBL_TCP));
    OK(vbl_peers_open(client.loop, &options, &table));
    OK(vbl_peer_add(table, "b", NULL, &peer));
    OK(vbl_peer_set_addresses(peer, (const char *[]){"shm://forbidden"}, 1));
    vbl_peer_dial(peer);
    turn(&client, 10);
    SAME_TEXT(vbl_last_error(), sentence);
}
