/* verbline/call.h: requests and replies, for a daemon and its clients.
 *
 * It is part of libverbline, and keeps to the rules for errors, handles and structs in verbline.h.
 * Clients and servers have loops of their own.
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

/* ---- Bodies ---- */

/* The bytes of a request or a reply. One of the program's own memory has no buffer, and is copied
 * by the call that sends it. One of 64 KiB or more that has a buffer is sent from where it lies, so
 * its bytes must not change afterwards. `data` and `size` may be narrowed to a part. */
struct vbl_body {
    const void *data;
    size_t size;
    vbl_buffer *buffer; /* the library's memory that has the bytes, or NULL */
};

/* A body of the program's own memory. C++ writes {data, size, nullptr}. */
#define VBL_BODY(data, size) ((struct vbl_body){data, size, NULL})

enum { VBL_LENDABLE = 1 }; /* shared memory, for the option `lend`; a forked child has none of it */

/* Makes a body with a buffer, and returns its bytes in `memory`, to be filled. `flags` is 0 or
 * VBL_LENDABLE. */
int vbl_body_alloc(struct vbl_body *body, size_t size, int flags, void **memory);

/* Makes the body last until vbl_body_free. It shares its buffer, or else is copied into one. */
int vbl_body_keep(struct vbl_body *body);

/* Lets go of a body from those two calls, and empties it. Its buffer goes once nothing has it. */
void vbl_body_free(struct vbl_body *body);

/* ---- Calling ---- */

struct vbl_client_options {
    size_t size;
    const struct vbl_options *connection; /* but for its data and its ways of receiving */
    const struct vbl_loop_options *loop;  /* it gets VBL_HELPER unless no_helper is set */
    int max_calls;                        /* whose outcome has not been returned yet; 4096 */
    size_t max_queued;                    /* bytes of calls that have not been sent yet; 64 MiB */
};

/* Makes a client, and starts to dial. It dials again whenever it has calls and no connection. It
 * fails only as vbl_dial does at once. */
int vbl_client_open(vbl_client **client, const char *address,
                    const struct vbl_client_options *options);

/* Ends its connections at once. Calls that have had no outcome get none. */
void vbl_client_close(vbl_client *client);

/* How a call ended. No call is ever sent twice. Unless it was answered, its status is one of:
 *   -ETIMEDOUT   its deadline has passed        -ECANCELED  it was cancelled
 *   -ECONNRESET  its connection has ended       -EMSGSIZE   it is over max_message
 *   -EPROTO      the server takes no calls      -ENOMEM     memory has run out
 * or a dial's error that dialling again would not cure, such as -EKEYREJECTED. */
struct vbl_outcome {
    void *user;
    int status;           /* 0 or a negative errno */
    bool answered;        /* the status and the body are the server's */
    bool may_have_run;    /* if not, the server has not seen the call, and never will */
    struct vbl_body body; /* the reply, or a sentence with the cause and a NUL after it */
};

/* Starts a call, which has one outcome within timeout_ms (-1 is never). Calls that are under way
 * together may run in any order. `flags` is 0 or VBL_MORE, and `id` may be NULL. -EAGAIN past
 * max_calls or max_queued: try again after an outcome. */
int vbl_client_start(vbl_client *client, struct vbl_body body, int timeout_ms, void *user,
                     int flags, uint64_t *id);

/* Gives the call the outcome -ECANCELED. -ENOENT if it has another already. */
int vbl_client_cancel(vbl_client *client, uint64_t id);

/* Does the client's work, and returns up to `max` outcomes, with the timeouts and errors of
 * vbl_wait. Their bodies last until the next wait or blocking call, unless they are kept. */
int vbl_client_wait(vbl_client *client, struct vbl_outcome *outcomes, int max, int timeout_ms);

/* A descriptor for another event loop. Call vbl_client_wait(..., 0) until it returns 0, whenever
 * that is readable. */
int vbl_client_fd(vbl_client *client);

/* Makes one call, waits for its outcome, and returns its status. `outcome` may be NULL. Other
 * calls go on meanwhile. On a VBL_INTERRUPTIBLE loop, a signal ends it with -EINTR. */
int vbl_client_call(vbl_client *client, struct vbl_body body, int timeout_ms,
                    struct vbl_outcome *outcome);

/* The connection that takes new calls, or NULL. It is for vbl_conn_info, vbl_conn_counters and
 * vbl_drop_path, until the next call on the client. */
vbl_conn *vbl_client_conn(const vbl_client *client);

/* ---- Serving ---- */

/* It is the library's, and lasts until it is answered, even if its client or its server has gone.
 */
struct vbl_request {
    struct vbl_body body;
    const char *remote, *peer_node; /* the client's first address, and its node id or "" */
    void *user;                     /* the handler's, as to link a queue; NULL at first */
};

struct vbl_server_options {
    size_t size;
    /* Gets each request, on its client's thread. That thread's other requests and replies wait
     * meanwhile, so it hands slow work to another. */
    void (*handler)(void *context, vbl_request *request);
    void *context;
    int threads;      /* that clients are dealt out to; 1 */
    int max_clients;  /* with those that have gone and left requests unanswered; 1024 */
    int max_requests; /* of one client, until their replies are sent; 256 */
    size_t
        max_bytes; /* in those requests, or one; past as much in replies, it reads none; 64 MiB */
    int drain_ms;  /* how long a drain may take; 30 s */
    const struct vbl_options *connection; /* as for a client. Set `restartable` here */
    const struct vbl_loop_options *loop;  /* for each thread; `log` is called on all of them */
};

/* Listens, and starts the threads. It fails as vbl_listen does. */
int vbl_server_open(vbl_server **server, const char *address,
                    const struct vbl_server_options *options);

/* As bound, in a form that a client takes. */
const char *vbl_server_address(const vbl_server *server);

/* Answers with a status, which is 0 or a negative errno, and a body, and ends the request. The body
 * may be the request's own. If it cannot be sent, the client gets -EMSGSIZE or -ENOMEM. */
void vbl_reply(vbl_request *request, int status, struct vbl_body body);

/* Whether its client is known to have gone, timed out or cancelled. It must still be answered. */
bool vbl_request_abandoned(const vbl_request *request);

/* Stops listening, and tells clients to make their next calls on a new connection. Calls that they
 * have already sent are served. A successor that takes the address starts this too. A signal
 * handler may call it. */
void vbl_server_drain(vbl_server *server);

/* Returns 0 once it has drained, or has given up after drain_ms. -EAGAIN after timeout_ms (-1 waits
 * for ever). */
int vbl_server_wait(vbl_server *server, int timeout_ms);

/* For a daemon's main thread: tells systemd that it is ready, and waits as vbl_server_wait does.
 * From then on until the close, SIGTERM and SIGINT drain the server, and SIGHUP reloads its keys.
 * If a reload fails, the server goes on and this returns 1: print vbl_last_error(), and call it
 * again. -EBUSY if another server of the process has the signals. */
int vbl_server_run(vbl_server *server);

/* Ends the connections that are left, waits for handlers that are running, and frees the server.
 * With the option `lend`, it also waits for clients to let go of lent replies. A handler must not
 * call it. */
void vbl_server_close(vbl_server *server);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
