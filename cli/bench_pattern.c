#include "bench.h"

/* Never 0, and with a period that no page or buffer size divides. */
static unsigned char byte_at(size_t at, enum pattern pattern)
{
    return (unsigned char)(at % 251 + pattern);
}

void pattern_fill(void *memory, size_t size, enum pattern pattern)
{
    for (size_t at = 0; at < size; at++)
        ((unsigned char *)memory)[at] = byte_at(at, pattern);
}

bool pattern_holds(const void *memory, size_t size, enum pattern pattern)
{
    for (size_t at = 0; at < size; at++)
        if (((const unsigned char *)memory)[at] != byte_at(at, pattern))
            return false;
    return true;
}
