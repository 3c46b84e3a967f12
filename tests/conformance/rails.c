/* One connection over several paths. On RDMA these need the lab's two devices. */
#include "access.h"
#include "proxy.h"

#define ON_RAILS (ON_TCP | ON_RDMA | ON_OOB | ON_BEST_RDMA)

enum { RANGES = 190, SIZE = 16 << 10 };

static size_t wanted;

static void connect_to_spread(struct vbl_options dialling, const struct vbl_options *listening)
{
    if (target.path == VBL_RDMA && !in_lab)
        skip("it needs the lab's two devices");
    wanted = target.path == VBL_TCP ? 3 : 2;
    dialling.tcp_rails = target.path == VBL_TCP ? 3 : 0;
    dialling.rails = dialling.rails || target.bit == ON_BEST_RDMA ? dialling.rails : VBL_RAILS_MAX;
    listen_at(address_of("0.0.0.0", 0), listening);
    struct vbl_listener_info info = listener_info();
    dial_to(address_of(host, target.bit == ON_RDMA ? info.rdma_port : info.port), &dialling);
    establish();
}

static void await_rails(void)
{
    UNTIL(info_of(client.conn).rail_count == wanted && info_of(server.conn).rail_count == wanted);
    run_for(SCALED(20, 300));
}

static void move_and_check(bool writing, const struct vbl_range *ranges, size_t seed)
{
    memcpy(writing ? near : far, bytes(seed, ROOM), ROOM);
    OK(move_all(writing, ranges, RANGES));
    await_done(0, 0);
    CHECK(all_match(ranges, RANGES) && !memcmp(writing ? near : far, bytes(seed, ROOM), ROOM));
}

TEST_ON(ON_RAILS, rails_each_carry_a_share_of_a_batch)
{
    connect_to_spread(*OPTIONS(), NULL);
    open_regions(false);
    const struct vbl_range *ranges = scatter(grant(0, ROOM, BOTH), RANGES, SIZE);
    await_rails();
    move_and_check(true, ranges, 2);
    move_and_check(false, ranges, 3);

    struct vbl_conn_info info = info_of(client.conn);
    struct vbl_counters counters = counters_of(client.conn);
    uint64_t total = 0;
    for (size_t i = 0; i < wanted; total += info.rails[i++].bytes)
        CHECK(info.rails[i].bytes >= 256 * KIB && *info.rails[i].remote);
    EQUAL(total, 2 * (size_t)RANGES * SIZE);
    SAME_TEXT(info.rails[0].local, info.local);
    CHECK(target.path == VBL_TCP || strcmp(info.rails[0].device, info.rails[1].device) != 0);
    EQUAL(counters.rail_bytes, total - info.rails[0].bytes);
    EQUAL(counters.direct_bytes, is_direct(false) ? total : 0);
    EQUAL(totals_of(&server).extra_rails, wanted - 1);

    vbl_close(client.conn);
    CLOSED(&client, 0);
    EXPECT(&server, VBL_REVOKED);
    CLOSED(&server, 0);
    EQUAL(totals_of(&client).extra_rails + totals_of(&client).rails_lost +
              totals_of(&server).rails_lost,
          0);
}

TEST_ON(ON_RAILS, rails_are_bounded_by_either_end)
{
    for (int by_dialler = 0; by_dialler < 2; by_dialler++) {
        connect_to_spread(*OPTIONS(.rails = by_dialler), OPTIONS(.rails = !by_dialler));
        open_regions(false);
        move_and_check(true, scatter(grant(0, ROOM, BOTH), RANGES, SIZE), 2);
        run_for(SCALED(50, 500));
        EQUAL(info_of(client.conn).rail_count + counters_of(client.conn).rail_bytes, 0);
    }
    vbl_conn *conn;
    FAILS(vbl_dial(client.loop, server.address, OPTIONS(.rails = VBL_RAILS_MAX + 1), &conn),
          EINVAL);
    FAILS(vbl_dial(client.loop, server.address, OPTIONS(.tcp_rails = VBL_OFF), &conn), EINVAL);
}

TEST_ON(ON_BEST_RDMA, rails_are_not_dialled_for_a_little)
{
    connect_to_spread(*OPTIONS(), NULL);
    open_regions(false);
    OK(move(true, grant(0, 100000, BOTH), 0, 0, 100000));
    await_done(0, 0);
    run_for(500);
    EQUAL(totals_of(&client).queue_pairs, 1);
}

