/* Eight processes on each of eight hosts, with a connection between every two.
 *
 *   main.c  the weather, and the count of queue pairs
 *   rank.c  what one process does, and its checks
 *
 * Each end sends six messages over some ten seconds. In every seed two processes are killed and 22
 * queue pairs fail, and half of the seeds have healing weather too. Every pair of survivors must
 * get all its bytes. A connection that was up before the first fault may end only because its peer
 * was killed. */
#ifndef SIM_CLUSTER_H
#define SIM_CLUSTER_H

#include "sim/faults.h"
#include "sim/rdma.h"

#define PER_HOST 8
#define RANKS (HOSTS * PER_HOST)
#define PAIRS (RANKS * (RANKS - 1) / 2)

struct cluster {
    const char *scheme, *manager;
    struct process *ranks[RANKS];
    int listening, connected; /* the latter counts ends */
    bool talking;             /* until then, connections only stay open */
    bool complete[RANKS][RANKS];
    int moves, redials;
};

extern struct cluster cluster;

/* Its argument is its place in cluster.ranks. */
void *run_rank(void *place);

#endif
