/* sim_cluster xrc|rc COUNT [FIRST]   runs so many seeds; with TRACE set, it prints all that happens
 *
 * An odd seed connects in calm weather and counts queue pairs, and then the faults begin. An even
 * one has them from the start. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cluster.h"
#include "sim/socket.h"

#define HEAL_WITHIN (12 * SECOND)
#define KILLS 2

struct cluster cluster;

static bool xrc;
static int peak;

static int all_qps_on(int host)
{
    return qps_on(host, IBV_QPT_RC) + qps_on(host, IBV_QPT_XRC_SEND) +
           qps_on(host, IBV_QPT_XRC_RECV);
}

static void kill_rank(struct timer *timer)
{
    (void)timer;
    struct process *victim = cluster.ranks[below((uint64_t)RANKS)];
    faults.struck = true;
    if (!victim->ended)
        process_kill(victim, false);
}

static void break_qp(struct timer *timer)
{
    (void)timer;
    faults.struck = true;
    qp_break_one();
}

static void start_faults(struct timer *timer)
{
    (void)timer;
    cluster.talking = true;
    if (seed % 4 == 1 || seed % 4 == 2)
        faults_start(HEALING, HEAL_WITHIN);
    for (int i = 0; i < 24; i++)
        timer_set(NEW(struct timer), now + spread(10 * MS, 8 * SECOND),
                  i < KILLS ? kill_rank : break_qp);
}

static void count_qps(struct timer *timer)
{
    for (int host = 0; host < HOSTS; host++) {
        int rc = qps_on(host, IBV_QPT_RC), initiators = qps_on(host, IBV_QPT_XRC_SEND),
            targets = qps_on(host, IBV_QPT_XRC_RECV);
        REQUIRE(xrc ? !rc && initiators == PER_HOST * HOSTS && targets == RANKS
                    : rc == PER_HOST * (RANKS - 1) && !initiators && !targets,
                "host %d has %d RC queue pairs, %d initiators and %d targets", host, rc, initiators,
                targets);
        if (!host)
            printf("queue pairs per host: %d RC, %d initiators, %d targets; up to %d while "
                   "connecting\n",
                   rc, initiators, targets, peak);
    }
    start_faults(timer);
}

static void watch_connects(struct timer *timer)
{
    int count = all_qps_on(0);
    peak = MOST(peak, count);
    if (cluster.connected < 2 * PAIRS)
        timer_set(timer, now + 500 * US, watch_connects);
    else
        timer_set(timer, now + 100 * MS, count_qps);
}

static void run_seed(uint64_t number)
{
    static char names[RANKS][8];
    run_begin(number);
    call_time = 100; /* one simulated CPU stands for them all */
    faults_reset();
    net_begin();
    sockets_begin();
    devices_begin();
    for (int i = 0; i < HOSTS * CABLES; i++) {
        lacks_cm[i / CABLES] = false;
        device_add_xrc(&devices[i / CABLES][i % CABLES]);
    }
    cluster = (struct cluster){.scheme = xrc ? "rdma-xrc://" : "rdma://",
                               .manager = xrc ? "xrc" : "rdma-cm"};
    for (int i = 0; i < RANKS; i++) {
        snprintf(names[i], sizeof names[i], "rank%d", i);
        cluster.ranks[i] = process_start(names[i], i / PER_HOST, run_rank, &cluster.ranks[i]);
    }
    peak = 0;
    timer_set(NEW(struct timer), now + 5 * MS, seed % 2 ? watch_connects : start_faults);
    run_to_end();

    int pairs = 0;
    for (int a = 0; a < RANKS; a++) {
        for (int b = 0; b < a; b++) {
            bool complete = cluster.complete[a][b] && cluster.complete[b][a];
            REQUIRE(complete || cluster.ranks[a]->killed || cluster.ranks[b]->killed,
                    "ranks %d and %d are not done", a, b);
            pairs += complete;
        }
    }
    for (int host = 0; host < HOSTS; host++)
        REQUIRE(!all_qps_on(host), "queue pairs are left on host %d", host);
    REQUIRE(cluster.moves, "no fault reached a connection");
    printf("ok cluster_%s_seed_%" PRIu64 " (%d of %d pairs; %d changes of path, %d dials again)\n",
           xrc ? "xrc" : "rc", seed, pairs, PAIRS, cluster.moves, cluster.redials);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    uint64_t count = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
    uint64_t first = argc > 3 ? strtoull(argv[3], NULL, 10) : 1;
    xrc = count && !strcmp(argv[1], "xrc");
    if (!count || argc > 4 || (!xrc && strcmp(argv[1], "rc") != 0)) {
        fputs("usage: sim_cluster xrc|rc COUNT [FIRST_SEED]\n", stderr);
        return 2;
    }
    tracing = getenv("TRACE") != NULL;
    host_count = HOSTS;
    for (uint64_t number = first; number - first < count; number++)
        run_seed(number);
    return 0;
}
