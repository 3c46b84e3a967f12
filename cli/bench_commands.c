#include "bench.h"
#include "commands.h"

#define BENCH_OPTIONS (LINK_OPTIONS | OPT(TIME) | OPT(IDLE) | OPT(CPU) | OPT(JSON))
#define ACCESS_OPTIONS (BENCH_OPTIONS | OPT(SIZE) | OPT(COUNT) | OPT(RANGES) | OPT(RAILS))

const struct command bench_commands[] = {
    {"bench serve", run_bench_serve, LINK_OPTIONS | OPT(CPU) | OPT(METRICS), &one_address,
     "be the other end of the benchmarks and selftest", "  verbline bench serve :7471 --cpu 0\n"},
    {"bench latency", run_bench_latency, BENCH_OPTIONS | OPT(LEND) | OPT(SIZE), &one_address,
     "measure half a round trip",
     "  verbline bench latency server:7471 --cpu 1\n"
     "  verbline bench latency localhost:7471 --size 4MiB --lend\n"},
    {"bench rate", run_bench_rate, BENCH_OPTIONS | OPT(SIZE) | OPT(BATCH), &one_address,
     "measure messages per second", "  verbline bench rate server:7471 --batch --json\n"},
    {"bench bandwidth", run_bench_bandwidth, BENCH_OPTIONS | OPT(SIZE) | OPT(BATCH), &one_address,
     "measure bytes per second", "  verbline bench bandwidth server:7471 --size 4MiB --time 10s\n"},
    {"bench connect", run_bench_connect, BENCH_OPTIONS | OPT(COUNT), &one_address,
     "measure connections per second", "  verbline bench connect tcp://server:7471\n"},
    {"bench read", run_bench_read, ACCESS_OPTIONS, &one_address,
     "measure reads of the server's memory",
     "  verbline bench read server:7471 --size 64 -c 1\n"
     "  verbline bench read server:7471 --size 16KiB --ranges 20000\n"},
    {"bench write", run_bench_write, ACCESS_OPTIONS, &one_address,
     "measure writes to the server's memory", "  verbline bench write rdma://server:7471\n"},
    {0},
};
