/* Remote memory access for one connection. A path that can do it directly does so. Otherwise it
 * travels in ACCESS packets beside the stream, so a paused reader does not hold it up. Those
 * packets belong to one link. On the next, grants are announced again and unfinished slices
 * restart.
 *
 * A batch goes like this:
 * 1. vbl_remote_writev (api/memory.c) has batch.c check, copy and merge the ranges, and transfer.c
 *    queue them behind earlier transfers.
 * 2. spread.c cuts a slice, and gives it to the least busy rail. That is a direct transfer if the
 *    grant has an export there, and otherwise a packet for the owner's serve.c.
 * 3. slice.c takes the completions. When a rail is lost (rail.c), it puts that rail's reads back at
 *    once, and its writes when the owner has answered the DROP.
 * 4. After the last slice, transfer.c lets the batch's message go, and raises VBL_DONE.
 *
 * dial/rails.c chooses the candidates that become extra rails, and conn/rails.c reads them.
 *
 * The files' functions are declared below from the bottom up. */
#pragma once

#include "rma/rail.h"

#define VBL_TRANSFERS_MAX 1024U
#define VBL_SPARES_MAX 256U /* So many finished transfers, and slices, are kept for reuse. */
#define VBL_NEEDS_LOCAL_WRITE "a read needs a region with VBL_LOCAL_WRITE"
#define VBL_REFUSALS_MAX 64U
#define VBL_WORTH_SPREADING VBL_MIB /* Extra rails are dialled once so much is in play. */

/* What we let the peer read or write. */
struct vbl_grant {
    uint64_t handle;
    struct vbl_extent extent;
    int rights;
    struct vbl_export *exported[VBL_RAILS_MAX];
    bool announced;       /* It has been announced on this link. */
    bool revoked, raised; /* We revoke it, and later VBL_REVOKED is raised. */
    int status;
    uint64_t deadline;            /* The peer has until then to confirm. It is 0 once it has. */
    struct vbl_list announcement; /* It is listed until it, or its end, has been announced. */
    struct vbl_list node;         /* It is in `granted`, `closing`, `closed` and `spare` in turn. */
};

struct vbl_grants {
    struct vbl_slots slots;
    size_t used;     /* So many slots have a grant, or a spare one. */
    uint64_t serial; /* It is 0 until the first grant. */
    uint64_t origin; /* Addresses that a peer has no use for are told relative to this. */
    struct vbl_list granted, to_announce, closing, closed, spare;
    bool sent_ready;
    struct vbl_alarm alarm;
};

/* The peer's writes that have met a revoked grant. */
struct vbl_refusals {
    uint64_t last, last_queued;              /* These are serial numbers of writes. */
    uint64_t queued[VBL_TRANSFERS_MAX / 64]; /* It has a bit for each of the serials up to that. */
    /* Each block has a handle for a VBL_REFUSED. No rail is read while there are too many. */
    struct vbl_chain waiting;
    unsigned count;
};

/* What the peer lets us read or write. */
struct vbl_handle {
    uint64_t number, size;
    /* It starts at `place` in this space. Handles of different spaces may be the same memory. */
    uint64_t space, place;
    int rights;
    bool announced, exported; /* These, and the import, hold for this link. */
    bool revoked;
    struct vbl_import import;
    uint64_t cookie;      /* No direct transfer after this one goes through a revoked handle. */
    struct vbl_list node; /* It is listed until we have confirmed its revocation. */
};

struct vbl_handles {
    struct vbl_slots slots;
    struct vbl_list to_confirm;
    bool got_ready;
};

struct vbl_slices {
    struct vbl_list spare;
    unsigned spare_count;
    struct vbl_list parked; /* These writes were on extra rails that the owner has yet to close. */
    unsigned reading;       /* So many reads of transfers are under way. */
    unsigned orphans;       /* So many parked writes have no op any more. */
    bool restarted;         /* A slice has gone back to its op's `todo`. */
    size_t copied;          /* This thread has copied so much since it was last reset. */
    uint64_t cookies;
    uint64_t drops_sent, drops_taken, drops_answered;
    struct vbl_alarm retry;
};

