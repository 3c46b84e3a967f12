#include "spelling.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define LONGEST 32

static bool alike(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b) ||
           (strchr("-_", a) && strchr("-_", b));
}

/* The edit distance, in which swapping two neighbours is one edit. */
static size_t distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t cost[LONGEST + 1][LONGEST + 1];
    for (size_t i = 0; i <= a_length; i++)
        for (size_t j = 0; j <= b_length; j++) {
            size_t least = i + j;
            if (i && j)
                least = MIN(cost[i - 1][j - 1] + !alike(a[i - 1], b[j - 1]),
                            MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && alike(a[i - 1], b[j - 2]) && alike(a[i - 2], b[j - 1]))
                least = MIN(least, cost[i - 2][j - 2] + 1);
            cost[i][j] = least;
        }
    return cost[a_length][b_length];
}

void guess_consider(struct guess *guess, const char *name, const char *answer)
{
    size_t length = strlen(name), shorter = MIN(length, guess->length);
    if (length > LONGEST || guess->length > LONGEST)
        return;
    size_t edits = distance(guess->typed, guess->length, name, length);
    bool starts_alike = shorter >= 3 && !distance(guess->typed, shorter, name, shorter);
    bool near = edits <= (shorter + 1) / 3 || starts_alike;
    if (near && (!guess->best || edits < guess->distance)) {
        guess->best = answer;
        guess->distance = edits;
    }
}

const char *guess_text(const struct guess *guess, const char *prefix)
{
    static char text[3 * LONGEST];
    if (!guess->best)
        return "";
    snprintf(text, sizeof text, " (did you mean '%s%s'?)", prefix, guess->best);
    return text;
}
