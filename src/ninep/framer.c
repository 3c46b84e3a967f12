#include "framer.h"

#include <endian.h>

#define SMALLEST ((size_t)512)
#define SLACK 64 /* so that a power of two of data fits with its header */
#define CACHE_BYTES (32 * MIB)

/* ---- Buffers ---- */

static size_t class_of(size_t size)
{
    size_t class = 0;
    while ((SMALLEST << class) + SLACK < size)
        class += 1;
    return class;
}

struct buffer *vbl_9p_buffer_get(struct buffers *cache, size_t size)
{
    size_t class = class_of(size), capacity = (SMALLEST << class) + SLACK;
    struct buffer *buffer = cache->free[class];
    if (buffer) {
        cache->free[class] = buffer->next;
        cache->bytes -= capacity;
    } else if (!(buffer = malloc(sizeof *buffer + capacity))) {
        return NULL;
    }
    buffer->capacity = capacity;
    buffer->size = size;
    return buffer;
}

void vbl_9p_buffer_put(struct buffers *cache, struct buffer *buffer)
{
    if (!buffer || cache->bytes + buffer->capacity > CACHE_BYTES) {
        free(buffer);
        return;
    }
    struct buffer **list = &cache->free[class_of(buffer->capacity)];
    buffer->next = *list;
    *list = buffer;
    cache->bytes += buffer->capacity;
}

void vbl_9p_buffers_free(struct buffers *cache)
{
    for (size_t class = 0; class < COUNT(cache->free); class += 1)
        for (struct buffer *buffer; (buffer = cache->free[class]); free(buffer))
            cache->free[class] = buffer->next;
    cache->bytes = 0;
}

/* ---- Messages ---- */

static bool fill(struct framer *framer, struct vbl_event *piece, uint8_t *to, size_t size)
{
    size_t step = MIN(size - framer->have, piece->size);
    if (step) {
        memcpy(to + framer->have, piece->data, step);
        framer->have += step;
        piece->data = (const uint8_t *)piece->data + step;
        piece->size -= step;
    }
    return framer->have == size;
}

int vbl_9p_frame(struct framer *framer, struct vbl_event *piece, struct buffer **message)
{
    if (!framer->buffer) {
        if (!fill(framer, piece, framer->head, sizeof framer->head))
            return framer->whole && framer->have ? -EPROTO : 0;
        uint32_t size;
        memcpy(&size, framer->head, sizeof size);
        size = le32toh(size);
        if (size < HEAD_SIZE || size > framer->most ||
            (framer->whole && size != framer->have + piece->size))
            return -EPROTO;
        if (!(framer->buffer = vbl_9p_buffer_get(framer->cache, size)))
            return -ENOMEM;
        memcpy(framer->buffer->bytes, framer->head, sizeof framer->head);
    }
    if (!fill(framer, piece, framer->buffer->bytes, framer->buffer->size))
        return 0;
    *message = framer->buffer;
    framer->buffer = NULL;
    framer->have = 0;
    return 1;
}
