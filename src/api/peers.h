/* The peer table. peers.c keeps the table, and peer.c each peer's connection. */
#pragma once

#include "common/last_error.h"
#include "listen/listener.h"

#define VBL_PEER_ADDRESSES 16

struct vbl_peers {
    struct vbl_list node;
    struct vbl_loop *loop;
    struct vbl_list peers;
    struct vbl_peers_options options;
    struct vbl_options connection; /* its strings are ours */
    vbl_keyring *keyring;          /* made of its key_file */
    size_t max_message, send_queue;
};

struct vbl_peer {
    struct vbl_list node;
    vbl_peers *table;
    char id[VBL_NODE_MAX + 1];
    void *user;
    char *addresses[VBL_PEER_ADDRESSES];
    size_t count, next; /* the one to try */

    vbl_conn *conn;    /* it is up */
    vbl_conn *pending; /* being made, or made and waiting for `conn` to end */
    bool pending_ready, pending_is_ours;
    uint64_t up_at;
    bool wanted, down;
    unsigned rounds; /* of dialling that have failed */
    struct vbl_task task;
    struct vbl_alarm alarm;

    struct vbl_chain queue; /* messages, while it is first dialled */
    size_t queued;
    struct vbl_error error;
};

/* The caller's options for a connection to or from this address. `id` may be NULL. */
struct vbl_options vbl_peers_connection(const vbl_peers *table, const char *address,
                                        const char *id);

void vbl_peer_init(vbl_peer *peer);
/* Its addresses have changed. */
void vbl_peer_start_over(vbl_peer *peer);
/* Lets go of its connections and its queue. */
void vbl_peer_stop(vbl_peer *peer);
vbl_steward vbl_peer_request;
