/* What the clients and servers on one loop share: the routing of events, work that must wait until
 * no callback is running, and one timer. */
#ifndef VBL_RPC_ENGINE_H
#define VBL_RPC_ENGINE_H

#include "common/deadline.h"
#include "rpc/util.h"

/* The user pointer of a connection of ours. It lasts until VBL_CLOSED. */
struct owner {
    void (*hear)(struct owner *owner, const struct vbl_event *event);
};

/* A client or a server. */
struct member {
    struct vbl_list node;
    void (*close)(struct member *member);
    /* Ends what is overdue, and returns the next deadline. May be NULL. */
    uint64_t (*expire)(struct member *member, uint64_t now);
    /* Frees a member that is still listed when the engine closes. */
    void (*destroy)(struct member *member);
    /* A server's: see new_key. */
    void *key;
    void (*hear_request)(struct member *member, const struct vbl_event *event);
};

struct task {
    struct vbl_list node;
    void (*run)(struct task *task);
};

struct vbl_rpc {
    vbl_loop *loop;
    struct vbl_deadlines deadlines;
    uintptr_t keys;
    struct vbl_list members, tasks;
    size_t links;
    unsigned forks;
    bool handling;
    struct vbl_event *next, *end; /* the rest of the batch */
    struct buffer outgoing;       /* the message being encoded */
    struct buffer incoming;       /* a private copy of the one being decoded */
    struct vbl_saved_error error; /* as the program last saw it, while a batch is handled */
};

extern unsigned vbl_rpc_forks;

/* In a child of the process that opened it, which must leave the connections alone. */
static inline bool is_inherited(const vbl_rpc *rpc)
{
    return rpc->forks != vbl_rpc_forks;
}

/* The user pointer for a listener, which its connections keep unless they are accepted. Their
 * events can come after the server is freed, so it is an odd number and not an address. */
static inline void *new_key(vbl_rpc *rpc)
{
    return (void *)(2 * rpc->keys++ + 1);
}

static inline bool is_key(const void *user)
{
    return (uintptr_t)user % 2;
}

/* Runs the task at the end of this batch, or of the next. */
void vbl_rpc_schedule(vbl_rpc *rpc, struct task *task);

/* -ECHILD if it is inherited. */
int vbl_rpc_check_process(const vbl_rpc *rpc);

/* For a loop that has no other user: waits once, and returns vbl_wait's result. */
int vbl_rpc_turn(vbl_rpc *rpc, int timeout_ms);

/* An engine with a loop of its own, which logs as the options say. */
int vbl_rpc_open_alone(const char *address, const struct vbl_rpc_options *options, vbl_rpc **rpc);
void vbl_rpc_close_alone(vbl_rpc *rpc);

/* Keeps the encoded message beyond the next one. */
static inline struct buffer take_outgoing(vbl_rpc *rpc)
{
    struct buffer *outgoing = &rpc->outgoing, taken = {0};
    if (outgoing->size < outgoing->room / 4 &&
        vbl_rpc_append(&taken, outgoing->bytes, outgoing->size))
        return taken;
    taken = *outgoing;
    *outgoing = (struct buffer){0};
    return taken;
}

#endif
