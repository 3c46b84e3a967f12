/* This module parses the text of a key file into a pre-shared key. */
#pragma once

#include "base/error.h"

#define VBL_KEY_MIN 32
#define VBL_KEY_MAX 64

struct vbl_key {
    size_t size; /* It is 0 if there is no key. */
    uint8_t bytes[VBL_KEY_MAX];
};

/* Parses hexadecimal digits of either case, in UTF-8 or in UTF-16 with a byte-order mark, and
 * ignores white space. Fails with -EINVAL and a phrase to put after the file's name. */
int vbl_key_parse(struct vbl_span text, struct vbl_key *key, struct vbl_error *error);
