/* Key files: a key is its hexadecimal digits and nothing else, however the file was saved. */
#include <ctype.h>

#include "fuzz.h"
#include "proto/key.h"

#define FILE_MOST 4096

/* Returns whether the file has only digits, white space and comments. */
static bool find_digits(struct vbl_span file, char *digits)
{
    bool little = same_bytes((struct vbl_span){file.data, VBL_MIN(file.size, 2)},
                             (struct vbl_span){(const uint8_t *)"\xff\xfe", 2});
    bool big = file.size >= 2 && file.data[0] == 0xfe && file.data[1] == 0xff;
    bool marked = file.size >= 3 && !memcmp(file.data, "\xef\xbb\xbf", 3);
    take_bytes(&file, little || big ? 2 : marked ? 3 : 0);
    for (bool comment = false; file.size;) {
        if ((little || big) && file.size == 1 && !comment)
            return false;
        unsigned character = take_byte(&file);
        if (little || big)
            character = big ? character << 8 | take_byte(&file) : character | take_byte(&file) << 8;
        if (character == '#' || character == '\r' || character == '\n')
            comment = character == '#';
        if (comment)
            continue;
        if (character < 0x80 && isxdigit((int)character))
            *digits++ = (char)tolower((int)character);
        else if (character != ' ' && character != '\t' && character != '\r' && character != '\n')
            return false;
    }
    *digits = '\0';
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_span file = {data, VBL_MIN(size, FILE_MOST)};
    char digits[FILE_MOST + 1], written[2 * VBL_KEY_MAX + 1] = "";
    size_t count = find_digits(file, digits) ? strlen(digits) : 0;
    bool good = count % 2 == 0 && count / 2 >= VBL_KEY_MIN && count / 2 <= VBL_KEY_MAX;

    struct vbl_key key;
    struct vbl_error error;
    HOLDS(vbl_key_parse(file, &key, &error) == (good ? 0 : -EINVAL));
    if (!good) {
        HOLDS(!key.size && *error.text && is_printable(error.text));
        return 0;
    }
    for (size_t i = 0; i < key.size; i++)
        snprintf(written + 2 * i, 3, "%02x", key.bytes[i]);
    HOLDS(!strcmp(written, digits));
    return 0;
}
