/* Raw RDMA: regions, READ and WRITE. The client moves data to and from the server's memory. */
#include "raw_rdma.h"

enum { SIZE = 300000, CANARY = 0x5a, BOTH = VBL_REMOTE_READ | VBL_REMOTE_WRITE };

static char near[SIZE], far[SIZE];
static vbl_region *near_region, *far_region;
static uint32_t far_key;

static void open_regions(int rights)
{
    memcpy(near, bytes(1, SIZE), SIZE);
    memset(far, CANARY, SIZE);
    OK(vbl_region_open(client.loop, near, SIZE, VBL_LOCAL_WRITE, &near_region));
    OK(vbl_region_open(server.loop, far, SIZE, rights, &far_region));
    OK(vbl_region_key(server.conn, far_region, &far_key));
}

static struct vbl_transfer span(size_t at, size_t size)
{
    return (struct vbl_transfer){near_region, near + at,           size,
                                 far_key,     (uintptr_t)far + at, near + at};
}

static int move(bool writing, struct vbl_transfer transfer)
{
    return (writing ? vbl_remote_write : vbl_remote_read)(client.conn, &transfer);
}

static void await_done(size_t at)
{
    struct vbl_event *done = EXPECT(&client, VBL_DONE);
    CHECK(done->conn == client.conn && done->data == near + at);
    EQUAL(done->status, 0);
}

static bool untouched(size_t from, size_t to)
{
    while (from < to && far[from] == CANARY)
        from++;
    return from == to;
}

TEST_ON(ON_RAW, raw_read_needs_no_turn_of_the_peer)
{
    connect_raw(NULL, NULL);
    open_regions(VBL_REMOTE_READ);
    memcpy(far, bytes(2, SIZE), SIZE);
    server.stopped = true;
    OK(move(false, span(7, SIZE - 20)));
    await_done(7);
    CHECK(memcmp(near + 7, far + 7, SIZE - 20) == 0);
    CHECK(memcmp(near, bytes(1, SIZE), 7) == 0);
    CHECK(memcmp(near + SIZE - 13, bytes(1, SIZE) + SIZE - 13, 13) == 0);
}

TEST_ON(ON_RAW, raw_send_arrives_after_the_write_before_it)
{
    connect_raw(NULL, NULL);
    open_regions(VBL_REMOTE_WRITE);
    for (size_t i = 0; i < 5; i++) {
        memcpy(near, bytes(i, SIZE), SIZE);
        OK(vbl_send(client.conn, bytes(9, 10), 10, VBL_MORE));
        OK(move(true, span(7, SIZE - 20)));
        SEND(&client, i, 16);
        RECEIVE(&server, 9, 10);
        RECEIVE(&server, i, 16);
        CHECK(memcmp(far + 7, near + 7, SIZE - 20) == 0);
        CHECK(untouched(0, 7) && untouched(SIZE - 13, SIZE));
        await_done(7);
    }
}

/* The listener then takes its queue pair through its states by itself. */
TEST_ON(ON_RAW_CM, raw_transfers_work_for_a_dialler_with_few_retries)
{
    connect_raw(OPTIONS(.rdma_retries = 6), NULL);
    open_regions(BOTH);
    OK(move(true, span(0, 1000)));
    OK(move(false, span(500, 1000)));
    await_done(0);
    await_done(500);
    CHECK(memcmp(near, far, 1500) == 0 && untouched(1000, SIZE) && !untouched(0, 1000));
    exchange(1000);
    hang_up();
}

/* There are more of them than the send queue or the READ depth holds. */
TEST_ON(ON_RAW, raw_transfers_complete_once_and_in_order)
{
    for (int depth = 1; depth <= 8; depth += 7) {
        connect_raw(OPTIONS(.rdma_send_depth = 16, .rdma_read_depth = depth),
                    OPTIONS(.rdma_responder_depth = depth));
        open_regions(BOTH);
        for (size_t i = 0; i < 100; i++)
            OK(move(i % 10 < 3, span(i * 3000, 3000)));
        for (size_t i = 0; i < 100; i++)
            await_done(i * 3000);
        exchange(10);
        CHECK(memcmp(near, far, SIZE) == 0);
        for (size_t i = 0; i < 100; i++)
            EQUAL(untouched(i * 3000, i * 3000 + 3000), i % 10 >= 3);
        QUIET(&client);
    }
}

static void expect_no_reads(void)
{
    open_regions(BOTH);
    EQUAL(move(false, span(0, 100)), -EINVAL);
    CHECK(strstr(vbl_last_error(), "no READs"));
    OK(move(true, span(0, 100)));
    await_done(0);
    exchange(10);
    CHECK(memcmp(near, far, 100) == 0);
}

TEST_ON(ON_RAW, raw_read_is_refused_without_a_read_depth)
{
    connect_raw(OPTIONS(.rdma_read_depth = VBL_OFF), NULL);
    expect_no_reads();
}

