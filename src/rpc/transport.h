/* libtirpc's SVCXPRT. svc.c has the listener's, and transport.c those that dispatchers are given.
 *
 * A program may use the latter from any thread, so everything below the listener is under its lock.
 * The loop's thread holds that while it runs the loop, but not while a dispatcher runs. */
#ifndef VBL_RPC_TRANSPORT_H
#define VBL_RPC_TRANSPORT_H

#include <pthread.h>
#include <rpc/rpc.h>
#include <rpc/svc_mt.h>
#include <stdatomic.h>

#include "rpc/server.h"

struct listener {
    SVCXPRT public;
    SVCXPRT_EXT extension;
    vbl_rpc *rpc; /* NULL once it is destroyed */
    unsigned forks;
    vbl_rpc_server *server;
    struct endpoint local;
    atomic_bool running, dead;
    pthread_mutex_t lock;
    atomic_int waiting; /* for the lock */
    pthread_t thread;   /* that runs the loop */
    uint64_t late;      /* a hashed set of the procedures that are handled outside a dispatcher */
    int references;     /* its own, and its orphans' */
    vbl_loop *to_wake;  /* or NULL. These two are under orphans.c's lock */
};

/* A transport whose connection has ended, and which the program may still hold. */
struct orphan {
    struct vbl_list node;
    struct listener *listener;
    void *memory;
    bool awaited; /* a reply is likely to come for it */
};

static inline bool svc_is_inherited(const struct listener *listener)
{
    return listener->forks != vbl_rpc_forks;
}

static inline bool svc_run_is_ending(void)
{
    return !svc_pollfd;
}

static inline struct netbuf as_netbuf(struct endpoint *endpoint)
{
    return (struct netbuf){endpoint->size, endpoint->size, endpoint};
}

/* ---- svc.c ---- */

/* Takes the lock. -ECHILD in a forked child, where a thread that is not there may hold it. */
int vbl_rpc_svc_enter(struct listener *listener);

static inline void svc_leave(struct listener *listener)
{
    pthread_mutex_unlock(&listener->lock);
}

SVCXPRT vbl_rpc_svc_describe(int fd, const struct xp_ops *ops, enum wire wire,
                             struct endpoint *local);
bool_t vbl_rpc_svc_free_arguments(SVCXPRT *public, xdrproc_t decode, void *arguments);

/* ---- transport.c ---- */

/* The server's `serve` and `forget`. */
void vbl_rpc_transport_serve(struct request *request, const struct rpc_msg *call);
void vbl_rpc_transport_forget(struct caller *caller);

/* NULL if it is not one of ours. */
struct listener *vbl_rpc_transport_listener(SVCXPRT *public);

/* ---- orphans.c ---- */

void vbl_rpc_orphan_keep(struct orphan *orphan);
void vbl_rpc_orphan_answered(struct orphan *orphan);

/* The listener is freed once it has been released and has no orphans. */
void vbl_rpc_listener_hold(struct listener *listener);
void vbl_rpc_listener_release(struct listener *listener);

/* Any thread may wake the loop, until it is told not to. */
void vbl_rpc_listener_wake(struct listener *listener);
void vbl_rpc_listener_stop_waking(struct listener *listener);

#endif
