/* Remote memory access for one connection. A path that can do it directly does so. Otherwise it
 * travels in ACCESS packets beside the stream, so a paused reader does not hold it up. Those
 * packets belong to one link. On the next, grants are announced again and unfinished transfers
 * restart. */
#pragma once

#include <stdlib.h>

#include "link/link.h"
#include "proto/stream.h"

#define VBL_PAYLOAD_MAX (256 * VBL_KIB) /* We put at most this much in one packet. */

/* Grants or handles, indexed by the low bits of their numbers. */
struct vbl_slots {
    void **at;
    size_t size;
};

/* What we let the peer read or write. */
struct vbl_grant {
    uint64_t handle;
    struct vbl_range range;
    int rights;
    struct vbl_export *exported;
    bool announced;       /* It has been announced on this link. */
    bool revoked, raised; /* We revoke it, and later VBL_REVOKED is raised. */
    int status;
    uint64_t deadline;            /* The peer has until then to confirm. It is 0 once it has. */
    struct vbl_list announcement; /* It is listed until it, or its end, has been announced. */
    struct vbl_list node;         /* It is in `closing`, and then in `closed`. */
};

/* An answer that we owe to a read or a write of the peer's. */
struct vbl_result {
    struct vbl_grant *grant; /* It is set while a read has bytes left to send. */
    const uint8_t *from;
    size_t left;
    enum vbl_outcome outcome;
};

/* What the peer lets us read or write. */
struct vbl_handle {
    uint64_t number, size;
    int rights;
    bool announced, direct; /* These hold for this link. */
    bool revoked;
    struct vbl_remote remote;
    uint64_t cookie;      /* This is that of our last direct transfer through it. */
    struct vbl_list node; /* It is listed until we have confirmed its revocation. */
};

/* One of our reads and writes. */
struct vbl_rma_op {
    struct vbl_list node;
    struct vbl_transfer request;
    bool reads;
    uint64_t serial;
    uint64_t at;     /* The stream ended here when it was asked for. */
    size_t started;  /* So many bytes have started on this link. */
    bool begun;      /* It is among the `started_count`, though it may still be `waiting`. */
    size_t received; /* So many bytes of a read have come in packets. */
    uint64_t cookie; /* This is that of its last direct transfer. */
    int status;
};

/* Our offers of large messages. Each pointer is to a node of `all`. */
struct vbl_offers {
    struct vbl_list all;
    struct vbl_list *oldest, *next; /* Only those from the first up to the second have exports. */
    struct vbl_list *awaited;       /* The stream waits for its answer. It may be NULL. */
    struct vbl_list *declined;      /* The stream has to go back to it. It may be NULL. */
    unsigned open;                  /* So many have exports. */
    bool ahead;                     /* The stream need not wait for answers. */
    uint64_t min_message;           /* The peer takes no offer for a shorter message. */
    uint64_t back_off_until;
};

/* The peer's offers that we have taken. */
struct vbl_pulls {
    struct vbl_list holes;
    struct vbl_hole *starting;    /* The link is not read until all of it has started. */
    struct vbl_rma_header answer; /* It has a kind until it has been sent. */
};

struct vbl_rma {
    /* These are the connection's. `link` is its active one, or NULL. */
    struct vbl_loop *loop;
    struct vbl_stream *stream;
    struct vbl_link *link;
    struct vbl_task *task;
    struct vbl_counters *counters;

    uint64_t cookies;             /* It counts the direct transfers on this link. */
    uint64_t progress;            /* It grows while transfers make progress. */
    unsigned turn;                /* It says who may send a payload next. */
    struct vbl_rma_header header; /* This is that of the packet that is coming in. */
    uint8_t *to;        /* The rest of its payload goes here, or is dropped if this is NULL. */
    const void *source; /* The last payload that we sent came from this grant or transfer. */

    /* grant.c */
    struct vbl_slots grants;
    size_t next_slot; /* No slot before this one is free. */
    uint64_t serial;  /* It is 0 until the first grant. */
    struct vbl_list to_announce, closing, closed;
    bool sent_ready;
    struct vbl_alarm alarm;

