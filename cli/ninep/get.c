/* 9p get. Every step below the target is one checked name from an open directory, and follows no
 * link, so nothing that the server says can lead out. A file gets its name once it is whole. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "remote.h"

struct source {
    const char *path;
    uint32_t fid;
    struct vbl_9p_attr attr;
};

static void get(struct remote *remote, const struct source *from, int parent, const char *name,
                int depth);

static void copy_attributes(const struct remote *remote, const struct source *from, int fd)
{
    const struct vbl_9p_time *time = &from->attr.mtime;
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT},
                               {(time_t)time->seconds, (long)(time->nanoseconds % 1000000000)}};
    /* Not every file system keeps these. */
    (void)fchmod(fd, from->attr.mode & ACCESSPERMS & ~remote->umask);
    (void)futimens(fd, times);
}

static void put_in_place(struct remote *remote, const struct source *from, int parent,
                         const char *temporary, const char *name)
{
    if (renameat(parent, temporary, parent, name) == 0) {
        remote->files++;
        return;
    }
    remote_fail(remote, -errno, "store", from->path);
    unlinkat(parent, temporary, 0);
}

static int open_source(struct remote *remote, const struct source *from)
{
    int code = remote_call(remote, REQUEST(OPEN, .fid = from->fid, .flags = VBL_9P_O_RDONLY), NULL);
    return code ? remote_fail(remote, code, "open", from->path) : 0;
}

static void get_file(struct remote *remote, const struct source *from, int parent, const char *name)
{
    char temporary[32];
    make_temporary_name(temporary);
    if (open_source(remote, from))
        return;
    int fd = openat(parent, temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) {
        remote_fail(remote, -errno, "store", from->path);
        return;
    }
    int code = download(remote, from->fid, from->attr.size, fd, from->path);
    copy_attributes(remote, from, fd);
    if (close(fd) && !code)
        code = remote_fail(remote, -errno, "store", from->path);
    if (code)
        unlinkat(parent, temporary, 0);
    else
        put_in_place(remote, from, parent, temporary, name);
}

static void get_link(struct remote *remote, const struct source *from, int parent, const char *name)
{
    struct vbl_9p_message reply;
    char temporary[32];
    make_temporary_name(temporary);
    int code = remote_call(remote, REQUEST(READLINK, .fid = from->fid), &reply);
    if (code || symlinkat(reply.text, parent, temporary))
        remote_fail(remote, code ? code : -errno, "copy the link", from->path);
    else
        put_in_place(remote, from, parent, temporary, name);
}

/* NOLINTBEGIN(misc-no-recursion): to TREE_DEPTH_MAX */
static void get_contents(struct remote *remote, const struct source *from, int directory, int depth)
{
    struct names names = {0};
    int code = depth > TREE_DEPTH_MAX ? -ELOOP : remote_list(remote, from->fid, &names);
    if (code)
        remote_fail(remote, code, "list", from->path);
    for (size_t i = 0; !code && i < names.count && !remote_is_over(remote); i++) {
        const char *name = names.at[i];
        char *path = join_path(from->path, name);
        struct source child = {.path = path};
        int error = path ? 0 : -ENOMEM;
        if (!is_plain_name(name)) {
            remote_fail(remote, -EINVAL, "take the server's unsafe name", name);
        } else if (error ||
                   (error = remote_find(remote, from->fid, name, &child.fid, &child.attr))) {
            remote_fail(remote, error, "find", path);
        } else {
            get(remote, &child, directory, name, depth + 1);
            remote_clunk(remote, child.fid);
        }
        free(path);
    }
    names_free(remote, &names);
}

static void get_directory(struct remote *remote, const struct source *from, int parent,
                          const char *name, int depth)
{
    bool made = mkdirat(parent, name, 0700) == 0;
    int fd = made || errno == EEXIST
                 ? openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)
                 : -1;
    if (fd < 0) {
        remote_fail(remote, -errno, "make a directory for", from->path);
        return;
    }
    get_contents(remote, from, fd, depth);
    if (made)
        copy_attributes(remote, from, fd);
    close(fd);
}

