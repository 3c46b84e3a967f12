/* These format sizes and times as people write them. The parsers are in the public header. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* It is returned by value, so that it can be an argument of printf. */
struct vbl_text {
    char text[32];
};

struct vbl_text vbl_size_text(uint64_t bytes);
struct vbl_text vbl_time_text(int ms);

/* Whether the text is that word, in any case and with any white space around it. */
bool vbl_is_word(const char *text, const char *word);
