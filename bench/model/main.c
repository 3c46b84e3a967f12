/* model [OPTION...] [ROW...] prints how fast the library is on the timed card (card/card.h).
 * ./dev bench model builds it as build/bench/model/model, and stores its whole table.
 *
 *   model --alone --seconds 1 plain-64k    one row without its floor, as for perf
 *   LD_LIBRARY_PATH=DIR model              another libverbline.so.0
 *
 * The real library runs on two threads, in real time, so it needs two idle cores. If the floor of a
 * write is short of the wire, they were busy. The rows that copy differ by up to 0.1 between runs.
 *
 * - Options are the defaults, but between regions the receiver sets `large` and `large_depth`.
 * - Reads and writes keep 256 transfers or 8 MiB under way, whichever is less. With 16 READs, no
 *   program can read more than 16 ranges in a round trip.
 * - With four cards at each end, one loop moves batches of scattered ranges, and the share is of
 *   the sum of the wires. In the rows named slow, one card has a quarter of the speed.
 * - Copies are the bytes that both ends give to memcpy and memmove, for each byte that arrives.
 *   Control verbs are for each message. The ping-pong's time is half a round trip.
 * - A plain send is bound by its sender, which spends two thirds of its time copying into the
 *   replay log, and the rest on one SEND for each 8 KiB. */
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static const char USAGE[] =
    "usage: model [OPTION...] [ROW...]\n"
    "A ROW is a name from the table, or a pattern such as 'read-16k*'.\n"
    "  --rounds N       5\n"
    "  --seconds S      of each round; 0.06\n"
    "  --best           take the best round, for a rough figure on a busy machine\n"
    "  --alone          leave out the floor and memcpy, as for a profile\n"
    "  --large-depth N  of the rows between regions; 16\n"
    "  --round-trip US  in the rows whose names give none; 3\n"
    "  --reads N        the card's READ depth, likewise; 128";

static const struct {
    const char *name;
    double target; /* It is a share of the wire, or for a way that copies a ratio to memcpy. */
    size_t sizes[4];
} ways[] = {
    [REGIONS] = {"regions", 0.9, {64 * KIB, 256 * KIB, MIB}},
    [READS] = {"read", 0.9, {16 * KIB, 64 * KIB, MIB}},
    [WRITES] = {"write", 0.9, {16 * KIB, 64 * KIB, MIB}},
    [BORROWED] = {"borrowed", 0.8, {64 * KIB, MIB}},
    [PLAIN] = {"plain", 0.7, {64 * KIB, MIB}},
    [PING_PONG] = {"ping-pong", 0, {64}},
};

#define SPREAD_TARGET 0.85
#define BATCH_SIZE (16 * KIB * 20000)

static struct rounds rounds = {5, 0.06, false};
static size_t large_depth = 16;
static bool alone;
static char **patterns;
static int rows_run, rows_failed;

static bool is_wanted(const char *name)
{
    for (char **pattern = patterns; *pattern; pattern++)
        if (!fnmatch(*pattern, name, 0))
            return true;
    return !*patterns;
}

static void print_heading(void)
{
    printf("Modelled, not measured on a card: %g Gb/s each way, a round trip of %g µs, %d READs,\n"
           "and %g µs for a control verb. %s of %d rounds of %g s. memcpy is one core's, in\n"
           "pieces of the row's size, from %zu MiB to another %zu MiB.\n\n",
           card.bytes_per_ns * 8, card.round_trip_ns / 1000, card.read_depth,
           card.control_verb_ns / 1000, rounds.best ? "The best" : "Medians", rounds.count,
           rounds.seconds, WORKING_SET / MIB, WORKING_SET / MIB);
    puts("| row                    | verbline   | floor      | share                  "
         "| copies | control verbs | target       |\n"
         "|------------------------|------------|------------|------------------------"
         "|--------|---------------|--------------|");
}

static void print_speed(const struct workload *workload, double per_second)
{
    if (!per_second)
        printf("| %10s ", "");
    else if (workload->way == PING_PONG)
        printf("| %7.3f µs ", 1e6 / per_second);
    else
        printf("| %5.1f GB/s ", per_second * (double)workload->size / 1e9);
}

