/* Memory goes back to the system after a burst. */
#include "rig.h"

static void need_plain_malloc(void)
{
#ifdef __SANITIZE_ADDRESS__
    skip("AddressSanitizer holds on to what is freed");
#endif
}

static size_t ended;

static bool count_ends(struct end *end, struct vbl_event *event)
{
    (void)end;
    if (event->type == VBL_REQUEST)
        OK(vbl_accept(event->conn, NULL, 0));
    if (event->type == VBL_CLOSED) {
        EQUAL(event->status, 0);
        vbl_close(event->conn);
        ended++;
    }
    return true;
}

TEST_ON(ONCE, memory_returns_after_a_burst_of_connections)
{
    enum { CONNS = 400 };
    static vbl_conn *conns[CONNS];
    need_plain_malloc();
    connect_with(NULL, NULL);
    vbl_conn *survivor = client.conn;
    bytes(0, 100 * KIB);
    client.handler = server.handler = count_ends;
    int64_t before = private_bytes();
    for (size_t i = 0; i < CONNS; i++) {
        dial_with(NULL);
        OK(vbl_send(conns[i] = client.conn, bytes(0, 100 * KIB), 100 * KIB, 0));
    }
    CHECK(private_bytes() > before + 30 * (int64_t)MIB);
    void *above = malloc(100 * KIB); /* free() gives back only the top of the heap */
    for (size_t i = 0; i < CONNS; i++)
        vbl_close(conns[i]);
    UNTIL(ended == 2 * (size_t)CONNS);
    UNTIL(private_bytes() < before + 3 * (int64_t)MIB);
    free(above);
    client.handler = server.handler = NULL;
    client.conn = survivor;
    exchange(100);
}

TEST_ON(ON_SHM, memory_of_an_idle_ring_returns)
{
    connect_with(NULL, NULL);
    int64_t before = shared_bytes();
    for (int burst = 0; burst < 2; burst++) {
        for (int i = 0; i < 12; i++)
            exchange(500 * KIB);
        CHECK(shared_bytes() > before + (int64_t)MIB);
        UNTIL(shared_bytes() < before + 200 * (int64_t)KIB);
    }
}

/* Each round leaves the unread records at another place in the ring, or across its end. */
TEST_ON(ON_SHM &UNKEYED, memory_of_a_ring_keeps_what_is_unread)
{
    connect_with(NULL, NULL);
    for (size_t round = 0; round < 3; round++) {
        server.stopped = true;
        for (size_t i = 0; i < 15; i++)
            SEND(&client, round + i, 60000);
        run_for(1200);
        server.stopped = false;
        for (size_t i = 0; i < 15; i++)
            RECEIVE(&server, round + i, 60000);
    }
}

static bool pins_at_most(size_t size)
{
    return totals_of(&client).pinned_bytes <= size && totals_of(&server).pinned_bytes <= size;
}

static bool echo_and_count_ends(struct end *end, struct vbl_event *event)
{
    return event->type == VBL_CLOSED ? count_ends(end, event) : echo(end, event);
}

/* Those that stay have their buffers in every part of the pool, and say nothing meanwhile. */
TEST_ON((ON_RDMA | ON_XRC) & UNKEYED, memory_that_a_burst_of_connections_pinned_returns)
{
    static vbl_conn *conns[1200]; /* more than one SRQ takes */
    const size_t count = is_simulated() ? COUNT(conns) : 120, stay_every = count / 6;
    listen_with(NULL);
    server.handler = echo_and_count_ends;
    for (size_t i = 0; i < count; i++) {
        dial_with(NULL);
        await_connected(VBL_RDMA);
        exchange(100);
        conns[i] = client.conn;
    }
    CHECK(!pins_at_most(count * 24 * KIB));
    client.handler = count_ends;
    for (size_t i = 0; i < count; i++)
        if ((i + 1) % stay_every)
            vbl_close(conns[i]);
    UNTIL(ended == 2 * (count - 6));
    UNTIL(pins_at_most(2 * MIB));
    client.handler = NULL;
    for (size_t i = stay_every - 1; i < count; i += stay_every) {
        client.conn = conns[i];
        exchange(100000);
    }
}

TEST_ON(ON_VERBS &UNKEYED, memory_that_a_burst_of_messages_pinned_returns)
{
    vbl_conn *conns[8];
    listen_with(NULL);
    server.handler = echo;
    for (size_t i = 0; i < COUNT(conns); i++) {
        dial_with(NULL);
        await_connected(VBL_RDMA);
        conns[i] = client.conn;
    }
    for (int burst = 0; burst < 2; burst++) {
        for (size_t i = 0; i < 20 * COUNT(conns); i++)
            OK(vbl_send(conns[i % COUNT(conns)], bytes(1, 40000), 40000, 0));
        bool grew = false;
        for (size_t i = 0; i < 20 * COUNT(conns); i++) {
            RECEIVE(&client, 1, 40000);
            grew |= !pins_at_most(2 * MIB);
        }
        CHECK(grew);
        UNTIL(pins_at_most(2 * MIB));
    }
}
