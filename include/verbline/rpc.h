/* libverbline-rpc: ONC RPC on verbline, for programs that use libtirpc.
 *
 * Addresses.  rdma://HOST:PORT is RPC-over-RDMA version 1 (RFC 8166 and 8797), as Linux's NFS
 * speaks it, and tcp://HOST:PORT is record marking (RFC 5531), as libtirpc speaks it. Any other
 * address uses verbline's own protocol, with its choice of path, keys and resuming, and needs this
 * library at both ends.
 *
 * Terms.  On rdma://, a short message travels inline, which means in one SEND. A longer one goes
 * through a chunk, which is client memory that the server reads or writes by RDMA. A chunk consists
 * of segments. Each unanswered call holds one of the connection's credits.
 *
 * Errors.  A call that fails returns NULL or a negative errno, and vbl_last_error() describes the
 * failure. It does so after a failed clnt_call too.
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

/* Marks a member of a procedure's arguments or results, as in VBL_RPC_MARK(READ3args, count). */
#define VBL_RPC_MARK(type, member) (offsetof(type, member) + 1)

/* Tells rdma:// which data of a procedure to place directly, and how much room its results need.
 * Both ends can use the same table, in which each entry is a VBL_INIT(struct vbl_rpc_binding, ...).
 *
 * A marked item is a variable-length opaque that may travel in a chunk of its own. The mark names
 * its `char *` member. The server reads a marked argument straight from the caller's memory. If
 * result_count is marked too, and the result item's pointer is set before the call, it must point
 * to a buffer of that many bytes, and the server writes straight into it. The server's own XDR
 * routines copy each item once. Data that RPCSEC_GSS signs or encrypts is never placed directly.
 *
 * The program's memory is registered for one call, and revoked before that call ends. */
struct vbl_rpc_binding {
    size_t size;
    rpcprog_t program;
    rpcvers_t version;
    rpcproc_t procedure;
    /* The marks of the items in the arguments and in the results. Default: none. */
    size_t argument, result;
    /* The mark of the u_int argument that limits the size of the result item. Default: none. */
    size_t result_count;
    /* The limit on that size if there is no result_count. Default: the options' max_results. */
    size_t max_item;
    /* The most bytes of encoded results, not counting a marked item. Default: the options'
     * max_results. */
    size_t max_results;

    /* These functions replace the three marks for an item that has no fixed place, as in NFSv4's
     * COMPOUND. The first two return the address of the item's `char *`, or NULL if there is no
     * item. find_result is also called on partly decoded results, whose remainder is zeroed. */
    char **(*find_argument)(void *arguments);
    char **(*find_result)(void *results);
    /* Returns the limit on the size of the result item, or 0 if this call has none. */
    size_t (*count_result)(void *arguments);
};

/* The options of a client or a server. Everything that they point to is copied, except log_context.
 *
 * Pinned memory.  An rdma:// connection pins about 520 KiB. A client also pins max_results for each
 * call in flight that has results, or less if `ulimit -l` leaves no room for that. A server pins up
 * to 4 MiB of calls and 4 MiB of replies for each connection, or one message if that is longer.
 * Calls wait while others on their connection hold the locked memory. A call that still cannot have
 * it fails with ENOMEM at the client, or with SYSTEM_ERR at the server.
 *
 * Misbehaving clients.  A server takes no more calls from a client that does not read its replies.
 * On rdma://, it answers a header of another version with ERR_VERS, and any other bad header with
 * ERR_CHUNK, as it does one with over 128 segments or 8 write chunks. The connection stays up. */
