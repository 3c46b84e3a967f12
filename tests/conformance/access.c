/* Grants, reads and writes. Most tests run with the user's memory and with the library's. */
#include "access.h"

static void await_revoked(size_t at, size_t size)
{
    struct vbl_event *event = EXPECT(&server, VBL_REVOKED);
    CHECK(event->data == far + at);
    EQUAL(event->size, size);
    EQUAL(event->status, 0);
}

TEST(access_moves_just_the_bytes_asked_for)
{
    const size_t sizes[] = {0, 1, 8191, 256 * KIB + 1, ROOM - 200};
    EACH_KIND(allocated)
    {
        uint64_t handle = grant(100, ROOM - 100, BOTH), total = 0;
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            size_t size = sizes[i];
            OK(move(true, handle, 3, 7, size));
            await_done(3, 0);
            CHECK(memcmp(far + 107, near + 3, size) == 0);
            CHECK(untouched(0, 107) && untouched(107 + size, ROOM));

            memcpy(far + 109, bytes(i + 2, size), size);
            OK(move(false, handle, 5, 9, size));
            await_done(5, 0);
            CHECK(memcmp(near + 5, bytes(i + 2, size), size) == 0);
            CHECK(memcmp(near + 5 + size, bytes(1, ROOM) + 5 + size, 100) == 0);
            memset(far + 107, CANARY, size + 2);
            total += 2 * size;
        }
        EQUAL(counters_of(client.conn).transfers, 10);
        if (is_direct(allocated) || !may_peek())
            EQUAL(counters_of(client.conn).direct_bytes, is_direct(allocated) ? total : 0);
    }
}

TEST(access_needs_the_peers_loop_only_where_it_is_served)
{
    EACH_KIND(allocated)
    {
        uint64_t handle = grant(0, ROOM, BOTH);
        server.stopped = true;
        OK(move(true, handle, 0, 0, 100000));
        OK(move(false, handle, 200000, 50, 1000));
        if (!is_direct(allocated)) {
            QUIET(&client);
            CHECK(untouched(0, ROOM));
            server.stopped = false;
        }
        await_done(0, 0);
        await_done(200000, 0);
        CHECK(memcmp(near + 200000, near + 50, 1000) == 0);
        server.stopped = false;
    }
}

static size_t written;

static bool check_landed(struct end *end, struct vbl_event *event)
{
    (void)end;
    if (event->type == VBL_MESSAGE)
        CHECK(memcmp(far, near, written) == 0);
    return false;
}

TEST(access_write_lands_before_the_next_message)
{
    EACH_KIND(allocated)
    {
        uint64_t handle = grant(0, ROOM, VBL_REMOTE_WRITE);
        server.handler = check_landed;
        for (written = 3; written <= ROOM; written *= 32) {
            OK(move(true, handle, 0, 0, written));
            SEND(&client, written, 16);
            RECEIVE(&server, written, 16);
            await_done(0, 0);
        }
        server.handler = NULL;
    }
}

/* More of them than a device's queue or the peer's holds. Each read sees the write before it, and
 * not the one after. */
TEST(access_transfers_finish_once_and_in_order)
{
    enum { ROUNDS = 100, STEP = 3000, SINK = ROUNDS * STEP };
    for (int depth = 0; depth <= 2; depth += 2) {
        connect_with(OPTIONS(.rdma_send_depth = depth), OPTIONS(.rdma_send_depth = depth));
        open_regions(depth);
        uint64_t handle = grant(0, STEP, BOTH);
        for (size_t i = 0; i < ROUNDS; i++) {
            OK(move(true, handle, i * STEP, 0, STEP));
            OK(move(false, handle, SINK + i * STEP, 0, STEP));
        }
        for (size_t i = 0; i < ROUNDS; i++)
            OK(move(false, handle, 2 * SINK + i, 0, 1));
        for (size_t i = 0; i < ROUNDS; i++) {
            await_done(i * STEP, 0);
            await_done(SINK + i * STEP, 0);
        }
        for (size_t i = 0; i < ROUNDS; i++)
            await_done(2 * SINK + i, 0);
        CHECK(memcmp(near, near + SINK, SINK) == 0);
        QUIET(&client);
    }
}

