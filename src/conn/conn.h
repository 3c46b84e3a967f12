/* A connection: two streams, and the link that carries them just now.
 *
 *   conn.c     made and freed              move.c     from link to link
 *   turn.c     reading, and raising events end.c      closing and ending
 *   send.c     the calls that send         receive.c  the calls that steer receiving
 *   dial.c     the dialler's hello         seek.c     the dialler's search for paths
 *   greet.c    the listener's hello        budget.c   memory for reassembly
 *   raw.c      a peer that is not verbline info.c     what a user can ask
 *   accept.c   the user's answer           hand.c     to another thread's loop
 *   remote.c   reads and writes            access.h   the files behind those
 *   hello.c    what the two ends agree on  confirm.c  the end of a stream, confirmed */
#pragma once

#include "link/link.h"
#include "options/settings.h"
#include "proto/stream.h"

enum vbl_conn_state {
    VBL_CONN_DIALLING,
    VBL_CONN_REQUESTED, /* the user has yet to answer */
    VBL_CONN_ACCEPTED,  /* the dialler has yet to choose a path */
    VBL_CONN_OPEN,
    VBL_CONN_ENDED, /* what was received may still be waiting for the user */
};

/* Sees a connection's VBL_REQUEST, CONNECTED, PATH and CLOSED first. It may change the event,
 * and returns whether the user gets it. */
typedef bool vbl_steward(vbl_conn *conn, struct vbl_event *event);

struct vbl_conn {
    struct vbl_loop *loop;
    struct vbl_link *link;
    struct vbl_path *claimable; /* the link's, if a packet can be written straight into it */
    struct vbl_access *access;  /* NULL until it is used */
    struct vbl_task turn;
    struct vbl_task tidy; /* once the user is done with a batch */
    struct vbl_task ack;
    enum vbl_conn_state state;
    enum vbl_event_type due; /* VBL_CONNECTED, VBL_PATH or VBL_NONE */

    bool may_send;
    bool backed_up; /* the link or the peer's window took less than we had */
    bool out_of_credit;
    bool dozes;        /* it is idle, and has put off what it would do now and then */
    bool awaits_flush; /* raise VBL_WRITABLE once the whole queue has left */
    bool lent;         /* the user has messages of this batch */
    bool more_to_read; /* the last turn stopped early */
    bool crowded;      /* its messages filled the batch, so its other events go first next time */
    bool again;        /* another turn is due after this batch */
    bool large_told, eof_told, closed_told;
    bool shut; /* VBL_RECORD_END is queued */
    bool closing, close_queued;
    bool raw_ended, encrypted;
    bool released; /* the user has called vbl_close or vbl_abort */
    bool judged;   /* `error` is final, whatever is still to be read */

    bool awaits_shutdown; /* VBL_SHUTDOWN has yet to be raised */
    bool confirmed_eof;
    /* One past the other end's bytes that a program has dealt with, or 0. */
    uint64_t confirmed, peer_confirmed;

    size_t max_message, longest_sent;
    size_t refused;      /* stream bytes of the longest send that awaits VBL_WRITABLE */
    size_t promised;     /* likewise of the one that it was raised for, until that is sent */
    size_t reserved;     /* likewise of vbl_reserve's room */
    size_t quick_limit;  /* send_queue, or 0 while a promise has to be looked at */
    uint64_t refused_at; /* where the stream ended at the first of those refusals */
    uint64_t flush_at;
    uint64_t marks; /* bytes at the end of our stream that are not messages */
    struct vbl_counters counters;
    struct vbl_stream stream;

    struct vbl_alarm deadline; /* for coming up, resuming or the farewell */
    struct vbl_alarm progress; /* for the linger and the deadline for acknowledgements */
    uint64_t progress_mark, progress_at, closing_at;
    size_t raw_left;           /* of the message that is being sent */
    uint64_t raw_posted;       /* where the last work that was posted ends */
    struct vbl_list former;    /* links that are kept until the peer has left them too */
    struct vbl_list retired;   /* links that are kept until the user is done with a batch */
    struct vbl_link *farewell; /* VBL_CLOSED waits a moment for it to go */

