/* ninep [NAME...] */
#include "rig.h"

#include <dirent.h>
#include <ftw.h>
#include <netinet/in.h>
#include <signal.h>

#undef KIB
#undef MIB
#undef COUNT
#include "ninep/codec.h"

vbl_9p_server *server;
vbl_9p_client *client;
struct vbl_9p_message reply;
char top[256], address[VBL_ADDRESS_MAX];
int port;
struct vbl_9p_operations operations;
atomic_bool gate_is_open;
atomic_int at_gate, files_alive;

static char all_tests[200];
static unsigned target;
static vbl_9p_directory *directory;

/* ---- The directory's operations, with a gate and a count ---- */

#define REAL (vbl_9p_directory_operations())

static int pass_gate(const struct vbl_9p_call *call, uint64_t offset)
{
    if (offset != SLOW)
        return 0;
    at_gate++;
    while (!gate_is_open && !(operations.interrupt && vbl_9p_interrupted(call)))
        usleep(500);
    at_gate--;
    return gate_is_open ? 0 : -EINTR;
}

static ssize_t gated_read(struct vbl_9p_call *call, void *file, void *to, size_t size, uint64_t at)
{
    int code = pass_gate(call, at);
    return code ? code : REAL->read(call, file, to, size, at);
}

static ssize_t gated_write(struct vbl_9p_call *call, void *file, const void *data, size_t size,
                           uint64_t at)
{
    int code = pass_gate(call, at);
    return code ? code : REAL->write(call, file, data, size, at);
}

static int counted(int code)
{
    files_alive += !code;
    return code;
}

static int counted_attach(struct vbl_9p_call *call, const char *name, void **file,
                          struct vbl_9p_qid *qid)
{
    return counted(REAL->attach(call, name, file, qid));
}

static int counted_walk(struct vbl_9p_call *call, void *from, const char *name, void **file,
                        struct vbl_9p_qid *qid)
{
    return counted(REAL->walk(call, from, name, file, qid));
}

static int counted_create(struct vbl_9p_call *call, void *in, const char *name, int flags,
                          uint32_t mode, void **file, struct vbl_9p_qid *qid)
{
    return counted(REAL->create(call, in, name, flags, mode, file, qid));
}

static int counted_release(struct vbl_9p_call *call, void *file)
{
    int code = REAL->release(call, file);
    files_alive--;
    return code;
}

/* ---- Servers and clients ---- */

void serve(struct vbl_9p_server_options options)
{
    char path[300], user[16];
    snprintf(top, sizeof top, "%s/XXXXXX", all_tests);
    CHECK(mkdtemp(top) && !chmod(top, 0755));
    snprintf(path, sizeof path, "%s/export", top);
    CHECK(!mkdir(path, 0777) && !chdir(path));
    EQUAL(vbl_9p_directory_open(&directory, path), 0);
    snprintf(user, sizeof user, "%u", getuid());
    options.size = sizeof options;
    options.operations = &operations;
    options.tree = directory;
    options.threads = options.threads ? options.threads : 8;
    if (!options.multi_user)
        options.user = !options.user ? user : *options.user ? options.user : NULL;

    struct vbl_listener_info info = VBL_INIT(info);
    EQUAL(vbl_9p_server_open(&server, &options), 0);
    EQUAL(vbl_9p_server_listen(server, "tcp://127.0.0.1:0", NULL, &info), 0);
    port = info.port;
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    if (target == ON_SHM) {
        snprintf(address, sizeof address, "shm://ninep-%d", getpid());
        EQUAL(vbl_9p_server_listen(server, address, NULL, NULL), 0);
    }
    EQUAL(vbl_9p_server_start(server), 0);
    if (!options.allow)
        client = connect_again();
}

vbl_9p_client *connect_with(struct vbl_9p_client_options options)
{
    vbl_9p_client *made;
    options.size = sizeof options;
    if (vbl_9p_client_open(&made, address, &options))
        return NULL;
    struct vbl_9p_client_info info = VBL_INIT(info);
    struct vbl_conn_info conn = VBL_INIT(conn);
    vbl_9p_client_info(made, &info);
    vbl_conn_info(info.conn, &conn);
    EQUAL(conn.path, target == ON_SHM ? VBL_SHM : VBL_TCP);
    return made;
}

