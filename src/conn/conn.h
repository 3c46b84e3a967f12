/* A connection: two streams, and the link that carries them just now.
 *
 * It is made of parts. Once it is made, only the file that a part is named after writes that part.
 * The files' functions are declared below from the bottom up: each calls only those before it.
 *
 * Where a lower layer needs a higher one, it calls through a small table. A link calls its
 * vbl_link_owner (link/link.h). A connection calls its vbl_framing (framing.h), and its vbl_role,
 * which dial/dialler.c and listen/accepted.c implement. No more than three files may call each
 * other in a cycle.
 *
 * Whatever a peer can make grow has a limit:
 *
 * - Unread data is at most the window and one message. Past that, the sender waits.
 * - Unacknowledged data is at most send_queue or one message, and one more message after a refusal.
 *   Past that, a send fails with -EAGAIN.
 * - Messages over 64 KiB that are being assembled have reassembly_budget per loop, and one message
 *   more if only paused connections hold it. Past that, they wait in turn. A holder that is not
 *   paused, and keeps others waiting past reassembly_timeout_ms, is ended. See budget.c.
 * - Rails are at most the smaller of the two ends' `rails`. A further path is closed.
 * - A connection has at most 131,072 grants and 1024 loans, and ends if the peer sends more. It has
 *   at most 4096 mappings, and past those the bytes are copied.
 * - Pinned memory is at most pinned_budget per loop, and `ulimit -l` per process. Past that, a new
 *   connection stays on TCP and is told why. */
#pragma once

#include "base/helper.h"
#include "options/settings.h"
#include "rma/rma.h"

enum vbl_conn_state {
    VBL_CONN_DIALLING,
    VBL_CONN_REQUESTED, /* The program has yet to accept it. */
    VBL_CONN_ACCEPTED,  /* The dialler has yet to choose a path. */
    VBL_CONN_OPEN,
    VBL_CONN_RESUMING, /* It has lost its link, and waits for another. */
    VBL_CONN_ENDED,    /* What was received may still be waiting for the program. */
    VBL_CONN_CLOSED,   /* VBL_CLOSED has been raised. */
};

/* The sending side. It has work in each turn from END_UNCONFIRMED on, which explains the order. */
enum vbl_tx_state {
    VBL_TX_UNACCEPTED, /* The request has not been accepted. */
    VBL_TX_OPEN,
    VBL_TX_STOPPED,         /* The connection ended before a mark was due. */
    VBL_TX_END_QUEUED,      /* The END mark is queued. */
    VBL_TX_END_UNCONFIRMED, /* END is queued, and VBL_SHUTDOWN is still to come. */
    VBL_TX_CLOSING,         /* vbl_close has been called, and the CLOSE mark has to wait. */
    VBL_TX_CLOSE_QUEUED,    /* The CLOSE mark is queued. */
};

/* What a connection needs from the dialler or the listener that made it. */
struct vbl_role {
    bool dials;
    void (*on_link_lost)(vbl_conn *conn); /* It has begun to wait for another link. */
    void (*on_busy)(vbl_conn *conn);      /* It was idle, and is in use again. This may be NULL. */
    void (*on_end)(vbl_conn *conn, enum vbl_bye reason); /* It is about to become ENDED. */
};

/* Sees a connection's VBL_REQUEST, CONNECTED, RESUMING, PATH and CLOSED before the program does.
 * It may change the event, and returns whether the program gets it. */
struct vbl_event_filter {
    bool (*keep)(void *context, vbl_conn *conn, struct vbl_event *event);
    void *context;
};

struct vbl_status {
    enum vbl_conn_state state;
    enum vbl_stage stage;
    /* Sending tests both of these at once, so the second costs it nothing. */
    union {
        struct {
            bool idle;     /* Its periodic work is off until it is used again. */
            bool is_shown; /* Its row is up to date until it is used again. */
        };
        uint16_t awaits_use;
    };
    struct vbl_task show;      /* It brings the row up to date, before a sleep or within a tick. */
    bool disowned;             /* The program has called vbl_close or vbl_abort. */
    bool error_is_final;       /* Nothing that is still to be read can change the error. */
    unsigned number;           /* The log calls it by this. */
    struct vbl_alarm deadline; /* It belongs to the state, and stops with it. */
    struct vbl_alarm watchdog; /* It fires in watchdog.c. */
    struct vbl_error error;
};

