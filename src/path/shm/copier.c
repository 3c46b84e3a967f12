#include "path/shm/copier.h"

#define MARGIN 3 /* Bypassing must win by this factor, as the reader then reads memory. */
#define LINE 64

#ifdef __SSE2__
#include <emmintrin.h>

static void copy_uncached(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t at = VBL_MIN(-(uintptr_t)to % LINE, size);
    memcpy(to, from, at);
    for (; at + LINE <= size; at += LINE) {
#pragma GCC unroll 4
        for (size_t i = 0; i < LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at + i),
                             _mm_loadu_si128((const __m128i *)(from + at + i)));
    }
    memcpy(to + at, from + at, size - at);
    _mm_sfence(); /* A release store does not order these stores. */
}
#else
#define copy_uncached vbl_copy
#endif

static void copy(bool bypass, uint8_t *to, struct vbl_gather *gather, size_t size)
{
    for (struct vbl_span span; size; to += span.size, size -= span.size) {
        span = vbl_gather_next(gather, size);
        if (bypass && span.size >= VBL_KIB)
            copy_uncached(to, span.data, span.size);
        else
            vbl_copy(to, span.data, span.size);
    }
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

void vbl_copy_pieces(bool reads, const struct vbl_piece *pieces, unsigned count)
{
    for (const struct vbl_piece *piece = pieces; piece < pieces + count; piece++) {
        uint8_t *ours = piece->local.bytes, *theirs = (uint8_t *)(uintptr_t)piece->remote.address;
        memcpy(reads ? ours : theirs, reads ? theirs : ours, piece->local.size);
    }
}