    /* serve.c */
    struct vbl_result results[VBL_REQUESTS_MAX];
    unsigned first_result, result_count;
    struct vbl_grant *written; /* The packet that is coming in writes to it. */
    enum vbl_outcome write_outcome;
    uint64_t last_refused, last_raised; /* These are serial numbers of the peer's writes. */

    /* handle.c */
    struct vbl_slots handles;
    struct vbl_list to_confirm;
    bool got_ready;

    /* transfer.c */
    struct vbl_list waiting, started, done, spare;
    unsigned transfer_count, started_count, started_reads;
    bool started_direct;
    uint64_t transfers;

    struct vbl_offers offers; /* offer.c */
    struct vbl_pulls pulls;   /* pull.c */
};

/* rma.c joins the other files to the link. */
struct vbl_rma *vbl_rma_new(struct vbl_loop *loop, struct vbl_stream *stream, struct vbl_task *task,
                            struct vbl_counters *counters);
/* Starts what can start, puts at most one packet on the wire, and sets how far the stream may go.
 * Returns true if it is the stream's turn, even for a bare acknowledgement. */
bool vbl_rma_transmit(struct vbl_rma *rma);
/* These take the head of an ACCESS packet and its payload. They return 0, -EPROTO or -ENOMEM. */
int vbl_rma_on_header(struct vbl_rma *rma, const struct vbl_packet *packet);
int vbl_rma_take_payload(struct vbl_rma *rma);
/* So many bytes of payload were written at `to` directly. */
void vbl_rma_filled(struct vbl_rma *rma, size_t size);
/* Leaves the link. Afterwards nothing on that touches the program's memory. */
void vbl_rma_detach(struct vbl_rma *rma);
void vbl_rma_end(struct vbl_rma *rma, int status);
/* Raises one event if one is due, and returns whether it did. */
bool vbl_rma_raise(struct vbl_rma *rma);
void vbl_rma_free(struct vbl_rma *rma);

/* region.c has the program's memory. This returns a region with these bytes and rights, or NULL. */
vbl_region *vbl_region_find(vbl_loop *loop, const void *bytes, size_t size, int rights);

/* grant.c has what we have granted. The first two fail as public calls do, and the second returns
 * 1 if the grant was still in force, or -ENOMEM if the connection cannot go on. */
int vbl_grant_add(struct vbl_rma *rma, struct vbl_range range, int rights, uint64_t *handle);
int vbl_grant_revoke(struct vbl_rma *rma, uint64_t handle);
void vbl_grants_announce(struct vbl_rma *rma);
int vbl_grants_on_revoked(struct vbl_rma *rma);
void vbl_grants_detach(struct vbl_rma *rma, bool peer_is_quiet);
void vbl_grants_end(struct vbl_rma *rma);
bool vbl_grants_raise(struct vbl_rma *rma);

/* serve.c has the peer's reads and writes of that. */
int vbl_serve_read(struct vbl_rma *rma);
int vbl_serve_write(struct vbl_rma *rma);
int vbl_serve_written(struct vbl_rma *rma);
void vbl_serve_answer(struct vbl_rma *rma);
/* Keeps what is under way from touching this grant's memory again. Fails with -ENOMEM. */
int vbl_serve_stop(struct vbl_rma *rma, const struct vbl_grant *grant);

/* handle.c has what we have been granted. The first returns NULL unless that is in force. */
struct vbl_handle *vbl_handle_find(const struct vbl_rma *rma, uint64_t number);
int vbl_handles_on_grant(struct vbl_rma *rma);
int vbl_handles_on_revoke(struct vbl_rma *rma);
void vbl_handles_on_ready(struct vbl_rma *rma);
void vbl_handles_confirm_revoked(struct vbl_rma *rma);
void vbl_handles_detach(struct vbl_rma *rma);

/* transfer.c has our reads and writes of that. The first fails as a public call does. */
int vbl_transfer_add(struct vbl_rma *rma, const struct vbl_transfer *request, bool reads);
/* Returns the offset at which the stream must wait. */
uint64_t vbl_transfers_start(struct vbl_rma *rma, bool may_send);
int vbl_transfers_on_result(struct vbl_rma *rma);
int vbl_transfers_end_result(struct vbl_rma *rma);
int vbl_transfers_on_ready(struct vbl_rma *rma);
void vbl_transfers_detach(struct vbl_rma *rma);
void vbl_transfers_end(struct vbl_rma *rma, int status);
bool vbl_transfers_raise(struct vbl_rma *rma);

