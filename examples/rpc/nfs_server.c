/* An NFSv3 server with files and folders in memory, on rpcgen's dispatchers. It has no links and no
 * locks, and every client may do everything.
 *
 *   nfs_server rdma://10.0.0.5:20049 tcp://10.0.0.5:20048
 *   mount -t nfs -o vers=3,nolock,proto=rdma,port=20049,mountproto=tcp,mountport=20048 \
 *       10.0.0.5:/ /mnt
 *
 * Each address serves both NFS and MOUNT, which Linux asks over TCP. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "nfs3_bindings.h"
#include "nfs_files.h"

#define MOST_IO (1U << 20)
#define MOST_ENTRIES 1024
#define MOST_ADDRESSES 8

void nfs_3(struct svc_req *request, SVCXPRT *transport);
void mountd_3(struct svc_req *request, SVCXPRT *transport);

static nfs3_status status_of(const struct file *file)
{
    return file ? NFS3_OK : NFS3ERR_STALE;
}

static nfs3_attributes *attributes_of(struct file *file)
{
    return file && file->attributes.id ? &file->attributes : NULL;
}

/* ---- Files ---- */

nfs3_getattr_result *nfs_getattr_3_svc(nfs3_handle *handle, struct svc_req *request)
{
    static nfs3_getattr_result result;
    (void)request;
    struct file *file = file_by_handle(handle);
    result.status = status_of(file);
    if (file)
        result.nfs3_getattr_result_u.ok = file->attributes;
    return &result;
}

nfs3_change_result *nfs_setattr_3_svc(nfs3_setattr *call, struct svc_req *request)
{
    static nfs3_change_result result;
    (void)request;
    struct file *file = file_by_handle(&call->file);
    result = (nfs3_change_result){status_of(file), {.after = attributes_of(file)}};
    if (file && call->guard &&
        memcmp(call->guard, &file->attributes.changed, sizeof(nfs3_time)) != 0)
        result.status = NFS3ERR_NOT_SYNC;
    else if (file)
        result.status = file_set(file, &call->settings);
    return &result;
}

nfs3_access_result *nfs_access_3_svc(nfs3_access *call, struct svc_req *request)
{
    static nfs3_access_result result;
    (void)request;
    struct file *file = file_by_handle(&call->file);
    result = (nfs3_access_result){status_of(file), {.ok = {attributes_of(file), call->wanted}}};
    return &result;
}

nfs3_read_result *nfs_read_3_svc(nfs3_range *call, struct svc_req *request)
{
    static nfs3_read_result result;
    (void)request;
    struct file *file = file_by_handle(&call->file);
    result = (nfs3_read_result){.status = status_of(file)};
    if (file && file->attributes.type != NFS3_FILE)
        result.status = NFS3ERR_ISDIR;
    if (!file || result.status != NFS3_OK)
        return &result;
    uint64_t size = file->attributes.size, offset = MIN(call->offset, size);
    u_int count = (u_int)MIN(MIN(call->count, MOST_IO), size - offset);
    result.nfs3_read_result_u.ok = (nfs3_data){&file->attributes,
                                               count,
                                               offset + count == size,
                                               {count, count ? file->data + offset : NULL}};
    return &result;
}

/* Memory is as stable as this server gets, so no client needs COMMIT. */
nfs3_write_result *nfs_write_3_svc(nfs3_write *call, struct svc_req *request)
{
    static nfs3_write_result result;
    static nfs3_before before;
    (void)request;
    struct file *file = file_by_handle(&call->file);
    u_int count = MIN(call->count, call->data.data_len);
    result = (nfs3_write_result){.status = status_of(file)};
    if (!file)
        return &result;
    nfs3_attributes *now = &file->attributes;
    before = (nfs3_before){now->size, now->modified, now->changed};
    result.status = file_resize(file, MAX(now->size, MIN(call->offset, MOST_BYTES) + count));
    if (result.status != NFS3_OK)
        return &result;
    if (count)
        memcpy(file->data + call->offset, call->data.data_val, count);
    result.nfs3_write_result_u.ok = (nfs3_written){{&before, now}, count, NFS3_FILE_SYNC, 0};
    return &result;
}

