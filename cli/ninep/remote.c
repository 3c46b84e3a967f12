#include "remote.h"

#include <errno.h>
#include <limits.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#define TIDY_MS 1000
#define LISTED_MAX ((size_t)256 << 20)
#define NAME_COST 32 /* in memory, besides its bytes */

static vbl_9p_client *volatile signalled_client;
static volatile sig_atomic_t signalled;

static void on_signal(int number)
{
    (void)number;
    signalled = 1;
    if (signalled_client)
        vbl_9p_client_interrupt(signalled_client);
}

/* Without SA_RESTART, so that a write to a full pipe ends too. */
static void handle_signals(void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

int remote_open(struct remote *remote, const struct session *session)
{
    const struct args *args = session->args;
    *remote = (struct remote){.args = args, .umask = umask(0)};
    umask(remote->umask);
    setlocale(LC_CTYPE, "");
    if (args->key_file && vbl_9p_is_standard(args->address))
        return misuse("tcp:// and rdma:// are 9P's standard wires, which take no key "
                      "(use the server's HOST:PORT)");
    struct vbl_9p_client_options options = VBL_INIT(
        options, .aname = args->aname, .msize = args->msize, .connection = &session->options);
    handle_signals(on_signal);
    int code = vbl_9p_client_open(&remote->client, args->address, &options);
    if (code)
        return code == -EINVAL ? misuse("%s", vbl_last_error()) : fail("%s", vbl_last_error());
    signalled_client = remote->client;

    struct vbl_9p_client_info info = VBL_INIT(info);
    vbl_9p_client_info(remote->client, &info);
    remote->chunk = (info.msize - VBL_9P_IO_HEAD_SIZE) & ~(size_t)(info.msize > 8192 ? 4095 : 0);
    remote->depth = info.depth;
    remote->began = remote->shown = now_ns();
    if (args->verbose)
        say("connected via %s, msize %zu", path_of(info.conn), info.msize);
    return STATUS_OK;
}

int remote_close(struct remote *remote)
{
    signalled_client = NULL;
    vbl_9p_client_close(remote->client);
    progress_clear();
    if (signalled)
        return fail("interrupted");
    if (remote->shows_progress && remote->files)
        say("%llu file%s, %.1f MiB in %.1f s", (unsigned long long)remote->files,
            remote->files == 1 ? "" : "s", (double)remote->bytes / MIB,
            (double)(now_ns() - remote->began) / 1e9);
    return remote->status;
}

bool remote_is_over(const struct remote *remote)
{
    return signalled || remote->lost;
}

int remote_fail(struct remote *remote, int code, const char *doing, const char *path)
{
    remote->status = STATUS_FAILED;
    if (remote_is_over(remote))
        return code;
    struct vbl_9p_client_info info = VBL_INIT(info);
    struct vbl_conn_info conn = VBL_INIT(conn);
    vbl_9p_client_info(remote->client, &info);
    vbl_conn_info(info.conn, &conn);
    remote->lost = *conn.error;
    fail("cannot %s %s: %s", doing, escaped(path ? path : "a file"),
         remote->lost ? vbl_last_error() : strerror(-code));
    return code;
}

/* ---- Requests ---- */

int remote_receive(struct remote *remote, int tag, struct vbl_9p_message *reply)
{
    int code = tag;
    if (tag >= 0)
        while ((code = vbl_9p_recv(remote->client, tag, reply, signalled ? TIDY_MS : -1)) == -EINTR)
            ;
    remote->lost |= code == -ETIMEDOUT && signalled;
    return code < 0 ? code : reply->type == VBL_9P_ERROR ? -(int)reply->error : 0;
}

int remote_call(struct remote *remote, const struct vbl_9p_message *request,
                struct vbl_9p_message *reply)
{
    struct vbl_9p_message unwanted;
    int tag = remote->lost ? -ECONNRESET : vbl_9p_send(remote->client, request, 0);
    return remote_receive(remote, tag, reply ? reply : &unwanted);
}

int remote_clunk(struct remote *remote, uint32_t fid)
{
    return remote_call(remote, REQUEST(CLUNK, .fid = fid), NULL);
}

int remote_find(struct remote *remote, uint32_t from, const char *path, uint32_t *fid,
                struct vbl_9p_attr *attr)
{
    struct vbl_9p_message reply;
    int code = remote_is_over(remote) ? -EINTR : vbl_9p_walk(remote->client, from, path, fid, -1);
    if (code)
        return code;
    code =
        remote_call(remote, REQUEST(GETATTR, .fid = *fid, .attr.valid = VBL_9P_GET_BASIC), &reply);
    if (code)
        remote_clunk(remote, *fid);
    else
        *attr = reply.attr;
    return code;
}

/* ---- Names ---- */

int names_add(struct remote *remote, struct names *names, const char *name)
{
    if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return 0;
    if (remote->listed > LISTED_MAX)
        return -EOVERFLOW;
    if (names->count == names->room) {
        char **more = reallocarray(names->at, 2 * names->room + 64, sizeof *more);
        if (!more)
            return -ENOMEM;
        names->at = more;
        names->room = 2 * names->room + 64;
    }
    if (!(names->at[names->count] = strdup(name)))
        return -ENOMEM;
    names->count++;
    remote->listed += strlen(name) + NAME_COST;
    return 0;
}

void names_free(struct remote *remote, struct names *names)
{
    for (size_t i = 0; i < names->count; i++) {
        remote->listed -= strlen(names->at[i]) + NAME_COST;
        free(names->at[i]);
    }
    free(names->at);
}

static int by_bytes(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static int read_names(struct remote *remote, uint32_t fid, struct names *names)
{
    struct vbl_9p_message reply;
    struct vbl_9p_entry entry = {0};
    int code = remote_call(remote, REQUEST(OPEN, .fid = fid, .flags = VBL_9P_O_RDONLY), NULL);
    for (int fruitless = 0; !code;) {
        size_t before = names->count;
        code = remote_call(
            remote,
            REQUEST(READDIR, .fid = fid, .offset = entry.next, .count = (uint32_t)remote->chunk),
            &reply);
        if (code || !reply.count)
            break;
        while (!code && (code = vbl_9p_next_entry(&reply, &entry)) > 0)
            code = names_add(remote, names, entry.name);
        /* Only "." and ".." can make a batch with no name. */
        if ((fruitless += names->count == before) > 2)
            code = -EPROTO;
        if (signalled)
            code = -EINTR;
    }
    return code;
}

int remote_list(struct remote *remote, uint32_t directory, struct names *names)
{
    uint32_t fid;
    int code = vbl_9p_walk(remote->client, directory, "", &fid, -1);
    if (code)
        return code;
    code = read_names(remote, fid, names);
    remote_clunk(remote, fid);
    if (!code && names->count)
        qsort(names->at, names->count, sizeof *names->at, by_bytes);
    return code;
}

bool is_plain_name(const char *name)
{
    return *name && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

char *join_path(const char *directory, const char *name)
{
    char *path;
    bool joined = !*directory || directory[strlen(directory) - 1] == '/';
    return asprintf(&path, "%s%s%s", directory, joined ? "" : "/", name) < 0 ? NULL : path;
}

static const char *last_step(const char *path)
{
    size_t end = strlen(path);
    while (end && path[end - 1] == '/')
        end--;
    const char *slash = memrchr(path, '/', end);
    return slash ? slash + 1 : path;
}

char *last_name(const char *path)
{
    char *name = strndup(last_step(path), strcspn(last_step(path), "/"));
    if (name && !is_plain_name(name))
        *name = 0;
    return name;
}

char *path_above(const char *path)
{
    return strndup(path, (size_t)(last_step(path) - path));
}

const char *escaped(const char *name)
{
    static char text[4 * PATH_MAX + 16];
    char *to = text;
    for (size_t left = strnlen(name, PATH_MAX), size; left; name += size, left -= size) {
        wchar_t letter;
        size = mbrtowc(&letter, name, left, &(mbstate_t){0});
        /* The marks of writing direction count as printable, but can disguise a name. */
        bool plain = size <= left && iswprint((wint_t)letter) && letter != '\\' &&
                     (letter < 0x202a || letter > 0x202e) && (letter < 0x2066 || letter > 0x2069);
        size = plain ? size : 1;
        to = plain ? mempcpy(to, name, size) : to + sprintf(to, "\\%03o", (unsigned char)*name);
    }
    *to = 0;
    return text;
}

void make_temporary_name(char name[32])
{
    snprintf(name, 32, ".verbline-%08x%08x", (unsigned)getpid(), (unsigned)now_ns());
}
