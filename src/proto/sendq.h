/* The send queue is also the replay log. It holds segments of the outgoing stream, copied or
 * borrowed. They belong to no path and stay until they are trimmed, so any path can resend them. */
#pragma once

#include "base/block.h"
#include "proto/wire.h"

struct vbl_segment {
    struct vbl_segment *next;
    const uint8_t *data;
    size_t size;
    struct vbl_source source; /* The segment stays in the queue while this has users. */
    uint8_t notify;           /* An event of this type reports that it is free. It may be 0. */
    int status;
    const void *token;
};

#define VBL_OUTPUT_PARTS 64

/* These are the buffers to pass to the path next. */
struct vbl_output {
    struct iovec parts[VBL_OUTPUT_PARTS];
    struct vbl_source *sources[VBL_OUTPUT_PARTS]; /* Each is NULL unless it has a region. */
    size_t count, size;
    bool has_sources;
};

static inline void vbl_output_clear(struct vbl_output *output)
{
    output->count = output->size = 0;
    output->has_sources = false;
}

static inline void vbl_output_add(struct vbl_output *output, const uint8_t *data, size_t size,
                                  struct vbl_source *source)
{
    if (!size)
        return;
    output->parts[output->count] = (struct iovec){(void *)data, size};
    output->sources[output->count++] = source;
    output->has_sources |= source != NULL;
    output->size += size;
}

struct vbl_sendq {
    uint64_t base, sent, end; /* These stream offsets mark `head`, the next to send, and the end. */
    struct vbl_segment *head, *tail;
    struct vbl_segment *cursor; /* This segment contains `sent`. */
    size_t cursor_offset;
    uint8_t *room, *room_end; /* This is the free part of `block`. */
    struct vbl_block *block;
    struct vbl_block *stock; /* These have been reserved to follow it. */
    bool tail_grows;         /* The last segment ends at `room`. */
    struct vbl_segment *spare;
    size_t spare_count;
    struct vbl_segment *freed, *freed_tail; /* These await their events. */
    struct vbl_blocks *cache;
};

/* Reserves `size` bytes at `room` and `segments` more segments, so that a message is queued whole
 * or not at all. A new block gets `slack` extra bytes. */
bool vbl_sendq_reserve(struct vbl_sendq *queue, size_t size, size_t slack, size_t segments);

/* Does the same with the blocks in `stock`, whose bytes only vbl_sendq_copy can use. */
bool vbl_sendq_reserve_segments(struct vbl_sendq *queue, size_t segments);
/* Appends as many of these reserved bytes as the current block takes, and returns how many. */
size_t vbl_sendq_copy(struct vbl_sendq *queue, const void *data, size_t size);

/* Returns whether the last segment can grow by `size` bytes. */
static inline bool vbl_sendq_extends(const struct vbl_sendq *queue, size_t size)
{
    return queue->tail_grows && (size_t)(queue->room_end - queue->room) >= size;
}

static inline size_t vbl_sendq_pinned_room(const struct vbl_sendq *queue)
{
    return queue->block && queue->block->arena ? (size_t)(queue->room_end - queue->room) : 0;
}

static inline bool vbl_sendq_prepare(struct vbl_sendq *queue, size_t size, size_t slack)
{
    return vbl_sendq_extends(queue, size) || vbl_sendq_reserve(queue, size, slack, 1);
}

void vbl_sendq_start_segment(struct vbl_sendq *queue);

/* Appends the first `size` bytes at `room` to the stream. */
static inline void vbl_sendq_commit(struct vbl_sendq *queue, size_t size)
{
    if (!queue->tail_grows)
        vbl_sendq_start_segment(queue);
    queue->tail->size += size;
    queue->room += size;
    queue->end += size;
}

/* Logs a message that has been sent already, as have all before it, in the last segment. */
static inline void vbl_sendq_add_sent(struct vbl_sendq *queue, const void *data, size_t size)
{
    uint8_t *record = queue->room;
    struct vbl_segment *tail = queue->cursor = queue->tail;
    queue->cursor_offset = tail->size += VBL_RECORD_HEAD + size;
    queue->sent = queue->end += VBL_RECORD_HEAD + size;
    queue->room = record + VBL_RECORD_HEAD + size;
    vbl_put32(record, (uint32_t)size);
    memcpy(record + VBL_RECORD_HEAD, data, size);
}

/* Returns whether the queue has at most one segment, for which nobody waits. */
static inline bool vbl_sendq_is_trivial(const struct vbl_sendq *queue)
{
    return queue->tail_grows ? queue->head == queue->tail : !queue->head;
}

/* `region` holds the bytes, or is NULL. The segment takes over the caller's use of it. */
struct vbl_segment *vbl_sendq_borrow(struct vbl_sendq *queue, const void *data, size_t size,
                                     vbl_region *region);
/* Frees an unsent segment that is in a block and has no event, so that later ones move up. */
void vbl_sendq_cut(struct vbl_sendq *queue, struct vbl_segment *segment);
/* Copies the last segment, which is borrowed, to `room`, starting at stream offset `from`. */
void vbl_sendq_own_tail(struct vbl_sendq *queue, uint64_t from);

/* Adds up to `size` unsent bytes to the output, and returns how many. */
size_t vbl_sendq_gather(const struct vbl_sendq *queue, size_t size, struct vbl_output *output);
/* Returns the next unsent bytes that lie together. There must be some. */
struct vbl_span vbl_sendq_peek(const struct vbl_sendq *queue);
void vbl_sendq_advance(struct vbl_sendq *queue, size_t size);
/* Makes sending continue from `offset`, which is still in the queue. */
void vbl_sendq_seek(struct vbl_sendq *queue, uint64_t offset);
/* Releases the segments before `offset`, which is at most `sent`, up to one that has users. */
void vbl_sendq_trim(struct vbl_sendq *queue, uint64_t offset);
/* Releases every segment, sent or not. Those that end past `acked` complete with `status`. */
void vbl_sendq_drop(struct vbl_sendq *queue, uint64_t acked, int status);
/* Removes and returns the first segment of `freed`. */
struct vbl_segment vbl_sendq_pop_freed(struct vbl_sendq *queue);
void vbl_sendq_free(struct vbl_sendq *queue);
