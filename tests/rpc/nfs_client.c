/* Our client against Linux's NFS server: nfs_client NFS_ADDRESS MOUNT_ADDRESS FOLDER [PATTERN...]
 * The folder is the exported one, so every byte is also compared where it landed. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"
#include "nfs3_bindings.h"
#include "nfs4.h"
#include "pattern.h"

#define INLINE 4096

static char *nfs_address, *mount_address, *folder;
static CLIENT *client;
static nfs3_handle root;

static CLIENT *dial(const char *address, rpcprog_t program, const struct vbl_rpc_options *options)
{
    CLIENT *made = vbl_clnt_create(address, program, 3, options);
    if (!made)
        fail("%s", vbl_last_error());
    made->cl_auth = authunix_create("lab", 0, 0, 0, NULL);
    clnt_control(made, CLSET_TIMEOUT, (char *)&(struct timeval){.tv_sec = 60});
    return made;
}

static void *answered(void *results)
{
    if (!results)
        fail("%s", vbl_last_error());
    /* Every result starts with its status. */
    EQUAL(*(nfs3_status *)results, NFS3_OK);
    return results;
}

static struct vbl_rpc_info info(void)
{
    struct vbl_rpc_info got = VBL_INIT(got);
    EQUAL(vbl_clnt_info(client, &got), 0);
    return got;
}

static void connect_with(bool marks, size_t inline_size, size_t segment_size)
{
    struct vbl_rpc_options options =
        VBL_INIT(options, .bindings = nfs3_bindings,
                 .binding_count = marks ? NFS3_BINDING_COUNT : 0, .max_results = MIB + 4 * KIB,
                 .segment_size = segment_size, .send_size = inline_size, .recv_size = inline_size);
    CLIENT *mountd = dial(mount_address, MOUNTD, NULL);
    mount3_result *mounted = HERE(answered(mountd_mount_3(&folder, mountd)));
    root = mounted->mount3_result_u.ok.folder;
    clnt_destroy(mountd);
    client = dial(nfs_address, NFS, &options);
    struct vbl_conn_info about = VBL_INIT(about);
    vbl_conn_info(info().conn, &about);
    EQUAL(about.path, VBL_RDMA);
    EQUAL(chdir(folder), 0);
}

static nfs3_handle look_up(char *name)
{
    nfs3_lookup_result *found = HERE(answered(nfs_lookup_3(&(nfs3_place){root, name}, client)));
    return found->nfs3_lookup_result_u.ok.file;
}

static int make_file(const char *name)
{
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0644);
    CHECK(fd >= 0);
    return fd;
}

static void write_and_read(nfs3_handle file, int fd, u_int size)
{
    note("%u bytes", size);
    char *sent = pattern(size, size), *landed = malloc(size + 1);
    nfs3_write call = {file, 0, size, NFS3_FILE_SYNC, {size, sent}};
    nfs3_write_result *written = HERE(answered(nfs_write_3(&call, client)));
    EQUAL(written->nfs3_write_result_u.ok.count, size);
    xdr_free((xdrproc_t)xdr_nfs3_write_result, written);
    EQUAL(pread(fd, landed, size, 0), size);
    CHECK(memcmp(landed, sent, size) == 0);

    nfs3_read_result *got = HERE(answered(nfs_read_3(&(nfs3_range){file, 0, size}, client)));
    EQUAL(got->nfs3_read_result_u.ok.data.data_len, size);
    CHECK(!size || memcmp(got->nfs3_read_result_u.ok.data.data_val, sent, size) == 0);
    xdr_free((xdrproc_t)xdr_nfs3_read_result, got);
    free(sent);
    free(landed);
}

static void write_and_read_sizes(u_int least, u_int most)
{
    int fd = make_file("data");
    nfs3_handle file = look_up("data");
    for (u_int size = least; size <= most; size++)
        write_and_read(file, fd, size);
    close(fd);
    EQUAL(info().connections, 1);
    EQUAL(info().transport_errors, 0);
}

