/* The calling side. client.c has the calls and connections, offer.c their chunks on rdma://. */
#ifndef VBL_RPC_CLIENT_H
#define VBL_RPC_CLIENT_H

#include "rpc/memory.h"
#include "rpc/stream.h"

#define BUCKETS 256

/* A client's connection. */
struct channel {
    struct link link;
    struct vbl_list node;
    vbl_rpc_client *client; /* may be gone once the node is in no list */
    int calls;              /* that were sent on it and have not ended */
    int credits, in_flight; /* those of them that hold a credit */
    bool up;
    bool resuming; /* calls wait, so that they can take another connection if this one ends */
    bool reserved; /* it is dialled from a reserved port, which the program did not ask for */
    /* The number of the last call that expects no reply, and of the last such call in a batch. They
     * are 0 once a later call has its reply. */
    uint64_t one_way, batched;
    struct vbl_list landings; /* idle ones */
};

/* Memory of ours for the server to write in. Pinning megabytes would cost more than a small call,
 * so it stays open to that one connection between calls, and is never the program's. */
struct landing {
    struct vbl_list node;
    char *bytes;
    size_t size;
    struct pin *pin;
};

/* A write chunk or a reply chunk. */
struct sink {
    char *bytes;
    size_t size;             /* 0 if it was not offered */
    struct landing *landing; /* or NULL, for the program's own buffer */
    struct pin *pin;
};

struct offer {
    struct pin *message_pin, *item_pin;
    struct sink item, reply;
};

struct call {
    struct vbl_list node, bucket;
    struct channel *channel; /* NULL until it is sent */
    struct vbl_rpc_call given;
    const struct vbl_rpc_binding *binding;
    uint32_t xid;
    uint64_t number; /* in the order of sending, from 1 */
    bool may_redial; /* it was started on a connection that had been made already */
    uint64_t deadline;
    struct buffer message; /* while it waits, or the server may read it */
    struct item item;
    size_t item_bound; /* of the results' marked item, or 0 */
    char *item_buffer; /* the program's, or NULL */
    bool wrapped;      /* as for the encoder; its results will be too */
    struct offer offer;
};

struct vbl_rpc_client {
    struct member member;
    struct task task;
    vbl_rpc *rpc;
    struct settings settings;
    rpcprog_t program;
    rpcvers_t version;
    uint32_t xid; /* the last one used */
    AUTH *no_auth;
    struct channel *channel; /* for new calls, or NULL */
    struct vbl_list channels;
    struct vbl_list waiting, sent, buckets[BUCKETS];
    struct vbl_list failing; /* whose callbacks are about to run */
    bool closed;
    bool unprivileged; /* it may not bind a reserved port */
    bool lost_calls;   /* a connection ended with one-way calls that may not have arrived */
    struct vbl_rpc_info info;
    char why[RPC_TEXT_MAX];
};

/* ---- client.c, for a handle, whose newest call is the one that it is busy with ---- */

void vbl_rpc_newest_set_deadline(vbl_rpc_client *client, uint64_t deadline);

/* Forgets it if it has not been sent, and returns whether it did. Its `done` does not run. */
bool vbl_rpc_newest_withdraw(vbl_rpc_client *client);

/* ---- offer.c ---- */

/* Sends a call with its chunks. After a failure none is open. */
int vbl_rpc_offer_send(struct channel *channel, struct call *call);

/* Revokes the program's memory, checks the reply's lists against what was offered, and finds the
 * RPC message (given the body) and the placed item. */
bool vbl_rpc_offer_collect(struct call *call, const struct header *header, struct bytes *message,
                           struct bytes *placed);

/* If the server has not answered, it may still write in the landings: retire the channel. */
void vbl_rpc_offer_withdraw(struct channel *channel, struct offer *offer);

void vbl_rpc_landings_free(struct channel *channel);

#endif
