/* Copying a tree as cp -a does: what may replace what, and in which order.
 *
 * Files, directories, symbolic links, pipes and sockets are copied as they are, with their times of
 * access and modification to the nanosecond. Permissions lose the umask and the set-id bits. Hard
 * links are kept among the files of one command. Owners and extended attributes are not copied.
 *
 * Whatever cp -a refuses is refused: a file over a directory or the reverse, a file that may not be
 * written, a file onto itself, a directory into itself, and two operands with the same last name.
 * So are a device, a file over a symbolic link or a special file, and a tree with more than
 * TREE_DEPTH_MAX levels or 256 MiB of names, which must be copied in parts. */
#include "copy.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A server uses the upper bits of an inode's number to tell its file systems apart. */
#define INODE_BITS 0xffffffffffffU

/* Whether a file of this host's and one of the server's look like the same. No program can set the
 * time of the last change, so only the clone of a whole disk deceives this. */
static bool look_alike(const struct stat *a, const struct stat *b)
{
    return !((a->st_ino ^ b->st_ino) & INODE_BITS) && a->st_mode == b->st_mode &&
           is_same_time(a->st_ctim, b->st_ctim) && is_same_time(a->st_mtim, b->st_mtim);
}

/* Whether this source is the directory that the copy is filling, whose times move with it. */
static bool is_top(struct copy *copy, const struct stat *status)
{
    if (!copy->top || ((copy->top->status.st_ino ^ status->st_ino) & INODE_BITS))
        return false;
    struct file now;
    bool same =
        !copy->to->find(&copy->remote, copy->top, "", &now) && look_alike(&now.status, status);
    copy->to->release(&copy->remote, &now);
    return same;
}

static const char *objection(struct copy *copy, const struct source *from, const struct target *to)
{
    mode_t new = from->file.stream ? S_IFREG : from->file.status.st_mode;
    mode_t old = to->old.status.st_mode;
    if (!S_ISDIR(new) && !S_ISREG(new) && !S_ISLNK(new) && !S_ISFIFO(new) && !S_ISSOCK(new))
        return "devices are not copied";
    if (S_ISDIR(new) && is_top(copy, &from->file.status))
        return "a directory cannot be copied into itself";
    if (!to->exists)
        return NULL;
    if (look_alike(&from->file.status, &to->old.status) && remote_is_this_host(&copy->remote))
        return "they are the same file";
    if (S_ISDIR(new) != S_ISDIR(old))
        return S_ISDIR(new) ? "a directory cannot replace a file or a link"
                            : "only a directory can be copied over a directory";
    /* cp would write into these, or to wherever the link leads. */
    if (S_ISREG(new) && S_ISLNK(old))
        return "the target is a symbolic link, which is not followed (remove it first)";
    if ((S_ISREG(new) && !S_ISREG(old)) || S_ISCHR(old) || S_ISBLK(old))
        return "the target is a special file (remove it first)";
    return NULL;
}

/* NOLINTBEGIN(misc-no-recursion): to TREE_DEPTH_MAX */
static void copy_child(struct copy *copy, const struct source *parent, const struct target *above,
                       const char *name, int depth)
{
    struct remote *remote = &copy->remote;
    if (!is_plain_name(name)) {
        remote_fail(remote, -EINVAL, "take the server's unsafe name", name);
        return;
    }
    char *from_path = join_path(parent->path, name), *to_path = join_path(above->path, name);
    struct source from = {.path = from_path};
    int code =
        from_path && to_path ? copy->from->find(remote, &parent->file, name, &from.file) : -ENOMEM;
    if (code)
        remote_fail(remote, code, "find", from_path);
    else
        copy_entry(copy, &from, &(struct target){.path = to_path, .in = &above->old, .name = name},
                   depth);
    copy->from->release(remote, &from.file);
    free(from_path);
    free(to_path);
}

/* An old directory keeps its mode. So a new one gets its own at once, in case we fail, but for the
 * owner's rights. */
static void copy_directory(struct copy *copy, const struct source *from, struct target *to,
                           int depth)
{
    struct remote *remote = &copy->remote;
    if (!to->exists) {
        int made = copy->to->make(remote, to->in, to->name, mode_for(copy, from) | S_IRWXU, NULL);
        to->exists = made == -EEXIST; /* another copy has just made it */
        int code = made && !to->exists ? made : copy->to->find(remote, to->in, to->name, &to->old);
        if (code || !S_ISDIR(to->old.status.st_mode)) {
            remote_fail(remote, code ? code : -EEXIST, "make the directory", to->path);
            return;
        }
    }
    struct names names = {0};
    int code = depth > TREE_DEPTH_MAX ? -ELOOP : copy->from->list(remote, &from->file, &names);
    if (code)
        remote_fail(remote, code, "list", from->path);
    if (!depth)
        copy->top = &to->old;
    for (size_t i = 0; !code && i < names.count && !remote_is_over(remote); i++)
        copy_child(copy, from, to, names.at[i], depth + 1);
    if (!depth)
        copy->top = NULL;
    names_free(remote, &names);
    store_attributes(copy, from, to, &to->old, !to->exists);
}

static void copy_leaf(struct copy *copy, struct source *from, struct target *to)
{
    if (!link_to_earlier_copy(copy, from, to)) {
        bool has_contents = S_ISREG(from->file.status.st_mode) || from->file.stream;
        if (has_contents ? store_file(copy, from, to) : store_node(copy, from, to))
            return;
        note_copy(copy, from, to);
    }
    copy->remote.files++;
}

void copy_entry(struct copy *copy, struct source *from, struct target *to, int depth)
{
    struct remote *remote = &copy->remote;
    int code = copy->to->find(remote, to->in, to->name, &to->old);
    to->exists = !code;
    const char *why;
    if (code && code != -ENOENT)
        remote_fail(remote, code, "copy to", to->path);
    else if ((why = objection(copy, from, to)))
        remote_refuse_copy(remote, from->path, to->path, why);
    else if (S_ISDIR(from->file.status.st_mode))
        copy_directory(copy, from, to, depth);
    else
        copy_leaf(copy, from, to);
    copy->to->release(remote, &to->old);
    cleaner_disarm(copy);
}
/* NOLINTEND(misc-no-recursion) */
