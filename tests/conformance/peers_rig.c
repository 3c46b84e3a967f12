#include "peers.h"

struct node node_a, node_b;
struct peer to_a, to_b;

static size_t size_of(size_t number)
{
    return 8 + number * 397 % 3000;
}

static void went_down(struct peer *peer, const struct vbl_event *event)
{
    const char *why = event->data;
    CHECK(!peer->down && why && why[0]);
    peer->down = true;
    peer->conn = NULL;
    peer->downs++;
    peer->status = event->status;
    peer->lost = event->size;
    snprintf(peer->why, sizeof peer->why, "%s", why);
}

static bool follow(struct end *end, struct vbl_event *event)
{
    struct peer *peer = event->user;
    if (!peer)
        return false;
    if (!peer->handle)
        fail("the %s got event %d for a peer that it had removed", end->name, event->type);
    if (event->type == VBL_PEER_DOWN) {
        went_down(peer, event);
        return true;
    }
    if (event->type == VBL_PEER_UP) {
        CHECK(!peer->conn && event->conn);
        peer->conn = event->conn;
        peer->down = false;
        peer->ups++;
        return true;
    }
    if (event->conn != peer->conn)
        fail("the %s got event %d on a connection that is not up", end->name, event->type);
    if (event->type != VBL_MESSAGE || peer->unnumbered)
        return event->type == VBL_WRITABLE;
    check_bytes(event, peer->received, size_of(peer->received));
    peer->received++;
    return true;
}

void open_node(struct node *node, struct end *end, const char *id,
               const struct vbl_peers_options *options)
{
    struct vbl_peers_options full = options ? *options : *TABLE();
    struct vbl_options connection = for_target(full.connection);
    connection.node = id;
    /* A dial that is merely slow must not count as a peer that is down. */
    if (!full.connection || !full.connection->timeout_ms)
        connection.timeout_ms = 60000;
    full.connection = &connection;
    if (!full.backoff_ms) {
        full.backoff_ms = 10;
        full.max_backoff_ms = SCALED(40, 200);
    }
    start(end, NULL);
    end->handler = follow;
    *node = (struct node){.id = id};
    OK(vbl_peers_open(end->loop, &full, &node->table));
}

void listen_node(struct node *node, const char *address)
{
    struct vbl_listener_info info = VBL_INIT(info);
    OK(vbl_peers_listen(node->table, address ? address : fresh_address(), &node->listener));
    OK(vbl_listener_info(node->listener, &info));
    snprintf(node->address, sizeof node->address, "%s", info.address);
}

void add_peer(struct node *node, struct peer *peer, const char *id)
{
    *peer = (struct peer){0};
    OK(vbl_peer_add(node->table, id, peer, &peer->handle));
}

void remove_peer(struct peer *peer)
{
    vbl_peer_remove(peer->handle);
    peer->handle = NULL;
}

void open_pair(const struct vbl_peers_options *of_a, const struct vbl_peers_options *of_b)
{
    open_node(&node_a, &client, "a", of_a);
    open_node(&node_b, &server, "b", of_b);
    listen_node(&node_a, NULL);
    listen_node(&node_b, NULL);
    add_peer(&node_a, &to_b, "b");
    add_peer(&node_b, &to_a, "a");
}

void join_pair(const struct vbl_peers_options *both)
{
    open_pair(both, both);
    ADDRESSES(&to_b, node_b.address);
    vbl_peer_dial(to_b.handle);
    converse(&to_b, &to_a);
}

int try_next(struct peer *peer)
{
    size_t size = size_of(peer->sent);
    int result = vbl_peer_send(peer->handle, bytes(peer->sent, size), size, 0);
    peer->sent += result == 0;
    return result;
}

void await_up(struct peer *peer)
{
    for (int64_t deadline = patience(); !peer->conn;)
        pump_before(deadline, peer->down ? peer->why : "a peer to come up");
    CHECK(vbl_peer_conn(peer->handle) == peer->conn);
}

void await_down(struct peer *peer)
{
    UNTIL(peer->down);
    CHECK(!vbl_peer_conn(peer->handle));
}

void converse(struct peer *one, struct peer *other)
{
    await_up(one);
    await_up(other);
    await_path(one->conn, target.path);
    await_path(other->conn, target.path);
    UNTIL(other->received == one->sent && one->received == other->sent);
    UNTIL(try_next(one) == 0);
    UNTIL(try_next(other) == 0);
    UNTIL(other->received == one->sent && one->received == other->sent);
}
