/* Nothing outside the export can be reached: a walk takes one name from a descriptor and follows no
 * link, ".." stops at the root, and only files and directories are opened. What someone has moved
 * out of the export is stale, which is asked of the kernel before each use. */
#include "directory.h"

#include <dirent.h>
#include <linux/capability.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "identity.h"

#define CREATE_TRIES 1000

/* ---- Files ---- */

/* An open file stays its opener's, as on a local disk. Linux sends fchmod(2) and the like on the
 * name's fid, so they go to the old file if the name is gone. */
static int check_usable(const vbl_9p_directory *directory, struct file *file)
{
    int code = file->opened >= 0 && S_ISREG(file->type) ? 0 : vbl_9p_follow(directory, file);
    return code == -ENOENT || code == -ESTALE ? vbl_9p_check_inside(directory, file) : code;
}

/* `file` is NULL if there is no fid for it. */
static struct vbl_9p_qid qid_of(const vbl_9p_directory *directory, const struct file *file,
                                const struct stat *status)
{
    uint64_t other = (status->st_dev ^ directory->device) * 0x9e3779b97f4a7c15U;
    return (struct vbl_9p_qid){
        .type = S_ISDIR(status->st_mode)   ? VBL_9P_QID_DIRECTORY
                : S_ISLNK(status->st_mode) ? VBL_9P_QID_SYMLINK
                                           : VBL_9P_QID_FILE,
        .version = vbl_9p_version(file, status),
        .path = status->st_ino ^ (other >> 48 << 48), /* an export may span file systems */
    };
}

static int release(struct vbl_9p_call *call, void *handle)
{
    struct file *file = handle;
    vbl_9p_directory_unlock(file);
    vbl_9p_file_unset(file);
    vbl_9p_directory_client_put(call->tree, file->client);
    int code = file->opened < 0 ? 0 : vbl_9p_result(close(file->opened));
    if (file->path != file->opened)
        close(file->path);
    free(file);
    return code;
}

/* Takes a descriptor or a negative errno, for the file that is one `step` from the name `from`. */
static int wrap(struct vbl_9p_call *call, struct client *client, struct name *from,
                const char *step, int fd, void **handle, struct vbl_9p_qid *qid)
{
    struct stat status = {0};
    int code = fd < 0 ? fd : vbl_9p_result(fstat(fd, &status));
    struct file *file = code ? NULL : malloc(sizeof *file);
    if (!file) {
        if (fd >= 0)
            close(fd);
        return code ? code : -ENOMEM;
    }
    *file =
        (struct file){.client = client, .path = fd, .opened = -1, .type = status.st_mode & S_IFMT};
    vbl_list_init(&file->holds);
    vbl_9p_directory_client_share(call->tree, client);
    if ((code = vbl_9p_name_get(client, from, step, &file->name)) ||
        (code = vbl_9p_file_set(file, &status, NULL, -1))) {
        release(call, file);
        return code;
    }
    *qid = qid_of(call->tree, file, &status);
    *handle = file;
    return 0;
}

/* What is found through an open file must not lead to another that has taken its name. */
static struct name *name_to_pass_on(const vbl_9p_directory *directory, const struct file *file)
{
    bool passes = file->opened < 0 || (S_ISDIR(file->type) && vbl_9p_has_its_name(directory, file));
    return passes ? file->name : NULL;
}

static int walk(struct vbl_9p_call *call, void *from, const char *name, void **handle,
                struct vbl_9p_qid *qid)
{
    const vbl_9p_directory *directory = call->tree;
    struct file *file = from;
    struct name *its_name = name_to_pass_on(directory, file);
    bool climbs = name && strcmp(name, "..") == 0;
    int code = vbl_9p_follow(directory, file);
    if (code && name) /* A clone keeps the name, so its own use will say what is wrong. */
        return code;
    if (!name || (climbs && vbl_9p_is_root(directory, file))) {
        /* A copy of an open descriptor would keep the file open. */
        int fd = file->opened >= 0 ? vbl_9p_reopen(directory, file->path, O_PATH)
                                   : vbl_9p_result(fcntl(file->path, F_DUPFD_CLOEXEC, 0));
        return wrap(call, file->client, its_name, NULL, fd, handle, qid);
    }
    code = wrap(call, file->client, its_name, name, vbl_9p_step(file->path, name), handle, qid);
    /* It may have been moved since the first look. */
    if (!code && climbs && (code = vbl_9p_check_inside(directory, *handle)))
        release(call, *handle);
    return code;
}

