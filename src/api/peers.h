/* The peer table. peers.c keeps the table, and peer.c each peer in it. */
#pragma once

#include "framing/framing.h"

#define VBL_PEER_ADDRESSES 16

struct vbl_peers {
    struct vbl_list node;
    struct vbl_loop *loop;
    struct vbl_list peers;
    struct vbl_peers_options options;
    struct vbl_options connection; /* Its strings are our copies. */
    vbl_keyring *keyring;          /* It is made from the key_file. */
    size_t max_message, send_queue;
};

enum vbl_peer_state {
    VBL_PEER_STATE_IDLE,
    VBL_PEER_STATE_DIALLING, /* It is being dialled for the first time, and its messages queue. */
    VBL_PEER_STATE_UP,
    VBL_PEER_STATE_DOWN, /* It is dialled again and again, and refuses messages. */
};

struct vbl_peer {
    struct vbl_list node;
    vbl_peers *table;
    enum vbl_peer_state state;
    char id[VBL_NODE_MAX + 1];
    void *user;
    char *addresses[VBL_PEER_ADDRESSES];
    size_t count, next;

    vbl_conn *conn;     /* It is set while the peer is UP. */
    vbl_conn *pending;  /* This one is being made. */
    bool pending_ready; /* It has been made, and waits for `conn` to end. */
    uint64_t up_at;
    unsigned rounds; /* So many rounds of dialling have failed. */
    struct vbl_task task;
    struct vbl_alarm alarm;

    struct vbl_chain queue;
    size_t queued;
    struct vbl_error error;
};

/* Returns the caller's options for a connection to or from this address. `id` may be NULL. */
struct vbl_options vbl_peers_connection(const vbl_peers *table, const char *address,
                                        const char *id);
/* This is the event filter of the table's listeners, with the table as its context. */
bool vbl_peer_on_request(void *context, vbl_conn *conn, struct vbl_event *event);
