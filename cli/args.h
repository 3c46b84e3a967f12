/* The command line. A new option is a name here, a field in struct args and a row in args.c. */
#ifndef CLI_ARGS_H
#define CLI_ARGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum option_id {
    OPT_ECHO,
    OPT_THREADS,
    OPT_COUNT,
    OPT_INTERVAL,
    OPT_SIZE,
    OPT_TIME,
    OPT_BATCH,
    OPT_RANGES,
    OPT_LEND,
    OPT_RAILS,
    OPT_IDLE,
    OPT_CPU,
    OPT_JSON,
    OPT_LISTEN,
    OPT_READ_ONLY,
    OPT_USER,
    OPT_MULTI_USER,
    OPT_ATOMIC_APPEND,
    OPT_ALLOW,
    OPT_ANAME,
    OPT_MSIZE,
    OPT_LONG,
    OPT_RECURSIVE,
    OPT_REPORT,
    OPT_PROMOTE,
    OPT_SEED,
    OPT_NETWORKS,
    OPT_PORT,
    OPT_TIMEOUT,
    OPT_KEY_FILE,
    OPT_ENCRYPT,
    OPT_TRUST_NETWORK,
    OPT_USERS,
    OPT_LIVENESS,
    OPT_RESUME,
    OPT_ACK_DEADLINE,
    OPT_RESTARTABLE,
    OPT_METRICS,
    OPT_VERBOSE,
    OPT_HELP,
    OPT_VERSION,
    OPTION_COUNT
};

typedef uint64_t option_set;
_Static_assert(OPTION_COUNT <= 64, "a set has a bit for each option");

/* Sets of options: OPT(SIZE) | OPT(TIME). */
#define OPT(name) ((option_set)1 << OPT_##name)
#define LINK_OPTIONS                                                                               \
    (OPT(TIMEOUT) | OPT(KEY_FILE) | OPT(ENCRYPT) | OPT(TRUST_NETWORK) | OPT(USERS) |               \
     OPT(LIVENESS) | OPT(RESUME) | OPT(ACK_DEADLINE))
#define COMMON_OPTIONS (OPT(VERBOSE) | OPT(HELP) | OPT(VERSION))

/* Of an option that may be repeated. */
struct values {
    int count;
    const char *at[32];
};

struct args {
    char **words; /* all that is not an option */
    int word_count;
    const char *address; /* the word after the command's name, or NULL */
    const char *target;  /* the one after that */
    char **operands;     /* all of them */
    int operand_count;
    struct values key_files;
    const char *key_file; /* the first of those, or NULL */
    const char *users, *metrics;
    option_set given;
    bool restartable, echo, batch, lend, json, encrypt, trust_network, verbose, help, version;
    int count, ranges, rails, idle, cpu, threads, interval_ms, time_ms, timeout_ms, liveness_ms,
        resume_ms, ack_deadline_ms;
    size_t size, msize;
    struct values listen, allow;
    const char *user, *aname;
    bool read_only, multi_user, atomic_append, long_form, recursive;
    struct values networks;
    const char *report, *promote;
    int seed, port;
    const char *bad_option;      /* the word at which parsing stopped, or NULL */
    enum option_id bad_value_of; /* the option that it names, or OPTION_COUNT if none */
};

/* Options may come anywhere, but for those after the name of a program to run. */
void args_parse(struct args *args, int argc, char **argv);

/* Says what is wrong with bad_option, and suggests one of `possible`. Returns STATUS_MISUSE. */
int args_refuse(const struct args *args, option_set possible);

/* Checks that the options agree with each other. Returns a status, and has said what is wrong. */
int args_check(const struct args *args);

/* The long name of the first option in a set that is not empty. */
const char *args_name(option_set set);

/* For help: prints how the option is written, and returns the width of that. */
int args_show(FILE *out, enum option_id id);
const char *args_meaning(enum option_id id, const char *command);

#endif
