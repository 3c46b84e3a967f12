/* The dialler's end of a connection. It knows candidates, each a transport at an address, and makes
 * attempts on them. An attempt is a link that is on its way to carrying the connection.
 *
 * A dial goes like this:
 * 1. vbl_dial (api/conn.c) parses the address, reads the options and starts a dialler. lookup.c
 *    turns the host into candidates, which for HOST:PORT are TCP's.
 * 2. attempt.c opens a link to each in turn. The first that comes up sends HELLO (handshake.c).
 * 3. In listen/, acceptor.c takes the path, pending.c checks its network and handshake.c reads
 *    the HELLO. accepted.c makes the connection, and the program gets VBL_REQUEST.
 * 4. vbl_accept sends WELCOME, with offers of other paths (listen/offers.c). They become
 *    candidates, and the better ones get a head start. A link to one sends JOIN, which
 *    listen/join.c answers.
 * 5. vbl_dial_use (state.c) picks a link and sends USE on it, which listen/standby.c is waiting
 *    for. Both ends call vbl_failover_switch, and get VBL_CONNECTED.
 *
 * The files' functions are declared below from the bottom up. */
#pragma once

#include "conn/framing.h"

/* A better path, or the next address, is waited for this long. */
#define VBL_HEAD_START (250 * VBL_MS)
#define VBL_MAX_CANDIDATES (2 + 4 * VBL_MAX_IPS)

enum vbl_dialler_state {
    VBL_DIALLER_CONNECTING,   /* No listener has welcomed it. */
    VBL_DIALLER_CHOOSING,     /* It has a WELCOMED link, and gives better paths a head start. */
    VBL_DIALLER_REJOINING,    /* That link could not follow the connection to its loop. */
    VBL_DIALLER_CONNECTED,    /* It tries only for a better path, or for extra rails. */
    VBL_DIALLER_RECONNECTING, /* The link is lost, and it tries all of them, again and again. */
};

struct vbl_candidate {
    struct vbl_link_owner owner;
    struct vbl_dialler *dialler;
    const struct vbl_transport *transport;
    union vbl_ip ip;
    enum {
        VBL_ANNOUNCED, /* The listener offered it. */
        VBL_RESOLVED,  /* The address that was dialled stands for it. */
        VBL_STALE,     /* It did, but not at the last look-up. */
    } origin;
    struct vbl_link *attempts[2]; /* The older one has its full time, and the newer is renewed. */
    unsigned repeats;             /* So many attempts in a row were made again at once. */
    uint64_t started_at, retry_at;
    uint64_t avoid_until;  /* It is set when the active link fails here. */
    uint64_t traffic;      /* This was the connection's when the last attempt started. */
    union vbl_ip source;   /* That one started here, unless this has no family. */
    uint64_t rail;         /* This is the number of the last extra rail that it gave. */
    uint64_t redundant_in; /* In this epoch, a rail to it would add no device. */
    unsigned failures, flaps;
    int last_error; /* It is the last since the connection had a link. */
    bool ever_answered, ever_failed;
    bool has_newest_key; /* It takes the keyring's, and not the one that the dial had. */
};

struct vbl_dialler {
    vbl_conn *conn;
    enum vbl_dialler_state state;
    struct vbl_address address;
    struct vbl_block *data; /* It goes in the HELLO. */
    struct vbl_lookup *lookup;
    bool has_name;
    uint64_t looked_up_at;

    /* Those of the address come first, and then the listener's offers. */
    struct vbl_candidate *candidates[VBL_MAX_CANDIDATES];
    size_t count;
    struct vbl_candidate *current;
    struct vbl_candidate *answered; /* This is the last resolved one at which the listener did. */
    uint64_t current_since;
    struct vbl_task task;
    struct vbl_alarm alarm;
    uint64_t next_start;
    struct vbl_error error; /* This is the most telling one so far. */
    const struct vbl_candidate *error_from;

    struct {
        uint64_t count, lost; /* It has added so many extra rails, and has seen so many lost. */
        uint64_t from;        /* None is dialled before this. */
        unsigned flaps;
    } rails;

    /* The WELCOME sets these. */
    struct vbl_link *first;
    uint64_t choose_at, listener_loop;
    unsigned paths; /* Both ends allow these. */
    char socket_name[VBL_SHM_NAME_MAX + 1];
};

static inline struct vbl_candidate *vbl_candidate_of(const struct vbl_link *link)
{
    return CONTAINER_OF(link->owner, struct vbl_candidate, owner);
}

static inline bool vbl_dialler_is_welcomed(const struct vbl_dialler *dialler)
{
    return dialler->state != VBL_DIALLER_CONNECTING;
}

/* Returns whether the WELCOMED link may carry the connection. */
static inline bool vbl_dialler_may_use_first(const struct vbl_dialler *dialler)
{
    return dialler->first && (dialler->paths & dialler->first->path->info.kind);
}

