/* A server's operations, errors and latency, by type. Only the leader touches them. */
#ifndef VBL_9P_TALLY_H
#define VBL_9P_TALLY_H

#include "common.h"

#define LATENCY_BUCKETS 8 /* up to 10 us, each tenfold up to 10 s, and the rest */

struct tally {
    uint64_t buckets[LATENCY_BUCKETS], errors, total_ns;
};

struct tallies {
    struct tally by_type[64]; /* by half of the type; the first has those that are unknown */
};

void vbl_9p_tally(struct tallies *tallies, uint8_t type, bool failed, uint64_t ns);
void vbl_9p_tallies_put(const struct tallies *tallies, vbl_metrics *metrics);

#endif