    struct vbl_list budget_node;
    size_t budget_held;
    bool budget_shrunk; /* it holds only what has come, and must ask for the rest */
    uint64_t budget_since;

    struct vbl_list node, id_node;
    uint64_t id, epoch;
    unsigned paths_used;
    unsigned losses_told; /* how many of those VBL_RESUMING has been raised for, or passed over */
    uint64_t lost_at;     /* when the connection was left with no link, or 0 */
    pid_t peer_pid;       /* 0 unless the peer runs on this host */
    unsigned peer_features;
    unsigned number; /* in this process, for the log */
    uint8_t secret[VBL_SECRET_SIZE];
    struct vbl_dialler *dialler;
    vbl_listener *listener;
    struct vbl_link *first; /* the listener's end: where the hello came, until a path is chosen */
    struct vbl_list guests; /* and the links that may be chosen */

    uint64_t last_batch;
    vbl_steward *steward;
    void *steward_data;

    struct vbl_block *answer; /* data that came with the accept or the reject */
    enum vbl_stage stage;
    char peer_node[VBL_NODE_MAX + 1];
    char why_not_shm[VBL_TEXT_MAX], why_not_rdma[VBL_TEXT_MAX];
    struct vbl_path_info info;
    struct vbl_error error;
    struct vbl_error lost; /* why the last link was */
    struct vbl_settings settings;
};

vbl_conn *vbl_conn_new(struct vbl_loop *loop, const struct vbl_settings *settings);
void vbl_conn_free(vbl_conn *conn);

/* hello.c */
/* What both ends put in their hello. */
struct vbl_control vbl_conn_hello(const vbl_conn *conn);
/* The same for two processes that see each other's pids, or 0 if that cannot be known. */
uint64_t vbl_host_id(void);
/* Returns what is wrong with the peer's, or NULL. */
const char *vbl_hello_fault(const struct vbl_control *hello);
/* Takes the peer's id and the smaller limits. */
void vbl_conn_agree(vbl_conn *conn, const struct vbl_control *hello);
/* If the connection is on a worse path. */
void vbl_conn_log_reason(vbl_conn *conn, enum vbl_path_kind path);
/* Takes the reasons that the packet has. */
void vbl_conn_take_reasons(vbl_conn *conn, const struct vbl_control *control);

/* move.c */
/* The streams go on over this link. `use` has the epoch, and what else the peer is to be told. */
void vbl_conn_use(vbl_conn *conn, struct vbl_link *link, struct vbl_control *use);
/* The peer has moved too. */
void vbl_conn_drop_former(vbl_conn *conn);
/* Closes or dismisses the retired links. */
void vbl_conn_drop_retired(vbl_conn *conn);
/* The link has failed: the connection waits for another, or ends. */
void vbl_conn_lose_link(vbl_conn *conn);
/* Starts the time within which another link must come, after `lost`. */
void vbl_conn_await_link(vbl_conn *conn);
/* A link has come, or the connection is ending. */
void vbl_conn_stop_awaiting(vbl_conn *conn);
/* How many of this process's accepted connections are waiting for a link. */
size_t vbl_conns_awaiting(void);
/* Takes the link out of use, to be dismissed if it is `ending` and closed otherwise. */
void vbl_conn_retire_link(vbl_conn *conn);

static inline bool vbl_conn_can_resume(const vbl_conn *conn)
{
    return conn->settings.options.resume_ms && conn->info.kind != VBL_SHM && !conn->settings.raw;
}

static inline bool vbl_conn_is_resuming(const vbl_conn *conn)
{
    return conn->state == VBL_CONN_OPEN && !conn->link;
}

static inline bool vbl_conn_has_unsent(const vbl_conn *conn)
{
    return conn->stream.queue.sent < conn->stream.queue.end ||
           (conn->link && vbl_link_has_unsent(conn->link));
}

/* confirm.c */
/* Whether the connection cannot end well until the peer's program confirms our stream's end. */
static inline bool vbl_conn_awaits_confirmation(const vbl_conn *conn)
{
    return conn->shut && conn->settings.options.confirm_eof &&
           (conn->peer_features & VBL_CONFIRMS_EOF) &&
           conn->peer_confirmed <= conn->stream.queue.end - conn->marks;
}

