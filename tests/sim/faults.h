/* What goes wrong in a run, and when. */
#ifndef SIM_FAULTS_H
#define SIM_FAULTS_H

#include "sim.h"

/* STALLS stops processes for up to 150 s. HEALING has links that go down, partitions (also
 * one-way), drops of RDMA alone, MTU black holes, loss, delay, TCP resets, queue-pair errors,
 * removed devices and stalls, which are all over within 12 s. FAILING fails system calls, verbs and
 * allocations. HARSH has all of these for up to 150 s, and processes that are killed, vanish or
 * restart.
 *
 * In the first three, a connection that both ends had before the first fault must complete without
 * error. In STALLS that holds with resuming off too. */
enum weather {
    CALM,
    STALLS,  /* processes stop for minutes, and nothing else */
    HEALING, /* paths break, and all is well again within `heal_within` */
    FAILING, /* calls fail */
    HARSH,   /* anything, for any time */
};

/* The first fault comes soon after. */
void faults_start(enum weather weather, uint64_t heal_within);
void faults_reset(void);
/* What has happened so far. */
extern struct faults {
    bool struck;
    bool stalled;
    void (*mourn)(const struct process *process); /* hears of each that is killed */
} faults;

/* Faults are timed by this more than by the clock, so that they strike while there is work. */
void faults_see_traffic(void);
bool faults_fail_call(const char *name);

#endif
