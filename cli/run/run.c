/* verbline run: sets the variables that libverbline-run reads, and becomes the program. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "log.h"
#include "reach.h"
#include "report.h"

#ifndef LIBRARY_FOLDER
#define LIBRARY_FOLDER "../lib"
#endif
#define LIBRARY "libverbline-run.so"
#define MAX_NETWORKS_TEXT 512

/* These are the shell's. */
enum { STATUS_CANNOT_RUN = 126, STATUS_NOT_FOUND = 127 };

/* It is beside the command in a build, and with the other libraries once installed. */
static bool find_library(char path[PATH_MAX])
{
    char self[PATH_MAX], candidate[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", self))
        return false;
    *strrchr(self, '/') = 0;
    snprintf(candidate, sizeof candidate, "%s/" LIBRARY, self);
    if (realpath(candidate, path))
        return true;
    snprintf(candidate, sizeof candidate, "%s/" LIBRARY_FOLDER "/" LIBRARY, self);
    return realpath(candidate, path);
}

static int set_preload(void)
{
    char path[PATH_MAX], *list;
    if (!find_library(path))
        return fail("cannot find " LIBRARY " beside the command or in " LIBRARY_FOLDER);
    if (strpbrk(path, " :"))
        return fail("LD_PRELOAD cannot name %s (move it to a path without a space or a colon)",
                    path);
    const char *others = getenv("LD_PRELOAD");
    if (others && strstr(others, LIBRARY))
        return STATUS_OK;
    /* The others come first, so that their calls to libc pass through it too. */
    if (asprintf(&list, "%s%s%s", others ? others : "", others && *others ? ":" : "", path) < 0)
        return fail("out of memory");
    setenv("LD_PRELOAD", list, 1);
    free(list);
    return STATUS_OK;
}

/* The program may change its directory. */
static int set_file(const char *variable, const char *name)
{
    char path[PATH_MAX];
    if (!realpath(name, path))
        return fail("cannot use %s: %s (name a file, not a pipe)", name, strerror(errno));
    setenv(variable, path, 1);
    return STATUS_OK;
}

static int set_report(const char *name)
{
    int fd = open(name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (fd < 0)
        return fail("cannot write the report to %s: %s", name, strerror(errno));
    close(fd);
    if (*name == '/')
        return setenv("VERBLINE_RUN_REPORT", name, 1);
    return set_file("VERBLINE_RUN_REPORT", name);
}

static void set_number(const char *variable, int number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    setenv(variable, text, 1);
}

/* A listener checks the networks and the key as the relay will, and this one serves nobody. */
static int check_for_relay(const char *networks, const char *key_file)
{
    struct vbl_options options = VBL_INIT(options, .networks = networks, .key_file = key_file);
    vbl_loop *loop = NULL;
    vbl_listener *listener;
    char address[64];
    snprintf(address, sizeof address, "shm://run-check-%d", getpid());
    int status = vbl_loop_open(&loop, NULL) || vbl_listen(loop, address, &options, &listener)
                     ? fail("%s", vbl_last_error())
                     : STATUS_OK;
    vbl_loop_close(loop);
    return status;
}

static int set_networks(const struct args *args)
{
    char list[MAX_NETWORKS_TEXT] = "";
    size_t length = 0;
    for (int i = 0; i < args->networks.count && length < sizeof list; i++)
        length += (size_t)snprintf(list + length, sizeof list - length, "%s%s", i ? "," : "",
                                   args->networks.at[i]);
    if (length >= sizeof list)
        return misuse("--networks takes less than %zu characters in all", sizeof list);
    for (int i = 0; i < VBL_KEYS_MAX; i++) {
        char variable[32];
        const char *file = args->key_files.at[i];
        snprintf(variable, sizeof variable,
                 i ? "VERBLINE_RUN_KEY_FILE_%d" : "VERBLINE_RUN_KEY_FILE", i + 1);
        if (!file)
            unsetenv(variable);
        else if (set_file(variable, file) || check_for_relay(list, file))
            return STATUS_FAILED;
    }
    setenv("VERBLINE_RUN_NETWORKS", list, 1);
    set_number("VERBLINE_RUN_TRUST_NETWORK", args->trust_network);
    return STATUS_OK;
}

static int check_options(const struct args *args)
{
    const char *promote = args->promote;
    if (promote && strcmp(promote, "late") != 0 && strcmp(promote, "now") != 0 &&
        strcmp(promote, "random") != 0)
        return misuse("--promote takes late, now or random");
    if (args->networks.count && !args->key_file)
        return misuse("--networks needs --key-file (make a key with verbline keygen)");
    if (!args->networks.count && (args->given & (OPT(KEY_FILE) | OPT(PORT))))
        return misuse("--%s is for other hosts, and needs --networks",
                      args->key_file ? "key-file" : "port");
    if (args->port > UINT16_MAX)
        return misuse("--port takes a number from 1 to 65535");
    return STATUS_OK;
}

static int run_program(struct session *session)
{
    const struct args *args = session->args;
    int status = check_options(args);
    if (status || (args->networks.count && (status = set_networks(args))) ||
        (args->report && (status = set_report(args->report))) || (status = set_preload()))
        return status;
    if (args->promote)
        setenv("VERBLINE_RUN_PROMOTE", args->promote, 1);
    if (args->given & OPT(SEED))
        set_number("VERBLINE_RUN_SEED", args->seed);
    if (args->port)
        set_number("VERBLINE_RUN_PORT", args->port);
    if (args->verbose)
        set_number("VERBLINE_RUN_VERBOSE", 1);

    const char *name = args->operands[0], *obstacle = out_of_reach(name);
    if (obstacle)
        say("verbline: %s is %s, so its connections stay on TCP", name, obstacle);
    log_finish();
    args->operands[args->operand_count] = NULL;
    execvp(name, args->operands);
    status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN;
    fail("cannot run %s: %s", name, strerror(errno));
    return status;
}

static const struct operands program = {1, INT_MAX, "-- PROGRAM...", "a program to run"};

const struct command run_commands[] = {
    {"run", run_program,
     OPT(REPORT) | OPT(NETWORKS) | OPT(KEY_FILE) | OPT(TRUST_NETWORK) | OPT(PORT) | OPT(PROMOTE) |
         OPT(SEED),
     &program, "move an unchanged program's TCP to shared memory or RDMA",
     "A connection leaves TCP only if the program at its other end runs like this too. Options "
     "end at the program's name. The command becomes the program, so the pid, the signals and "
     "the exit status are the program's. The status is 127 if it is not found, and 126 if it "
     "cannot be run.",
     "  verbline run -- redis-server\n"
     "  verbline run --networks 10.0.0.0/8 --key-file cluster.key -- redis-cli -h db\n"},
    {0},
};
