/* Floods, shallow queues, and readers that stop. */
#include "rig.h"

#define SHALLOW OPTIONS(.rdma_send_depth = 2, .rdma_recv_depth = 2, .rdma_rnr_retries = VBL_OFF)

static size_t flooded[2];

static size_t flood_size(size_t index)
{
    return index % 7 ? index % 100 : 20000;
}

static bool check_flood(struct end *end, struct vbl_event *event)
{
    if (event->type != VBL_MESSAGE)
        return ignore_writable(end, event);
    size_t index = flooded[end == &server]++;
    check_bytes(event, index, flood_size(index));
    return true;
}

static void flood_both_ways(const struct vbl_options *options, size_t count)
{
    connect_with(options, options);
    client.handler = server.handler = check_flood;
    for (size_t i = 0; i < 2 * count; i++)
        UNTIL(vbl_send(i % 2 ? server.conn : client.conn, bytes(i / 2, 20000), flood_size(i / 2),
                       0) == 0);
    UNTIL(flooded[0] == count && flooded[1] == count);
    hang_up();
}

TEST(queues_survive_a_two_way_flood)
{
    flood_both_ways(OPTIONS(.rdma_rnr_retries = VBL_OFF), SCALED(100000, 3000));
}

TEST_ON(ON_VERBS, queues_of_depth_2_survive_a_two_way_flood)
{
    flood_both_ways(SHALLOW, SCALED(20000, 1000));
}

TEST_ON(ON_VERBS, queues_of_depth_2_wait_for_a_stopped_receiver)
{
    connect_with(SHALLOW, SHALLOW);
    server.stopped = true;
    for (size_t i = 0; i < 200; i++)
        SEND(&client, i, 3000);
    run_for(1000);
    QUIET(&client);
    UNTIL(counters_of(client.conn).credit_stalls > 0);
    server.stopped = false;
    for (size_t i = 0; i < 200; i++)
        RECEIVE(&server, i, 3000);
}

static void hold_flat(bool paused)
{
    const size_t limit = SCALED(4 * MIB, 512 * KIB), size = 10000;
    struct vbl_options *options = in_lab ? OPTIONS(.window = limit, .send_queue = limit) : NULL;
    connect_with(options, options);
    exchange(size);
    client.handler = ignore_writable;
    server.stopped = !paused;
    if (paused)
        OK(vbl_pause(server.conn, NULL));
    int64_t empty = heap_bytes();
    size_t sent = send_until_full(&client, size);
    int64_t full = heap_bytes();
    AT_MOST(sent * size, (1 + paused) * (limit + size));
    AT_MOST(full - empty, 3 * limit + MIB);

    for (int i = 0; i < SCALED(100000, 5000); i++) {
        EQUAL(vbl_send(client.conn, bytes(sent, size), size, 0), -EAGAIN);
        pump(0);
    }
    AT_MOST(heap_bytes() - full, 0);
    server.stopped = false;
    vbl_unpause(server.conn);
    for (size_t i = 0; i < sent; i++)
        RECEIVE(&server, i, size);
}

TEST(memory_stays_flat_behind_a_stopped_reader)
{
    hold_flat(false);
}

TEST(memory_stays_flat_behind_a_paused_reader)
{
    hold_flat(true);
}

/* With default depths, 33 queue pairs are more than one completion queue has room for. */
TEST(queues_serve_many_connections_at_once)
{
    const size_t count = target.path == VBL_RDMA ? 40 : 200;
    vbl_conn *conns[200];
    limit_descriptors(0, 0);
    listen_with(NULL);
    server.handler = echo;
    for (size_t i = 0; i < count; i++) {
        dial_with(OPTIONS(.user = &conns[i]));
        await_connected(target.path);
        conns[i] = client.conn;
    }
    for (size_t round = 0; round < 2; round++) {
        for (size_t i = 0; i < count; i++)
            OK(vbl_send(conns[i], bytes(i, 40000), 40000, 0));
        for (size_t i = 0; i < count; i++) {
            struct vbl_event *reply = EXPECT(&client, VBL_MESSAGE);
            check_bytes(reply, (size_t)((vbl_conn **)reply->user - conns), 40000);
        }
        run_for(200); /* so that the second round finds them idle */
    }
    UNTIL(totals_of(&server).queue_pairs == (target.path == VBL_RDMA ? count : 0));
}
