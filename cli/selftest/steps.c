/* What is tested on each route. The sizes lie around those at which the library changes its way of
 * sending, with enough on either side to allow for its headers.
 *
 * Each step asserts that its connection has the route's path and connection manager. A lost path
 * fails the step, unless the step brought that about.
 *
 *   empty            messages of no bytes
 *   inline           every size up to 257 bytes
 *   one buffer       every size from 40 below to 1 above 1, 2, 4 and 8 KiB
 *   several buffers  plain sends from 16 KiB to 8 MiB
 *   offered          64 KiB to 8 MiB from a region into a region, with a large_depth of 16
 *   in place         borrowed sends from a region, to a receiver that names no buffer
 *   reads, writes    1 byte to 4 MiB at odd addresses; the bytes on either side must not change
 *   resume           six rounds of messages, reads and writes, each with a dropped path
 *   revocation       a read and a write with a revoked handle must fail, and change nothing
 *   mixed            timed: random ways, sizes and offsets
 *   latency          timed: 64 bytes, one at a time
 *   ... bandwidth    timed: messages, reads and writes in pieces of 256 KiB
 *   close            an orderly end
 *
 * A fallback to copies fails reads and writes on rdma-cm and oob, and offered messages if the
 * device has memory windows. Bandwidth is timed in rounds of up to 16 MiB. On RDMA, rounds and
 * regions have 1 MiB if either end may lock less than 128 MiB. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "bench.h"
#include "selftest.h"

#define K 1024U
#define M (1024 * K)
#define HEADERS 40U     /* more than any that the library puts before a message */
#define PIECE (256 * K) /* the least that is always offered */
#define REVOKE_MS 1300  /* the owner waits 1 s for our device, and then does without */
#define REVOKE_TRIES 4
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static bool go(struct trial *trial, enum way way, bool to_client, uint32_t count, uint32_t size)
{
    return trial_round(trial, (struct round){way, to_client, .count = count, .size = size}, false);
}

/* A device moves the bytes of a transfer itself, and so does a process that has them mapped. */
static bool transfers_are_direct(const struct trial *trial)
{
    struct vbl_conn_info info = trial_info(trial);
    bool local = !trial->test->session->args->address;
    return !info.encrypted && !trial->route->refusals.reads &&
           (info.path == VBL_RDMA ? strcmp(info.manager, "xrc") != 0
                                  : info.path == VBL_SHM && local);
}

/* The library would fall back to copies, and hide a device that cannot do its part. */
static bool go_direct(struct trial *trial, struct round round)
{
    uint64_t before = trial->result->direct_bytes;
    if (!trial_round(trial, round, false))
        return false;
    bool offered = round.way == OFFERED && round.size >= PIECE && !trial->route->refusals.windows &&
                   trial->route->path == VBL_RDMA &&
                   (!round.to_client || !trial->test->session->args->address);
    uint64_t due = (uint64_t)round.count * (round.size - (offered ? VBL_HEAD_SIZE : 0));
    if (!(offered || round.way == ACCESSED) || !transfers_are_direct(trial) ||
        trial->result->direct_bytes - before >= due)
        return true;
    trial_fail(trial, "the bytes were copied, where they should have been moved in place");
    add_warning(trial->verdict);
    return false;
}

/* Each size that fits: one byte less, the size itself, and one more, from an odd address. */
static bool go_around(struct trial *trial, enum way way, bool to_client, const uint32_t *sizes)
{
    size_t room = (way == COPIED ? MOST_ROOM : trial->room) - K;
    for (; *sizes && *sizes <= room; sizes++) {
        struct round round = {way,        to_client,          .offset = 3,
                              .count = 3, .size = *sizes - 1, .growth = 1};
        if (*sizes > room / 3 || *sizes > M)
            round = (struct round){way, to_client, .offset = 3, .count = 1, .size = *sizes + 1};
        if (!go_direct(trial, round))
            return false;
    }
    return true;
}

static bool go_both_ways(struct trial *trial, enum way way, const uint32_t *sizes)
{
    return go_around(trial, way, false, sizes) && go_around(trial, way, true, sizes);
}

/* Each message is alone on the wire, so that its size decides how it is sent. */
static bool echo_each(struct trial *trial, uint32_t least, uint32_t most)
{
    struct round round = {ECHOED, .count = most - least + 1, .size = least, .growth = 1};
    return trial_round(trial, round, false);
}

/* ---- Messages ---- */

static bool test_empty(struct trial *trial)
{
    return echo_each(trial, 0, 0) && go(trial, COPIED, false, 300, 0) &&
           go(trial, COPIED, true, 300, 0);
}

static bool test_inline(struct trial *trial)
{
    return echo_each(trial, 1, 256 + 1);
}

