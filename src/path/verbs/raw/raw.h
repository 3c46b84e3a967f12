/* A raw peer has its own protocol, so one message is one SEND and nothing is added. Our probes and
 * the status page use READs and WRITEs, which the peer's program never sees. */
#pragma once

#include "path/verbs/qp/qp.h"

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
    /* Where a device cannot fence a WRITE, it waits here. Its cookie is 0 if there is none. */
    struct vbl_work held;
    uint64_t held_cookie;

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

static inline bool vbl_raw_peer_is_verbline(const struct vbl_qp *qp)
{
    return qp->path.peer_probe_target.address != 0;
}

/* Adds our greeting to private data of `*size` bytes, which then has `field` bytes. A failure is
 * the path's. */
int vbl_raw_write_greeting(struct vbl_qp *qp, uint8_t *data, uint8_t *size, size_t field,
                           uint8_t responses);
/* Takes the peer's greeting out of private data, if it is there. Returns the size of what its
 * program gave, or `size`. */
size_t vbl_raw_read_greeting(struct vbl_qp *qp, uint8_t *data, size_t size, size_t field,
                             uint8_t *responses);
/* The dialler has had its answer. */
void vbl_raw_answered(struct vbl_qp *qp);
bool vbl_raw_drained(struct vbl_path *path);

/* raw.c has the messages, and uses these from status.c. */
void vbl_raw_status_init(struct vbl_raw_qp *raw);
void vbl_raw_publish_receives(struct vbl_qp *qp);
/* Returns whether work may be posted. If not, the path notifies when it is worth asking again. */
bool vbl_raw_may_post(struct vbl_qp *qp);
/* A SEND has been counted, so it may be time to look for more credit. */
void vbl_raw_sent(struct vbl_qp *qp);
bool vbl_raw_peer_has_closed(const struct vbl_qp *qp);
void vbl_raw_shut(struct vbl_path *path);
void vbl_raw_kick(struct vbl_alarm *alarm);
void vbl_raw_monitor(struct vbl_path *path, int liveness_ms);
void vbl_raw_free_status_page(struct vbl_qp *qp);
