/* The serving side. server.c has the listener, caller.c a connection, chunks.c its RDMA, and
 * programs.c and svc.c are the two ways to hand a call to the program. */
#ifndef VBL_RPC_SERVER_H
#define VBL_RPC_SERVER_H

#include "rpc/endpoint.h"
#include "rpc/memory.h"
#include "rpc/stream.h"

/* A client's connection. */
struct caller {
    struct link link;
    struct vbl_list node;
    struct task task;
    vbl_rpc_server *server;
    struct endpoint local, remote;
    /* A request is in one of these, in this order. Calls reach the program as they came. */
    struct vbl_list queued, held, unsent, pushing;
    int unanswered, held_count;
    size_t pulled, pushed; /* bytes of calls, and of replies, that go through chunks */
    int pins;
    long flushed_at;
    bool hung_up;   /* the client sends no more */
    bool dismissed; /* we serve no more */
    void *context;  /* transport.c's */
};

struct request {
    struct vbl_rpc_request public;
    struct vbl_list node;
    struct caller *caller;
    struct buffer message; /* the call while it is queued, the reply while it waits or is pushed */
    struct item item;      /* of the reply */
    XDR *arguments;        /* while the handler runs */
    struct bytes call;     /* what they read */
    /* For rdma://. */
    size_t to_pull; /* the call's size, until its reads are under way */
    struct pin *pin;
    size_t *charged; /* the caller's count that has the message's bytes, or NULL */
    int transfers;
    struct header *header;
    bool settled; /* its credit has gone back, so nothing else may */
};

struct vbl_rpc_server {
    struct member member;
    struct task task; /* frees it, once it is closed and has no callers */
    vbl_rpc *rpc;
    vbl_listener *listener; /* NULL once it is closed */
    struct settings settings;
    char address[VBL_ADDRESS_MAX];
    struct vbl_list callers;
    int caller_count;
    uint64_t abort_at;
    struct vbl_rpc_info info;
    struct request *current; /* whose handler is running, until it is ended */
    void (*serve)(struct request *request, const struct rpc_msg *call);
    void (*forget)(struct caller *caller); /* or NULL */
    void *context;                         /* svc.c's */
    struct buffer programs;                /* programs.c's */
};

/* As vbl_rpc_listen, but the caller sets `serve`. */
int vbl_rpc_server_open(vbl_rpc *rpc, const char *address, const struct vbl_rpc_options *options,
                        vbl_rpc_server **server);

void vbl_rpc_log(const vbl_rpc_server *server, enum vbl_log_level level, const char *line);

/* Logs what befell a client, and vbl_last_error() as the reason. */
void vbl_rpc_complain(const vbl_rpc_server *server, const vbl_conn *conn, const char *what);

/* ---- caller.c ---- */

/* Accepts the VBL_REQUEST. After a failure the connection must still be closed. */
int vbl_rpc_caller_open(vbl_rpc_server *server, const struct vbl_event *request);
void vbl_rpc_caller_free(struct caller *caller);

/* Ends a request. `auth`, if given, wraps the results. */
int vbl_rpc_answer(struct request *request, struct rpc_msg *reply, SVCAUTH *auth);

/* Takes a request that may never be answered off its connection's books. Before the caller is
 * freed, it must be put back to be answered, or freed. */
void vbl_rpc_shelve(struct request *request);
void vbl_rpc_unshelve(struct request *request);
void vbl_rpc_request_free(struct request *request);

/* Serves no more calls, and closes the connection once the replies are on their way. */
void vbl_rpc_dismiss(struct caller *caller);

/* ---- chunks.c ---- */

/* Checks the header of `message`, which becomes the body. Returns 1 for a call, 0 for a message to
 * drop, or -ERR_VERS or -ERR_CHUNK. */
int vbl_rpc_chunks_admit(struct request *request, struct bytes *message);

/* Starts to read the call into its message, which holds the body until then. */
int vbl_rpc_chunks_pull(struct request *request);

/* Sends the reply in its message. -EMSGSIZE if the chunks that were offered are too small; after
 * that or -ENOMEM, nothing has been sent. */
int vbl_rpc_chunks_push(struct request *request);

/* Answers with a header alone: RDMA_ERROR, or if `error` is 0, just the credit. */
int vbl_rpc_chunks_decline(struct request *request, uint32_t error);

/* Once its transfers are over. The second also stops counting the message. */
void vbl_rpc_chunks_unpin(struct request *request);
void vbl_rpc_chunks_release(struct request *request);

#endif