/* Walks from the root, and cuts `path` up. */
static int descend(struct vbl_9p_call *call, struct client *client, char *path, void **handle,
                   struct vbl_9p_qid *qid)
{
    const vbl_9p_directory *directory = call->tree;
    int fd = vbl_9p_result(fcntl(directory->root, F_DUPFD_CLOEXEC, 0));
    int code = wrap(call, client, &client->root, NULL, fd, handle, qid);
    for (char *name, *rest; !code && (name = strtok_r(path, "/", &rest)); path = NULL) {
        void *from = *handle;
        code = walk(call, from, name, handle, qid);
        release(call, from);
    }
    return code;
}

static int attach(struct vbl_9p_call *call, const char *name, void **handle, struct vbl_9p_qid *qid)
{
    vbl_9p_directory *directory = call->tree;
    const char *rest = name[strspn(name, "/")] ? NULL : "";
    for (size_t i = 0; i < COUNT(directory->names) && !rest; i++)
        rest = vbl_9p_below(directory->names[i], name);
    char path[PATH_MAX];
    if (!rest || strlen(rest) >= sizeof path)
        return -ENOENT;
    struct client *client = vbl_9p_directory_client_get(directory, call->client);
    if (!client)
        return -ENOMEM;
    int code = descend(call, client, memcpy(path, rest, strlen(rest) + 1), handle, qid);
    vbl_9p_directory_client_put(directory, client);
    return code;
}

