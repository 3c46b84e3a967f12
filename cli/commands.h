/* The commands. Each returns the exit status. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "session.h"

int run_listen(struct session *session);
int run_connect(struct session *session);
int run_echo(struct session *session);
int run_echo_threads(struct session *session);
int run_ping(struct session *session);
int run_bench_serve(struct session *session);
int run_bench_latency(struct session *session);
int run_bench_rate(struct session *session);
int run_bench_bandwidth(struct session *session);
int run_bench_connect(struct session *session);
int run_doctor(struct session *session);
int run_forward(struct session *session);
int run_keygen(struct session *session);

/* The doctor shows the library's log as part of its result. */
void doctor_step(const char *line);

#endif
