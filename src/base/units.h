/* Sizes and times as people write them. The parsers are public. */
#pragma once

#include <stdint.h>

/* Returned by value, so that it can be an argument of printf. */
struct vbl_words {
    char text[32];
};

struct vbl_words vbl_size_words(uint64_t bytes);
struct vbl_words vbl_time_words(int ms);
