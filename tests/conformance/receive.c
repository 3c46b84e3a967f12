/* Lending, pausing, and large messages. */
#include "rig.h"

/* Sends messages with seeds from 0, and lets them all arrive before the server's next turn. */
static void send_ahead(size_t count, size_t size)
{
    server.stopped = true;
    for (size_t i = 0; i < count; i++)
        OK(vbl_send(client.conn, bytes(i, size), size, VBL_MORE));
    run_for(SCALED(30, 200));
    server.stopped = false;
}

TEST(lent_data_stays_until_the_next_wait)
{
    connect_with(NULL, NULL);
    send_ahead(8, 3000);
    UNTIL(server.first);
    server.stopped = true;
    client.handler = ignore_writable;
    SEND(&server, 0, 10);
    send_until_full(&client, 5000);
    for (size_t i = 0; server.first; i++) {
        EXPECT(&server, VBL_MESSAGE);
        check_bytes(server.taken->slot, i, 3000);
    }
}

static bool pause_at_the_third(struct end *end, struct vbl_event *event)
{
    static int count;
    if (event->type != VBL_MESSAGE || ++count != 3)
        return false;
    OK(vbl_pause(end->conn, event));
    EQUAL(event->type, VBL_NONE);
    return true;
}

TEST(pause_puts_back_a_message_and_those_after_it)
{
    connect_with(NULL, NULL);
    server.handler = pause_at_the_third;
    send_ahead(10, 500);
    RECEIVE(&server, 0, 500);
    RECEIVE(&server, 1, 500);
    for (size_t i = 10; i < 40; i++)
        SEND(&client, i, 20000);
    QUIET(&server);
    EQUAL(counters_of(server.conn).messages_received, 2);
    vbl_unpause(server.conn);
    for (size_t i = 2; i < 40; i++)
        RECEIVE(&server, i, i < 10 ? 500 : 20000);
    EQUAL(counters_of(server.conn).messages_received, 40);
}

TEST(pause_leaves_other_connections_alone)
{
    connect_with(OPTIONS(.send_queue = 64 * KIB), OPTIONS(.window = 64 * KIB));
    vbl_conn *paused = server.conn;
    client.handler = ignore_writable;
    OK(vbl_pause(paused, NULL));
    size_t sent = send_until_full(&client, 1000);
    AT_MOST(sent * 1000, 2 * 64 * KIB + 2000);

    dial_with(NULL);
    establish();
    exchange(MIB);
    vbl_unpause(paused);
    for (size_t i = 0; i < sent; i++)
        RECEIVE(&server, i, 1000);
}

TEST(paused_end_still_sends)
{
    connect_with(NULL, OPTIONS(.window = 16 * KIB, .send_queue = 16 * KIB));
    client.handler = server.handler = ignore_writable;
    OK(vbl_pause(server.conn, NULL));
    SEND(&client, 0, 100000);
    for (size_t i = 0; i < 50; i++) {
        SEND(&server, i, 10000);
        RECEIVE(&client, i, 10000);
    }
    QUIET(&server);
    vbl_unpause(server.conn);
    RECEIVE(&server, 0, 100000);
}

TEST(pause_holds_closed_back)
{
    connect_with(NULL, NULL);
    OK(vbl_pause(server.conn, NULL));
    SEND(&client, 1, 1000);
    OK(vbl_shutdown(client.conn));
    vbl_close(client.conn);
    CLOSED(&client, 0);
    QUIET(&server);
    vbl_unpause(server.conn);
    RECEIVE(&server, 1, 1000);
    EXPECT(&server, VBL_EOF);
    CLOSED(&server, 0);
}

TEST(paused_end_hears_writable_when_the_connection_ends)
{
    connect_with(NULL, OPTIONS(.send_queue = 16 * KIB));
    OK(vbl_pause(server.conn, NULL));
    SEND(&client, 1, 100);
    UNTIL(vbl_queued(client.conn) == 0);
    client.stopped = true;
    send_until_full(&server, 1000);
    vbl_abort(client.conn);
    client.stopped = false;
    EXPECT(&server, VBL_WRITABLE);
    FAILS(vbl_send(server.conn, "x", 1, 0), EPIPE);
    vbl_unpause(server.conn);
    RECEIVE(&server, 1, 100);
    CLOSED(&server, -ECONNRESET);
}

static void expect_large(size_t seed, size_t size)
{
    struct vbl_event *event = EXPECT(&server, VBL_LARGE);
    EQUAL(event->size, size);
    CHECK(memcmp(event->data, bytes(seed, size), VBL_HEAD_SIZE) == 0);
}