/* Confirms as much of the peer's stream as the user has surely seen. */
void vbl_conn_confirm(vbl_conn *conn);
bool vbl_conn_shutdown_is_due(const vbl_conn *conn);

/* end.c */
/* Ends it for want of a link; `why` follows the cause of the loss, and may be "". */
void vbl_conn_give_up(vbl_conn *conn, const char *why);
void vbl_conn_watch_progress(vbl_conn *conn);

/* Ends it, unless it has ended. The peer is told `reason`, with the sentence. */
void vbl_conn_end(vbl_conn *conn, enum vbl_bye reason, int code, const char *format, ...)
    VBL_PRINTF(4);
/* Ends it because the incoming stream cannot be followed; `code` is the inbox's. */
void vbl_conn_garbled(vbl_conn *conn, int code);
/* Limits how long VBL_CLOSED waits for `farewell`. */
void vbl_conn_wait_for_farewell(vbl_conn *conn);
/* Takes a close a step further, and ends the connection if the marks say that it is over. */
void vbl_conn_check_done(vbl_conn *conn);

static inline char *vbl_conn_why_not(vbl_conn *conn, enum vbl_path_kind path)
{
    return path == VBL_SHM ? conn->why_not_shm : conn->why_not_rdma;
}

/* conn.c */
void vbl_conn_add_traffic(const vbl_conn *conn, struct vbl_counters *sum);
/* It has been dozing, and is in use again. */
void vbl_conn_rouse(vbl_conn *conn);
void vbl_conn_log(const vbl_conn *conn, enum vbl_log_level level, const char *format, ...)
    VBL_PRINTF(3);
/* Logs and counts a path that did not come up. `conn` may be NULL. */
void vbl_handshake_failed(struct vbl_loop *loop, vbl_conn *conn, const char *text);

static inline struct vbl_event *vbl_conn_emit(vbl_conn *conn, enum vbl_event_type type)
{
    conn->last_batch = conn->loop->batch.serial;
    return vbl_emit(&conn->loop->batch, type, conn, conn->stream.inbox.user);
}

/* Shows the last event, which is the connection's, to its steward. */
static inline void vbl_conn_consult(vbl_conn *conn)
{
    struct vbl_batch *batch = &conn->loop->batch;
    if (conn->steward && !conn->steward(conn, &batch->events[batch->count - 1]))
        batch->count--;
}

/* turn.c */
void vbl_conn_init_tasks(vbl_conn *conn);

/* send.c */
void vbl_conn_transmit(vbl_conn *conn, bool ack);
/* Fails the call, with the reason why a message of this size cannot be sent now. */
int vbl_conn_refuse(vbl_conn *conn, size_t size);
int vbl_conn_send_mark(vbl_conn *conn, uint32_t mark);
/* Queues a read or a write, which stays where it is until its VBL_DONE. */
int vbl_conn_send_work(vbl_conn *conn, const struct vbl_work *work);
/* Whether the sends that were refused have their room. */
bool vbl_conn_is_writable(const vbl_conn *conn);
/* VBL_WRITABLE is being raised: keeps that room, whatever else is sent first. */
void vbl_conn_promise_room(vbl_conn *conn);

/* raw.c */
void vbl_raw_transmit(vbl_conn *conn);
void vbl_raw_post(vbl_conn *conn);
/* Returns whether there is more to deliver. */
bool vbl_raw_refill(vbl_conn *conn);

/* remote.c */
/* Makes a VBL_DONE event of one whose data is a vbl_work, and frees that. */
void vbl_work_done(struct vbl_event *event);

/* budget.c */
/* Gives the current message a buffer, or queues the connection for one. Fails with -ENOMEM. */
int vbl_budget_ask(vbl_conn *conn);
void vbl_budget_leave(vbl_conn *conn);
/* The connection has been paused, or unpaused. */
void vbl_budget_pause(vbl_conn *conn);
void vbl_budget_unpause(vbl_conn *conn);
