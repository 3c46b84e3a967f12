/* The tree that exports a directory. A file is a descriptor, and is never found again by path. */
#ifndef VBL_9P_DIRECTORY_H
#define VBL_9P_DIRECTORY_H

#include <pthread.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "common.h"

/* Of locks, by client: opening and closing for one of them may block. */
struct owners {
    pthread_mutex_t lock; /* also for the holds of those clients' files */
    LIST_HEAD(, owner) list;
};

struct vbl_9p_directory {
    int root, descriptors; /* the second is /proc/self/fd */
    dev_t device;
    ino_t inode;
    char *names[2]; /* as given, and resolved */
    struct owners owners[256];
};

struct file {
    int path;   /* O_PATH, unless it was created */
    int opened; /* or -1; may be `path` */
    int access;
    mode_t type;
    dev_t device;
    ino_t inode;
    struct hold *holds;
};

static inline int vbl_9p_failure(void)
{
    int code = -errno;
    return code < 0 ? code : -EIO;
}

static inline int vbl_9p_result(long result)
{
    return result < 0 ? vbl_9p_failure() : (int)result;
}

/* Opens the very file that `fd` is. Returns a descriptor or a negative errno. */
int vbl_9p_reopen(const vbl_9p_directory *directory, int fd, int flags);

/* directory_locks.c */
int vbl_9p_directory_lock(struct vbl_9p_call *call, void *handle, const struct vbl_9p_lock *lock);
int vbl_9p_directory_getlock(struct vbl_9p_call *call, void *handle, struct vbl_9p_lock *lock);
void vbl_9p_directory_unlock(const struct vbl_9p_call *call, struct file *file);

#endif
