/* libverbline-rpc: ONC RPC on verbline, for programs that use libtirpc.
 *
 * Addresses.  rdma://HOST:PORT is RPC-over-RDMA version 1 (RFC 8166), as Linux's NFS speaks it, and
 * tcp://HOST:PORT is record marking (RFC 5531), as libtirpc speaks it. Any other address is
 * verbline's own, with its choice of path, keys and resuming, and needs this library at both ends.
 *
 * Errors.  A call that fails returns NULL or a negative errno, and vbl_last_error() has a sentence.
 * It has one after a failed clnt_call too.
 *
 * The rules of verbline.h for threads, forks and structs hold here. */
#ifndef VERBLINE_RPC_H
#define VERBLINE_RPC_H

#include <rpc/rpc.h>
#include <verbline/verbline.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Options and information ---- */

/* Names a member of a procedure's arguments or results: VBL_RPC_MARK(READ3args, count). */
#define VBL_RPC_MARK(type, member) (offsetof(type, member) + 1)

/* What rdma:// should know about a procedure. Both ends can use the same table, in which each entry
 * is a VBL_INIT(struct vbl_rpc_binding, ...).
 *
 * A marked item is a variable-length opaque that may be placed directly; the mark is its `char *`.
 * If result_count is marked too, and the results' pointer is set before the call, then that is a
 * buffer of so many bytes, and the server writes straight into it. */
struct vbl_rpc_binding {
    size_t size;
    rpcprog_t program;
    rpcvers_t version;
    rpcproc_t procedure;
    size_t argument, result; /* marks, or 0 */
    size_t result_count;     /* marks the u_int among the arguments that bounds the result item */
    size_t max_item;         /* without result_count: that bound; the options' max_results */
    size_t max_results;      /* the encoded results, less a marked item; the options' */

    /* In place of the three marks, for an item that has no fixed place, as in NFSv4's COMPOUND. The
     * first two return the address of its `char *`, or NULL if there is none. find_result is also
     * called on results that are partly decoded, and zeroed from there on. */
    char **(*find_argument)(void *arguments);
    char **(*find_result)(void *results);
    size_t (*count_result)(void *arguments); /* 0 if this call has no result item */
};

/* Everything that it points to is copied, but for log_context. */
struct vbl_rpc_options {
    size_t size;
    /* Keys, paths, the backlog, timeout_ms for a dial or an accept, and so on. Its fields for
     * sizes, depths and delivery are set from those below. */
    const struct vbl_options *connection;
    int max_connections; /* server; 1024 */
    int credits;         /* unanswered calls on a connection; 32, at most 1024 */
    size_t max_message;  /* the longest call or reply; 16 MiB, from 4 KiB to 1 GiB */

    /* For rdma://. */
    size_t send_size, recv_size; /* inline; 4 KiB, and whole KiB from 1 to 256 */
    size_t max_results;          /* client: the room that it offers for results; 4 MiB + 64 KiB */
    size_t segment_size;         /* client: splits a chunk, into 16 segments at most; never */
    const struct vbl_rpc_binding *bindings;
    size_t binding_count;

    /* As for a loop. A server warns of each call or client that it turns away. The loops of
     * vbl_svc_create and vbl_clnt_create log here too. */
    void (*log)(void *context, enum vbl_log_level level, const char *line);
    void *log_context;
    enum vbl_log_level log_level; /* the most detailed level to pass on; VBL_LOG_INFO */
};

/* No string is NULL. They and `conn` last until the loop next waits. The counts are totals. */
struct vbl_rpc_info {
    size_t size;
    const char *address;         /* a server's as bound, or the one that a client dials */
    vbl_conn *conn;              /* client: for vbl_conn_info; NULL unless it is connected */
    const char *error;           /* client: why it last failed to connect or send, or "" */
    int status;                  /* client: the same as a negative errno, or 0 */
    int credits;                 /* client on rdma://: as granted */
    size_t send_size, recv_size; /* client on rdma://: as agreed */
    int most_in_flight;          /* unanswered calls on one connection */
    uint64_t connections, calls;
    uint64_t long_calls, long_replies;  /* whole messages that went through a chunk */
    uint64_t read_chunks, write_chunks; /* items that were placed directly */
    uint64_t transport_errors;          /* RDMA_ERROR, sent or received */
};

/* ---- For rpcgen programs ---- */

/* Listens, and registers the transport with libtirpc, for svc_reg and svc_run. svc_destroy ends it.
 * On failure it returns NULL and sets errno. */
SVCXPRT *vbl_svc_create(const char *address, const struct vbl_rpc_options *options);

/* Describes the server of a transport from vbl_svc_create, or of a request's rq_xprt there. -EINVAL
 * for any other. */
int vbl_svc_info(SVCXPRT *transport, struct vbl_rpc_info *info);

/* Dials, waits for the connection, and returns a handle for rpcgen's stubs. Threads may share it,
 * and take turns. clnt_destroy ends it. On failure it returns NULL and sets rpc_createerr. */
CLIENT *vbl_clnt_create(const char *address, rpcprog_t program, rpcvers_t version,
                        const struct vbl_rpc_options *options);

/* Describes a handle from vbl_clnt_create. -EINVAL for any other. */
int vbl_clnt_info(CLIENT *client, struct vbl_rpc_info *info);

/* ---- Many calls at once, on a loop ---- */

