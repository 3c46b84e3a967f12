/* The calling side. client.c has its public calls, links.c its connections, and outcome.c the ends
 * of calls. */
#pragma once

#include "call/wire.h"
#include "common/deadline.h"

#define VBL_CALL_BUCKETS 512

struct vbl_client_link {
    struct vbl_list node;
    struct vbl_wire wire;
    bool is_up, is_resuming, is_full, has_ended;
    struct vbl_credit limit, used; /* A call that has timed out keeps its share until its reply. */
    size_t calls;                  /* These have no outcome yet. */
};

struct vbl_pending_call {
    struct vbl_list node, bucket;
    struct vbl_client_link *link; /* It is NULL until the call is sent. */
    uint64_t id, deadline;
    struct vbl_outcome outcome; /* While the call is queued, this has its body. */
    _Alignas(max_align_t) uint8_t small[VBL_SMALL_BODY];
};

struct vbl_client {
    vbl_loop *loop;
    struct vbl_client_link *link; /* It takes new calls, and may be NULL. */
    uint64_t last_id;
    /* A call goes through these in turn. It is in a bucket while it is on the first two. */
    struct vbl_list queued, sent, done, returned, spare;
    size_t calls, queued_bytes;
    bool has_loans; /* A reply may lie in the server's memory, until the loop's next wait. */
    bool has_fd;
    unsigned fork_depth;
    uint64_t listened_at; /* The loop last waited then, by the coarse clock. */
    struct vbl_deadlines deadlines;

    struct vbl_list links;
    uint64_t dial_at; /* There is no dial before this. */
    int backoff_ms;
    bool has_connected;
    struct vbl_error why_not; /* The last dial failed with this. */

    struct vbl_client_options options;
    struct vbl_call_settings settings;
    char *address;
    struct vbl_list buckets[VBL_CALL_BUCKETS];
};

/* ---- links.c ---- */

int vbl_client_links_dial(vbl_client *client);
/* Sends the call, or fails as vbl_send does. After -EAGAIN it has to be queued. */
int vbl_client_links_send(vbl_client *client, struct vbl_pending_call *call,
                          const struct vbl_body *body, int flags);
/* Sends what is queued, and dials if that needs it. */
void vbl_client_links_flush(vbl_client *client);
void vbl_client_links_hear(vbl_client *client, const struct vbl_event *event);
void vbl_client_links_abort(vbl_client *client);

/* ---- outcome.c ---- */

struct vbl_pending_call *vbl_outcome_find(vbl_client *client, uint64_t id);
/* Takes the body's buffer. */
void vbl_outcome_answer(vbl_client *client, struct vbl_pending_call *call, int status,
                        const struct vbl_body *body);
void vbl_outcome_fail(vbl_client *client, struct vbl_pending_call *call, int status,
                      const char *why);
/* Does the same, and tells the server. */
void vbl_outcome_give_up(vbl_client *client, struct vbl_pending_call *call, int status,
                         const char *why);
void vbl_outcome_expire(vbl_client *client);
/* Copies the lent replies that have not been returned. */
void vbl_outcome_end_loans(vbl_client *client);
