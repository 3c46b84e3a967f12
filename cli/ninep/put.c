/* 9p put. A file gets its name once it is whole, so a failure leaves the old one. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "remote.h"

struct source {
    const char *path;
    int parent;
    const char *name; /* in the parent */
    struct stat status;
};

static void put(struct remote *remote, const struct source *from, uint32_t parent, const char *name,
                int depth);

static uint32_t mode_for(const struct remote *remote, const struct source *from)
{
    return from->status.st_mode & ACCESSPERMS & ~remote->umask;
}

/* Not every tree keeps these. */
static void copy_attributes(struct remote *remote, const struct source *from, uint32_t fid)
{
    struct vbl_9p_attr attr = {
        .valid = VBL_9P_SET_MODE | VBL_9P_SET_MTIME | VBL_9P_SET_MTIME_GIVEN,
        .mode = mode_for(remote, from),
        .mtime = {(uint64_t)from->status.st_mtim.tv_sec, (uint64_t)from->status.st_mtim.tv_nsec}};
    (void)remote_call(remote, REQUEST(SETATTR, .fid = fid, .attr = attr), NULL);
}

/* Renames the file, or removes it after a failure, which `code` may be. By a fid that is not open,
 * because diod 1.0.24 has no renameat, and dies of renaming an open one. */
static void put_in_place(struct remote *remote, const struct source *from, int code,
                         uint32_t parent, const char *temporary, const char *name)
{
    uint32_t fid = vbl_9p_new_fid(remote->client);
    int lost = remote_call(
        remote, REQUEST(WALK, .fid = parent, .fid2 = fid, .count = 1, .names = {temporary}), NULL);
    const struct vbl_9p_message *rename = REQUEST(RENAME, .fid = fid, .fid2 = parent, .name = name);
    if (!code && (code = lost ? lost : remote_call(remote, rename, NULL)))
        remote_fail(remote, code, "store", from->path);
    if (!lost)
        remote_call(remote, code ? REQUEST(REMOVE, .fid = fid) : REQUEST(CLUNK, .fid = fid), NULL);
    remote->files += !code;
}

/* For a file in a directory that takes no new ones. `why` is that directory's refusal. */
static void overwrite(struct remote *remote, const struct source *from, int fd, uint32_t parent,
                      const char *name, int why)
{
    uint32_t fid, flags = VBL_9P_O_WRONLY | VBL_9P_O_TRUNC;
    struct vbl_9p_attr attr;
    if ((why != -EACCES && why != -EOPNOTSUPP) || remote_find(remote, parent, name, &fid, &attr)) {
        remote_fail(remote, why, "store", from->path);
        return;
    }
    int code = S_ISREG(attr.mode)
                   ? remote_call(remote, REQUEST(OPEN, .fid = fid, .flags = flags), NULL)
                   : why;
    bool sent = !code && !upload(remote, fd, fid, from->path);
    int closed = remote_clunk(remote, fid);
    if (code || (sent && closed))
        remote_fail(remote, code ? code : closed, "store", from->path);
    remote->files += sent && !closed;
}

static void put_file(struct remote *remote, const struct source *from, int fd, uint32_t parent,
                     const char *name)
{
    char temporary[32];
    make_temporary_name(temporary);
    uint32_t fid, flags = VBL_9P_O_WRONLY | VBL_9P_O_CREAT | VBL_9P_O_EXCL;
    int code = remote_walk(remote, parent, "", &fid);
    if (!code && (code = remote_call(remote,
                                     REQUEST(CREATE, .fid = fid, .name = temporary, .flags = flags,
                                             .mode = 0600, .gid = getegid()),
                                     NULL)))
        remote_clunk(remote, fid);
    if (code) {
        overwrite(remote, from, fd, parent, name, code);
        return;
    }
    if (!(code = upload(remote, fd, fid, from->path)))
        copy_attributes(remote, from, fid);
    int closed = remote_clunk(remote, fid);
    if (!code && closed)
        code = remote_fail(remote, closed, "store", from->path);
    put_in_place(remote, from, code, parent, temporary, name);
}

static void put_link(struct remote *remote, const struct source *from, uint32_t parent,
                     const char *name)
{
    char temporary[32], target[PATH_MAX + 1] = "";
    make_temporary_name(temporary);
    int code = readlinkat(from->parent, from->name, target, PATH_MAX) < 0 ? -errno : 0;
    const struct vbl_9p_message *make =
        REQUEST(SYMLINK, .fid = parent, .name = temporary, .text = target, .gid = getegid());
    if (code || (code = remote_call(remote, make, NULL)))
        remote_fail(remote, code, "copy the link", from->path);
    else
        put_in_place(remote, from, 0, parent, temporary, name);
}

