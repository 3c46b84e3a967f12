/* Batches of ranges, their messages, and cancelling. */
#include "access.h"
#include "proxy.h"

TEST(batch_moves_each_range)
{
    const size_t shapes[][2] = {
        {1, 100}, {33, 7}, {257, 4099}, {SCALED(40000, 600), 64}, {3, MIB - 1}};
    EACH_KIND(allocated)
    {
        uint64_t handle = grant(0, ROOM, BOTH), total = 0;
        for (size_t i = 0; i < COUNT(shapes); i++) {
            size_t count = shapes[i][0], size = count * shapes[i][1];
            const struct vbl_range *ranges = scatter(handle, count, shapes[i][1]);
            note("%zu ranges of %zu bytes", count, shapes[i][1]);
            memset(far, CANARY, ROOM);
            OK(move_all(true, ranges, count));
            await_done(0, 0);
            CHECK(all_match(ranges, count) && untouched(size, ROOM));
            memcpy(far, bytes(i + 2, size), size);
            OK(move_all(false, ranges, count));
            await_done(0, 0);
            CHECK(all_match(ranges, count) && !memcmp(far, bytes(i + 2, size), size));
            total += 2 * size;
        }
        EQUAL(counters_of(client.conn).transfers, 2 * COUNT(shapes));
        if (is_direct(allocated))
            EQUAL(counters_of(client.conn).direct_bytes, total);
        QUIET(&client);
    }
}

TEST_ON(ON_TCP | ON_SHM, batch_takes_a_million_ranges)
{
    enum { MILLION = 1000000 };
    set_up(true);
    const struct vbl_range *ranges = scatter(grant(0, ROOM, BOTH), MILLION, 3);
    OK(move_all(true, ranges, MILLION));
    await_done(0, 0);
    CHECK(all_match(ranges, MILLION));
    memcpy(far, bytes(2, ROOM), ROOM);
    OK(move_all(false, ranges, MILLION));
    await_done(0, 0);
    CHECK(all_match(ranges, MILLION));
}

/* On shared memory, so long a batch is copied in whole lines that pass the cache. */
TEST_ON(ON_SHM, batch_that_outgrows_the_cache_keeps_to_its_ranges)
{
    enum { LONG = 48 << 20, PITCH = 601, RANGES = LONG / PITCH };
    static struct vbl_range ranges[RANGES];
    void *ours, *theirs;
    vbl_region *our_region, *their_region;
    uint64_t handle;
    set_up(true);
    OK(vbl_region_alloc(client.loop, LONG, VBL_LOCAL_WRITE, &ours, &our_region));
    OK(vbl_region_alloc(server.loop, LONG, BOTH, &theirs, &their_region));
    OK(vbl_grant(server.conn, their_region, theirs, LONG, BOTH, &handle));
    OK(vbl_send(server.conn, "", 0, 0));
    EXPECT(&client, VBL_MESSAGE);
    for (size_t i = 0; i < RANGES; i++)
        ranges[i] = (struct vbl_range){our_region, (char *)ours + i * PITCH, 1 + i % (PITCH - 4),
                                       handle, i * PITCH + 3};
    for (int writing = 0; writing < 2; writing++) {
        unsigned char *from = writing ? ours : theirs, *to = writing ? theirs : ours;
        for (size_t i = 0; i < LONG; i++)
            from[i] = (unsigned char)(i % 251);
        memset(to, 255, LONG);
        OK(move_all(writing, ranges, RANGES));
        await_done(0, 0);
        for (size_t i = 0; i < RANGES; i++) {
            unsigned char *landed = to + i * PITCH + (writing ? 3 : 0);
            CHECK(!memcmp(landed, from + i * PITCH + (writing ? 0 : 3), ranges[i].size));
            memset(landed, 255, ranges[i].size);
        }
        CHECK(to[0] == 255 && !memcmp(to, to + 1, LONG - 1));
    }
}

TEST(batch_spans_grants_and_regions)
{
    static char other[2000];
    vbl_region *other_region;
    set_up(true);
    OK(vbl_region_open(client.loop, other, sizeof other, VBL_LOCAL_WRITE, &other_region));
    uint64_t low = grant(0, 1000, BOTH), high = grant(1000, 1000, BOTH);
    memcpy(far, bytes(2, 2000), 2000);
    const struct vbl_range ranges[] = {{near_region, near, 500, high, 500},
                                       {other_region, other, 1000, low, 0},
                                       {near_region, near + 500, 0, low, 1000},
                                       {near_region, near + 500, 500, high, 0}};
    OK(move_all(false, ranges, COUNT(ranges)));
    FAILS(vbl_region_close(other_region), EBUSY);
    await_done(0, 0);
    CHECK(!memcmp(near, far + 1500, 500) && !memcmp(near + 500, far + 1000, 500));
    CHECK(!memcmp(other, far, 1000));
    OK(vbl_region_close(other_region));
}

