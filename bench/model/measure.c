/* Each measurement has a process of its own. Its two ends run without end, each on a core, while
 * the first thread sleeps and reads their counters between the rounds. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

#define WARM_UP 0.05 /* This and the next are in seconds. */
#define PATIENCE 10
#define MOST_WARM_UPS 6

struct side {
    struct counter copied;
    bool is_client;
    enum subject subject;
    const struct workload *workload;
    struct end *end;
};

struct sample {
    double at, arrived, copied, control_verbs;
};

static struct side sides[2];

static void take_core(bool second)
{
    cpu_set_t allowed, one;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2)
        give_up("the model needs two cores");
    int core = -1;
    for (int wanted = 1 + second; wanted;)
        wanted -= CPU_ISSET(++core, &allowed) != 0;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
}

static void copy_for_ever(size_t size)
{
    uint8_t *to = make_memory(size), *from = make_memory(size);
    for (uint64_t i = 0;; i++, add_to(&arrived, 1))
        memcpy(to + place_of(i, size), from + place_of(i, size), size);
}

static void *run_side(void *context)
{
    struct side *side = context;
    take_core(side->is_client);
    pthread_setname_np(pthread_self(), side->is_client ? "client" : "server");
    copied = &side->copied;
    while (side->subject == LIBRARY)
        take_turn(side->end, -1);
    if (side->subject == FLOOR)
        run_floor(side->is_client);
    else if (side->is_client)
        copy_for_ever(side->workload->size);
    return NULL;
}

static struct sample sample_after(double seconds)
{
    struct timespec time = {(time_t)seconds, (long)(seconds * 1e9) % 1000000000};
    nanosleep(&time, NULL);
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (struct sample){(double)time.tv_sec + (double)time.tv_nsec / 1e9, (double)arrived.value,
                           (double)(sides[0].copied.value + sides[1].copied.value),
                           (double)card_control_verbs};
}

/* Pools grow for a while after the first arrival, which shows as control verbs. */
static struct sample warm_up(void)
{
    struct sample before, after = sample_after(0);
    for (double began = after.at; !after.arrived; after = sample_after(0.002))
        if (after.at - began > PATIENCE)
            give_up("nothing has arrived in %d s", PATIENCE);
    int left = MOST_WARM_UPS;
    do {
        before = after;
        after = sample_after(WARM_UP);
    } while (--left && after.control_verbs > before.control_verbs);
    return after;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static struct figures run(enum subject subject, const struct workload *workload,
                          struct rounds rounds)
{
    if (subject == FLOOR)
        open_floor(workload);
    for (int i = 0; i < 2; i++) {
        sides[i] = (struct side){.is_client = i, .subject = subject, .workload = workload};
        if (subject == LIBRARY)
            sides[i].end = (i ? open_client : open_server)(workload);
        if (pthread_create(&(pthread_t){0}, NULL, run_side, &sides[i]))
            give_up("cannot start a thread");
    }
    double rates[rounds.count];
    struct sample first = warm_up(), last = first;
    for (int i = 0; i < rounds.count; i++) {
        struct sample next = sample_after(rounds.seconds);
        rates[i] = (next.arrived - last.arrived) / (next.at - last.at);
        last = next;
    }
    qsort(rates, (size_t)rounds.count, sizeof *rates, compare);
    double count = last.arrived - first.arrived;
    if (!count)
        give_up("nothing arrived in any round");
    return (struct figures){rates[rounds.best ? rounds.count - 1 : rounds.count / 2],
                            (last.copied - first.copied) / count / (double)workload->size,
                            (last.control_verbs - first.control_verbs) / count};
}

bool measure(enum subject subject, const struct workload *workload, struct rounds rounds,
             struct figures *figures)
{
    struct figures *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = shared == MAP_FAILED ? -1 : fork();
    if (child < 0)
        give_up("cannot start a process: %m");
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        *shared = run(subject, workload, rounds);
        _exit(0);
    }
    int status;
    waitpid(child, &status, 0);
    *figures = *shared;
    munmap(shared, sizeof *shared);
    return !status;
}
