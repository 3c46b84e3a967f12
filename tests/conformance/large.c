/* Large messages from and into regions. */
#include "access.h"

static char *named;

/* A card without windows would have to register each message, which these are too short for. */
static bool reads_in_place(void)
{
    return is_direct(false) && (device_has("windows") || device_has("siw"));
}

static bool name_a_buffer(struct end *end, struct vbl_event *event)
{
    if (event->type == VBL_LARGE && named)
        OK(vbl_receive_into(end->conn, named, 0));
    return event->type == VBL_LARGE;
}

TEST(access_large_message_between_regions_is_not_copied)
{
    static char plain[ROOM];
    connect_with(NULL, OPTIONS(.large = 64 * KIB, .window = 64 * KIB));
    open_regions(false);
    server.handler = name_a_buffer;
    char *buffers[] = {far + 1, plain, NULL, far + 1};
    uint64_t direct = 0;
    for (size_t i = 0; i < 4; i++) {
        size_t size = i ? 300 * KIB : ROOM - 2;
        named = buffers[i];
        memset(far, CANARY, ROOM);
        SEND(&client, 7, 10);
        OK(vbl_send(client.conn, near, size, VBL_BORROW));
        SEND(&client, 8, 10);
        RECEIVE(&server, 7, 10);
        RECEIVE(&server, 1, size);
        RECEIVE(&server, 8, 10);
        CHECK(!named || memcmp(named, near, size) == 0);
        CHECK(untouched(0, 1) && untouched(size + 1, ROOM));
        CHECK(EXPECT(&client, VBL_SENT)->data == near);
        direct += named == far + 1 && reads_in_place() ? size - VBL_HEAD_SIZE : 0;
        EQUAL(counters_of(client.conn).direct_bytes, direct);
        EQUAL(counters_of(server.conn).direct_bytes, direct);
    }
    OK(vbl_region_close(near_region));
    OK(vbl_region_close(far_region));
}

/* ---- Several at once ---- */

/* Every device with windows, and Soft-iWARP, reads messages of this size in place. */
enum { SIZE = 256 << 10, MESSAGES = 10 };

static struct {
    unsigned unnamed; /* These messages, by their bits, get no buffer. */
    int announced, delivered, most_open;
} large;

static char *place(char *memory, int number)
{
    return memory + (size_t)number * SIZE;
}

static bool name_in_turn(struct end *end, struct vbl_event *event)
{
    if (event->type == VBL_MESSAGE && event->size == SIZE) {
        int number = large.delivered++;
        CHECK(memcmp(event->data, place(near, number), SIZE) == 0);
        EQUAL(event->data == place(far, number), !(large.unnamed >> number & 1));
    }
    if (event->type != VBL_LARGE)
        return false;
    int number = large.announced++;
    CHECK(memcmp(event->data, place(near, number), VBL_HEAD_SIZE) == 0);
    if (!(large.unnamed >> number & 1))
        OK(vbl_receive_into(end->conn, place(far, number), 0));
    if (large.announced - large.delivered > large.most_open)
        large.most_open = large.announced - large.delivered;
    return true;
}

static void connect_at_depth(size_t depth, unsigned unnamed)
{
    connect_with(NULL, OPTIONS(.large = 64 * KIB, .large_depth = depth));
    open_regions(false);
    server.handler = name_in_turn;
    memset(&large, 0, sizeof large);
    large.unnamed = unnamed;
}

/* The first is taken before the others are sent, so the sender need not wait for answers. */
static void send_all(bool with_small_ones)
{
    for (int i = 0; i < MESSAGES; i++) {
        OK(vbl_send(client.conn, place(near, i), SIZE, VBL_BORROW));
        if (with_small_ones)
            SEND(&client, (size_t)i, (size_t)i * 100);
        if (!i)
            CHECK(EXPECT(&client, VBL_SENT)->data == near);
    }
}