static void run_row(const char *name, const struct workload *workload)
{
    if (!is_wanted(name))
        return;
    rows_run++;
    bool copies = workload->way == BORROWED || workload->way == PLAIN;
    struct figures ours, bare = {0}, core = {0};
    if (!measure(LIBRARY, workload, rounds, &ours) ||
        (!alone && card.count == 1 && !measure(FLOOR, workload, rounds, &bare)) ||
        (!alone && copies && !measure(MEMCPY, workload, rounds, &core))) {
        printf("| %-22s | failed |\n", name);
        rows_failed++;
        return;
    }
    char share[64] = "", target[64] = "";
    double giga = (double)workload->size / 1e9, goal = ways[workload->way].target;
    if (workload->way == PING_PONG) {
        if (bare.per_second)
            snprintf(share, sizeof share, "%+.0f ns on the floor",
                     1e9 / ours.per_second - 1e9 / bare.per_second);
    } else if (!copies) {
        double ratio =
            ours.per_second * giga / card.bytes_per_ns / (card.count - 1 + card.last_speed);
        goal = card.count > 1 ? SPREAD_TARGET : goal;
        snprintf(share, sizeof share, "%.1f%% of the wire%s", 100 * ratio,
                 card.count > 1 ? "s" : "");
        snprintf(target, sizeof target, "%.0f%%%s", 100 * goal, ratio < goal ? ", missed" : "");
    } else if (core.per_second) {
        double ratio = ours.per_second / core.per_second;
        snprintf(share, sizeof share, "%.2f of memcpy's %.1f", ratio, core.per_second * giga);
        snprintf(target, sizeof target, "%.1f%s", goal, ratio < goal ? ", missed" : "");
    }
    printf("| %-22s ", name);
    print_speed(workload, ours.per_second);
    print_speed(workload, bare.per_second);
    printf("| %-22s | %6.2f | %13.3f | %-12s |\n", share, ours.copies, ours.control_verbs, target);
}

/* A round trip or a READ depth that is not 0 holds for these rows, and is part of their names. */
static void run_rows(enum way way, int round_trip_us, int read_depth)
{
    struct card_settings usual = card;
    card.round_trip_ns = round_trip_us ? round_trip_us * 1000 : card.round_trip_ns;
    card.read_depth = read_depth ? read_depth : card.read_depth;
    for (const size_t *size = ways[way].sizes; *size; size++) {
        char name[64], *end = name;
        end += sprintf(end, "%s", ways[way].name);
        if (*size >= KIB)
            end += sprintf(end, *size < MIB ? "-%zuk" : "-%zum", *size / (*size < MIB ? KIB : MIB));
        if (round_trip_us)
            end += sprintf(end, "-%dus", round_trip_us);
        if (read_depth)
            sprintf(end, "-%dreads", read_depth);
        if (card.count > 1)
            sprintf(end, "-%dcards%s", card.count, card.last_speed < 1 ? "-slow" : "");
        run_row(name, &(struct workload){way, *size, large_depth, card.count > 1 ? BATCH_SIZE : 0});
    }
    card = usual;
}

static double number_up_to(double least, double most)
{
    char *end;
    double number = strtod(optarg, &end);
    if (*end || !(number >= least && number <= most))
        give_up("model: %s is not a number from %g to %g", optarg, least, most);
    return number;
}

static void read_options(int argc, char **argv)
{
    static const struct option options[] = {{"rounds", required_argument, NULL, 'n'},
                                            {"seconds", required_argument, NULL, 's'},
                                            {"best", no_argument, NULL, 'b'},
                                            {"alone", no_argument, NULL, 'a'},
                                            {"large-depth", required_argument, NULL, 'l'},
                                            {"round-trip", required_argument, NULL, 't'},
                                            {"reads", required_argument, NULL, 'r'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 'n')
            rounds.count = (int)number_up_to(1, 1000);
        else if (option == 's')
            rounds.seconds = number_up_to(0.001, 3600);
        else if (option == 'b')
            rounds.best = true;
        else if (option == 'a')
            alone = true;
        else if (option == 'l')
            large_depth = (size_t)number_up_to(1, 64);
        else if (option == 't')
            card.round_trip_ns = 1000 * number_up_to(0, 10000);
        else if (option == 'r')
            card.read_depth = (int)number_up_to(1, 255);
        else if (option == 'h')
            exit(puts(USAGE) < 0);
        else
            give_up("%s", USAGE);
    }
    patterns = argv + optind;
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    read_options(argc, argv);
    print_heading();
    run_rows(REGIONS, 0, 0);
    for (enum way way = READS; way <= WRITES; way++) {
        run_rows(way, 0, 0);
        run_rows(way, 20, 0);
        run_rows(way, 0, 16);
        run_rows(way, 20, 16);
    }
    for (enum way way = BORROWED; way <= PING_PONG; way++)
        run_rows(way, 0, 0);
    card.count = MAX_CARDS;
    for (int slow = 0; slow < 2; slow++) {
        card.last_speed = slow ? 0.25 : 1;
        run_rows(READS, 0, 0);
        run_rows(WRITES, 0, 0);
    }
    if (!rows_run)
        give_up("model: no row has such a name");
    return rows_failed > 0;
}
