/* The send queue, which is also the replay log: segments of the outgoing stream, ours or borrowed,
 * tied to no path. They stay until they are trimmed, so any path can send them again. */
#pragma once

#include <sys/uio.h>

#include "base/block.h"
#include "proto/record.h"

struct vbl_segment {
    struct vbl_segment *next;
    const uint8_t *data;
    size_t size;
    struct vbl_block *block; /* NULL if borrowed */
    uint8_t notify;          /* the type of the event that tells when it is free, or 0 */
    int status;
    const void *token;
};

struct vbl_sendq {
    uint64_t base, sent, end; /* stream offsets: of `head`, of the next to send, of the end */
    struct vbl_segment *head, *tail;
    struct vbl_segment *cursor; /* where `sent` is */
    size_t cursor_offset;
    uint8_t *room, *room_end; /* what is free of `block` */
    struct vbl_block *block;
    bool tail_grows; /* it ends at `room` */
    struct vbl_segment *spare;
    size_t spare_count;
    struct vbl_segment *freed, *freed_tail; /* those to notify of */
    struct vbl_blocks *cache;
};

/* Makes sure of `size` bytes at `room` and of `segments` more segments, so that a message is
 * queued whole or not at all. A new block has room for `slack` bytes more. */
bool vbl_sendq_stock(struct vbl_sendq *queue, size_t size, size_t slack, size_t segments);

/* Whether the last segment can grow by so much. */
static inline bool vbl_sendq_extends(const struct vbl_sendq *queue, size_t size)
{
    return queue->tail_grows && (size_t)(queue->room_end - queue->room) >= size;
}

static inline bool vbl_sendq_prepare(struct vbl_sendq *queue, size_t size, size_t slack)
{
    return vbl_sendq_extends(queue, size) || vbl_sendq_stock(queue, size, slack, 1);
}

void vbl_sendq_start_segment(struct vbl_sendq *queue);

/* The first `size` bytes at `room` join the stream. */
static inline void vbl_sendq_commit(struct vbl_sendq *queue, size_t size)
{
    if (!queue->tail_grows)
        vbl_sendq_start_segment(queue);
    queue->tail->size += size;
    queue->room += size;
    queue->end += size;
}

/* Logs a message that has been sent, as has all before it. There must be room. */
static inline void vbl_sendq_add_sent(struct vbl_sendq *queue, const void *data, size_t size)
{
    if (!queue->tail_grows)
        vbl_sendq_start_segment(queue);
    uint8_t *record = queue->room;
    struct vbl_segment *tail = queue->cursor = queue->tail;
    queue->cursor_offset = tail->size += VBL_RECORD_HEAD + size;
    queue->sent = queue->end += VBL_RECORD_HEAD + size;
    queue->room = record + VBL_RECORD_HEAD + size;
    vbl_put32(record, (uint32_t)size);
    memcpy(record + VBL_RECORD_HEAD, data, size);
}

/* Whether it has at most one segment, which nobody waits for. */
static inline bool vbl_sendq_is_light(const struct vbl_sendq *queue)
{
    return !queue->head || (queue->head == queue->tail && queue->tail_grows);
}

struct vbl_segment *vbl_sendq_borrow(struct vbl_sendq *queue, const void *data, size_t size);
/* Copies the last segment, which is borrowed, to `room`: from the stream offset `from` on. */
void vbl_sendq_own_tail(struct vbl_sendq *queue, uint64_t from);

/* Describes up to *size unsent bytes in up to `max` parts. Returns the parts, and sets *size. */
size_t vbl_sendq_gather(const struct vbl_sendq *queue, struct iovec *parts, size_t max,
                        size_t *size);
void vbl_sendq_advance(struct vbl_sendq *queue, size_t size);
/* Sending goes on from `offset`, which is still in the queue. */
void vbl_sendq_seek(struct vbl_sendq *queue, uint64_t offset);
/* Lets go of the segments before `offset`, which is at most `sent`. */
void vbl_sendq_trim(struct vbl_sendq *queue, uint64_t offset);
/* Lets go of everything, sent or not. `status` is for what lies past `acked`. */
void vbl_sendq_drop(struct vbl_sendq *queue, uint64_t acked, int status);
/* Takes the first of `freed`. */
struct vbl_segment vbl_sendq_pop_freed(struct vbl_sendq *queue);
void vbl_sendq_free(struct vbl_sendq *queue);