static void expect_in(const char *buffer, size_t seed, size_t size, size_t skip)
{
    EQUAL(EXPECT(&server, VBL_MESSAGE)->size, size - skip);
    CHECK(server.taken->slot->data == buffer);
    CHECK(memcmp(buffer, bytes(seed, size) + skip, size - skip) == 0);
}

TEST(large_message_goes_to_the_users_buffer)
{
    static const size_t sizes[] = {1000, 8200, 100000, 5 * MIB}, skips[] = {0, 13, VBL_HEAD_SIZE};
    connect_with(NULL, OPTIONS(.large = 1000));
    client.handler = ignore_writable;
    exchange(999);
    for (size_t i = 0; i < COUNT(sizes) * COUNT(skips) - SCALED(0, 2); i++) {
        size_t size = sizes[i / COUNT(skips)], skip = skips[i % COUNT(skips)];
        note("%zu bytes less %zu", size, skip);
        char *buffer = malloc(size - skip + 1);
        CHECK(buffer);
        buffer[size - skip] = '!';
        SEND(&client, i, size);
        expect_large(i, size);
        CHECK(vbl_receive_into(server.conn, buffer, VBL_HEAD_SIZE + 1) < 0);
        OK(vbl_receive_into(server.conn, buffer, skip));
        expect_in(buffer, i, size, skip);
        EQUAL(buffer[size - skip], '!');
        free(buffer);
    }
}

TEST(large_message_needs_no_buffer)
{
    char buffer[1];
    connect_with(NULL, OPTIONS(.large = 1000));
    CHECK(vbl_receive_into(server.conn, buffer, 0) < 0);
    SEND(&client, 1, 10);
    SEND(&client, 2, 200000);
    SEND(&client, 3, 10);
    RECEIVE(&server, 1, 10);
    expect_large(2, 200000);
    RECEIVE(&server, 2, 200000);
    RECEIVE(&server, 3, 10);
}

TEST(large_message_waits_for_a_buffer_while_paused)
{
    static char buffer[200000];
    connect_with(NULL, OPTIONS(.large = 1000));
    SEND(&client, 1, sizeof buffer);
    expect_large(1, sizeof buffer);
    OK(vbl_pause(server.conn, NULL));
    QUIET(&server);
    OK(vbl_receive_into(server.conn, buffer, 0));
    vbl_unpause(server.conn);
    expect_in(buffer, 1, sizeof buffer, 0);
}

TEST(users_buffer_is_returned_by_closed)
{
    const size_t size = 8 * MIB;
    char *buffer = malloc(size);
    CHECK(buffer);
    connect_with(NULL, OPTIONS(.large = 1000, .window = 256 * KIB));
    SEND(&client, 1, size);
    expect_large(1, size);
    OK(vbl_receive_into(server.conn, buffer, 0));
    vbl_abort(server.conn);
    CLOSED(&server, -ECANCELED);
    memset(buffer, 0, size);
    CLOSED(&client, -ECONNRESET);
    QUIET(&server);
    CHECK(buffer[0] == 0 && memcmp(buffer, buffer + 1, size - 1) == 0);
    free(buffer);
}

TEST(reassembly_budget_is_shared_in_turn)
{
    const size_t size = SCALED(4 * MIB, MIB);
    vbl_conn *senders[6];
    start(&server, LOOP_OPTIONS(.reassembly_budget = size + size / 2));
    listen_with(OPTIONS(.window = 32 * KIB));
    for (size_t i = 0; i < COUNT(senders); i++) {
        dial_with(NULL);
        establish();
        senders[i] = client.conn;
    }
    bytes(1, size);
    int64_t before = heap_bytes();
    for (size_t i = 0; i < COUNT(senders); i++)
        OK(vbl_send(senders[i], bytes(1, size), size, VBL_BORROW));
    for (size_t i = 0; i < COUNT(senders); i++) {
        RECEIVE(&server, 1, size);
        /* The budget, a buffer that is lent, and the rig's copy. */
        AT_MOST(heap_bytes() - before, 4 * size + MIB);
    }
}

TEST(message_larger_than_the_reassembly_budget_passes)
{
    start(&server, LOOP_OPTIONS(.reassembly_budget = 256 * KIB));
    connect_with(NULL, NULL);
    exchange(MIB);
}

