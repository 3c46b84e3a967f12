#include "result.h"

#include <inttypes.h>

static bool as_json, needs_comma;
static int depth;

void result_choose(bool json)
{
    as_json = json;
}

void text(const char *format, ...)
{
    if (as_json)
        return;
    va_list values;
    va_start(values, format);
    put_line(stdout, "", format, values, "\n");
    va_end(values);
}

/* Starts a value, if JSON is wanted. */
static bool begin(const char *key)
{
    if (!as_json)
        return false;
    progress_clear();
    if (needs_comma)
        fputs(", ", stdout);
    if (key)
        printf("\"%s\": ", key);
    needs_comma = true;
    return true;
}

void json_open(const char *key, char bracket)
{
    if (!begin(key))
        return;
    putchar(bracket);
    needs_comma = false;
    depth++;
}

void json_close(char bracket)
{
    if (!as_json)
        return;
    putchar(bracket);
    needs_comma = --depth != 0;
    if (!depth)
        putchar('\n');
}

void json_string(const char *key, const char *value)
{
    if (!begin(key))
        return;
    putchar('"');
    /* Escaping all but plain ASCII keeps the output valid whatever bytes a peer sent. */
    for (const unsigned char *c = (const unsigned char *)value; *c; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            printf("\\u%04x", *c);
        else
            putchar(*c);
    putchar('"');
}

void json_count(const char *key, uint64_t value)
{
    if (begin(key))
        printf("%" PRIu64, value);
}

void json_number(const char *key, double value)
{
    if (begin(key))
        printf("%.4f", value);
}

void json_bool(const char *key, bool value)
{
    if (begin(key))
        fputs(value ? "true" : "false", stdout);
}

void json_null(const char *key)
{
    if (begin(key))
        fputs("null", stdout);
}