struct vbl_rpc_options {
    size_t size;
    /* The connection's options, such as keys, paths, the backlog, and timeout_ms for a dial or an
     * accept. The library sets their user and owner itself, and sets their sizes, depths and
     * delivery from the fields below. Default: the defaults of a dial or a listener. */
    const struct vbl_options *connection;
    /* The most connections that a server has at once. Any more are turned away. On rdma://, a
     * client whose host vanishes loses its place after liveness_ms. Default: 1024. */
    int max_connections;
    /* The most unanswered calls on a connection, up to 1024. Further calls wait. On rdma://, a
     * server grants this many, and cuts off a client that has twice as many. A client there uses
     * one until the first reply, and then the smaller of this and the grant. Default: 32. */
    int credits;
    /* The longest call or reply, from 4 KiB to 1 GiB. A longer call gets ERR_CHUNK on rdma://, ends
     * its connection on tcp://, and is not sent on other addresses. A longer reply becomes
     * SYSTEM_ERR. Default: 16 MiB. */
    size_t max_message;

    /* The fields from here to binding_count apply only to rdma://. */

    /* The longest inline messages, in whole KiB from 1 to 256. The smaller of the two ends' sizes
     * holds, or 1 KiB if the peer names none. Default: 4 KiB. */
    size_t send_size, recv_size;
    /* The room that a client offers for results. Longer results fail the call with RPC_CANTRECV and
     * EMSGSIZE. Default: 4 MiB + 64 KiB. */
    size_t max_results;
    /* Makes a client split each chunk into segments of this size, but into no more than 16.
     * Default: no splitting. */
    size_t segment_size;
    /* An array of binding_count bindings. Default: none. */
    const struct vbl_rpc_binding *bindings;
    size_t binding_count;

    /* A log callback, as for a loop. A server warns of each call or client that it turns away. The
     * loops of vbl_svc_create and vbl_clnt_create log here too. */
    void (*log)(void *context, enum vbl_log_level level, const char *line);
    void *log_context;
    enum vbl_log_level log_level; /* The most detailed level to log. Default: VBL_LOG_INFO. */
};

/* Describes a client or a server. No string is NULL. The strings and `conn` are valid until the
 * loop next waits. The counts are totals since the start. */
struct vbl_rpc_info {
    size_t size;
    const char *address;         /* The address that a server has bound, or that a client dials. */
    vbl_conn *conn;              /* A client's connection, or NULL if it is not connected. */
    const char *error;           /* Why a client last failed to connect or send, or "". */
    int status;                  /* The same failure as a negative errno, or 0. */
    int credits;                 /* The credits that a client on rdma:// was granted. */
    size_t send_size, recv_size; /* The inline sizes that a client on rdma:// agreed to. */
    int most_in_flight;          /* The most unanswered calls that one connection has had. */
    uint64_t connections, calls;
    uint64_t long_calls, long_replies;  /* Whole messages that went through a chunk. */
    uint64_t read_chunks, write_chunks; /* Items that were placed directly. */
    uint64_t transport_errors;          /* RDMA_ERROR messages, sent or received. */
};

/* ---- For rpcgen programs ---- */

/* Listens, and registers the transport with libtirpc, for svc_reg and svc_run. On failure it
 * returns NULL and sets errno. svc_destroy ends the transport, and gives the last replies a second
 * to leave, or the connection's linger_ms. In a forked child, an inherited transport logs an error
 * and ends.
 *
 * A transport's xp_fd is not a socket. The addresses are in xp_ltaddr and xp_rtaddr, and are
 * AF_UNIX on shm://. Each TCP connection takes two descriptors. A busy transport keeps svc_run from
 * its other transports for about 250 microseconds at a time.
 *
 * Replying later.  svc_sendreply and svc_getargs work from any thread, and after the dispatcher has
 * returned. Each unanswered call keeps its own rq_xprt, so use xp_fd to tell connections apart. The
 * two functions return FALSE, and vbl_last_error() says why, in the following three cases.
 *
 * First, the client has gone or the server has been destroyed. The newest 4,096 transports that
 * await a reply stay valid, so that this can be reported. Second, the reply comes from a forked
 * child. Third, a later call has taken the transport, and the client is then cut off. A connection
 * keeps twice as many transports as its credits for one procedure, and eight times as many in all,
 * but only one for RPCSEC_GSS. */
SVCXPRT *vbl_svc_create(const char *address, const struct vbl_rpc_options *options);

/* Describes the server behind a transport from vbl_svc_create, or behind the rq_xprt of one of its
 * requests. It fails with -EINVAL for any other transport. */