static bool check_last_write(struct end *end, struct vbl_event *event)
{
    (void)end;
    CHECK(event->type != VBL_MESSAGE || !memcmp(far, near + MIB, MIB));
    return false;
}

TEST_ON(ON_RAILS, rails_keep_the_order_of_writes_reads_and_messages)
{
    connect_to_spread(*OPTIONS(), NULL);
    open_regions(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    await_rails();
    server.handler = check_last_write;
    for (size_t round = 0; round < SCALED(20, 2); round++) {
        memcpy(near, bytes(round, ROOM), ROOM);
        OK(move(true, handle, 0, 0, MIB));
        OK(move(false, handle, 2 * MIB, 0, MIB));
        OK(move(true, handle, MIB, 0, MIB));
        SEND(&client, round, 10);
        await_done(0, 0);
        await_done(2 * MIB, 0);
        await_done(MIB, 0);
        RECEIVE(&server, round, 10);
        CHECK(!memcmp(near, near + 2 * MIB, MIB));
    }
    CHECK(counters_of(client.conn).rail_bytes);
}

TEST_ON(ON_RAILS, rails_take_writes_to_separate_grants_and_keep_those_to_one_place_in_order)
{
    enum { BLOCK = 128 << 10, BLOCKS = ROOM / BLOCK };
    uint64_t handles[BLOCKS];
    connect_to_spread(*OPTIONS(), NULL);
    open_regions(false);
    for (size_t i = BLOCKS; i--;)
        handles[i] = grant(i * BLOCK, BLOCK, BOTH);
    uint64_t whole = grant(0, ROOM, BOTH);
    await_rails();
    for (size_t i = 0; i < BLOCKS; i++)
        OK(move(true, handles[i], i * BLOCK, 0, BLOCK));
    for (size_t i = 0; i < BLOCKS; i++)
        await_done(i * BLOCK, 0);
    CHECK(!memcmp(near, far, ROOM) && counters_of(client.conn).rail_bytes >= ROOM / 4);

    OK(move(true, whole, 1, 0, ROOM - 1));
    OK(move(true, handles[BLOCKS - 1], 0, 0, BLOCK));
    await_done(1, 0);
    await_done(0, 0);
    CHECK(!memcmp(far, near + 1, ROOM - BLOCK) && !memcmp(far + ROOM - BLOCK, near, BLOCK));
}

static bool name_buffer(struct end *end, struct vbl_event *event)
{
    if (event->type == VBL_LARGE)
        OK(vbl_receive_into(end->conn, far, 0));
    return event->type == VBL_LARGE;
}

TEST_ON(ON_RAILS, rails_share_a_large_message)
{
    connect_to_spread(*OPTIONS(), OPTIONS(.large = MIB));
    open_regions(false);
    grant(0, ROOM, BOTH);
    await_rails();
    server.handler = name_buffer;
    for (size_t round = 0; round < 3; round++) {
        memcpy(near, bytes(round, ROOM), ROOM);
        OK(vbl_send(client.conn, near, ROOM, VBL_BORROW));
        RECEIVE(&server, round, ROOM);
        EXPECT(&client, VBL_SENT);
        exchange(10);
    }
    CHECK(counters_of(server.conn).rail_bytes >= MIB);
}

TEST_ON(ON_TCP, rails_hand_on_the_slices_of_one_that_is_lost)
{
    wanted = 3;
    connect_through_proxy(OPTIONS(.tcp_rails = 3), NULL);
    open_regions(false);
    const struct vbl_range *ranges = scatter(grant(0, ROOM, BOTH), RANGES, SIZE);
    for (size_t round = 0; round < 4; round++) {
        await_rails();
        proxy.only_newest = true;
        proxy.until_reset = MIB / 2 + round * 100000;
        move_and_check(round % 2, ranges, round);
        UNTIL(counters_of(client.conn).rails_lost == round + 1);
    }
    EQUAL(info_of(client.conn).epoch, 1);

    await_rails();
    proxy.only_newest = false;
    proxy.until_reset = MIB;
    move_and_check(true, ranges, 9);
    await_rails();
    EQUAL(info_of(client.conn).epoch, 2);
}