typedef struct vbl_rpc vbl_rpc;
typedef struct vbl_rpc_client vbl_rpc_client;
typedef struct vbl_rpc_server vbl_rpc_server;

/* Prepares a loop for any number of clients and servers. It may carry other things too. */
int vbl_rpc_open(vbl_loop *loop, vbl_rpc **rpc);

/* Takes what vbl_wait returned. The events of clients and servers are acted on, which runs their
 * callbacks, and become VBL_NONE. A callback may call anything but this, vbl_rpc_close and
 * vbl_wait. */
void vbl_rpc_handle(vbl_rpc *rpc, struct vbl_event *events, int count);

/* Closes the clients and servers, frees unanswered requests, and runs the loop until what was sent
 * has left. Other events are lost meanwhile, so call it just before vbl_loop_close. */
void vbl_rpc_close(vbl_rpc *rpc);

/* ---- Calling ---- */

/* Starts to connect; calls wait meanwhile. It fails at once as vbl_dial does. When a connection
 * ends its calls fail, and the next call dials again. No call is ever sent twice. */
int vbl_rpc_dial(vbl_rpc *rpc, const char *address, rpcprog_t program, rpcvers_t version,
                 const struct vbl_rpc_options *options, vbl_rpc_client **client);

/* Frees the client. Unfinished calls end with RPC_INTR before it returns. */
void vbl_rpc_client_close(vbl_rpc_client *client);

/* Describes the client and its present connection. */
int vbl_rpc_client_info(const vbl_rpc_client *client, struct vbl_rpc_info *info);

/* The arguments are encoded at once, but for a marked item. That, the results and `auth` are the
 * library's until `done`; after it, no device touches them, however the call ended. */
struct vbl_rpc_call {
    size_t size;
    rpcproc_t procedure;
    xdrproc_t encode; /* NULL for void */
    void *arguments;
    xdrproc_t decode; /* likewise */
    void *results;    /* zeroed, as for clnt_call; free them with xdr_free */
    AUTH *auth;       /* AUTH_NONE */
    int timeout_ms;   /* 25 s; VBL_OFF for none */
    int flags;        /* 0 or VBL_MORE */
    /* Runs once. After a failure, vbl_last_error() has a sentence. NULL: expect no reply. */
    void (*done)(void *context, const struct rpc_err *outcome);
    void *context;
};

/* Starts a call; the struct is copied. One that finds no credit or room waits its turn. If this
 * fails, `done` does not run:
 *   -EINVAL    the XDR routine cannot encode the arguments
 *   -EMSGSIZE  they are over max_message
 *   -ENOMEM    memory cannot be had or pinned
 *   -EPIPE     the client is being closed */
int vbl_rpc_start(vbl_rpc_client *client, const struct vbl_rpc_call *call);

/* ---- Serving ---- */

/* A call that has come in. It is the library's, and lasts until it is ended. */
struct vbl_rpc_request {
    size_t size;
    uint32_t xid;
    rpcprog_t program;
    rpcvers_t version;
    rpcproc_t procedure;
    const struct sockaddr *local, *remote; /* AF_UNIX on shm:// */
    const struct authunix_parms *sys;      /* AUTH_SYS, until the handler returns; else NULL */
};

/* Must end the request once, now or later: with vbl_rpc_reply, vbl_rpc_refuse, vbl_rpc_deny or
 * vbl_rpc_drop. Procedure 0 comes here too. */
typedef void vbl_rpc_handler(void *context, struct vbl_rpc_request *request);

/* Starts a server, which has no programs yet. It fails as vbl_listen does. */
int vbl_rpc_listen(vbl_rpc *rpc, const char *address, const struct vbl_rpc_options *options,
                   vbl_rpc_server **server);

/* Sends the calls for one version of a program to `handler`. -EEXIST if it has one. */
int vbl_rpc_register(vbl_rpc_server *server, rpcprog_t program, rpcvers_t version,
                     vbl_rpc_handler *handler, void *context);

/* Stops listening, ends the connections and frees the server. Replies that were made still leave,
 * and requests that the program holds must still be ended. */
void vbl_rpc_server_close(vbl_rpc_server *server);

/* Describes the server, with all the connections that it has had. */
int vbl_rpc_server_info(const vbl_rpc_server *server, struct vbl_rpc_info *info);

/* Decodes into zeroed arguments, to be freed with xdr_free whatever the result. -EBADMSG if they
 * are garbage, and -EINVAL outside the handler. */
int vbl_rpc_arguments(struct vbl_rpc_request *request, xdrproc_t decode, void *arguments);

/* Ends a request with results, which are encoded at once; `encode` is NULL for void. It is ended
 * even if this fails: with -EPIPE if the client has gone, and otherwise with an error for it. */
int vbl_rpc_reply(struct vbl_rpc_request *request, xdrproc_t encode, void *results);

/* Ends a request with PROC_UNAVAIL, GARBAGE_ARGS or SYSTEM_ERR. */
void vbl_rpc_refuse(struct vbl_rpc_request *request, enum accept_stat why);

/* Ends a request whose credentials will not do, as with AUTH_TOOWEAK. */
void vbl_rpc_deny(struct vbl_rpc_request *request, enum auth_stat why);

/* Ends a request without a reply. */
void vbl_rpc_drop(struct vbl_rpc_request *request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