/* Our reads and writes. Each pointer is to a node of `open`. */
struct vbl_transfers {
    struct vbl_list open, done, spare;
    struct vbl_list *starting; /* Those before it have nothing to start. */
    struct vbl_list *holding;  /* Those before it hold no message back. */
    unsigned count, cancelled, spare_count;
    uint64_t serial;
};

/* Our offers of large messages. Each pointer is to a node of `all`. */
struct vbl_offers {
    struct vbl_list all;
    struct vbl_list *oldest, *next; /* Only those from the first up to the second are open. */
    struct vbl_list *awaited;       /* The stream waits for its answer. It may be NULL. */
    struct vbl_list *declined;      /* The stream has to go back to it. It may be NULL. */
    unsigned open;
    bool ahead;           /* The stream need not wait for answers. */
    uint64_t min_message; /* The peer takes no offer for a shorter message. */
    uint64_t back_off_until;
    uint64_t made; /* It counts them on this link. */
};

/* The peer's offers that we have taken. */
struct vbl_pulls {
    struct vbl_list holes;
    struct vbl_hole *starting;    /* The link is not read until all of it has started. */
    bool served;                  /* The last hole is being filled by packets. */
    struct vbl_rma_header answer; /* It has a kind until it has been sent. */
    uint64_t seen;                /* It counts the offers on this link. */
};

struct vbl_rma {
    /* These are the connection's. */
    struct vbl_loop *loop;
    struct vbl_stream *stream;
    struct vbl_task *task;
    struct vbl_task *rails_task; /* It hears that more rails are wanted, or that one has gone. */
    struct vbl_counters *counters;
    const unsigned *peer_features;

    struct vbl_rail *rails[VBL_RAILS_MAX]; /* The first is `main`, and the others may be NULL. */
    unsigned rail_count;
    uint64_t in_play;  /* So many bytes have been granted or offered, by either end. */
    uint64_t progress; /* It grows while transfers make progress. */
    unsigned turn;     /* It says who may send a payload next. */

    struct vbl_grants grants;
    struct vbl_refusals refusals;
    struct vbl_handles handles;
    struct vbl_slices slices;
    struct vbl_transfers transfers;
    struct vbl_offers offers;
    struct vbl_pulls pulls;
    struct vbl_loans *loans;       /* It is NULL until we lend. */
    struct vbl_borrowed *borrowed; /* It is NULL until the peer does. */
    bool takes_loans;
    struct vbl_rail main;
};

