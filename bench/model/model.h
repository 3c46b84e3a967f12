/* The workloads that run on the timed card. */
#pragma once

#include <stddef.h>

#include "card/card.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
/* Senders go round so many bytes, which is the default send queue and window. */
#define WORKING_SET (4 * MIB)

enum way { REGIONS, READS, WRITES, BORROWED, PLAIN, PING_PONG };

struct workload {
    enum way way;
    size_t size;
    size_t large_depth; /* Only REGIONS has one. */
    size_t batch_size;  /* Unless it is 0, reads or writes go in one batch of so many bytes at a
                           time. */
};

/* One thread adds to it, and any may read it. */
struct counter {
    _Alignas(64) _Atomic uint64_t value;
};

static inline void add_to(struct counter *counter, uint64_t more)
{
    uint64_t value = atomic_load_explicit(&counter->value, memory_order_relaxed);
    atomic_store_explicit(&counter->value, value + more, memory_order_relaxed);
}

/* So many reads or writes are kept under way: several times what the longer wire holds. */
static inline unsigned transfers_at_once(size_t size)
{
    return size <= 32 * KIB ? 256 : size <= 4 * MIB ? (unsigned)(8 * MIB / size) : 2;
}

/* Returns where the buffer with this number lies, in memory of at least WORKING_SET and `size`. */
static inline size_t place_of(uint64_t number, size_t size)
{
    return size < WORKING_SET ? number % (WORKING_SET / size) * size : 0;
}

/* host.c */
/* This counts the messages or transfers that have arrived. */
extern struct counter arrived;
/* If it is set, it counts the bytes that this thread gives to memcpy and memmove. */
extern _Thread_local struct counter *copied;
__attribute__((noreturn, format(printf, 1, 2))) void give_up(const char *format, ...);
/* Returns at least WORKING_SET new bytes, which are paged in and always hold the same pattern. */
uint8_t *make_memory(size_t size);

/* ends.c: the two ends of a workload, on the public API. */
struct end;
/* Open the server first. */
struct end *open_server(const struct workload *workload);
struct end *open_client(const struct workload *workload);
/* Starts all that the end can, and handles the events of one wait. Returns how many there were. */
int take_turn(struct end *end, int timeout_ms);
/* Returns how many large messages the server has had under way at once. */
uint64_t most_under_way(const struct end *server);

/* floor.c: the same for bare verbs. */
void open_floor(const struct workload *workload);
void run_floor(bool is_client);

/* measure.c */
struct rounds {
    int count;
    double seconds;
    bool best; /* The best round counts, and not the median. */
};

enum subject { LIBRARY, FLOOR, MEMCPY };

struct figures {
    double per_second; /* It counts messages or transfers. */
    double copies, control_verbs;
};

/* Returns whether it ran to the end. */
bool measure(enum subject subject, const struct workload *workload, struct rounds rounds,
             struct figures *figures);