/* A list takes 24 bytes for each range, and a device a work request. */
TEST_ON(ON_TCP, batch_merges_neighbours)
{
    enum { RANGES = 50000 };
    proxy.records = true;
    connect_through_proxy(NULL, NULL);
    open_regions(false);
    struct vbl_range *ranges = scatter(grant(0, ROOM, BOTH), RANGES, 4);
    for (size_t i = 0; i < RANGES; i++)
        ranges[i].remote = 4 * i;
    size_t before = proxy.tape[0][UP].size;
    OK(move_all(false, ranges, RANGES));
    await_done(0, 0);
    CHECK(all_match(ranges, RANGES));
    AT_MOST(proxy.tape[0][UP].size - before, 1000);
}

TEST(batch_with_a_bad_range_moves_nothing)
{
    set_up(false);
    uint64_t handle = grant(0, 1000, BOTH), reads = grant(0, 1000, VBL_REMOTE_READ);
    const struct {
        struct vbl_range range;
        int error;
    } cases[] = {{{near_region, near, 10, handle, 991}, ERANGE},
                 {{near_region, near, 10, reads, 0}, EACCES},
                 {{near_region, near, 10, handle + 2, 0}, EBADF},
                 {{near_region, near + ROOM - 9, 10, handle, 0}, EINVAL},
                 {{NULL, near, 10, handle, 0}, EINVAL}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct vbl_range *ranges = scatter(handle, 100, 10);
        size_t bad = 0;
        ranges[77] = cases[i].range;
        FAILS(vbl_remote_writev(client.conn, ranges, 100,
                                BATCH(.bad_range = &bad, .message = "x", .message_size = 1)),
              cases[i].error);
        EQUAL(bad, 77);
        MENTIONS(vbl_last_error(), "range 77: ");
    }
    FAILS(vbl_remote_writev(client.conn, NULL, 1, NULL), EINVAL);
    FAILS(vbl_remote_writev(client.conn, scatter(handle, 2, 1), 2,
                            BATCH(.message = near, .message_size = 65 * MIB)),
          EMSGSIZE);
    QUIET(&client);
    QUIET(&server);
    CHECK(untouched(0, ROOM));
    OK(vbl_region_close(near_region));
}

static const struct vbl_range *awaited;

static bool check_at_message(struct end *end, struct vbl_event *event)
{
    (void)end;
    CHECK(event->type != VBL_MESSAGE || event->size != 7 || all_match(awaited, 300));
    return false;
}

TEST(batch_message_follows_the_ranges_and_keeps_its_place)
{
    EACH_KIND(allocated)
    {
        awaited = scatter(grant(0, ROOM, BOTH), 300, 9000);
        server.handler = check_at_message;
        for (size_t writing = 0; writing < 2; writing++) {
            memcpy(near, bytes(writing + 3, ROOM), ROOM);
            SEND(&client, 1, 10);
            OK((writing ? vbl_remote_writev : vbl_remote_readv)(
                client.conn, awaited, 300,
                BATCH(.token = near, .message = bytes(2, 7), .message_size = 7)));
            SEND(&client, 3, 10);
            RECEIVE(&server, 1, 10);
            RECEIVE(&server, 2, 7);
            RECEIVE(&server, 3, 10);
            await_done(0, 0);
        }
        OK(vbl_remote_writev(client.conn, NULL, 0, BATCH(.token = near, .message = "")));
        RECEIVE(&server, 0, 0);
        await_done(0, 0);
        server.handler = NULL;
    }
}

TEST(batch_that_is_refused_sends_no_message)
{
    paths_may_fail = is_direct(false);
    EACH_KIND(allocated)
    {
        uint64_t kept = grant(0, 2000, BOTH), revoked = grant(0, 2000, BOTH);
        struct vbl_range *ranges = scatter(kept, 20, 100);
        ranges[19].handle = revoked;
        client.stopped = true;
        OK(vbl_revoke(server.conn, revoked));
        EXPECT(&server, VBL_REVOKED);
        OK(vbl_remote_writev(client.conn, ranges, 20,
                             BATCH(.token = near, .message = "all", .message_size = 3)));
        SEND(&client, 1, 10);
        client.stopped = false;
        await_done(0, -EBADF);
        CHECK(!memcmp(EXPECT(&server, VBL_REFUSED)->data, &revoked, sizeof revoked));
        RECEIVE(&server, 1, 10);
        CHECK(untouched(ranges[19].remote, ranges[19].remote + 100));
    }
}

/* Far more than a path holds, so that it is still under way. */
static const struct vbl_range *endless(uint64_t handle, size_t *count)
{
    struct vbl_range *ranges = scatter(handle, *count = 20000, 1);
    for (size_t i = 0; i < *count; i++)
        ranges[i] = (struct vbl_range){near_region, near, ROOM, handle, 0};
    return ranges;
}

