/* Nothing outside the export can be reached: a walk takes one name from a descriptor and follows no
 * link, ".." stops at the root, and only files and directories are opened. What someone has moved
 * out of the export is stale, which is asked of the kernel before each use. */
#include "directory.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#define DESCRIPTORS "/proc/self/fd/"
#define CREATE_TRIES 1000
#define AS_PATH (O_PATH | O_NOFOLLOW | O_CLOEXEC)

/* ---- Where a descriptor is ---- */

/* It leads to the descriptor's own file, even if that is a symbolic link. */
struct link {
    char path[32];
};

static struct link link_of(int fd)
{
    struct link link;
    (void)snprintf(link.path, sizeof link.path, DESCRIPTORS "%d", fd);
    return link;
}

int vbl_9p_reopen(const vbl_9p_directory *directory, int fd, int flags)
{
    return vbl_9p_result(openat(directory->descriptors, link_of(fd).path + strlen(DESCRIPTORS),
                                flags | O_CLOEXEC | O_NOCTTY));
}

/* The kernel builds this under its rename lock, so it is the truth of one moment. */
static int path_of(const vbl_9p_directory *directory, int fd, char *path)
{
    ssize_t length =
        readlinkat(directory->descriptors, link_of(fd).path + strlen(DESCRIPTORS), path, PATH_MAX);
    if (length < 0 || length == PATH_MAX)
        return length < 0 ? vbl_9p_failure() : -ENAMETOOLONG;
    path[length] = 0;
    return 0;
}

/* What follows `top` in `path`, or NULL if it is not below that. */
static const char *below(const char *top, const char *path)
{
    size_t length = strlen(top);
    while (length && top[length - 1] == '/')
        length--;
    if (strncmp(path, top, length) != 0 || (path[length] && path[length] != '/'))
        return NULL;
    return path + length + strspn(path + length, "/");
}

/* Its path from the root. */
static int locate(const vbl_9p_directory *directory, int fd, char *path)
{
    char root[PATH_MAX];
    int code = path_of(directory, directory->root, root);
    if (code || (code = path_of(directory, fd, path)))
        return code;
    const char *rest = below(root, path);
    if (!rest)
        return -ESTALE;
    memmove(path, rest, strlen(rest) + 1);
    return 0;
}

static bool is_root(const vbl_9p_directory *directory, const struct file *file)
{
    return file->inode == directory->inode && file->device == directory->device;
}

static int check_inside(const vbl_9p_directory *directory, const struct file *file)
{
    char path[PATH_MAX];
    return is_root(directory, file) ? 0 : locate(directory, file->path, path);
}

/* An open file stays its opener's, as on a local disk. */
static int check_usable(const vbl_9p_directory *directory, const struct file *file)
{
    return file->opened >= 0 && S_ISREG(file->type) ? 0 : check_inside(directory, file);
}

/* ---- Files ---- */

static struct vbl_9p_qid qid_of(const vbl_9p_directory *directory, const struct stat *status)
{
    uint64_t other = (status->st_dev ^ directory->device) * 0x9e3779b97f4a7c15U;
    uint64_t changed = (uint64_t)status->st_mtim.tv_sec * 1000 * MS +
                       (uint64_t)status->st_mtim.tv_nsec + ((uint64_t)status->st_size << 8);
    return (struct vbl_9p_qid){
        .type = S_ISDIR(status->st_mode)   ? VBL_9P_QID_DIRECTORY
                : S_ISLNK(status->st_mode) ? VBL_9P_QID_SYMLINK
                                           : VBL_9P_QID_FILE,
        .version = MAX((uint32_t)changed, 1),
        .path = status->st_ino ^ (other >> 48 << 48), /* an export may span file systems */
    };
}

/* Takes the result of a call that opens. */
static int wrap(const vbl_9p_directory *directory, int fd, void **handle, struct vbl_9p_qid *qid)
{
    struct stat status = {0};
    int code = vbl_9p_result(fd < 0 ? fd : fstat(fd, &status));
    struct file *file = code ? NULL : malloc(sizeof *file);
    if (!file) {
        if (fd >= 0)
            close(fd);
        return code ? code : -ENOMEM;
    }
    *file = (struct file){.path = fd,
                          .opened = -1,
                          .type = status.st_mode & S_IFMT,
                          .device = status.st_dev,
                          .inode = status.st_ino};
    *qid = qid_of(directory, &status);
    *handle = file;
    return 0;
}

