/* A ring holds records in shared memory, and has one writer and one reader.
 *
 * A record starts on a cache line with one word, which holds a tag made from its position, the
 * lines to skip after it, and its size. The reader polls that word, so a message costs no line but
 * its own. The other process can write anything at any time, so positions are kept privately, and a
 * shared word is read once and then checked.
 *
 * A record is never split: the last one of a lap runs on past the ring's end.
 *
 * proto/wire.h has the layout, which may not change. */
#pragma once

#include <errno.h>
#include <stdatomic.h>

#include "base/util.h"

/* A ring exceeds a core's own cache, because winning a line back from the reader slows a copy. */
#define VBL_RING_SIZE (2 * VBL_MIB)
#define VBL_RING_RECORD (64 * VBL_KIB) /* This is the largest record, with its word. */
#define VBL_RING_LINE ((size_t)64)
#define VBL_RING_WORD sizeof(uint64_t)

/* Only a steady stream gains from that size. After a pause, the writer wraps around early once it
 * is past this offset, so a connection in light use leaves most of its ring untouched. */
#define VBL_RING_SHORT_LAP (256 * VBL_KIB)

/* A record of up to this size has three lines, which the reader polls together. */
#define VBL_RING_SMALL (3 * VBL_RING_LINE - VBL_RING_WORD)

struct vbl_ring {
    _Alignas(128) _Atomic uint64_t released; /* The reader writes it. */
    _Alignas(128) _Atomic uint32_t reader_sleeps;
    _Alignas(128) _Atomic uint32_t writer_sleeps;
    _Alignas(128) _Atomic uint32_t closed;   /* The writer writes it. See mapped.c. */
    _Alignas(128) _Atomic uint32_t copies;   /* The writer writes this one too. */
    _Alignas(128) _Atomic uint32_t unmapped; /* The writer counts the regions it could not map. */
    /* The writer says where it has the other ring's nonce. See peek.c. */
    _Alignas(128) _Atomic uint64_t nonce, nonce_at;
    _Alignas(4096) uint8_t bytes[VBL_RING_SIZE + VBL_RING_RECORD];
};

struct vbl_ring_writer {
    struct vbl_ring *ring;
    uint64_t at, limit;
    bool paused;
    size_t gap; /* These whole lines are skipped after the next record, if there is room. */
};

struct vbl_ring_reader {
    struct vbl_ring *ring;
    uint64_t at, last; /* These are the positions of the next record and of the one lent last. */
};

static inline _Atomic uint64_t *vbl_ring_word(struct vbl_ring *ring, uint64_t at)
{
    return (_Atomic uint64_t *)&ring->bytes[at % VBL_RING_SIZE];
}

/* Prefetches the word after a record at `at`, and a small record's other lines, assuming that it
 * takes up `step` as the last one did. Otherwise each would be a cache miss, one after the other. A
 * longer record's lines are left to the writer, which would have to win them back. GCC drops a call
 * that only prefetches, unless it is inlined first. */
__attribute__((always_inline)) static inline void vbl_ring_prefetch(struct vbl_ring *ring,
                                                                    uint64_t at, size_t step)
{
    if (step <= VBL_RING_WORD + VBL_RING_SMALL) {
        __builtin_prefetch(vbl_ring_word(ring, at + VBL_RING_LINE));
        __builtin_prefetch(vbl_ring_word(ring, at + 2 * VBL_RING_LINE));
    }
    __builtin_prefetch(vbl_ring_word(ring, at + step));
}

/* A tag is never 0, and differs on each lap. */
static inline uint32_t vbl_ring_tag(uint64_t at)
{
    return (uint32_t)(at / VBL_RING_LINE) | 0x80000000U;
}

static inline size_t vbl_ring_stride(size_t size)
{
    return (VBL_RING_WORD + size + VBL_RING_LINE - 1) & ~(VBL_RING_LINE - 1);
}

/* Returns the free space. It reads the reader's cache line only if less than `want` is known to be
 * free, and an invalid position there counts as a full ring. */
