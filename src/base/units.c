#include "base/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <verbline/verbline.h>

#include "base/error.h"

#define SPACES " \t\n\v\f\r"

struct unit {
    const char *names; /* Each stands between spaces. */
    uint64_t scale;
};

/* The first of each is the unit of a bare number. */
static const struct unit sizes[] = {
    {" b byte bytes ", 1},
    {" k kb ki kib ", 1 << 10},
    {" m mb mi mib ", 1 << 20},
    {" g gb gi gib ", 1 << 30},
    {NULL, 0},
};

static const struct unit times[] = {
    {" s sec secs second seconds ", 1000},
    {" ms msec msecs millisecond milliseconds ", 1},
    {" m min mins minute minutes ", 60000},
    {" h hr hrs hour hours ", 3600000},
    {NULL, 0},
};

/* Takes the letters at `text`. Returns 0 if they are no unit. */
static uint64_t take_unit(const char **text, const struct unit *units)
{
    char name[16];
    size_t length = strcspn(*text, "0123456789." SPACES);
    if (!length || length > sizeof name - 3)
        return 0;
    vbl_print(name, sizeof name, " %.*s ", (int)length, *text);
    *text += length;
    while (units->names && !strcasestr(units->names, name))
        units++;
    return units->scale;
}

/* Takes a number, its unit and the white space around them, and returns the unit, or 0 for a fault.
 * It parses by hand, because strtod depends on the locale. The result must be a whole number. */
static uint64_t take_amount(const char **text, const struct unit *units, bool may_be_bare,
                            uint64_t *value)
{
    uint64_t digits = 0, divisor = 1;
    bool point = false, any = false;
    const char *at = *text + strspn(*text, SPACES);
    for (; isdigit((unsigned char)*at) || (*at == '.' && !point); at++) {
        if (*at == '.') {
            point = true;
            continue;
        }
        if (digits > UINT64_MAX / 100 || divisor > UINT64_MAX / 100)
            return 0;
        digits = digits * 10 + (uint64_t)(*at - '0');
        divisor *= point ? 10 : 1;
        any = true;
    }
    at += strspn(at, SPACES);
    uint64_t scale = !*at && may_be_bare ? units->scale : take_unit(&at, units);
    if (!any || __builtin_mul_overflow(digits, scale, &digits) || digits % divisor)
        return 0;
    *value = digits / divisor;
    *text = at + strspn(at, SPACES);
    return scale;
}

int vbl_parse_size(const char *text, size_t *bytes)
{
    uint64_t value;
    const char *rest = text;
    if (!text || !take_amount(&rest, sizes, true, &value) || *rest || value > SIZE_MAX)
        return VBL_FAIL(-EINVAL, "'%s' is not a size: write it like 64, 4k or 1MiB",
                        text ? text : "");
    *bytes = (size_t)value;
    return 0;
}

/* In "1m30s" each unit is smaller than the one before it. "1m30" is refused as unclear. */
static bool parse_time(const char *text, uint64_t *ms)
{
    *ms = 0;
    if (vbl_is_word(text, "off"))
        return true;
    uint64_t last = UINT64_MAX, part;
    do {
        uint64_t scale = take_amount(&text, times, last == UINT64_MAX, &part);
        if (!scale || scale >= last || part > INT_MAX - *ms)
            return false;
        last = scale;
        *ms += part;
    } while (*text);
    return true;
}

int vbl_parse_time(const char *text, int *ms)
{
    uint64_t value;
    if (!text || !parse_time(text, &value))
        return VBL_FAIL(-EINVAL, "'%s' is not a time: write it like 500ms, 2s or 1m30s",
                        text ? text : "");
    *ms = (int)value;
    return 0;
}

bool vbl_is_word(const char *text, const char *word)
{
    size_t length = strlen(word);
    text += strspn(text, SPACES);
    return !strncasecmp(text, word, length) && !text[length + strspn(text + length, SPACES)];
}

struct vbl_text vbl_size_text(uint64_t bytes)
{
    static const char *const names[] = {"bytes", "KiB", "MiB", "GiB"};
    size_t unit = 0;
    for (; unit + 1 < VBL_COUNT(names) && bytes && bytes % 1024 == 0; unit++)
        bytes /= 1024;
    struct vbl_text result;
    vbl_print(result.text, sizeof result.text, "%" PRIu64 " %s", bytes, names[unit]);
    return result;
}

struct vbl_text vbl_time_text(int ms)
{
    struct vbl_text result;
    vbl_print(result.text, sizeof result.text, ms % 1000 ? "%d ms" : "%d s",
              ms % 1000 ? ms : ms / 1000);
    return result;
}
