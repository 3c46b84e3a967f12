/* A raw peer has its own protocol, so one message is one SEND and nothing is added. Our probes and
 * the status page use READs and WRITEs, which the peer's program never sees. */
#pragma once

#include "path/verbs/qp/qp.h"

/* A status page has these fields. Each is one byte, so that no READ can find it half written. */
enum {
    VBL_STATUS_POSTED,      /* The peer reads how many receives we have posted, modulo 256. */
    VBL_STATUS_PEER_CLOSED, /* The peer writes these two. */
    VBL_STATUS_PEER_SENT,
    VBL_STATUS_PEER_POSTED, /* Our READ lands here. */
    VBL_STATUS_ONE,         /* Our WRITEs send this. */
    VBL_STATUS_SIZE
};

struct vbl_raw_qp {
    struct vbl_qp *qp;
    struct vbl_slab *receives; /* This is the newest. An older one goes with its last buffer. */
    struct vbl_fifo spare;
    unsigned depth;
    uint64_t received;
    uint64_t ran_out_at; /* At this `received`, the device may have had no receive left. */
    struct vbl_slab *ring;
    uint64_t ring_start, ring_end;
    uint64_t last_read; /* This is the cookie of the last READ. */

    /* We have at most one WRITE and one READ of our own under way. */
    struct vbl_handler on_write, on_read;
    bool writing, reading;
    unsigned kicks;
    unsigned ahead; /* So much work is queued before the probe. */
    size_t longest; /* This is the longest work since the queue was empty. */

    /* These serve a verbline peer, whose status page is at path.peer_probe_target. */
    struct vbl_slab *status;
    uint8_t sent, allowed; /* These count SENDs, modulo 256. */
    uint8_t ask_at;        /* At this credit, we READ to see whether there is more. */
    struct vbl_alarm retry;
    uint64_t backoff;
    enum { VBL_RAW_OPEN, VBL_RAW_CLOSING, VBL_RAW_CLOSE_WRITTEN, VBL_RAW_CLOSED } closing;
};

extern const struct vbl_qp_mode vbl_raw_mode;

static inline const struct vbl_qp_mode *vbl_qp_mode_for(const struct vbl_endpoint *end)
{
    return end->raw ? &vbl_raw_mode : &vbl_credit_mode;
}

static inline bool vbl_raw_peer_is_verbline(const struct vbl_qp *qp)
{
    return qp->path.peer_probe_target.address != 0;
}

/* A READ ends the connection if the peer answers none, and a card may not know whether it does. */
static inline bool vbl_raw_probes_by_reading(const struct vbl_qp *qp)
{
    return qp->device->iwarp && qp->path.may_read &&
           (qp->device->soft_iwarp || vbl_raw_peer_is_verbline(qp));
}

static inline volatile uint8_t *vbl_status_page(const struct vbl_qp *qp)
{
    return qp->raw->status->buffers[0].bytes;
}

/* liveness.c */
void vbl_raw_kick(struct vbl_alarm *alarm);
/* Records that work of the user's has completed. */
void vbl_raw_progress(struct vbl_qp *qp);
void vbl_raw_monitor(struct vbl_path *path, int liveness_ms);

/* status.c */
/* Sets qp->raw. A failure is the path's. */
int vbl_raw_new(struct vbl_qp *qp);
/* These post a WRITE or a READ, unless one is under way. The READ fetches the VBL_STATUS_POSTED of
 * a verbline peer. */
void vbl_raw_write_nothing(struct vbl_qp *qp);
void vbl_raw_read(struct vbl_qp *qp);
/* Adds our greeting to private data of `*size` bytes, which then has `field` bytes. A failure is
 * the path's. */
int vbl_raw_write_greeting(struct vbl_qp *qp, uint8_t *data, uint8_t *size, size_t field,
                           bool answers_reads);
/* Takes the peer's greeting out of private data, if it is there. Returns the size of what its
 * program gave, or `size`. */
size_t vbl_raw_read_greeting(struct vbl_qp *qp, uint8_t *data, size_t size, size_t field);
/* The dialler has had its answer. */
void vbl_raw_answered(struct vbl_qp *qp);
void vbl_raw_publish_receives(struct vbl_qp *qp);
/* Returns whether the rule that iWARP's dialler sends first lets us send. */
bool vbl_raw_may_send(struct vbl_qp *qp);
/* Returns whether a SEND may leave now. If not, the path is notified when to ask again. */
bool vbl_raw_has_credit(struct vbl_qp *qp);
void vbl_raw_spend_credit(struct vbl_qp *qp);
/* Takes an orderly close a step further. It is over when the path has drained. */
void vbl_raw_shut(struct vbl_path *path);
bool vbl_raw_drained(struct vbl_path *path);
void vbl_raw_free_status_page(struct vbl_qp *qp);
