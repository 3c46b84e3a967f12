/* What a program and its host's relay say to each other.
 *
 * A program asks the relay as it would ask a peer in a meeting (preload/meet.c). It keeps the
 * socket for the answer as a bell, with which the two wake each other in place of tails. The relay
 * on the dialling host dials the other with the connection's addresses as its data, and that one
 * accepts once its own program has asked.
 *
 * TCP can overtake a record. So a reader takes from TCP only what has been promised, and holds back
 * the end of the stream until the lane has finished. A bell that hangs up earlier is a reset. */
#pragma once

#include "run/ends.h"
#include "run/letter.h"

#define RELAY_PORT 7470
#define RELAY_MEETING (5000 * VBL_MS) /* The far end's program has this long to ask too. */

/* It comes with a socket for the answer, and a proof for that. An empty letter only says that its
 * sender runs, which keeps the relay running. */
struct relay_request {
    struct ends ends;
    uint8_t dialled;
    uint8_t any_path; /* Tests also take a path that is not RDMA. */
    char networks[512];
};

/* The answer is one of these bytes. With the first come the lanes, as both descriptors. */
enum relay_answer { RELAY_LINKED, RELAY_OUTSIDE, RELAY_NO_PEER, RELAY_NO_RDMA, RELAY_BUSY };

static inline struct letter_address relay_address(int port)
{
    return letter_address("verbline-run/1/relay/%d", port);
}