/* ---- Names ---- */

nfs3_lookup_result *nfs_lookup_3_svc(nfs3_place *place, struct svc_req *request)
{
    static nfs3_lookup_result result;
    (void)request;
    struct file *folder, *file;
    result = (nfs3_lookup_result){.status = file_find(place, &folder, &file)};
    if (file)
        result.nfs3_lookup_result_u.ok =
            (nfs3_found){file->handle, &file->attributes, &folder->attributes};
    return &result;
}

static nfs3_create_result *create(nfs3_place *place, nfs3_type type, const nfs3_creation *how,
                                  const struct svc_req *request)
{
    static nfs3_create_result result;
    struct file *folder, *file;
    bool exclusive = how->mode == NFS3_EXCLUSIVE;
    nfs3_status status = file_find(place, &folder, &file);
    if (status == NFS3ERR_NOENT && !(status = file_make(folder, place->name, type, &file))) {
        const struct authunix_parms *user = request->rq_clntcred;
        file->verifier = exclusive ? how->nfs3_creation_u.verifier : 0;
        if (request->rq_cred.oa_flavor == AUTH_SYS) {
            file->attributes.uid = user->aup_uid;
            file->attributes.gid = user->aup_gid;
        }
    } else if (file && (file->attributes.type != type || how->mode == NFS3_GUARDED ||
                        (exclusive && file->verifier != how->nfs3_creation_u.verifier))) {
        status = NFS3ERR_EXIST;
    }
    if (status == NFS3_OK && !exclusive)
        status = file_set(file, &how->nfs3_creation_u.settings);
    result = (nfs3_create_result){.status = status};
    if (status == NFS3_OK)
        result.nfs3_create_result_u.ok =
            (nfs3_made){&file->handle, &file->attributes, {.after = &folder->attributes}};
    return &result;
}

nfs3_create_result *nfs_create_3_svc(nfs3_create *call, struct svc_req *request)
{
    return create(&call->place, NFS3_FILE, &call->how, request);
}

nfs3_create_result *nfs_mkdir_3_svc(nfs3_mkdir *call, struct svc_req *request)
{
    nfs3_creation how = {NFS3_GUARDED, {.settings = call->settings}};
    return create(&call->place, NFS3_FOLDER, &how, request);
}

static nfs3_change_result *remove_name(nfs3_place *place, nfs3_type type)
{
    static nfs3_change_result result;
    struct file *folder, *file;
    result.status = file_find(place, &folder, &file);
    if (file)
        result.status = file_remove(file, type);
    result.change.after = attributes_of(folder);
    return &result;
}

nfs3_change_result *nfs_remove_3_svc(nfs3_place *place, struct svc_req *request)
{
    (void)request;
    return remove_name(place, NFS3_FILE);
}

nfs3_change_result *nfs_rmdir_3_svc(nfs3_place *place, struct svc_req *request)
{
    (void)request;
    return remove_name(place, NFS3_FOLDER);
}

static nfs3_status rename_file(nfs3_rename *call, struct file **from, struct file **to)
{
    struct file *file, *old;
    nfs3_status status = file_find(&call->from, from, &file);
    if (!file)
        return status;
    status = file_find(&call->to, to, &old);
    if ((!old && status != NFS3ERR_NOENT) || old == file)
        return status;
    /* No folder goes inside itself, and . and .. stay as they are. */
    const struct file *above = *to;
    while (above != file && above != files)
        above = above->folder;
    if (above == file || old == *to)
        return NFS3ERR_INVAL;
    status = old ? file_remove(old, file->attributes.type) : NFS3_OK;
    if (status == NFS3_OK)
        file_move(file, *to, call->to.name);
    return status;
}

