/* 9p serve: exports a directory until SIGINT or SIGTERM, and then answers the operations that have
 * begun.
 *
 * On shm://, only the user who started the server may dial, or whoever has the key or is named by
 * --users. A server that root has started counts as root's there, whichever user it acts as, so no
 * other user can dial it. That holds with --multi-user too, where whoever is let in may claim to be
 * any user. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "metrics.h"
#include "remote.h"

struct serving {
    struct session *session;
    vbl_9p_directory *directory;
    vbl_9p_server *server;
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

static int refused_by_library(int code)
{
    return code == -EINVAL ? misuse("%s", vbl_last_error()) : fail("%s", vbl_last_error());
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
                 .threads = args->threads, .msize = args->msize, .loop = &loop,
                 .atomic_append = args->atomic_append);
    int code = vbl_9p_directory_open(&serving->directory, args->operands[0]);
    if (!code && !args->multi_user)
        code = vbl_9p_become(args->user);
    options.tree = serving->directory;
    if (!code)
        code = vbl_9p_server_open(&serving->server, &options);
    free(allow);
    return code ? refused_by_library(code) : STATUS_OK;
}

static int listen_on(struct serving *serving, int index)
{
    const char *address = serving->session->args->listen.at[index];
    struct vbl_options options = serving->session->options;
    if (vbl_9p_is_standard(address)) {
        options.keyring = NULL;
        options.encrypt = options.trust_network = false;
    }
    serving->listeners[index].size = sizeof serving->listeners[index];
    int code = vbl_9p_server_listen(serving->server, address, &options, &serving->listeners[index]);
    return code ? refused_by_library(code) : STATUS_OK;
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

static int add_metrics(void *server, vbl_metrics *page)
{
    return vbl_9p_server_metrics(server, page);
}

int run_9p_serve(struct session *session)
{
    const struct args *args = session->args;
    struct serving serving = {.session = session};
    int status = check_usage(args);
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    umask(0);
    if (status == STATUS_OK)
        status = session_keep_key(session); /* the server's user may be unable to read it */
    if (status == STATUS_OK)
        status = create(&serving);
    for (int i = 0; i < args->listen.count && status == STATUS_OK; i++)
        status = listen_on(&serving, i);
    if (status == STATUS_OK)
        status = metrics_start(session, add_metrics, serving.server);
    if (status == STATUS_OK) {
        session_become_server(session);
        say_user(args, geteuid() == 0);
        for (int i = 0; i < args->listen.count; i++)
            announce_listener(args, &serving.listeners[i]);
        if (vbl_9p_server_start(serving.server) < 0)
            status = fail("%s", vbl_last_error());
    }
    while (status == STATUS_OK && !session->stopped && !session->broken)
        session_next(session, -1);
    metrics_stop();
    vbl_9p_server_close(serving.server);
    vbl_9p_directory_close(serving.directory);
    return session->broken ? STATUS_FAILED : status;
}
