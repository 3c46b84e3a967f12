/* This host's side of a copy. Every step below an operand is one name from an open directory, and
 * follows no link, so nothing that the server says can lead out. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "copy.h"

#define DESCRIPTORS "/proc/self/fd/"
#define WRITER_MS 2000

static int result(long value)
{
    return value < 0 ? -errno : 0;
}

int descriptor_named(const char *path)
{
    static const char *const standard[] = {"/dev/stdin", "/dev/stdout", "/dev/stderr"};
    static const char *const folders[] = {"/dev/fd/", DESCRIPTORS};
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (strcmp(path, standard[fd]) == 0)
            return fd;
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        size_t size = strlen(folders[i]);
        char *end;
        long fd = strncmp(path, folders[i], size) == 0 ? strtol(path + size, &end, 10) : -1;
        if (fd >= 0 && end > path + size && !*end)
            return (int)fd;
    }
    return -1;
}

static bool names_descriptor(const char *path)
{
    return descriptor_named(path) >= 0;
}

/* Takes the result of a call that opens. */
static int hold(struct file *file, int fd)
{
    file->fd = fd;
    file->held = fd >= 0;
    return result(file->held ? fstat(fd, &file->status) : fd);
}

static int look_up(int parent, const char *name, bool follow, struct file *file)
{
    *file = (struct file){.parent = parent, .name = name};
    int code = result(fstatat(parent, name, &file->status, follow ? 0 : AT_SYMLINK_NOFOLLOW));
    if (code || !S_ISDIR(file->status.st_mode))
        return code;
    int flags = O_PATH | O_DIRECTORY | O_CLOEXEC | (follow ? 0 : O_NOFOLLOW);
    if ((code = hold(file, openat(parent, name, flags))))
        return code;
    /* The directory may be the server's own, seen through a mount, where Linux adds 2 to this. */
    struct statfs system;
    if (!fstatfs(file->fd, &system) && system.f_type == V9FS_MAGIC)
        file->status.st_ino -= 2;
    return 0;
}

static int find_path(struct remote *remote, const char *path, bool is_target, struct file *file)
{
    (void)remote;
    int code = look_up(AT_FDCWD, path, is_target || names_descriptor(path), file);
    mode_t mode = file->status.st_mode;
    file->stream = !code && !S_ISDIR(mode) && (S_ISFIFO(mode) || names_descriptor(path));
    return code;
}

static int find(struct remote *remote, const struct file *in, const char *name, struct file *file)
{
    (void)remote;
    return look_up(in->fd, *name ? name : ".", false, file);
}

static int release(struct remote *remote, struct file *file)
{
    (void)remote;
    bool held = file->held;
    file->held = file->opened = false;
    return held ? result(close(file->fd)) : 0;
}

static int list(struct remote *remote, const struct file *directory, struct names *names)
{
    struct dirent **entries;
    int count = scandirat(directory->fd, ".", &entries, NULL, alphasort), code = result(count);
    for (int i = 0; i < count; i++) {
        code = code ? code : names_add(remote, names, entries[i]->d_name);
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
    return code;
}

static int read_link(struct remote *remote, const struct file *file, char text[PATH_MAX])
{
    (void)remote;
    ssize_t size = readlinkat(file->parent, file->name, text, PATH_MAX - 1);
    text[size < 0 ? 0 : size] = 0;
    return result(size);
}

/* A pattern on the command line may match a pipe that nobody will ever write to. tee(2) tells that
 * from a silent writer, and takes nothing. */
static int await_writer(int fd)
{
    int scratch[2], ready = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, WRITER_MS);
    if (ready || pipe2(scratch, O_CLOEXEC))
        return ready > 0 ? 0 : -errno;
    ssize_t waiting = tee(fd, scratch[1], 1, SPLICE_F_NONBLOCK);
    close(scratch[0]);
    close(scratch[1]);
    return waiting ? 0 : -EPIPE;
}

static int open_file(struct remote *remote, struct file *file, int flags)
{
    (void)remote;
    flags |= O_NOCTTY | O_CLOEXEC | (file->stream ? 0 : O_NOFOLLOW);
    /* Only a pipe: on a file, this flag would make a lease an error. */
    bool is_pipe = S_ISFIFO(file->status.st_mode);
    int code = hold(file, openat(file->parent, file->name, flags | (is_pipe ? O_NONBLOCK : 0)));
    file->opened = !code;
    if (code || !is_pipe)
        return code;
    code = names_descriptor(file->name) ? 0 : await_writer(file->fd);
    return code ? code : result(fcntl(file->fd, F_SETFL, 0));
}

static int create(struct remote *remote, const struct file *in, const char *name, struct file *file)
{
    (void)remote;
    *file = (struct file){.parent = in->fd, .name = name};
    if (!name && access(DESCRIPTORS, X_OK))
        return -EOPNOTSUPP;
    int flags = O_WRONLY | O_CLOEXEC | (name ? O_CREAT | O_EXCL : O_TMPFILE);
    int code = hold(file, openat(in->fd, name ? name : ".", flags, 0600));
    file->opened = !code;
    return code;
}

static int lock(struct remote *remote, const struct file *file, int flags)
{
    (void)remote;
    struct flock whole = {.l_type = flags == O_WRONLY ? F_WRLCK : F_RDLCK};
    return result(fcntl(file->fd, F_OFD_SETLK, &whole));
}

static int sync_file(struct remote *remote, const struct file *file)
{
    (void)remote;
    return result(fsync(file->fd));
}

static int resize(struct remote *remote, const struct file *file, uint64_t size)
{
    (void)remote;
    return result(ftruncate(file->fd, (off_t)size));
}

/* The mode comes last, since it may shut us out of a directory. */
static int set_attributes(struct remote *remote, const struct file *file, const struct stat *status,
                          mode_t mode)
{
    (void)remote;
    struct timespec times[] = {status->st_atim, status->st_mtim};
    int code =
        result(file->opened ? futimens(file->fd, times)
               : file->held ? utimensat(file->fd, ".", times, 0)
                            : utimensat(file->parent, file->name, times, AT_SYMLINK_NOFOLLOW));
    if (mode && file->opened)
        (void)fchmod(file->fd, mode & ALLPERMS);
    else if (mode && file->held)
        (void)fchmodat(file->fd, ".", mode & ALLPERMS, 0);
    return code;
}

static int make(struct remote *remote, const struct file *in, const char *name, mode_t mode,
                const char *text)
{
    (void)remote;
    return result(S_ISDIR(mode)   ? mkdirat(in->fd, name, mode & ALLPERMS)
                  : S_ISLNK(mode) ? symlinkat(text, in->fd, name)
                                  : mknodat(in->fd, name, mode, 0));
}

static int link_file(struct remote *remote, const struct file *file, const struct file *in,
                     const char *name)
{
    (void)remote;
    if (file->name)
        return result(linkat(file->parent, file->name, in->fd, name, 0));
    char path[32];
    snprintf(path, sizeof path, DESCRIPTORS "%d", file->fd);
    return result(linkat(AT_FDCWD, path, in->fd, name, AT_SYMLINK_FOLLOW));
}

static int rename_file(struct remote *remote, const struct file *file, const struct file *in,
                       const char *name)
{
    (void)remote;
    return result(renameat(file->parent, file->name, in->fd, name));
}

static int remove_file(struct remote *remote, struct file *file)
{
    (void)remote;
    return result(unlinkat(file->parent, file->name, 0));
}

const struct side local_side = {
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