TEST(null_getattr_and_lookup)
{
    connect_with(true, 0, 0);
    EQUAL(info().credits, 1);
    EQUAL(clnt_call(client, NULLPROC, NULL, NULL, NULL, NULL, (struct timeval){.tv_sec = 60}),
          RPC_SUCCESS);
    EQUAL(info().send_size, INLINE);
    EQUAL(info().recv_size, INLINE);
    EQUAL(info().credits, 32);

    struct stat status;
    int fd = make_file("sized");
    CHECK(ftruncate(fd, 123457) == 0 && fstat(fd, &status) == 0);
    nfs3_handle file = look_up("sized");
    nfs3_getattr_result *got = HERE(answered(nfs_getattr_3(&file, client)));
    EQUAL(got->nfs3_getattr_result_u.ok.size, 123457);
    EQUAL(got->nfs3_getattr_result_u.ok.id, status.st_ino);
    nfs3_lookup_result *missing = nfs_lookup_3(&(nfs3_place){root, "missing"}, client);
    CHECK(missing && missing->status == NFS3ERR_NOENT);
}

TEST(readdirplus_comes_as_a_long_reply)
{
    enum { FILES = 300 };
    bool seen[FILES] = {0};
    connect_with(true, 0, 0);
    EQUAL(mkdir("many", 0755), 0);
    for (int i = 0; i < FILES; i++) {
        char name[32];
        snprintf(name, sizeof name, "many/%d", i);
        int fd = make_file(name);
        CHECK(ftruncate(fd, i) == 0 && close(fd) == 0);
    }
    nfs3_readdirplus call = {look_up("many"), .names_count = 32768, .count = 32768};
    uint64_t long_replies = info().long_replies;
    int count = 0;
    for (bool end = false; !end;) {
        nfs3_readdirplus_result *got = HERE(answered(nfs_readdirplus_3(&call, client)));
        const nfs3_full_entries *list = &got->nfs3_readdirplus_result_u.ok;
        for (const nfs3_full_entry *entry = list->first; entry; entry = entry->next) {
            call.cookie = entry->cookie;
            if (*entry->name == '.')
                continue;
            long number = strtol(entry->name, NULL, 10);
            CHECK(number >= 0 && number < FILES && !seen[number] && entry->attributes);
            EQUAL(entry->attributes->size, number);
            seen[number] = true;
            count++;
        }
        call.verifier = list->verifier;
        end = list->end;
    }
    EQUAL(count, FILES);
    CHECK(info().long_replies >= long_replies + 2);
}

TEST(a_mebibyte_is_placed_directly)
{
    connect_with(true, 0, 0);
    write_and_read_sizes(MIB - 1, MIB);
    EQUAL(info().read_chunks, 2);
    EQUAL(info().write_chunks, 2);
    EQUAL(info().long_calls, 0);
}

TEST(a_mebibyte_in_16_segments)
{
    connect_with(true, 0, 64 * KIB);
    write_and_read_sizes(MIB - 1, MIB);
    EQUAL(info().read_chunks, 2);
    EQUAL(info().write_chunks, 2);
}

TEST(a_mebibyte_as_a_long_call_and_reply)
{
    connect_with(false, 0, 128 * KIB);
    write_and_read_sizes(MIB - 1, MIB);
    EQUAL(info().long_calls, 2);
    EQUAL(info().read_chunks + info().write_chunks, 0);
}

TEST(a_read_lands_in_the_callers_buffer)
{
    enum { SIZE = 100001, GUARD = 64 };
    connect_with(true, 0, 0);
    char *stored = pattern(SIZE, 1), *buffer = calloc(1, SIZE + GUARD);
    EQUAL(write(make_file("direct"), stored, SIZE), SIZE);
    nfs3_range call = {look_up("direct"), 0, SIZE};
    nfs3_read_result got = {.nfs3_read_result_u.ok.data.data_val = buffer};
    EQUAL(clnt_call(client, NFS_READ, (xdrproc_t)xdr_nfs3_range, (char *)&call,
                    (xdrproc_t)xdr_nfs3_read_result, (char *)&got, (struct timeval){.tv_sec = 60}),
          RPC_SUCCESS);
    EQUAL(got.nfs3_read_result_u.ok.data.data_len, SIZE);
    CHECK(memcmp(buffer, stored, SIZE) == 0);
    CHECK(memcmp(buffer + SIZE, (char[GUARD]){0}, GUARD) == 0);
    EQUAL(info().write_chunks, 1);
    free(stored);
    free(buffer);
}

/* Headers and arguments take under 250 bytes, so each sweep crosses the limit, as its counts show.
 * A marked READ asks for a write chunk sooner, because it leaves room for any verifier. */
