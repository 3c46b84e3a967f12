#include "tally.h"

#include <stdio.h>

#define NAME(type, name) [VBL_9P_##type / 2] = name

static const char *const names[64] = {
    "unknown",
    NAME(STATFS, "statfs"),
    NAME(OPEN, "open"),
    NAME(CREATE, "create"),
    NAME(SYMLINK, "symlink"),
    NAME(MKNOD, "mknod"),
    NAME(RENAME, "rename"),
    NAME(READLINK, "readlink"),
    NAME(GETATTR, "getattr"),
    NAME(SETATTR, "setattr"),
    NAME(XATTRWALK, "xattrwalk"),
    NAME(XATTRCREATE, "xattrcreate"),
    NAME(READDIR, "readdir"),
    NAME(FSYNC, "fsync"),
    NAME(LOCK, "lock"),
    NAME(GETLOCK, "getlock"),
    NAME(LINK, "link"),
    NAME(MKDIR, "mkdir"),
    NAME(RENAMEAT, "renameat"),
    NAME(UNLINKAT, "unlinkat"),
    NAME(VERSION, "version"),
    NAME(AUTH, "auth"),
    NAME(ATTACH, "attach"),
    NAME(FLUSH, "flush"),
    NAME(WALK, "walk"),
    NAME(READ, "read"),
    NAME(WRITE, "write"),
    NAME(CLUNK, "clunk"),
    NAME(REMOVE, "remove"),
};

static const char *const bounds[LATENCY_BUCKETS] = {"1e-05", "0.0001", "0.001", "0.01",
                                                    "0.1",   "1",      "10",    "+Inf"};

void vbl_9p_tally(struct tallies *tallies, uint8_t type, bool failed, uint64_t ns)
{
    size_t index = type / 2U, bucket = 0;
    struct tally *tally = &tallies->by_type[index < COUNT(names) && names[index] ? index : 0];
    for (uint64_t bound = 10 * US; ns > bound && bucket < LATENCY_BUCKETS - 1; bound *= 10)
        bucket++;
    tally->buckets[bucket]++;
    tally->errors += failed;
    tally->total_ns += ns;
}

static void put_latency(vbl_metrics *metrics, const char *part, const char *name, const char *bound,
                        double value)
{
    char series[80];
    (void)snprintf(series, sizeof series, "%s{op=\"%s\"%s%s%s}", part, name, bound ? ",le=\"" : "",
                   bound ? bound : "", bound ? "\"" : "");
    vbl_metrics_put(metrics, "verbline_9p_latency_seconds", "histogram",
                    "Time from a request's arrival until its reply is ready.", series, value);
}

void vbl_9p_tallies_put(const struct tallies *tallies, vbl_metrics *metrics)
{
    for (size_t i = 0; i < COUNT(names); i++) {
        const struct tally *tally = &tallies->by_type[i];
        char labels[32];
        uint64_t count = 0;
        if (!names[i])
            continue;
        bool is_used = memcmp(tally, &(struct tally){0}, sizeof *tally) != 0;
        for (size_t bucket = 0; bucket < LATENCY_BUCKETS && is_used; bucket++)
            put_latency(metrics, "_bucket", names[i], bounds[bucket],
                        (double)(count += tally->buckets[bucket]));
        if (count) {
            put_latency(metrics, "_sum", names[i], NULL, (double)tally->total_ns / 1e9);
            put_latency(metrics, "_count", names[i], NULL, (double)count);
        }
        (void)snprintf(labels, sizeof labels, "{op=\"%s\"}", names[i]);
        vbl_metrics_put(metrics, "verbline_9p_operations_total", "counter",
                        "Requests that were answered.", labels, (double)count);
        vbl_metrics_put(metrics, "verbline_9p_errors_total", "counter",
                        "Requests that were answered with an error.", labels,
                        (double)tally->errors);
    }
}
