/* Hard links: where the first copy of each file with several names has gone. */
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "copy.h"

/* More than the inode, whose number may be used again, or twice by a server with several disks. */
struct identity {
    uint64_t device, inode, type, size, seconds, nanoseconds;
};

struct first_copy {
    struct identity source, made;
    char path[]; /* from the root */
};

static struct identity identity_of(const struct stat *status)
{
    return (struct identity){status->st_dev,
                             status->st_ino,
                             status->st_mode & S_IFMT,
                             (uint64_t)status->st_size,
                             (uint64_t)status->st_mtim.tv_sec,
                             (uint64_t)status->st_mtim.tv_nsec};
}

static int by_identity(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct identity));
}

static bool has_other_names(const struct source *from)
{
    return from->file.status.st_nlink > 1 && !from->file.stream;
}

static struct first_copy **look_up(struct copy *copy, const struct source *from)
{
    struct identity source = identity_of(&from->file.status);
    return has_other_names(from) ? tfind(&source, &copy->links, by_identity) : NULL;
}

/* One name at a time, as the server may have put a link in the way since. Cuts `path` up. */
static int descend(struct copy *copy, char *path, struct file *in, struct file *file)
{
    int code = copy->to->find(&copy->remote, &copy->root, "", file);
    for (char *name, *rest; !code && (name = strtok_r(path, "/", &rest)); path = NULL) {
        copy->to->release(&copy->remote, in);
        *in = *file;
        *file = (struct file){0};
        code =
            S_ISDIR(in->status.st_mode) ? copy->to->find(&copy->remote, in, name, file) : -ENOENT;
    }
    return code;
}

bool link_to_earlier_copy(struct copy *copy, const struct source *from, const struct target *to)
{
    struct first_copy **first = look_up(copy, from);
    if (!first)
        return false;
    struct file in = {0}, file = {0};
    char *path = strdup((*first)->path);
    int code = path ? descend(copy, path, &in, &file) : -ENOMEM;
    struct identity found = identity_of(&file.status);
    /* It is no error if a later operand has replaced that copy. */
    if (code && code != -ENOENT)
        remote_fail(&copy->remote, code, "make the hard link", to->path);
    bool linked = !code && !by_identity(&found, &(*first)->made) && !store_link(copy, &file, to);
    copy->to->release(&copy->remote, &file);
    copy->to->release(&copy->remote, &in);
    free(path);
    return linked;
}

static int remember(struct copy *copy, const struct source *from, const struct file *made,
                    const char *path)
{
    size_t size = sizeof(struct first_copy) + strlen(path) + 1;
    int code = names_reserve(&copy->remote, size);
    struct first_copy *first = code ? NULL : malloc(size);
    if (!first)
        return code ? code : -ENOMEM;
    first->source = identity_of(&from->file.status);
    first->made = identity_of(&made->status);
    memcpy(first->path, path, strlen(path) + 1);
    struct first_copy **place = tsearch(first, &copy->links, by_identity);
    if (!place || *place != first)
        free(place ? *place : first);
    if (place)
        *place = first;
    return place ? 0 : -ENOMEM;
}

void note_copy(struct copy *copy, const struct source *from, const struct target *to)
{
    if (!has_other_names(from))
        return;
    struct file made;
    int code = copy->to->find(&copy->remote, to->in, to->name, &made);
    if (code || (code = remember(copy, from, &made, to->path + copy->root_size)))
        remote_fail(&copy->remote, code, "keep the hard links of", from->path);
    copy->to->release(&copy->remote, &made);
}

void forget_copies(struct copy *copy)
{
    tdestroy(copy->links, free);
}