static int release(struct vbl_9p_call *call, void *handle)
{
    struct file *file = handle;
    vbl_9p_directory_unlock(call, file);
    if (file->path != file->opened)
        close(file->path);
    int code = file->opened < 0 ? 0 : vbl_9p_result(close(file->opened));
    free(file);
    return code;
}

static int walk(struct vbl_9p_call *call, void *from, const char *name, void **handle,
                struct vbl_9p_qid *qid)
{
    const vbl_9p_directory *directory = call->tree;
    const struct file *file = from;
    bool climbs = name && strcmp(name, "..") == 0;
    if (!name || (climbs && is_root(directory, file))) {
        /* A copy of an open descriptor would keep the file open. */
        int fd = file->path == file->opened ? open(link_of(file->path).path, O_PATH | O_CLOEXEC)
                                            : fcntl(file->path, F_DUPFD_CLOEXEC, 0);
        return wrap(directory, fd, handle, qid);
    }
    int code = check_inside(directory, file);
    if (code || (code = wrap(directory, openat(file->path, name, AS_PATH), handle, qid)))
        return code;
    /* It may have been moved since the first look. */
    if (climbs && (code = check_inside(directory, *handle)))
        release(call, *handle);
    return code;
}

/* Walks from the root, and cuts `path` up. */
static int descend(struct vbl_9p_call *call, char *path, void **handle, struct vbl_9p_qid *qid)
{
    const vbl_9p_directory *directory = call->tree;
    int code = wrap(directory, fcntl(directory->root, F_DUPFD_CLOEXEC, 0), handle, qid);
    for (char *name, *rest; !code && (name = strtok_r(path, "/", &rest)); path = NULL) {
        void *from = *handle;
        code = walk(call, from, name, handle, qid);
        release(call, from);
    }
    return code;
}

static int attach(struct vbl_9p_call *call, const char *name, void **handle, struct vbl_9p_qid *qid)
{
    const vbl_9p_directory *directory = call->tree;
    const char *rest = name[strspn(name, "/")] ? NULL : "";
    for (size_t i = 0; i < COUNT(directory->names) && !rest; i++)
        rest = below(directory->names[i], name);
    char path[PATH_MAX];
    if (!rest || strlen(rest) >= sizeof path)
        return -ENOENT;
    return descend(call, memcpy(path, rest, strlen(rest) + 1), handle, qid);
}

static int getattr(struct vbl_9p_call *call, void *handle, struct vbl_9p_attr *attr)
{
    const struct file *file = handle;
    struct stat s;
    if (fstat(file->path, &s))
        return vbl_9p_failure();
    *attr = (struct vbl_9p_attr){
        .valid = VBL_9P_GET_BASIC,
        .qid = qid_of(call->tree, &s),
        .mode = s.st_mode,
        .uid = s.st_uid,
        .gid = s.st_gid,
        .links = s.st_nlink,
        .device = s.st_rdev,
        .size = (uint64_t)s.st_size,
        .block_size = (uint64_t)s.st_blksize,
        .blocks = (uint64_t)s.st_blocks,
        .atime = {(uint64_t)s.st_atim.tv_sec, (uint64_t)s.st_atim.tv_nsec},
        .mtime = {(uint64_t)s.st_mtim.tv_sec, (uint64_t)s.st_mtim.tv_nsec},
        .ctime = {(uint64_t)s.st_ctim.tv_sec, (uint64_t)s.st_ctim.tv_nsec},
    };
    return 0;
}

static int open_file(struct vbl_9p_call *call, void *handle, int flags, struct vbl_9p_qid *qid)
{
    struct file *file = handle;
    /* A device or a pipe is for the client's kernel to open. Here it would lead outside. */
    if (!S_ISREG(file->type) && !S_ISDIR(file->type))
        return S_ISLNK(file->type) ? -ELOOP : -EACCES;
    int code = check_inside(call->tree, file);
    int fd = code ? code : vbl_9p_reopen(call->tree, file->path, flags);
    if (fd < 0)
        return fd;
    struct stat status;
    if ((code = vbl_9p_result(fstat(fd, &status)))) {
        close(fd);
        return code;
    }
    file->opened = fd;
    file->access = flags & O_ACCMODE;
    *qid = qid_of(call->tree, &status);
    return 0;
}

