/* Whether a peer that runs on this host is still there. */
#pragma once

#include <sys/types.h>

#include "base/util.h"

#define VBL_BOOT_ID_SIZE 36

/* What two processes have in common if a pid means the same to both. */
struct vbl_pid_space {
    char boot[VBL_BOOT_ID_SIZE];
    uint64_t inode; /* of the pid namespace */
};

/* Returns false if it cannot be known. */
bool vbl_pid_space_read(struct vbl_pid_space *space);

/* True only with proof. A process that its parent has yet to wait for has ended. */
bool vbl_process_has_ended(pid_t pid);
