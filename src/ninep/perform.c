/* What each request does: the checks that hold for every tree, and then the tree's operation. */
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "server.h"

#define TREE(request) (&(request)->session->server->operations)
#define CALL(request, name, ...)                                                                   \
    (TREE(request)->name ? TREE(request)->name(&(request)->call, __VA_ARGS__) : -EOPNOTSUPP)
#define CALL_IF_ANY(request, name, ...)                                                            \
    (TREE(request)->name ? TREE(request)->name(&(request)->call, __VA_ARGS__) : 0)

/* An operation is slow if it takes longer than this, and a nanosecond for each byte. */
#define QUICK (100 * US)
#define GOOD_TRANSFER (128 * KIB)

/* ---- Users ---- */

static int act_as(struct request *request, const struct identity *identity)
{
    const vbl_9p_server *server = request->session->server;
    identity = identity ? identity : server->identity;
    request->call.uid = identity ? identity->uid : server->uid;
    return identity ? vbl_9p_identity_assume(identity, VBL_9P_NONE) : 0;
}

/* The group that a request would give to a file, or to its set-gid bit. */
static uint32_t group_wanted(struct request *request)
{
    const struct vbl_9p_attr *set = &request->in.attr;
    const struct identity *identity = request->fid->identity;
    struct vbl_9p_attr has = {0};
    if (request->rule->flags & HAS_GID) {
        uint32_t gid = request->in.gid;
        if (!identity->uid || vbl_9p_identity_has_group(identity, gid))
            return gid;
        if (CALL(request, getattr, request->fid->file, &has))
            return VBL_9P_NONE;
        /* In a set-gid directory Linux sends the directory's group, whoever the user is. Elsewhere
         * that group must not open the directory to a user whom the database leaves out. */
        return (has.mode & S_ISGID) || (identity->listed && has.gid == gid) ? VBL_9P_NONE : gid;
    }
    /* Only the owner may make these changes, so the group opens nothing. */
    uint64_t owners = VBL_9P_SET_MODE | VBL_9P_SET_UID | VBL_9P_SET_GID | VBL_9P_SET_CTIME;
    if (request->in.type != VBL_9P_SETATTR || (set->valid & ~owners))
        return VBL_9P_NONE;
    if (set->valid & VBL_9P_SET_GID)
        return set->gid;
    bool sets_bit = (set->valid & VBL_9P_SET_MODE) && (set->mode & S_ISGID);
    return sets_bit && !CALL(request, getattr, request->fid->file, &has) ? has.gid : VBL_9P_NONE;
}

/* 9P does not carry a process's groups, but the client's kernel has checked them. So an owner may
 * use any group that it asks for, except root's. */
static int act_as_asker(struct request *request)
{
    const struct identity *identity = request->fid->identity;
    int code = act_as(request, identity);
    uint32_t gid = code || !identity ? VBL_9P_NONE : group_wanted(request);
    if (gid == VBL_9P_NONE || (!gid && identity->uid && !vbl_9p_identity_has_group(identity, 0)))
        return code;
    return vbl_9p_identity_assume(identity, gid);
}

/* ---- Checks ---- */

static int check_step(const char *name)
{
    return !*name ? -ENOENT : strchr(name, '/') ? -EINVAL : 0;
}

static int check_entry(const struct fid *directory, const char *name)
{
    if (!directory->is_directory)
        return -ENOTDIR;
    return strcmp(name, ".") == 0 || strcmp(name, "..") == 0 ? -EINVAL : check_step(name);
}

static bool is_open(const struct fid *fid)
{
    return fid->reads || fid->writes;
}

/* ---- Fids ---- */

static int release(struct request *request, struct fid *fid)
{
    bool had = fid->has_file;
    fid->has_file = false;
    return had ? CALL_IF_ANY(request, release, fid->file) : 0;
}

static void point(struct request *request, struct fid *fid, void *file, bool is_directory)
{
    release(request, fid);
    fid->file = file;
    fid->has_file = true;
    fid->is_directory = is_directory;
}

