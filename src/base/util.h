/* Every layer uses these small helpers. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#include "common/list.h"

#define VBL_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define VBL_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))
/* This keeps a rare branch out of a hot function, which would otherwise save registers for it. */
#define VBL_NOINLINE __attribute__((noinline))
#define VBL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define VBL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define VBL_MAX(a, b) ((a) > (b) ? (a) : (b))

#define VBL_KIB ((size_t)1024)
#define VBL_MIB (1024 * VBL_KIB)

/* Time is in nanoseconds of the monotonic clock. */
#define VBL_US ((uint64_t)1000)
#define VBL_MS (1000 * VBL_US)
#define VBL_NEVER UINT64_MAX

static inline uint64_t vbl_ms(int ms)
{
    return (uint64_t)ms * VBL_MS;
}

/* Lets a spinning loop yield the core to its sibling hyperthread, which may be the peer. */
static inline void vbl_relax(void)
{
#ifdef __SSE2__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("yield");
#endif
}

/* Prefetches a line for writing. Without a -m flag, GCC would prefetch it only for reading. */
static inline void vbl_prefetch_write(const void *line)
{
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* The wire is little-endian. */
static inline uint32_t vbl_get32(const void *from)
{
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return le32toh(value);
}

static inline void vbl_put32(void *to, uint32_t value)
{
    value = htole32(value);
    memcpy(to, &value, sizeof value);
}

static inline uint64_t vbl_get64(const void *from)
{
    return (uint64_t)vbl_get32((const char *)from + 4) << 32 | vbl_get32(from);
}

static inline void vbl_put64(void *to, uint64_t value)
{
    value = htole64(value);
    memcpy(to, &value, sizeof value);
}

/* Works like memcpy, but allows NULL for an empty buffer. */
static inline void vbl_copy(void *to, const void *from, size_t size)
{
    if (size)
        memcpy(to, from, size);
}

/* A span is a range of bytes that are still to be read. */
struct vbl_span {
    const uint8_t *data;
    size_t size;
};

static inline void vbl_span_skip(struct vbl_span *span, size_t size)
{
    span->data += size;
    span->size -= size;
}

/* Moves bytes to `to` until *have reaches `want`, and returns whether it did. */
static inline bool vbl_span_fill(struct vbl_span *span, uint8_t *to, size_t *have, size_t want)
{
    size_t size = VBL_MIN(span->size, want - *have);
    if (size) {
        memcpy(to + *have, span->data, size);
        vbl_span_skip(span, size);
        *have += size;
    }
    return *have == want;
}