/* All at once, so that a copy into the directory itself does not feed on its own files. */
static int read_names(struct remote *remote, int fd, struct names *names)
{
    struct dirent **entries;
    int count = scandirat(fd, ".", &entries, NULL, alphasort), code = 0;
    if (count < 0)
        return -errno;
    for (int i = 0; i < count; i++) {
        code = code ? code : names_add(remote, names, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return code;
}

/* NOLINTBEGIN(misc-no-recursion): to TREE_DEPTH_MAX */
static void put_contents(struct remote *remote, const struct source *from, int fd,
                         const struct names *names, uint32_t directory, int depth)
{
    for (size_t i = 0; i < names->count && !remote_is_over(remote); i++) {
        char *path = join_path(from->path, names->at[i]);
        struct source child = {.path = path, .parent = fd, .name = names->at[i]};
        if (!path || fstatat(fd, child.name, &child.status, AT_SYMLINK_NOFOLLOW))
            remote_fail(remote, -errno, "read", path);
        else
            put(remote, &child, directory, child.name, depth + 1);
        free(path);
    }
}

/* With an empty name, the contents go into the parent itself. */
static void put_directory(struct remote *remote, const struct source *from, int fd, uint32_t parent,
                          const char *name, int depth)
{
    struct names names = {0};
    struct vbl_9p_attr attr;
    uint32_t fid;
    int code = depth > TREE_DEPTH_MAX ? -ELOOP : read_names(remote, fd, &names);
    int made = code || !*name ? -EEXIST
                              : remote_call(remote,
                                            REQUEST(MKDIR, .fid = parent, .name = name,
                                                    .mode = 0700, .gid = getegid()),
                                            NULL);
    if (code) {
        remote_fail(remote, code, "list", from->path);
    } else if ((code = remote_find(remote, parent, name, &fid, &attr))) {
        remote_fail(remote, made ? made : code, "make a directory for", from->path);
    } else {
        if (S_ISDIR(attr.mode))
            put_contents(remote, from, fd, &names, fid, depth);
        else
            remote_fail(remote, -EEXIST, "make a directory for", from->path);
        if (!made)
            copy_attributes(remote, from, fid);
        remote_clunk(remote, fid);
    }
    names_free(remote, &names);
}

static void put(struct remote *remote, const struct source *from, uint32_t parent, const char *name,
                int depth)
{
    mode_t mode = from->status.st_mode;
    if (S_ISLNK(mode)) {
        put_link(remote, from, parent, name);
        return;
    }
    /* A pipe that is named, such as /dev/stdin, is meant to be read. */
    if (!S_ISDIR(mode) && !S_ISREG(mode) && (depth || !S_ISFIFO(mode))) {
        remote_fail(remote, -EOPNOTSUPP, "copy the special file", from->path);
        return;
    }
    int fd = openat(from->parent, from->name, O_RDONLY | O_CLOEXEC | (depth ? O_NOFOLLOW : 0));
    if (fd < 0) {
        remote_fail(remote, -errno, "open", from->path);
        return;
    }
    if (S_ISDIR(mode))
        put_directory(remote, from, fd, parent, name, depth);
    else
        put_file(remote, from, fd, parent, name);
    close(fd);
}
/* NOLINTEND(misc-no-recursion) */

/* The target is a new name, or a file to replace. */
static void put_as(struct remote *remote, const struct source *from, const char *target)
{
    char *name = last_name(target), *above = path_above(target);
    uint32_t parent;
    int code = name && above ? 0 : -ENOMEM;
    if (!code && (!*name || (!S_ISDIR(from->status.st_mode) && target[strlen(target) - 1] == '/')))
        code = -ENOTDIR;
    if (code || (code = remote_walk(remote, VBL_9P_ROOT, above, &parent))) {
        remote_fail(remote, code, "copy to", target);
    } else {
        put(remote, from, parent, name, 0);
        remote_clunk(remote, parent);
    }
    free(name);
    free(above);
}

int run_9p_put(struct session *session)
{
    const struct args *args = session->args;
    int end = args->operand_count - (args->operand_count > 2);
    const char *target = args->operand_count > 2 ? args->operands[end] : "/";
    struct remote remote;
    int status = remote_open(&remote, session);
    if (status != STATUS_OK)
        return status;
    remote.shows_progress = isatty(STDERR_FILENO);

    uint32_t directory = VBL_9P_NONE;
    struct vbl_9p_attr attr;
    int code = remote_find(&remote, VBL_9P_ROOT, target, &directory, &attr);
    bool into = !code && S_ISDIR(attr.mode),
         possible = into || (end == 2 && (!code || code == -ENOENT));
    if (!possible)
        remote_fail(&remote, code ? code : -ENOTDIR, "copy into", target);
    for (int i = 1; i < end && possible && !remote_is_over(&remote); i++) {
        const char *path = args->operands[i];
        struct source from = {.path = path, .parent = AT_FDCWD, .name = path};
        char *name = last_name(path);
        if (!name || stat(path, &from.status))
            remote_fail(&remote, -errno, "read", path);
        else if (into)
            put(&remote, &from, directory, name, 0);
        else
            put_as(&remote, &from, target);
        free(name);
    }
    return remote_close(&remote);
}
