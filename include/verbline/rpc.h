/* libverbline-rpc: ONC RPC on verbline, for programs that use libtirpc. See docs/rpc.md.
 *
 *   rdma://HOST:PORT   RPC-over-RDMA version 1 (RFC 8166), as Linux's NFS speaks it
 *   tcp://HOST:PORT    record marking (RFC 5531), as libtirpc speaks it
 *   HOST:PORT, shm://NAME, rdma-oob://HOST:PORT
 *                      verbline at both ends, with its choice of path, keys and resuming
 *
 * The rules of verbline.h for threads, forks and structs hold here too. A call that fails returns
 * NULL or a negative errno, and vbl_rpc_error() has the sentence. */
#ifndef VERBLINE_RPC_H
#define VERBLINE_RPC_H

#include <rpc/rpc.h>
#include <verbline/verbline.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Why this thread's last failed call, of this library or through a CLIENT, failed. */
const char *vbl_rpc_error(void);

/* Names a member of a procedure's arguments or results: VBL_RPC_MARK(READ3args, count). */
#define VBL_RPC_MARK(type, member) (offsetof(type, member) + 1)

/* What rdma:// should know about a procedure. Both ends can use the same table.
 *
 * A marked item is a variable-length opaque that may be placed directly; the mark is its `char *`.
 * If result_count is marked too, and the results' pointer is set before the call, then that is a
 * buffer of so many bytes, and the server writes straight into it. */
struct vbl_rpc_binding {
    rpcprog_t program;
    rpcvers_t version;
    rpcproc_t procedure;
    size_t argument, result; /* marks, or 0 */
    size_t result_count;     /* marks the u_int among the arguments that bounds the result item */
    size_t max_item;         /* without result_count: that bound; the options' max_results */
    size_t max_results;      /* the encoded results, less a marked item; the options' */
};

struct vbl_rpc_options {
    size_t size;
    const struct vbl_options *connection; /* keys, paths, source address and so on */
    int timeout_ms;                       /* to connect, or to accept; the connection's, 5 s */
    int backlog;                          /* server; the connection's, 1024 */
    int max_connections;                  /* server; 1024 */
    int credits;                          /* unanswered calls on a connection; 32, at most 1024 */
    size_t max_message; /* the longest call or reply; 16 MiB, from 4 KiB to 1 GiB */

    /* For rdma://. */
    size_t send_size, recv_size; /* inline; 4 KiB, and whole KiB from 1 to 256 */
    size_t max_results;          /* client: the room that it offers for results; 4 MiB + 64 KiB */
    size_t segment_size;         /* client: splits a chunk, into 16 segments at most; never */
    const struct vbl_rpc_binding *bindings; /* copied */
    size_t binding_count;

    /* Server: says why a call or a client was turned away. It must not call the library. */
    void (*log)(void *context, const char *line);
    void *log_context;
};

/* Strings and `conn` last until the loop next waits. The counts are totals. */
struct vbl_rpc_info {
    size_t size;
    const char *address;         /* a server's as bound, or the one that a client dials */
    vbl_conn *conn;              /* client: for vbl_conn_info; NULL unless it is connected */
    int error;                   /* client: why it last failed to connect or send, or 0; */
    const char *why;             /*   and the sentence */
    size_t send_size, recv_size; /* client on rdma://: as agreed */
    int credits;                 /* client on rdma://: as granted */
    int most_in_flight;          /* unanswered calls on one connection */
    uint64_t connections, calls;
    uint64_t long_calls, long_replies;  /* whole messages that went through a chunk */
    uint64_t read_chunks, write_chunks; /* items that were placed directly */
    uint64_t transport_errors;          /* RDMA_ERROR, sent or received */
};

/* ---- For rpcgen programs ---- */

/* Listens, and registers the transport with libtirpc for svc_reg and svc_run. */
SVCXPRT *vbl_svc_create(const char *address, const struct vbl_rpc_options *options);
int vbl_svc_info(SVCXPRT *transport, struct vbl_rpc_info *info);

/* Connects, or sets rpc_createerr. Threads may share the handle, and take turns. */
CLIENT *vbl_clnt_create(const char *address, rpcprog_t program, rpcvers_t version,
                        const struct vbl_rpc_options *options);
int vbl_clnt_info(CLIENT *client, struct vbl_rpc_info *info);

/* ---- Many calls at once, on a loop ---- */