static int open_existing(struct vbl_9p_call *call, void *parent, const char *name, int flags,
                         void **handle, struct vbl_9p_qid *qid)
{
    int code = walk(call, parent, name, handle, qid);
    if (code)
        return code;
    code = qid->type == VBL_9P_QID_DIRECTORY ? -EISDIR : open_file(call, *handle, flags, qid);
    if (code)
        release(call, *handle);
    return code;
}

/* Always exclusively, so as not to open whatever has the name before seeing what it is. */
static int create(struct vbl_9p_call *call, void *parent, const char *name, int flags,
                  uint32_t mode, void **handle, struct vbl_9p_qid *qid)
{
    const struct file *in = parent;
    int code = check_inside(call->tree, in), fd, tries = CREATE_TRIES;
    if (code)
        return code;
    while ((fd = openat(in->path, name, flags | O_CREAT | O_EXCL | O_CLOEXEC, mode)) < 0 &&
           errno == EEXIST && !(flags & O_EXCL)) {
        code = open_existing(call, parent, name, flags, handle, qid);
        if (code != -ENOENT || !--tries) /* someone has removed it in between */
            return code;
    }
    if ((code = wrap(call->tree, fd, handle, qid)))
        return code;
    struct file *file = *handle;
    file->opened = file->path;
    file->access = flags & O_ACCMODE;
    return 0;
}

static ssize_t read_file(struct vbl_9p_call *call, void *handle, void *to, size_t size,
                         uint64_t offset)
{
    (void)call;
    return vbl_9p_result(pread(((struct file *)handle)->opened, to, size, (off_t)offset));
}

static ssize_t write_file(struct vbl_9p_call *call, void *handle, const void *data, size_t size,
                          uint64_t offset)
{
    (void)call;
    return vbl_9p_result(pwrite(((struct file *)handle)->opened, data, size, (off_t)offset));
}

static int sync_file(struct vbl_9p_call *call, void *handle, bool data_only)
{
    (void)call;
    int fd = ((struct file *)handle)->opened;
    return vbl_9p_result(data_only ? fdatasync(fd) : fsync(fd));
}

static bool list_entry(const vbl_9p_directory *directory, const struct file *file,
                       const struct dirent64 *entry, vbl_9p_listing *listing)
{
    bool above = is_root(directory, file) && strcmp(entry->d_name, "..") == 0;
    struct stat status = {.st_dev = file->device,
                          .st_ino = above ? file->inode : entry->d_ino,
                          .st_mode = (mode_t)DTTOIF(entry->d_type)};
    return vbl_9p_listing_add(listing, &(struct vbl_9p_entry){qid_of(directory, &status),
                                                              (uint64_t)entry->d_off, entry->d_type,
                                                              entry->d_name});
}

/* The offsets are the file system's own, so a listing can go on from any of them. */
static int read_directory(struct vbl_9p_call *call, void *handle, uint64_t offset,
                          vbl_9p_listing *listing)
{
    const struct file *file = handle;
    _Alignas(struct dirent64) char entries[8 * KIB];
    int code = check_inside(call->tree, file);
    if (code || lseek(file->opened, (off_t)offset, SEEK_SET) < 0)
        return code ? code : vbl_9p_failure();
    ssize_t size;
    while ((size = getdents64(file->opened, entries, sizeof entries)) > 0) {
        for (ssize_t at = 0; at < size;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            if (!list_entry(call->tree, file, entry, listing))
                return 0;
            at += entry->d_reclen;
        }
    }
    return vbl_9p_result(size);
}

/* ---- Attributes ---- */

static struct timespec time_to_set(struct vbl_9p_time time, bool set, bool given)
{
    if (!set || !given)
        return (struct timespec){.tv_nsec = set ? UTIME_NOW : UTIME_OMIT};
    return (struct timespec){(time_t)time.seconds, (long)MIN(time.nanoseconds, 1000 * MS)};
}

static int set_times(const char *path, const struct vbl_9p_attr *attr)
{
    uint64_t valid = attr->valid;
    struct timespec times[] = {
        time_to_set(attr->atime, valid & VBL_9P_SET_ATIME, valid & VBL_9P_SET_ATIME_GIVEN),
        time_to_set(attr->mtime, valid & VBL_9P_SET_MTIME, valid & VBL_9P_SET_MTIME_GIVEN)};
    int code = vbl_9p_result(utimensat(AT_FDCWD, path, times, 0));
    /* Linux adds "modified now" to a truncation, which a writer who is not the owner may do. */
    bool implied = (valid & VBL_9P_SET_SIZE) && times[0].tv_nsec == UTIME_OMIT &&
                   times[1].tv_nsec == UTIME_NOW;
    return code == -EPERM && implied ? 0 : code;
}

