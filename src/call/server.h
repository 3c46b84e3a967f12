/* The serving side. server.c has the thread that listens, worker.c those that have the clients,
 * request.c their requests and replies, caller.c the lifetimes, and daemon.c the signals. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "call/wire.h"

struct vbl_server {
    struct vbl_server_options options;
    struct vbl_call_settings settings;
    char address[VBL_ADDRESS_MAX + 32];
    unsigned fork_depth;

    vbl_loop *loop;
    vbl_listener *listener; /* It is NULL once the drain has begun. */
    vbl_timer *timer;       /* This ends the drain. */
    pthread_t thread;
    bool has_thread;

    atomic_int clients;
    atomic_bool must_drain, is_closing;
    int drained_fd; /* It stays readable once the drain is over. */
    unsigned next_worker;
    struct vbl_worker **workers; /* NULL follows the last. */
    void (*on_close)(void);
};

/* It outlives its server while any request of its clients is unanswered. */
struct vbl_worker {
    vbl_server *server;
    vbl_loop *loop;
    vbl_timer *timer; /* It ticks during a drain. */
    pthread_t thread, own_id;
    unsigned fork_depth;
    atomic_bool must_drain, must_stop;
    bool is_draining;
    size_t connected;
    /* While a handler runs, these are its client if that has another request in the batch, and the
     * coarse clock at the batch's start. */
    const struct vbl_caller *has_more;
    uint64_t batch_at;
    struct vbl_list spare;
    size_t spare_count;

    pthread_mutex_t lock; /* It guards the rest, and once that has stopped, all of its callers. */
    struct vbl_list callers;
    struct vbl_list answered; /* These have their replies from other threads. */
    atomic_bool has_stopped;
    bool has_server;
};

/* A client, as the server sees it. It lasts as long as its connection and its requests do. */
struct vbl_caller {
    struct vbl_list node;
    struct vbl_worker *worker;
    struct vbl_wire wire; /* It has a connection from its first event to its last. */
    struct vbl_credit limit, used;
    struct vbl_list unanswered;
    struct vbl_list replies[2]; /* These wait for room: the small, and the large. */
    size_t reply_bytes;
    bool has_ended, is_paused, is_resuming, owes_go_away;
    int quiet_ticks;
    char remote[VBL_ADDRESS_MAX], peer_node[VBL_NODE_MAX + 1];
};

struct vbl_held_request {
    vbl_request request;
    struct vbl_list node, mail;
    struct vbl_caller *caller;
    struct vbl_head head; /* It is the reply's. */
    vbl_buffer *buffer;   /* The handler may have changed its own copy of this. */
    struct vbl_body reply;
    atomic_bool is_abandoned;
    _Alignas(max_align_t) uint8_t small[VBL_SMALL_BODY];
};

/* ---- worker.c ---- */

int vbl_worker_start(vbl_server *server, struct vbl_worker **worker);
/* Accepts a VBL_REQUEST for the worker, on the listener's thread. */
int vbl_worker_accept(struct vbl_worker *worker, vbl_conn *conn);
void vbl_worker_drain(struct vbl_worker *worker);
void vbl_worker_stop(struct vbl_worker *worker);

/* ---- request.c ---- */

/* Takes a VBL_LARGE or a VBL_MESSAGE. After an error the connection has to end. */
int vbl_requests_hear(struct vbl_caller *caller, struct vbl_event *event);
/* Sends the replies that wait, as far as there is room. */
void vbl_requests_flush(struct vbl_caller *caller);
/* Sends those that other threads have made. */
void vbl_requests_collect(struct vbl_worker *worker);
/* The connection takes no more replies. */
void vbl_requests_abandon(struct vbl_caller *caller);

/* ---- caller.c ---- */

struct vbl_caller *vbl_caller_new(struct vbl_worker *worker, const vbl_conn *conn);
/* Frees it, unless it has a connection or a request. */
void vbl_caller_put(struct vbl_caller *caller);
/* For a worker that has stopped: frees the callers that have no request, unlocks it, and frees it
 * too if nothing has it. */
void vbl_worker_put(struct vbl_worker *worker);
