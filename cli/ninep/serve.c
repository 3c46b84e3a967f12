/* 9p serve: exports a directory until a signal comes. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "remote.h"

#define FORWARDED_PORT "5641"

struct serving {
    struct session *session;
    vbl_9p_directory *directory;
    vbl_9p_server *server;
    char key_file[32]; /* a copy that the server's user can read */
    struct vbl_listener_info listeners[sizeof(struct values) / sizeof(char *)];
};

static void on_log(void *context, enum vbl_log_level level, const char *line)
{
    (void)context;
    (void)level;
    say("verbline: %s", line);
}

static void raise_limit(int resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit))
        return;
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(resource, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}))
        setrlimit(resource, &limit);
}

static int copy_key(struct serving *serving, const char *file)
{
    char bytes[4096];
    FILE *in = fopen(file, "re");
    size_t size = in ? fread(bytes, 1, sizeof bytes, in) : 0;
    int copy = in && !ferror(in) ? memfd_create("key", MFD_CLOEXEC) : -1;
    bool copied = copy >= 0 && write(copy, bytes, size) == (ssize_t)size;
    int status =
        copied ? STATUS_OK : fail("cannot read the key file %s: %s", file, strerror(errno));
    explicit_bzero(bytes, sizeof bytes);
    if (in)
        fclose(in);
    snprintf(serving->key_file, sizeof serving->key_file, "/proc/self/fd/%d", copy);
    return status;
}

static int refused_by_library(const struct serving *serving, int code)
{
    const char *why = vbl_9p_last_error();
    const char *copy = *serving->key_file ? strstr(why, serving->key_file) : NULL;
    if (copy)
        return fail("%.*s%s%s", (int)(copy - why), why, serving->session->args->key_file,
                    copy + strlen(serving->key_file));
    return code == -EINVAL ? misuse("%s", why) : fail("%s", why);
}

static int check_usage(const struct args *args)
{
    bool keyed = false;
    for (int i = 0; i < args->listen.count; i++)
        keyed |= !vbl_9p_is_standard(args->listen.at[i]);
    if (!args->listen.count)
        return misuse("9p serve needs --listen, as in --listen rdma://0.0.0.0:5640");
    if (args->key_file && !keyed)
        return misuse("tcp:// and rdma:// are 9P's standard wires, which take no key "
                      "(listen on HOST:PORT)");
    if (args->user && args->multi_user)
        return misuse("--user and --multi-user exclude each other");
    return STATUS_OK;
}

static int create(struct serving *serving)
{
    const struct args *args = serving->session->args;
    char *allow = NULL;
    size_t size;
    FILE *list = args->allow.count ? open_memstream(&allow, &size) : NULL;
    for (int i = 0; list && i < args->allow.count; i++)
        fprintf(list, "%s,", args->allow.at[i]);
    if (args->allow.count && (!list || fclose(list)))
        return fail("out of memory");

    struct vbl_loop_options loop =
        VBL_INIT(loop, .log = on_log, .log_level = args->verbose ? VBL_LOG_DEBUG : VBL_LOG_WARNING);
    struct vbl_9p_server_options options =
        VBL_INIT(options, .operations = vbl_9p_directory_operations(), .read_only = args->read_only,
                 .user = args->user, .multi_user = args->multi_user, .allow = allow,
                 .threads = args->threads, .msize = args->msize, .loop = &loop);
    int code = vbl_9p_directory_open(&serving->directory, args->operands[0]);
    if (!code && !args->multi_user)
        code = vbl_9p_become(args->user);
    options.tree = serving->directory;
    if (!code)
        code = vbl_9p_server_create(&serving->server, &options);
    free(allow);
    return code ? refused_by_library(serving, code) : STATUS_OK;
}

static int listen_on(struct serving *serving, int index)
{
    const char *address = serving->session->args->listen.at[index];
    struct vbl_options options = serving->session->options;
    bool keyed = options.key_file && !vbl_9p_is_standard(address);
    options.key_file = keyed ? serving->key_file : NULL;
    options.encrypt &= keyed;
    serving->listeners[index].size = sizeof serving->listeners[index];
    int code = vbl_9p_server_listen(serving->server, address, &options, &serving->listeners[index]);
    return code ? refused_by_library(serving, code) : STATUS_OK;
}