static inline size_t vbl_ring_free(struct vbl_ring_writer *writer, size_t want)
{
    if (writer->limit - writer->at < want) {
        uint64_t released = atomic_load_explicit(&writer->ring->released, memory_order_acquire);
        if (writer->at - released <= VBL_RING_SIZE && released % VBL_RING_LINE == 0)
            writer->limit = released + VBL_RING_SIZE;
    }
    return writer->limit - writer->at;
}

/* Returns the most bytes that the next record can hold. */
static inline size_t vbl_ring_room(struct vbl_ring_writer *writer, size_t want)
{
    size_t room = vbl_ring_free(writer, VBL_RING_WORD + want);
    return room ? VBL_MIN(room, VBL_RING_RECORD) - VBL_RING_WORD : 0;
}

static inline uint8_t *vbl_ring_place(const struct vbl_ring_writer *writer)
{
    return &writer->ring->bytes[writer->at % VBL_RING_SIZE + VBL_RING_WORD];
}

/* Returns how many bytes to skip after the record that ends at writer->at. */
static inline size_t vbl_ring_skip(struct vbl_ring_writer *writer)
{
    size_t offset = writer->at % VBL_RING_SIZE;
    size_t skip =
        writer->paused && offset >= VBL_RING_SHORT_LAP ? VBL_RING_SIZE - offset : writer->gap;
    writer->paused = false;
    writer->gap = 0;
    return vbl_ring_free(writer, skip) >= skip ? skip : 0;
}

static inline void vbl_ring_publish(struct vbl_ring_writer *writer, size_t size)
{
    uint64_t at = writer->at, word = (uint64_t)vbl_ring_tag(at) << 32 | size;
    writer->at += vbl_ring_stride(size);
    if (writer->paused | writer->gap) {
        size_t skip = vbl_ring_skip(writer);
        writer->at += skip;
        word |= skip / VBL_RING_LINE << 16;
    }
    /* The reader polls the following word next, so old payload there must not pass for a record. */
    _Atomic uint64_t *next = vbl_ring_word(writer->ring, writer->at);
    if (atomic_load_explicit(next, memory_order_relaxed) >> 32 == vbl_ring_tag(writer->at))
        atomic_store_explicit(next, 0, memory_order_relaxed);
    atomic_store_explicit(vbl_ring_word(writer->ring, at), word, memory_order_release);
    vbl_ring_prefetch(writer->ring, writer->at, 2 * VBL_RING_LINE);
}

/* Takes the next record's later lines out of the reader's cache, if they are free. */
static inline void vbl_ring_prepare(const struct vbl_ring_writer *writer, size_t size)
{
    size = VBL_MIN(VBL_RING_WORD + size, writer->limit - writer->at);
    for (size_t at = VBL_RING_LINE; at < size; at += VBL_RING_LINE)
        vbl_prefetch_write(vbl_ring_word(writer->ring, writer->at + at));
}

/* Gives back the pages of the free part. They come back as zeros, which never pass for a record. */
void vbl_ring_trim(struct vbl_ring_writer *out);

static inline bool vbl_ring_has_record(const struct vbl_ring_reader *reader)
{
    return atomic_load_explicit(vbl_ring_word(reader->ring, reader->at), memory_order_relaxed) >>
               32 ==
           vbl_ring_tag(reader->at);
}

/* Returns 1 with the next record, 0, or -EPROTO. */
static inline int vbl_ring_read(struct vbl_ring_reader *reader, struct vbl_span *record)
{
    uint64_t word =
        atomic_load_explicit(vbl_ring_word(reader->ring, reader->at), memory_order_acquire);
    if (word >> 32 != vbl_ring_tag(reader->at))
        return 0;
    size_t size = (uint16_t)word, skip = (uint16_t)(word >> 16) * VBL_RING_LINE;
    size_t offset = reader->at % VBL_RING_SIZE + VBL_RING_WORD;
    if (!size || size > VBL_RING_RECORD - VBL_RING_WORD || skip >= VBL_RING_SIZE)
        return -EPROTO;
    *record = (struct vbl_span){&reader->ring->bytes[offset], size};
    reader->last = reader->at;
    reader->at += vbl_ring_stride(size) + skip;
    return 1;
}

static inline void vbl_ring_release(struct vbl_ring_reader *reader, bool keep_last)
{
    atomic_store_explicit(&reader->ring->released, keep_last ? reader->last : reader->at,
                          memory_order_release);
}
