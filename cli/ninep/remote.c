/* The connection of a 9P command: its requests, its failures and signals. */
#include "remote.h"

#include <errno.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define TIDY_MS 1000

static vbl_9p_client *volatile signalled_client;
static volatile sig_atomic_t signalled;
static void (*tell_session)(int);

static void on_signal(int number)
{
    signalled = 1;
    tell_session(number);
    if (signalled_client)
        vbl_9p_client_interrupt(signalled_client);
}

/* Without SA_RESTART, so that a write to a full pipe ends too. */
static void handle_signals(void)
{
    static const int numbers[] = {SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                  SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU};
    struct sigaction action = {.sa_handler = on_signal}, before;
    sigaction(SIGTERM, NULL, &before);
    tell_session = before.sa_handler;
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (!sigaction(numbers[i], NULL, &before) && before.sa_handler != SIG_IGN) /* for nohup */
            sigaction(numbers[i], &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* the write fails instead */
}

int remote_open(struct remote *remote, const struct session *session)
{
    const struct args *args = session->args;
    *remote = (struct remote){.args = args};
    setlocale(LC_CTYPE, "");
    if (args->key_file && vbl_9p_is_standard(args->address))
        return misuse("tcp:// and rdma:// are 9P's standard wires, which take no key "
                      "(use the server's HOST:PORT)");
    struct vbl_9p_client_options options = VBL_INIT(
        options, .aname = args->aname, .msize = args->msize, .connection = &session->options);
    handle_signals();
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

static struct vbl_conn_info connection_of(const struct remote *remote)
{
    struct vbl_9p_client_info info = VBL_INIT(info);
    struct vbl_conn_info conn = VBL_INIT(conn);
    vbl_9p_client_info(remote->client, &info);
    vbl_conn_info(info.conn, &conn);
    return conn;
}

bool remote_is_cut_off(const struct remote *remote)
{
    return remote->lost || *connection_of(remote).error;
}

int remote_fail(struct remote *remote, int code, const char *doing, const char *path)
{
    remote->status = STATUS_FAILED;
    if (remote_is_over(remote))
        return code;
    remote->lost = remote_is_cut_off(remote);
    fail("cannot %s %s: %s", doing, escaped(path ? path : "a file"),
         remote->lost ? vbl_last_error() : strerror(-code));
    return code;
}

int remote_refuse(struct remote *remote, const char *doing, const char *path, const char *why)
{
    remote->status = fail("cannot %s %s: %s", doing, escaped(path), why);
    return -EPERM;
}

void remote_refuse_copy(struct remote *remote, const char *from, const char *to, const char *why)
{
    char *first = strdup(escaped(from));
    remote->status = fail("cannot copy %s to %s: %s", first ? first : "a file", escaped(to), why);
    free(first);
}

bool remote_is_this_host(const struct remote *remote)
{
    struct vbl_conn_info conn = connection_of(remote);
    struct vbl_address_info ours = address_parts(conn.local), theirs = address_parts(conn.remote);
    return conn.path == VBL_SHM || strncmp(theirs.host, "127.", strlen("127.")) == 0 ||
           (*theirs.host && strcmp(ours.host, theirs.host) == 0);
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

int remote_walk(struct remote *remote, uint32_t from, const char *path, uint32_t *fid)
{
    return remote_is_over(remote) ? -EINTR : vbl_9p_walk(remote->client, from, path, fid, -1);
}

int remote_find(struct remote *remote, uint32_t from, const char *path, uint32_t *fid,
                struct vbl_9p_attr *attr)
{
    struct vbl_9p_message reply;
    int code = remote_walk(remote, from, path, fid);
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
