#include "reach.h"

#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MAX_INTERPRETERS 4

static bool is_program(const char *path)
{
    struct stat file;
    return !stat(path, &file) && S_ISREG(file.st_mode) && !access(path, X_OK);
}

static bool find(const char *name, char path[PATH_MAX])
{
    const char *folders = getenv("PATH");
    snprintf(path, PATH_MAX, "%s", name);
    for (const char *at = folders ? folders : "/bin:/usr/bin"; !strchr(name, '/'); at++) {
        int length = (int)strcspn(at, ":");
        snprintf(path, PATH_MAX, "%.*s%s%s", length, at, length ? "/" : "", name);
        at += length;
        if (is_program(path) || !*at)
            break;
    }
    return is_program(path);
}

/* The loader ignores LD_PRELOAD in a program that gains privileges. */
static bool gains_privileges(const char *path)
{
    struct stat file;
    return !stat(path, &file) && (((file.st_mode & S_ISUID) && file.st_uid != getuid()) ||
                                  ((file.st_mode & S_ISGID) && file.st_gid != getgid()) ||
                                  (getuid() && getxattr(path, "security.capability", NULL, 0) > 0));
}

static const char *judge_elf(int fd, const ElfW(Ehdr) * head)
{
    if (head->e_ident[EI_CLASS] != ELFCLASS64)
        return "a 32-bit program";
    bool has_loader = false;
    ElfW(Phdr) part;
    for (size_t i = 0; i < head->e_phnum &&
                       pread(fd, &part, sizeof part, (off_t)(head->e_phoff + i * sizeof part)) > 0;
         i++) {
        char notes[512];
        ssize_t size =
            part.p_type == PT_NOTE ? pread(fd, notes, sizeof notes, (off_t)part.p_offset) : 0;
        if (size > 0 && memmem(notes, (size_t)size, "\4\0\0\0Go\0", 8))
            return "a Go program";
        has_loader |= part.p_type == PT_INTERP;
    }
    return has_loader ? NULL : "statically linked";
}

const char *out_of_reach(const char *name)
{
    char path[PATH_MAX];
    if (!find(name, path))
        return NULL;
    for (int depth = 0; depth <= MAX_INTERPRETERS; depth++) {
        union {
            ElfW(Ehdr) head;
            char text[257];
        } start = {.text = ""};
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        bool is_elf = read(fd, start.text, sizeof start.text - 1) >= (ssize_t)sizeof start.head &&
                      !memcmp(start.text, ELFMAG, SELFMAG);
        const char *verdict = is_elf ? judge_elf(fd, &start.head) : NULL;
        if (fd >= 0)
            close(fd);
        if (verdict || sscanf(start.text, "#!%255s", path) != 1)
            return verdict ? verdict : gains_privileges(path) ? "set-uid or privileged" : NULL;
    }
    return NULL;
}
