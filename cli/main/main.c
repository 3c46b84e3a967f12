/* The table of commands, their help, and the way from a command line to one of them. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "log.h"
#include "result.h"

static const struct operands maybe_address = {0, 1, "[ADDRESS]", "one address at most"};
static const struct operands two_addresses = {2, 2, "LISTEN TARGET",
                                              "an address to listen on and one to connect to"};
static const struct operands file = {1, 1, "FILE", "the name of a new file"};

static const struct command core_commands[] = {
    {"listen", run_listen, LINK_OPTIONS | OPT(ECHO) | OPT(THREADS) | OPT(METRICS), &one_address,
     "take one connection; join it to stdin and stdout",
     "  verbline listen :7471 </dev/null >copy.iso\n"
     "  verbline listen :7471 --echo\n"},
    {"connect", run_connect, LINK_OPTIONS, &one_address,
     "make a connection; join it to stdin and stdout",
     "  verbline connect server:7471 <disk.iso\n"
     "  tar c photos | verbline connect rdma://server:7471\n"},
    {"ping", run_ping, LINK_OPTIONS | OPT(COUNT) | OPT(INTERVAL) | OPT(SIZE) | OPT(JSON),
     &one_address, "time round trips to `listen --echo`",
     "  verbline ping server:7471\n"
     "  verbline ping rdma://server:7471 -c 60 -i 1s --size 4k\n"},
    {"doctor", run_doctor, LINK_OPTIONS | OPT(RAILS) | OPT(JSON), &maybe_address,
     "check this machine, and each path to `listen --echo`",
     "  verbline doctor\n"
     "  verbline doctor server:7471\n"},
    {"selftest", run_selftest, LINK_OPTIONS | OPT(TIME) | OPT(JSON), &maybe_address,
     "test each device, or each path to `bench serve`",
     "  verbline selftest\n"
     "  verbline selftest server:7471 --json\n"},
    {"forward", run_forward, LINK_OPTIONS | OPT(RESTARTABLE) | OPT(METRICS), &two_addresses,
     "join each connection to a new one to TARGET",
     "  verbline forward tcp+raw://127.0.0.1:6380 server:7471\n"
     "  verbline forward :7471 tcp+raw://127.0.0.1:6379\n"},
    {"keygen", run_keygen, 0, &file, "make a key for --key-file",
     "  verbline keygen cluster.key\n"},
    {0},
};

static const struct command *const tables[] = {
#ifdef WITH_RUN
    run_commands,
#endif
    core_commands,  ps_commands, bench_commands,
#ifdef WITH_MESH
    mesh_commands,
#endif
#ifdef WITH_NINEP
    ninep_commands,
#endif
#ifdef WITH_RPC
    rpc_commands,
#endif
    NULL,
};

/* All the tables' rows, and an empty one. */
static struct command commands[48];

static void join_tables(void)
{
    struct command *to = commands;
    for (const struct command *const *table = tables; *table; table++)
        for (const struct command *row = *table; row->name; row++)
            *to++ = *row;
}

static const char addresses[] =
    "  HOST:PORT            the best path: shared memory, then RDMA, then TCP\n"
    "  rdma://HOST:PORT     that path only; likewise tcp://HOST:PORT and shm://NAME\n"
    "  tcp+raw://HOST:PORT  plain TCP, for a peer that is not verbline\n"
    "  HOST is a name, an IPv4 address or [an IPv6 address]. A listener without one\n"
    "  takes every address, and port 0 picks a free port.\n";

static bool in_group(const struct command *command, const char *word)
{
    size_t length = strcspn(command->name, " ");
    return strlen(word) == length && strncmp(command->name, word, length) == 0;
}

static const struct command *find(const struct args *args)
{
    for (const struct command *command = commands; command->name; command++) {
        const char *space = strchr(command->name, ' ');
        if (in_group(command, args->words[0]) &&
            (!space || (args->word_count > 1 && strcmp(space + 1, args->words[1]) == 0)))
            return command;
    }
    return NULL;
}

