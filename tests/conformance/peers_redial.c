/* The peer table when dials cross, fail or have to be repeated. */
#include "peers.h"

static void cross_dials(uint64_t seed)
{
    struct end *ends[] = {&client, &server};
    struct peer *peers[] = {&to_b, &to_a};
    open_pair(NULL, NULL);
    /* A dead first address lets the other's dial arrive between two of ours. */
    const char *of_b[] = {dead_address(), node_b.address}, *of_a[] = {of_b[0], node_a.address};
    size_t skip_b = next_random(&seed) % 4 != 0, skip_a = next_random(&seed) % 4 != 0;
    OK(vbl_peer_set_addresses(to_b.handle, of_b + skip_b, 2 - skip_b));
    OK(vbl_peer_set_addresses(to_a.handle, of_a + skip_a, 2 - skip_a));
    client.batch = (int)(next_random(&seed) % 3);
    server.batch = (int)(next_random(&seed) % 3);

    uint64_t stickiness = 1 + next_random(&seed) % 6;
    for (size_t step = 0, side = next_random(&seed) % 2; step < 60; step++) {
        if (next_random(&seed) % stickiness == 0)
            side = !side;
        if (next_random(&seed) % 3 == 0)
            OK(try_next(peers[side]));
        else if (readable(vbl_loop_fd(ends[side]->loop), SCALED(0, 2)))
            turn(ends[side], 0);
    }
    converse(&to_b, &to_a);
    UNTIL(totals_of(&client).connections == 1 && totals_of(&server).connections == 1);
    converse(&to_b, &to_a);
    if (to_a.downs || to_b.downs)
        fail("a peer went down: %s / %s", to_a.why, to_b.why);
    CHECK(!client.first && !server.first);
    finish_both();
}

TEST(peers_simultaneous_dials_settle_on_one_connection)
{
    const char *chosen = getenv("SEED");
    uint64_t first = chosen ? strtoull(chosen, NULL, 10) : 1;
    for (uint64_t seed = first; seed < first + (chosen ? 1 : SCALED(150, 12)); seed++) {
        note("SEED=%llu", (unsigned long long)seed);
        cross_dials(seed);
    }
}

/* Whichever id wins a tie, the end that cannot reach the other must take the other's dial. */
TEST(peers_meet_when_only_one_can_reach_the_other)
{
    for (int i = 0; i < 2; i++) {
        struct peer *blind = i ? &to_a : &to_b, *sighted = i ? &to_b : &to_a;
        open_pair(NULL, NULL);
        ADDRESSES(blind, dead_address());
        ADDRESSES(sighted, i ? node_b.address : node_a.address);
        vbl_peer_dial(blind->handle);
        OK(try_next(sighted));
        converse(blind, sighted);
        EQUAL(sighted->downs, 0);
        finish_both();
    }
}

TEST(peers_that_are_down_refuse_sends_and_are_redialled)
{
    open_pair(NULL, NULL);
    const char *later = strdupa(dead_address());
    ADDRESSES(&to_b, later);
    OK(vbl_peer_send(to_b.handle, bytes(0, 1000), 1000, 0));
    await_down(&to_b);
    EQUAL(to_b.status, -ECONNREFUSED);
    CHECK(to_b.lost >= 1000 && to_b.lost <= 1004);
    FAILS(try_next(&to_b), EHOSTDOWN);
    uint64_t failures = totals_of(&client).handshake_errors;
    UNTIL(totals_of(&client).handshake_errors > failures + 2);

    listen_node(&node_b, later);
    converse(&to_b, &to_a);
    EQUAL(to_b.downs, 1);
}

/* Turns down `count` dials, and gives the time from each refusal to the next dial. */
static void time_redials(int backoff_ms, int max_backoff_ms, int64_t *gaps, size_t count)
{
    open_node(&node_a, &client, "a",
              TABLE(.backoff_ms = backoff_ms, .max_backoff_ms = max_backoff_ms));
    listen_with(OPTIONS(.node = "b"));
    add_peer(&node_a, &to_b, "b");
    ADDRESSES(&to_b, server.address);
    vbl_peer_dial(to_b.handle);
    vbl_conn *request = EXPECT(&server, VBL_REQUEST)->conn;
    for (size_t i = 0; i < count; i++) {
        int64_t refused = now_ms();
        OK(vbl_reject(request, NULL, 0));
        CLOSED(&server, -ECANCELED);
        request = EXPECT(&server, VBL_REQUEST)->conn;
        gaps[i] = now_ms() - refused;
    }
    EQUAL(to_b.downs, 1);
    finish_both();
}

/* A slow machine only lengthens and scatters the gaps, which none of this minds. */
TEST_ON(ONCE, peers_redial_with_jittered_back_off)
{
    int64_t gaps[24], least = INT64_MAX, most = 0;
    time_redials(10, 60000, gaps, 6);
    CHECK(gaps[5] >= 80);

    /* Doubling for ever, this would take days. */
    time_redials(40, 40, gaps, COUNT(gaps));
    for (size_t i = 0; i < COUNT(gaps); i++) {
        least = gaps[i] < least ? gaps[i] : least;
        most = gaps[i] > most ? gaps[i] : most;
    }
    CHECK(least >= 10 && most - least >= 5);
}

TEST(peers_go_up_and_down_by_turns)
{
    join_pair(NULL);
    ADDRESSES(&to_a, node_a.address);
    for (int round = 1; round <= SCALED(20, 4); round++) {
        note("round %d", round);
        vbl_abort(round % 2 ? to_a.conn : to_b.conn);
        UNTIL(to_a.ups > round && to_b.ups > round);
        converse(&to_b, &to_a);
        CHECK(to_a.downs == round && to_b.downs == round);
        EQUAL(round % 2 ? to_a.status : to_b.status, -ECANCELED);
    }
    QUIET(&client);
    QUIET(&server);
}

