/* A listener that cannot make a queue pair says why in place of its answer. */
#pragma once

#include "base/error.h"

#define VBL_REFUSAL_SIZE 148 /* InfiniBand has room for no more. */

/* It is "vbl", M (no memory), D (no device), P (protocol) or B (busy), text, and then NULs. */
static inline void vbl_write_refusal(char data[VBL_REFUSAL_SIZE], const struct vbl_error *error)
{
    memset(data, 0, VBL_REFUSAL_SIZE);
    vbl_print(data, VBL_REFUSAL_SIZE, "vbl%c%s",
              error->code == -ENOMEM                              ? 'M'
              : error->code == -ENODEV || error->code == -ENOTSUP ? 'D'
              : error->code == -EPROTO                            ? 'P'
                                                                  : 'B',
              error->text);
}

static inline bool vbl_read_refusal(const uint8_t *data, size_t size, struct vbl_error *error)
{
    if (size < 4 || memcmp(data, "vbl", 3) != 0)
        return false;
    vbl_error_set(error,
                  data[3] == 'M'   ? -ENOMEM
                  : data[3] == 'D' ? -ENODEV
                  : data[3] == 'P' ? -EPROTO
                                   : -EBUSY,
                  "listener: %.*s", (int)size - 4, (const char *)data + 4);
    error->from_listener = true;
    vbl_make_printable(error->text);
    return true;
}
