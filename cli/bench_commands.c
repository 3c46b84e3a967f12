#include "bench.h"
#include "commands.h"

#define BENCH_OPTIONS (LINK_OPTIONS | OPT(TIME) | OPT(IDLE) | OPT(CPU) | OPT(JSON))
#define ACCESS_OPTIONS (BENCH_OPTIONS | OPT(SIZE) | OPT(COUNT) | OPT(RANGES) | OPT(RAILS))

#define RATE_DETAILS                                                                               \
    "The server takes every byte into a buffer of its own, and the clock stops when its count "    \
    "has come back and matches.\n"                                                                 \
    "The other JSON keys are size, batch, direct, messages, messages_per_s and mib_per_s."
#define ACCESS_DETAILS                                                                             \
    "The bytes are checked once the clock has stopped. With --ranges, each transfer is a "         \
    "batch in a random order, of at most 1 GiB in all.\n"                                          \
    "The other JSON keys are size (of a whole transfer), ranges, rails, at_once, direct, "         \
    "transfers, transfers_per_s and mib_per_s. direct says that a device or a mapping moved "      \
    "the data, with no copy through the path's buffers."

const struct command bench_commands[] = {
    {"bench", NULL, 0, NULL, "measure latency, message rate, bandwidth and more",
     "Run `verbline bench serve` at the other end. Each benchmark warms up for at most 200 ms. "
     "With --json, each has the keys test, path and seconds, and path is mixed if it changed "
     "during the run. --idle adds idle and idle_on_path, which counts those that have the "
     "measured connection's path. The benchmarks and their server raise their own limit on "
     "descriptors to the hard one.",
     "  verbline bench serve :7471\n"
     "  verbline bench rate server:7471 --batch\n"
     "  verbline help bench latency\n"},
    {"bench serve", run_bench_serve, LINK_OPTIONS | OPT(CPU) | OPT(METRICS), &one_address,
     "be the other end of the benchmarks and of selftest", NULL,
     "  verbline bench serve :7471 --cpu 0\n"},
    {"bench latency", run_bench_latency, BENCH_OPTIONS | OPT(LEND) | OPT(SIZE), &one_address,
     "measure half a round trip",
     "One message is in flight. With --lend, only the ends of each message are read.\n"
     "The other JSON keys are size, lent, round_trips, half_rtt_us (the mean), p50_us and "
     "p99_us.",
     "  verbline bench latency server:7471 --cpu 1\n"
     "  verbline bench latency localhost:7471 --size 4MiB --lend\n"},
    {"bench rate", run_bench_rate, BENCH_OPTIONS | OPT(SIZE) | OPT(BATCH), &one_address,
     "measure messages per second, with sends that copy", RATE_DETAILS,
     "  verbline bench rate server:7471 --batch --json\n"},
    {"bench bandwidth", run_bench_bandwidth, BENCH_OPTIONS | OPT(SIZE) | OPT(BATCH), &one_address,
     "measure bytes per second, between registered buffers", RATE_DETAILS,
     "  verbline bench bandwidth server:7471 --size 4MiB --time 10s\n"},
    {"bench connect", run_bench_connect, BENCH_OPTIONS | OPT(COUNT), &one_address,
     "measure connections per second",
     "The other JSON keys are at_once, connects and connects_per_s.",
     "  verbline bench connect tcp://server:7471\n"},
    {"bench read", run_bench_read, ACCESS_OPTIONS, &one_address,
     "measure reads of the server's memory", ACCESS_DETAILS,
     "  verbline bench read server:7471 --size 64 -c 1\n"
     "  verbline bench read server:7471 --size 16KiB --ranges 20000\n"},
    {"bench write", run_bench_write, ACCESS_OPTIONS, &one_address,
     "measure writes to the server's memory", ACCESS_DETAILS,
     "  verbline bench write rdma://server:7471\n"},
    {0},
};
