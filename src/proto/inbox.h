/* The inbox turns the incoming byte stream into messages.
 *
 * A message that lies whole in a path's buffer is lent there until the next wait, and any other is
 * assembled. Bytes that cannot be delivered yet are copied to the spill, which the window bounds,
 * so that acknowledgements still flow. Messages that the user put back go first.
 *
 * A message in the user's buffer may have holes, which a device is still filling. It is held until
 * they are filled, and so are those that follow it. */
#pragma once

#include "base/batch.h"
#include "base/block.h"
#include "proto/wire.h"

enum vbl_inbox_state {
    VBL_INBOX_BETWEEN,   /* It is before or inside a record's first word. */
    VBL_INBOX_PREVIEW,   /* It is gathering the bytes that VBL_LARGE shows. */
    VBL_INBOX_LARGE,     /* VBL_LARGE is due. */
    VBL_INBOX_ANNOUNCED, /* It is waiting to see whether the user supplies a buffer. */
    VBL_INBOX_NO_ROOM,   /* It is waiting for the loop's reassembly budget. */
    VBL_INBOX_BODY,
};

struct vbl_inbox {
    enum vbl_inbox_state state;
    bool paused, byte_mode, discard;
    bool ended, closed; /* The END and CLOSE marks have been read. */
    bool gave_large;    /* This batch has had a large message, and gets no more. */
    size_t max_message, large, large_depth;

    uint8_t word[VBL_RECORD_HEAD];
    size_t word_size;
    size_t size, left;            /* These describe the current message. */
    uint8_t *start, *to;          /* It is assembled here. */
    struct vbl_block *block;      /* It holds the message or preview. A user's buffer has none. */
    const void *last_user_buffer; /* It is set if this batch has a message in a user's buffer. */

    struct vbl_chain put_back, spill;
    size_t backlog;         /* This counts the stream bytes in both chains. */
    struct vbl_block *lent; /* The user may read these until the next wait. */
    uint64_t messages, bytes;
    bool is_fenced; /* An event is due first, so vbl_inbox_read stops after `before_fence` bytes. */
    size_t before_fence;

    struct vbl_chain held; /* A block's `users` is how many holes must be filled before it goes. */
    size_t held_count;
    size_t holes, holes_filled;

    struct vbl_blocks *cache;
    struct vbl_batch *batch;
    vbl_conn *conn;
    void *user;
    uint64_t last_batch; /* This is the serial of the last with an event other than a message. */
};

/* Returns whether new bytes must go to the spill. */
static inline bool vbl_inbox_stalled(const struct vbl_inbox *inbox)
{
    return inbox->paused || inbox->byte_mode || inbox->state == VBL_INBOX_NO_ROOM;
}

/* Returns whether new bytes must wait for the next batch. */
static inline bool vbl_inbox_yields(const struct vbl_inbox *inbox)
{
    return vbl_batch_full(inbox->batch) || inbox->gave_large || inbox->state == VBL_INBOX_LARGE ||
           inbox->state == VBL_INBOX_ANNOUNCED;
}

/* Returns whether the next message has to be held. */
static inline bool vbl_inbox_holds(const struct vbl_inbox *inbox)
{
    return inbox->held_count || inbox->holes != inbox->holes_filled;
}

/* Returns whether a mark or a message is complete, and lacks only a call of vbl_inbox_feed. */
static inline bool vbl_inbox_has_record(const struct vbl_inbox *inbox)
{
    return inbox->state == VBL_INBOX_BODY ? !inbox->left : inbox->word_size == VBL_RECORD_HEAD;
}

/* Returns whether new bytes must wait for the held messages. A mark cannot be held, and neither can
 * a message that has a share of the reassembly budget. */
