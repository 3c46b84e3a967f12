#include "proto/sendq.h"

#include <stdlib.h>

/* An empty queue keeps this many segments for reuse. */
#define IDLE_SPARES 16

static void retire_block(struct vbl_sendq *queue)
{
    vbl_block_unref(queue->cache, queue->block);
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

static void use_block(struct vbl_sendq *queue, struct vbl_block *block)
{
    retire_block(queue);
    block->users = 1;
    queue->block = block;
    queue->room = block->bytes;
    queue->room_end = block->bytes + block->capacity;
}

bool vbl_sendq_reserve_segments(struct vbl_sendq *queue, size_t segments)
{
    while (queue->spare_count < segments) {
        struct vbl_segment *segment = malloc(sizeof *segment);
        if (!segment)
            return false;
        keep_spare(queue, segment);
    }
    return true;
}

bool vbl_sendq_reserve(struct vbl_sendq *queue, size_t size, size_t slack, size_t segments)
{
    if (!vbl_sendq_reserve_segments(queue, segments))
        return false;
    if (queue->block && (size_t)(queue->room_end - queue->room) >= size)
        return true;
    struct vbl_block *block = vbl_block_get(queue->cache, size + slack);
    if (block)
        use_block(queue, block);
    return block != NULL;
}

size_t vbl_sendq_copy(struct vbl_sendq *queue, const void *data, size_t size)
{
    struct vbl_block *next = queue->stock;
    if (next && !vbl_sendq_pinned_room(queue)) {
        queue->stock = next->next;
        use_block(queue, next);
    }
    size = VBL_MIN(size, (size_t)(queue->room_end - queue->room));
    memcpy(queue->room, data, size);
    vbl_sendq_commit(queue, size);
    return size;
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
    struct vbl_arena *arena = queue->block->arena;
    append(queue, queue->room)->source =
        (struct vbl_source){arena ? &arena->region : NULL, queue->block, 0};
    queue->block->users++;
    queue->tail_grows = true;
}

struct vbl_segment *vbl_sendq_borrow(struct vbl_sendq *queue, const void *data, size_t size,
                                     vbl_region *region)
{
    struct vbl_segment *segment = append(queue, data);
    segment->source.region = region;
    segment->size = size;
    queue->end += size;
    queue->tail_grows = false;
    return segment;
}

void vbl_sendq_cut(struct vbl_sendq *queue, struct vbl_segment *segment)
{
    struct vbl_segment *before = NULL;
    struct vbl_segment **link = &queue->head;
    for (; *link != segment; link = &before->next)
        before = *link;
    *link = segment->next;
    if (queue->tail == segment)
        queue->tail = before;
    if (queue->cursor == segment) {
        queue->cursor = before ? before : segment->next;
        queue->cursor_offset = before ? before->size : 0;
    }
    queue->end -= segment->size;
    vbl_block_unref(queue->cache, segment->source.block);
    free(segment);
}

void vbl_sendq_own_tail(struct vbl_sendq *queue, uint64_t from)
{
    struct vbl_segment *tail = queue->tail;
    size_t needed = (size_t)VBL_MIN(tail->size, queue->end - from), skip = tail->size - needed;
    memcpy(queue->room + skip, tail->data + skip, needed);
    tail->data = queue->room;
    tail->source.block = queue->block;
    queue->block->users++;
    queue->room += tail->size;
}

size_t vbl_sendq_gather(const struct vbl_sendq *queue, size_t size, struct vbl_output *output)
{
    size_t left = size, offset = queue->cursor_offset;
    for (struct vbl_segment *segment = queue->cursor;
         segment && left && output->count < VBL_OUTPUT_PARTS; segment = segment->next, offset = 0) {
        size_t step = VBL_MIN(segment->size - offset, left);
        vbl_output_add(output, segment->data + offset, step,
                       segment->source.region ? &segment->source : NULL);
        left -= step;
    }
    return size - left;
}

struct vbl_span vbl_sendq_peek(const struct vbl_sendq *queue)
{
    const struct vbl_segment *segment = queue->cursor;
    size_t offset = queue->cursor_offset;
    for (; offset == segment->size; offset = 0)
        segment = segment->next;
    return (struct vbl_span){segment->data + offset, segment->size - offset};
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
    if (segment->source.block)
        vbl_block_unref(queue->cache, segment->source.block);
    else if (segment->source.region)
        vbl_region_put(segment->source.region);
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
    while (queue->head && queue->base + queue->head->size <= offset && !queue->head->source.users)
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
