#ifndef RPC_PATTERN_H
#define RPC_PATTERN_H

#include <stdlib.h>

#include "check.h"

/* Bytes to free() that differ at every offset and for every seed. */
static inline char *pattern(size_t size, size_t seed)
{
    char *bytes = malloc(size + 1);
    if (!bytes)
        fail("out of memory");
    uint32_t state = (uint32_t)seed * 2654435761U;
    for (size_t i = 0; i < size; i++) {
        state = state * 1664525 + 1013904223;
        bytes[i] = (char)(state >> 24);
    }
    return bytes;
}

#endif
