/* The server's side of a copy. All but find_path and list still work after a signal, to tidy up. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "copy.h"

static struct timespec time_from_wire(struct vbl_9p_time time)
{
    return (struct timespec){(time_t)time.seconds, (long)(time.nanoseconds % 1000000000)};
}

static struct vbl_9p_time time_to_wire(struct timespec time)
{
    return (struct vbl_9p_time){(uint64_t)time.tv_sec, (uint64_t)time.tv_nsec};
}

static int get_status(struct remote *remote, struct file *file)
{
    struct vbl_9p_message reply;
    int code = remote_call(
        remote, REQUEST(GETATTR, .fid = file->fid, .attr.valid = VBL_9P_GET_BASIC), &reply);
    if (code)
        return code;
    const struct vbl_9p_attr *attr = &reply.attr;
    file->status = (struct stat){.st_ino = attr->qid.path,
                                 .st_mode = attr->mode,
                                 .st_nlink = (nlink_t)attr->links,
                                 .st_size = (off_t)attr->size,
                                 .st_blocks = (blkcnt_t)attr->blocks,
                                 .st_atim = time_from_wire(attr->atime),
                                 .st_mtim = time_from_wire(attr->mtime),
                                 .st_ctim = time_from_wire(attr->ctime)};
    return 0;
}

static int find_path(struct remote *remote, const char *path, bool is_target, struct file *file)
{
    (void)is_target;
    *file = (struct file){0};
    int code = *path ? remote_walk(remote, VBL_9P_ROOT, path, &file->fid) : -ENOENT;
    file->held = !code;
    if (code || (code = get_status(remote, file)))
        return code;
    return must_be_directory(path) && !S_ISDIR(file->status.st_mode) ? -ENOTDIR : 0;
}

static int walk(struct remote *remote, const struct file *in, const char *name, struct file *file)
{
    struct vbl_9p_message reply;
    uint32_t count = *name != 0;
    *file = (struct file){.fid = vbl_9p_new_fid(remote->client)};
    int code = remote_call(
        remote, REQUEST(WALK, .fid = in->fid, .fid2 = file->fid, .count = count, .names = {name}),
        &reply);
    file->held = !code && reply.count == count;
    return code || file->held ? code : -ENOENT;
}

static int find(struct remote *remote, const struct file *in, const char *name, struct file *file)
{
    int code = walk(remote, in, name, file);
    return code ? code : get_status(remote, file);
}

static int release(struct remote *remote, struct file *file)
{
    bool held = file->held;
    file->held = file->opened = false;
    return held ? remote_clunk(remote, file->fid) : 0;
}

static int list(struct remote *remote, const struct file *directory, struct names *names)
{
    return remote_list(remote, directory->fid, names);
}

static int read_link(struct remote *remote, const struct file *file, char text[PATH_MAX])
{
    struct vbl_9p_message reply;
    int code = remote_call(remote, REQUEST(READLINK, .fid = file->fid), &reply);
    if (code)
        return code;
    return snprintf(text, PATH_MAX, "%s", reply.text) < PATH_MAX ? 0 : -ENAMETOOLONG;
}

static int open_file(struct remote *remote, struct file *file, int flags)
{
    struct vbl_9p_message reply;
    uint32_t wire = (flags & O_WRONLY ? VBL_9P_O_WRONLY : VBL_9P_O_RDONLY) |
                    (flags & O_TRUNC ? VBL_9P_O_TRUNC : 0);
    int code = remote_call(remote, REQUEST(OPEN, .fid = file->fid, .flags = wire), &reply);
    file->opened = !code;
    /* Another file may have taken the name since it was found. */
    return code || reply.qid.path == file->status.st_ino ? code : get_status(remote, file);
}