/* What the two ends have agreed on. */
struct vbl_params {
    size_t max_message;
    uint64_t id;
    uint8_t secret[VBL_SECRET_SIZE];
    pid_t peer_pid; /* It is 0 unless the peer runs on this host. */
    unsigned peer_features;
    unsigned rails; /* It may spread over so many. */
    char peer_node[VBL_NODE_MAX + 1];
};

/* What the program can ask. */
struct vbl_diag {
    struct vbl_path_info path; /* This is the path in use, or the last one used or tried. */
    bool encrypted;
    char why_not[VBL_KINDS - 1][VBL_TEXT_MAX]; /* They are indexed by rank. */
};

/* What vbl_conn_info has shown of things that may change before the next wait. */
struct vbl_shown {
    struct vbl_diag diag;
    char error[VBL_TEXT_MAX], peer_node[VBL_NODE_MAX + 1];
    struct vbl_rail_info rails[];
};

struct vbl_links {
    struct vbl_link *active;
    struct vbl_path *claimable; /* It is the active path, if packets can be written into that. */
    struct vbl_list superseded, retired;
    struct vbl_link *draining; /* It has our BYE, and VBL_CLOSED waits a moment for it. */
    struct vbl_link_owner owner;
    uint64_t epoch; /* The dialler numbers the links that it uses. */
    unsigned count; /* So many have been active. */
};

struct vbl_rails {
    struct vbl_link_owner owner;
};

struct vbl_tx {
    enum vbl_tx_state state;
    enum { VBL_FLOWING, VBL_BACKED_UP, VBL_OUT_OF_CREDIT } flow; /* The last transmit ended so. */
    bool wants_flush;  /* VBL_WRITABLE is to be raised once the whole queue has left. */
    uint64_t flush_at; /* Sends with VBL_MORE may gather up to this offset. */
    uint64_t marks;    /* So many bytes at the end of our stream are not messages. */
};

/* Admission to the send queue. Sizes are in stream bytes. */
struct vbl_send {
    int has_helper;     /* It has all bits set or none, so that vbl_send tests it with its flags. */
    size_t quick_limit; /* This is send_queue, or 0 while `promised` is set. */
    size_t reserved;    /* This is vbl_reserve's room. */
    size_t refused;     /* This is the longest send that waits for VBL_WRITABLE. */
    size_t promised;    /* After VBL_WRITABLE, so much room is kept for the refused send. */
    uint64_t refused_at; /* The stream ended here at the first of those refusals. */
    size_t longest;      /* This is the longest message that was queued while there was no link. */
};

struct vbl_rx {
    uint64_t lent_in;       /* This is the serial of the last batch with its messages, or 0. */
    uint64_t at_once_until; /* Up to this offset, messages need no turn. */
};

struct vbl_events {
    enum vbl_event_type path_event; /* VBL_CONNECTED or VBL_PATH is due, unless this is VBL_NONE. */
    bool starved; /* Its messages filled the last batch, so its other events go first. */
    bool eof_raised;
    unsigned lost_link; /* VBL_RESUMING was last raised for the link with this count. */
    struct vbl_event_filter filter;
    struct vbl_block *data; /* It came with the dial, the accept or the reject. */
};

struct vbl_failover {
    uint64_t lost_at;      /* It is 0 unless the connection waits for a link. */
    struct vbl_error lost; /* This is why the last link was lost. */
};

/* Each offset is one past the bytes that a program has dealt with, or 0. */
struct vbl_confirm {
    uint64_t ours, theirs;
    bool eof; /* Ours covers the end of the peer's stream. */
};

struct vbl_watchdog {
    uint64_t progress, progress_at, linger_from;
};

struct vbl_budget {
    struct vbl_list node;
    size_t held;
    bool shrunk; /* It holds only what has come, and must ask for the rest. */
    uint64_t since;
};

struct vbl_tasks {
    struct vbl_task turn, after_batch, ack, rails;
    struct vbl_task put_off; /* It keeps the place of a turn that the helper thread has taken. */
    bool repeat;             /* Another turn is due after this batch. */
};

/* A framing that puts no records on the wire keeps its place here. */
struct vbl_framing_state {
    size_t left;     /* So much of the current message is unsent. */
    uint64_t posted; /* The last work request ends at this offset. */
    bool eof;        /* The peer's stream has ended. */
};

struct vbl_conn {
    struct vbl_loop *loop;
    const struct vbl_framing *framing;
    const struct vbl_role *role;
    struct vbl_rma *rma;         /* It is NULL until it is used. */
    struct vbl_dialler *dialler; /* Only dial/ uses it. */
    struct vbl_shown *shown;     /* Only api/info.c fills it. */
    struct vbl_ps_row *row;      /* It may be NULL. */
    struct vbl_list node;