/* Describes the commands from `first` up to `end`. */
static void help(FILE *out, const struct command *first, const struct command *end)
{
    option_set options = COMMON_OPTIONS;
    fputs("Usage:\n", out);
    for (const struct command *command = first; command < end; command++) {
        fprintf(out, "  verbline %s %-*s  %s\n", command->name, 22 - (int)strlen(command->name),
                command->operands->usage, command->summary);
        options |= command->options;
    }
    fputs("\nOptions:\n", out);
    args_help(out, options, first + 1 == end ? first->name : NULL);
    if (options & LINK_OPTIONS)
        fprintf(out, "\nAddresses:\n%s", addresses);
    fputs("\nExamples:\n", out);
    for (const struct command *command = first; command < end; command++)
        fputs(command->examples, out);
}

/* Answers a command line that names no command, or only the first word of some. */
static int help_with_group(const struct args *args)
{
    const char *group = args->word_count ? args->words[0] : NULL;
    const struct command *first = commands;
    while (first->name && group && !in_group(first, group))
        first++;
    const struct command *end = first;
    while (end->name && (!group || in_group(end, group)))
        end++;
    if (first == end)
        return misuse("unknown command '%s'", group);
    if (args->word_count > 1)
        return misuse("unknown command '%s %s'", group, args->words[1]);
    help(args->help ? stdout : stderr, first, end);
    return args->help ? STATUS_OK : STATUS_MISUSE;
}

static int prepare_process(void)
{
    /* A socket must not take the number of a closed standard descriptor. Read-only, so that input
     * is empty and output fails rather than vanishes. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            return fail("cannot open /dev/null: %s", strerror(errno));
    /* A write then fails, and we can say why and tell the peer. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Without this, rdma-core keeps its memory for the objects of a card that has been reset. */
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
    return STATUS_OK;
}

static int run(struct args *args)
{
    const struct command *command = args->word_count ? find(args) : NULL;
    /* Another program must get the process as it was started. */
    bool execs = command && !strcmp(command->name, "run");
    if (!execs && prepare_process() != STATUS_OK)
        return STATUS_FAILED;
    if (args->version) {
        printf("verbline %s\n", vbl_version());
        return STATUS_OK;
    }
    if (!command)
        return help_with_group(args);
    if (args->help) {
        help(stdout, command, command + 1);
        return STATUS_OK;
    }

    int used = strchr(command->name, ' ') ? 2 : 1;
    option_set foreign = args->given & ~(command->options | COMMON_OPTIONS);
    if (foreign)
        return misuse("%s has no option --%s", command->name, args_name(foreign));
    const struct operands *operands = command->operands;
    int count = args->word_count - used;
    if (count > operands->most)
        return misuse("%s takes %s; '%s' is extra", command->name, operands->usage,
                      args->words[used + operands->most]);
    if (count < operands->least)
        return misuse("%s needs %s", command->name, operands->in_words);
    args->address = count > 0 ? args->words[used] : NULL;
    args->target = count > 1 ? args->words[used + 1] : NULL;
    args->operands = args->words + used;
    args->operand_count = count;
    if (execs)
        return command->run(&(struct session){.args = args});

    /* The commands that have metrics are the servers. */
    if ((command->options & OPT(METRICS)) || command->run == run_connect)
        report_never_wait();
    result_choose(args->json);
    struct session session;
    int status = session_open(&session, args, command->run == run_doctor ? doctor_step : NULL);
    if (status == STATUS_OK) {
        status = command->run(&session);
        session_close(&session);
    }
    return status;
}

int main(int argc, char **argv)
{
    join_tables();
    struct args args;
    int status = args_parse(&args, argc, argv);
    if (status == STATUS_OK)
        status = run(&args);
    if (fflush(stdout) != 0 || ferror(stdout))
        status = fail("cannot write to standard output");
    log_finish();
    /* It was caught only to tell the peers and to tidy up. */
    if (caught_signal() == SIGHUP) {
        signal(SIGHUP, SIG_DFL);
        raise(SIGHUP);
    }
    return status;
}