/* Runs its body for each rail from this index on. The main rail must have a link. */
#define VBL_EACH_RAIL(rail, rma, from)                                                             \
    for (struct vbl_rail **rail##_at = (struct vbl_rail **)(rma)->rails + (from), *(rail);         \
         rail##_at < (rma)->rails + ((rma)->rail_count > 1 ? VBL_RAILS_MAX : 1); rail##_at++)      \
        if (((rail) = *rail##_at))

static inline bool vbl_rma_peer_has(const struct vbl_rma *rma, unsigned feature)
{
    return *rma->peer_features & feature;
}

static inline void vbl_rma_schedule(struct vbl_rma *rma)
{
    vbl_schedule(rma->loop, rma->task);
}

static inline void vbl_rma_add_to_play(struct vbl_rma *rma, uint64_t size)
{
    if (rma->in_play < VBL_WORTH_SPREADING &&
        (rma->in_play += VBL_MIN(size, VBL_WORTH_SPREADING)) >= VBL_WORTH_SPREADING)
        vbl_schedule(rma->loop, rma->rails_task);
}

/* wire.c has a rail's packets on their way in and out. */
/* Sends what an extra rail's wire has, and returns whether that is free now. */
bool vbl_rail_flush(struct vbl_rail *rail);
/* Copies the rest of each payload that is being sent from these bytes, or fails its path. */
void vbl_rails_stop_sending(struct vbl_rma *rma, const uint8_t *bytes, size_t size);
void vbl_rail_stop_sending(struct vbl_rail *rail);
/* Receives most of a long payload straight into its place, and returns whether any came. */
bool vbl_rail_read_in_place(struct vbl_rail *rail);
/* Takes what the link has lent of the payload. */
void vbl_rail_take_payload(struct vbl_rail *rail);

/* handle.c has what we have been granted. The first returns NULL unless that is in force. */
struct vbl_handle *vbl_handle_find(const struct vbl_rma *rma, uint64_t number);
/* Returns how a range of the op is reached on the rail, or NULL if its handle has been revoked. */
const struct vbl_import *vbl_import_find(const struct vbl_rail *rail, const struct vbl_op *op,
                                         uint64_t handle);
int vbl_handles_on_grant(struct vbl_rail *rail);
int vbl_handles_on_extra_grant(struct vbl_rail *rail);
int vbl_handles_on_revoke(struct vbl_rail *rail);
void vbl_handles_on_ready(struct vbl_rma *rma);
void vbl_handles_confirm_revoked(struct vbl_rma *rma);
void vbl_handles_detach(struct vbl_rma *rma);

/* slice.c keeps the slices, and has them finish. The first returns false for want of memory. */
bool vbl_op_open(struct vbl_rma *rma, struct vbl_op *op, uint64_t size);
/* Starts no more of it. The first status stands. */
void vbl_op_stop(struct vbl_rma *rma, struct vbl_op *op, int status);
/* Stops waiting for its reads in packets. With `writes`, it also does so for its writes that are
 * parked or in the main rail's packets, which makes it unsure. */
void vbl_op_abandon(struct vbl_rma *rma, struct vbl_op *op, bool writes);
bool vbl_op_is_in(const struct vbl_op *op, const struct vbl_flight *flight);
/* Returns whether there is a spare slice. Taking the first bytes of `todo` needs one. */
bool vbl_slices_reserve(struct vbl_rma *rma);
/* The op's first `size` bytes have started, and the rest begins at this index and offset. */
void vbl_slices_launch(struct vbl_rail *rail, struct vbl_flight *flight, struct vbl_op *op,
                       size_t size, size_t index, size_t offset);
/* Finishes the direct transfers that the rail's path has completed. */
void vbl_slices_reap(struct vbl_rail *rail);
int vbl_slices_on_result(struct vbl_rail *rail);
int vbl_slices_end_result(struct vbl_rail *rail);
/* Takes the slices off a rail that has stopped. Returns whether any is parked until a DROP. */
bool vbl_slices_take_back(struct vbl_rail *rail);
int vbl_slices_on_dropped(struct vbl_rail *rail);
void vbl_slices_free(struct vbl_rma *rma);

/* spread.c cuts an op into slices, and gives each to a rail. Without `may_send`, it puts no packet
 * on the main rail's wire. Returns false if a large message cannot be read directly. */
bool vbl_op_start(struct vbl_rma *rma, struct vbl_op *op, bool main_only, bool may_send);

/* offer.c has large messages that the peer reads from our memory. The first is for borrowed bytes
 * that have just joined the stream. */
void vbl_offers_add(struct vbl_rma *rma, struct vbl_segment *segment, size_t message_size);
/* Takes and returns the offset at which the stream must wait. */
uint64_t vbl_offers_step(struct vbl_rma *rma, uint64_t barrier);
int vbl_offers_on_answer(struct vbl_rail *rail);
/* Returns the bytes that the peer asks for of an offer that has no export, or NULL. */
const uint8_t *vbl_offers_find(const struct vbl_rma *rma, struct vbl_entry entry);
/* So many bytes at this offset have been cut out of the stream. */
void vbl_offers_shift(struct vbl_rma *rma, uint64_t at, size_t size);
/* Frees those whose bytes have left the send queue. */
void vbl_offers_trim(struct vbl_rma *rma);
void vbl_offers_leave_rail(struct vbl_rail *rail);
void vbl_offers_detach(struct vbl_rma *rma);

/* pull.c has those that we read from the peer's. */
int vbl_pulls_on_offer(struct vbl_rail *rail);
int vbl_pulls_on_key(struct vbl_rail *rail);
int vbl_pulls_on_rewind(struct vbl_rail *rail);
void vbl_pulls_start(struct vbl_rma *rma, bool may_send);
/* Starts what the rails had no room for, and takes note of what they have finished. */
void vbl_pulls_step(struct vbl_rma *rma);
void vbl_pulls_answer(struct vbl_rma *rma);
/* Fills holes from the next bytes of the stream, which a new link brings a second time. */
void vbl_pulls_refill(struct vbl_rma *rma, struct vbl_span bytes);
void vbl_pulls_detach(struct vbl_rma *rma);
void vbl_pulls_end(struct vbl_rma *rma);

/* lend.c has the messages that we lend. The first is for a whole message that has just joined the
 * stream, and returns whether it has taken the caller's use of the region. */
bool vbl_loans_add(struct vbl_rma *rma, struct vbl_segment *segment, vbl_region *region);
uint64_t vbl_loans_step(struct vbl_rma *rma, uint64_t barrier);
int vbl_loans_on_shared(struct vbl_rail *rail);
int vbl_loans_on_return(struct vbl_rail *rail);
void vbl_loans_shift(struct vbl_rma *rma, uint64_t at, size_t size);
void vbl_loans_detach(struct vbl_rma *rma);
/* Returns whether the peer may still be reading any. It takes NULL. */
bool vbl_loans_are_out(const struct vbl_rma *rma);
/* The peer has left the path. Those that it had not acknowledged end with `status`. */
void vbl_loans_end(struct vbl_rma *rma, int status);
/* Returns whether all that are out lie in memory that goes with the loop. */
bool vbl_loans_go_with_loop(const struct vbl_rma *rma);
bool vbl_loans_raise(struct vbl_rma *rma);
void vbl_loans_free(struct vbl_rma *rma);

/* borrow.c has those that the peer lends us. */
int vbl_borrowed_on_share(struct vbl_rail *rail);
int vbl_borrowed_on_unshare(struct vbl_rail *rail);
int vbl_borrowed_on_lend(struct vbl_rail *rail);
void vbl_borrowed_answer(struct vbl_rma *rma);
/* Copies those that have yet to be delivered, as the path is about to go. Fails with -ENOMEM. */
int vbl_borrowed_copy(struct vbl_rma *rma);

/* serve.c has the peer's reads and writes of our memory. */
int vbl_serve_request(struct vbl_rail *rail);
/* The list of a request has come. */
int vbl_serve_list(struct vbl_rail *rail);
/* The whole of its packet has. */
int vbl_serve_finish(struct vbl_rail *rail);
/* Puts the next answer on the rail's wire, which must be free. */
void vbl_serve_answer(struct vbl_rail *rail);
/* Keeps what is under way from touching this grant's memory again. */
void vbl_serve_stop(struct vbl_rma *rma, const struct vbl_grant *grant);
void vbl_serve_detach(struct vbl_rail *rail);
bool vbl_refusals_raise(struct vbl_rma *rma);

/* grant.c has what we have granted. The first two fail as public calls do, and the second returns
 * 1 if the grant was still in force. */
int vbl_grant_add(struct vbl_rma *rma, struct vbl_extent extent, int rights, uint64_t *handle);
int vbl_grant_revoke(struct vbl_rma *rma, uint64_t handle);
void vbl_grants_announce(struct vbl_rma *rma);
/* Exports the next grant on an extra rail, whose wire must be free. Returns whether it did. */
bool vbl_grants_export_next(struct vbl_rail *rail);
int vbl_grants_on_revoked(struct vbl_rail *rail);
void vbl_grants_leave_rail(struct vbl_rail *rail);
void vbl_grants_detach(struct vbl_rma *rma, bool peer_is_quiet);
void vbl_grants_end(struct vbl_rma *rma);
bool vbl_grants_raise(struct vbl_rma *rma);

/* rail.c adds and closes the extra rails. The first returns NULL, and leaves the link alone, if
 * there is no room or no memory. */
struct vbl_rail *vbl_rail_add(struct vbl_rma *rma, struct vbl_link *link, uint64_t number);
struct vbl_rail *vbl_rail_find(const struct vbl_rma *rma, uint64_t number);
void vbl_rail_init(struct vbl_rail *rail, struct vbl_rma *rma);
/* Ends all that is under way on any rail. Returns whether the peer is not in the middle of a copy.
 */
bool vbl_rail_stop(struct vbl_rail *rail);
/* Closes an extra rail. The others take its slices. */
void vbl_rail_close(struct vbl_rail *rail);
/* Does the same for one that has failed, and logs why. */
void vbl_rail_lose(struct vbl_rail *rail, enum vbl_log_level level, const char *why);
/* Sends what an extra rail owes the peer. */
void vbl_rail_transmit(struct vbl_rail *rail);
int vbl_rails_on_drop(struct vbl_rail *rail);
void vbl_rails_answer(struct vbl_rma *rma);

/* batch.c checks and copies the program's ranges. */
struct vbl_plan {
    struct vbl_range *ranges; /* With one range, it points to `one`. */
    size_t count;
    uint64_t size;
    bool reads, one_region;
    /* The ranges lie between these. `space` is that of their handles, or 0 if they have several. */
    uintptr_t local_from, local_to;
    uint64_t space, remote_from, remote_to;
    struct vbl_range one;
};
/* Fails as a public call does, and then sets *bad if a range is at fault. `rma` may be NULL. */
int vbl_plan_make(struct vbl_plan *plan, const struct vbl_rma *rma, const struct vbl_range *ranges,
                  size_t count, bool reads, size_t *bad);
void vbl_plan_free(struct vbl_plan *plan);
/* Returns whether the order of the two could show in any memory. */
bool vbl_plans_conflict(const struct vbl_plan *a, const struct vbl_plan *b);

/* transfer.c keeps our reads and writes in order. The first fails as a public call does. A message
 * in the options must have been admitted to the send queue. */
int vbl_transfer_add(struct vbl_rma *rma, struct vbl_plan *plan,
                     const struct vbl_batch_options *options);
/* Returns how many it has found. */
unsigned vbl_transfers_cancel(struct vbl_rma *rma, const void *token);
/* Returns the offset at which the stream must wait. */
uint64_t vbl_transfers_start(struct vbl_rma *rma, bool may_send);
int vbl_transfers_on_ready(struct vbl_rail *rail);
void vbl_transfers_detach(struct vbl_rma *rma);
void vbl_transfers_end(struct vbl_rma *rma, int status);
bool vbl_transfers_raise(struct vbl_rma *rma);
void vbl_transfers_free(struct vbl_rma *rma);

/* rma.c joins the other files to the connection. The first takes the connection's fields. */
struct vbl_rma *vbl_rma_new(const struct vbl_rma *owner);
/* Starts what can start, puts at most one packet on the main rail's wire, and sets how far the
 * stream may go. Returns true if it is the stream's turn, even for a bare acknowledgement. */
bool vbl_rma_transmit(struct vbl_rma *rma);
/* These take the head of an ACCESS packet and its payload. They fail as the inbox does. */
int vbl_rma_on_header(struct vbl_rail *rail, const struct vbl_packet *packet);
int vbl_rma_on_payload(struct vbl_rail *rail);
/* Leaves the link. Afterwards nothing on any rail touches the program's memory. */
void vbl_rma_detach(struct vbl_rma *rma);
void vbl_rma_end(struct vbl_rma *rma, int status);
/* Raises one event if one is due, and returns whether it did. */
bool vbl_rma_raise(struct vbl_rma *rma);
/* Leaving the link then would cost its device the last packets, acknowledgements too. It takes
 * NULL. */
bool vbl_rma_device_is_busy(const struct vbl_rma *rma);
void vbl_rma_free(struct vbl_rma *rma);

/* These take NULL for a connection that has never used remote memory. */
static inline bool vbl_rma_has_transfers(const struct vbl_rma *rma)
{
    return rma && !vbl_list_empty(&rma->transfers.open);
}

static inline bool vbl_rma_has_refusals(const struct vbl_rma *rma)
{
    return rma && rma->refusals.count;
}

static inline bool vbl_rma_may_read(const struct vbl_rma *rma)
{
    return !rma || rma->refusals.count < VBL_REFUSALS_MAX;
}

static inline struct vbl_grant *vbl_grant_find(const struct vbl_rma *rma, uint64_t handle)
{
    struct vbl_grant *grant =
        rma ? vbl_slot_get(&rma->grants.slots, handle % VBL_GRANTS_MAX) : NULL;
    return grant && grant->handle == handle && grant->extent.region ? grant : NULL;
}
