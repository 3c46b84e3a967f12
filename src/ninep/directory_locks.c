/* Byte-range locks. Each owner of locks on a file has an open file description of its own, so its
 * locks conflict with other owners' and with local programs'. An owner may come through several
 * fids, and lasts until it has no lock left or the last of them goes.
 *
 * Linux's client sends flock(2) as a lock on every byte, owned by the calling process. So `flock
 * -u` in another process does not unlock, but closing the file does. It retries a blocked lock
 * every 30 s, and its F_GETLK reports any other host's lock in the range. */
#include <stdio.h>
#include <unistd.h>

#include "directory.h"

/* For each client. */
#define HOLDS_MAX 1024
#define RANGES_MAX 16384

#define ENDLESS ((uint64_t)INT64_MAX + 1)

struct range {
    uint64_t start, end;
    uint8_t type;
};

/* In order. The kernel has them too, but does not say which description holds what. */
struct ranges {
    struct range *at;
    size_t count;
};

struct owner {
    struct vbl_list node;
    const struct known_inode *inode;
    uint32_t process;
    char host[256];
    int fd;
    struct ranges ranges;
    struct vbl_list holds;
};

/* A fid's share in an owner. */
struct hold {
    struct vbl_list of_file, of_owner;
    struct owner *owner;
};

static const short types[] = {
    [VBL_9P_READ_LOCK] = F_RDLCK, [VBL_9P_WRITE_LOCK] = F_WRLCK, [VBL_9P_UNLOCK] = F_UNLCK};

/* ---- Ranges ---- */

static struct range range_of(const struct vbl_9p_lock *lock)
{
    bool endless = !lock->length || lock->length > ENDLESS - lock->start;
    return (struct range){lock->start, endless ? ENDLESS : lock->start + lock->length, lock->type};
}

static struct flock flock_of(struct range range)
{
    return (struct flock){.l_type = types[range.type],
                          .l_start = (off_t)range.start,
                          .l_len = range.end == ENDLESS ? 0 : (off_t)(range.end - range.start)};
}

static int apply(int fd, struct range range)
{
    struct flock flock = flock_of(range);
    int code = vbl_9p_result(fcntl(fd, F_OFD_SETLK, &flock));
    return code == -EACCES ? -EAGAIN : code;
}

static void append(struct ranges *ranges, struct range range)
{
    struct range *last = ranges->count ? &ranges->at[ranges->count - 1] : NULL;
    if (range.start >= range.end || range.type == VBL_9P_UNLOCK)
        return;
    if (last && last->end == range.start && last->type == range.type)
        last->end = range.end;
    else
        ranges->at[ranges->count++] = range;
}

/* What `old` becomes when `change` is applied. `at` is NULL if there is no memory. */
static struct ranges changed(struct ranges old, struct range change)
{
    struct ranges new = {malloc((old.count + 2) * sizeof *new.at), 0};
    if (!new.at)
        return new;
    for (size_t i = 0; i < old.count; i++)
        append(&new,
               (struct range){old.at[i].start, MIN(old.at[i].end, change.start), old.at[i].type});
    append(&new, change);
    for (size_t i = 0; i < old.count; i++)
        append(&new,
               (struct range){MAX(old.at[i].start, change.end), old.at[i].end, old.at[i].type});
    return new;
}

/* ---- Owners ---- */

static struct owner *find_owner(const struct file *file, const struct vbl_9p_lock *lock)
{
    VBL_EACH (owner, struct owner, &file->client->owners, node) {
        if (owner->inode == file->known && owner->process == lock->process &&
            strncmp(owner->host, lock->host, sizeof owner->host - 1) == 0)
            return owner;
    }
    return NULL;
}

static struct owner *add_owner(const struct file *file, const struct vbl_9p_lock *lock)
{
    struct owner *owner = malloc(sizeof *owner);
    if (!owner)
        return NULL;
    *owner = (struct owner){.inode = file->known, .process = lock->process, .fd = -1};
    (void)snprintf(owner->host, sizeof owner->host, "%s", lock->host);
    vbl_list_init(&owner->holds);
    vbl_list_append(file->client->owners.next, &owner->node);
    return owner;
}

/* It unlocks first, because the description may be a fid's too. */
static void close_description(const struct owner *owner)
{
    for (size_t i = 0; i < owner->ranges.count; i++) {
        struct range range = owner->ranges.at[i];
        range.type = VBL_9P_UNLOCK;
        apply(owner->fd, range);
    }
    if (owner->fd >= 0)
        close(owner->fd);
}

static bool add_hold(struct file *file, struct owner *owner)
{
    VBL_EACH (hold, struct hold, &file->holds, of_file) {
        if (hold->owner == owner)
            return true;
    }
    struct hold *hold = file->client->holds < HOLDS_MAX ? malloc(sizeof *hold) : NULL;
    if (!hold)
        return false;
    hold->owner = owner;
    vbl_list_append(file->holds.next, &hold->of_file);
    vbl_list_append(owner->holds.next, &hold->of_owner);
    file->has_locked = true;
    file->client->holds++;
    return true;
}