nfs3_rename_result *nfs_rename_3_svc(nfs3_rename *call, struct svc_req *request)
{
    static nfs3_rename_result result;
    (void)request;
    struct file *from = NULL, *to = NULL;
    result.status = rename_file(call, &from, &to);
    result.from.after = attributes_of(from);
    result.to.after = attributes_of(to);
    return &result;
}

/* ---- Listings ---- */

struct listing {
    struct file *folder, *files[MOST_ENTRIES];
    size_t count;
    bool end;
};

/* Takes as many files as fit `room`, at `each` bytes and the name for one. */
static nfs3_status list(struct listing *listing, const nfs3_handle *handle, uint64_t cookie,
                        size_t room, size_t each)
{
    listing->count = 0;
    if (!(listing->folder = file_by_handle(handle)))
        return NFS3ERR_STALE;
    if (listing->folder->attributes.type != NFS3_FOLDER)
        return NFS3ERR_NOTDIR;
    size_t used = 108; /* around the entries */
    struct file *file;
    while ((file = file_next(listing->folder, cookie)) && listing->count < MOST_ENTRIES &&
           (used += each + RNDUP(strlen(file->name))) <= room) {
        listing->files[listing->count++] = file;
        cookie = (uint64_t)(file - files);
    }
    listing->end = !file;
    return file && !listing->count ? NFS3ERR_TOOSMALL : NFS3_OK;
}

nfs3_readdir_result *nfs_readdir_3_svc(nfs3_readdir *call, struct svc_req *request)
{
    static nfs3_readdir_result result;
    static nfs3_entry entries[MOST_ENTRIES];
    (void)request;
    struct listing listing;
    result.status = list(&listing, &call->folder, call->cookie, call->count, 24);
    nfs3_entry *next = NULL;
    for (size_t i = listing.count; i--; next = &entries[i]) {
        struct file *file = listing.files[i];
        entries[i] = (nfs3_entry){file->attributes.id, file->name, (uint64_t)(file - files), next};
    }
    result.nfs3_readdir_result_u.ok = (nfs3_entries){attributes_of(listing.folder), 0, next,
                                                     result.status == NFS3_OK && listing.end};
    return &result;
}

nfs3_readdirplus_result *nfs_readdirplus_3_svc(nfs3_readdirplus *call, struct svc_req *request)
{
    static nfs3_readdirplus_result result;
    static nfs3_full_entry entries[MOST_ENTRIES];
    (void)request;
    struct listing listing;
    result.status = list(&listing, &call->folder, call->cookie, call->count, 128);
    nfs3_full_entry *next = NULL;
    for (size_t i = listing.count; i--; next = &entries[i]) {
        struct file *file = listing.files[i];
        entries[i] = (nfs3_full_entry){file->attributes.id, file->name,    (uint64_t)(file - files),
                                       &file->attributes,   &file->handle, next};
    }
    result.nfs3_readdirplus_result_u.ok = (nfs3_full_entries){
        attributes_of(listing.folder), 0, next, result.status == NFS3_OK && listing.end};
    return &result;
}

/* ---- The file system ---- */

nfs3_fsstat_result *nfs_fsstat_3_svc(nfs3_handle *handle, struct svc_req *request)
{
    static nfs3_fsstat_result result;
    (void)request;
    uint64_t bytes = MOST_BYTES - bytes_used, slots = MOST_FILES - files_used;
    result =
        (nfs3_fsstat_result){status_of(file_by_handle(handle)),
                             {.ok = {NULL, MOST_BYTES, bytes, bytes, MOST_FILES, slots, slots, 0}}};
    return &result;
}

