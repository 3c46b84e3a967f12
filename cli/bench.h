/* What the benchmarks and their server say to each other. A client dials with one of the two
 * requests, and the server accepts with the same bytes. */
#ifndef CLI_BENCH_H
#define CLI_BENCH_H

#include <string.h>
#include <verbline/verbline.h>

/* Send every message back. */
#define BENCH_ECHO "verbline bench 1 echo"

/* Take every message, and answer an empty one with the tally since the last. */
#define BENCH_COUNT "verbline bench 1 count"

#define BENCH_STRANGER "the peer is not `verbline bench serve`"

struct tally {
    uint64_t messages, bytes; /* little-endian on the wire */
};

static inline bool carries(const struct vbl_event *event, const char *request)
{
    return event->size == strlen(request) && memcmp(event->data, request, event->size) == 0;
}

struct session;

int run_bench_serve(struct session *session);
int run_bench_latency(struct session *session);
int run_bench_rate(struct session *session);
int run_bench_bandwidth(struct session *session);
int run_bench_connect(struct session *session);

#endif