TEST(peers_down_counts_what_was_not_acknowledged)
{
    join_pair(NULL);
    UNTIL(vbl_queued(to_b.conn) == 0);
    OK(vbl_peer_send(to_b.handle, bytes(0, 1000), 1000, 0));
    finish(&server);
    await_down(&to_b);
    EQUAL(to_b.status, -ECONNRESET);
    EQUAL(to_b.lost, 1004);
}

TEST(peers_that_restart_are_found_again)
{
    const char *address = strdupa(dead_address());
    open_pair(NULL, NULL);
    listen_node(&node_b, address);
    ADDRESSES(&to_b, address);
    OK(try_next(&to_b));
    converse(&to_b, &to_a);
    for (int round = 1; round <= 3; round++) {
        finish(&server);
        await_down(&to_b);
        to_b.sent = to_b.received = 0;
        open_node(&node_b, &server, "b", NULL);
        add_peer(&node_b, &to_a, "a");
        /* An RDMA port is free only once the device has let go of its connections. */
        UNTIL(vbl_peers_listen(node_b.table, address, NULL) == 0);
        converse(&to_b, &to_a);
        EQUAL(to_b.downs, round);
    }
}

/* The old process is frozen, so nothing tells the survivor that its connection is dead. */
TEST(peers_that_restart_unnoticed_replace_their_connection)
{
    for (int way = 0; way < 4; way++) {
        bool a_restarts = way & 1, a_dialled = way & 2;
        note("%s restarts, %s had dialled", a_restarts ? "a" : "b", a_dialled ? "a" : "b");
        struct end *end = a_restarts ? &client : &server;
        struct node *node = a_restarts ? &node_a : &node_b, *other = a_restarts ? &node_b : &node_a;
        struct peer *outward = a_restarts ? &to_b : &to_a, *inward = a_restarts ? &to_a : &to_b;
        open_pair(NULL, NULL);
        ADDRESSES(a_dialled ? &to_b : &to_a, a_dialled ? node_b.address : node_a.address);
        vbl_peer_dial(a_dialled ? to_b.handle : to_a.handle);
        converse(&to_b, &to_a);

        vbl_loop *frozen = end->loop;
        end->loop = NULL;
        open_node(node, end, node->id, NULL);
        add_peer(node, outward, other->id);
        ADDRESSES(outward, other->address);
        inward->sent = inward->received = 0;
        OK(try_next(outward));
        UNTIL(inward->ups == 2);
        converse(outward, inward);
        EQUAL(inward->downs, 1);
        vbl_loop_close(frozen);
        converse(outward, inward);
        finish_both();
    }
}

TEST(peers_addresses_can_change_at_any_time)
{
    open_pair(NULL, NULL);
    vbl_peer_dial(to_b.handle);
    await_down(&to_b);
    ADDRESSES(&to_b, dead_address(), dead_address(), dead_address());
    pump(5);
    ADDRESSES(&to_b, node_b.address);
    converse(&to_b, &to_a);

    struct node moved;
    struct peer from_moved;
    open_node(&moved, &server, "b", NULL);
    listen_node(&moved, NULL);
    add_peer(&moved, &from_moved, "a");
    ADDRESSES(&to_b, moved.address);
    QUIET(&client);
    converse(&to_b, &to_a);
    EQUAL(to_b.ups, 1);

    to_b.sent = to_b.received = 0;
    vbl_abort(to_a.conn);
    UNTIL(to_b.ups == 2);
    converse(&to_b, &from_moved);
    EQUAL(to_a.ups, 1);
}

TEST(peers_addresses_can_change_during_a_dial)
{
    open_pair(NULL, NULL);
    ADDRESSES(&to_b, dead_address(), dead_address(), dead_address());
    OK(try_next(&to_b));
    ADDRESSES(&to_b, node_b.address);
    converse(&to_b, &to_a);
    EQUAL(to_b.downs, 0);
}

/* No dial to the silent ones can end within the test, so nothing here can have waited for one. */
TEST(peers_that_are_dead_do_not_hold_up_the_others)
{
    static struct peer silent[12], refusing[4];
    vbl_loop *frozen;
    vbl_listener *listener;
    struct vbl_listener_info info = VBL_INIT(info);
    struct vbl_options options = for_target(NULL);
    OK(vbl_loop_open(&frozen, NULL));
    OK(vbl_listen(frozen, fresh_address(), &options, &listener));
    OK(vbl_listener_info(listener, &info));

    open_pair(TABLE(.connection = OPTIONS(.timeout_ms = 600000, .send_queue = 64 * KIB)), NULL);
    for (size_t i = 0; i < COUNT(silent); i++) {
        add_peer(&node_a, &silent[i], text("silent %zu", i));
        ADDRESSES(&silent[i], info.address);
        while (try_next(&silent[i]) == 0)
            AT_MOST(silent[i].sent, 100);
    }
    for (size_t i = 0; i < COUNT(refusing); i++) {
        add_peer(&node_a, &refusing[i], text("refusing %zu", i));
        ADDRESSES(&refusing[i], dead_address());
        OK(try_next(&refusing[i]));
    }
    ADDRESSES(&to_b, node_b.address);
    UNTIL(try_next(&to_b) == 0 && to_b.sent == 200);
    converse(&to_b, &to_a);
    for (size_t i = 0; i < COUNT(silent); i++)
        EQUAL(silent[i].ups + silent[i].downs, 0);
    finish(&client);
    vbl_loop_close(frozen);
}
