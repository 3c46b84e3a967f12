/* 9p get and 9p put: what their paths mean, which is what they would mean to cp -a.
 *
 * With one path, the target is "." for get and "/" for put. A symbolic link is copied as a link,
 * even as an operand. put reads the contents of /dev/stdin, /dev/fd/N and a pipe that is an
 * operand, but gives up on a pipe that has no writer within 2 s. get writes into a target that is a
 * device, a pipe or such a descriptor.
 *
 * A path through a symbolic link on the server is refused, and so is a target of put that is one.
 * get takes a symbolic link only into a directory, and never makes the target itself a link. It
 * also refuses a name with a slash, so a server cannot make it write elsewhere. */
#include <errno.h>
#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "copy.h"

/* ---- Into a directory ---- */

/* The operand that has taken a name there. */
struct claim {
    char *name;
    struct stat status;
};

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct claim *)a)->name, ((const struct claim *)b)->name);
}

/* Whether to copy it. Directories merge, but one operand's file must not replace another's. */
static bool claim_name(struct copy *copy, void **claims, struct claim *claim,
                       const struct source *from, const char *path)
{
    claim->status = from->file.status;
    struct claim **first = tsearch(claim, claims, by_name);
    if (!first)
        return !remote_fail(&copy->remote, -ENOMEM, "copy", from->path);
    if (is_same_inode(&(*first)->status, &claim->status))
        return *first == claim;
    if (!S_ISDIR(claim->status.st_mode))
        remote_refuse_copy(&copy->remote, from->path, path, "an earlier path has the same name");
    return S_ISDIR(claim->status.st_mode);
}

static int find_source(struct copy *copy, struct source *from)
{
    int code = copy->from->find_path(&copy->remote, from->path, false, &from->file);
    return code ? remote_fail(&copy->remote, code, "find", from->path) : 0;
}

static void keep(void *claim)
{
    (void)claim;
}

static void copy_into(struct copy *copy, char *const *paths, int count, const char *target)
{
    struct claim *all = calloc((size_t)count, sizeof *all);
    void *claims = NULL;
    if (!all)
        remote_fail(&copy->remote, -ENOMEM, "copy into", target);
    copy->root_size = strlen(target);
    for (int i = 0; all && i < count && !remote_is_over(&copy->remote); i++) {
        struct source from = {.path = paths[i]};
        char *name = all[i].name = last_name(from.path);
        char *path = name ? join_path(target, name) : NULL;
        if (!path)
            remote_fail(&copy->remote, -ENOMEM, "copy", from.path);
        else if (!find_source(copy, &from) && claim_name(copy, &claims, &all[i], &from, path))
            copy_entry(copy, &from, &(struct target){.path = path, .in = &copy->root, .name = name},
                       0);
        copy->from->release(&copy->remote, &from.file);
        free(path);
    }
    tdestroy(claims, keep);
    for (int i = 0; all && i < count; i++)
        free(all[i].name);
    free(all);
}

/* ---- Under another name ---- */

/* What the shell has appended to, or has written already, stays. */
static int append_or_truncate(int fd)
{
    return (fcntl(fd, F_GETFL) & O_APPEND) || lseek(fd, 0, SEEK_CUR) ? O_APPEND : O_TRUNC;
}

/* A target such as /dev/null is written to, not replaced. */
static void pour(struct copy *copy, struct source *from, const char *target, mode_t type)
{
    struct remote *remote = &copy->remote;
    struct extent extent = {.size = (uint64_t)from->file.status.st_size};
    int flags = S_ISREG(type) ? append_or_truncate(descriptor_named(target)) : 0;
    int fd = open(target, flags | O_WRONLY | O_NOCTTY | O_CLOEXEC);
    if (fd < 0) {
        remote_fail(remote, -errno, "open", target);
        return;
    }
    int code = server_side.open(remote, &from->file, O_RDONLY);
    if (code)
        remote_fail(remote, code, "open", from->path);
    else
        remote->files += !download(remote, from->file.fid, fd, &extent, from->path);
    if (close(fd))
        remote_fail(remote, -errno, "write to", target);
}