static int attach(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    struct fid *fid = request->fid;
    int code = in->fid2 == VBL_9P_NONE ? 0 : -EBADF;
    if (!code && request->session->server->options.multi_user &&
        !(code = vbl_9p_identity_find(in->uid, in->text, &fid->identity))) {
        fid->identity->claimed = true;
        code = act_as(request, fid->identity);
    }
    void *file;
    if (!code && !(code = CALL(request, attach, in->name, &file, &request->out.qid)))
        point(request, fid, file, request->out.qid.type & VBL_9P_QID_DIRECTORY);
    return code;
}

static int walk(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    struct vbl_9p_message *out = &request->out;
    void *at = request->fid->file;
    bool is_directory = request->fid->is_directory;
    if (request->fid2 == request->fid && is_open(request->fid))
        return -EBADF;
    for (uint32_t i = 0; i < MAX(in->count, 1); i++) {
        const char *name = in->count ? in->names[i] : NULL;
        void *next = NULL;
        int code = !name ? 0 : is_directory ? check_step(name) : -ENOTDIR;
        if (!code)
            code = CALL(request, walk, at, name, &next, &out->qids[i]);
        if (i)
            (void)CALL_IF_ANY(request, release, at);
        if (code)
            return i ? 0 : code; /* a short reply, and no new fid */
        at = next;
        if (name) {
            is_directory = out->qids[i].type & VBL_9P_QID_DIRECTORY;
            out->count++;
        }
    }
    point(request, request->fid2, at, is_directory);
    return 0;
}

static int store_xattr(struct request *request, const struct xattr *xattr)
{
    if (xattr->have != xattr->size)
        return -EINVAL;
    /* This is how Linux asks to remove one. */
    bool removes = !xattr->size && xattr->flags == XATTR_REPLACE;
    return CALL(request, setxattr, request->fid->file, xattr->name, removes ? NULL : xattr->bytes,
                xattr->size, xattr->flags);
}

/* The fid goes whatever `code` is. */
static int clunk_after(struct request *request, int code)
{
    int released = release(request, request->fid);
    free(request->fid->xattr);
    request->fid->xattr = NULL;
    return code ? code : released;
}

static int clunk(struct request *request)
{
    const struct xattr *xattr = request->fid->xattr;
    return clunk_after(request, xattr && xattr->name ? store_xattr(request, xattr) : 0);
}

static int remove_fid(struct request *request)
{
    const struct fid *fid = request->fid;
    return clunk_after(request, request->call.read_only ? -EROFS
                                : fid->xattr
                                    ? -EBADF
                                    : CALL(request, remove, fid->file, NULL, fid->is_directory));
}

static int sweep(struct request *request)
{
    for (struct fid *fid = request->fid; fid; fid = fid->next) {
        act_as(request, fid->identity);
        release(request, fid);
    }
    return 0;
}

/* ---- Opening, reading and writing ---- */

static int open_flags(const struct request *request)
{
    uint32_t wire = request->in.flags;
    static const int pairs[][2] = {
        {VBL_9P_O_EXCL, O_EXCL},     {VBL_9P_O_TRUNC, O_TRUNC},
        {VBL_9P_O_APPEND, O_APPEND}, {VBL_9P_O_NONBLOCK, O_NONBLOCK},
        {VBL_9P_O_DSYNC, O_DSYNC},   {VBL_9P_O_DIRECTORY, O_DIRECTORY},
        {VBL_9P_O_SYNC, O_SYNC},
    };
    int flags = (int)(wire & O_ACCMODE);
    for (size_t i = 0; i < COUNT(pairs); i++)
        flags |= wire & (uint32_t)pairs[i][0] ? pairs[i][1] : 0;
    /* A Linux that caches opens for reading too, and writes pages back at their offsets through any
     * such fid. Appending those would repeat what the file has, and nothing on the wire tells them
     * from a write(2), or that mount from one without a cache. */
    bool appends =
        (flags & O_ACCMODE) == O_WRONLY || request->session->server->options.atomic_append;
    return appends ? flags : flags & ~O_APPEND;
}