TEST_ON(ON_RAW_CM, raw_read_is_refused_if_the_listener_allows_none)
{
    connect_raw(NULL, OPTIONS(.rdma_responder_depth = VBL_OFF));
    expect_no_reads();
}

/* On iWARP a WRITE is done once it has left, so only the end of the connection is sure to tell. */
static void expect_refusal(bool writing, struct vbl_transfer transfer)
{
    memcpy(near, bytes(1, SIZE), SIZE);
    OK(move(writing, transfer));
    int status = EXPECT(&client, VBL_DONE)->status;
    CHECK(status < 0 || (writing && on_iwarp()));
    CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
    EXPECT(&server, VBL_CLOSED);
    CHECK(untouched(0, SIZE));
    CHECK(memcmp(near, bytes(1, SIZE), SIZE) == 0);
    OK(vbl_region_close(near_region));
}

TEST_ON(ON_RAW, raw_wrong_key_range_or_right_ends_the_connection)
{
    for (int i = 0; i < 6; i++) {
        bool writing = i % 2;
        note("case %d", i);
        connect_raw(NULL, NULL);
        open_regions(i < 4 ? BOTH : writing ? VBL_REMOTE_READ : VBL_REMOTE_WRITE);
        struct vbl_transfer transfer = span(SIZE - 100, 100);
        if (i < 2)
            transfer.handle ^= 0x40000;
        else if (i < 4)
            transfer.remote++;
        expect_refusal(writing, transfer);
    }
}

TEST_ON(ON_RAW, raw_revoked_key_touches_nothing)
{
    for (int writing = 0; writing < 2; writing++) {
        connect_raw(NULL, NULL);
        open_regions(BOTH);
        struct vbl_transfer transfer = span(0, 1000);
        OK(move(writing, transfer));
        await_done(0);
        exchange(10);
        CHECK(memcmp(near, far, 1000) == 0);
        OK(vbl_region_close(far_region));
        memset(far, CANARY, SIZE);
        expect_refusal(writing, transfer);
    }
}

TEST_ON(ON_RAW, raw_key_can_be_revoked_under_a_writer)
{
    connect_raw(NULL, NULL);
    open_regions(BOTH);
    for (int i = 0; i < 10; i++)
        OK(move(true, span(0, SIZE)));
    UNTIL(!untouched(0, 100));
    OK(vbl_region_close(far_region));
    memset(far, CANARY, SIZE);
    for (int i = 0; i < 10; i++)
        EXPECT(&client, VBL_DONE);
    run_for(SCALED(50, 300));
    CHECK(untouched(0, SIZE));
}

TEST_ON(ON_RAW, raw_region_is_busy_until_its_transfers_are_done)
{
    connect_raw(NULL, NULL);
    open_regions(BOTH);
    OK(move(false, span(0, SIZE)));
    FAILS(vbl_region_close(near_region), EBUSY);
    await_done(0);

    for (size_t i = 0; i < 3; i++)
        OK(move(i % 2, span(i, SIZE - i)));
    vbl_abort(client.conn);
    FAILS(vbl_region_close(near_region), EBUSY);
    for (size_t i = 0; i < 3; i++)
        CHECK(EXPECT(&client, VBL_DONE)->data == near + i);
    CLOSED(&client, -ECANCELED);
    FAILS(move(false, span(0, 1)), EPIPE);
    OK(vbl_region_close(near_region));
}

TEST_ON(ON_RAW, raw_close_waits_for_transfers)
{
    connect_raw(NULL, NULL);
    open_regions(BOTH);
    OK(move(false, span(0, SIZE)));
    vbl_close(client.conn);
    await_done(0);
    CLOSED(&client, 0);
    CHECK(memcmp(near, far, SIZE) == 0);
}

TEST_ON(ON_RAW, raw_region_serves_the_loops_other_connections)
{
    connect_raw(NULL, NULL);
    open_regions(BOTH);
    hang_up();
    dial_with(NULL);
    establish();
    OK(move(false, span(0, SIZE)));
    await_done(0);
    CHECK(memcmp(near, far, SIZE) == 0);
}

TEST_ON(ON_RAW, raw_transfer_outside_its_region_fails_at_once)
{
    connect_raw(NULL, NULL);
    open_regions(BOTH);
    FAILS(move(true, span(1, SIZE)), EINVAL);
    FAILS(move(false, span(SIZE - 1, SIZE_MAX)), EINVAL);
    OK(vbl_region_close(near_region));
    OK(vbl_region_open(client.loop, near, SIZE, 0, &near_region));
    FAILS(move(false, span(0, 10)), EINVAL);
    OK(move(true, span(0, 10)));
    await_done(0);
}

TEST(raw_calls_fail_on_other_paths)
{
    connect_with(NULL, NULL);
    FAILS(vbl_resize_receives(client.conn, 4096, 2), ENOTSUP);
    OK(vbl_region_open(client.loop, near, SIZE, BOTH, &near_region));
    FAILS(vbl_region_key(client.conn, near_region, &far_key), ENOTSUP);
}
