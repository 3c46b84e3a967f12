#include "proto/sendq.h"

#include <stdlib.h>

/* An empty queue keeps this many segments for reuse. */
#define IDLE_SPARES 16

static void unref_block(struct vbl_sendq *queue, struct vbl_block *block)
{
    if (block && !--block->users)
        vbl_block_put(queue->cache, block);
}

static void retire_block(struct vbl_sendq *queue)
{
    unref_block(queue, queue->block);
    queue->block = NULL;
    queue->room = queue->room_end = NULL;
    queue->tail_grows = false;
}

static void keep_spare(struct vbl_sendq *queue, struct vbl_segment *segment)
{
    segment->next = queue->spare;
    queue->spare = segment;
    queue->spare_count++;
}

static struct vbl_segment *take_spare(struct vbl_sendq *queue)
{
    struct vbl_segment *segment = queue->spare;
    queue->spare = segment->next;
    queue->spare_count--;
    return segment;
}

bool vbl_sendq_reserve(struct vbl_sendq *queue, size_t size, size_t slack, size_t segments)
{
    while (queue->spare_count < segments) {
        struct vbl_segment *segment = malloc(sizeof *segment);
        if (!segment)
            return false;
        keep_spare(queue, segment);
    }
    if (queue->block && (size_t)(queue->room_end - queue->room) >= size)
        return true;
    struct vbl_block *block = vbl_block_get(queue->cache, size + slack);
    if (!block)
        return false;
    retire_block(queue);
    block->users = 1;
    queue->block = block;
    queue->room = block->bytes;
    queue->room_end = block->bytes + block->capacity;
    return true;
}

static struct vbl_segment *append(struct vbl_sendq *queue, const void *data)
{
    struct vbl_segment *segment = take_spare(queue);
    *segment = (struct vbl_segment){.data = data};
    *(queue->head ? &queue->tail->next : &queue->head) = segment;
    queue->tail = segment;
    if (!queue->cursor)
        queue->cursor = segment;
    return segment;
}

void vbl_sendq_start_segment(struct vbl_sendq *queue)
{
    append(queue, queue->room)->block = queue->block;
    queue->block->users++;
    queue->tail_grows = true;
}

struct vbl_segment *vbl_sendq_borrow(struct vbl_sendq *queue, const void *data, size_t size)
{
    struct vbl_segment *segment = append(queue, data);
    segment->size = size;
    queue->end += size;
    queue->tail_grows = false;
    return segment;
}

void vbl_sendq_own_tail(struct vbl_sendq *queue, uint64_t from)
{
    struct vbl_segment *tail = queue->tail;
    size_t needed = (size_t)VBL_MIN(tail->size, queue->end - from), skip = tail->size - needed;
    memcpy(queue->room + skip, tail->data + skip, needed);
    tail->data = queue->room;
    tail->block = queue->block;
    queue->block->users++;
    queue->room += tail->size;
}

size_t vbl_sendq_gather(const struct vbl_sendq *queue, struct iovec *parts, size_t max,
                        size_t *size)
{
    size_t count = 0, left = *size, offset = queue->cursor_offset;
    for (const struct vbl_segment *segment = queue->cursor; segment && left && count < max;
         segment = segment->next, offset = 0) {
        size_t step = VBL_MIN(segment->size - offset, left);
        if (step)
            parts[count++] = (struct iovec){(void *)(segment->data + offset), step};
        left -= step;
    }
    *size -= left;
    return count;
}

void vbl_sendq_advance(struct vbl_sendq *queue, size_t size)
{
    if (!size)
        return;
    queue->sent += size;
    queue->cursor_offset += size;
    while (queue->cursor_offset > queue->cursor->size) {
        queue->cursor_offset -= queue->cursor->size;
        queue->cursor = queue->cursor->next;
    }
}

void vbl_sendq_seek(struct vbl_sendq *queue, uint64_t offset)
{
    queue->cursor = queue->head;
    queue->cursor_offset = 0;
    queue->sent = queue->base;
    vbl_sendq_advance(queue, (size_t)(offset - queue->base));
}

static void pop(struct vbl_sendq *queue, int status)
{
    struct vbl_segment *segment = queue->head;
    queue->head = segment->next;
    queue->base += segment->size;
    if (queue->cursor == segment) {
        queue->cursor = segment->next;
        queue->cursor_offset = 0;
    }
    unref_block(queue, segment->block);
    if (!segment->notify) {
        keep_spare(queue, segment);
        return;
    }
    segment->next = NULL;
    segment->status = status;
    *(queue->freed ? &queue->freed_tail->next : &queue->freed) = segment;
    queue->freed_tail = segment;
}

static void free_spares(struct vbl_sendq *queue, size_t keep)
{
    while (queue->spare_count > keep)
        free(take_spare(queue));
}

void vbl_sendq_trim(struct vbl_sendq *queue, uint64_t offset)
{
    while (queue->head && queue->base + queue->head->size <= offset)
        pop(queue, 0);
    /* An idle connection holds no block. */
    if (!queue->head && queue->block) {
        retire_block(queue);
        free_spares(queue, IDLE_SPARES);
    }
}

void vbl_sendq_drop(struct vbl_sendq *queue, uint64_t acked, int status)
{
    while (queue->head)
        pop(queue, queue->base + queue->head->size <= acked ? 0 : status);
    queue->sent = queue->end;
    retire_block(queue);
}

struct vbl_segment vbl_sendq_pop_freed(struct vbl_sendq *queue)
{
    struct vbl_segment *segment = queue->freed;
    queue->freed = segment->next;
    struct vbl_segment copy = *segment;
    keep_spare(queue, segment);
    if (!queue->head)
        free_spares(queue, IDLE_SPARES);
    return copy;
}

void vbl_sendq_free(struct vbl_sendq *queue)
{
    vbl_sendq_drop(queue, 0, 0);
    while (queue->freed)
        vbl_sendq_pop_freed(queue);
    free_spares(queue, 0);
}
