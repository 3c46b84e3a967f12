/* Making one target. A file gets its name once it is whole, so a failure leaves the old one.
 *
 * Until then it has no name at all where that is possible. Elsewhere it has a temporary one that
 * follows from the target's, and is locked. So if even the cleaner cannot remove it, the next
 * copy to that target finds it, and can tell it from the file of a copy that is still running.
 *
 * Temporary names start with ".verbline-". put always needs one, and so does get on a file system
 * such as NFS. A file that replaces another is synced first. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "copy.h"

struct temporary {
    char name[TEMPORARY_SIZE]; /* "" while it has none */
    struct file file;
};

mode_t mode_for(const struct copy *copy, const struct source *from)
{
    mode_t mode = from->file.status.st_mode;
    return mode & (S_IFMT | S_ISVTX | ACCESSPERMS) & ~copy->umask;
}

int store_attributes(struct copy *copy, const struct source *from, const struct target *to,
                     const struct file *file, bool with_mode)
{
    int code = copy->to->set_attributes(&copy->remote, file, &from->file.status,
                                        with_mode ? mode_for(copy, from) : 0);
    return code ? remote_fail(&copy->remote, code, "set the times of", to->path) : 0;
}

/* ---- Temporary names ---- */

static void choose_name(struct copy *copy, const struct target *to, struct temporary *temporary,
                        bool is_unique)
{
    uint64_t hash = is_unique ? now_ns() ^ (uint64_t)getpid() << 40 : 0xcbf29ce484222325U;
    for (const char *at = to->name; *at; at++)
        hash = (hash ^ (unsigned char)*at) * 0x100000001b3U; /* FNV-1a */
    snprintf(temporary->name, sizeof temporary->name, ".verbline-%016llx",
             (unsigned long long)hash);
    cleaner_arm(copy, to, temporary->name, is_unique);
}

/* Finds a name anew, provided that it is still this file's. */
static int find_again(struct copy *copy, const struct file *in, const char *name,
                      const struct file *file, struct file *again)
{
    int code = copy->to->find(&copy->remote, in, name, again);
    return !code && file->opened && !is_same_inode(&file->status, &again->status) ? -ENOENT : code;
}

/* A copy that ended just before its rename may have made the file read-only. */
static int lock_abandoned(struct copy *copy, struct file *file)
{
    int flags = file->status.st_mode & S_IWUSR ? O_WRONLY : O_RDONLY;
    int code = S_ISREG(file->status.st_mode) ? copy->to->open(&copy->remote, file, flags) : -EEXIST;
    return code ? code : copy->to->lock(&copy->remote, file, flags);
}

int remove_abandoned(struct copy *copy, const struct file *in, const char *name, bool is_unique)
{
    const struct side *side = copy->to;
    struct remote *remote = &copy->remote;
    struct file left, again = {0};
    int code = side->find(remote, in, name, &left);
    if (!code && !is_unique)
        code = lock_abandoned(copy, &left);
    if (!code && !(code = find_again(copy, in, name, &left, &again)))
        code = side->remove(remote, &again);
    side->release(remote, &again);
    side->release(remote, &left);
    return code;
}

/* A file that is open already has no name, and is linked. Any other is created. */
static int try_name(struct copy *copy, const struct target *to, struct temporary *temporary)
{
    const struct side *side = copy->to;
    struct remote *remote = &copy->remote;
    struct file *file = &temporary->file;
    if (file->opened) {
        (void)side->lock(remote, file, O_WRONLY);
        return side->link(remote, file, to->in, temporary->name);
    }
    int code = side->create(remote, to->in, temporary->name, file);
    if (!code && side->lock(remote, file, O_WRONLY) == -EAGAIN)
        code = -EEXIST; /* another copy took it for abandoned, and is removing it */
    if (code)
        side->release(remote, file);
    return code;
}

static int take_name(struct copy *copy, const struct target *to, struct temporary *temporary)
{
    choose_name(copy, to, temporary, false);
    int code = try_name(copy, to, temporary);
    if (code == -EEXIST && !remove_abandoned(copy, to->in, temporary->name, false))
        code = try_name(copy, to, temporary);
    if (code == -EEXIST) {
        choose_name(copy, to, temporary, true);
        code = try_name(copy, to, temporary);
    }
    if (code)
        *temporary->name = 0;
    return code;
}

void say_left(const char *target, const char *name)
{
    char *above = path_above(target), *path = above ? join_path(above, name) : NULL;
    fail("could not remove the unfinished %s", escaped(path ? path : name));
    free(path);
    free(above);
}

/* Gives it the target's name, or removes it after a failure, which `code` may be. */
static int settle(struct copy *copy, const struct target *to, struct temporary *temporary, int code)
{
    const struct side *side = copy->to;
    struct remote *remote = &copy->remote;
    struct file named;
    int missing = find_again(copy, to->in, temporary->name, &temporary->file, &named);
    if (!code && (code = missing ? missing : side->rename(remote, &named, to->in, to->name)))
        remote_fail(remote, code, "store", to->path);
    if (code && (missing || side->remove(remote, &named)) && !remote_is_cut_off(remote))
        say_left(to->path, temporary->name);
    side->release(remote, &named);
    return code;
}

/* ---- Files ---- */

static int fill(struct copy *copy, const struct source *from, const struct target *to,
                const struct file *file)
{
    struct remote *remote = &copy->remote;
    const struct stat *status = &from->file.status;
    struct extent extent = {.size = (uint64_t)status->st_size,
                            .sparse = S_ISREG(status->st_mode) &&
                                      status->st_blocks < status->st_size / 512};
    int code = copy->to == &local_side
                   ? download(remote, from->file.fid, file->fd, &extent, from->path)
                   : upload(remote, from->file.fd, file->fid, &extent, from->path);
    if (!code && extent.written < extent.size &&
        (code = copy->to->resize(remote, file, extent.size)))
        remote_fail(remote, code, "store", to->path);
    return code;
}