/* The kernel takes only a numeric address. */
static void host_to_mount(const char *address, char *host, size_t size)
{
    const char *start = strstr(address, "://");
    start = start ? start + 3 : address;
    const char *end = strrchr(start, ':');
    int brackets = *start == '[';
    snprintf(host, size, "%.*s", end ? (int)(end - start) - 2 * brackets : 0, start + brackets);
    if (!*host || !strcmp(host, "0.0.0.0") || !strcmp(host, "::") || !strcmp(host, "*"))
        snprintf(host, size, "SERVER_IP");
}

static void announce_own(const struct args *args, const struct vbl_listener_info *info,
                         const char *host)
{
    char address[2 * VBL_ADDRESS_MAX];
    const char *scheme = strstr(info->address, "://");
    if (info->port && !strcmp(host, "SERVER_IP"))
        snprintf(address, sizeof address, "%.*s%s:%d",
                 scheme ? (int)(scheme + 3 - info->address) : 0, info->address, host, info->port);
    else
        snprintf(address, sizeof address, "%s", info->address);
    say("listening on %s", info->address);
    if (!scheme && *info->why_not_rdma)
        say("  without rdma: %s", info->why_not_rdma);
    say("  verbline forward tcp+raw://127.0.0.1:" FORWARDED_PORT " %s%s%s &", address,
        args->key_file ? " --key-file " : "", args->key_file ? args->key_file : "");
    say("  mount -t 9p -o trans=tcp,port=" FORWARDED_PORT "%s 127.0.0.1 /mnt",
        args->read_only ? ",ro" : "");
}

static void announce(const struct args *args, const struct vbl_listener_info *info)
{
    char host[VBL_ADDRESS_MAX];
    host_to_mount(info->address, host, sizeof host);
    if (!vbl_9p_is_standard(info->address)) {
        announce_own(args, info, host);
        return;
    }
    const char *wire = vbl_path_name(info->paths);
    say("listening on %s%s", wire, strstr(info->address, "://"));
    say("  mount -t 9p -o trans=%s,port=%d%s %s /mnt", wire, info->port,
        args->read_only ? ",ro" : "", host);
    if (strchr(host, ':'))
        say("  Linux mounts rdma:// over IPv4 only, and before 6.15 tcp:// too");
    if (args->key_file)
        say("  this listener takes no key: whoever reaches it gets in");
}

/* Otherwise the first that anybody hears of it is "Permission denied" on a client. */
static void say_user(const struct args *args, bool was_root)
{
    const char *path = args->operands[0];
    if (args->multi_user)
        say("exporting %s as the user that each client claims to be", path);
    else if (!args->user && was_root)
        say("exporting %s as the user nobody (see --user and --multi-user)", path);
    else
        say("exporting %s", path);
    if (!args->multi_user &&
        faccessat(AT_FDCWD, path, args->read_only ? R_OK | X_OK : R_OK | W_OK | X_OK, AT_EACCESS))
        say("  warning: the server's user may not %s it",
            args->read_only ? "read" : "read or change");
}

int run_9p_serve(struct session *session)
{
    const struct args *args = session->args;
    struct serving serving = {.session = session};
    int status = check_usage(args);
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    umask(0);
    if (status == STATUS_OK && args->key_file)
        status = copy_key(&serving, args->key_file);
    if (status == STATUS_OK)
        status = create(&serving);
    for (int i = 0; i < args->listen.count && status == STATUS_OK; i++)
        status = listen_on(&serving, i);
    if (status == STATUS_OK) {
        say_user(args, geteuid() == 0);
        for (int i = 0; i < args->listen.count; i++)
            announce(args, &serving.listeners[i]);
        if (vbl_9p_server_start(serving.server) < 0)
            status = fail("%s", vbl_9p_last_error());
    }
    while (status == STATUS_OK && !session->stopped && !session->broken)
        session_next(session, -1);
    vbl_9p_server_destroy(serving.server);
    vbl_9p_directory_close(serving.directory);
    return session->broken ? STATUS_FAILED : status;
}
