/* Byte-range locks. Each owner of locks on a file has an open file description of its own, so the
 * kernel keeps the ranges, and they conflict with local programs' too. An owner may come through
 * several fids, and lasts until it unlocks everything or the last of them goes. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "directory.h"

#define HOLDS_MAX 1024 /* for each client */

struct owner {
    LIST_ENTRY(owner) node;
    uint64_t client;
    dev_t device;
    ino_t inode;
    uint32_t process;
    char host[256];
    int fd, holds;
};

/* A fid's share in an owner. */
struct hold {
    struct hold *next;
    struct owner *owner;
};

static const short types[] = {
    [VBL_9P_READ_LOCK] = F_RDLCK, [VBL_9P_WRITE_LOCK] = F_WRLCK, [VBL_9P_UNLOCK] = F_UNLCK};

static struct flock range_of(const struct vbl_9p_lock *lock)
{
    bool endless = lock->length > (uint64_t)INT64_MAX - lock->start;
    return (struct flock){.l_type = types[lock->type],
                          .l_start = (off_t)lock->start,
                          .l_len = endless ? 0 : (off_t)lock->length};
}

static struct owners *owners_of(const struct vbl_9p_call *call)
{
    vbl_9p_directory *directory = call->tree;
    return &directory->owners[call->client % COUNT(directory->owners)];
}

/* Also counts the client's holds. */
static struct owner *find_owner(const struct vbl_9p_call *call, const struct file *file,
                                const struct vbl_9p_lock *lock, int *holds)
{
    struct owner *found = NULL;
    *holds = 0;
    for (struct owner *owner = LIST_FIRST(&owners_of(call)->list); owner;
         owner = LIST_NEXT(owner, node)) {
        if (owner->client != call->client)
            continue;
        *holds += owner->holds;
        if (owner->inode == file->inode && owner->device == file->device &&
            owner->process == lock->process &&
            strncmp(owner->host, lock->host, sizeof owner->host - 1) == 0)
            found = owner;
    }
    return found;
}

static struct owner *add_owner(const struct vbl_9p_call *call, const struct file *file,
                               const struct vbl_9p_lock *lock)
{
    struct owner *owner = malloc(sizeof *owner);
    if (!owner)
        return NULL;
    /* For both kinds of lock if possible, since the owner's next fid may be open for the other. The
     * last resort is for a file whose mode no longer lets it be opened. */
    int fd = call->read_only ? -1 : vbl_9p_reopen(call->tree, file->opened, O_RDWR | O_NONBLOCK);
    if (fd < 0)
        fd = vbl_9p_reopen(call->tree, file->opened, file->access | O_NONBLOCK);
    if (fd == -EACCES)
        fd = fcntl(file->opened, F_DUPFD_CLOEXEC, 0);
    if (fd < 0) {
        free(owner);
        return NULL;
    }
    *owner = (struct owner){.client = call->client,
                            .device = file->device,
                            .inode = file->inode,
                            .process = lock->process,
                            .fd = fd};
    (void)snprintf(owner->host, sizeof owner->host, "%s", lock->host);
    LIST_INSERT_HEAD(&owners_of(call)->list, owner, node);
    return owner;
}

static struct hold **find_hold(struct file *file, const struct owner *owner)
{
    struct hold **at = &file->holds;
    while (*at && (*at)->owner != owner)
        at = &(*at)->next;
    return at;
}

static void drop_hold(struct hold **at)
{
    struct hold *hold = *at;
    *at = hold->next;
    if (!--hold->owner->holds) {
        LIST_REMOVE(hold->owner, node);
        close(hold->owner->fd);
        free(hold->owner);
    }
    free(hold);
}

static int set_lock(const struct vbl_9p_call *call, struct file *file,
                    const struct vbl_9p_lock *lock)
{
    int holds;
    struct owner *owner = find_owner(call, file, lock, &holds);
    struct hold **at = find_hold(file, owner);
    struct flock range = range_of(lock);
    bool unlocks = lock->type == VBL_9P_UNLOCK, fresh = !*at && !unlocks;
    if (fresh) {
        struct hold *hold = holds < HOLDS_MAX ? malloc(sizeof *hold) : NULL;
        if (!hold || (!owner && !(owner = add_owner(call, file, lock)))) {
            free(hold);
            return -ENOLCK;
        }
        *hold = (struct hold){.owner = owner};
        *at = hold;
        owner->holds++;
    }
    int code = owner ? vbl_9p_result(fcntl(owner->fd, F_OFD_SETLK, &range)) : 0;
    if (owner && *at && (code ? fresh : unlocks && !range.l_start && !range.l_len))
        drop_hold(at);
    return code == -EACCES ? -EAGAIN : code;
}

int vbl_9p_directory_lock(struct vbl_9p_call *call, void *handle, const struct vbl_9p_lock *lock)
{
    struct file *file = handle;
    /* Linux sends flock(2) this way too, which needs no write access. A read-only export must not
     * let its clients shut others out, though. */
    if (lock->type == VBL_9P_WRITE_LOCK && call->read_only)
        return -EROFS;
    pthread_mutex_lock(&owners_of(call)->lock);
    int code = set_lock(call, file, lock);
    pthread_mutex_unlock(&owners_of(call)->lock);
    return code;
}

int vbl_9p_directory_getlock(struct vbl_9p_call *call, void *handle, struct vbl_9p_lock *lock)
{
    const struct file *file = handle;
    struct flock range = range_of(lock);
    /* Linux asks with this type whatever its program asked about, so any lock is in the way. */
    if (range.l_type == F_UNLCK)
        range.l_type = F_WRLCK;
    int holds;
    pthread_mutex_lock(&owners_of(call)->lock);
    const struct owner *owner = find_owner(call, file, lock, &holds);
    int code = vbl_9p_result(fcntl(owner ? owner->fd : file->opened, F_OFD_GETLK, &range));
    pthread_mutex_unlock(&owners_of(call)->lock);
    if (range.l_type == F_UNLCK)
        lock->type = VBL_9P_UNLOCK;
    else
        *lock = (struct vbl_9p_lock){.type = range.l_type == F_RDLCK ? VBL_9P_READ_LOCK
                                                                     : VBL_9P_WRITE_LOCK,
                                     .start = (uint64_t)range.l_start,
                                     .length = (uint64_t)range.l_len};
    return code;
}

void vbl_9p_directory_unlock(const struct vbl_9p_call *call, struct file *file)
{
    if (!file->holds)
        return;
    pthread_mutex_lock(&owners_of(call)->lock);
    while (file->holds)
        drop_hold(&file->holds);
    pthread_mutex_unlock(&owners_of(call)->lock);
}