    struct vbl_links links;
    struct vbl_tasks tasks;
    struct vbl_tx tx;
    struct vbl_send send;
    struct vbl_rx rx;
    struct vbl_events events;
    struct vbl_counters counters;
    struct vbl_stream stream;
    struct vbl_params params;
    struct vbl_status status;
    struct vbl_failover failover;
    struct vbl_rails rails;
    struct vbl_confirm confirm;
    struct vbl_watchdog watchdog;
    struct vbl_budget budget;
    struct vbl_framing_state framing_state;
    struct vbl_diag diag;
    struct vbl_settings settings;
};

#define VBL_ID_BUCKETS 256

/* Every loop is the first member of one of these. */
struct vbl_conn_loop {
    struct vbl_loop loop;
    struct vbl_list conns;
    struct vbl_list by_id[VBL_ID_BUCKETS]; /* listen/ keeps the accepted ones here. */
    uint64_t host_id;
    struct {
        size_t used;
        struct vbl_list holders, paused, waiters; /* The oldest connection is first in each. */
        struct vbl_alarm alarm;
    } reassembly;
};

static inline struct vbl_conn_loop *vbl_conn_loop_of(const vbl_loop *loop)
{
    return (struct vbl_conn_loop *)loop;
}

static inline void vbl_conn_schedule(vbl_conn *conn)
{
    vbl_schedule(conn->loop, &conn->tasks.turn);
}

static inline bool vbl_conn_has_ended(const vbl_conn *conn)
{
    return conn->status.state >= VBL_CONN_ENDED;
}

/* Returns whether the program has messages of the current batch. */
static inline bool vbl_conn_has_lent(const vbl_conn *conn)
{
    return conn->rx.lent_in == conn->loop->batch.serial;
}

/* Returns whether those may lie in a link's memory. A helper thread needs the link to go on while
 * they are lent, so there they are copies. */
static inline bool vbl_conn_has_lent_link(const vbl_conn *conn)
{
    return vbl_conn_has_lent(conn) && !conn->stream.copies_out;
}

static inline bool vbl_conn_may_send(const vbl_conn *conn)
{
    return conn->tx.state == VBL_TX_OPEN;
}

static inline bool vbl_conn_is_closing(const vbl_conn *conn)
{
    return conn->tx.state >= VBL_TX_CLOSING;
}

/* Returns whether the END mark has been queued. */
static inline bool vbl_conn_has_queued_end(const vbl_conn *conn)
{
    return conn->tx.marks > (conn->tx.state == VBL_TX_CLOSE_QUEUED ? VBL_RECORD_HEAD : 0);
}

static inline bool vbl_conn_has_unsent(const vbl_conn *conn)
{
    return conn->stream.queue.sent < conn->stream.queue.end ||
           (conn->links.active && vbl_link_has_unsent(conn->links.active));
}

static inline bool vbl_conn_has_no_replay(const vbl_conn *conn)
{
    return vbl_transport_of(conn->diag.path.kind)->no_replay;
}

static inline bool vbl_conn_can_resume(const vbl_conn *conn)
{
    return conn->settings.options.resume_ms && !vbl_conn_has_no_replay(conn);
}

/* Returns whether it cannot end well until the peer's program confirms the end of our stream. */
static inline bool vbl_conn_awaits_confirmation(const vbl_conn *conn)
{
    return vbl_conn_has_queued_end(conn) && conn->settings.options.confirm_eof &&
           (conn->params.peer_features & VBL_CONFIRMS_EOF) &&
           conn->confirm.theirs <= conn->stream.queue.end - conn->tx.marks;
}

/* ps.c writes its row for `verbline ps`: the numbers, or the texts too. */
void vbl_ps_write_figures(const vbl_conn *conn);
void vbl_ps_write_all(const vbl_conn *conn);

