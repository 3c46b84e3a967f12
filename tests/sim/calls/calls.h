/* Clients call a server that is replaced now and then. main.c draws a run and judges it.
 *
 * Up to three clients start, cancel and wait for calls in each kind of weather, while their server
 * is replaced up to three times. Each call must have one outcome and run at most once, and not at
 * all if its outcome says so. In calm weather no restart may lose a call. */
#ifndef SIM_CALLS_H
#define SIM_CALLS_H

#include <verbline/call.h>

#include "sim/faults.h"

#define MAX_CLIENTS 3
#define MAX_CALLS 120 /* of each */
#define LONGEST_BODY (400 * KIB)

/* A request has its record's address first, and then noise. A reply is all noise. */
struct record {
    int client;
    size_t size, reply_size;
    const uint8_t *noise;
    int status; /* the handler's */
    uint64_t id, deadline;
    bool started, cancelled, in_calm;
    int runs, outcomes;
    bool may_have_run;
};

extern struct plan {
    enum weather weather;
    char listen[VBL_ADDRESS_MAX], dial[VBL_ADDRESS_MAX];
    struct vbl_options connection;
    struct vbl_loop_options loop;
    int max_requests, restarts, client_count;
    bool has_restarts; /* `restarts` reaches 0 before the last successor listens */
    size_t max_bytes;
    struct process *clients[MAX_CLIENTS];
    struct record records[MAX_CLIENTS][MAX_CALLS];
    int counts[MAX_CLIENTS];
    int servers; /* that have listened */
} plan;

void *run_client(void *place);
void *run_server(void *unused);
bool clients_are_done(void);

#endif