static int create(struct remote *remote, const struct file *in, const char *name, struct file *file)
{
    struct vbl_9p_message reply;
    uint32_t flags = VBL_9P_O_WRONLY | VBL_9P_O_CREAT | VBL_9P_O_EXCL;
    *file = (struct file){0};
    int code = name ? walk(remote, in, "", file) : -EOPNOTSUPP;
    if (code || (code = remote_call(remote,
                                    REQUEST(CREATE, .fid = file->fid, .name = name, .flags = flags,
                                            .mode = 0600, .gid = getegid()),
                                    &reply)))
        return code;
    file->opened = true;
    file->status.st_ino = reply.qid.path;
    return 0;
}

static int lock(struct remote *remote, const struct file *file, int flags)
{
    struct vbl_9p_message reply;
    struct vbl_9p_lock whole = {.type = flags == O_WRONLY ? VBL_9P_WRITE_LOCK : VBL_9P_READ_LOCK,
                                .process = (uint32_t)getpid(),
                                .host = "verbline"};
    int code = remote_call(remote, REQUEST(LOCK, .fid = file->fid, .lock = whole), &reply);
    if (code || reply.status == VBL_9P_LOCK_DONE)
        return code;
    return reply.status == VBL_9P_LOCK_BLOCKED ? -EAGAIN : -ENOLCK;
}

static int sync_file(struct remote *remote, const struct file *file)
{
    return remote_call(remote, REQUEST(FSYNC, .fid = file->fid), NULL);
}

static int resize(struct remote *remote, const struct file *file, uint64_t size)
{
    struct vbl_9p_attr attr = {.valid = VBL_9P_SET_SIZE, .size = size};
    return remote_call(remote, REQUEST(SETATTR, .fid = file->fid, .attr = attr), NULL);
}

static int set_attributes(struct remote *remote, const struct file *file, const struct stat *status,
                          mode_t mode)
{
    struct vbl_9p_message *request =
        REQUEST(SETATTR, .fid = file->fid,
                .attr = {.valid = VBL_9P_SET_ATIME | VBL_9P_SET_ATIME_GIVEN | VBL_9P_SET_MTIME |
                                  VBL_9P_SET_MTIME_GIVEN | (mode ? VBL_9P_SET_MODE : 0),
                         .mode = mode & ALLPERMS,
                         .atime = time_to_wire(status->st_atim),
                         .mtime = time_to_wire(status->st_mtim)});
    int code = remote_call(remote, request, NULL);
    request->attr.valid &= ~(uint64_t)VBL_9P_SET_MODE;
    return code && mode ? remote_call(remote, request, NULL) : code;
}

static int make(struct remote *remote, const struct file *in, const char *name, mode_t mode,
                const char *text)
{
    struct vbl_9p_message request = {.type = S_ISDIR(mode)   ? VBL_9P_MKDIR
                                             : S_ISLNK(mode) ? VBL_9P_SYMLINK
                                                             : VBL_9P_MKNOD,
                                     .fid = in->fid,
                                     .name = name,
                                     .text = text,
                                     .mode = S_ISDIR(mode) ? mode & ALLPERMS : mode,
                                     .gid = getegid()};
    return remote_call(remote, &request, NULL);
}

static int link_file(struct remote *remote, const struct file *file, const struct file *in,
                     const char *name)
{
    return remote_call(remote, REQUEST(LINK, .fid = in->fid, .fid2 = file->fid, .name = name),
                       NULL);
}

/* diod 1.0.24 has no renameat, and dies of renaming by a fid that is open. */
static int rename_file(struct remote *remote, const struct file *file, const struct file *in,
                       const char *name)
{
    return remote_call(remote, REQUEST(RENAME, .fid = file->fid, .fid2 = in->fid, .name = name),
                       NULL);
}

/* The fid goes even if the file stays. */
static int remove_file(struct remote *remote, struct file *file)
{
    file->held = file->opened = false;
    return remote_call(remote, REQUEST(REMOVE, .fid = file->fid), NULL);
}

const struct side server_side = {
    .find_path = find_path,
    .find = find,
    .release = release,
    .list = list,
    .read_link = read_link,
    .open = open_file,
    .create = create,
    .lock = lock,
    .sync = sync_file,
    .resize = resize,
    .set_attributes = set_attributes,
    .make = make,
    .link = link_file,
    .rename = rename_file,
    .remove = remove_file,
};
