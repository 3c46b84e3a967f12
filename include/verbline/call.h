/* verbline/call.h: requests and replies, for a daemon and its clients.
 *
 * This header is part of libverbline, and follows the rules for errors, handles and structs in
 * verbline.h. Clients and servers have loops of their own.
 *
 * Threads.  A client belongs to one thread at a time. A server, a request and a body may be used
 * from any thread.
 *
 * Forks.  Clients, servers and requests stay with the parent. The child may only close them. */
#ifndef VERBLINE_CALL_H
#define VERBLINE_CALL_H

#include <verbline/verbline.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct vbl_buffer vbl_buffer;
typedef struct vbl_client vbl_client;
typedef struct vbl_request vbl_request;
typedef struct vbl_server vbl_server;

/* ---- Bodies ----
 * A body is the bytes of a request or a reply. It lies either in the program's own memory or in a
 * buffer, which is reference-counted memory of the library's. Large requests and replies arrive in
 * buffers, and on RDMA the cards move a large body from buffer to buffer.
 *
 * On shared memory, a body is copied into the ring buffer and out of it, unless both ends set the
 * option `lend` and the body was made with VBL_LENDABLE. A reply is then not copied at all, and a
 * request is copied once. The client holds such a reply until its next wait.
 *
 * A process keeps up to 64 MiB of free buffers. At most 256 MiB of buffers are registered with the
 * cards at a time, and at most 64 buffers are lendable. Bodies in any others are copied. */

/* The call that sends a body copies it, unless it has a buffer and 64 KiB or more. Such a body is
 * sent from where it lies, so its bytes must not change afterwards. You may narrow `data` and
 * `size` to a part of the body. */
struct vbl_body {
    const void *data;
    size_t size;
    vbl_buffer *buffer; /* The buffer that holds the bytes, or NULL for the program's memory. */
};

/* Makes a body of the program's own memory. In C++, write {data, size, nullptr}. */
#define VBL_BODY(data, size) ((struct vbl_body){data, size, NULL})

/* This flag puts a buffer in shared memory, for the option `lend`. A forked child does not inherit
 * that memory. */
enum { VBL_LENDABLE = 1 };

/* Creates a body with a buffer, and sets `memory` to its bytes, for the caller to fill. `flags` is
 * 0 or VBL_LENDABLE. */
int vbl_body_alloc(struct vbl_body *body, size_t size, int flags, void **memory);

/* Makes the body last until vbl_body_free, for example beyond its request. It takes a reference to
 * the body's buffer, or copies the body into a new one. */
int vbl_body_keep(struct vbl_body *body);

/* Releases a body from vbl_body_alloc or vbl_body_keep, and empties the struct. The buffer is freed
 * once nothing refers to it, so you may release a body as soon as you have sent it. */
void vbl_body_free(struct vbl_body *body);

/* ---- Calling ---- */

struct vbl_client_options {
    size_t size;
    /* The options of its connections. They must not set data, stream, large or confirm_eof, and
     * max_message must be at least 64 KiB. Default: those of vbl_options. */
    const struct vbl_options *connection;
    /* The options of its loop, which also gets VBL_HELPER unless the connection has no_helper.
     * Default: those of vbl_loop_options. */
    const struct vbl_loop_options *loop;
    /* The most calls whose outcomes have not been returned yet, up to 65,536. Default: 4096. */
    int max_calls;
    size_t max_queued; /* The most bytes in calls that have not been sent yet. Default: 64 MiB. */
};

/* Creates a client, and starts to dial. It fails only for a bad option, a raw address, or a reason
 * for which vbl_dial fails at once.
 *
 * Whenever the client has calls and no connection, it dials again, at most 500 ms apart, and the
 * calls wait until their deadlines. They fail at once for a fault that dialling again would not
 * cure, such as a wrong key or a host name that has never been found. Waiting calls make progress
 * only inside vbl_client_wait and vbl_client_call. */
int vbl_client_open(vbl_client **client, const char *address,
                    const struct vbl_client_options *options);

/* Ends the client's connections at once, and frees it. Calls that have had no outcome get none. */
void vbl_client_close(vbl_client *client);

/* An outcome says how a call ended. No call is ever sent twice. If the call was not answered, the
 * status is a dial's error that dialling again would not cure, such as -EKEYREJECTED, or one of
 * these:
 *   -ETIMEDOUT   The call's deadline has passed.
 *   -ECANCELED   The call was cancelled.
 *   -ECONNRESET  Its connection has ended.
 *   -EMSGSIZE    It is longer than max_message.
 *   -EPROTO      The server does not take calls.
 *   -ENOMEM      Memory has run out. */
struct vbl_outcome {
    void *user;           /* The pointer that vbl_client_start was given. */
    int status;           /* 0 or a negative errno. */
    bool answered;        /* The status and the body come from the server. */
    bool may_have_run;    /* If this is false, the server has not seen the call, and never will. */
    struct vbl_body body; /* The reply, or else a sentence with the cause and a NUL after it. */
};

/* Starts a call, which has exactly one outcome within timeout_ms. A timeout of -1 means no limit.
 * Calls that are under way together may run in any order. `flags` is 0 or VBL_MORE. Unless `id` is
 * NULL, it receives the id that vbl_client_cancel takes. Past max_calls or max_queued this fails
 * with -EAGAIN: try again after an outcome. */