typedef struct vbl_rpc vbl_rpc;
typedef struct vbl_rpc_client vbl_rpc_client;
typedef struct vbl_rpc_server vbl_rpc_server;

int vbl_rpc_open(vbl_loop *loop, vbl_rpc **rpc);

/* Takes what vbl_wait returned. The events of clients and servers are acted on, which runs their
 * callbacks, and become VBL_NONE. A callback may call anything but this, vbl_rpc_close and
 * vbl_wait. */
void vbl_rpc_handle(vbl_rpc *rpc, struct vbl_event *events, int count);

/* Closes the clients and servers, frees unanswered requests, and runs the loop until what was sent
 * has left. Other events are lost meanwhile, so call it just before vbl_loop_close. */
void vbl_rpc_close(vbl_rpc *rpc);

/* Starts to connect; calls wait meanwhile. When a connection ends its calls fail, and the next
 * call dials again. No call is ever sent twice. */
int vbl_rpc_connect(vbl_rpc *rpc, const char *address, rpcprog_t program, rpcvers_t version,
                    const struct vbl_rpc_options *options, vbl_rpc_client **client);
/* Unfinished calls end with RPC_INTR before it returns. */
void vbl_rpc_client_close(vbl_rpc_client *client);
int vbl_rpc_client_info(const vbl_rpc_client *client, struct vbl_rpc_info *info);

/* The arguments are encoded at once, but for a marked item. That, the results and `auth` are the
 * library's until `done`; after it, no device touches them, however the call ended. */
struct vbl_rpc_call {
    size_t size;
    rpcproc_t procedure;
    xdrproc_t encode; /* NULL for void */
    void *arguments;
    xdrproc_t decode;
    void *results;  /* zeroed, as for clnt_call; free them with xdr_free */
    AUTH *auth;     /* AUTH_NONE */
    int timeout_ms; /* 25 s; VBL_OFF for none */
    int flags;      /* 0 or VBL_MORE */
    /* Runs once. After a failure, vbl_rpc_error() has a sentence. NULL: expect no reply. */
    void (*done)(void *user, const struct rpc_err *outcome);
    void *user;
};

/* Calls that find no credit or room wait their turn. It fails, and `done` does not run, if the
 * arguments cannot be encoded (-EINVAL), are too long (-EMSGSIZE), or no dial can be started. */
int vbl_rpc_start(vbl_rpc_client *client, const struct vbl_rpc_call *call);

struct vbl_rpc_request {
    uint32_t xid;
    rpcprog_t program;
    rpcvers_t version;
    rpcproc_t procedure;
    const struct sockaddr *local, *remote; /* AF_UNIX on shm:// */
    const struct authunix_parms *sys;      /* AUTH_SYS, until the handler returns; else NULL */
};

/* Must end the request, now or later, with one of the four calls below. */
typedef void vbl_rpc_handler(void *user, struct vbl_rpc_request *request);

int vbl_rpc_listen(vbl_rpc *rpc, const char *address, const struct vbl_rpc_options *options,
                   vbl_rpc_server **server);
/* -EEXIST if that version has a handler. */
int vbl_rpc_register(vbl_rpc_server *server, rpcprog_t program, rpcvers_t version,
                     vbl_rpc_handler *handler, void *user);
/* Replies that were made still leave. Requests that the program holds must still be ended. */
void vbl_rpc_server_close(vbl_rpc_server *server);
int vbl_rpc_server_info(const vbl_rpc_server *server, struct vbl_rpc_info *info);

/* Only inside the handler. Decodes into zeroed arguments, to be freed with xdr_free whatever the
 * result. -EBADMSG if they are garbage. */
int vbl_rpc_arguments(struct vbl_rpc_request *request, xdrproc_t decode, void *arguments);

/* The results are encoded at once. If that fails, the client gets SYSTEM_ERR. -EPIPE if it has
 * gone. The request is ended all the same. */
int vbl_rpc_reply(struct vbl_rpc_request *request, xdrproc_t encode, void *results);
/* With PROC_UNAVAIL, GARBAGE_ARGS or SYSTEM_ERR. */
void vbl_rpc_refuse(struct vbl_rpc_request *request, enum accept_stat why);
void vbl_rpc_deny(struct vbl_rpc_request *request, enum auth_stat why);
/* Without a reply. */
void vbl_rpc_drop(struct vbl_rpc_request *request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
