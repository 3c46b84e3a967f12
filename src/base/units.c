#include "base/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <verbline/verbline.h>

#include "base/error.h"

#define SPACES " \t\n\v\f\r"

struct unit {
    const char *name;
    uint64_t scale;
};

static const struct unit sizes[] = {
    {"", 1},          {"b", 1},        {"k", 1 << 10},   {"kb", 1 << 10},
    {"kib", 1 << 10}, {"m", 1 << 20},  {"mb", 1 << 20},  {"mib", 1 << 20},
    {"g", 1 << 30},   {"gb", 1 << 30}, {"gib", 1 << 30}, {NULL, 0},
};

static const struct unit times[] = {
    {"", 1000}, {"ms", 1}, {"s", 1000}, {"m", 60000}, {"min", 60000}, {"h", 3600000}, {NULL, 0},
};

/* Parses by hand, because strtod depends on the locale. The result must be a whole number. */
static bool parse(const char *text, const struct unit *units, uint64_t max, uint64_t *value)
{
    uint64_t digits = 0, divisor = 1;
    bool point = false, any = false;
    for (text += strspn(text, SPACES); isdigit((unsigned char)*text) || (*text == '.' && !point);
         text++) {
        if (*text == '.') {
            point = true;
            continue;
        }
        if (digits > UINT64_MAX / 100 || divisor > UINT64_MAX / 100)
            return false;
        digits = digits * 10 + (uint64_t)(*text - '0');
        divisor *= point ? 10 : 1;
        any = true;
    }
    text += strspn(text, SPACES);
    for (; any && units->name; units++) {
        size_t length = strlen(units->name);
        if (strncasecmp(text, units->name, length) != 0 ||
            text[length + strspn(text + length, SPACES)])
            continue;
        if (__builtin_mul_overflow(digits, units->scale, &digits) || digits % divisor)
            return false;
        *value = digits / divisor;
        return *value <= max;
    }
    return false;
}

int vbl_parse_size(const char *text, size_t *bytes)
{
    uint64_t value;
    if (!text || !parse(text, sizes, SIZE_MAX, &value))
        return VBL_FAIL(-EINVAL, "'%s' is not a size: write it like 64, 4k or 1MiB",
                        text ? text : "");
    *bytes = (size_t)value;
    return 0;
}

int vbl_parse_time(const char *text, int *ms)
{
    uint64_t value;
    if (!text || !parse(text, times, INT_MAX, &value))
        return VBL_FAIL(-EINVAL, "'%s' is not a time: write it like 500ms or 2s", text ? text : "");
    *ms = (int)value;
    return 0;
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
