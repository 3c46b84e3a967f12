/* Peer tables on the rig's two loops. Every test that uses them has each peer's events checked as
 * they come: up and down alternate, and numbered messages arrive in order, once, and while up. */
#ifndef PEERS_H
#define PEERS_H

#include "rig.h"

#define TABLE(...) (&(struct vbl_peers_options)VBL_INIT(struct vbl_peers_options, __VA_ARGS__))
#define ADDRESSES(peer, ...)                                                                       \
    OK(vbl_peer_set_addresses((peer)->handle, (const char *[]){__VA_ARGS__},                       \
                              COUNT(((const char *[]){__VA_ARGS__}))))

struct node {
    const char *id;
    vbl_peers *table;
    vbl_listener *listener;
    char address[VBL_ADDRESS_MAX];
};

/* What one node knows of another. It is the peer's user pointer. */
struct peer {
    vbl_peer *handle; /* NULL once removed */
    vbl_conn *conn;   /* NULL unless it is up */
    bool down;
    bool unnumbered; /* its messages wait for EXPECT */
    int ups, downs;
    size_t sent, received;
    int status; /* this and the next two are from the last VBL_PEER_DOWN */
    size_t lost;
    char why[512];
};

/* Node a runs on the client's loop and b on the server's. to_b is in a's table. */
extern struct node node_a, node_b;
extern struct peer to_a, to_b;

void open_node(struct node *node, struct end *end, const char *id,
               const struct vbl_peers_options *options);
void listen_node(struct node *node, const char *address); /* NULL for a fresh one */
void add_peer(struct node *node, struct peer *peer, const char *id);
void remove_peer(struct peer *peer);

/* Both listen, and each has the other in its table with no address. */
void open_pair(const struct vbl_peers_options *of_a, const struct vbl_peers_options *of_b);
/* The same, and then a dials b and messages go both ways. */
void join_pair(const struct vbl_peers_options *both);

int try_next(struct peer *peer); /* vbl_peer_send's result for the next numbered message */
void await_up(struct peer *peer);
void await_down(struct peer *peer);
/* Both come up on the target's path, and everything sent so far and one more each way arrives. */
void converse(struct peer *one, struct peer *other);

#endif