static void copy_to_name(struct copy *copy, struct source *from, const char *target)
{
    char *name = last_name(target), *above = path_above(target);
    int code = name && above ? 0 : -ENOMEM;
    if (!code && !*name)
        code = -ENOENT;
    if (!code && must_be_directory(target) && !S_ISDIR(from->file.status.st_mode))
        code = -ENOTDIR;
    if (code ||
        (code = copy->to->find_path(&copy->remote, *above ? above : ".", true, &copy->root))) {
        remote_fail(&copy->remote, code, "copy to", target);
    } else {
        copy->root_size = strlen(above);
        copy_entry(copy, from, &(struct target){.path = target, .in = &copy->root, .name = name},
                   0);
    }
    free(name);
    free(above);
}

/* `old` is what the target leads to, if anything, and is no directory. */
static void copy_as(struct copy *copy, const char *path, const char *target, const struct file *old)
{
    struct source from = {.path = path};
    bool gets = copy->to == &local_side;
    mode_t type = old->status.st_mode;
    if (!find_source(copy, &from)) {
        mode_t mode = from.file.status.st_mode;
        /* The next get to this target would follow it, to wherever the server likes. */
        if (gets && S_ISLNK(mode))
            remote_refuse_copy(&copy->remote, path, target,
                               "it is a symbolic link, which is copied only into a directory");
        else if (old->stream && !S_ISREG(mode))
            remote_refuse_copy(&copy->remote, path, target, "only a file can be written there");
        else if (S_ISLNK(type))
            remote_refuse_copy(&copy->remote, path, target,
                               "the target is a symbolic link, which is not followed");
        else if (gets && S_ISREG(mode) && type && (!S_ISREG(type) || old->stream))
            pour(copy, &from, target, type);
        else
            copy_to_name(copy, &from, target);
    }
    copy->from->release(&copy->remote, &from.file);
}

static void copy_operands(struct copy *copy, char *const *paths, int count, const char *target)
{
    struct remote *remote = &copy->remote;
    struct file old;
    int code = copy->to->find_path(remote, target, true, &old);
    if (!code && S_ISDIR(old.status.st_mode)) {
        copy->root = old;
        copy_into(copy, paths, count, target);
    } else {
        copy->to->release(remote, &old);
        if (count > 1 || (code && code != -ENOENT))
            remote_fail(remote, code ? code : -ENOTDIR, "copy into", target);
        else
            copy_as(copy, *paths, target, &old);
    }
    copy->to->release(remote, &copy->root);
    forget_copies(copy);
}

static int run_copy(struct session *session, const struct side *from, const struct side *to,
                    const char *default_target)
{
    const struct args *args = session->args;
    int count = args->operand_count > 2 ? args->operand_count - 2 : 1;
    const char *target = args->operand_count > 2 ? args->operands[count + 1] : default_target;
    /* The umask must not keep us out of our own new directories. */
    struct copy copy = {.from = from, .to = to, .umask = umask(0)};
    /* The cleaner dials too. A standard wire takes no key, as remote_open will say. */
    int status = vbl_9p_is_standard(args->address) ? STATUS_OK : session_keep_key(session);
    if (status != STATUS_OK)
        return status;
    cleaner_start(&copy, session);
    status = remote_open(&copy.remote, session);
    if (status == STATUS_OK) {
        copy.remote.shows_progress = isatty(STDERR_FILENO);
        copy_operands(&copy, args->operands + 1, count, target);
        status = remote_close(&copy.remote);
    }
    cleaner_finish(&copy);
    return status;
}

int run_9p_get(struct session *session)
{
    return run_copy(session, &server_side, &local_side, ".");
}

int run_9p_put(struct session *session)
{
    return run_copy(session, &local_side, &server_side, "/");
}