static void get(struct remote *remote, const struct source *from, int parent, const char *name,
                int depth)
{
    if (S_ISDIR(from->attr.mode))
        get_directory(remote, from, parent, name, depth);
    else if (S_ISREG(from->attr.mode))
        get_file(remote, from, parent, name);
    else if (S_ISLNK(from->attr.mode))
        get_link(remote, from, parent, name);
    else
        remote_fail(remote, -EOPNOTSUPP, "copy the special file", from->path);
}
/* NOLINTEND(misc-no-recursion) */

static bool names_descriptor(const char *path)
{
    return strcmp(path, "/dev/stdout") == 0 || strcmp(path, "/dev/stderr") == 0 ||
           strncmp(path, "/dev/fd/", strlen("/dev/fd/")) == 0;
}

/* A target such as /dev/null is written to, not replaced. */
static bool pour(struct remote *remote, const struct source *from, const char *target)
{
    struct stat status;
    if (!S_ISREG(from->attr.mode) || stat(target, &status) ||
        (S_ISREG(status.st_mode) && !names_descriptor(target)))
        return false;
    int fd =
        open(target, O_WRONLY | O_NOCTTY | O_CLOEXEC | (S_ISREG(status.st_mode) ? O_APPEND : 0));
    if (fd < 0)
        remote_fail(remote, -errno, "open", target);
    else if (!open_source(remote, from))
        remote->files += !download(remote, from->fid, from->attr.size, fd, from->path);
    if (fd >= 0)
        close(fd);
    return true;
}

/* The target is a new name, or a file to replace. */
static void get_as(struct remote *remote, const struct source *from, const char *target)
{
    if (!S_ISDIR(from->attr.mode) && *target && target[strlen(target) - 1] == '/') {
        remote_fail(remote, -ENOTDIR, "copy into", target);
        return;
    }
    /* The next get to this target would follow it, to wherever the server likes. */
    if (S_ISLNK(from->attr.mode)) {
        remote->status = fail("%s is a symbolic link, which is copied only into a directory",
                              escaped(from->path));
        return;
    }
    if (pour(remote, from, target))
        return;
    char *name = last_name(target), *above = path_above(target);
    int parent = name && above ? open(*above ? above : ".", O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    if (parent < 0) {
        remote_fail(remote, -errno, "copy to", target);
    } else {
        get(remote, from, parent, name, 0);
        close(parent);
    }
    free(name);
    free(above);
}

static void get_operand(struct remote *remote, const char *path, int directory, const char *target)
{
    struct source from = {.path = path};
    char *name = last_name(path);
    int code = name ? remote_find(remote, VBL_9P_ROOT, path, &from.fid, &from.attr) : -ENOMEM;
    if (code)
        remote_fail(remote, code, "find", path);
    else if (directory < 0)
        get_as(remote, &from, target);
    else if (*name)
        get(remote, &from, directory, name, 0);
    else
        get_contents(remote, &from, directory, 0);
    if (!code)
        remote_clunk(remote, from.fid);
    free(name);
}

int run_9p_get(struct session *session)
{
    const struct args *args = session->args;
    int end = args->operand_count - (args->operand_count > 2);
    const char *target = args->operand_count > 2 ? args->operands[end] : ".";
    int directory = open(target, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0 && end > 2)
        return fail("cannot copy several paths into %s: %s", target, strerror(errno));
    struct remote remote;
    int status = remote_open(&remote, session);
    if (status == STATUS_OK) {
        remote.shows_progress = isatty(STDERR_FILENO);
        for (int i = 1; i < end; i++)
            get_operand(&remote, args->operands[i], directory, target);
        status = remote_close(&remote);
    }
    if (directory >= 0)
        close(directory);
    return status;
}
