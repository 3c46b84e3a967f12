/* What the benchmarks and their server say to each other. A client dials with one of these
 * requests, and the server accepts with the same bytes. */
#ifndef CLI_BENCH_H
#define CLI_BENCH_H

#include <string.h>
#include <verbline/verbline.h>

/* Send every message back. */
#define BENCH_ECHO "verbline bench 1 echo"

/* Answer each long message by lending one of the same size. */
#define BENCH_LEND "verbline bench 1 lend"

/* Take every message, and answer an empty one with the tally since the last. */
#define BENCH_COUNT "verbline bench 1 count"

/* The first message is a size, and the answer a handle to that much memory, or 0 and the reason.
 * The memory has the server's pattern. To an empty message the server says, in one byte, whether it
 * has the client's now, and puts its own back. */
#define BENCH_ACCESS "verbline bench 1 access"
#define BENCH_ACCESS_MOST ((size_t)1 << 30) /* for all clients together */

/* From this size on, a message is received into place, and an echo is sent from there. */
#define BENCH_LARGE ((size_t)16 << 10)
#define BENCH_LARGE_DEPTH 16

enum pattern { SERVER_PATTERN = 1, CLIENT_PATTERN };

void pattern_fill(void *memory, size_t size, enum pattern pattern);
bool pattern_holds(const void *memory, size_t size, enum pattern pattern);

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
int run_bench_read(struct session *session);
int run_bench_write(struct session *session);

#endif
