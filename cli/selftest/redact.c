/* Sentences come from the library and from the peer, and either may have been cut short. So this
 * goes by the look of a word, and would sooner take out too much. */
#include "redact.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#define MARK "<address>"
#define HEX "0123456789abcdefABCDEF"
#define LEAST_HEX                                                                                  \
    12 /* digits in a MAC address; udev can name a device for that, or for its GUID                \
        */

static const char *names[4];
static size_t name_count;

void redact_name(const char *name)
{
    if (*name && name_count < sizeof names / sizeof *names)
        names[name_count++] = name;
}

static bool is_in_word(char c)
{
    return isalnum((unsigned char)c) || c == '_' || c == '-';
}

static size_t count_of(char wanted, const char *text, size_t length)
{
    size_t count = 0;
    while (length--)
        count += text[length] == wanted;
    return count;
}

/* Each of these returns the length of what begins here, or 0. */

static size_t name_at(const char *text)
{
    size_t longest = 0;
    for (size_t i = 0; i < name_count; i++) {
        size_t length = strcspn(names[i], ".");
        if (!strpbrk(names[i], "ghijklmnopqrstuvwxyzGHIJKLMNOPQRSTUVWXYZ") || !length)
            length = strlen(names[i]); /* The first part of an IP address is only a number. */
        if (length > longest && strncasecmp(text, names[i], length) == 0 &&
            !is_in_word(text[length]))
            longest = length;
    }
    while (longest && text[longest] == '.' && is_in_word(text[longest + 1]))
        for (longest++; is_in_word(text[longest]);)
            longest++;
    return longest;
}

static size_t numbers_at(const char *text, bool starts_word)
{
    size_t length = strspn(text, HEX ":.");
    if (strspn(text, HEX) < LEAST_HEX && !starts_word)
        return 0;
    /* A full stop or a colon at the end is the sentence's. */
    while (length && (text[length - 1] == '.' ||
                      (text[length - 1] == ':' && (length < 2 || text[length - 2] != ':'))))
        length--;
    size_t dotted = strspn(text, "0123456789.");
    if (count_of(':', text, length) < 2 && strspn(text, HEX) < LEAST_HEX &&
        count_of('.', text, dotted < length ? dotted : length) < 2)
        return 0;
    /* A scope names an interface, which may be named for its MAC address. */
    if (text[length] == '%')
        for (length++; is_in_word(text[length]) || text[length] == '.';)
            length++;
    return length;
}

const char *redact(const char *text)
{
    static char clean[2048];
    char *to = clean;
    for (const char *at = text; *at && to < clean + sizeof clean - sizeof MARK;) {
        bool starts_word = at == text || !isalnum((unsigned char)at[-1]);
        size_t length = numbers_at(at, starts_word);
        if (!length && (at == text || !is_in_word(at[-1])))
            length = name_at(at);
        if (length)
            to = (char *)memcpy(to, MARK, sizeof MARK) + strlen(MARK);
        else
            *to++ = *at;
        at += length ? length : 1;
    }
    *to = '\0';
    return clean;
}
