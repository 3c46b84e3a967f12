/* One-sided access on a connection. A path that can, does it by itself; otherwise it travels in
 * ACCESS packets beside the stream, so a paused reader does not hold it up. Those packets belong
 * to one path. On the next, grants are told again and unfinished transfers start again.
 *
 *   access.c    the parts' turn on the link     region.c    the user's memory
 *   grant.c     what we have granted            serve.c     the peer's reads and writes of it
 *   handle.c    what we have been granted       transfer.c  our reads and writes of that
 *   offer.c     large messages that the receiver reads from the sender's memory */
#pragma once

#include "conn/conn.h"

#define VBL_PAYLOAD_MAX (256 * VBL_KIB) /* that we put in one packet */

/* Grants or handles, by the low bits of their numbers. */
struct vbl_slots {
    void **at;
    size_t size;
};

struct vbl_grant {
    uint64_t handle;
    struct vbl_range range;
    int rights;
    struct vbl_export *window;
    bool told; /* on this path */
    bool revoked, consented, raised;
    int status;
    uint64_t deadline;      /* for the peer's consent */
    struct vbl_list notice; /* while the peer has yet to hear of it, or of its end */
    struct vbl_list node;   /* in `closing`, then in `closed` */
};

struct vbl_owed {
    struct vbl_grant *grant; /* of a read that has bytes left to send */
    const uint8_t *from;
    size_t left;
    enum vbl_outcome outcome;
};

struct vbl_handle {
    uint64_t number, size;
    int rights;
    bool told, direct; /* on this path */
    bool revoked;
    struct vbl_remote remote;
    uint64_t cookie;      /* of our last move through it */
    struct vbl_list node; /* while the peer waits for our consent */
};

/* The peer's offer, until we have answered it. */
struct vbl_pull {
    bool open, taken;
    struct vbl_range range; /* has a region while we read */
    struct vbl_remote remote;
    size_t started;
    uint64_t cookie;
};

struct vbl_access {
    vbl_conn *conn;
    uint64_t cookies; /* moves on this path */
    uint64_t steps;   /* grows while transfers make progress */
    unsigned turn;    /* who may send a payload next */

    struct vbl_rma_header note; /* of the packet that is coming in */
    uint8_t *to;                /* where the rest of its payload goes, or NULL to drop it */
    const void *source;         /* the grant or transfer whose bytes were last put on the wire */

    /* grant.c */
    struct vbl_slots grants;
    size_t grant_count, next_slot;
    uint64_t serial; /* 0 until the first grant */
    struct vbl_list notices, closing, closed;
    bool said_ready;
    struct vbl_alarm alarm;

    /* serve.c */
    struct vbl_owed owed[VBL_REQUESTS_MAX];
    unsigned first_owed, owed_count;
    struct vbl_grant *written; /* by the packet that is coming in */
    enum vbl_outcome write_outcome;
    uint64_t last_refused; /* the serial number of a write */
    uint64_t last_raised;  /* likewise, of the last VBL_REFUSED */

    /* handle.c */
    struct vbl_slots handles;
    struct vbl_list consents;
    bool heard_ready;

    /* transfer.c */
    struct vbl_list waiting, started, done, spare;
    unsigned transfer_count, started_count, started_reads;
    bool started_direct;
    uint64_t transfers;

    /* offer.c */
    struct vbl_list offers;
    struct vbl_export *offered;
    enum { VBL_UNANSWERED, VBL_TAKEN, VBL_DECLINED } answer;
    struct vbl_pull pull;
};

/* access.c */
/* Makes it at its first use. Returns NULL if there is no memory. */
struct vbl_access *vbl_access_of(vbl_conn *conn);
/* Starts what can start, puts at most one packet on the wire, and sets how far the stream may go.
 * Returns true if it is the stream's turn, even for a bare acknowledgement. */
bool vbl_access_step(struct vbl_access *access);
/* The head of an ACCESS packet, then its payload. These return 0, -EPROTO or -ENOMEM. */
int vbl_access_hear(vbl_conn *conn, const struct vbl_packet *packet);
int vbl_access_take_payload(struct vbl_access *access);
/* So many bytes of payload were written at `to` directly. */
void vbl_access_filled(struct vbl_access *access, size_t size);
/* The link is about to be left. Afterwards nothing on it touches the user's memory. */
void vbl_access_leave(struct vbl_access *access);
/* The connection has ended. */
void vbl_access_end(struct vbl_access *access, int status);
/* Raises one event if one is due, and returns whether it did. */
bool vbl_access_raise(struct vbl_access *access);
void vbl_access_free(struct vbl_access *access);

