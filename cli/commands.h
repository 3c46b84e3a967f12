/* The commands. Each returns the exit status. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "session.h"

struct operands {
    int least, most;
    const char *usage, *in_words;
};

/* A row without `run` is a group, such as "bench", and comes before its commands. */
struct command {
    const char *name; /* one word or two */
    int (*run)(struct session *session);
    option_set options;
    const struct operands *operands;
    const char *summary, *details, *examples;
};

static const struct operands one_address = {1, 1, "ADDRESS", "an address, such as localhost:7471"};

/* Each ends with an empty row. */
extern const struct command bench_commands[], mesh_commands[], ninep_commands[], ps_commands[],
    rpc_commands[], run_commands[];

int run_listen(struct session *session);
int run_connect(struct session *session);
int run_echo(struct session *session);
int run_echo_threads(struct session *session);
int run_ping(struct session *session);
int run_doctor(struct session *session);
int run_selftest(struct session *session);
int run_forward(struct session *session);
int run_keygen(struct session *session);

/* The doctor shows the library's log as part of its result. */
void doctor_step(const char *line);

#endif
