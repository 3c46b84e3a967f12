/* What the fuzz targets share. */
#ifndef FUZZ_H
#define FUZZ_H

#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define HOLDS(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: does not hold: %s\n", __FILE__, __LINE__, #condition), \
                    abort()))

/* 0 once the input is used up. */
static inline uint8_t take_byte(struct vbl_span *input)
{
    if (!input->size)
        return 0;
    vbl_span_skip(input, 1);
    return input->data[-1];
}

static inline struct vbl_span take_bytes(struct vbl_span *input, size_t most)
{
    struct vbl_span bytes = {input->data, VBL_MIN(most, input->size)};
    vbl_span_skip(input, bytes.size);
    return bytes;
}

/* In memory of just that size, so that the sanitizer sees a read past either end. */
static inline uint8_t *exact_copy(struct vbl_span bytes)
{
    uint8_t *copy = malloc(bytes.size + !bytes.size);
    HOLDS(copy);
    vbl_copy(copy, bytes.data, bytes.size);
    return copy;
}

static inline bool same_bytes(struct vbl_span a, struct vbl_span b)
{
    return a.size == b.size && (!a.size || !memcmp(a.data, b.data, a.size));
}

static inline bool is_printable(const char *text)
{
    while (*text >= ' ' && *text <= '~')
        text++;
    return !*text;
}

#endif
