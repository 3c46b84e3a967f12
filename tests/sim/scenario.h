/* The workload, on the public API alone: a server, its clients, and the talks between them.
 *
 *   scenario.c  draws it from the seed, and runs the processes
 *   end.c       what one end of a talk does, and the checks of each event
 *   share.c     the same for grants, reads and writes
 *   batch.c     the same for batches, which may be cancelled
 *   verdict.c   the checks that need both ends, after the run
 *
 * A seed has two hosts, a server, one or two clients and up to six connections. It draws the form
 * of address, windows, queue and READ depths, keys, message sizes, every way to send and receive,
 * pauses, closes and aborts, batches with cancels and deadlines, loans, rails, the helper thread,
 * and one kind of weather (faults.h). The promises are those of docs/internals/architecture.md.
 * Every seed checks these things:
 *
 * - Promise 1. Bytes, sizes and order are exact. What was acknowledged is delivered, and a close
 *   with status 0 leaves nothing missing. A close fails only if something is missing.
 * - Promise 5. A sender is never further ahead of its reader than its queue and the window allow.
 *   A paused reader holds up no other connection. No SEND finds its receive missing.
 * - Promise 6. Each borrowed send has one VBL_SENT, and each connection has one VBL_CLOSED, as its
 *   last event. A buffer is wiped and freed as soon as it is handed back.
 * - Every byte of a batch has landed before its completion and its message. None lands after them,
 *   unless the outcome was reported as unknown.
 * - Each transition is in its table, and tests/invariants.c holds after every task and alarm.
 * - The run ends, with no allocation, mapping, descriptor, TLS session or RDMA object left, and no
 *   key in freed memory. In a calm run without pauses, nothing waits for a timer.
 * - The library keeps the rules of the hardware (rdma.h). */
#ifndef SIM_SCENARIO_H
#define SIM_SCENARIO_H

#include <verbline/verbline.h>

#include "faults.h"

#define MAX_TALKS 6
#define MAX_MESSAGES 400
#define PATTERN_SIZE (32 * MIB)

enum side { DIALLER, LISTENER };

/* What one side sends: consecutive slices of the pattern. */
struct flow {
    const uint8_t *bytes;
    uint32_t sizes[MAX_MESSAGES];
    size_t count, total, largest;
};

struct habits {
    uint64_t nap_odds, pause_odds; /* 0 for never */
    int longest_nap_ms;
    bool waits;         /* it leaves the close to the peer */
    bool hogs;          /* it stays paused until every other talk is over */
    uint64_t leaves_at; /* the step at which it closes or aborts, done or not; 0 for none */
};

struct talk {
    int client;
    char address[VBL_ADDRESS_MAX];
    struct vbl_options options; /* the dialler's */
    struct flow flows[2];
    struct habits habits[2];
    bool half_closes, rejected;
    bool uses_regions;  /* for large messages */
    bool streams_large; /* most messages are large, borrowed, and get a buffer */
    size_t shared_size; /* 0 without one-sided access */
    size_t batch_size;  /* 0 without batches */
    bool only_grants;   /* for batches, so that the rails are left to large messages */
    struct end *dialler;
};

struct loan;
struct named;
struct share;
struct batches;

/* A talk can have several on the listener's side, if a hello had to be said again. */
struct end {
    struct end *next, *peer;
    struct talk *talk;
    enum side side;
    int number;
    struct process *process;
    const struct vbl_options *options;
    vbl_loop *loop;
    vbl_conn *conn;
    vbl_timer *timer;

    size_t sent, sent_bytes, written; /* the last is of a message that went in pieces */
    size_t acked_bytes;
    bool was_refused; /* so room may be kept for one message beyond the queue */
    bool refused, naps, shut, shutdown_told;
    int shutdown_code;
    struct loan *loans;
    void *scratch; /* in use during a call, in which the process may be killed */

    size_t got, got_bytes;
    bool paused, eof, confirmed;
    size_t announced;    /* the messages before this one have had their VBL_LARGE, if any */
    struct named *named; /* the buffers given to vbl_receive_into, oldest first */
    int hog_ms, nap_count, rail_naps;

    struct share *share;
    struct batches *batches;
    bool transfer_failed;

    uint64_t steps, connected_at, closed_at;
    bool unanswered, connected_in_calm, released, left_early, aborted;
    int status;
    char error[320];
};

struct scenario {
    enum weather weather;
    bool brisk;     /* calm, and nobody naps or pauses */
    bool overlaps;  /* all is set for large messages that overlap, which chance seldom does */
    bool spreads;   /* likewise for several rails */
    bool impatient; /* some time limit is too short to promise anything */
    char address[VBL_ADDRESS_MAX];
    struct vbl_options options; /* the listener's */
    struct talk talks[MAX_TALKS];
    int talk_count, client_count, end_count;
    struct end *ends;
    bool listening;
    bool all_begun; /* no dial is waiting for an answer */
};

extern struct scenario scenario;
extern uint8_t pattern[PATTERN_SIZE];

/* scenario.c */
void scenario_begin(void);
/* The process has been killed. */
void scenario_mourn(const struct process *process);
/* An end has connected, or is over. */
void scenario_review(void);
bool talk_is_over(const struct talk *talk);

/* end.c */
struct end *end_new(vbl_loop *loop, struct talk *talk, enum side side);
/* Does what it can without an event. */
void end_act(struct end *end);
void end_handle(struct vbl_event *event);
/* Its loop has gone. */
void end_free(struct end *end);

static inline bool end_is_over(const struct end *end)
{
    return end->closed_at || end->process->ended;
}

/* share.c */
#define WIPED 0xee
bool is_wiped(const uint8_t *bytes, size_t size);
/* Returns zeroed memory, or NULL. */
void *new_region(struct end *end, size_t size, int rights, vbl_region **region);
/* A stalled peer costs the path if it does not answer a revocation or a cancel. */
bool can_afford_a_path(const struct end *end);
void share_act(struct end *end);
/* More of the peer's bytes have been delivered. */
void share_see_bytes(struct end *end);
void share_take_done(struct end *end, const struct vbl_event *event);
void share_take_revoked(struct end *end, const struct vbl_event *event);
void share_take_refused(struct end *end, const struct vbl_event *event);
void share_take_closed(struct end *end);
void share_free(struct end *end);

/* batch.c */
#define NOTICE_SIZE 16 /* of a batch's message */
void batch_act(struct end *end);
/* These return whether the event was a batch's. */
bool batch_take_message(struct end *end, const struct vbl_event *event);
bool batch_take_done(struct end *end, const struct vbl_event *event);
bool batch_take_revoked(struct end *end, const struct vbl_event *event);
void batch_see_bytes(struct end *end);
void batch_take_closed(struct end *end);
bool batch_owes_message(const struct end *end);
void batch_free(struct end *end);

/* verdict.c */
void verdict(void);

#endif
