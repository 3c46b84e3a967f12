#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "process.h"
#include "ps.h"
#include "report.h"

#define TARGET "/memfd:" VBL_PS_NAME " (deleted)"
#define MAX_TABLES 8        /* of one process: each copy of the library has one */
#define MAX_ROWS (1U << 17) /* of one table */
#define MAX_ENTRIES (1 << 20)
#define ROWS_AT_ONCE 64

static FILE *open_in_proc(int pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "re");
}

/* A process in a container knows itself by the last of its numbers. */
static unsigned long own_pid(int pid)
{
    char line[256];
    unsigned long own = (unsigned long)pid;
    FILE *status = open_in_proc(pid, "status");
    while (status && fgets(line, sizeof line, status))
        if (!strncmp(line, "NSpid:\t", 7))
            own = strtoul(strrchr(line, '\t'), NULL, 10);
    if (status)
        fclose(status);
    return own;
}

static bool is_table(int folder, const char *name)
{
    char target[sizeof TARGET];
    return readlinkat(folder, name, target, sizeof target) == sizeof target - 1 &&
           !memcmp(target, TARGET, sizeof target - 1);
}

/* The process may put a device or a pipe there at any time, so nothing is opened unseen. */
static int open_table(int folder, const char *name, int mode)
{
    char path[32];
    struct stat file;
    int seen = openat(folder, name, O_PATH | O_CLOEXEC), fd = -1;
    if (seen < 0)
        return -1;
    snprintf(path, sizeof path, "/proc/self/fd/%d", seen);
    if (is_table(AT_FDCWD, path) && !fstat(seen, &file) && S_ISREG(file.st_mode))
        fd = open(path, mode | O_CLOEXEC | O_NONBLOCK);
    close(seen);
    return fd;
}

int tables_each(int pid, int mode, void (*visit)(void *context, int pid, int fd), void *context)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *fds = opendir(path);
    if (!fds)
        return -errno;
    int count = 0, tries = 0;
    for (const struct dirent *each; tries < MAX_TABLES && (each = readdir(fds));) {
        if (!is_table(dirfd(fds), each->d_name))
            continue;
        struct vbl_ps_head head;
        int fd = open_table(dirfd(fds), each->d_name, mode);
        tries++;
        if (fd < 0)
            continue;
        if (fcntl(fd, F_GET_SEALS) > 0 && pread(fd, &head, sizeof head, 0) == sizeof head &&
            head.version == VBL_PS_VERSION && head.pid == own_pid(pid)) {
            visit(context, pid, fd);
            count++;
        }
        close(fd);
    }
    closedir(fds);
    return count;
}

static void describe_process(struct entry *entry)
{
    char path[32];
    struct stat network = {0};
    FILE *name = open_in_proc(entry->pid, "comm");
    if (name) {
        size_t size = fread(entry->program, 1, sizeof entry->program, name);
        entry->program[size ? size - 1 : 0] = 0;
        fclose(name);
    }
    snprintf(path, sizeof path, "/proc/%d/ns/net", entry->pid);
    stat(path, &network);
    entry->network = network.st_ino;
}

#define END_TEXT(field) ((field)[sizeof(field) - 1] = 0)

static void add(struct sample *sample, struct entry *entry)
{
    struct vbl_ps_row *row = &entry->row;
    if (row->state == VBL_PS_FREE || row->state >= VBL_PS_STATES)
        return;
    END_TEXT(row->local), END_TEXT(row->remote), END_TEXT(row->peer_node);
    END_TEXT(row->why_not[0]), END_TEXT(row->why_not[1]);
    if (sample->count == sample->room && sample->room < MAX_ENTRIES) {
        size_t room = MAX(2 * sample->room, 64);
        struct entry *entries = reallocarray(sample->entries, room, sizeof *entries);
        sample->entries = entries ? entries : sample->entries;
        sample->room = entries ? room : sample->room;
    }
    if (sample->count < sample->room)
        sample->entries[sample->count++] = *entry;
    else
        sample->is_cut_short = true;
}

static void read_table(void *sample, int pid, int fd)
{
    struct entry entry = {.pid = pid};
    struct vbl_ps_head head = {0};
    struct vbl_ps_row rows[ROWS_AT_ONCE];
    describe_process(&entry);
    (void)!pread(fd, &head, sizeof head, 0);
    for (size_t at = 0; at < MIN(head.rows, MAX_ROWS); at += ROWS_AT_ONCE) {
        ssize_t size = pread(fd, rows, sizeof rows, (off_t)(sizeof head + at * sizeof *rows));
        for (ssize_t i = 0; i < size / (ssize_t)sizeof *rows; i++) {
            entry.row = rows[i];
            add(sample, &entry);
        }
    }
}

int entry_compare(const void *one, const void *other)
{
    const struct entry *a = one, *b = other;
    if (a->pid != b->pid)
        return a->pid < b->pid ? -1 : 1;
    if (a->row.opened_at != b->row.opened_at)
        return a->row.opened_at < b->row.opened_at ? -1 : 1;
    return (a->row.number > b->row.number) - (a->row.number < b->row.number);
}

int sample_take(struct sample *sample)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return fail("cannot read /proc: %s", strerror(errno));
    sample->count = 0;
    sample->is_cut_short = false;
    for (const struct dirent *each; (each = readdir(processes));) {
        int pid = (int)strtol(each->d_name, NULL, 10);
        if (pid > 0)
            tables_each(pid, O_RDONLY, read_table, sample);
    }
    closedir(processes);
    sample->at = now_ns();
    if (sample->count)
        qsort(sample->entries, sample->count, sizeof *sample->entries, entry_compare);
    return STATUS_OK;
}
