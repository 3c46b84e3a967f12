/* Where a descriptor is, and what a name means now.
 *
 * Linux keeps a name's fid for as long as any process uses the file, and never looks the name up
 * again meanwhile. So a file that is not open does that itself, each time that it is used. */
#include <linux/openat2.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "directory.h"

#define AS_PATH (O_PATH | O_NOFOLLOW | O_CLOEXEC)

/* ---- Descriptors ---- */

struct link vbl_9p_link_of(int fd)
{
    struct link link;
    (void)snprintf(link.path, sizeof link.path, DESCRIPTORS "%d", fd);
    return link;
}

int vbl_9p_reopen(const vbl_9p_directory *directory, int fd, int flags)
{
    return vbl_9p_result(openat(directory->descriptors,
                                vbl_9p_link_of(fd).path + strlen(DESCRIPTORS),
                                flags | O_CLOEXEC | O_NOCTTY));
}

/* The kernel builds this under its rename lock, so it is the truth of one moment. */
static int path_of(const vbl_9p_directory *directory, int fd, char *path)
{
    ssize_t length = readlinkat(directory->descriptors,
                                vbl_9p_link_of(fd).path + strlen(DESCRIPTORS), path, PATH_MAX);
    if (length < 0 || length == PATH_MAX)
        return length < 0 ? vbl_9p_failure() : -ENAMETOOLONG;
    path[length] = 0;
    return 0;
}

const char *vbl_9p_below(const char *top, const char *path)
{
    size_t length = strlen(top);
    while (length && top[length - 1] == '/')
        length--;
    if (strncmp(path, top, length) != 0 || (path[length] && path[length] != '/'))
        return NULL;
    return path + length + strspn(path + length, "/");
}

int vbl_9p_locate(const vbl_9p_directory *directory, int fd, char *path)
{
    char root[PATH_MAX];
    int code = path_of(directory, directory->root, root);
    if (code || (code = path_of(directory, fd, path)))
        return code;
    const char *rest = vbl_9p_below(root, path);
    if (!rest)
        return -ESTALE;
    memmove(path, rest, strlen(rest) + 1);
    return 0;
}

int vbl_9p_check_inside(const vbl_9p_directory *directory, const struct file *file)
{
    char path[PATH_MAX];
    return vbl_9p_is_root(directory, file) ? 0 : vbl_9p_locate(directory, file->path, path);
}

/* ---- Names ---- */

int vbl_9p_step(int from, const char *name)
{
    /* Without O_DIRECTORY, the kernel mounts nothing on an automount point. */
    int fd = vbl_9p_result(openat(from, name, AS_PATH | O_DIRECTORY));
    return fd == -ENOTDIR ? vbl_9p_result(openat(from, name, AS_PATH)) : fd;
}

static const char *last_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static int open_parent(const vbl_9p_directory *directory, const char *path)
{
    char names[PATH_MAX], *rest;
    (void)snprintf(names, sizeof names, "%.*s", (int)(last_name(path) - path), path);
    int fd = vbl_9p_result(fcntl(directory->root, F_DUPFD_CLOEXEC, 0));
    for (const char *name = strtok_r(names, "/", &rest); name && fd >= 0;
         name = strtok_r(NULL, "/", &rest)) {
        int from = fd;
        fd = vbl_9p_result(openat(from, name, AS_PATH | O_DIRECTORY));
        close(from);
    }
    return fd;
}

/* -ENOTDIR if a directory on the way is gone, and -ENOENT if the last name is. */
static int look_up(const vbl_9p_directory *directory, const char *path, mode_t type,
                   struct stat *status)
{
    struct open_how how = {.flags = AS_PATH | (S_ISDIR(type) ? O_DIRECTORY : 0),
                           .resolve = RESOLVE_NO_SYMLINKS};
    int fd = (int)syscall(SYS_openat2, directory->root, path, &how, sizeof how);
    if (fd < 0) { /* The slow way says which name failed, and works before Linux 5.6. */
        int parent = open_parent(directory, path);
        if (parent < 0)
            return parent == -ENOENT ? -ENOTDIR : parent;
        fd = vbl_9p_step(parent, last_name(path));
        close(parent);
    }
    int code = fd < 0 ? 0 : vbl_9p_result(fstat(fd, status));
    if (code)
        close(fd);
    return code ? code : fd;
}

/* A directory that has been renamed may be where a process works. So it goes on, with the files
 * that it still has, until another takes its name. */
static int check_without_name(const vbl_9p_directory *directory, const struct file *file,
                              const char *path, int why)
{
    char now[PATH_MAX];
    int code = vbl_9p_locate(directory, file->path, now);
    if (code || S_ISDIR(file->type) || why == -EACCES)
        return code;
    return why == -ENOTDIR && strcmp(last_name(now), last_name(path)) == 0 ? 0 : -ENOENT;
}

int vbl_9p_follow(const vbl_9p_directory *directory, struct file *file)
{
    char path[PATH_MAX];
    if (file->opened >= 0 || !vbl_9p_name_path(file, path) || !*path)
        return vbl_9p_check_inside(directory, file);
    struct stat status = {0};
    int fd = look_up(directory, path, file->type, &status);
    if (fd == -ENOENT || fd == -ENOTDIR || fd == -EACCES)
        return check_without_name(directory, file, path, fd);
    if (fd < 0)
        return fd;
    int code = (status.st_mode & S_IFMT) != file->type ? -ESTALE
               : vbl_9p_is_file(file, &status)         ? 0
                                                       : vbl_9p_file_set(file, &status, path, fd);
    close(fd);
    return code == -EBUSY ? vbl_9p_check_inside(directory, file) : code;
}

bool vbl_9p_has_its_name(const vbl_9p_directory *directory, const struct file *file)
{
    char path[PATH_MAX];
    if (!vbl_9p_name_path(file, path))
        return false;
    struct stat status = {0};
    int fd = look_up(directory, *path ? path : ".", file->type, &status);
    if (fd >= 0)
        close(fd);
    return fd >= 0 && vbl_9p_is_file(file, &status);
}

int vbl_9p_create_again(const vbl_9p_directory *directory, const struct file *file, int flags)
{
    char path[PATH_MAX];
    struct stat old;
    if (!S_ISREG(file->type) || !vbl_9p_name_path(file, path) || fstat(file->path, &old))
        return -ENOENT;
    int parent = open_parent(directory, path);
    if (parent < 0)
        return parent;
    int fd = vbl_9p_result(openat(parent, last_name(path), flags | O_CREAT | O_EXCL | O_CLOEXEC,
                                  old.st_mode & S_IRWXU));
    close(parent);
    return fd;
}