/* offer.c has large messages that the peer reads from our memory. The first is for borrowed bytes
 * in a region that have just joined the stream, on a link with a device. */
void vbl_offers_add(struct vbl_rma *rma, struct vbl_segment *segment, size_t message_size);
/* Takes and returns the offset at which the stream must wait. */
uint64_t vbl_offers_step(struct vbl_rma *rma, uint64_t barrier);
int vbl_offers_on_answer(struct vbl_rma *rma);
/* Frees those whose bytes have left the send queue. */
void vbl_offers_trim(struct vbl_rma *rma);
void vbl_offers_detach(struct vbl_rma *rma);

/* pull.c has those that we read from the peer's. */
int vbl_pulls_on_offer(struct vbl_rma *rma);
int vbl_pulls_on_rewind(struct vbl_rma *rma);
/* Starts what the device had no room for, and takes note of what it has finished. */
void vbl_pulls_step(struct vbl_rma *rma);
void vbl_pulls_answer(struct vbl_rma *rma);
/* Fills holes from the next bytes of the stream, which a new link brings a second time. */
void vbl_pulls_refill(struct vbl_rma *rma, struct vbl_span bytes);
void vbl_pulls_detach(struct vbl_rma *rma);
void vbl_pulls_end(struct vbl_rma *rma);

static inline void *vbl_slot_get(const struct vbl_slots *slots, uint64_t number)
{
    size_t slot = number % VBL_GRANTS_MAX;
    return slot < slots->size ? slots->at[slot] : NULL;
}

/* Allocates an item in a free slot, or returns NULL if there is no memory. */
static inline void *vbl_slot_new(struct vbl_slots *slots, uint64_t number, size_t item_size)
{
    size_t slot = number % VBL_GRANTS_MAX;
    void *item = malloc(item_size);
    if (item && slot >= slots->size) {
        size_t size = VBL_MIN(2 * slot + 8, VBL_GRANTS_MAX);
        void **at = realloc(slots->at, size * sizeof *at);
        if (!at) {
            free(item);
            return NULL;
        }
        memset(at + slots->size, 0, (size - slots->size) * sizeof *at);
        *slots = (struct vbl_slots){at, size};
    }
    return item ? slots->at[slot] = item : NULL;
}

static inline void vbl_slots_free(struct vbl_slots *slots)
{
    for (size_t i = 0; i < slots->size; i++)
        free(slots->at[i]);
    free(slots->at);
}

/* Returns what the link can do directly, or NULL. Nothing may bypass encryption. */
static inline const struct vbl_direct_ops *vbl_direct_ops_of(const struct vbl_link *link)
{
    return link && !link->tls ? link->path->direct : NULL;
}

static inline bool vbl_link_has_device(const struct vbl_link *link)
{
    return vbl_direct_ops_of(link) && vbl_direct_ops_of(link)->by_device;
}

static inline bool vbl_rma_wire_is_free(const struct vbl_rma *rma)
{
    return !rma->link->wire.control_out && !vbl_wire_in_packet(&rma->link->wire);
}

static inline void vbl_rma_send(struct vbl_rma *rma, struct vbl_rma_header header)
{
    vbl_wire_start_rma(&rma->link->wire, &header, (struct vbl_span){0});
}

static inline bool vbl_rma_is_sending(const struct vbl_rma *rma, const void *source)
{
    return rma->source == source && rma->link && rma->link->wire.out_payload;
}

/* The last two take NULL for a connection that has never used remote memory. */
static inline bool vbl_rma_has_transfers(const struct vbl_rma *rma)
{
    return rma && !(vbl_list_empty(&rma->waiting) && vbl_list_empty(&rma->started));
}

/* Leaving the link then would cost its device the last packets, acknowledgements too. */
static inline bool vbl_rma_device_is_busy(const struct vbl_rma *rma)
{
    const struct vbl_path *path = rma && rma->link ? rma->link->path : NULL;
    return path && (rma->offers.open || rma->pulls.starting || path->transferring ||
                    path->completed < rma->cookies);
}