int vbl_svc_info(SVCXPRT *transport, struct vbl_rpc_info *info);

/* Dials, waits for the connection, and returns a handle for rpcgen's stubs. On failure it returns
 * NULL and sets rpc_createerr. clnt_destroy ends the handle. Threads may share it, and their calls
 * then take turns. In a forked child, a call on an inherited handle fails.
 *
 * CLGET_FD gives the descriptor of the handle's loop, which is not a socket. CLGET_SVC_ADDR gives
 * the server's address, which is AF_UNIX on shm://. On tcp:// and rdma://, the client dials from a
 * reserved port if it may, as libtirpc does, because a `secure` NFS export needs that.
 *
 * On verbline's own addresses, a helper thread resumes the connection between calls. With the
 * connection's no_helper option, the next call resumes it, or dials again if it is too late.
 *
 * One-way calls.  A call with a timeout of zero, whether from clnt_call or CLSET_TIMEOUT, has been
 * sent when it returns RPC_TIMEDOUT. A batched call may be held back until the next call.
 * clnt_destroy and exit wait up to 25 s, or the handle's timeout, until the server has them all. If
 * a connection ends with such calls that may not have arrived, the next call fails and says so.
 * With a server on rdma:// that does not use this library, unanswered calls use up their
 * credits. */
CLIENT *vbl_clnt_create(const char *address, rpcprog_t program, rpcvers_t version,
                        const struct vbl_rpc_options *options);

/* Describes a handle from vbl_clnt_create. It fails with -EINVAL for any other handle. */
int vbl_clnt_info(CLIENT *client, struct vbl_rpc_info *info);

/* ---- Many calls at once, on a loop ---- */

typedef struct vbl_rpc vbl_rpc;
typedef struct vbl_rpc_client vbl_rpc_client;
typedef struct vbl_rpc_server vbl_rpc_server;

/* Prepares a loop for any number of RPC clients and servers. The loop may have other connections
 * too. */
int vbl_rpc_open(vbl_loop *loop, vbl_rpc **rpc);

/* Takes the events that vbl_wait returned. It acts on those that belong to RPC clients and servers,
 * runs their callbacks, and changes their type to VBL_NONE. `events` may be a copy, as long as the
 * array that vbl_wait filled still exists. A callback may call anything except vbl_rpc_handle,
 * vbl_rpc_close and vbl_wait. */
void vbl_rpc_handle(vbl_rpc *rpc, struct vbl_event *events, int count);

/* Closes the clients and servers, frees unanswered requests, and runs the loop until everything
 * queued has been sent. Other events are lost meanwhile, so call it just before vbl_loop_close. */
void vbl_rpc_close(vbl_rpc *rpc);

/* ---- Calling ---- */

/* Makes a client and starts to connect. Calls wait until the connection is up. It fails at once
 * where vbl_dial would. When a connection ends, its calls fail, and the next call dials again. No
 * call is ever sent twice. */
int vbl_rpc_dial(vbl_rpc *rpc, const char *address, rpcprog_t program, rpcvers_t version,
                 const struct vbl_rpc_options *options, vbl_rpc_client **client);

/* Frees the client. Unfinished calls end with RPC_INTR before it returns. */
void vbl_rpc_client_close(vbl_rpc_client *client);

/* Describes the client and its present connection. */
int vbl_rpc_client_info(const vbl_rpc_client *client, struct vbl_rpc_info *info);

/* Describes a call to make. The arguments are encoded at once, except for a marked item. That item,
 * the results and `auth` belong to the library until `done` runs. After that no device touches
 * them, however the call ended.
 *
 * When a call on rdma:// times out, its read chunks and the program's buffers are revoked, and
 * later calls take a new connection. The old one ends with its last call, or as soon as the server
 * uses a revoked chunk. Until then, only the device's key keeps that server from memory that is
 * registered again. A context of RPCSEC_GSS takes one call at a time. */
