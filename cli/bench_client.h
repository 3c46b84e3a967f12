/* What the benchmarks' clients share. bench.c runs one, and has those for messages. */
#ifndef CLI_BENCH_CLIENT_H
#define CLI_BENCH_CLIENT_H

#include "bench.h"
#include "bench_crowd.h"
#include "histogram.h"

#define BULK_SIZE ((size_t)1 << 20)

struct bench {
    struct session *session;
    const char *name, *request;
    bool (*prepare)(struct bench *bench); /* may be NULL */
    /* Runs until end_ns and sets `count`. False if the session has ended. */
    bool (*run)(struct bench *bench);
    bool (*check)(struct bench *bench); /* what a run has moved; may be NULL */
    void (*show)(const struct bench *bench, double seconds);
    size_t size; /* 0 if it sends nothing */
    int flags, at_once;

    vbl_conn *conn;
    struct crowd idle;
    const char *path;
    void *message, *reply;
    vbl_region *region; /* holds the message */
    uint64_t handle;
    bool reads;
    struct vbl_range *ranges; /* they cover `size`, or are NULL */
    size_t range_count;
    struct vbl_counters before;
    uint64_t start_ns, end_ns, progress_ns;
    uint64_t count;
    struct histogram round_trips_ns;
};

/* Returns an exit status. */
int run_bench(struct session *session, struct bench *bench);
/* Returns false. `why` is NULL if it has been said. */
bool give_up(struct bench *bench, const char *why);
bool has_time(struct bench *bench, uint64_t now);
/* Returns the server's answer, or NULL. */
const struct vbl_event *ask(struct bench *bench, const void *question, size_t size);
/* Whether the run's bytes went past the path's buffers, as all but a message's head can. */
bool was_direct(const struct bench *bench);

#endif
