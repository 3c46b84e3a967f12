/* Each step is run once on each side from the same random state, and describes all that it saw. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "mounted.h"

#define SLOTS 4
#define MOST_BYTES 150000 /* more than the default msize */
#define PICK(...) (((const int[]){__VA_ARGS__})[below(sizeof((int[]){__VA_ARGS__}) / sizeof(int))])

static struct side {
    int root, fds[SLOTS];
    char story[4096];
} sides[2], *side;

static uint64_t state;
static char bytes[MOST_BYTES];
static int successes;

static unsigned below(size_t limit)
{
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)((state >> 33) % limit);
}

__attribute__((format(printf, 1, 2))) static void tell(const char *format, ...)
{
    size_t used = strlen(side->story);
    va_list values;
    va_start(values, format);
    vsnprintf(side->story + used, sizeof side->story - used, format, values);
    va_end(values);
}

static long outcome(const char *call, long result)
{
    tell(" %s: %s", call, result < 0 ? strerror(errno) : "done");
    successes += result >= 0;
    return result;
}

static const char *any_path(void)
{
    static const char *const paths[] = {"a", "b", "c", "d", "e", "d/a", "d/b", "d/e", "e/a", "e/d"};
    const char *path = paths[below(sizeof paths / sizeof *paths)];
    tell(" %s", path);
    return path;
}

static int *any_slot(void)
{
    unsigned slot = below(SLOTS);
    tell(" #%u", slot);
    return &side->fds[slot];
}

static size_t any_size(void)
{
    return below((size_t)PICK(10, 5000, 20000, MOST_BYTES));
}

static void tell_bytes(long size)
{
    uint32_t sum = 0;
    for (long i = 0; i < size; i++)
        sum = sum * 31 + (uint8_t)bytes[i];
    tell(" %ld bytes %08x", size, sum);
}

static void tell_status(const struct stat *s)
{
    tell(" mode %o, %lu links, owner %u:%u, device %lx, size %ld, time %ld", s->st_mode,
         (unsigned long)s->st_nlink, s->st_uid, s->st_gid, (unsigned long)s->st_rdev,
         S_ISDIR(s->st_mode) ? 0 : (long)s->st_size,
         s->st_mtim.tv_sec < 1000000 ? s->st_mtim.tv_sec * 1000000000L + s->st_mtim.tv_nsec : -1);
}

/* ---- Steps ---- */

static void step_open(void)
{
    int *fd = any_slot();
    const char *path = any_path();
    int flags = PICK(O_RDWR, O_RDWR, O_RDWR, O_RDONLY, O_WRONLY, O_WRONLY | O_APPEND);
    flags |= PICK(0, O_CREAT, O_CREAT, O_CREAT | O_EXCL);
    flags |= flags & O_ACCMODE ? PICK(0, 0, O_TRUNC) : 0;
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))
        return;
    int opened = (int)outcome("open", open(path, flags, 0600 + below(0200)));
    if (opened >= 0 && *fd >= 0)
        outcome("close", close(*fd));
    *fd = opened >= 0 ? opened : *fd;
}

static void step_write(void)
{
    int fd = *any_slot();
    size_t size = any_size(), offset = any_size();
    unsigned salt = below(256);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (char)(i * salt + (i >> 8));
    tell(" %ld", outcome("pwrite", pwrite(fd, bytes, size, (off_t)offset)));
}

static void step_read(void)
{
    int fd = *any_slot();
    size_t size = 1 + any_size();
    tell_bytes(outcome("pread", pread(fd, bytes, size, (off_t)any_size())));
}

static void step_descriptor(void)
{
    int fd = *any_slot();
    struct stat status;
    unsigned choice = below(4);
    if (choice == 0)
        outcome("ftruncate", ftruncate(fd, (off_t)any_size()));
    else if (choice == 1)
        outcome("fchmod", fchmod(fd, 0700 + below(0100)));
    else if (choice == 2)
        outcome("fsync", fsync(fd));
    if (outcome("fstat", fstat(fd, &status)) == 0)
        tell_status(&status);
}