nfs3_fsinfo_result *nfs_fsinfo_3_svc(nfs3_handle *handle, struct svc_req *request)
{
    enum { SAME_FOR_ALL_FILES = 0x08, CAN_SET_TIME = 0x10 };
    static nfs3_fsinfo_result result;
    (void)request;
    struct file *file = file_by_handle(handle);
    nfs3_transfer_sizes sizes = {MOST_IO, MOST_IO, 4096};
    result = (nfs3_fsinfo_result){status_of(file),
                                  {.ok = {attributes_of(file),
                                          sizes,
                                          sizes,
                                          32768,
                                          MOST_BYTES,
                                          {0, 1},
                                          SAME_FOR_ALL_FILES | CAN_SET_TIME}}};
    return &result;
}

nfs3_pathconf_result *nfs_pathconf_3_svc(nfs3_handle *handle, struct svc_req *request)
{
    static nfs3_pathconf_result result;
    (void)request;
    result = (nfs3_pathconf_result){status_of(file_by_handle(handle)),
                                    {.ok = {.most_links = 1,
                                            .longest_name = NFS3_NAME_MAX,
                                            .refuses_longer = TRUE,
                                            .keeps_case = TRUE}}};
    return &result;
}

mount3_result *mountd_mount_3_svc(nfs3_name *path, struct svc_req *request)
{
    static mount3_result result;
    static int flavor = AUTH_SYS;
    (void)request;
    result = (mount3_result){strcmp(*path, "/") ? NFS3ERR_NOENT : NFS3_OK,
                             {.ok = {files->handle, {1, &flavor}}}};
    return &result;
}

void *mountd_unmount_3_svc(nfs3_name *path, struct svc_req *request)
{
    (void)request;
    return path;
}

/* ---- The program ---- */

static volatile sig_atomic_t stopped;

static void stop(int number)
{
    (void)number;
    stopped = 1;
}

static void print_line(void *context, enum vbl_log_level level, const char *line)
{
    (void)context, (void)level;
    fprintf(stderr, "nfs_server: %s\n", line);
}

/* svc_run, until a signal. */
static void run(void)
{
    sigset_t signals, others;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, &others);
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    while (!stopped) {
        /* The listeners were registered first, and no other descriptor becomes readable. */
        struct pollfd watched[MOST_ADDRESSES];
        nfds_t count = (nfds_t)MIN(svc_max_pollfd, MOST_ADDRESSES);
        memcpy(watched, svc_pollfd, count * sizeof *watched);
        int ready = ppoll(watched, count, NULL, &others);
        if (ready > 0)
            svc_getreq_poll(watched, ready);
    }
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > MOST_ADDRESSES + 1) {
        fprintf(stderr, "usage: %s ADDRESS...\n", argv[0]);
        return 2;
    }
    files_init();
    struct vbl_rpc_options options = VBL_INIT(
        options, .max_message = MOST_IO + 4096, .bindings = nfs3_bindings,
        .binding_count = NFS3_BINDING_COUNT, .log = print_line, .log_level = VBL_LOG_WARNING);
    SVCXPRT *transports[MOST_ADDRESSES];
    struct vbl_rpc_info info = VBL_INIT(info);
    for (int i = 0; i < argc - 1; i++) {
        if (!(transports[i] = vbl_svc_create(argv[i + 1], &options))) {
            print_line(NULL, VBL_LOG_ERROR, vbl_last_error());
            return 1;
        }
        if (!svc_reg(transports[i], NFS, NFS_3, nfs_3, NULL) ||
            !svc_reg(transports[i], MOUNTD, MOUNTD_3, mountd_3, NULL))
            return 1;
        vbl_svc_info(transports[i], &info);
        fprintf(stderr, "listening on %s\n", info.address);
    }
    run();
    for (int i = 0; i < argc - 1; i++) {
        vbl_svc_info(transports[i], &info);
        printf("%s: calls %ju, at once %d, read chunks %ju, write chunks %ju, long replies %ju, "
               "errors %ju\n",
               info.address, (uintmax_t)info.calls, info.most_in_flight,
               (uintmax_t)info.read_chunks, (uintmax_t)info.write_chunks,
               (uintmax_t)info.long_replies, (uintmax_t)info.transport_errors);
        svc_destroy(transports[i]);
    }
    return 0;
}