static void mark_open(struct request *request, int flags)
{
    struct fid *fid = request->fid;
    if (flags & O_APPEND)
        request->out.qid.version = 0; /* Linux then caches none of this fid's own writes. */
    fid->reads = (flags & O_ACCMODE) != O_WRONLY;
    fid->writes = (flags & O_ACCMODE) != O_RDONLY;
}

static int open_fid(struct request *request)
{
    struct fid *fid = request->fid;
    int flags = open_flags(request) & ~O_EXCL;
    if (is_open(fid))
        return -EBADF;
    if (request->call.read_only && (flags & (O_ACCMODE | O_TRUNC)))
        return -EROFS;
    request->call.open_flags = request->in.flags;
    int code;
    if (TREE(request)->open) {
        code = CALL(request, open, fid->file, flags, &request->out.qid);
    } else {
        struct vbl_9p_attr attr = {.qid.type = fid->is_directory ? VBL_9P_QID_DIRECTORY : 0};
        code = CALL_IF_ANY(request, getattr, fid->file, &attr);
        request->out.qid = attr.qid;
    }
    if (!code)
        mark_open(request, flags);
    return code;
}

static int create(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    struct fid *fid = request->fid;
    int flags = open_flags(request) & ~O_DIRECTORY;
    int code = is_open(fid) ? -EBADF : check_entry(fid, in->name);
    void *file = NULL;
    request->call.open_flags = in->flags;
    if (code || (code = CALL(request, create, fid->file, in->name, flags, in->mode & ALLPERMS,
                             &file, &request->out.qid)))
        return code;
    point(request, fid, file, false);
    mark_open(request, flags);
    return 0;
}

static int set_count(struct request *request, ssize_t count, size_t most)
{
    if (count < 0 || (size_t)count > most)
        return count < 0 ? (int)count : -EIO;
    request->out.count = (uint32_t)count;
    return 0;
}

static int read_fid(struct request *request)
{
    const struct fid *fid = request->fid;
    struct buffer *room = request->room;
    uint64_t offset = request->in.offset;
    request->out.data = room->bytes;
    if (fid->xattr && !fid->xattr->name) {
        offset = MIN(offset, fid->xattr->size);
        request->out.count = (uint32_t)MIN(room->size, fid->xattr->size - offset);
        memcpy(room->bytes, fid->xattr->bytes + offset, request->out.count);
        return 0;
    }
    if (!fid->reads || fid->xattr)
        return -EBADF;
    if (fid->is_directory)
        return -EISDIR;
    return set_count(request, CALL(request, read, fid->file, room->bytes, room->size, offset),
                     room->size);
}

static int write_fid(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    const struct fid *fid = request->fid;
    struct xattr *xattr = fid->xattr;
    if (xattr ? !xattr->name : !fid->writes)
        return -EBADF;
    if (!xattr)
        return set_count(request, CALL(request, write, fid->file, in->data, in->count, in->offset),
                         in->count);
    if (in->offset != xattr->have || in->count > xattr->size - xattr->have)
        return -EINVAL;
    memcpy(xattr->bytes + xattr->have, in->data, in->count);
    xattr->have += request->out.count = in->count;
    return 0;
}

static int read_directory(struct request *request)
{
    struct buffer *room = request->room;
    if (!request->fid->reads || !request->fid->is_directory)
        return request->fid->reads ? -ENOTDIR : -EBADF;
    vbl_9p_listing listing = {room->bytes, room->bytes + room->size, false};
    int code = CALL(request, readdir, request->fid->file, request->in.offset, &listing);
    request->out.data = room->bytes;
    request->out.count = (uint32_t)(listing.at - room->bytes);
    /* An empty reply would say that the directory has ended. */
    return request->out.count ? 0 : listing.full ? -EINVAL : code;
}

static int sync_fid(struct request *request)
{
    if (!is_open(request->fid))
        return -EBADF;
    return CALL_IF_ANY(request, fsync, request->fid->file, request->in.flags != 0);
}

/* ---- Attributes ---- */