/* These are the MTUs, and the size of a buffer. */
static bool test_one_buffer(struct trial *trial)
{
    for (uint32_t size = K; size <= 8 * K; size *= 2)
        if (!echo_each(trial, size - HEADERS, size + 1))
            return false;
    return true;
}

static bool test_several_buffers(struct trial *trial)
{
    static const uint32_t sizes[] = {16 * K, 64 * K, 256 * K, 2 * M, 8 * M, 0};
    return echo_each(trial, 16 * K - 2 * HEADERS, 16 * K - HEADERS / 2) &&
           go_both_ways(trial, COPIED, sizes);
}

static bool test_offered(struct trial *trial)
{
    static const uint32_t sizes[] = {64 * K, PIECE, M, 4 * M, 8 * M + VBL_HEAD_SIZE, 0};
    for (int to_client = 0; to_client < 2; to_client++)
        if (!go_direct(trial,
                       (struct round){OFFERED, (uint32_t)to_client, .count = 4, .size = PIECE}) ||
            !go(trial, OFFERED, to_client, BENCH_LARGE_DEPTH, 64 * K))
            return false;
    return go_both_ways(trial, OFFERED, sizes);
}

/* From 64 KiB on these are offered too, and declined. */
static bool test_in_place(struct trial *trial)
{
    static const uint32_t sizes[] = {K, 8 * K, 32 * K, 64 * K, PIECE, 0};
    return go_both_ways(trial, BORROWED, sizes);
}

/* ---- The peer's memory ---- */

static const uint32_t transfer_sizes[] = {2, 64, 256, K, 4 * K, 64 * K, M, 4 * M, 0};

static bool test_reads(struct trial *trial)
{
    return go_around(trial, ACCESSED, true, transfer_sizes);
}

static bool test_writes(struct trial *trial)
{
    return go_around(trial, ACCESSED, false, transfer_sizes);
}

static bool test_resume(struct trial *trial)
{
    static const enum way ways[] = {COPIED, OFFERED, ACCESSED};
    for (uint32_t i = 0; i < 2 * LENGTH(ways); i++) {
        unsigned epoch = trial_info(trial).epoch, losses = trial->losses;
        struct round round = {ways[i / 2], i % 2, .count = 4, .size = PIECE};
        if (!trial_round(trial, round, true) || !trial_is_on_route(trial))
            return false;
        trial->may_lose_path = false;
        if (trial->losses == losses || trial_info(trial).epoch == epoch)
            return trial_fail(trial, "the path was dropped, and yet no other took its place");
    }
    return true;
}

static const struct result *result_of(const struct trial *trial, bool (*run)(struct trial *))
{
    size_t i = 0;
    while (steps[i].run != run)
        i++;
    return &trial->route->results[i];
}

/* Our library would refuse a handle that it knows to be revoked, and the owner's guard would go
 * untested. So it gets no turn in which to learn that, and with a pause of 0 it gets all it needs.
 * Sets `status` to the transfer's. */
static bool access_revoked(struct trial *trial, bool reads, int pause_ms, int *status)
{
    struct side *side = &trial->side;
    if (!trial_prepare(trial, (struct round){ACCESSED, reads, .count = 1, .size = 4 * K}) ||
        !(pause_ms ? trial_tell : trial_ask)(trial, REVOKE))
        return false;
    nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000L}, NULL);
    trial->may_lose_path = pause_ms && trial->route->path == VBL_RDMA;
    *status = trial_transfer(trial, 0);
    if (!trial_settle(trial) || !trial_ask(trial, CHECK))
        return false;
    *status = *status ? *status : trial->transfer_status;
    if (reads)
        (*status ? round_check_seal : round_check)(side);
    if (*side->fault || *trial->answer.text)
        return trial_fail(trial, "a revoked handle still reaches the memory: %s%s", side->fault,
                          trial->answer.text);
    bool granted = trial_get_grant(trial);
    trial->may_lose_path = false;
    return granted;
}

/* A transfer that succeeds with the old bytes was in time, as the owner was slow to revoke. */
static bool is_refused(struct trial *trial, bool reads, int pause_ms)
{
    int status = 0;
    for (int tries = pause_ms ? REVOKE_TRIES : 1; tries-- && !status; pause_ms *= 2)
        if (!access_revoked(trial, reads, pause_ms, &status))
            return false;
    return status == -EBADF ||
           trial_fail(trial, "a transfer with a revoked handle %s%s",
                      status ? "failed wrongly: " : "succeeded", status ? strerror(-status) : "");
}

