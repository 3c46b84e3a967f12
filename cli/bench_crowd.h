/* --idle: connections that share the benchmark's loop and its server, and stay silent. */
#ifndef CLI_BENCH_CROWD_H
#define CLI_BENCH_CROWD_H

#include "session.h"

struct crowd {
    vbl_conn **conns;
    size_t count;
};

/* Returns an exit status. Call crowd_close even after a failure. */
int crowd_open(struct crowd *crowd, struct session *session, size_t count);
/* Adds to the result how many there are, and how many are on the same path as `busy`. */
void crowd_show(const struct crowd *crowd, const vbl_conn *busy);
void crowd_close(struct crowd *crowd, bool gently);

#endif
