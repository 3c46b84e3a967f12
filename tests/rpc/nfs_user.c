/* Uses a mounted file system as any program would.
 *
 *   nfs_user write|read|remove FOLDER EMPTY_FILES SIZE...    files named for their sizes
 *   nfs_user sweep FOLDER LEAST MOST                         one WRITE and READ of each size */
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "pattern.h"

#define MUST(condition, name) ((condition) ? (void)0 : err(1, "%s: not so: %s", name, #condition))
#define EMPTY_NAME "an-empty-file-whose-name-is-long-enough-to-fill-a-listing-"

static size_t number(const char *text)
{
    return strtoul(text, NULL, 10);
}

static void write_file(const char *name, size_t size)
{
    char *bytes = pattern(size, size);
    int fd = open(name, O_WRONLY | O_CREAT | O_EXCL, 0644);
    MUST(fd >= 0 && write(fd, bytes, size) == (ssize_t)size && close(fd) == 0, name);
    free(bytes);
}

static void read_file(const char *name, size_t size)
{
    char *wanted = pattern(size, size), *got = malloc(size + 1);
    int fd = open(name, O_RDONLY);
    MUST(fd >= 0 && got && read(fd, got, size + 1) == (ssize_t)size && close(fd) == 0, name);
    MUST(memcmp(got, wanted, size) == 0, name);
    free(wanted);
    free(got);
}

static void remove_file(const char *name, size_t size)
{
    (void)size;
    MUST(unlink(name) == 0, name);
}

static int is_visible(const struct dirent *entry)
{
    return *entry->d_name != '.';
}

static void each_file(void (*visit)(const char *name, size_t size), size_t empty, char **sizes)
{
    for (size_t i = 0; i < empty; i++) {
        char name[sizeof EMPTY_NAME + 20];
        snprintf(name, sizeof name, EMPTY_NAME "%zu", i);
        visit(name, 0);
    }
    for (; *sizes; sizes++)
        visit(*sizes, number(*sizes));
}

static struct dirent **listing;
static int listed;

static int by_name(const void *name, const void *entry)
{
    return strcmp(name, (*(struct dirent *const *)entry)->d_name);
}

static void find_in_listing(const char *name, size_t size)
{
    (void)size;
    MUST(bsearch(name, listing, (size_t)listed, sizeof(struct dirent *), by_name), name);
}

/* Without the page cache, each call has just the size that was asked for. */
static void sweep(size_t least, size_t most)
{
    static _Alignas(4096) char page[8192];
    int fd = open("sweep", O_RDWR | O_CREAT | O_DIRECT, 0644);
    MUST(fd >= 0 && most < sizeof page, "sweep");
    for (size_t size = least; size <= most; size++) {
        char *sent = pattern(size, size);
        memcpy(page, sent, size);
        MUST(pwrite(fd, page, size, 0) == (ssize_t)size, "sweep");
        memset(page, 0, sizeof page);
        MUST(pread(fd, page, size, 0) == (ssize_t)size, "sweep");
        MUST(memcmp(page, sent, size) == 0 && !page[size], "sweep");
        free(sent);
    }
}

int main(int argc, char **argv)
{
    if (argc < 5)
        return 2;
    MUST(chdir(argv[2]) == 0, argv[2]);
    size_t empty = number(argv[3]);
    if (strcmp(argv[1], "sweep") == 0) {
        sweep(number(argv[3]), number(argv[4]));
    } else if (strcmp(argv[1], "write") == 0) {
        MUST(mkdir("new", 0755) == 0 && chdir("new") == 0, "new");
        each_file(write_file, empty, argv + 4);
        MUST(chdir("..") == 0 && rename("new", "files") == 0, "new");
    } else {
        bool removes = strcmp(argv[1], "remove") == 0;
        MUST(chdir("files") == 0, "files");
        listed = scandir(".", &listing, is_visible, alphasort);
        MUST(listed == (int)empty + argc - 4, "files");
        each_file(find_in_listing, empty, argv + 4);
        each_file(removes ? remove_file : read_file, empty, argv + 4);
        MUST(!removes || (chdir("..") == 0 && rmdir("files") == 0), "files");
    }
    return 0;
}