static void stall_then_need_the_budget(bool pauses)
{
    const size_t size = MIB;
    start(&server, LOOP_OPTIONS(.reassembly_budget = size, .reassembly_timeout_ms = 300));
    connect_with(NULL, OPTIONS(.window = 64 * KIB));
    vbl_conn *stalled = server.conn;
    SEND(&client, 1, size);
    client.stopped = true;
    run_for(600);
    QUIET(&server); /* nobody waits yet, so it may take its time */
    if (pauses) {
        OK(vbl_pause(stalled, NULL));
        vbl_unpause(stalled);
    }

    struct end first = client;
    client = (struct end){.name = "second client"};
    dial_with(NULL);
    establish();
    int64_t began = now_ms();
    SEND(&client, 2, size);
    struct vbl_event *closed = EXPECT(&server, VBL_CLOSED);
    CHECK(now_ms() - began >= 290); /* its time runs only while another waits */
    CHECK(closed->conn == stalled && closed->status < 0 && info_of(stalled).error[0]);
    RECEIVE(&server, 2, size);
    finish(&first);
}

TEST(stalled_sender_loses_the_reassembly_budget)
{
    stall_then_need_the_budget(false);
}

TEST(pause_does_not_take_a_message_out_of_the_budget)
{
    stall_then_need_the_budget(true);
}

static vbl_conn *paused[16];
static size_t paused_count;

static bool pause_at_a_byte(struct end *end, struct vbl_event *event)
{
    (void)end;
    if (event->type != VBL_MESSAGE || event->size != 1)
        return false;
    OK(vbl_pause(paused[paused_count++] = event->conn, NULL));
    return true;
}

TEST(pause_does_not_defeat_the_reassembly_budget)
{
    const size_t size = SCALED(4 * MIB, MIB), count = SCALED(COUNT(paused), 8);
    vbl_conn *senders[COUNT(paused)];
    start(&server, LOOP_OPTIONS(.reassembly_budget = size));
    listen_with(OPTIONS(.window = 32 * KIB));
    for (size_t i = 0; i < count; i++) {
        dial_with(OPTIONS(.send_queue = 2 * size));
        establish();
        senders[i] = client.conn;
    }
    server.handler = pause_at_a_byte;
    bytes(1, size);
    int64_t before = heap_bytes();
    for (size_t i = 0; i < count; i++) {
        OK(vbl_send(senders[i], "x", 1, VBL_MORE));
        OK(vbl_send(senders[i], bytes(1, size), size, VBL_BORROW));
        UNTIL(paused_count > i);
    }
    QUIET(&server);
    AT_MOST(heap_bytes() - before, 2 * size + count * 128 * KIB);
    /* The last to be paused goes first, so none is waiting for one that is still paused. */
    while (paused_count) {
        vbl_unpause(paused[--paused_count]);
        RECEIVE(&server, 1, size);
    }
}

/* Together their sizes are far over the budget, but what has come of them is not. */
TEST_ON(ON_TCP | ON_SHM, pause_in_mid_message_holds_up_nobody_else)
{
    const size_t size = 4 * MIB;
    vbl_conn *receivers[5];
    start(&server, LOOP_OPTIONS(.reassembly_budget = 2 * size));
    listen_with(OPTIONS(.window = 32 * KIB));
    for (size_t i = 0; i < COUNT(receivers); i++) {
        dial_with(NULL);
        establish();
        OK(vbl_send(client.conn, bytes(1, size), size, VBL_BORROW));
        UNTIL(vbl_queued(client.conn) < size - 200 * KIB);
        OK(vbl_pause(receivers[i] = server.conn, NULL));
    }
    dial_with(NULL);
    establish();
    SEND(&client, 2, 100000);
    RECEIVE(&server, 2, 100000);
    for (size_t i = 0; i < COUNT(receivers); i++)
        vbl_unpause(receivers[i]);
    for (size_t i = 0; i < COUNT(receivers); i++)
        RECEIVE(&server, 1, size);
}

/* Two of them fill the budget with what has come. */
TEST_ON(ON_TCP | ON_SHM, pause_in_mid_message_counts_against_the_budget)
{
    const size_t size = 4 * MIB;
    vbl_conn *receivers[4];
    start(&server, LOOP_OPTIONS(.reassembly_budget = size));
    listen_with(OPTIONS(.window = 32 * KIB));
    bytes(1, size);
    int64_t before = heap_bytes();
    for (size_t i = 0; i < COUNT(receivers); i++) {
        dial_with(NULL);
        establish();
        OK(vbl_send(client.conn, bytes(1, size), size, VBL_BORROW));
        /* One more than the budget holds gets under way, so that a pause starves nobody. */
        UNTIL(vbl_queued(client.conn) < (i < 2 ? MIB : size));
        run_for(i < 2 ? 0 : 50);
        OK(vbl_pause(receivers[i] = server.conn, NULL));
    }
    AT_MOST(heap_bytes() - before, 2 * size + 2 * MIB);
    for (size_t i = 0; i < COUNT(receivers); i++)
        vbl_unpause(receivers[i]);
    for (size_t i = 0; i < COUNT(receivers); i++)
        RECEIVE(&server, 1, size);
}