static void expect_all(bool with_small_ones)
{
    for (int i = 0; i < MESSAGES; i++) {
        EQUAL(EXPECT(&server, VBL_MESSAGE)->size, SIZE);
        if (with_small_ones)
            RECEIVE(&server, (size_t)i, (size_t)i * 100);
    }
    for (int i = 1; i < MESSAGES; i++)
        CHECK(EXPECT(&client, VBL_SENT)->data == place(near, i));
    EQUAL(large.delivered, MESSAGES);
    uint64_t taken = 0;
    for (int i = 0; i < MESSAGES; i++)
        taken += !(large.unnamed >> i & 1);
    uint64_t direct = reads_in_place() ? taken * (SIZE - VBL_HEAD_SIZE) : 0;
    EQUAL(counters_of(client.conn).direct_bytes, direct);
    EQUAL(counters_of(server.conn).direct_bytes, direct);
    OK(vbl_region_close(near_region));
    OK(vbl_region_close(far_region));
}

TEST(large_messages_come_one_at_a_time_by_default)
{
    connect_at_depth(0, 0);
    send_all(false);
    expect_all(false);
    EQUAL(large.most_open, 1);
}

TEST(large_messages_overlap_up_to_the_depth)
{
    connect_at_depth(4, 0);
    send_all(false);
    expect_all(false);
    CHECK(large.most_open <= 4);
    /* A software device may finish each READ before the next wait. */
    if (reads_in_place() && is_simulated())
        CHECK(large.most_open > 1);
}

TEST(large_messages_keep_their_order_among_small_ones_and_the_end)
{
    connect_at_depth(8, 0);
    send_all(true);
    OK(vbl_shutdown(client.conn));
    expect_all(true);
    EXPECT(&server, VBL_EOF);
}

TEST(large_messages_without_a_buffer_are_copied_in_their_turn)
{
    connect_at_depth(8, 1 << 2 | 1 << 5 | 1 << 6 | 1 << 9);
    send_all(true);
    expect_all(true);
}

static bool put_back_once(struct end *end, struct vbl_event *event)
{
    static int seen;
    if (event->type != VBL_MESSAGE || seen++ % 2)
        return name_in_turn(end, event);
    OK(vbl_pause(end->conn, event));
    vbl_unpause(end->conn);
    return true;
}

TEST(large_messages_that_are_put_back_stay_in_their_buffers)
{
    connect_at_depth(8, 0);
    server.handler = put_back_once;
    send_all(false);
    expect_all(false);
}

TEST(large_messages_that_an_abort_cuts_short_are_not_delivered)
{
    connect_with(OPTIONS(.resume_ms = VBL_OFF), OPTIONS(.large = 64 * KIB, .large_depth = 8));
    open_regions(false);
    server.handler = name_in_turn;
    send_all(false);
    UNTIL(large.announced > 2);
    vbl_abort(client.conn);
    for (int i = 1; i < MESSAGES; i++)
        EXPECT(&client, VBL_SENT);
    OK(vbl_region_close(near_region));
    /* The handler compares each message with `near`, which now has the bytes somewhere else. */
    char *lent = near;
    near = (char *)bytes(1, ROOM);
    memset(lent, 0, ROOM);
    UNTIL(server.last && server.last->event.type == VBL_CLOSED);
    OK(vbl_region_close(far_region));
}

TEST(large_borrowed_bytes_may_change_once_they_are_sent)
{
    connect_with(NULL, NULL);
    open_regions(false);
    for (size_t size = 8 * KIB; size < MIB; size = 3 * size + 1) {
        memcpy(near + 1, bytes(size, size), size);
        OK(vbl_send(client.conn, near + 1, size, VBL_BORROW));
        if (is_direct(false))
            FAILS(vbl_region_close(near_region), EBUSY);
        EXPECT(&client, VBL_SENT);
        memset(near, 0, size + 1);
        RECEIVE(&server, size, size);
    }
    OK(vbl_region_close(near_region));
}

TEST_ON(ONCE, large_depth_has_a_limit)
{
    start(&client, NULL);
    FAILS(vbl_dial(client.loop, dead_address(), OPTIONS(.large_depth = 65), &client.conn), EINVAL);
    CHECK(strstr(vbl_last_error(), "large_depth must be from 1 to 64"));
}
