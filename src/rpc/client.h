/* The calling side. client.c has the calls and connections, offer.c their chunks on rdma://. */
#ifndef VBL_RPC_CLIENT_H
#define VBL_RPC_CLIENT_H

#include "rpc/memory.h"
#include "rpc/stream.h"

#define BUCKETS 256

/* A client's connection. */
struct channel {
    struct link link;
    struct list node;
    vbl_rpc_client *client; /* may be gone once the node is in no list */
    int calls;              /* that were sent on it and have not ended */
    int credits, in_flight; /* those of them that hold a credit */
    bool up;
    bool owes;            /* it has carried calls that expect no reply */
    struct list landings; /* idle ones */
};

/* Memory of ours for the server to write in. Pinning megabytes would cost more than a small call,
 * so it stays open to that one connection between calls, and is never the program's. */
struct landing {
    struct list node;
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
    struct list node, bucket;
    struct channel *channel; /* NULL until it is sent */
    struct vbl_rpc_call given;
    const struct vbl_rpc_binding *binding;
    uint32_t xid;
    uint64_t deadline;
    struct buffer message; /* while it waits, or the server may read it */
    struct item item;
    size_t item_bound; /* of the results' marked item, or 0 */
    char *item_buffer; /* the program's, or NULL */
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
    struct list channels;
    struct list waiting, sent, buckets[BUCKETS];
    struct list failing; /* whose callbacks are about to run */
    bool closed;
    struct vbl_rpc_info info;
    char why[RPC_TEXT_MAX];
};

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
