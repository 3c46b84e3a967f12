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
