/* The dialler's end of a connection: the addresses that it knows, and its attempts on them. */
#pragma once

#include "conn/conn.h"

/* How long a better path, or the next address, is waited for. */
#define VBL_HEAD_START (250 * VBL_MS)

#define VBL_MAX_CANDIDATES (2 + 4 * VBL_MAX_IPS)

struct vbl_candidate {
    struct vbl_dialler *dialler;
    enum vbl_path_kind kind;
    union vbl_ip ip;
    bool oob;
    struct vbl_link *attempts[2]; /* the older has its full time; the newer is renewed */
    uint64_t started_at, retry_at;
    uint64_t shunned_until; /* after it failed under the connection */
    uint64_t traffic;       /* the connection's, when it was last started */
    unsigned failures, flaps;
    int last_error; /* since the connection last had a link */
    bool worked;    /* the listener has answered there */
    bool failed_before;
    bool by_name; /* a look-up gave it, and the listener did not announce it */
    bool stale;   /* and the last look-up did not */
};

struct vbl_dialler {
    vbl_conn *conn;
    struct vbl_address address;
    struct vbl_lookup *lookup;
    bool has_name;
    uint64_t looked_up_at;
    struct vbl_block *data; /* for the hello */

    /* Those of the address first, then the listener's offers. */
    struct vbl_candidate *candidates[VBL_MAX_CANDIDATES];
    size_t count;
    struct vbl_candidate *current;
    struct vbl_candidate *answered; /* the last of those by name at which the listener did */
    uint64_t current_since;
    struct vbl_task step;
    struct vbl_alarm alarm;
    uint64_t next_start;
    struct vbl_error error; /* the most telling one so far */
    const struct vbl_candidate *error_from;

    /* From the welcome on. */
    struct vbl_link *first;
    uint64_t welcomed_at, listener_loop;
    unsigned paths; /* those that both ends allow */
    char shm_name[VBL_SHM_NAME_MAX + 1];
};

void vbl_dialler_free(struct vbl_dialler *dialler);

/* dial.c */
void vbl_dial_say_hello(struct vbl_dialler *dialler, struct vbl_link *link);
/* Takes the link that the welcome came on, and may end the connection. */
void vbl_dial_welcomed(struct vbl_dialler *dialler, struct vbl_link *link,
                       const struct vbl_control *welcome);
void vbl_dial_refused(struct vbl_dialler *dialler, const struct vbl_control *bye);
/* Keeps what came with an accept or a reject, for the user. */
void vbl_dial_keep_answer(vbl_conn *conn, struct vbl_span data);
void vbl_dial_fail_for_paths(vbl_conn *conn);
/* Looks the name up again, if it is one. */
void vbl_dial_refresh(struct vbl_dialler *dialler);

/* seek.c */
void vbl_seek_init(struct vbl_dialler *dialler);
void vbl_seek_add(struct vbl_dialler *dialler, enum vbl_path_kind kind, bool oob,
                  const union vbl_ip *ip);
/* Takes the addresses that the name has now, in place of those that it had. */
void vbl_seek_rename(struct vbl_dialler *dialler, const struct vbl_ips *ips);
/* The connection's listener has answered there. */
void vbl_seek_answered(struct vbl_candidate *candidate);
/* Whether whoever answers there stands in the peer's place, and is not just some other host. */
bool vbl_seek_is_peers(const struct vbl_candidate *candidate);
/* The connection has lost its link. */
void vbl_seek_again(struct vbl_dialler *dialler);
void vbl_seek_stop(struct vbl_dialler *dialler);
/* An attempt's link is ready for the connection; `use` is as for vbl_conn_use. */
void vbl_seek_found(struct vbl_candidate *candidate, struct vbl_link *link,
                    struct vbl_control *use);
void vbl_seek_failed(struct vbl_candidate *candidate, const struct vbl_error *error,
                     enum vbl_stage stage);
bool vbl_seek_wants(const struct vbl_candidate *candidate);

/* attempt.c */
void vbl_attempt_start(struct vbl_candidate *candidate);
void vbl_attempts_drop(struct vbl_candidate *candidate);
/* Whether the hello has gone out on any attempt. */
bool vbl_hello_is_out(const struct vbl_dialler *dialler);
