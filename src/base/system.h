/* These wrap system calls for time, files, random bytes and the peer processes on this host. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

uint64_t vbl_clock(void);

/* Closes a descriptor whose set-up has failed, unless it is negative, and returns `code`. */
int vbl_close_failed(int fd, int code);

/* These read until the end or until `size` bytes, and return how many, or -1 with errno. */
ssize_t vbl_read_all(int fd, void *to, size_t size);
ssize_t vbl_read_file(const char *name, void *to, size_t size);

/* Fails with -EFBIG if the kernel would answer a file of this size with SIGXFSZ. */
int vbl_check_file_size(const char *what, size_t size, struct vbl_error *error);

/* Returns a descriptor for zeroed memory that can neither shrink nor grow, or an error. */
int vbl_memfd_open(const char *what, size_t size, struct vbl_error *error);

/* Returns the size of a peer's memory, or 0 if mapping it would be unsafe. */
size_t vbl_memfd_safe_size(int memory);

/* `size` is at most 256, for which the kernel never returns a short read. */
int vbl_random(void *to, size_t size, struct vbl_error *error);

/* A pid means the same to two processes if their pid spaces are equal. */
struct vbl_pid_space {
    char boot[36];  /* This is the boot id, as text. */
    uint64_t inode; /* It identifies the pid namespace. */
};

/* Returns false if the pid space cannot be determined. */
bool vbl_pid_space_read(struct vbl_pid_space *space);

/* Returns true only if that is certain. A zombie counts as ended. */
bool vbl_process_has_ended(pid_t pid);
