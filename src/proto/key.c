#include "proto/key.h"

static int digit_value(uint8_t character)
{
    uint8_t letter = character | 0x20;
    if (character >= '0' && character <= '9')
        return character - '0';
    return letter >= 'a' && letter <= 'f' ? letter - 'a' + 10 : -1;
}

static bool skip_prefix(struct vbl_span *text, const char *prefix)
{
    size_t size = strlen(prefix);
    bool found = text->size >= size && !memcmp(text->data, prefix, size);
    if (found)
        vbl_span_skip(text, size);
    return found;
}

int vbl_key_parse(struct vbl_span text, struct vbl_key *key, struct vbl_error *error)
{
    bool little = skip_prefix(&text, "\xff\xfe"), big = !little && skip_prefix(&text, "\xfe\xff");
    size_t width = little || big ? 2 : 1, digits = 0;
    if (width == 1)
        skip_prefix(&text, "\xef\xbb\xbf");
    *key = (struct vbl_key){0};
    for (; text.size; vbl_span_skip(&text, width)) {
        bool ascii = width == 1 || (text.size >= 2 && !text.data[little]);
        uint8_t character = ascii ? text.data[big] : 0;
        if (character && strchr(" \t\r\n", character))
            continue;
        int value = digit_value(character);
        if (value < 0)
            return vbl_error_set(error, -EINVAL,
                                 "has something other than a hexadecimal digit after %zu digits",
                                 digits);
        if (digits / 2 == VBL_KEY_MAX)
            return vbl_error_set(error, -EINVAL,
                                 "is too long: a key has at most %d hexadecimal digits",
                                 2 * VBL_KEY_MAX);
        key->bytes[digits / 2] |= (uint8_t)(digits % 2 ? value : value << 4);
        digits++;
    }
    if (digits / 2 < VBL_KEY_MIN)
        return vbl_error_set(error, -EINVAL,
                             "is too short: it has %zu hexadecimal digits, and a key needs %d",
                             digits, 2 * VBL_KEY_MIN);
    if (digits % 2)
        return vbl_error_set(error, -EINVAL, "has an odd number of hexadecimal digits");
    key->size = digits / 2;
    return 0;
}