static void step_attributes(void)
{
    const char *path = any_path();
    struct timespec time = {below(1000000), 0}; /* Linux's client rounds to seconds */
    struct stat status;
    unsigned choice = below(5), id = below(3);
    if (choice == 0)
        outcome("chmod", chmod(path, 0700 + below(0100)));
    else if (choice == 1)
        outcome("lchown", lchown(path, id, id + 7));
    else if (choice == 2)
        outcome("utimensat",
                utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW));
    else if (choice == 3)
        outcome("truncate", truncate(path, (off_t)any_size()));
    if (outcome("lstat", lstat(path, &status)) == 0)
        tell_status(&status);
}

static void step_make(void)
{
    const char *path = any_path();
    unsigned choice = below(8);
    if (choice < 4 && strchr("de", path[strlen(path) - 1]))
        outcome("mkdir", mkdir(path, 0700 + below(0100)));
    else if (choice == 4)
        outcome("symlink", symlink(any_path(), path));
    else if (choice == 5)
        outcome("mknod",
                mknod(path, (mode_t)PICK(S_IFIFO, S_IFCHR, S_IFSOCK) | 0640, makedev(1, 3)));
    else
        outcome("link", link(any_path(), path));
    tell_bytes(outcome("readlink", readlink(path, bytes, sizeof bytes)));
}

static void step_remove(void)
{
    const char *path = any_path();
    if (below(3))
        outcome("unlink", unlink(path));
    else
        outcome("rmdir", rmdir(path));
}

static void step_rename(void)
{
    const char *from = any_path();
    outcome("rename", rename(from, any_path()));
}

static void step_list(void)
{
    struct dirent **entries;
    long count =
        outcome("scandir", scandir(below(2) ? "." : any_path(), &entries, NULL, alphasort));
    for (long i = 0; i < count; i++) {
        tell(" %s(%d)", entries[i]->d_name, entries[i]->d_type);
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
}

static void step_xattr(void)
{
    const char *path = any_path(), *name = below(2) ? "user.one" : "user.two";
    size_t size = below((size_t)PICK(1, 50, 20000));
    memset(bytes, (int)below(256), size);
    /* On the wire, to replace with nothing is to remove. */
    int flags = PICK(0, 0, XATTR_CREATE, size ? XATTR_REPLACE : 0);
    if (below(4))
        outcome("setxattr", setxattr(path, name, bytes, size, flags));
    else
        outcome("removexattr", removexattr(path, name));
    tell_bytes(outcome("getxattr", getxattr(path, name, bytes, sizeof bytes)));
    tell(" %ld", outcome("listxattr", listxattr(path, bytes, sizeof bytes)));
}

void compare_operations(const char *mounted, const char *local, unsigned seed, int steps)
{
    static void (*const all[])(void) = {step_open,  step_open,   step_open,       step_write,
                                        step_write, step_read,   step_read,       step_make,
                                        step_make,  step_remove, step_remove,     step_rename,
                                        step_list,  step_xattr,  step_attributes, step_descriptor};
    for (int i = 0; i < 2; i++) {
        memset(sides[i].fds, -1, sizeof sides[i].fds);
        sides[i].root = open(i ? local : mounted, O_PATH | O_DIRECTORY);
    }
    state = seed;
    for (int step = 0; step < steps; step++) {
        uint64_t before = state;
        for (side = sides; side < sides + 2; side++) {
            state = before;
            *side->story = 0;
            if (fchdir(side->root))
                die("cannot enter a directory: %s", strerror(errno));
            all[below(sizeof all / sizeof *all)]();
        }
        if (strcmp(sides[0].story, sides[1].story) != 0)
            die("seed %u, step %d: mounted:%s; local:%s", seed, step, sides[0].story,
                sides[1].story);
    }
    if (successes < steps / 2)
        die("only %d calls of %d steps succeeded", successes / 2, steps);
}
