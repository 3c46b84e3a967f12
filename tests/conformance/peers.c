/* The peer table: entries, sending, and who is let in. */
#include "peers.h"

TEST_ON(ONCE, peers_table_checks_its_arguments)
{
    vbl_peers *table;
    vbl_peer *peer;
    char longest[VBL_NODE_MAX + 2] = {0};
    const char *many[17];
    open_node(&node_a, &client, "a", NULL);
    FAILS(vbl_peers_open(client.loop, NULL, &table), EINVAL);
    FAILS(vbl_peers_open(client.loop, TABLE(.connection = OPTIONS()), &table), EINVAL);
    FAILS(vbl_peers_listen(node_a.table, "pigeon://x", NULL), EINVAL);
    OK(vbl_peers_listen(node_a.table, fresh_address(), NULL));

    CHECK(!vbl_peer_find(node_a.table, "b"));
    add_peer(&node_a, &to_b, "b");
    CHECK(vbl_peer_find(node_a.table, "b") == to_b.handle && !vbl_peer_find(node_a.table, "bb"));
    FAILS(vbl_peer_add(node_a.table, "b", NULL, &peer), EEXIST);
    FAILS(vbl_peer_add(node_a.table, "", NULL, &peer), EINVAL);
    FAILS(vbl_peer_add(node_a.table, memset(longest, 'x', VBL_NODE_MAX + 1), NULL, &peer), EINVAL);
    OK(vbl_peer_add(node_a.table, longest + 1, NULL, &peer));

    for (size_t i = 0; i < COUNT(many); i++)
        many[i] = node_a.address;
    listen_node(&node_a, NULL);
    OK(vbl_peer_set_addresses(to_b.handle, many, 16));
    FAILS(vbl_peer_set_addresses(to_b.handle, many, 17), EINVAL);
    FAILS(vbl_peer_set_addresses(to_b.handle, (const char *[]){"pigeon://x"}, 1), EINVAL);
    FAILS(vbl_peer_send(to_b.handle, "x", 1, VBL_BORROW), EINVAL);

    remove_peer(&to_b);
    CHECK(!vbl_peer_find(node_a.table, "b"));
    add_peer(&node_a, &to_b, "b");
}

TEST(peers_are_dialled_on_demand)
{
    open_pair(NULL, NULL);
    ADDRESSES(&to_b, node_b.address);
    ADDRESSES(&to_a, node_a.address);
    QUIET(&client);
    EQUAL(totals_of(&client).connections + totals_of(&server).connections, 0);
    CHECK(!vbl_peer_conn(to_b.handle) && !to_b.ups && !to_b.downs);

    for (int i = 0; i < 100; i++)
        OK(try_next(&to_b));
    converse(&to_b, &to_a);
    SAME_TEXT(info_of(to_b.conn).peer_node, "b");
    SAME_TEXT(info_of(to_a.conn).peer_node, "a");
    vbl_peer_dial(to_a.handle);
    vbl_peer_dial(to_b.handle);
    QUIET(&client);
    QUIET(&server);
    EQUAL(totals_of(&client).connections, 1);
    CHECK(to_a.ups == 1 && to_b.ups == 1 && !to_a.downs && !to_b.downs);
}

TEST(peers_queue_is_bounded_and_keeps_order)
{
    open_pair(TABLE(.connection = OPTIONS(.send_queue = 64 * KIB, .max_message = 8 * KIB)), NULL);
    ADDRESSES(&to_b, node_b.address);
    FAILS(vbl_peer_send(to_b.handle, bytes(0, 9 * KIB), 9 * KIB, 0), EMSGSIZE);
    while (try_next(&to_b) == 0)
        AT_MOST(to_b.sent, 100);
    FAILS(try_next(&to_b), EAGAIN);
    CHECK(to_b.sent > 10);
    /* Later sends must not overtake those that waited. */
    UNTIL(try_next(&to_b) == 0 && to_b.sent == 200);
    converse(&to_b, &to_a);
}

