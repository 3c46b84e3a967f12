/* Idle connections cost a wait nothing, and a storm of new ones holds nobody up. */
#include "rig.h"

#include <sys/epoll.h>

#define MOST 600
#define ON_NAMED (ON_TCP | ON_SHM | ON_NAMED_RDMA)

static vbl_conn *conns[MOST];
static size_t connected, echoed;

/* The client's handler, for the connections in `conns`. */
static bool tally(struct end *end, struct vbl_event *event)
{
    (void)end;
    if (!event->user)
        return false;
    if (event->type == VBL_CLOSED)
        fail("connection %td got %s", (vbl_conn **)event->user - conns, describe(event));
    connected += event->type == VBL_CONNECTED;
    echoed += event->type == VBL_MESSAGE;
    return true;
}

static void dial_range(size_t from, size_t to, struct vbl_options options)
{
    vbl_conn *established = client.conn;
    client.handler = tally;
    options.timeout_ms = 60000;
    for (size_t i = from; i < to; i++) {
        options.user = &conns[i];
        dial_with(&options);
        conns[i] = client.conn;
    }
    client.conn = established;
}

/* One at a time, and each makes a round trip. */
static void add_idle(size_t from, size_t to, const struct vbl_options *options, size_t size)
{
    for (size_t i = from; i < to; i++) {
        size_t before = echoed;
        dial_range(i, i + 1, *options);
        await_path(conns[i], target.path);
        OK(vbl_send(conns[i], bytes(i, size), size, 0));
        UNTIL(echoed > before);
    }
}

static void listen_and_echo(const struct vbl_options *options)
{
    limit_descriptors(0, 0);
    listen_with(options);
    server.handler = echo;
}

static int count_wake_ups(int ms)
{
    int count = 0;
    for (int64_t end = now_ms() + ms; now_ms() < end;) {
        if (readable(vbl_loop_fd(client.loop), 1)) {
            turn(&client, 0);
            count++;
        }
        if (readable(vbl_loop_fd(server.loop), 0)) {
            turn(&server, 0);
            count++;
        }
    }
    return count;
}

/* Both deadlines are looked at eight times in their span. RDMA keeps one watch for each peer. */
TEST_ON(ON_NAMED, scale_idle_connections_leave_both_loops_asleep)
{
    const struct vbl_options *options = OPTIONS(.ack_deadline_ms = 4000, .liveness_ms = 3000);
    listen_and_echo(options);
    add_idle(0, SCALED(200, 20), options, 64);
    UNTIL(count_wake_ups(520) <= (target.path == VBL_RDMA ? 12 : 0));
    size_t before = echoed;
    OK(vbl_send(conns[0], "still there", 11, 0));
    UNTIL(echoed > before);
}

/* The first batch fills the loops' caches. */
TEST_ON(ON_NAMED &UNKEYED, scale_idle_connections_give_their_buffers_back)
{
    const size_t batch = SCALED(100, 5), size = SCALED(100000, 20000);
    listen_and_echo(NULL);
    add_idle(0, batch, OPTIONS(), size);
    QUIET(&client);
    int64_t before = heap_bytes();
    add_idle(batch, 2 * batch, OPTIONS(), size);
    UNTIL(heap_bytes() - before <= (int64_t)(2 * batch * 32 * KIB));
}

/* ---- Storms ---- */

static void connect_to_echo(void)
{
    listen_and_echo(NULL);
    dial_with(NULL);
    await_connected(target.path);
}

/* Both loops run in turn, so how many dials pass a round trip does not depend on the machine's
 * load. None is refused, and the first are done long before the last. */
TEST(scale_storm_is_served_in_order_while_others_flow)
{
    const size_t count = target.path == VBL_RDMA ? 24 : MOST;
    size_t round_trips = 0;
    connect_to_echo();
    int before = open_descriptors();
    dial_range(0, count, *OPTIONS());
    exchange(100);
    /* A round trip through a device takes as many turns as the device is slow. */
    if (target.path != VBL_RDMA)
        AT_MOST(open_descriptors() - before, count);
    for (; connected < count; round_trips++) {
        CHECK(info_of(conns[0]).path || !info_of(conns[count - 1]).path);
        exchange(100);
    }
    CHECK(round_trips >= count / 200 + 1);
    for (size_t i = 0; i < count; i++)
        OK(vbl_send(conns[i], "hello", 5, 0));
    UNTIL(echoed == count);
}

TEST(scale_busy_connection_does_not_keep_newcomers_out)
{
    const size_t count = SCALED(20, 4);
    connect_to_echo();
    client.batch = server.batch = 1;
    for (int i = 0; i < 16; i++)
        SEND(&client, 1, 100);
    dial_range(0, count, *OPTIONS());
    for (int64_t deadline = patience(); connected < count;) {
        CHECK(now_ms() < deadline);
        exchange(100);
    }
}

/* Strangers raise no event, so a wait can return none with work left. Only the last says enough to
 * be dropped, which would itself make an edge. */
TEST_ON(ON_TCP, scale_storm_reaches_edge_triggered_epoll)
{
    int strangers[MOST];
    listen_and_echo(OPTIONS(.max_pending = MOST, .timeout_ms = 600000));
    int before = open_descriptors();
    for (size_t i = 0; i < COUNT(strangers); i++)
        strangers[i] = plain_dial(listener_info().port);
    UNTIL(open_descriptors() >= before + 2 * MOST);
    QUIET(&server);
    for (size_t i = 0; i < COUNT(strangers); i++)
        plain_send(strangers[i], "GET / HTTP/1.0\r\n\r\n", i + 1 < MOST ? 1 : 18);
    int poller = epoll_create1(0);
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    EQUAL(epoll_ctl(poller, EPOLL_CTL_ADD, vbl_loop_fd(server.loop), &ready), 0);
    while (totals_of(&server).handshake_errors == 0) {
        EQUAL(TEMP_FAILURE_RETRY(epoll_wait(poller, &ready, 1, 20000)), 1);
        EQUAL(turn(&server, 0), 0);
    }
}