static int setattr(struct vbl_9p_call *call, void *handle, const struct vbl_9p_attr *attr)
{
    const struct file *file = handle;
    struct link link = link_of(file->path);
    uint64_t valid = attr->valid;
    int code = check_usable(call->tree, file);
    if (!code && ((valid & (VBL_9P_SET_UID | VBL_9P_SET_GID)) || valid == VBL_9P_SET_CTIME))
        code = vbl_9p_result(fchownat(file->path, "", valid & VBL_9P_SET_UID ? attr->uid : -1U,
                                      valid & VBL_9P_SET_GID ? attr->gid : -1U, AT_EMPTY_PATH));
    if (!code && (valid & VBL_9P_SET_SIZE))
        code = vbl_9p_result(file->opened >= 0 && file->access != O_RDONLY
                                 ? ftruncate(file->opened, (off_t)attr->size)
                                 : truncate(link.path, (off_t)attr->size));
    if (!code && (valid & VBL_9P_SET_MODE))
        code = S_ISLNK(file->type) ? -EOPNOTSUPP
                                   : vbl_9p_result(chmod(link.path, attr->mode & ALLPERMS));
    if (!code && (valid & (VBL_9P_SET_ATIME | VBL_9P_SET_MTIME)))
        code = set_times(link.path, attr);
    return code;
}

static int statfs_file(struct vbl_9p_call *call, void *handle, struct vbl_9p_statfs *out)
{
    (void)call;
    struct statfs s;
    if (fstatfs(((struct file *)handle)->path, &s))
        return vbl_9p_failure();
    *out = (struct vbl_9p_statfs){.type = 0x01021997, /* 9P's own */
                                  .block_size = (uint32_t)(s.f_frsize ? s.f_frsize : s.f_bsize),
                                  .blocks = s.f_blocks,
                                  .free_blocks = s.f_bfree,
                                  .available_blocks = s.f_bavail,
                                  .files = s.f_files,
                                  .free_files = s.f_ffree,
                                  .name_max = (uint32_t)s.f_namelen};
    memcpy(&out->id, &s.f_fsid, sizeof out->id);
    return 0;
}

static ssize_t read_link(struct vbl_9p_call *call, void *handle, char *to, size_t size)
{
    (void)call;
    const struct file *file = handle;
    return S_ISLNK(file->type) ? vbl_9p_result(readlinkat(file->path, "", to, size)) : -EINVAL;
}

static ssize_t get_xattr(struct vbl_9p_call *call, void *handle, const char *name, void *to,
                         size_t size)
{
    const struct file *file = handle;
    struct link link = link_of(file->path);
    int code = check_usable(call->tree, file);
    return code ? code
                : vbl_9p_result(*name ? getxattr(link.path, name, to, size)
                                      : listxattr(link.path, to, size));
}

static int set_xattr(struct vbl_9p_call *call, void *handle, const char *name, const void *value,
                     size_t size, int flags)
{
    const struct file *file = handle;
    struct link link = link_of(file->path);
    int code = check_usable(call->tree, file);
    return code ? code
                : vbl_9p_result(value ? setxattr(link.path, name, value, size, flags)
                                      : removexattr(link.path, name));
}

/* ---- Names ---- */

static int make(struct vbl_9p_call *call, void *parent, const char *name,
                const struct vbl_9p_node *what, struct vbl_9p_qid *qid)
{
    int fd = ((struct file *)parent)->path, code = check_inside(call->tree, parent);
    if (code)
        return code;
    struct stat status;
    if ((S_ISDIR(what->mode) ? mkdirat(fd, name, what->mode & ALLPERMS)
         : S_ISLNK(what->mode)
             ? symlinkat(what->target, fd, name)
             : mknodat(fd, name, what->mode, makedev(what->major, what->minor))) ||
        fstatat(fd, name, &status, AT_SYMLINK_NOFOLLOW))
        return vbl_9p_failure();
    *qid = qid_of(call->tree, &status);
    return 0;
}

static int link_file(struct vbl_9p_call *call, void *handle, void *parent, const char *name)
{
    const struct file *file = handle, *in = parent;
    int code = check_inside(call->tree, file);
    if (code || (code = check_inside(call->tree, in)))
        return code;
    return vbl_9p_result(
        linkat(AT_FDCWD, link_of(file->path).path, in->path, name, AT_SYMLINK_FOLLOW));
}

