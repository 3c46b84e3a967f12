/* A machine with one RDMA card that does nothing, linked in place of rdma-core. */
#ifndef COUNTS_PROVIDER_H
#define COUNTS_PROVIDER_H

#include <stdint.h>

struct tally {
    uint64_t doorbells, send_completions, clock_reads, epoll_calls;
};

extern struct tally tally;
/* The clock moves only when the workload moves it, so that every run is the same. */
extern uint64_t clock_ns;

__attribute__((noreturn)) void give_up(const char *why);

#endif