static int getattr(struct request *request)
{
    struct vbl_9p_attr *attr = &request->out.attr;
    attr->valid = VBL_9P_GET_BASIC;
    int code = CALL(request, getattr, request->fid->file, attr);
    /* Programs size their buffers by this, and each read is a round trip. */
    if (!request->fid->is_directory)
        attr->block_size = MAX(attr->block_size, GOOD_TRANSFER);
    return code;
}

static int setattr(struct request *request)
{
    return CALL(request, setattr, request->fid->file, &request->in.attr);
}

static int statfs_fid(struct request *request)
{
    return CALL(request, statfs, request->fid->file, &request->out.statfs);
}

static int read_link(struct request *request)
{
    char *text = (char *)request->room->bytes;
    size_t room = request->room->size;
    int code =
        set_count(request, CALL(request, readlink, request->fid->file, text, room), room - 1);
    text[request->out.count] = 0;
    request->out.text = text;
    return code;
}

static int walk_xattr(struct request *request)
{
    uint8_t value[XATTR_SIZE_MAX];
    int code = set_count(
        request, CALL(request, getxattr, request->fid->file, request->in.name, value, sizeof value),
        sizeof value);
    size_t size = request->out.count;
    struct xattr *xattr = code ? NULL : malloc(sizeof *xattr + size);
    if (!xattr)
        return code ? code : -ENOMEM;
    *xattr = (struct xattr){.size = size};
    memcpy(xattr->bytes, value, size);
    request->fid2->xattr = xattr;
    request->out.offset = size;
    return 0;
}

static int create_xattr(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    size_t length = strlen(in->name);
    if (!TREE(request)->setxattr)
        return -EOPNOTSUPP;
    if (!length || length > XATTR_NAME_MAX)
        return -ERANGE;
    if (in->offset > XATTR_SIZE_MAX)
        return -E2BIG;
    struct xattr *xattr = malloc(sizeof *xattr + in->offset + length + 1);
    if (!xattr)
        return -ENOMEM;
    *xattr = (struct xattr){.flags = (int)in->flags, .size = in->offset};
    xattr->name = memcpy(xattr->bytes + in->offset, in->name, length + 1);
    request->fid->xattr = xattr;
    return 0;
}

/* ---- Names ---- */

static int make(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    struct vbl_9p_node what = {in->mode & (S_IFMT | ALLPERMS), in->major, in->minor, NULL};
    if (in->type == VBL_9P_SYMLINK)
        what = (struct vbl_9p_node){.mode = S_IFLNK | ACCESSPERMS, .target = in->text};
    else if (in->type == VBL_9P_MKDIR)
        what.mode = S_IFDIR | (in->mode & ALLPERMS);
    else if (S_ISDIR(what.mode) || S_ISLNK(what.mode))
        return -EINVAL;
    int code = check_entry(request->fid, in->name);
    return code ? code
                : CALL(request, make, request->fid->file, in->name, &what, &request->out.qid);
}

static int link_fid(struct request *request)
{
    const char *name = request->in.name;
    int code = check_entry(request->fid, name);
    return code ? code : CALL(request, link, request->fid2->file, request->fid->file, name);
}

static int rename_fid(struct request *request)
{
    const char *name = request->in.name;
    int code = check_entry(request->fid2, name);
    return code ? code : CALL(request, rename, request->fid->file, NULL, request->fid2->file, name);
}

static int rename_at(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    int code = check_entry(request->fid, in->name);
    if (code || (code = check_entry(request->fid2, in->text)))
        return code;
    return CALL(request, rename, request->fid->file, in->name, request->fid2->file, in->text);
}

static int unlink_at(struct request *request)
{
    const struct vbl_9p_message *in = &request->in;
    int code = in->flags & ~(uint32_t)VBL_9P_REMOVE_DIRECTORY ? -EINVAL
                                                              : check_entry(request->fid, in->name);
    return code ? code : CALL(request, remove, request->fid->file, in->name, in->flags != 0);
}

/* ---- Locks ---- */

static int check_lock(const struct request *request)
{
    const struct vbl_9p_lock *lock = &request->in.lock;
    if (!is_open(request->fid))
        return -EBADF;
    return lock->type > VBL_9P_UNLOCK || lock->start > INT64_MAX ? -EINVAL : 0;
}

