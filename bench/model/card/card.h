/* The timed card stands in for libibverbs and librdmacm. It has no thread: a post works out when a
 * wire would finish the work, and a poll shows the completion from then on.
 *
 * Each connected pair of queue pairs has a wire of its own. A completion queue, with its queue
 * pairs, is used by one thread, and all that send to one SRQ share a thread too.
 *
 * Work completes in order, once it is acknowledged. A READ beyond read_depth holds up the send
 * queue. A control verb registers memory, or makes, changes or destroys an object. The card moves
 * what the library parses, and bodies of up to 512 bytes. It refuses a SEND with no receive, a
 * wrong key, range or right, and more than a queue holds. It runs inside post and poll, so its own
 * time counts against the library.
 *
 * The model leaves out:
 * - The card's use of memory. Bodies are not written, so a receiver copies from lines that are
 *   still in its cache. Whatever copies will be slower on a real card.
 * - PCIe, the cost of a doorbell, a card's limit on messages a second, and its caches.
 * - The time of binding or invalidating a window. Each is posted work that completes in its turn.
 * - Packet headers, loss, congestion and other connections.
 * - The locked-memory limit, which is taken to be unlimited. */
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
