#include "bench.h"

#define PERIOD 251 /* No page or buffer size divides it. */

/* It is never 0. */
static unsigned char byte_at(size_t at, enum pattern pattern)
{
    return (unsigned char)(at + pattern);
}

void pattern_fill(void *memory, size_t size, enum pattern pattern)
{
    size_t at = 0;
    for (; at < size && at < PERIOD; at++)
        ((unsigned char *)memory)[at] = byte_at(at, pattern);
    for (; at < size; at *= 2)
        memcpy((char *)memory + at, memory, at < size - at ? at : size - at);
}

bool pattern_holds(const void *memory, size_t size, enum pattern pattern)
{
    for (size_t at = 0; at < size && at < PERIOD; at++)
        if (((const unsigned char *)memory)[at] != byte_at(at, pattern))
            return false;
    return size <= PERIOD || memcmp(memory, (const char *)memory + PERIOD, size - PERIOD) == 0;
}