vbl_9p_client *connect_again(void)
{
    vbl_9p_client *made = connect_with((struct vbl_9p_client_options){.depth = 1024});
    if (!made)
        fail("%s", vbl_last_error());
    return made;
}

int send_request(const struct vbl_9p_message *request)
{
    int tag = vbl_9p_send(client, request, 0);
    if (tag < 0)
        fail("%s", vbl_last_error());
    return tag;
}

int receive(int tag)
{
    if (vbl_9p_recv(client, tag, &reply, -1) < 0)
        fail("%s", vbl_last_error());
    return (int)reply.error;
}

uint32_t walk_to(const char *path)
{
    uint32_t fid;
    if (vbl_9p_walk(client, VBL_9P_ROOT, path, &fid, -1))
        fail("cannot walk to %s: %s", path, vbl_last_error());
    return fid;
}

uint32_t open_path(const char *path, uint32_t flags)
{
    uint32_t fid = walk_to(path);
    DO(OPEN, .fid = fid, .flags = flags);
    return fid;
}

void put_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && !fclose(file));
}

const char *text_of(const char *path)
{
    static char text[256];
    FILE *file = fopen(path, "r");
    if (!file)
        return "(missing)";
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    return text;
}

const char *read_text(uint32_t fid)
{
    static char text[256];
    DO(READ, .fid = fid, .count = sizeof text - 1);
    memcpy(text, reply.data, reply.count);
    text[reply.count] = 0;
    return text;
}

int descriptors(void)
{
    int count = 0;
    DIR *list = opendir("/proc/self/fd");
    while (readdir(list))
        count++;
    closedir(list);
    return count;
}

/* ---- Without the client ---- */

void raw_send(int fd, const struct vbl_9p_message *request)
{
    uint8_t bytes[1024];
    size_t size = vbl_9p_encode(request, bytes, sizeof bytes), data = vbl_9p_data_size(request);
    if (data)
        memcpy(bytes + size, request->data, data);
    EQUAL(write(fd, bytes, size + data), size + data);
}

bool raw_receive(int fd)
{
    static uint8_t bytes[VBL_9P_MSIZE_MAX];
    if (recv(fd, bytes, 4, MSG_WAITALL) != 4)
        return false;
    size_t size = bytes[0] | bytes[1] << 8 | bytes[2] << 16;
    EQUAL(recv(fd, bytes + 4, size - 4, MSG_WAITALL), size - 4);
    EQUAL(vbl_9p_decode(bytes, size, &reply), 0);
    return true;
}

int raw_open(bool bare)
{
    struct sockaddr_in to = {AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && !connect(fd, (struct sockaddr *)&to, sizeof to));
    if (bare)
        return fd;
    raw_send(fd, REQUEST(VERSION, .tag = NO_TAG, .count = VBL_9P_MSIZE_MAX, .text = "9P2000.L"));
    raw_send(fd, REQUEST(ATTACH, .fid2 = VBL_9P_NONE));
    CHECK(raw_receive(fd) && raw_receive(fd) && reply.type == VBL_9P_ATTACH + 1);
    return fd;
}

/* ---- The program ---- */

static void after(void)
{
    gate_is_open = true;
    vbl_9p_client_close(client);
    vbl_9p_server_close(server);
    vbl_9p_directory_close(directory);
    EQUAL(files_alive, 0);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *where)
{
    (void)status;
    (void)kind;
    (void)where;
    return remove(path);
}

int main(int argc, char **argv)
{
    umask(0);
    signal(SIGPIPE, SIG_IGN);
    snprintf(all_tests, sizeof all_tests, "%s/ninep-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    if (!mkdtemp(all_tests) || chmod(all_tests, 0755))
        return 1;
    operations = *REAL;
    operations.read = gated_read;
    operations.write = gated_write;
    operations.attach = counted_attach;
    operations.walk = counted_walk;
    operations.create = counted_create;
    operations.release = counted_release;

    int failures = 0, ran = 0;
    for (target = ON_TCP; target <= ON_SHM; target *= 2)
        ran += run_suite(&(struct suite){target == ON_TCP ? "tcp/" : "shm/", target, 60, after,
                                         argv + (argc > 0)},
                         &failures);
    nftw(all_tests, remove_one, 16, FTW_DEPTH | FTW_PHYS);
    return !ran || failures;
}