static inline bool vbl_inbox_waits(const struct vbl_inbox *inbox)
{
    if (!vbl_inbox_holds(inbox))
        return false;
    if (inbox->state == VBL_INBOX_BETWEEN)
        return inbox->held_count >= inbox->large_depth || vbl_inbox_has_record(inbox);
    return vbl_inbox_has_record(inbox) && inbox->block && inbox->size > VBL_BLOCK_SIZE;
}

/* Returns whether the first held message is next, and is complete. */
static inline bool vbl_inbox_held_is_due(const struct vbl_inbox *inbox)
{
    return inbox->held_count && inbox->held.head->users <= inbox->holes_filled && !inbox->paused &&
           !inbox->put_back.head;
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
    *event = (struct vbl_event){VBL_MESSAGE, 0, inbox->conn, inbox->user, data, size};
    inbox->messages++;
    inbox->bytes += size;
}

static inline void vbl_inbox_emit(struct vbl_inbox *inbox, const void *data, size_t size)
{
    vbl_inbox_emit_at(inbox, &inbox->batch->events[inbox->batch->count++], data, size);
}

/* These return 0, -EPROTO, -EMSGSIZE or -ENOMEM. The first two stop at a stall, a yield or a wait.
 */
int vbl_inbox_feed(struct vbl_inbox *inbox, struct vbl_span *bytes);
int vbl_inbox_deliver_backlog(struct vbl_inbox *inbox);
int vbl_inbox_spill(struct vbl_inbox *inbox, struct vbl_span *bytes);
void vbl_inbox_deliver_held(struct vbl_inbox *inbox);
/* Appends a whole message that the peer has lent to the spill. */
void vbl_inbox_add_loan(struct vbl_inbox *inbox, struct vbl_block *loan);
/* Points a message's event to a copy that lasts until the next wait. Fails with -ENOMEM. */
int vbl_inbox_copy_out(struct vbl_inbox *inbox, struct vbl_event *event);
/* Makes a message of a raw peer's bytes, which have no records, or a mark if `mark` is not 0. */
int vbl_inbox_feed_raw(struct vbl_inbox *inbox, struct vbl_span *bytes, uint32_t mark);
/* Leaves the NO_ROOM state by allocating a buffer for the message. */
int vbl_inbox_assemble(struct vbl_inbox *inbox);
/* Returns to NO_ROOM and keeps only the bytes that have arrived. Returns false if out of memory. */
bool vbl_inbox_shrink(struct vbl_inbox *inbox);
/* Copies up to *size bytes in stream mode, and sets *size. It also reads the marks that follow. */
int vbl_inbox_read(struct vbl_inbox *inbox, uint8_t *to, size_t *size);
/* Takes back the connection's messages among these events, which become VBL_NONE. */
int vbl_inbox_put_back(struct vbl_inbox *inbox, struct vbl_event *events, size_t count);

/* Goes on to assemble the message in `buffer`, such as the user's in the ANNOUNCED state. */
void vbl_inbox_use_buffer(struct vbl_inbox *inbox, void *buffer, size_t skip);
/* Records that `size` bytes of the body were written directly at `to`. */
void vbl_inbox_filled(struct vbl_inbox *inbox, size_t size);
/* From now on messages are dropped, and only marks are read. */
void vbl_inbox_discard(struct vbl_inbox *inbox);
/* Drops the spill and the message that was being assembled. */
void vbl_inbox_truncate(struct vbl_inbox *inbox);
/* A message could not be kept. All that waits is dropped, and so is the end of the stream. */
void vbl_inbox_lose(struct vbl_inbox *inbox);
/* The holes will never be filled, so this drops the messages that have them and all that follows.
 */
void vbl_inbox_drop_unfilled(struct vbl_inbox *inbox);
/* Releases what was lent, once the user is done with the last batch. */
static inline void vbl_inbox_release(struct vbl_inbox *inbox)
{
    inbox->gave_large = false;
    inbox->last_user_buffer = NULL;
    if (inbox->lent)
        vbl_block_put_all(inbox->cache, &inbox->lent);
}
