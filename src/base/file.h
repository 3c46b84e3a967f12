/* These helpers read and create the few files that the library uses. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/* These read until the end or until `size` bytes, and return how many, or -1 with errno. */
ssize_t vbl_read_all(int fd, void *to, size_t size);
ssize_t vbl_read_file(const char *name, void *to, size_t size);

/* Fails with -EFBIG if the kernel would answer a file of this size with SIGXFSZ. */
int vbl_check_file_size(const char *what, size_t size, struct vbl_error *error);

/* Returns a descriptor for zeroed memory that can neither shrink nor grow, or an error. */
int vbl_memfd_open(const char *what, size_t size, struct vbl_error *error);
