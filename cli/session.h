/* What every command runs in: a loop that stops on a signal, and its events one at a time. */
#ifndef CLI_SESSION_H
#define CLI_SESSION_H

#include <verbline/verbline.h>

#include "args.h"
#include "process.h"

#define SESSION_EVENTS 256

struct session {
    const struct args *args;
    vbl_loop *loop;
    const char *address; /* a command may change these two before it listens or dials */
    struct vbl_options options;
    vbl_keyring *keyring;
    vbl_listener *listener;         /* once session_listen has made it */
    void (*step)(const char *line); /* if set, gets the library's whole log */
    bool serves_once;               /* so SIGHUP ends it even if it has keys */
    bool stopped;                   /* by SIGINT, SIGTERM or SIGHUP */
    bool broken;                    /* the loop failed, and that has been said */
    char why_not_rdma[512];         /* as last said */
    struct session *next_worker;    /* --metrics adds its counters to ours */
    void (*add_metrics)(void *context, vbl_metrics *page); /* and these, if it is set */
    void *metrics_context;
    int next, count;
    struct vbl_event events[SESSION_EVENTS];
};

/* Functions that return int return an exit status, and have said what went wrong. */
int session_open(struct session *session, const struct args *args, void (*step)(const char *));
/* For a copy of a session that another thread is to run: gives it a loop of its own. */
int session_open_loop(struct session *session);
void session_close(struct session *session);

/* Reads the keys into a keyring, unless it has: a file may be a pipe, or may change. */
int session_keep_key(struct session *session);

/* Once it listens: tells systemd so, and has SIGHUP reload the keys if there are any. */
void session_become_server(const struct session *session);

/* The parts are empty if the address is bad, which is left for a listen or a dial to report. */
struct vbl_address_info address_parts(const char *address);

/* Listens on the session's address, and on that of --metrics, and says so. */
int session_listen(struct session *session);

/* Starts to connect to the session's address. */
int session_dial(struct session *session, vbl_conn **conn);

/* Turns a request down, with the reason if its path can carry one. */
void turn_down(vbl_conn *conn, const char *reason);

static inline bool is_news_of_path(const struct vbl_event *event)
{
    return event->type == VBL_CONNECTED || event->type == VBL_PATH || event->type == VBL_RESUMING;
}

/* For those events: says the path and why each better one was passed over, or that it is lost. */
void session_say_path(struct session *session, const struct vbl_event *event);

/* A connection may start on TCP while RDMA is still being tried. No event tells if that fails. */
void session_say_late_reason(struct session *session, const vbl_conn *conn);

bool session_refill(struct session *session, int timeout_ms);

/* NULL after timeout_ms, and from then on once the session is stopped or broken. */
static inline struct vbl_event *session_next(struct session *session, int timeout_ms)
{
    if (session->next == session->count && !session_refill(session, timeout_ms))
        return NULL;
    return &session->events[session->next++];
}

/* The same, up to a time of now_ns. */
struct vbl_event *session_next_by(struct session *session, uint64_t end_ns);

/* For a client with one connection: skips to the next event of `type`. NULL as above, or if the
 * connection ends first, which breaks the session. */
struct vbl_event *session_await(struct session *session, enum vbl_event_type type, int timeout_ms);

/* Sends, waiting for room if need be. False if the session has ended. */
bool session_send(struct session *session, vbl_conn *conn, const void *data, size_t size,
                  int flags);

/* Closes a client's connection and waits for the verdict. */
int session_hang_up(struct session *session, vbl_conn *conn);

/* For work that a signal or a broken session cut short. Returns STATUS_FAILED. */
int session_cut_short(const struct session *session);

/* A filled buffer to free(). NULL, with the reason said, if `conn` cannot carry that much. */
void *message_for(const vbl_conn *conn, size_t size);

/* Whether a better path is still being tried. */
bool may_yet_rise(const vbl_conn *conn);

const char *path_of(const vbl_conn *conn);

#endif
