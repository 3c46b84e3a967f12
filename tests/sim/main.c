/* sim COUNT [FIRST]   runs so many seeds
 * sim -v SEED         runs one, and prints all that happens
 * sim -d COUNT        prints a digest of each seed, to compare two commits call for call
 *
 * Every 50th seed runs twice, to check that it replays exactly. The run ends with a count of each
 * fault, path and outcome. */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "rdma.h"
#include "scenario.h"
#include "socket.h"

/* From so many seeds on, everything must have happened; and later, every call must have failed. */
#define COVERS_KINDS 800
#define COVERS_CALLS 100000
#define REPLAY_EVERY 50

extern struct tally first_tally[] __asm__("__start_tallies");
extern struct tally after_tallies[] __asm__("__stop_tallies");

static uint64_t run_seed(uint64_t number)
{
    run_watch();
    run_begin(number);
    faults_reset();
    net_begin();
    sockets_begin();
    devices_begin();
    scenario_begin();
    uint64_t digest = run_to_end();
    verdict();
    return digest;
}

static int by_name(const void *a, const void *b)
{
    const struct tally *left = a, *right = b;
    return left->kind != right->kind ? (int)left->kind - (int)right->kind
                                     : strcmp(left->name, right->name);
}

/* Returns whether the seeds did all that they are meant to. */
static bool report(uint64_t seeds)
{
    bool covered = true;
    qsort(first_tally, (size_t)(after_tallies - first_tally), sizeof *first_tally, by_name);
    for (const struct tally *each = first_tally; each < after_tallies; each++) {
        const char *name = each->name + (strncmp(each->name, "sim_", 4) != 0 ? 0 : 4);
        bool is_call = each->kind == FAILED_CALL;
        if (is_call && !each->calls)
            continue;
        printf("%12" PRIu64 "  %s%s\n", each->count, is_call ? "failed call: " : "", name);
        if (!each->count && each->kind != MAY_HAPPEN &&
            seeds >= (is_call ? COVERS_CALLS : COVERS_KINDS)) {
            printf("FAIL coverage: never happened: %s\n", name);
            covered = false;
        }
    }
    return covered;
}

static bool read_number(const char *text, uint64_t *number)
{
    char *end;
    *number = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end;
}

int main(int argc, char **argv)
{
    uint64_t count = 1, first = 1;
    tracing = argc == 3 && !strcmp(argv[1], "-v");
    bool digests = argc == 3 && !strcmp(argv[1], "-d");
    if (argc < 2 || argc > 3 || (!tracing && !read_number(argv[1 + digests], &count)) || !count ||
        (argc == 3 && !digests && !read_number(argv[2], &first))) {
        fputs("usage: sim COUNT [FIRST_SEED]\n       sim -v SEED\n       sim -d COUNT\n", stderr);
        return 2;
    }
    /* Giving memory back to the kernel after each seed would take longer than the seed. */
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    for (uint64_t number = first; number - first < count; number++) {
        uint64_t digest = run_seed(number);
        if (digests)
            printf("digest %" PRIu64 " %016" PRIx64 "\n", number, digest);
        if (number % REPLAY_EVERY == 0 && !tracing)
            REQUIRE(run_seed(number) == digest, "a replay goes another way");
    }
    if (!tracing && !report(count))
        return 1;
    printf("ok seeds_%" PRIu64 "_to_%" PRIu64 "\n", first, first + count - 1);
    return 0;
}
