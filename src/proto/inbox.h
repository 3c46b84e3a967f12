/* The incoming stream, from bytes to messages.
 *
 * A message that is whole in the bytes at hand is lent where it lies; any other is assembled.
 * Bytes that cannot be delivered yet are copied to the spill, so that the path keeps flowing.
 * Messages that the user put back are held, and go before the spill. */
#pragma once

#include "base/batch.h"
#include "base/block.h"
#include "proto/record.h"

enum vbl_inbox_state {
    VBL_INBOX_BETWEEN,   /* before or in a record's first word */
    VBL_INBOX_PREVIEW,   /* gathering what VBL_LARGE shows */
    VBL_INBOX_LARGE,     /* VBL_LARGE is due */
    VBL_INBOX_ANNOUNCED, /* waiting for the user to name a buffer, or not */
    VBL_INBOX_NO_ROOM,   /* waiting for the loop's budget */
    VBL_INBOX_BODY,
};

struct vbl_inbox {
    enum vbl_inbox_state state;
    bool paused, stream, discard;
    bool ended, closed; /* the marks that have been read */
    bool gave_large;    /* a large message went out in this batch: that is enough for one */
    size_t max_message, large;

    uint8_t word[VBL_RECORD_HEAD];
    size_t word_size;
    size_t size, left;            /* of the current message */
    uint8_t *start, *to;          /* where it is assembled */
    struct vbl_block *block;      /* that holds it or its preview; NULL for the user's buffer */
    const void *last_user_buffer; /* if one is in this batch */

    struct vbl_chain held, spill;
    size_t backlog;         /* stream bytes in both */
    struct vbl_block *lent; /* in the user's hands until the next wait */
    uint64_t messages, bytes;

    struct vbl_blocks *cache;
    struct vbl_batch *batch;
    vbl_conn *conn;
    void *user;
    uint64_t last_batch; /* This is the serial of the last with an event other than a message. */
};

/* Whether new bytes must go to the spill. */
static inline bool vbl_inbox_stalled(const struct vbl_inbox *inbox)
{
    return inbox->paused || inbox->stream || inbox->state == VBL_INBOX_NO_ROOM;
}

/* Whether new bytes must wait for the next batch. */
static inline bool vbl_inbox_yields(const struct vbl_inbox *inbox)
{
    return vbl_batch_full(inbox->batch) || inbox->gave_large || inbox->state == VBL_INBOX_LARGE ||
           inbox->state == VBL_INBOX_ANNOUNCED;
}

/* Raises any other event of the connection. */
static inline struct vbl_event *vbl_inbox_raise(struct vbl_inbox *inbox, enum vbl_event_type type)
{
    inbox->last_batch = inbox->batch->serial;
    return vbl_emit(inbox->batch, type, inbox->conn, inbox->user);
}

static inline void vbl_inbox_emit_at(struct vbl_inbox *inbox, struct vbl_event *event,
                                     const void *data, size_t size)
{
    event->type = VBL_MESSAGE;
    event->status = 0;
    event->conn = inbox->conn;
    event->user = inbox->user;
    event->data = data;
    event->size = size;
    inbox->messages++;
    inbox->bytes += size;
}

static inline void vbl_inbox_emit(struct vbl_inbox *inbox, const void *data, size_t size)
{
    vbl_inbox_emit_at(inbox, &inbox->batch->events[inbox->batch->count++], data, size);
}

/* These return 0, -EPROTO, -EMSGSIZE or -ENOMEM. The first two stop at a stall or a yield. */
int vbl_inbox_feed(struct vbl_inbox *inbox, struct vbl_span *bytes);
int vbl_inbox_deliver_backlog(struct vbl_inbox *inbox);
int vbl_inbox_spill(struct vbl_inbox *inbox, struct vbl_span *bytes);
/* For a peer without records: makes a message of the bytes, or a mark if `mark` is not 0. */
int vbl_inbox_feed_raw(struct vbl_inbox *inbox, struct vbl_span *bytes, uint32_t mark);
/* Leaves NO_ROOM with a buffer of our own. */
int vbl_inbox_assemble(struct vbl_inbox *inbox);
/* Goes back to NO_ROOM and keeps only what has come. False without memory for that. */
bool vbl_inbox_shrink(struct vbl_inbox *inbox);
/* Stream mode: copies up to *size bytes and sets *size. Reads the marks that follow, too. */
int vbl_inbox_read(struct vbl_inbox *inbox, uint8_t *to, size_t *size);
/* Holds the connection's messages among these events, which become VBL_NONE. */
int vbl_inbox_put_back(struct vbl_inbox *inbox, struct vbl_event *events, size_t count);

/* Leaves ANNOUNCED with the user's buffer. */
void vbl_inbox_use_buffer(struct vbl_inbox *inbox, void *buffer, size_t skip);
/* So many bytes of the body were written at `to` directly. */
void vbl_inbox_filled(struct vbl_inbox *inbox, size_t size);
/* From now on messages are dropped, and only marks are read. */
void vbl_inbox_discard(struct vbl_inbox *inbox);
/* Forgets the spill and the message that was being assembled. */
void vbl_inbox_cut(struct vbl_inbox *inbox);
/* The user is done with the last batch. */
static inline void vbl_inbox_release(struct vbl_inbox *inbox)
{
    inbox->gave_large = false;
    inbox->last_user_buffer = NULL;
    if (inbox->lent)
        vbl_block_put_all(inbox->cache, &inbox->lent);
}
