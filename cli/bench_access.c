/* bench read and bench write */
#include <endian.h>
#include <stdlib.h>

#include "bench_client.h"
#include "commands.h"
#include "result.h"

#define TRANSFERS_AT_ONCE 16
#define TRANSFERS_MOST 1024 /* the library's limit */
#define RANGES_MOST 16000000
#define RAILS_WAIT_MS 1000

static bool get_handle(struct bench *bench)
{
    uint64_t size = htole64(bench->size), handle = 0;
    const struct vbl_event *reply = ask(bench, &size, sizeof size);
    if (!reply)
        return false;
    if (reply->size < sizeof handle)
        return give_up(bench, BENCH_STRANGER);
    memcpy(&handle, reply->data, sizeof handle);
    bench->handle = le64toh(handle);
    if (!handle)
        fail("the server grants no memory: %.*s", (int)(reply->size - sizeof handle),
             (const char *)reply->data + sizeof handle);
    return handle || give_up(bench, NULL);
}

/* A range has the same offset at both ends, and they come in a random order. */
static bool scatter(struct bench *bench)
{
    size_t size = bench->size / bench->range_count;
    struct vbl_range *ranges = bench->ranges = malloc(bench->range_count * sizeof *ranges);
    if (!ranges)
        return give_up(bench, "out of memory");
    unsigned short seed[3] = {0};
    for (size_t i = 0; i < bench->range_count; i++) {
        size_t other = (size_t)nrand48(seed) % (i + 1);
        if (other < i)
            ranges[i] = ranges[other];
        ranges[other] = (struct vbl_range){bench->region, (char *)bench->message + i * size, size,
                                           bench->handle, i * size};
    }
    return true;
}

static size_t rails_of(const struct bench *bench)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(bench->conn, &info);
    return info.rail_count ? info.rail_count : 1;
}

static bool prepare(struct bench *bench)
{
    if (!get_handle(bench))
        return false;
    /* The rails that were asked for may take longer than the warm-up. */
    for (int ms = 0; ms < RAILS_WAIT_MS && rails_of(bench) < (size_t)bench->session->args->rails;
         ms += 10)
        if (session_await(bench->session, VBL_MESSAGE, 10))
            return give_up(bench, "the server spoke out of turn");
    return !bench->session->broken && (!bench->range_count || scatter(bench));
}

static int start_transfer(const struct bench *bench)
{
    if (bench->ranges)
        return (bench->reads ? vbl_remote_readv : vbl_remote_writev)(bench->conn, bench->ranges,
                                                                     bench->range_count, NULL);
    const struct vbl_transfer transfer = {.region = bench->region,
                                          .local = bench->message,
                                          .size = bench->size,
                                          .handle = bench->handle};
    return (bench->reads ? vbl_remote_read : vbl_remote_write)(bench->conn, &transfer);
}

static bool check_transfers(struct bench *bench)
{
    if (bench->reads)
        return pattern_holds(bench->message, bench->size, SERVER_PATTERN) ||
               give_up(bench, "what was read differs from the server's memory");
    const struct vbl_event *reply = ask(bench, "", 0);
    return reply && ((reply->size == 1 && *(const char *)reply->data) ||
                     give_up(bench, "the server's memory differs from what was written"));
}

/* Keeps `at_once` under way, all between the same two buffers. */
static bool run_transfers(struct bench *bench)
{
    struct session *session = bench->session;
    int under_way = 0;
    for (bool more = true; more || under_way; under_way--, bench->count++) {
        for (; more && under_way < bench->at_once; under_way++)
            if (start_transfer(bench) < 0)
                return give_up(bench, vbl_last_error());
        const struct vbl_event *done = session_await(session, VBL_DONE, -1);
        if (!done)
            return false;
        if (done->status < 0) {
            fail("a %s failed: %s", bench->name, strerror(-done->status));
            session_await(session, VBL_MESSAGE, 0); /* says why, if the connection has ended */
            return give_up(bench, NULL);
        }
        if (session->next == session->count)
            more = has_time(bench, now_ns());
    }
    return true;
}

static void show_transfers(const struct bench *bench, double seconds)
{
    double rate = (double)bench->count / seconds;
    double mib_per_s = rate * (double)bench->size / MIB;
    char ranges[40] = "", rails[40] = "";
    if (bench->ranges)
        snprintf(ranges, sizeof ranges, " in %zu ranges", bench->range_count);
    if (rails_of(bench) > 1)
        snprintf(rails, sizeof rails, " on %zu rails", rails_of(bench));
    text("%s via %s%s, %zu bytes%s, %d at a time%s: %.*f transfers/s, %.1f MiB/s", bench->name,
         bench->path, rails, bench->size, ranges, bench->at_once,
         was_direct(bench) ? ", direct" : "", rate < 100 ? 2 : 0, rate, mib_per_s);
    json_count("ranges", bench->ranges ? bench->range_count : 1);
    json_count("rails", rails_of(bench));
    json_count("at_once", (uint64_t)bench->at_once);
    json_bool("direct", was_direct(bench));
    json_count("transfers", bench->count);
    json_number("transfers_per_s", rate);
    json_number("mib_per_s", mib_per_s);
}

static int run_access(struct session *session, bool reads)
{
    const struct args *args = session->args;
    struct bench bench = {.name = reads ? "read" : "write",
                          .request = BENCH_ACCESS,
                          .prepare = prepare,
                          .check = check_transfers,
                          .run = run_transfers,
                          .show = show_transfers,
                          .size = args->given & OPT(SIZE) ? args->size : BULK_SIZE,
                          .at_once = args->given & OPT(COUNT) ? args->count
                                     : args->ranges           ? 1
                                                              : TRANSFERS_AT_ONCE,
                          .range_count = (size_t)args->ranges,
                          .reads = reads};
    if (bench.at_once > TRANSFERS_MOST)
        return misuse("--count takes at most %d here", TRANSFERS_MOST);
    size_t count = args->ranges ? bench.range_count : 1;
    if (count > RANGES_MOST || bench.size > BENCH_ACCESS_MOST / count)
        return misuse("a transfer takes at most 1GiB in all, in at most %d ranges", RANGES_MOST);
    bench.size *= count;
    int status = run_bench(session, &bench);
    free(bench.ranges);
    return status;
}

int run_bench_read(struct session *session)
{
    return run_access(session, true);
}

int run_bench_write(struct session *session)
{
    return run_access(session, false);
}