void *vbl_slot_get(const struct vbl_slots *slots, uint64_t number);
bool vbl_slot_set(struct vbl_slots *slots, uint64_t number, void *item);

/* What the link can do by itself, or NULL. Nothing may bypass encryption. */
static inline const struct vbl_direct_ops *vbl_direct(const vbl_conn *conn)
{
    return conn->link && !conn->link->tls ? conn->link->path->direct : NULL;
}

static inline bool vbl_access_may_say(const struct vbl_access *access)
{
    const struct vbl_wire *wire = &access->conn->link->wire;
    return !wire->control_out && !vbl_wire_in_packet(wire);
}

static inline void vbl_access_say(struct vbl_access *access, struct vbl_rma_header note)
{
    vbl_wire_start_rma(&access->conn->link->wire, &note, (struct vbl_span){0});
}

static inline bool vbl_access_is_sending(const struct vbl_access *access, const void *source)
{
    return access->source == source && access->conn->link && access->conn->link->wire.out_payload;
}

static inline bool vbl_has_transfers(const vbl_conn *conn)
{
    const struct vbl_access *access = conn->access;
    return access && !(vbl_list_empty(&access->waiting) && vbl_list_empty(&access->started));
}

/* Whether leaving the link now would cost its device the last packets, acknowledgements too. */
static inline bool vbl_access_is_moving(const struct vbl_access *access)
{
    const struct vbl_link *link = access ? access->conn->link : NULL;
    return link &&
           (access->offered || link->path->transferring || link->path->completed < access->cookies);
}

/* region.c */
/* The loop's region with these bytes and rights, or NULL. */
vbl_region *vbl_region_find(vbl_loop *loop, const void *bytes, size_t size, int rights);

/* grant.c */
void vbl_grants_tell(struct vbl_access *access);
void vbl_grants_hear_consent(struct vbl_access *access);
void vbl_grants_leave(struct vbl_access *access, bool peer_is_quiet);
void vbl_grants_end(struct vbl_access *access);
bool vbl_grants_raise(struct vbl_access *access);

/* serve.c */
int vbl_serve_read(struct vbl_access *access);
void vbl_serve_write(struct vbl_access *access, size_t payload);
int vbl_serve_written(struct vbl_access *access);
void vbl_serve_answer(struct vbl_access *access);
/* Nothing that is under way touches this grant's memory again. */
void vbl_serve_stop(struct vbl_access *access, const struct vbl_grant *grant);

/* handle.c */
/* NULL unless the peer has granted it, and not revoked it. */
struct vbl_handle *vbl_handle_find(const struct vbl_access *access, uint64_t number);
int vbl_handles_hear_grant(struct vbl_access *access);
void vbl_handles_hear_revoke(struct vbl_access *access);
void vbl_handles_hear_ready(struct vbl_access *access);
void vbl_handles_consent(struct vbl_access *access);
void vbl_handles_leave(struct vbl_access *access);

/* transfer.c */
int vbl_transfer_add(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads);
/* Returns the offset at which the stream must wait. */
uint64_t vbl_transfers_start(struct vbl_access *access, bool may_say);
int vbl_transfers_hear_result(struct vbl_access *access, size_t payload);
int vbl_transfers_heard_result(struct vbl_access *access);
void vbl_transfers_hear_ready(struct vbl_access *access);
void vbl_transfers_leave(struct vbl_access *access);
void vbl_transfers_end(struct vbl_access *access, int status);
bool vbl_transfers_raise(struct vbl_access *access);
void vbl_transfers_free(struct vbl_access *access);

/* offer.c */
#define VBL_OFFER_MIN (256 * VBL_KIB)
/* These borrowed bytes have just joined the stream. */
void vbl_offer_consider(vbl_conn *conn, const void *data, size_t size);
/* Takes and returns the offset at which the stream must wait. */
uint64_t vbl_offers_step(struct vbl_access *access, uint64_t hold);
int vbl_offers_hear(struct vbl_access *access);
int vbl_offers_hear_answer(struct vbl_access *access);
/* Lets go of those whose bytes the queue has let go of. */
void vbl_offers_trim(struct vbl_access *access);
void vbl_offers_leave(struct vbl_access *access);