/* In a directory that takes no new files, only an empty file can be written with nothing to lose.
 * The files of a synthetic tree are usually such. `why` is the directory's refusal.
 *
 * Such a file is written in place. It is emptied again after an error or a signal, but not if the
 * command is killed or loses its connection. */
static int fill_in_place(struct copy *copy, const struct source *from, struct target *to, int why)
{
    const struct side *side = copy->to;
    struct remote *remote = &copy->remote;
    if (!to->exists || (why != -EACCES && why != -EPERM && why != -EOPNOTSUPP))
        return remote_fail(remote, why, "store", to->path);
    if (to->old.status.st_size)
        return remote_refuse(remote, "replace", to->path,
                             "its directory takes no new file, and an overwrite that failed would "
                             "destroy it (make the directory writable, or empty the file)");
    int code = side->open(remote, &to->old, O_WRONLY | O_TRUNC);
    if (code)
        return remote_fail(remote, code, "store", to->path);
    if ((code = fill(copy, from, to, &to->old)))
        (void)side->resize(remote, &to->old, 0);
    else /* only the file's owner may */
        (void)side->set_attributes(remote, &to->old, &from->file.status, 0);
    int closed = side->release(remote, &to->old);
    return code || !closed ? code : remote_fail(remote, closed, "store", to->path);
}

/* A rename would go past the old file's own protection. */
static int check_writable(struct copy *copy, struct target *to)
{
    int code = to->exists ? copy->to->open(&copy->remote, &to->old, O_WRONLY) : 0;
    copy->to->release(&copy->remote, &to->old);
    return code == -EACCES || code == -EPERM ? remote_fail(&copy->remote, code, "replace", to->path)
                                             : 0;
}

/* Some file systems report a failed write only at a sync or a close, and the close comes too late
 * for the old file, because it ends the lock. */
static int make_durable(struct copy *copy, const struct target *to, const struct file *file)
{
    int code = to->exists ? copy->to->sync(&copy->remote, file) : 0;
    return code == -EOPNOTSUPP || code == -EINVAL ? 0 : code;
}

static int finish_file(struct copy *copy, const struct source *from, const struct target *to,
                       struct temporary *temporary)
{
    struct remote *remote = &copy->remote;
    const struct file *file = &temporary->file;
    int code = fill(copy, from, to, file);
    if (code)
        return code;
    store_attributes(copy, from, to, file, true);
    if (!(code = make_durable(copy, to, file)) && !*temporary->name &&
        (code = copy->to->link(remote, file, to->in, to->name)) == -EEXIST)
        code = take_name(copy, to, temporary);
    return code ? remote_fail(remote, code, "store", to->path) : 0;
}

int store_file(struct copy *copy, struct source *from, struct target *to)
{
    const struct side *side = copy->to;
    struct remote *remote = &copy->remote;
    int code = copy->from->open(remote, &from->file, O_RDONLY);
    if (code)
        return code == -EPIPE && from->file.stream
                   ? remote_refuse(remote, "read", from->path, "nothing writes to this pipe")
                   : remote_fail(remote, code, "open", from->path);
    struct temporary temporary = {0};
    if (side->create(remote, to->in, NULL, &temporary.file) &&
        (code = take_name(copy, to, &temporary)))
        return fill_in_place(copy, from, to, code);
    if (!(code = check_writable(copy, to)))
        code = finish_file(copy, from, to, &temporary);
    if (*temporary.name)
        code = settle(copy, to, &temporary, code);
    int closed = side->release(remote, &temporary.file);
    return code || !closed ? code : remote_fail(remote, closed, "store", to->path);
}

/* ---- Names that are made in one step ---- */

/* They need a temporary name only to replace something. */
static const char *first_name(struct copy *copy, const struct target *to,
                              struct temporary *temporary)
{
    if (!to->exists)
        return to->name;
    choose_name(copy, to, temporary, true);
    return temporary->name;
}

int store_node(struct copy *copy, const struct source *from, const struct target *to)
{
    struct remote *remote = &copy->remote;
    struct temporary temporary = {0};
    struct file made = {0};
    char text[PATH_MAX] = "";
    bool is_link = S_ISLNK(from->file.status.st_mode);
    int code = is_link ? copy->from->read_link(remote, &from->file, text) : 0;
    if (code)
        return remote_fail(remote, code, "read the link", from->path);
    const char *name = first_name(copy, to, &temporary);
    if ((code = copy->to->make(remote, to->in, name, mode_for(copy, from), text)))
        return remote_fail(remote, code, "make", to->path);
    if ((code = copy->to->find(remote, to->in, name, &made)))
        remote_fail(remote, code, "make", to->path);
    else
        store_attributes(copy, from, to, &made, !is_link);
    copy->to->release(remote, &made);
    return to->exists ? settle(copy, to, &temporary, code) : code;
}

int store_link(struct copy *copy, const struct file *file, const struct target *to)
{
    /* A rename between two names of one file would keep both. */
    if (to->exists && is_same_inode(&file->status, &to->old.status))
        return 0;
    struct temporary temporary = {0};
    int code = copy->to->link(&copy->remote, file, to->in, first_name(copy, to, &temporary));
    if (code)
        return remote_fail(&copy->remote, code, "make the hard link", to->path);
    return to->exists ? settle(copy, to, &temporary, 0) : 0;
}