/* A directory and a name in it. */
struct place {
    const struct file *in;
    const char *name;
    void *own; /* to release */
    char path[PATH_MAX];
};

/* With no name, finds the one that the file has now. */
static int find_place(struct vbl_9p_call *call, const struct file *from, const char *name,
                      struct place *place)
{
    place->in = from;
    place->name = name;
    place->own = NULL;
    if (name)
        return check_inside(call->tree, from);
    int code = is_root(call->tree, from) ? -EBUSY : locate(call->tree, from->path, place->path);
    if (code)
        return code;
    char *slash = strrchr(place->path, '/'), nothing[1] = "";
    place->name = slash ? slash + 1 : place->path;
    if (slash)
        *slash = 0;
    void *parent;
    if ((code = descend(call, slash ? place->path : nothing, &parent, &(struct vbl_9p_qid){0})))
        return code;
    place->in = place->own = parent;
    struct stat status;
    if (fstatat(place->in->path, place->name, &status, AT_SYMLINK_NOFOLLOW))
        return vbl_9p_failure();
    return status.st_ino == from->inode && status.st_dev == from->device ? 0 : -ENOENT;
}

static int rename_file(struct vbl_9p_call *call, void *from, const char *name, void *parent,
                       const char *new_name)
{
    const struct file *to = parent;
    struct place place;
    int code = find_place(call, from, name, &place);
    if (!code && !(code = check_inside(call->tree, to)))
        code = vbl_9p_result(renameat(place.in->path, place.name, to->path, new_name));
    if (place.own)
        release(call, place.own);
    return code;
}

static int remove_file(struct vbl_9p_call *call, void *from, const char *name, bool is_directory)
{
    struct place place;
    int code = find_place(call, from, name, &place);
    if (!code)
        code = vbl_9p_result(unlinkat(place.in->path, place.name, is_directory ? AT_REMOVEDIR : 0));
    if (place.own)
        release(call, place.own);
    return code;
}

/* ---- The tree ---- */

const struct vbl_9p_operations *vbl_9p_directory_operations(void)
{
    static const struct vbl_9p_operations operations =
        VBL_INIT(operations, .attach = attach, .walk = walk, .release = release, .open = open_file,
                 .create = create, .read = read_file, .write = write_file, .fsync = sync_file,
                 .readdir = read_directory, .getattr = getattr, .setattr = setattr,
                 .statfs = statfs_file, .readlink = read_link, .make = make, .link = link_file,
                 .rename = rename_file, .remove = remove_file, .lock = vbl_9p_directory_lock,
                 .getlock = vbl_9p_directory_getlock, .getxattr = get_xattr, .setxattr = set_xattr);
    return &operations;
}

static int open_root(vbl_9p_directory *directory, const char *path)
{
    struct stat status;
    if ((directory->root = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        fstat(directory->root, &status) || !(directory->names[0] = strdup(path)) ||
        !(directory->names[1] = realpath(path, NULL))) {
        int error = errno;
        return FAIL(-error, "cannot export %s: %s", path, strerror(error));
    }
    directory->device = status.st_dev;
    directory->inode = status.st_ino;
    if ((directory->descriptors = open(DESCRIPTORS, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0)
        return FAIL(-ENOENT, "cannot export %s without " DESCRIPTORS " (mount /proc)", path);
    return 0;
}

int vbl_9p_directory_open(vbl_9p_directory **directory, const char *path)
{
    vbl_9p_directory *made = calloc(1, sizeof *made);
    if (!made)
        return NO_MEMORY();
    made->descriptors = -1;
    for (size_t i = 0; i < COUNT(made->owners); i++)
        pthread_mutex_init(&made->owners[i].lock, NULL);
    int code = open_root(made, path);
    if (code)
        vbl_9p_directory_close(made);
    else
        *directory = made;
    return code;
}

void vbl_9p_directory_close(vbl_9p_directory *directory)
{
    if (!directory)
        return;
    if (directory->root >= 0)
        close(directory->root);
    if (directory->descriptors >= 0)
        close(directory->descriptors);
    for (size_t i = 0; i < COUNT(directory->owners); i++)
        pthread_mutex_destroy(&directory->owners[i].lock);
    free(directory->names[0]);
    free(directory->names[1]);
    free(directory);
}