struct vbl_rpc_call {
    size_t size;
    rpcproc_t procedure;
    xdrproc_t encode; /* Encodes the arguments. NULL means that there are none. */
    void *arguments;
    xdrproc_t decode; /* Decodes the results. NULL means that there are none. */
    void *results;    /* Zero the results first, as for clnt_call, and free them with xdr_free. */
    AUTH *auth;       /* The credentials. Default: AUTH_NONE. */
    int timeout_ms;   /* How long to wait for the reply, or VBL_OFF for ever. Default: 25 s. */
    int flags;        /* VBL_MORE lets the call share a transfer with the next. Default: 0. */
    /* Runs once, when the call has ended. After a failure, vbl_last_error() describes it. If this
     * is NULL, the call expects no reply. */
    void (*done)(void *context, const struct rpc_err *outcome);
    void *context;
};

/* Starts a call, and copies the struct. A call that finds no credit or room waits its turn. If this
 * function fails, `done` does not run:
 *   -EINVAL    the XDR routine cannot encode the arguments
 *   -EMSGSIZE  the arguments are longer than max_message
 *   -ENOMEM    memory cannot be allocated or pinned
 *   -EPIPE     the client is being closed */
int vbl_rpc_start(vbl_rpc_client *client, const struct vbl_rpc_call *call);

/* ---- Serving ---- */

/* A call that a server has received. It belongs to the library, and is valid until the program ends
 * it. */
struct vbl_rpc_request {
    size_t size;
    uint32_t xid;
    rpcprog_t program;
    rpcvers_t version;
    rpcproc_t procedure;
    /* The two ends' addresses, which are AF_UNIX on shm://. */
    const struct sockaddr *local, *remote;
    /* The AUTH_SYS credentials, which are valid until the handler returns, or NULL for any other
     * kind. This server refuses RPCSEC_GSS. */
    const struct authunix_parms *sys;
};

/* Handles the calls to one program, including procedure 0. It must end each request once, now or
 * later, with vbl_rpc_reply, vbl_rpc_refuse, vbl_rpc_deny or vbl_rpc_drop. */
typedef void vbl_rpc_handler(void *context, struct vbl_rpc_request *request);

/* Starts a server, which has no programs yet. It fails as vbl_listen does. */
int vbl_rpc_listen(vbl_rpc *rpc, const char *address, const struct vbl_rpc_options *options,
                   vbl_rpc_server **server);

/* Sends the calls for one version of a program to `handler`. It fails with -EEXIST if that version
 * has a handler already. */
int vbl_rpc_register(vbl_rpc_server *server, rpcprog_t program, rpcvers_t version,
                     vbl_rpc_handler *handler, void *context);

/* Stops listening, ends the connections and frees the server. Replies that were already made are
 * still sent. The program must still end the requests that it holds. */
void vbl_rpc_server_close(vbl_rpc_server *server);

/* Describes the server. The counts cover all the connections that it has had. */
int vbl_rpc_server_info(const vbl_rpc_server *server, struct vbl_rpc_info *info);

/* Decodes a request's arguments into zeroed memory. Free them with xdr_free, even after a failure.
 * It fails with -EBADMSG if they cannot be decoded, and with -EINVAL outside the handler. */
int vbl_rpc_arguments(struct vbl_rpc_request *request, xdrproc_t decode, void *arguments);

/* Ends a request with results, which are encoded at once. `encode` is NULL if there are none. The
 * request is ended even if this fails. -EPIPE means that the client has gone. After any other
 * failure, the client is sent an error. */
int vbl_rpc_reply(struct vbl_rpc_request *request, xdrproc_t encode, void *results);

/* Ends a request with PROC_UNAVAIL, GARBAGE_ARGS or SYSTEM_ERR. */
void vbl_rpc_refuse(struct vbl_rpc_request *request, enum accept_stat why);

/* Ends a request whose credentials are not accepted, with a reason such as AUTH_TOOWEAK. */
void vbl_rpc_deny(struct vbl_rpc_request *request, enum auth_stat why);

/* Ends a request without a reply. */
void vbl_rpc_drop(struct vbl_rpc_request *request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