TEST_ON(ON_TCP, batch_of_a_connection_that_times_out_does_not_pass_for_stopped)
{
    size_t count;
    connect_with(OPTIONS(.linger_ms = 100), NULL);
    open_regions(false);
    const struct vbl_range *ranges = endless(grant(0, ROOM, BOTH), &count);
    server.stopped = true;
    OK(vbl_remote_writev(client.conn, ranges, count, BATCH(.token = near, .timeout_ms = 600000)));
    vbl_close(client.conn);
    await_done(0, -ECONNRESET);
    CLOSED(&client, -ETIMEDOUT);
}

TEST(batch_touches_nothing_after_a_cancel_or_a_deadline)
{
    paths_may_fail = in_lab && is_direct(false);
    for (int way = 0; way < 8; way++) {
        bool writing = way & 1, by_deadline = way & 2;
        size_t count;
        set_up(way & 4);
        note("way %d", way);
        uint64_t handle = grant(0, ROOM, BOTH);
        const struct vbl_range *ranges = endless(handle, &count);
        OK((writing ? vbl_remote_writev
                    : vbl_remote_readv)(client.conn, ranges, count,
                                        BATCH(.token = near, .timeout_ms = by_deadline ? 2 : 0,
                                              .message = "all", .message_size = 3)));
        SEND(&client, 1, 10);
        pump(0);
        if (!by_deadline)
            OK(vbl_remote_cancel(client.conn, near));
        need_no_stall_of(500);
        await_done(0, by_deadline ? -ETIMEDOUT : -ECANCELED);
        end_hurry();
        memset(near, 0, ROOM);
        memset(far, CANARY, ROOM);
        FAILS(vbl_remote_cancel(client.conn, near), ENOENT);
        RECEIVE(&server, 1, 10);
        exchange(10);
        CHECK(untouched(0, ROOM) && !near[0] && !memcmp(near, near + 1, ROOM - 1));
        OK(move(false, handle, 0, 0, 100));
        await_done(0, 0);
        CHECK(!memcmp(near, far, 100));
    }
}

TEST_ON(ON_TCP, batch_that_is_cancelled_frees_its_message)
{
    set_up(false);
    const struct vbl_range *ranges = scatter(grant(0, ROOM, BOTH), 2, 10);
    server.stopped = true;
    SEND(&client, 1, 10);
    int64_t before = heap_bytes();
    for (int i = 0; i < 300; i++) {
        OK(vbl_remote_readv(client.conn, ranges, 2,
                            BATCH(.token = near, .message = far, .message_size = 100 * KIB)));
        if (i % 2)
            SEND(&client, 1, 10);
        OK(vbl_remote_cancel(client.conn, near));
        await_done(0, -ECANCELED);
    }
    AT_MOST(heap_bytes() - before, 10 * MIB); /* The loop keeps some blocks for reuse. */
    server.stopped = false;
    for (int i = 0; i <= 150; i++)
        RECEIVE(&server, 1, 10);
    QUIET(&server);
}

TEST_ON(ON_TCP, batch_is_cancelled_without_its_owner)
{
    for (int writing = 0; writing < 2; writing++) {
        size_t count;
        set_up(false);
        uint64_t handle = grant(0, ROOM, BOTH);
        const struct vbl_range *ranges = endless(handle, &count);
        server.stopped = true;
        OK(move(false, handle, 1, 0, writing ? 0 : 1));
        if (writing) {
            server.stopped = false;
            await_done(1, 0);
            server.stopped = true;
        }
        OK(move_all(writing, ranges, count));
        OK(vbl_remote_cancel(client.conn, near));
        await_done(0, writing ? -EINPROGRESS : -ECANCELED);
        memset(near + 2, '!', ROOM - 2);
        server.stopped = false;
        if (!writing)
            await_done(1, 0);
        exchange(10);
        /* What had left of the write lands as it was then. */
        for (size_t i = 2; i < ROOM; i++)
            CHECK(near[i] == '!' && (far[i] == CANARY || far[i] == bytes(1, ROOM)[i]));
    }
}

TEST_ON(ON_TCP, resume_repeats_only_what_a_batch_had_left)
{
    enum { RANGES = 24, SIZE = MIB };
    proxy.records = true;
    connect_through_proxy(NULL, NULL);
    open_regions(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    struct vbl_range *ranges = scatter(handle, RANGES, 1);
    for (size_t i = 0; i < RANGES; i++)
        ranges[i] =
            (struct vbl_range){near_region, near + i % 3 * SIZE, SIZE, handle, (2 - i % 3) * SIZE};
    memcpy(far, bytes(2, ROOM), ROOM);
    proxy.until_reset = (RANGES - 2) * (size_t)SIZE;
    OK(move_all(false, ranges, RANGES));
    await_done(0, 0);
    CHECK(all_match(ranges, RANGES));
    EQUAL(proxy.resets, 1);
    /* The reset takes what the kernel had not handed over. */
    AT_MOST(proxy.tape[1][DOWN].size, (RANGES - 8) * (size_t)SIZE);
}