int vbl_client_start(vbl_client *client, struct vbl_body body, int timeout_ms, void *user,
                     int flags, uint64_t *id);

/* Gives the call the outcome -ECANCELED. Fails with -ENOENT if it already has an outcome. */
int vbl_client_cancel(vbl_client *client, uint64_t id);

/* Does the client's work, stores up to `max` outcomes, and returns how many. Its timeouts and
 * errors are those of vbl_wait. The bodies last until the next vbl_client_wait or vbl_client_call,
 * unless you keep them with vbl_body_keep. */
int vbl_client_wait(vbl_client *client, struct vbl_outcome *outcomes, int max, int timeout_ms);

/* Returns a descriptor for another event loop to watch. Whenever it is readable, call
 * vbl_client_wait(..., 0) until that returns 0. */
int vbl_client_fd(vbl_client *client);

/* Makes one call, waits for its outcome, and returns its status. `outcome` may be NULL. Other calls
 * continue meanwhile. On a loop with VBL_INTERRUPTIBLE, a signal ends it with -EINTR. */
int vbl_client_call(vbl_client *client, struct vbl_body body, int timeout_ms,
                    struct vbl_outcome *outcome);

/* Returns the connection that takes new calls, or NULL. It may be passed to vbl_conn_info,
 * vbl_conn_counters and vbl_drop_path, until the next call on the client. */
vbl_conn *vbl_client_conn(const vbl_client *client);

/* ---- Serving ---- */

/* The library owns a request. It stays valid until vbl_reply, even if its client or its server has
 * gone. */
struct vbl_request {
    struct vbl_body body;
    const char *remote, *peer_node; /* The client's first address, and its node id or "". */
    void *user; /* For the handler's own use, such as linking a queue. It is NULL at first. */
};

/* A client holds further calls back when it reaches max_requests or max_bytes. The server
 * disconnects one that ignores those limits. */
struct vbl_server_options {
    size_t size;
    /* This callback gets each request, on its client's thread. That thread's other requests and
     * replies wait meanwhile, so it should hand slow work to another thread. It is required. */
    void (*handler)(void *context, vbl_request *request);
    void *context; /* The first argument of the handler. */
    int threads;   /* How many threads the clients are shared among, up to 1024. Default: 1. */
    /* The most clients, counting those that have gone and left requests unanswered. Past this, a
     * new client keeps dialling. Default: 1024. */
    int max_clients;
    /* The most requests of one client whose replies have not been sent, up to 65,536.
     * Default: 256. */
    int max_requests;
    /* The most bytes in those requests, up to 1 GiB, though one request is always allowed. The
     * server also stops reading from a client that leaves this many bytes of replies unread.
     * Replies to requests that the handler already has come on top of that. Default: 64 MiB. */
    size_t max_bytes;
    int drain_ms; /* How long a drain may take. Default: 30 s. */
    /* The options of its listener, with the same limits as for a client. Set `restartable` here.
     * Default: those of vbl_options. */
    const struct vbl_options *connection;
    /* The options of each thread's loop. Any of the threads may call `log`. Default: those of
     * vbl_loop_options. */
    const struct vbl_loop_options *loop;
};

/* Listens, and starts the server's threads. It fails as vbl_listen does. */
int vbl_server_open(vbl_server **server, const char *address,
                    const struct vbl_server_options *options);

/* Returns the bound address, in a form that vbl_client_open takes. */
const char *vbl_server_address(const vbl_server *server);

/* Answers the request with a status and a body, and frees the request. The status is 0 or a
 * negative errno. The body may be the request's own. If it cannot be sent, the client gets
 * -EMSGSIZE or -ENOMEM.
 *
 * A reply under 64 KiB overtakes larger ones that are waiting, so it is behind at most 4 MiB or one
 * large reply. A body over 4 MiB, whether of a request or a reply, leaves only once everything
 * before it is acknowledged, which takes a round trip. */
void vbl_reply(vbl_request *request, int status, struct vbl_body body);

/* Returns whether the client is known to have gone, timed out or cancelled the call. The request
 * must still be answered. */
bool vbl_request_abandoned(const vbl_request *request);

/* Starts to drain the server: it stops listening, and tells clients to make their next calls on a
 * new connection. It serves the calls that they have already sent, and closes a client that has
 * been quiet for a second. A new server that takes over the address starts a drain too. A signal
 * handler may call this. */
void vbl_server_drain(vbl_server *server);

/* Returns 0 once the server has drained, or has given up after drain_ms. Fails with -EAGAIN after
 * timeout_ms, where -1 waits for ever. */
int vbl_server_wait(vbl_server *server, int timeout_ms);

/* Tells systemd that the server is ready, and waits as vbl_server_wait does. Call it on a daemon's
 * main thread. From then on until vbl_server_close, SIGTERM and SIGINT drain the server, and SIGHUP
 * reloads its keys. If a reload fails, the server continues and this returns 1: print
 * vbl_last_error(), and call it again. Fails with -EBUSY if another server in the process handles
 * the signals. */
int vbl_server_run(vbl_server *server);

/* Ends the remaining connections, waits for running handlers, and frees the server. With the option
 * `lend`, it also waits for clients to release lent replies. A handler must not call it. */
void vbl_server_close(vbl_server *server);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