TEST(peers_connection_takes_the_usual_calls)
{
    join_pair(NULL);
    to_a.unnumbered = true;
    OK(vbl_pause(to_a.conn, NULL));
    OK(vbl_send(to_b.conn, bytes(1, 100000), 100000, VBL_BORROW));
    QUIET(&server);
    vbl_unpause(to_a.conn);
    RECEIVE(&server, 1, 100000);
    CHECK(EXPECT(&client, VBL_SENT)->user == &to_b);
    OK(vbl_shutdown(to_b.conn));
    CHECK(EXPECT(&server, VBL_EOF)->user == &to_a);
}

TEST(peers_addresses_are_tried_in_turn)
{
    struct node impostor, spare;
    struct peer from_impostor, from_spare;
    open_pair(NULL, NULL);
    open_node(&impostor, &server, "c", NULL);
    open_node(&spare, &server, "b", NULL);
    listen_node(&impostor, NULL);
    listen_node(&spare, NULL);
    add_peer(&impostor, &from_impostor, "a");
    add_peer(&spare, &from_spare, "a");
    ADDRESSES(&to_b, dead_address(), impostor.address, node_b.address, spare.address);
    for (int i = 0; i < 10; i++)
        OK(try_next(&to_b));
    converse(&to_b, &to_a);
    QUIET(&server);
    EQUAL(to_b.downs + from_impostor.ups + from_spare.ups, 0);
}

TEST(peers_with_the_wrong_id_stay_down)
{
    struct peer to_c;
    open_pair(NULL, NULL);
    add_peer(&node_a, &to_c, "c");
    ADDRESSES(&to_c, node_b.address);
    OK(try_next(&to_c));
    await_down(&to_c);
    EQUAL(to_c.status, -ESTALE);
    MENTIONS(to_c.why, "'b'");
    QUIET(&server);
    EQUAL(to_a.ups + to_c.ups + totals_of(&server).messages_received, 0);
}

TEST(peers_versions_must_overlap)
{
    static const struct {
        uint32_t a[2], b[2];
        bool overlap;
    } cases[] = {
        {{1, 3}, {3, 5}, true},  {{3, 5}, {1, 3}, true},  {{1, 9}, {4, 4}, true},
        {{1, 2}, {3, 5}, false}, {{3, 5}, {1, 2}, false},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        open_pair(TABLE(.oldest_version = cases[i].a[0], .version = cases[i].a[1]),
                  TABLE(.oldest_version = cases[i].b[0], .version = cases[i].b[1]));
        ADDRESSES(&to_b, node_b.address);
        OK(try_next(&to_b));
        if (cases[i].overlap) {
            converse(&to_b, &to_a);
        } else {
            await_down(&to_b);
            EQUAL(to_b.status, -EPROTO);
            MENTIONS(to_b.why, "version");
            QUIET(&server);
            EQUAL(to_a.ups + to_b.ups + totals_of(&server).messages_received, 0);
        }
        finish_both();
    }
}

TEST(peers_listener_raises_requests_for_strangers)
{
    open_node(&node_b, &server, "b", NULL);
    listen_node(&node_b, NULL);
    add_peer(&node_b, &to_a, "a");
    for (int named = 0; named < 2; named++) {
        dial_to(node_b.address, OPTIONS(.node = named ? "z" : NULL, .data = "hi", .data_size = 3));
        struct vbl_event *request = EXPECT(&server, VBL_REQUEST);
        SAME_TEXT(request->data, "hi");
        OK(vbl_accept(server.conn = request->conn, NULL, 0));
        await_connected(target.path);
        exchange(1000);
        hang_up();
    }
    EQUAL(to_a.ups + to_a.downs, 0);
}

TEST(peers_come_up_once_the_other_table_has_them)
{
    open_pair(NULL, NULL);
    remove_peer(&to_a);
    ADDRESSES(&to_b, node_b.address);
    vbl_peer_dial(to_b.handle);
    vbl_conn *stranger = EXPECT(&server, VBL_REQUEST)->conn;
    SAME_TEXT(info_of(stranger).peer_node, "a");
    add_peer(&node_b, &to_a, "a");
    OK(vbl_reject(stranger, NULL, 0));
    converse(&to_b, &to_a);
    EQUAL(to_b.downs, 1);
    EQUAL(to_b.status, -EACCES);
}

