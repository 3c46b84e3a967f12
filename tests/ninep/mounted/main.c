/* mounted random MOUNTED LOCAL SEED STEPS
 * mounted locks FILE SAME_FILE_ON_ANOTHER_MOUNT
 * mounted hold FILE      takes a lock, says "locked", and stays
 * mounted is-free FILE   fails while the file has a lock
 * mounted append FILE SAME_FILE_ON_ANOTHER_MOUNT   writes "one" and "two", with O_RDWR
 * mounted map FILE       makes its first byte an X through a mapping, with O_APPEND
 * mounted fill DIRECTORY COUNT */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "mounted.h"

#define HOLDS(condition)                                                                           \
    ((condition) ? (void)0 : die("line %d: not so: %s (%s)", __LINE__, #condition, strerror(errno)))

void die(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    exit(1);
}

static int open_file(const char *path)
{
    int fd = open(path, O_RDWR | O_CREAT, 0666);
    HOLDS(fd >= 0);
    return fd;
}

static bool lock(int fd, short type, off_t start, off_t length)
{
    struct flock range = {.l_type = type, .l_start = start, .l_len = length};
    bool got = fcntl(fd, F_SETLK, &range) == 0;
    HOLDS(got || errno == EAGAIN);
    return got;
}

/* To the kernel the two mounts are different files, so only the server can see a conflict. */
static void check_locks(const char *first, const char *second)
{
    int a = open_file(first), b = open_file(second);
    HOLDS(lock(a, F_WRLCK, 100, 100));
    HOLDS(lock(b, F_WRLCK, 0, 100));
    HOLDS(lock(b, F_WRLCK, 200, 0));
    HOLDS(!lock(b, F_WRLCK, 199, 1));
    HOLDS(!lock(b, F_RDLCK, 100, 1));
    HOLDS(!lock(a, F_RDLCK, 1000000, 1));

    struct flock range = {.l_type = F_WRLCK, .l_start = 150, .l_len = 1};
    HOLDS(fcntl(b, F_GETLK, &range) == 0);
    HOLDS(range.l_type == F_WRLCK && range.l_start == 100 && range.l_len == 100);

    HOLDS(lock(a, F_UNLCK, 140, 20));
    HOLDS(lock(b, F_RDLCK, 140, 20));
    HOLDS(lock(a, F_RDLCK, 140, 20));
    HOLDS(!lock(b, F_RDLCK, 139, 2));

    int again = open_file(first);
    HOLDS(lock(again, F_WRLCK, 100, 10));
    close(again); /* which ends all of this process's locks there */
    HOLDS(lock(b, F_WRLCK, 0, 0));
    close(b);

    b = open_file(second);
    HOLDS(flock(a, LOCK_EX | LOCK_NB) == 0);
    HOLDS(flock(b, LOCK_SH | LOCK_NB) < 0 && errno == EAGAIN);
    close(a);
    HOLDS(flock(b, LOCK_EX | LOCK_NB) == 0);
    close(b);
}

static void append(const char *first, const char *second)
{
    int a = open(first, O_RDWR | O_APPEND), b = open(second, O_RDWR | O_APPEND);
    HOLDS(write(a, "one\n", 4) == 4 && write(b, "two\n", 4) == 4 && !close(a) && !close(b));
}

static void change_through_a_mapping(const char *path)
{
    int fd = open(path, O_RDWR | O_APPEND);
    char *bytes = mmap(NULL, 1, PROT_WRITE, MAP_SHARED, fd, 0);
    HOLDS(bytes != MAP_FAILED);
    *bytes = 'X';
    HOLDS(!msync(bytes, 1, MS_SYNC));
}

static void fill(const char *path, int count)
{
    int directory = open(path, O_PATH);
    for (int i = 0; i < count; i++) {
        char name[64];
        snprintf(name, sizeof name, "%0*d", 1 + i % 40, i);
        HOLDS(mknodat(directory, name, S_IFREG | 0644, 0) == 0);
    }
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
    if (argc == 6 && strcmp(argv[1], "random") == 0) {
        compare_operations(argv[2], argv[3], (unsigned)number(argv[4]), number(argv[5]));
    } else if (argc == 4 && strcmp(argv[1], "locks") == 0) {
        check_locks(argv[2], argv[3]);
    } else if (argc == 4 && strcmp(argv[1], "append") == 0) {
        append(argv[2], argv[3]);
    } else if (argc == 3 && strcmp(argv[1], "map") == 0) {
        change_through_a_mapping(argv[2]);
    } else if (argc == 4 && strcmp(argv[1], "fill") == 0) {
        fill(argv[2], number(argv[3]));
    } else if (argc == 3 && strcmp(argv[1], "is-free") == 0) {
        return !lock(open_file(argv[2]), F_WRLCK, 0, 0);
    } else if (argc == 3 && strcmp(argv[1], "hold") == 0) {
        HOLDS(lock(open_file(argv[2]), F_WRLCK, 0, 0));
        puts("locked");
        fflush(stdout);
        pause();
    } else {
        die("usage: see the top of tests/ninep/mounted/main.c");
    }
    return 0;
}
