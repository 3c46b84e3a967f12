/* A pre-shared key, and its text in a key file. */
#pragma once

#include "base/error.h"

#define VBL_KEY_MIN 32
#define VBL_KEY_MAX 64

struct vbl_key {
    size_t size; /* 0 for none */
    uint8_t bytes[VBL_KEY_MAX];
};

/* Hexadecimal digits in either case, in UTF-8 or in UTF-16 with its byte-order mark; white space
 * does not count. Fails with -EINVAL and a phrase that follows the file's name. */
int vbl_key_parse(struct vbl_span text, struct vbl_key *key, struct vbl_error *error);