static inline void vbl_dialler_schedule(struct vbl_dialler *dialler)
{
    vbl_schedule(dialler->conn->loop, &dialler->task);
}

static inline uint64_t vbl_back_off(uint64_t first, unsigned times, uint64_t max)
{
    return VBL_MIN(first << VBL_MIN(times, 16), max);
}

/* Takes a link off the candidate's attempts. */
static inline void vbl_candidate_forget(struct vbl_candidate *candidate,
                                        const struct vbl_link *link)
{
    if (candidate->attempts[0] == link)
        candidate->attempts[0] = candidate->attempts[1];
    candidate->attempts[1] = NULL;
}

/* rails.c decides on extra rails. The second returns when the next may be dialled. */
bool vbl_candidate_is_wanted_as_rail(const struct vbl_candidate *candidate);
uint64_t vbl_dial_rails_from(struct vbl_dialler *dialler);
/* Sets the address from which the candidate's next attempt starts. */
void vbl_dial_choose_source(struct vbl_candidate *candidate);
/* Disposes of an attempt's link and returns 0, or returns the link's error. */
int vbl_dial_use_as_rail(struct vbl_candidate *candidate, struct vbl_link *link,
                         struct vbl_control *use);

/* candidate.c keeps the candidates and their attempts. */
void vbl_candidates_add(struct vbl_dialler *dialler, const struct vbl_transport *transport,
                        const union vbl_ip *ip);
/* Takes the addresses that the name has now, in place of those that it had. */
void vbl_candidates_resolve(struct vbl_dialler *dialler, const struct vbl_ips *ips);
/* Returns whether any that is wanted has yet to fail, or a look-up may bring more. */
bool vbl_candidates_any_viable(const struct vbl_dialler *dialler);
bool vbl_candidates_have_sent_hello(const struct vbl_dialler *dialler);
bool vbl_candidate_is_wanted(const struct vbl_candidate *candidate);
/* The connection's listener has answered there. */
void vbl_candidate_answered(struct vbl_candidate *candidate);
/* Returns whether whoever answers there stands in the peer's place, and is not some other host. */
bool vbl_candidate_is_peer(const struct vbl_candidate *candidate);
/* The link is no attempt any more. The second closes it too, and the third closes them all. */
void vbl_candidate_detach(struct vbl_link *link);
void vbl_candidate_drop(struct vbl_link *link);
void vbl_candidate_drop_all(struct vbl_candidate *candidate);

/* lookup.c turns the address into candidates. The first fails as a public call does. */
int vbl_lookup_start(struct vbl_dialler *dialler);
/* Looks the name up again, if it is one. */
void vbl_lookup_again(struct vbl_dialler *dialler);
void vbl_lookup_cancel(struct vbl_dialler *dialler);

/* state.c has the dialler's state machine, and acts on the outcomes of attempts. */
void vbl_dialler_set_state(struct vbl_dialler *dialler, enum vbl_dialler_state state);
/* Makes an attempt's link the connection's. `use` is as for vbl_failover_switch. */
void vbl_dial_use(struct vbl_candidate *candidate, struct vbl_link *link, struct vbl_control *use);
void vbl_dial_failed(struct vbl_candidate *candidate, const struct vbl_error *error,
                     enum vbl_stage stage);
/* Records why a kind of path is not in use, and tells the listener. */
void vbl_dial_record_reason(vbl_conn *conn, enum vbl_path_kind kind, const struct vbl_error *why);
/* Ends the dial because no path that both ends allow can be had. */
void vbl_dial_fail_for_paths(vbl_conn *conn);

/* attempt.c. The second returns 1 once the link can carry packets, 0, or the link's error. */
void vbl_attempt_start(struct vbl_candidate *candidate);
int vbl_attempt_ready(struct vbl_candidate *candidate, struct vbl_link *link);

/* handshake.c has the native framing's `dial`. */
int vbl_dial_handshake(struct vbl_candidate *candidate, struct vbl_link *link);

/* reconnect.c. The second returns whether the dialler lives on, and may bring *wake_at forward. */
/* With no path, the wait between tries at one address doubles from the first to the second. */
#define VBL_REDIAL_FIRST (5 * VBL_MS)
#define VBL_REDIAL_MAX (400 * VBL_MS)
void vbl_reconnect_start(vbl_conn *conn);
bool vbl_reconnect_continue(struct vbl_dialler *dialler, uint64_t now, uint64_t *wake_at);

/* dialler.c decides when each candidate is tried. This fails as vbl_dial does. */
int vbl_dialler_start(struct vbl_loop *loop, const struct vbl_address *address,
                      const struct vbl_settings *settings, const struct vbl_framing *framing,
                      struct vbl_span data, vbl_conn **conn);