static int lock(struct request *request)
{
    int code = check_lock(request);
    if (!code)
        code = CALL(request, lock, request->fid->file, &request->in.lock);
    if (!code && request->in.lock.type != VBL_9P_UNLOCK)
        request->fid->has_locked = true;
    request->out.status = code == -EAGAIN ? VBL_9P_LOCK_BLOCKED : VBL_9P_LOCK_DONE;
    return code == -EAGAIN ? 0 : code;
}

static int getlock(struct request *request)
{
    int code = check_lock(request);
    request->out.lock = request->in.lock;
    return code ? code : CALL(request, getlock, request->fid->file, &request->out.lock);
}

/* ---- The table ---- */

static const struct rule rules[UINT8_MAX + 1] = {
    [VBL_9P_ATTACH] = {attach, MAKES_FID | ALONE},
    [VBL_9P_WALK] = {walk, USES_FID | MAKES_FID2},
    [VBL_9P_CLUNK] = {clunk, USES_FID | ALONE | ON_XATTR},
    [VBL_9P_REMOVE] = {remove_fid, USES_FID | ALONE | ON_XATTR},
    [VBL_9P_OPEN] = {open_fid, USES_FID | ALONE},
    [VBL_9P_CREATE] = {create, USES_FID | ALONE | CHANGES | HAS_GID},
    [VBL_9P_READ] = {read_fid, USES_FID | HARMLESS | HAS_DATA | ON_XATTR},
    [VBL_9P_WRITE] = {write_fid, USES_FID | CHANGES | ON_XATTR},
    [VBL_9P_READDIR] = {read_directory, USES_FID | ALONE | HARMLESS | HAS_DATA},
    [VBL_9P_FSYNC] = {sync_fid, USES_FID},
    [VBL_9P_GETATTR] = {getattr, USES_FID | HARMLESS},
    [VBL_9P_SETATTR] = {setattr, USES_FID | CHANGES},
    [VBL_9P_STATFS] = {statfs_fid, USES_FID | HARMLESS},
    [VBL_9P_READLINK] = {read_link, USES_FID | HARMLESS | HAS_DATA},
    [VBL_9P_XATTRWALK] = {walk_xattr, USES_FID | MAKES_FID2},
    [VBL_9P_XATTRCREATE] = {create_xattr, USES_FID | ALONE | CHANGES},
    [VBL_9P_SYMLINK] = {make, USES_FID | CHANGES | HAS_GID},
    [VBL_9P_MKNOD] = {make, USES_FID | CHANGES | HAS_GID},
    [VBL_9P_MKDIR] = {make, USES_FID | CHANGES | HAS_GID},
    [VBL_9P_LINK] = {link_fid, USES_FID | USES_FID2 | CHANGES},
    [VBL_9P_RENAME] = {rename_fid, USES_FID | USES_FID2 | CHANGES},
    [VBL_9P_RENAMEAT] = {rename_at, USES_FID | USES_FID2 | CHANGES},
    [VBL_9P_UNLINKAT] = {unlink_at, USES_FID | CHANGES},
    [VBL_9P_LOCK] = {lock, USES_FID},
    [VBL_9P_GETLOCK] = {getlock, USES_FID | HARMLESS},
};

const struct rule vbl_9p_sweep_rule = {sweep, 0};

const struct rule *vbl_9p_rule(uint8_t type)
{
    return rules[type].perform ? &rules[type] : NULL;
}

void vbl_9p_perform(struct job *job)
{
    struct request *request = CONTAINER_OF(job, struct request, job);
    const struct vbl_9p_server_options *options = &request->session->server->options;
    uint64_t began = vbl_9p_clock();
    request->call = (struct vbl_9p_call){.size = sizeof request->call,
                                         .tree = options->tree,
                                         .client = request->session->id,
                                         .read_only = options->read_only};
    int code = request->rule->perform == sweep ? 0 : act_as_asker(request);
    if (code || (code = request->rule->perform(request)))
        vbl_9p_refuse(request, code < 0 ? code : -EIO);
    request->slow = vbl_9p_clock() - began > QUICK + request->out.count;
}
