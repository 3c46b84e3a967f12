/* The tree that exports a directory.
 *
 *   directory.c          its operations
 *   directory_find.c     where a descriptor is, and what a name means now
 *   directory_clients.c  the names and versions by which a client knows its files
 *   directory_locks.c    byte-range locks */
#ifndef VBL_9P_DIRECTORY_H
#define VBL_9P_DIRECTORY_H

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include "common.h"

#define DESCRIPTORS "/proc/self/fd/"

struct vbl_9p_directory {
    int root, descriptors; /* the second is /proc/self/fd */
    dev_t device;
    ino_t inode;
    char *names[2];       /* as given, and resolved */
    pthread_mutex_t lock; /* for the list, and each client's count of files */
    struct vbl_list clients;
};

/* An entry of a directory, shared by the files that a client has found by it. */
struct name {
    struct name *parent; /* NULL for the root, and once the client has removed it */
    char *text;
    size_t users;
    int changing;        /* renames and removals that are under way */
    _Atomic ino_t inode; /* that the client was last given for it */
};

struct client {
    struct vbl_list node;
    uint64_t id;
    size_t files;

    pthread_mutex_t lock; /* for these, and never held across a call that may block */
    struct name root;
    void *names, *inodes; /* for tsearch(3) */
    size_t name_bytes;

    pthread_mutex_t locking; /* for these, and the holds of its files */
    struct vbl_list owners;
    size_t holds, ranges;
};

struct file {
    struct client *client;
    struct name *name; /* or NULL */
    struct known_inode *known;
    int path;   /* O_PATH, unless it was created */
    int opened; /* or -1; may be `path` */
    int access;
    bool appends; /* the client opened it so, whether or not `opened` does */
    mode_t type;
    /* Until the file is open, these and what `path` refers to change with its name's meaning. */
    _Atomic dev_t device;
    _Atomic ino_t inode;
    struct vbl_list holds;
    bool has_locked;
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

static inline bool vbl_9p_is_file(const struct file *file, const struct stat *status)
{
    return file->inode == status->st_ino && file->device == status->st_dev;
}

static inline bool vbl_9p_is_root(const vbl_9p_directory *directory, const struct file *file)
{
    return file->inode == directory->inode && file->device == directory->device;
}

/* ---- directory_find.c. What opens returns a descriptor or a negative errno. ---- */

/* It leads to the descriptor's own file, even if that is a symbolic link. */
struct link {
    char path[32];
};

struct link vbl_9p_link_of(int fd);
/* Opens the very file that `fd` is. */
int vbl_9p_reopen(const vbl_9p_directory *directory, int fd, int flags);
/* Opens one name with O_PATH, and follows no link. */
int vbl_9p_step(int from, const char *name);
/* What follows `top` in `path`, or NULL if it is not below that. */
const char *vbl_9p_below(const char *top, const char *path);
/* Its path from the root, or -ESTALE. */
int vbl_9p_locate(const vbl_9p_directory *directory, int fd, char *path);
int vbl_9p_check_inside(const vbl_9p_directory *directory, const struct file *file);
/* Makes a file that is not open the one that its name means now, and checks that it is inside. It
 * stays as it was after -ENOENT, and after -ESTALE for a name that has changed its type. */
int vbl_9p_follow(const vbl_9p_directory *directory, struct file *file);
/* Whether its name still means this file. */
bool vbl_9p_has_its_name(const vbl_9p_directory *directory, const struct file *file);
/* Makes an empty file under a name that is gone. It is private, since an open names no mode. */
int vbl_9p_create_again(const vbl_9p_directory *directory, const struct file *file, int flags);

/* ---- directory_clients.c ---- */

/* Each file counts as one user of its client. NULL if there is no memory. */
struct client *vbl_9p_directory_client_get(vbl_9p_directory *directory, uint64_t id);
void vbl_9p_directory_client_share(vbl_9p_directory *directory, struct client *client);
void vbl_9p_directory_client_put(vbl_9p_directory *directory, struct client *client);

/* The name that one step leads to, where NULL is no step. Below no name there is none. */
int vbl_9p_name_get(struct client *client, struct name *from, const char *step, struct name **name);
/* The path of the file's name. False if it has none, or its client is changing that just now. */
bool vbl_9p_name_path(const struct file *file, char *path);
/* These two surround the client's own rename or removal. The second takes the names back. */
int vbl_9p_name_begin(struct client *client, struct name *in, const char *text, struct name **name);
void vbl_9p_name_end(struct client *client, struct name *from, struct name *to, bool happened);

/* Makes the file the inode in `status`. Unless it is -1, `fd` is copied over the file's descriptor.
 * -EBUSY if `path` is given and is no longer its name. */
int vbl_9p_file_set(struct file *file, const struct stat *status, const char *path, int fd);
void vbl_9p_file_unset(struct file *file);
/* For a qid. `file` may be NULL. */
uint32_t vbl_9p_version(const struct file *file, const struct stat *status);

/* ---- directory_locks.c ---- */

int vbl_9p_directory_lock(struct vbl_9p_call *call, void *handle, const struct vbl_9p_lock *lock);
int vbl_9p_directory_getlock(struct vbl_9p_call *call, void *handle, struct vbl_9p_lock *lock);
void vbl_9p_directory_unlock(struct file *file);

#endif
