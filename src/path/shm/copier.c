#include "path/shm/copier.h"

#define MARGIN 3 /* Bypassing must win by this factor, as the reader then reads memory. */
#define LINE 64
#define CACHED                                                                                     \
    (16 * VBL_MIB) /* No more of a long transfer would still be in the cache at its end. */
#define LOOK_AHEAD (2 * VBL_KIB)

#ifdef __SSE2__
#include <emmintrin.h>

/* Meanwhile it fetches as many bytes from `next`. */
static inline void copy_uncached(uint8_t *to, const uint8_t *from, size_t size, const uint8_t *next)
{
    size_t at = VBL_MIN(-(uintptr_t)to % LINE, size);
    if (at)
        memcpy(to, from, at);
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch((const void *)((uintptr_t)next + at));
#pragma GCC unroll 4
        for (size_t i = 0; i < LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at + i),
                             _mm_loadu_si128((const __m128i *)(from + at + i)));
    }
    if (at < size)
        memcpy(to + at, from + at, size - at);
}

/* A release store does not order those stores. */
#define finish_uncached _mm_sfence
#else
#define copy_uncached(to, from, size, next) vbl_copy(to, from, size)
#define finish_uncached() ((void)0)
#endif

static void copy(bool bypass, uint8_t *to, struct vbl_gather *gather, size_t size)
{
    for (struct vbl_span span; size; to += span.size, size -= span.size) {
        span = vbl_gather_next(gather, size);
        if (bypass && span.size >= VBL_KIB)
            copy_uncached(to, span.data, span.size, span.data);
        else
            vbl_copy(to, span.data, span.size);
    }
    if (bypass)
        finish_uncached();
}

void vbl_copier_copy(struct vbl_copier *copier, size_t offset, uint8_t *to,
                     struct vbl_gather *gather, size_t size)
{
    size_t trial = offset / VBL_COPIER_TRIAL;
    if (size < VBL_COPIER_MIN) {
        copy(false, to, gather, size);
    } else if (trial < 2) {
        uint64_t start = vbl_clock();
        copy(trial, to, gather, size);
        copier->ns[trial] += vbl_clock() - start;
        copier->bytes[trial] += size;
    } else {
        if (copier->bytes[0] && copier->bytes[1])
            *copier = (struct vbl_copier){.bypasses = copier->ns[0] * copier->bytes[1] >
                                                      MARGIN * copier->ns[1] * copier->bytes[0]};
        copy(copier->bypasses, to, gather, size);
    }
}

static uint8_t *end_of(const struct vbl_piece *piece, bool theirs)
{
    return theirs ? (uint8_t *)(uintptr_t)piece->remote.address : piece->local.bytes;
}

/* The processor cannot guess where the next piece is, so it is told. */
void vbl_copy_pieces(const struct vbl_pieces *pieces)
{
    const struct vbl_piece *last = &pieces->at[pieces->count - 1];
    bool reads = pieces->reads, bypass = pieces->left > CACHED;
    size_t ahead = 1 + LOOK_AHEAD / (pieces->at->local.size + LINE);
    for (const struct vbl_piece *piece = pieces->at; piece <= last; piece++) {
        const struct vbl_piece *next = piece + VBL_MIN(ahead, (size_t)(last - piece));
        uint8_t *to = end_of(piece, !reads);
        __builtin_prefetch(end_of(next, reads));
        __builtin_prefetch(end_of(next, !reads), 1);
        if (bypass)
            copy_uncached(to, end_of(piece, reads), piece->local.size, end_of(next, reads));
        else
            memcpy(to, end_of(piece, reads), piece->local.size);
    }
    if (bypass)
        finish_uncached();
}
