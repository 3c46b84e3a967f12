/* One receive queue for all of a loop's connections on a device. */
#include "rig.h"

TEST_ON(ON_VERBS, srq_is_shared_by_a_loops_connections)
{
    if (!in_lab)
        skip("the device may have no SRQ");
    listen_with(NULL);
    for (int i = 0; i < 3; i++) {
        dial_with(NULL);
        establish();
        exchange(30000);
    }
    EQUAL(kernel_shared_queues(), !is_simulated() || device_has("srq") ? 2 : 0);
    finish_both();
    UNTIL(kernel_shared_queues() == 0);
}

/* Each abort may cut a SEND short, whose receive is then lost to the queue that the other uses. */
TEST_ON(ON_NAMED_RDMA, srq_keeps_its_promises_while_others_abort)
{
    const struct vbl_options *strict = OPTIONS(.resume_ms = VBL_OFF, .rdma_rnr_retries = VBL_OFF);
    connect_with(strict, strict);
    vbl_conn *lasting[] = {client.conn, server.conn};
    for (int i = 0; i < (is_simulated() ? 200 : 6); i++) {
        dial_with(strict);
        establish();
        SEND(&client, 1, 200000);
        vbl_abort(server.conn);
        CLOSED(&server, -ECANCELED);
        CLOSED(&client, -ECONNRESET);
        vbl_close(client.conn);
    }
    client.conn = lasting[0];
    server.conn = lasting[1];
    SEND(&client, 1, MIB);
    RECEIVE(&server, 1, MIB);
    AT_MOST(totals_of(&server).pinned_bytes, 4 * MIB);
    exchange(MIB); /* This pins blocks of the server's replay log too. */
}

TEST_ON(ON_RDMA | ON_XRC, srq_storm_pins_at_most_32_kib_a_connection)
{
    const struct vbl_options *patient = OPTIONS(.timeout_ms = 60000);
    const size_t count = 1100; /* more than one SRQ takes */
    if (!is_simulated())
        skip("so many connections take too long here");
    listen_with(patient);
    server.handler = echo;
    for (size_t i = 0; i < count; i++) {
        dial_with(patient);
        EXPECT(&client, VBL_CONNECTED);
        exchange(100);
    }
    EQUAL(kernel_shared_queues(), device_has("srq") ? 4 : 0);
    AT_MOST(totals_of(&server).pinned_bytes, count * 32 * KIB);
    AT_MOST(totals_of(&client).pinned_bytes, count * 32 * KIB);
}

/* More of them than the budget has buffers, and no traffic that would use up what they left. */
TEST_ON(ON_RDMA | ON_XRC, srq_keeps_no_buffer_for_a_dial_that_failed)
{
    start(&client, LOOP_OPTIONS(.pinned_budget = 256 * KIB));
    listen_with(NULL);
    server.handler = echo;
    dial_with(NULL);
    await_connected(VBL_RDMA);
    for (int i = 0; i < 40; i++) {
        dial_to(address_of(host, listener_info().port ^ 1), NULL);
        CLOSED(&client, -ECONNREFUSED);
        vbl_close(client.conn);
    }
    dial_with(NULL);
    await_connected(VBL_RDMA);
    exchange(100000);
}

/* Two dials post all but 2 of its 16 buffers, and a newcomer needs 3. */
TEST_ON(ON_RDMA | ON_XRC, srq_without_connections_does_not_hold_the_whole_budget)
{
    start(&client, LOOP_OPTIONS(.pinned_budget = 255 * KIB));
    listen_with(NULL);
    server.handler = echo;
    for (int i = 0; i < 2; i++)
        dial_to(address_of(host, listener_info().port ^ 1), NULL);
    for (int i = 0; i < 2; i++) {
        struct vbl_event *closed = EXPECT(&client, VBL_CLOSED);
        EQUAL(closed->status, -ECONNREFUSED);
        vbl_close(closed->conn);
    }
    dial_with(NULL);
    await_connected(VBL_RDMA);
    exchange(100000);
}