TEST(sizes_around_the_inline_limit_with_marks)
{
    connect_with(true, 0, 0);
    write_and_read_sizes(INLINE - 580 - 8, INLINE - 580 + 8);
    EQUAL(info().write_chunks, 8);
    write_and_read_sizes(INLINE - 250, INLINE + 64);
    CHECK(info().read_chunks > 64 + 64 && info().read_chunks < 315 - 64);
}

TEST(sizes_around_the_inline_limit_without_marks)
{
    connect_with(false, 0, 0);
    write_and_read_sizes(INLINE - 250, INLINE + 64);
    CHECK(info().long_calls > 64 + 64 && info().long_calls < 315 - 64);
}

TEST(sizes_from_nothing_to_past_the_least_inline_limit)
{
    connect_with(true, KIB, 0);
    write_and_read_sizes(0, KIB + 64);
    EQUAL(info().send_size, KIB);
    CHECK(info().long_calls && info().read_chunks && info().write_chunks);
}

static char **find_written(void *arguments)
{
    const nfs4_call *call = arguments;
    for (u_int i = 0; i < call->operations.operations_len; i++)
        if (call->operations.operations_val[i].code == NFS4_WRITE)
            return &call->operations.operations_val[i].nfs4_operation_u.write.data.data_val;
    return NULL;
}

static char **find_read(void *results)
{
    const nfs4_reply *reply = results;
    for (u_int i = 0; i < reply->outcomes.outcomes_len; i++)
        if (reply->outcomes.outcomes_val[i].code == NFS4_READ)
            return &reply->outcomes.outcomes_val[i].nfs4_outcome_u.got.data.data_val;
    return NULL;
}

static size_t count_read(void *arguments)
{
    const nfs4_call *call = arguments;
    for (u_int i = 0; i < call->operations.operations_len; i++)
        if (call->operations.operations_val[i].code == NFS4_READ)
            return call->operations.operations_val[i].nfs4_operation_u.read.count;
    return 0;
}

/* Another operation follows, so that the item lies in the midst of both messages. */
static nfs4_outcome *on_file(char *name, nfs4_operation operation)
{
    nfs4_operation list[] = {
        {NFS4_PUTROOTFH, {0}}, {NFS4_LOOKUP, {name}}, operation, {NFS4_PUTROOTFH, {0}}};
    nfs4_call call = {"", 0, {COUNT(list), list}};
    nfs4_reply *reply = HERE(answered(nfs4_compound_4(&call, client)));
    EQUAL(reply->outcomes.outcomes_len, COUNT(list));
    EQUAL(reply->outcomes.outcomes_val[3].code, NFS4_PUTROOTFH);
    return &reply->outcomes.outcomes_val[2];
}

TEST(nfs4_places_write_and_read_directly)
{
    static const u_int sizes[] = {9000, 65537, 65538, MIB - 1};
    const struct vbl_rpc_binding binding = VBL_INIT(
        binding, NFS4, NFS4_4, NFS4_COMPOUND, .max_results = KIB, .find_argument = find_written,
        .find_result = find_read, .count_result = count_read);
    struct vbl_rpc_options options = VBL_INIT(options, .bindings = &binding, .binding_count = 1);
    client = dial(nfs_address, NFS4, &options);
    CHECK(clnt_control(client, CLSET_VERS, (char *)&(rpcvers_t){NFS4_4}));
    EQUAL(chdir(folder), 0);
    close(make_file("four"));
    for (u_int i = 0; i < COUNT(sizes); i++) {
        u_int size = sizes[i];
        note("%u bytes", size);
        char *sent = pattern(size, size);
        nfs4_operation put = {NFS4_WRITE, {.write = {.data = {size, sent}}}};
        EQUAL(on_file("four", put)->nfs4_outcome_u.written.count, size);
        nfs4_operation get = {NFS4_READ, {.read.count = size}};
        const nfs4_got *got = &on_file("four", get)->nfs4_outcome_u.got;
        EQUAL(got->data.data_len, size);
        CHECK(memcmp(got->data.data_val, sent, size) == 0);
        free(sent);
    }
    EQUAL(info().read_chunks, COUNT(sizes));
    EQUAL(info().write_chunks, COUNT(sizes));
    EQUAL(info().long_calls + info().long_replies, 0);
}

int main(int argc, char **argv)
{
    if (argc < 4)
        return 2;
    nfs_address = argv[1];
    mount_address = argv[2];
    folder = argv[3];
    int failures = 0;
    struct suite suite = {"nfsd/", ~0U, 150, NULL, argv + 4};
    return !run_suite(&suite, &failures) || failures;
}
