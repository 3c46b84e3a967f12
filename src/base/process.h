/* These find out whether a peer process on this host is still running. */
#pragma once

#include <sys/types.h>

#include "base/util.h"

#define VBL_BOOT_ID_SIZE 36

/* A pid means the same to two processes if their pid spaces are equal. */
struct vbl_pid_space {
    char boot[VBL_BOOT_ID_SIZE];
    uint64_t inode; /* It identifies the pid namespace. */
};

/* Returns false if the pid space cannot be determined. */
bool vbl_pid_space_read(struct vbl_pid_space *space);

/* Returns true only if that is certain. A zombie counts as ended. */
bool vbl_process_has_ended(pid_t pid);