static int getattr(struct vbl_9p_call *call, void *handle, struct vbl_9p_attr *attr)
{
    struct file *file = handle;
    struct stat s;
    /* Linux sends fstat(2) on the name's fid too, so this must work when the name is gone. */
    if (file->opened < 0)
        (void)vbl_9p_follow(call->tree, file);
    if (fstat(file->path, &s))
        return vbl_9p_failure();
    *attr = (struct vbl_9p_attr){
        .valid = VBL_9P_GET_BASIC,
        .qid = qid_of(call->tree, file, &s),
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

/* Linux opens a program for reading in order to run it, and keeps its users from reading it itself.
 * So a user whom a client vouches for may read what it may run, as on NFS. */
static int open_to_run(const vbl_9p_directory *directory, const struct file *file, int flags)
{
    if (!S_ISREG(file->type) || (flags & (O_ACCMODE | O_TRUNC)) ||
        syscall(SYS_faccessat2, file->path, "", X_OK, AT_EMPTY_PATH | AT_EACCESS) ||
        !vbl_9p_identity_grant(CAP_DAC_READ_SEARCH, true))
        return -EACCES;
    int fd = vbl_9p_reopen(directory, file->path, flags);
    vbl_9p_identity_grant(CAP_DAC_READ_SEARCH, false);
    return fd;
}

static bool client_asks(const struct vbl_9p_call *call, uint64_t flag)
{
    return call->size >= sizeof *call && (call->open_flags & flag);
}

static int open_by_name(struct vbl_9p_call *call, struct file *file, int flags)
{
    int code = vbl_9p_follow(call->tree, file);
    /* While a name is in use, Linux takes it to exist, and sends an open in place of a create. */
    bool creates = client_asks(call, VBL_9P_O_CREAT) && !call->read_only;
    for (int tries = CREATE_TRIES; code == -ENOENT && creates && tries; tries--) {
        int fd = vbl_9p_create_again(call->tree, file, flags);
        if (fd != -EEXIST)
            return fd;
        code = vbl_9p_follow(call->tree, file);
    }
    int fd = code ? code : vbl_9p_reopen(call->tree, file->path, flags);
    return !code && fd == -EACCES ? open_to_run(call->tree, file, flags) : fd;
}

static int open_file(struct vbl_9p_call *call, void *handle, int flags, struct vbl_9p_qid *qid)
{
    struct file *file = handle;
    /* A device or a pipe is for the client's kernel to open. Here it would lead outside. */
    if (!S_ISREG(file->type) && !S_ISDIR(file->type))
        return S_ISLNK(file->type) ? -ELOOP : -EACCES;
    int fd = open_by_name(call, file, flags);
    if (fd < 0)
        return fd;
    struct stat status;
    int code = vbl_9p_result(fstat(fd, &status));
    if (!code && !vbl_9p_is_file(file, &status))
        code = vbl_9p_file_set(file, &status, NULL, fd);
    if (code) {
        close(fd);
        return code;
    }
    file->opened = fd;
    file->access = flags & O_ACCMODE;
    file->appends = client_asks(call, VBL_9P_O_APPEND);
    *qid = qid_of(call->tree, file, &status);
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
    struct file *in = parent;
    int code = vbl_9p_follow(call->tree, in), fd, tries = CREATE_TRIES;
    if (code)
        return code;
    while ((fd = openat(in->path, name, flags | O_CREAT | O_EXCL | O_CLOEXEC, mode)) < 0 &&
           errno == EEXIST && !(flags & O_EXCL)) {
        code = open_existing(call, parent, name, flags, handle, qid);
        if (code != -ENOENT || !--tries) /* someone has removed it in between */
            return code;
    }
    if ((code = wrap(call, in->client, in->name, name, vbl_9p_result(fd), handle, qid)))
        return code;
    struct file *file = *handle;
    file->opened = file->path;
    file->access = flags & O_ACCMODE;
    file->appends = client_asks(call, VBL_9P_O_APPEND);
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
    const struct file *file = handle;
    /* Linux appends at the size that it last saw under the name, which may be another file's now.
     */
    bool astray = file->appends && file->name && file->name->inode != file->inode;
    return vbl_9p_result(pwritev2(file->opened, &(struct iovec){(void *)data, size}, 1,
                                  (off_t)offset, astray ? RWF_APPEND : 0));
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
    bool above = vbl_9p_is_root(directory, file) && strcmp(entry->d_name, "..") == 0;
    struct stat status = {.st_dev = file->device,
                          .st_ino = above ? file->inode : entry->d_ino,
                          .st_mode = (mode_t)DTTOIF(entry->d_type)};
    return vbl_9p_listing_add(listing, &(struct vbl_9p_entry){qid_of(directory, NULL, &status),
                                                              (uint64_t)entry->d_off, entry->d_type,
                                                              entry->d_name});
}

/* The offsets are the file system's own, so a listing can go on from any of them. */
static int read_directory(struct vbl_9p_call *call, void *handle, uint64_t offset,
                          vbl_9p_listing *listing)
{
    const struct file *file = handle;
    _Alignas(struct dirent64) char entries[8 * KIB];
    int code = vbl_9p_check_inside(call->tree, file);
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

/* Before a write, Linux asks for the set-id bits to be cleared, whoever the writer is. */
static int set_mode(const struct file *file, const char *path, mode_t mode)
{
    struct stat old;
    int code = S_ISLNK(file->type) ? -EOPNOTSUPP : vbl_9p_result(chmod(path, mode));
    if (code != -EPERM || !S_ISREG(file->type) || fstat(file->path, &old))
        return code;
    mode_t changed = (old.st_mode ^ mode) & ALLPERMS;
    if (!changed || (changed & ~(old.st_mode & (S_ISUID | S_ISGID))) ||
        syscall(SYS_faccessat2, file->path, "", W_OK, AT_EMPTY_PATH | AT_EACCESS) ||
        !vbl_9p_identity_grant(CAP_FOWNER, true))
        return code;
    code = vbl_9p_result(chmod(path, mode));
    vbl_9p_identity_grant(CAP_FOWNER, false);
    return code;
}

static int setattr(struct vbl_9p_call *call, void *handle, const struct vbl_9p_attr *attr)
{
    struct file *file = handle;
    struct link link = vbl_9p_link_of(file->path);
    uint64_t valid = attr->valid;
    bool by_name = file->opened < 0 && (valid & VBL_9P_SET_SIZE); /* unlike ftruncate(2) */
    int code = by_name ? vbl_9p_follow(call->tree, file) : check_usable(call->tree, file);
    if (!code && ((valid & (VBL_9P_SET_UID | VBL_9P_SET_GID)) || valid == VBL_9P_SET_CTIME))
        code = vbl_9p_result(fchownat(file->path, "", valid & VBL_9P_SET_UID ? attr->uid : -1U,
                                      valid & VBL_9P_SET_GID ? attr->gid : -1U, AT_EMPTY_PATH));
    if (!code && (valid & VBL_9P_SET_SIZE))
        code = vbl_9p_result(file->opened >= 0 && file->access != O_RDONLY
                                 ? ftruncate(file->opened, (off_t)attr->size)
                                 : truncate(link.path, (off_t)attr->size));
    if (!code && (valid & VBL_9P_SET_MODE))
        code = set_mode(file, link.path, attr->mode & ALLPERMS);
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
    struct file *file = handle;
    if (!S_ISLNK(file->type))
        return -EINVAL;
    (void)vbl_9p_follow(call->tree, file);
    return vbl_9p_result(readlinkat(file->path, "", to, size));
}

static ssize_t get_xattr(struct vbl_9p_call *call, void *handle, const char *name, void *to,
                         size_t size)
{
    struct file *file = handle;
    struct link link = vbl_9p_link_of(file->path);
    int code = check_usable(call->tree, file);
    return code ? code
                : vbl_9p_result(*name ? getxattr(link.path, name, to, size)
                                      : listxattr(link.path, to, size));
}

static int set_xattr(struct vbl_9p_call *call, void *handle, const char *name, const void *value,
                     size_t size, int flags)
{
    struct file *file = handle;
    struct link link = vbl_9p_link_of(file->path);
    int code = check_usable(call->tree, file);
    return code ? code
                : vbl_9p_result(value ? setxattr(link.path, name, value, size, flags)
                                      : removexattr(link.path, name));
}

/* ---- Names ---- */

static int make(struct vbl_9p_call *call, void *parent, const char *name,
                const struct vbl_9p_node *what, struct vbl_9p_qid *qid)
{
    int fd = ((struct file *)parent)->path, code = vbl_9p_follow(call->tree, parent);
    if (code)
        return code;
    struct stat status;
    if ((S_ISDIR(what->mode) ? mkdirat(fd, name, what->mode & ALLPERMS)
         : S_ISLNK(what->mode)
             ? symlinkat(what->target, fd, name)
             : mknodat(fd, name, what->mode, makedev(what->major, what->minor))) ||
        fstatat(fd, name, &status, AT_SYMLINK_NOFOLLOW))
        return vbl_9p_failure();
    *qid = qid_of(call->tree, NULL, &status);
    return 0;
}

static int link_file(struct vbl_9p_call *call, void *handle, void *parent, const char *name)
{
    struct file *file = handle, *in = parent;
    int code = vbl_9p_follow(call->tree, file);
    if (code || (code = vbl_9p_follow(call->tree, in)))
        return code;
    return vbl_9p_result(
        linkat(AT_FDCWD, vbl_9p_link_of(file->path).path, in->path, name, AT_SYMLINK_FOLLOW));
}

/* A directory and a name in it. */
struct place {
    const struct file *in;
    const char *name;
    void *own; /* to release */
    char path[PATH_MAX];
};

/* With no name, finds the one that the file has now. */
static int find_place(struct vbl_9p_call *call, struct file *from, const char *name,
                      struct place *place)
{
    place->in = from;
    place->name = name;
    place->own = NULL;
    int code = vbl_9p_follow(call->tree, from);
    if (code || name)
        return code;
    code = vbl_9p_is_root(call->tree, from) ? -EBUSY
                                            : vbl_9p_locate(call->tree, from->path, place->path);
    if (code)
        return code;
    char *slash = strrchr(place->path, '/'), nothing[1] = "";
    place->name = slash ? slash + 1 : place->path;
    if (slash)
        *slash = 0;
    void *parent;
    if ((code = descend(call, from->client, slash ? place->path : nothing, &parent,
                        &(struct vbl_9p_qid){0})))
        return code;
    place->in = place->own = parent;
    struct stat status;
    if (fstatat(place->in->path, place->name, &status, AT_SYMLINK_NOFOLLOW))
        return vbl_9p_failure();
    return vbl_9p_is_file(from, &status) ? 0 : -ENOENT;
}

/* A NULL `to` removes, with the `flags` of unlinkat(2). */
static int change_name(struct vbl_9p_call *call, struct file *from, const char *name,
                       struct file *to, const char *new_name, int flags)
{
    struct place place;
    struct name *old = NULL, *new = NULL;
    int code = find_place(call, from, name, &place);
    if (!code && to && !(code = vbl_9p_follow(call->tree, to)))
        code = vbl_9p_name_begin(from->client, name_to_pass_on(call->tree, to), new_name, &new);
    if (!code)
        code = vbl_9p_name_begin(from->client, name_to_pass_on(call->tree, place.in), place.name,
                                 &old);
    if (!code)
        code = vbl_9p_result(to ? renameat(place.in->path, place.name, to->path, new_name)
                                : unlinkat(place.in->path, place.name, flags));
    vbl_9p_name_end(from->client, old, new, !code);
    if (place.own)
        release(call, place.own);
    return code;
}

static int rename_file(struct vbl_9p_call *call, void *from, const char *name, void *parent,
                       const char *new_name)
{
    return change_name(call, from, name, parent, new_name, 0);
}

static int remove_file(struct vbl_9p_call *call, void *from, const char *name, bool is_directory)
{
    return change_name(call, from, name, NULL, NULL, is_directory ? AT_REMOVEDIR : 0);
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
    vbl_list_init(&made->clients);
    pthread_mutex_init(&made->lock, NULL);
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
    pthread_mutex_destroy(&directory->lock);
    free(directory->names[0]);
    free(directory->names[1]);
    free(directory);
}