/* A device ends the path when it meets a key that is gone, so that takes a way to resume. */
static bool test_revocation(struct trial *trial)
{
    bool by_device = trial->route->path == VBL_RDMA && transfers_are_direct(trial);
    bool resumes = result_of(trial, test_resume)->verdict.outcome == PASSED;
    for (int reads = 0; reads < 2; reads++)
        if (!is_refused(trial, reads, 0) ||
            ((resumes || !by_device) && !is_refused(trial, reads, by_device ? REVOKE_MS : 200)))
            return false;
    return go_direct(trial, (struct round){ACCESSED, .count = 1, .size = 4 * K});
}

/* ---- Timed steps ---- */

static uint64_t end_of_slice(const struct trial *trial)
{
    return now_ns() + (uint64_t)trial->test->slice_ms * 1000000;
}

static uint32_t below(uint64_t *state, uint32_t limit)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(*state >> 33) % limit;
}

/* The rounds are the same in every run, so a failure can be repeated. */
static bool test_mixed(struct trial *trial)
{
    uint64_t state = 1, end = end_of_slice(trial);
    do {
        struct round round = {.way = COPIED + below(&state, WAYS - COPIED)};
        round.to_client = below(&state, 2);
        round.offset = below(&state, 4 * K);
        round.size = 1 + below(&state, 2U << below(&state, 19));
        round.count = 1 + below(&state, round.size < K ? K : M / round.size);
        if (!trial_round(trial, round, false))
            return false;
    } while (now_ns() < end);
    return true;
}

static bool test_latency(struct trial *trial)
{
    struct histogram *times = &trial->round_trips_ns;
    uint64_t end = end_of_slice(trial);
    memset(times, 0, sizeof *times);
    uint32_t count = 16;
    do {
        if (!go(trial, ECHOED, false, count, 64))
            return false;
        count *= count < K ? 2 : 1;
    } while (now_ns() < end);
    trial->result->p50_us = histogram_percentile(times, 50) / 2e3;
    trial->result->p99_us = histogram_percentile(times, 99) / 2e3;
    return true;
}

/* The clock stands while memory is filled and checked. Rounds grow, so a slow device ends in time.
 */
static bool measure(struct trial *trial, enum way way, bool to_client)
{
    uint64_t end = end_of_slice(trial), ns = 0;
    uint32_t count = 4, most = (uint32_t)((trial->room - K) / PIECE);
    do {
        if (!go(trial, way, to_client, count, PIECE))
            return false;
        ns += trial->round_ns;
        count = 2 * count < most ? 2 * count : most;
    } while (now_ns() < end);
    trial->result->mib_per_s = (double)trial->result->bytes / MIB * 1e9 / (double)ns;
    return true;
}

static bool measure_messages(struct trial *trial)
{
    return measure(trial, OFFERED, false);
}

static bool measure_reads(struct trial *trial)
{
    return measure(trial, ACCESSED, true);
}

static bool measure_writes(struct trial *trial)
{
    return measure(trial, ACCESSED, false);
}

/* Offers come before borrowed sends, since a declined one holds the next ones back. */
const struct step steps[] = {
    {"empty", test_empty},
    {"inline", test_inline},
    {"one buffer", test_one_buffer},
    {"several buffers", test_several_buffers},
    {"offered", test_offered},
    {"in place", test_in_place},
    {"reads", test_reads},
    {"writes", test_writes},
    {"resume", test_resume},
    {"revocation", test_revocation},
    {"mixed", test_mixed},
    {"latency", test_latency},
    {"message bandwidth", measure_messages},
    {"read bandwidth", measure_reads},
    {"write bandwidth", measure_writes},
    {"close", trial_hang_up},
    {0},
};

_Static_assert(LENGTH(steps) == MOST_STEPS + 1, "a route has a result for each step");

static bool begin(struct trial *trial)
{
    return trial_connect(trial) && trial_is_on_route(trial) && trial_get_grant(trial);
}

/* A step that stops halfway leaves the two ends out of step, so the next gets a new connection.
 * So it does if a resume has led to another device. After a timeout the rest would only take as
 * long again. */
void run_steps(struct trial *trial)
{
    struct route *route = trial->route;
    bool in_step = false, all_passed = true;
    for (size_t i = 0; steps[i].name && !trial->timed_out; i++) {
        progress("  %s", steps[i].name);
        trial->verdict = &route->verdict;
        if (caught_signal() || (!in_step && !begin(trial)))
            return;
        trial->result = &route->results[i];
        trial->verdict = &trial->result->verdict;
        trial->side.round = (struct round){0};
        in_step = steps[i].run(trial) && (trial->closed || trial_is_on_route(trial));
        if (in_step)
            trial->verdict->outcome = PASSED;
        all_passed &= in_step || trial->verdict->outcome == UNAVAILABLE;
        if (in_step && !trial->closed)
            in_step = strcmp(trial_info(trial).device, route->device) == 0;
    }
    if (all_passed)
        route->verdict.outcome = PASSED;
}