/* status.c has the connection's state machine, its error and its log. */
void vbl_conn_set_state(vbl_conn *conn, enum vbl_conn_state state);
void vbl_conn_set_stage(vbl_conn *conn, enum vbl_stage stage);
void vbl_conn_set_deadline(vbl_conn *conn, uint64_t at, void (*fire)(struct vbl_alarm *alarm));
/* Replaces the error, unless that is final. */
void vbl_conn_set_error(vbl_conn *conn, const struct vbl_error *error, bool final);
/* Replaces even a final one, for a loss that has come to light since. */
void vbl_conn_replace_error(vbl_conn *conn, const struct vbl_error *error);
void vbl_conn_set_disowned(vbl_conn *conn);
void vbl_conn_set_idle(vbl_conn *conn);
void vbl_conn_set_busy(vbl_conn *conn);
/* Its numbers have changed. */
void vbl_conn_show(vbl_conn *conn);
/* It has left its loop. */
void vbl_conn_stop_showing(vbl_conn *conn);
/* Does whichever of those two it awaits. */
void vbl_conn_on_use(vbl_conn *conn);
/* Starts the watchdog, if the connection has a limit to keep. */
void vbl_conn_arm_watchdog(vbl_conn *conn);
#define vbl_conn_log(conn, level, format, ...)                                                     \
    vbl_log((conn)->loop, level, "connection %u: " format, (conn)->status.number, ##__VA_ARGS__)

/* diag.c keeps what vbl_conn_info reports. */
void vbl_diag_set_path(vbl_conn *conn, const struct vbl_path *path);
void vbl_diag_set_link(vbl_conn *conn, const struct vbl_link *link);
/* Records why this kind of path is not in use, and returns whether that is news. */
bool vbl_diag_set_reason(vbl_conn *conn, enum vbl_path_kind kind, const char *text);
void vbl_diag_take_reasons(vbl_conn *conn, const struct vbl_control *control);
/* Puts the reasons in a packet, for the kinds that are better than this one, or all for 0. */
void vbl_diag_give_reasons(const vbl_conn *conn, enum vbl_path_kind kind,
                           struct vbl_control *control);
void vbl_diag_log_path(vbl_conn *conn);
void vbl_conn_add_traffic(const vbl_conn *conn, struct vbl_counters *sum);
/* Logs and counts a path that did not come up. `conn` may be NULL. */
void vbl_handshake_failed(struct vbl_loop *loop, vbl_conn *conn, const char *text);

/* params.c has what both ends say in the HELLO and the WELCOME. */
struct vbl_control vbl_hello_make(const vbl_conn *conn);
/* Returns what is wrong with the peer's, or NULL. */
const char *vbl_hello_fault(const struct vbl_control *hello);
/* Takes the peer's id and the smaller limits, and starts the streams. */
void vbl_hello_agree(vbl_conn *conn, const struct vbl_control *hello);
/* The listener draws the connection's id and secret, and the dialler takes them. */
int vbl_hello_draw_secret(vbl_conn *conn, const struct vbl_link *link, uint64_t *last_id);
void vbl_hello_take_secret(vbl_conn *conn, const struct vbl_link *link,
                           const struct vbl_control *welcome);
/* It is the same for two processes that see each other's pids, or 0 if that cannot be known. */
uint64_t vbl_host_id(void);

/* links.c keeps the links that the connection uses or has used. */
/* The link that was active, if there was one, is superseded. */
void vbl_links_activate(vbl_conn *conn, struct vbl_link *link, uint64_t epoch);
/* Keeps a link open until the peer has switched to the active one. */
void vbl_links_supersede(vbl_conn *conn, struct vbl_link *link);
void vbl_links_retire_active(vbl_conn *conn);
void vbl_links_retire_superseded(vbl_conn *conn);
/* Closes each retired link, or drains it if its path is DRAINING. */
void vbl_links_drop_retired(vbl_conn *conn);
/* Returns whether VBL_CLOSED has to wait for the last link. It then does only briefly, unless the
 * peer may still be reading a lent message. */
bool vbl_links_await_drain(vbl_conn *conn);
/* The loop is closing, so lent memory that goes with it need not be waited for. */
void vbl_links_write_off_loans(vbl_conn *conn);
/* Makes conn->rma at its first use. Returns NULL if there is no memory. */
struct vbl_rma *vbl_conn_rma(vbl_conn *conn);

/* tx.c has the sending side's state machine, and hands the send queue to the link. */
void vbl_tx_set_state(vbl_conn *conn, enum vbl_tx_state state);
/* Sends what can go. With `ack`, that may be a bare acknowledgement. */
void vbl_tx_transmit(vbl_conn *conn, bool ack);
/* Queues the END or the CLOSE mark, and goes to the state that says so. Fails with -ENOMEM. */
int vbl_tx_queue_mark(vbl_conn *conn, uint32_t mark, enum vbl_tx_state state);
void vbl_tx_want_flush(vbl_conn *conn, bool wanted);
bool vbl_tx_shutdown_is_due(const vbl_conn *conn);

/* send.c has the calls that queue messages. The first fails the call, with the reason why a message
 * of this size cannot be sent now. */
int vbl_send_refuse(vbl_conn *conn, size_t size);
/* The connection has joined a loop. */
void vbl_send_on_loop(vbl_conn *conn);
/* Admits a message that the caller will queue itself, or fails as vbl_send does. */
int vbl_send_admit(vbl_conn *conn, size_t size);
/* Queues a record that points to `work`, which stays where it is until its VBL_DONE. */
int vbl_send_work(vbl_conn *conn, const struct vbl_work *work);
/* Returns whether VBL_WRITABLE is due, and if so keeps the room for the send that was refused. */
bool vbl_send_take_writable(vbl_conn *conn);

/* budget.c shares out the loop's memory for reassembly. The first gives the current message a
 * buffer, or queues the connection for one. It fails with -ENOMEM. */
int vbl_budget_ask(vbl_conn *conn);
void vbl_budget_leave(vbl_conn *conn);
void vbl_budget_pause(vbl_conn *conn);
void vbl_budget_unpause(vbl_conn *conn);

/* end.c ends a connection, unless that has ended. The peer is told `reason` and the sentence. The
 * error of the first may yet give way to what is still to be read; that of the second is final. */
void vbl_conn_end(vbl_conn *conn, enum vbl_bye reason, int code, const char *format, ...)
    VBL_PRINTF(4);
void vbl_conn_end_finally(vbl_conn *conn, enum vbl_bye reason, const struct vbl_error *error);

/* events.c raises every event but VBL_MESSAGE, which the inbox raises. */
/* Raises VBL_REQUEST with the data that has been kept, through the filter. */
void vbl_events_raise_request(vbl_conn *conn, struct vbl_event_filter filter);
void vbl_events_set_filter(vbl_conn *conn, struct vbl_event_filter filter);
/* Copies the data of a dial, an accept or a reject. Returns false if there is no memory. */
bool vbl_events_keep_data(vbl_conn *conn, struct vbl_span data);
/* A link has become active. */
void vbl_events_on_path(vbl_conn *conn);
/* Has the other events go before the next message. */
void vbl_events_hurry(vbl_conn *conn);
/* These raise what goes before and after a turn's messages. The second returns whether more is due
 * after this batch; `unread` says that the turn has left bytes unread. */
void vbl_events_raise_first(vbl_conn *conn);
bool vbl_events_raise_last(vbl_conn *conn, bool unread);

/* failover.c goes from link to link. `use` has the epoch, and what else the peer is to be told. */
void vbl_failover_switch(vbl_conn *conn, struct vbl_link *link, struct vbl_control *use);
/* The active link has failed, so the connection waits for another or ends. */
void vbl_failover_on_link_error(vbl_conn *conn);
/* Starts the time within which another link must come. */
void vbl_failover_wait(vbl_conn *conn, const struct vbl_error *cause);
/* Ends the connection for want of a link. `why` follows the cause of the loss, and may be "". */
void vbl_failover_give_up(vbl_conn *conn, const char *why);

/* confirm.c. The first confirms as much of the peer's stream as the program has surely seen. */
void vbl_confirm_seen(vbl_conn *conn);
void vbl_confirm_take(vbl_conn *conn, const struct vbl_control *control);

/* watchdog.c ends a connection that passes its linger or its deadline for acknowledgements. */
void vbl_watchdog_fire(struct vbl_alarm *alarm);
void vbl_watchdog_start_linger(vbl_conn *conn);

/* close.c. The first is vbl_close for any connection but a request. The second takes a close a
 * step further, and ends the connection if the marks say that it is over. */
void vbl_close_start(vbl_conn *conn);
void vbl_close_continue(vbl_conn *conn);

/* rx.c reads the link and delivers messages. The first returns whether it has left bytes unread. */
bool vbl_rx_receive(vbl_conn *conn);
/* Ends the connection because its incoming stream cannot be followed. `code` is the inbox's. */
void vbl_rx_fail(vbl_conn *conn, int code);

/* rails.c reads the extra rails. The second makes one of a link, or returns false. */
bool vbl_rails_have_room(const vbl_conn *conn);
bool vbl_rails_add(vbl_conn *conn, struct vbl_link *link, uint64_t number);

/* tasks.c runs the connection in its loop, and makes and frees it. `size` is that of a struct that
 * starts with the connection. */
vbl_conn *vbl_conn_new(struct vbl_loop *loop, const struct vbl_settings *settings,
                       const struct vbl_framing *framing, const struct vbl_role *role, size_t size);
void vbl_conn_free(vbl_conn *conn);
/* Leaves its loop if `to` is NULL, and otherwise joins that one. It has carried nothing yet. */
void vbl_conn_migrate(vbl_conn *conn, struct vbl_loop *to);
