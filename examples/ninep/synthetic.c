/* Serves a tree that is on no disk: synthetic tcp://127.0.0.1:5640
 *
 *   hello   a greeting
 *   bell    a read waits until someone writes to it, and gets what was written */
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <verbline/9p.h>

static const char greeting[] = "hello from verbline\n";

enum { ROOT, HELLO, BELL, FILES };

static struct file {
    const char *name;
    uint32_t mode;
    size_t size;
} files[FILES] = {{"..", S_IFDIR | 0555, 0},
                  {"hello", S_IFREG | 0444, sizeof greeting - 1},
                  {"bell", S_IFREG | 0666, 0}};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t rung;
    unsigned rings;
    char words[256];
    size_t size;
} bell = {.lock = PTHREAD_MUTEX_INITIALIZER, .rung = PTHREAD_COND_INITIALIZER};

static struct vbl_9p_qid qid_of(const struct file *file)
{
    return (struct vbl_9p_qid){.type = S_ISDIR(file->mode) ? VBL_9P_QID_DIRECTORY : VBL_9P_QID_FILE,
                               .path = (uint64_t)(file - files) + 1};
}

static int walk(struct vbl_9p_call *call, void *from, const char *name, void **to,
                struct vbl_9p_qid *qid)
{
    (void)call;
    for (struct file *file = files; file < files + FILES; file++) {
        if (name && strcmp(name, ".") != 0 ? strcmp(name, file->name) == 0 : file == from) {
            *to = file;
            *qid = qid_of(file);
            return 0;
        }
    }
    return -ENOENT;
}

static int attach(struct vbl_9p_call *call, const char *name, void **file, struct vbl_9p_qid *qid)
{
    (void)name;
    return walk(call, &files[ROOT], NULL, file, qid);
}

static int getattr(struct vbl_9p_call *call, void *handle, struct vbl_9p_attr *attr)
{
    const struct file *file = handle;
    attr->qid = qid_of(file);
    attr->mode = file->mode;
    attr->uid = call->uid;
    attr->size = file->size;
    attr->links = 1;
    return 0;
}

/* A shell's > truncates. */
static int setattr(struct vbl_9p_call *call, void *file, const struct vbl_9p_attr *attr)
{
    (void)call;
    uint64_t owner = VBL_9P_SET_MODE | VBL_9P_SET_UID | VBL_9P_SET_GID;
    return file == &files[BELL] && !(attr->valid & owner) ? 0 : -EPERM;
}

static int list(struct vbl_9p_call *call, void *file, uint64_t offset, vbl_9p_listing *listing)
{
    (void)call;
    (void)file;
    for (uint64_t i = offset > HELLO ? offset : HELLO; i < FILES; i++)
        if (!vbl_9p_listing_add(
                listing, &(struct vbl_9p_entry){qid_of(&files[i]), i + 1, DT_REG, files[i].name}))
            break;
    return 0;
}

static ssize_t copy(void *to, size_t room, const char *from, size_t size, uint64_t offset)
{
    if (offset >= size)
        return 0;
    size = size - offset < room ? size - offset : room;
    memcpy(to, from + offset, size);
    return (ssize_t)size;
}

/* It may simply block: the server finds another thread for other requests. */
static ssize_t read_file(struct vbl_9p_call *call, void *file, void *to, size_t size,
                         uint64_t offset)
{
    if (file == &files[HELLO])
        return copy(to, size, greeting, sizeof greeting - 1, offset);
    pthread_mutex_lock(&bell.lock);
    unsigned rings = bell.rings;
    while (!offset && bell.rings == rings && !vbl_9p_interrupted(call))
        pthread_cond_wait(&bell.rung, &bell.lock);
    ssize_t got =
        !offset && bell.rings == rings ? -EINTR : copy(to, size, bell.words, bell.size, offset);
    pthread_mutex_unlock(&bell.lock);
    return got;
}

static ssize_t write_file(struct vbl_9p_call *call, void *file, const void *data, size_t size,
                          uint64_t offset)
{
    (void)call;
    (void)offset;
    if (file != &files[BELL] || size > sizeof bell.words)
        return file == &files[BELL] ? -EFBIG : -EACCES;
    pthread_mutex_lock(&bell.lock);
    memcpy(bell.words, data, bell.size = size);
    bell.rings++;
    pthread_cond_broadcast(&bell.rung);
    pthread_mutex_unlock(&bell.lock);
    return (ssize_t)size;
}

static void interrupt(void *tree)
{
    (void)tree;
    pthread_mutex_lock(&bell.lock);
    pthread_cond_broadcast(&bell.rung);
    pthread_mutex_unlock(&bell.lock);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: synthetic ADDRESS\n");
        return 2;
    }
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    struct vbl_9p_operations operations =
        VBL_INIT(operations, .attach = attach, .walk = walk, .getattr = getattr, .setattr = setattr,
                 .readdir = list, .read = read_file, .write = write_file, .interrupt = interrupt);
    struct vbl_9p_server_options options = VBL_INIT(options, .operations = &operations);
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_9p_server *server = NULL;
    bool failed = vbl_9p_become(NULL) < 0 || vbl_9p_server_open(&server, &options) < 0 ||
                  vbl_9p_server_listen(server, argv[1], NULL, &info) < 0 ||
                  vbl_9p_server_start(server) < 0;
    if (failed) {
        fprintf(stderr, "%s\n", vbl_last_error());
    } else {
        fprintf(stderr, "listening on %s\n", info.address);
        sigwait(&signals, &(int){0});
    }
    vbl_9p_server_close(server);
    return failed;
}