TEST(access_goes_on_past_a_paused_reader)
{
    connect_with(OPTIONS(.window = 8 * KIB, .send_queue = 32 * KIB), NULL);
    open_regions(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    OK(vbl_pause(server.conn, NULL));
    client.handler = ignore_writable;
    size_t count = send_until_full(&client, 1000);
    OK(move(true, handle, 0, 0, 500000));
    await_done(0, 0);
    CHECK(memcmp(near, far, 500000) == 0);
    vbl_unpause(server.conn);
    for (size_t i = 0; i < count; i++)
        RECEIVE(&server, i, 1000);
}

TEST(access_outside_a_grant_fails_that_transfer_alone)
{
    EACH_KIND(allocated)
    {
        uint64_t reads = grant(1000, 1000, VBL_REMOTE_READ);
        uint64_t writes = grant(3000, 1000, VBL_REMOTE_WRITE);
        FAILS(move(true, reads, 0, 0, 10), EACCES);
        FAILS(move(false, writes, 0, 0, 10), EACCES);
        FAILS(move(false, reads, 0, 1, 1000), ERANGE);
        FAILS(move(true, writes, 0, 1000, 1), ERANGE);
        FAILS(move(true, writes, 0, UINT64_MAX, 2), ERANGE);
        FAILS(move(true, writes ^ 1ULL << 40, 0, 0, 10), EBADF);
        FAILS(move(true, writes + 1, 0, 0, 10), EBADF);
        FAILS(move(true, 0, 0, 0, 10), EBADF);
        FAILS(move(true, writes, ROOM - 5, 0, 10), EINVAL);
        CHECK(untouched(0, ROOM));
        OK(move(true, writes, 0, 0, 1000));
        await_done(0, 0);
        exchange(100);
        CHECK(untouched(0, 3000) && untouched(4000, ROOM));
        EQUAL(info_of(client.conn).path, target.path);
    }
}

TEST(access_handle_is_no_good_on_another_connection)
{
    EACH_KIND(allocated)
    {
        uint64_t foreign = grant(0, 1000, BOTH);
        vbl_conn *first = client.conn, *granter = server.conn;
        dial_with(NULL);
        establish();
        FAILS(move(true, foreign, 0, 0, 10), EBADF);
        CHECK(grant(2000, 1000, BOTH) != foreign);
        FAILS(move(true, foreign, 0, 0, 10), EBADF);
        FAILS(vbl_revoke(server.conn, foreign), EBADF);
        client.conn = first;
        OK(move(true, foreign, 0, 0, 10));
        await_done(0, 0);
        OK(vbl_revoke(granter, foreign));
        await_revoked(0, 1000);
        CHECK(untouched(10, ROOM));
    }
}

TEST(access_revoked_handle_touches_nothing)
{
    EACH_KIND(allocated)
    {
        uint64_t handle = grant(0, 1000, BOTH), other = grant(1000, 1000, BOTH);
        FAILS(vbl_region_close(far_region), EBUSY);
        OK(vbl_revoke(server.conn, handle));
        await_revoked(0, 1000);
        FAILS(vbl_revoke(server.conn, handle + (1ULL << 32)), EBADF);
        exchange(10);
        FAILS(move(true, handle, 0, 0, 10), EBADF);
        OK(move(true, other, 0, 0, 1000));
        await_done(0, 0);
        EQUAL(counters_of(client.conn).direct_bytes, is_direct(allocated) ? 1000 : 0);
        CHECK(untouched(0, 1000));
        OK(vbl_revoke(server.conn, other));
        await_revoked(1000, 1000);
        OK(vbl_region_close(far_region));
    }
}

static int refused;

static bool count_refused(struct end *end, struct vbl_event *event)
{
    (void)end;
    refused += event->type == VBL_REFUSED;
    return event->type == VBL_REFUSED;
}

static void await_refused(uint64_t handle)
{
    struct vbl_event *event = EXPECT(&server, VBL_REFUSED);
    CHECK(event->size == sizeof handle && !memcmp(event->data, &handle, sizeof handle));
}

TEST(access_can_be_revoked_under_transfers)
{
    for (int i = 0; i < 4; i++) {
        enum { COUNT = 40, SIZE = 600000 };
        bool writing = i / 2;
        connect_with(OPTIONS(.resume_ms = VBL_OFF), NULL);
        open_regions(i % 2);
        uint64_t handle = grant(0, SIZE, BOTH);
        size_t size = SCALED(SIZE, 20000);
        for (size_t n = 0; n < COUNT; n++)
            OK(move(writing, handle, n, 0, size));
        await_done(0, 0);
        server.handler = count_refused;
        refused = 0;
        OK(vbl_revoke(server.conn, handle));
        await_revoked(0, SIZE);
        memset(far, ~CANARY, SIZE);
        int failed = 0;
        for (int n = 1, status = 0; n < COUNT; n++) {
            int next = EXPECT(&client, VBL_DONE)->status;
            CHECK(next == status || next == -EBADF);
            status = next;
            failed += status != 0;
        }
        exchange(10);
        EQUAL(refused, writing ? failed : 0);
        CHECK(far[0] == (char)~CANARY && memcmp(far, far + 1, SIZE - 1) == 0);
        CHECK(writing || !memchr(near, ~CANARY, size));
    }
}

/* On RDMA the late write costs the path, and the connection resumes. */
TEST(access_is_revoked_without_the_peers_loop)
{
    paths_may_fail = is_direct(false);
    EACH_KIND(allocated)
    {
        uint64_t handle = grant(0, 1000, BOTH);
        client.stopped = true;
        OK(vbl_revoke(server.conn, handle));
        await_revoked(0, 1000);
        OK(move(true, handle, 0, 0, 1000));
        SEND(&client, 1, 4);
        client.stopped = false;
        await_refused(handle);
        RECEIVE(&server, 1, 4);
        await_done(0, -EBADF);
        exchange(10);
        CHECK(untouched(0, ROOM));
    }
}

/* The write waits behind a read, so its own end is the first to learn that it cannot land. */
TEST(access_owner_hears_of_a_write_that_never_left)
{
    paths_may_fail = is_direct(false);
    for (int paused = 0; paused < 2; paused++) {
        set_up(false);
        uint64_t handle = grant(0, 1000, BOTH);
        server.batch = 1;
        if (paused)
            OK(vbl_pause(server.conn, NULL));
        client.stopped = true;
        OK(vbl_revoke(server.conn, handle));
        await_revoked(0, 1000);
        OK(move(false, handle, 2000, 0, 1000));
        OK(move(true, handle, 0, 0, 1000));
        OK(move(true, handle, 1, 0, 1000));
        SEND(&client, 1, 4);
        client.stopped = false;
        await_refused(handle);
        await_refused(handle);
        vbl_unpause(server.conn);
        RECEIVE(&server, 1, 4);
        await_done(2000, -EBADF);
        await_done(0, -EBADF);
        await_done(1, -EBADF);
        CHECK(untouched(0, ROOM));
    }
}

TEST(access_grants_and_transfers_have_limits)
{
    connect_with(NULL, NULL);
    open_regions(false);
    uint64_t handle, first = grant(0, 10, BOTH);
    FAILS(vbl_grant(server.conn, far_region, far, 0, BOTH, &handle), EINVAL);
    FAILS(vbl_grant(server.conn, far_region, far + 1, ROOM, BOTH, &handle), EINVAL);
    FAILS(vbl_grant(server.conn, far_region, far, 1, VBL_LOCAL_WRITE, &handle), EINVAL);
    FAILS(vbl_grant(server.conn, near_region, near, 1, VBL_REMOTE_READ, &handle), EINVAL);
    FAILS(vbl_grant(client.conn, near_region, near, 1, VBL_REMOTE_READ, &handle), EINVAL);
    for (int i = 0; i < 1024; i++)
        OK(move(false, first, 0, 0, 1));
    FAILS(move(false, first, 0, 0, 1), EAGAIN);
    for (int i = 0; i < 1024; i++)
        await_done(0, 0);
}

TEST(access_takes_over_100000_grants_at_full_speed)
{
    const int most = SCALED(131072, 300);
    connect_with(NULL, NULL);
    open_regions(true);
    uint64_t handle, first = grant(0, 10, BOTH);
    for (int i = 1; i < most; i++)
        OK(vbl_grant(server.conn, far_region, far + i, 1, BOTH, &handle));
    if (!in_lab)
        FAILS(vbl_grant(server.conn, far_region, far, 1, BOTH, &(uint64_t){0}), ENOSPC);
    OK(vbl_revoke(server.conn, first));
    await_revoked(0, 10);
    exchange(10);
    CHECK(grant(0, 10, BOTH) != first);
    OK(move(true, handle, 0, 0, 1));
    await_done(0, 0);
    CHECK(far[most - 1] == near[0]);
    EQUAL(counters_of(client.conn).direct_bytes, is_direct(true));
}

TEST(access_close_waits_for_transfers_and_ends_grants)
{
    EACH_KIND(allocated)
    {
        OK(move(true, grant(0, ROOM, BOTH), 0, 0, ROOM));
        vbl_close(client.conn);
        await_done(0, 0);
        CLOSED(&client, 0);
        await_revoked(0, ROOM);
        CLOSED(&server, 0);
        CHECK(memcmp(near, far, ROOM) == 0);
        OK(vbl_region_close(near_region));
        OK(vbl_region_close(far_region));
    }
}

/* On RDMA the window is still being opened when the close is read. */
TEST(access_close_is_acknowledged_by_a_peer_that_has_just_granted)
{
    for (size_t i = 0; i < 4; i++) {
        uint64_t handle;
        connect_with(OPTIONS(.resume_ms = VBL_OFF), NULL);
        open_regions(i % 2);
        server.stopped = true;
        SEND(&client, i, 100);
        vbl_close(client.conn);
        run_for(100);
        OK(vbl_grant(server.conn, far_region, far, ROOM, BOTH, &handle));
        server.stopped = false;
        CLOSED(&client, 0);
        RECEIVE(&server, i, 100);
        await_revoked(0, ROOM);
        CLOSED(&server, 0);
        OK(vbl_region_close(near_region));
        OK(vbl_region_close(far_region));
    }
}

TEST(access_abort_hands_all_memory_back)
{
    for (int i = 0; i < 4; i++) {
        struct end *aborter = i / 2 ? &server : &client;
        connect_with(OPTIONS(.resume_ms = VBL_OFF), NULL);
        open_regions(i % 2);
        uint64_t handle = grant(0, ROOM, BOTH);
        memset(near, 'n', ROOM); /* so that no read changes what a write is still sending */
        for (size_t n = 0; n < 4; n++)
            OK(move(n < 2, handle, n, 0, ROOM - n));
        vbl_abort(aborter->conn);
        FAILS(vbl_region_close(near_region), EBUSY);
        await_revoked(0, ROOM);
        memset(far, CANARY, ROOM);
        for (size_t n = 0; n < 4; n++)
            CHECK(EXPECT(&client, VBL_DONE)->data == near + n);
        memset(near, 0, ROOM);
        CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
        CHECK(EXPECT(&server, VBL_CLOSED)->status < 0);
        if (aborter == &server)
            FAILS(move(false, handle, 0, 0, 1), EPIPE);
        run_for(SCALED(20, 200));
        CHECK(untouched(0, ROOM) && !near[0] && memcmp(near, near + 1, ROOM - 1) == 0);
        OK(vbl_region_close(near_region));
        OK(vbl_region_close(far_region));
    }
}

TEST(access_grant_can_precede_the_connection)
{
    listen_with(NULL);
    start(&client, NULL);
    dial_with(NULL);
    uint64_t handle;
    void *memory;
    vbl_region *region;
    OK(vbl_region_alloc(client.loop, 4096, VBL_REMOTE_WRITE, &memory, &region));
    OK(vbl_grant(client.conn, region, memory, 4096, VBL_REMOTE_WRITE, &handle));
    SEND(&client, 1, 8);
    establish();
    RECEIVE(&server, 1, 8);
    open_regions(false);
    OK(vbl_remote_write(server.conn, &(struct vbl_transfer){far_region, far, 100, handle, 0, 0}));
    EQUAL(EXPECT(&server, VBL_DONE)->status, 0);
    CHECK(memcmp(memory, far, 100) == 0);
}

/* The path takes part of a payload, and has room again when the message is sent. */
TEST(access_payload_is_not_split_by_a_message)
{
    connect_with(NULL, NULL);
    open_regions(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    for (size_t size = 256 * KIB; size <= SCALED(MIB, 512 * KIB); size += 128 * KIB) {
        memcpy(near, bytes(size, size), size);
        OK(move(true, handle, 0, 0, size));
        turn(&server, 0);
        turn(&server, 0);
        SEND(&client, 1, 100);
        RECEIVE(&server, 1, 100);
        await_done(0, 0);
        CHECK(memcmp(near, far, size) == 0);
    }
}
