#pragma once

#include <sys/random.h>

#include "base/error.h"

/* `size` is at most 256, for which the kernel never returns a short read. */
static inline int vbl_random(void *to, size_t size, struct vbl_error *error)
{
    return getrandom(to, size, 0) < 0 ? vbl_error_errno(error, "get random bytes") : 0;
}
