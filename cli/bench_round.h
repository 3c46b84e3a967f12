/* What `selftest` and its peer say to each other, and what both do in a round.
 *
 * Every test is made of rounds. In one, the source fills some memory with a pattern, the bytes go
 * to the same offsets at the other end in one of several ways, and the sink checks each of them.
 * The client gives the orders, one at a time. */
#ifndef CLI_BENCH_ROUND_H
#define CLI_BENCH_ROUND_H

#include <verbline/verbline.h>

/* A client dials with this, and a server that knows it accepts with the same bytes. */
#define SELFTEST_REQUEST "verbline bench 1 selftest"

#define KIB ((size_t)1024)
#define MOST_ROOM (16384 * KIB)
/* Both ends together fit the usual limit on locked memory, and a transfer can be over 1 MiB. */
#define LEAST_ROOM (1088 * KIB)
#define MOST_PIECES 4096
#define GUARD 64 /* bytes on either side of a round's, which must stay as they were */

enum way {
    ECHOED,   /* plain sends, each of which comes back before the next leaves */
    COPIED,   /* plain sends */
    BORROWED, /* from a region, to a receiver that does nothing special */
    OFFERED,  /* from a region into a region */
    ACCESSED, /* the client writes or reads */
    WAYS
};

/* `count` pieces that lie back to back from `offset`, each `growth` bytes longer than the last. */
struct round {
    uint32_t way, to_client, seed, offset, count, size, growth;
};

enum verb {
    DESCRIBE, /* answer: the listener's paths, and its RDMA port; text: why it has no RDMA */
    OPEN_XRC, /* answer: 0 and the port; or an errno, and text */
    GRANT,    /* answer: a handle to the server's region, and its size; or 0, and text */
    PREPARE,  /* the round's messages to the server may follow its answer, and get one more */
    SEND,     /* the round's messages to the client are the only answer */
    CHECK,    /* answer, once no buffer is lent: text if the round went wrong */
    REVOKE,   /* answer, once the grant has ended and the round has begun anew with another seed */
};

/* Fields are little-endian on the wire. Only PREPARE uses the round. */
struct order {
    uint32_t verb;
    struct round round;
};

struct answer {
    uint64_t first, second;
    char text[400]; /* only what comes before its NUL is sent */
};

#define ANSWER_HEAD offsetof(struct answer, text)

/* One end of a connection. */
struct side {
    vbl_conn *conn;
    vbl_region *region;
    uint8_t *registered, *plain; /* `room` and MOST_ROOM bytes */
    size_t room;
    struct round round;
    uint32_t sent, named, received, lent; /* of the round's messages */
    char fault[128];                      /* the round's first, or "" */
};

/* Turns an order into its form on the wire, or back. */
void order_swap(struct order *order);

/* Allocates the memory. Fails as the library does. */
int side_open(struct side *side, vbl_loop *loop);
/* Its connection must have ended. */
void side_close(struct side *side);

/* Where a piece begins. Piece `count` is the end of them all. */
uint64_t piece_offset(const struct round *round, uint32_t piece);
size_t piece_size(const struct round *round, uint32_t piece);

/* False if the round does not fit the side's memory. */
bool round_begin(struct side *side, const struct round *round, bool is_source);
/* Sends the pieces before `end` that the queue has room for. Returns 0 or an error. */
int round_send(struct side *side, uint32_t end);
/* These two are for the sink's VBL_LARGE and VBL_MESSAGE. */
void round_name_buffer(struct side *side, const struct vbl_event *event);
void round_take(struct side *side, const struct vbl_event *event);
/* Sets the fault unless the sink's memory is as it should be. */
void round_check(struct side *side);
/* Sets it unless that memory is still as round_begin left it. */
void round_check_seal(struct side *side);

#endif
