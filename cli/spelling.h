/* Finding the name that was meant by a mistyped one. */
#ifndef CLI_SPELLING_H
#define CLI_SPELLING_H

#include <stddef.h>

struct guess {
    const char *typed;
    size_t length;    /* of `typed`, which need not end there */
    const char *best; /* NULL while no name is near enough */
    size_t distance;
};

/* Keeps `answer` if `name` is the nearest so far. Case does not count, and _ is taken for -. */
void guess_consider(struct guess *guess, const char *name, const char *answer);

/* The end of a sentence: " (did you mean 'PREFIXbest'?)", or nothing. The next call reuses it. */
const char *guess_text(const struct guess *guess, const char *prefix);

#endif