/* The foreign server has TCP, and RDMA only where the target does. */
TEST_ON((ON_TCP | ON_RDMA) & UNKEYED, peers_raw_addresses_fall_back_to_tcp)
{
    char rdma[VBL_ADDRESS_MAX];
    open_node(&node_a, &client, "a", NULL);
    add_peer(&node_a, &to_b, "b");
    to_b.unnumbered = true;
    server.handler = echo;
    vbl_listener *over_rdma = NULL;
    if (target.path == VBL_RDMA) {
        listen_at(text("rdma+raw://%s:0", host), NULL);
        over_rdma = server.listener;
        snprintf(rdma, sizeof rdma, "%s", server.address);
    }
    listen_at(text("tcp+raw://%s:0", host), NULL);
    if (!over_rdma)
        snprintf(rdma, sizeof rdma, "rdma+raw://%s:%d", host, listener_info().port);
    ADDRESSES(&to_b, rdma, server.address);
    OK(vbl_peer_send(to_b.handle, bytes(1, 1), 1, 0));
    RECEIVE(&client, 1, 1);
    EQUAL(info_of(to_b.conn).path, target.path);
    EQUAL(to_b.downs, 0);
    if (!over_rdma)
        return;

    vbl_listener_close(over_rdma);
    vbl_abort(to_b.conn);
    UNTIL(to_b.ups == 2);
    EQUAL(info_of(to_b.conn).path, VBL_TCP);
    OK(vbl_peer_send(to_b.handle, bytes(2, 1), 1, 0));
    RECEIVE(&client, 2, 1);
}

TEST(peers_removal_delivers_what_was_sent)
{
    join_pair(NULL);
    for (int i = 0; i < 100; i++)
        OK(try_next(&to_b));
    remove_peer(&to_b);
    await_down(&to_a);
    EQUAL(to_a.received, to_b.sent);
    EQUAL(to_a.lost, 0);
    UNTIL(totals_of(&client).connections == 0);
    QUIET(&client);
}

/* Returns whether the loop has no connection left. */
static bool drop_strangers(struct end *end)
{
    while (end->first) {
        struct vbl_event *event = expect(end, end->first->event.type);
        CHECK(event->type == VBL_REQUEST || event->type == VBL_CLOSED);
        if (event->type == VBL_REQUEST)
            vbl_abort(event->conn);
    }
    return totals_of(end).connections == 0;
}

/* Gives single turns to the two loops, up to `turns`. False if both came up before that. */
static bool stop_after(int turns)
{
    for (int64_t deadline = patience(); turns > 0 && !(to_a.received && to_b.received);) {
        CHECK(now_ms() < deadline);
        for (int i = 0; i < 2 && turns > 0; i++) {
            struct end *end = i ? &server : &client;
            if (readable(vbl_loop_fd(end->loop), 1)) {
                turn(end, 0);
                turns--;
            }
        }
    }
    return turns == 0;
}

TEST(peers_can_be_removed_or_closed_at_every_stage)
{
    bool early = true;
    for (int stage = 0; early; stage += SCALED(1, 2 + stage / 2))
        for (int way = 0; way < 3; way++) {
            note("way %d after %d turns", way, stage);
            open_pair(NULL, NULL);
            ADDRESSES(&to_b, node_b.address);
            ADDRESSES(&to_a, node_a.address);
            OK(try_next(&to_b));
            OK(try_next(&to_a));
            early = stop_after(stage);
            if (way == 0)
                remove_peer(&to_b);
            if (way == 1)
                vbl_peers_close(node_a.table);
            to_b.handle = NULL;
            if (way == 2)
                finish(&client);
            run_for(2);
            vbl_peers_close(node_b.table);
            to_a.handle = NULL;
            UNTIL((way == 2 || drop_strangers(&client)) && drop_strangers(&server));
            finish_both();
        }
}

TEST(peers_close_frees_the_address)
{
    open_pair(NULL, NULL);
    listen_node(&node_b, dead_address());
    ADDRESSES(&to_b, node_b.address);
    vbl_peer_dial(to_b.handle);
    converse(&to_b, &to_a);
    vbl_peers_close(node_b.table);
    to_a.handle = NULL;
    await_down(&to_b);
    UNTIL(totals_of(&server).connections == 0);
    remove_peer(&to_b);
    dial_to(node_b.address, NULL);
    CLOSED(&client, -ECONNREFUSED);
    QUIET(&server);
}