static void drop_hold(struct client *client, struct hold *hold)
{
    vbl_list_unlink(&hold->of_file);
    vbl_list_unlink(&hold->of_owner);
    client->holds--;
    free(hold);
}

static void drop_owner(struct client *client, struct owner *owner)
{
    VBL_EACH (hold, struct hold, &owner->holds, of_owner)
        drop_hold(client, hold);
    vbl_list_unlink(&owner->node);
    client->ranges -= owner->ranges.count;
    close_description(owner);
    free(owner->ranges.at);
    free(owner);
}

/* A file that is open for writing cannot be run, so an owner opens it that way only for its first
 * write lock. Its read locks go along, which nobody can come between since they are shared. */
static int prepare(const struct vbl_9p_call *call, const struct file *file, struct owner *owner,
                   bool writes)
{
    if (owner->fd >= 0 && (!writes || (fcntl(owner->fd, F_GETFL) & O_ACCMODE) != O_RDONLY))
        return 0;
    int fd = vbl_9p_reopen(call->tree, file->opened, (writes ? O_RDWR : O_RDONLY) | O_NONBLOCK);
    if (fd < 0)
        fd = vbl_9p_reopen(call->tree, file->opened, file->access | O_NONBLOCK);
    /* The last resort is for a file whose mode no longer lets it be opened. */
    if (fd == -EACCES)
        fd = fcntl(file->opened, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return -ENOLCK;
    int code = writes && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY ? -EBADF : 0;
    for (size_t i = 0; i < owner->ranges.count && !code; i++)
        code = apply(fd, owner->ranges.at[i]);
    if (code) {
        close(fd);
        return code;
    }
    close_description(owner);
    owner->fd = fd;
    return 0;
}

static int set_lock(const struct vbl_9p_call *call, struct file *file,
                    const struct vbl_9p_lock *lock)
{
    struct client *client = file->client;
    struct owner *owner = find_owner(file, lock);
    bool unlocks = lock->type == VBL_9P_UNLOCK;
    if (!owner && (unlocks || !(owner = add_owner(file, lock))))
        return unlocks ? 0 : -ENOLCK;
    struct ranges ranges = changed(owner->ranges, range_of(lock));
    size_t total = client->ranges - owner->ranges.count + ranges.count;
    int code = ranges.at && total <= RANGES_MAX && (unlocks || add_hold(file, owner)) ? 0 : -ENOLCK;
    if (code || (code = prepare(call, file, owner, lock->type == VBL_9P_WRITE_LOCK)) ||
        (code = apply(owner->fd, range_of(lock)))) {
        free(ranges.at);
    } else {
        free(owner->ranges.at);
        owner->ranges = ranges;
        client->ranges = total;
    }
    if (!owner->ranges.count)
        drop_owner(client, owner);
    return code;
}

/* ---- Operations ---- */

int vbl_9p_directory_lock(struct vbl_9p_call *call, void *handle, const struct vbl_9p_lock *lock)
{
    struct file *file = handle;
    /* Linux sends flock(2) this way too, which needs no write access. A read-only export must not
     * let its clients shut others out, though. */
    if (lock->type == VBL_9P_WRITE_LOCK && call->read_only)
        return -EROFS;
    pthread_mutex_lock(&file->client->locking);
    int code = set_lock(call, file, lock);
    pthread_mutex_unlock(&file->client->locking);
    return code;
}

int vbl_9p_directory_getlock(struct vbl_9p_call *call, void *handle, struct vbl_9p_lock *lock)
{
    (void)call;
    const struct file *file = handle;
    struct flock range = flock_of(range_of(lock));
    /* Linux asks with this type whatever its program asked about, so any lock is in the way. */
    if (range.l_type == F_UNLCK)
        range.l_type = F_WRLCK;
    pthread_mutex_lock(&file->client->locking);
    const struct owner *owner = find_owner(file, lock);
    int code = vbl_9p_result(fcntl(owner ? owner->fd : file->opened, F_OFD_GETLK, &range));
    pthread_mutex_unlock(&file->client->locking);
    if (range.l_type == F_UNLCK)
        lock->type = VBL_9P_UNLOCK;
    else
        *lock = (struct vbl_9p_lock){.type = range.l_type == F_RDLCK ? VBL_9P_READ_LOCK
                                                                     : VBL_9P_WRITE_LOCK,
                                     .start = (uint64_t)range.l_start,
                                     .length = (uint64_t)range.l_len};
    return code;
}

void vbl_9p_directory_unlock(struct file *file)
{
    if (!file->has_locked)
        return;
    pthread_mutex_lock(&file->client->locking);
    VBL_EACH (hold, struct hold, &file->holds, of_file) {
        struct owner *owner = hold->owner;
        drop_hold(file->client, hold);
        if (vbl_list_empty(&owner->holds))
            drop_owner(file->client, owner);
    }
    pthread_mutex_unlock(&file->client->locking);
}
