/* The timed card stands in for libibverbs and librdmacm. It has no thread: a post works out when a
 * wire would finish the work, and a poll shows the completion from then on.
 *
 * Each connected pair of queue pairs has a wire of its own. A completion queue, with its queue
 * pairs, is used by one thread, and all that send to one SRQ share a thread too. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Set these before the first verb. */
struct card_settings {
    double bytes_per_ns; /* The wire carries so much each way. */
    int count;           /* There are so many cards, each with an address in one subnet. */
    double last_speed;   /* The last one has this share of the speed. */
    double round_trip_ns, control_verb_ns;
    int read_depth;
    bool moves_bodies; /* It moves every byte, and not only those that the library parses. */
    /* With this, time passes only in control verbs and when the program's one thread says so. */
    double *stepped_ns;
};

extern struct card_settings card;
extern _Atomic uint64_t card_control_verbs;

#define MAX_CARDS 4
#define CARD_NAME "model0"
#define FIRST_CARD_IP 0xc0000201 /* 192.0.2.1 */
