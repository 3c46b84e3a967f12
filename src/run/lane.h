/* A lane carries part of one direction of a TCP connection in a ring. The rest of that direction
 * still goes through TCP, so each record says after how many TCP bytes it belongs.
 *
 * The gate is one word, which has the count of records and both ends' flags. A record exists once
 * the gate counts it, so the writer knows what the reader had said at that very moment. If the
 * reader sleeps, the record's last byte is left out and goes through TCP as its tail. That wakes
 * the reader, in whatever call it waits.
 *
 * The reader says in the gate that it will sleep, and the writer adds a record by a
 * compare-and-swap on the same word. So either the reader sees the record, or the writer sees the
 * sleeper. A promise is the TCP offset up to which the writer may send before its next record.
 *
 * The peer can write anything here at any time. So positions are private, no lock is shared, and
 * each shared word is checked after it is read. Lanes are sent only to an end that has given its
 * proof, and are mapped only if they are sealed against shrinking. */
#pragma once

#include "path/shm/copier.h"
#include "path/shm/ring.h"

enum {
    LANE_STARTED = 1,  /* The writer promises each TCP byte before it sends it. */
    LANE_FINISHED = 2, /* It adds no record, and promises nothing more. */
    LANE_OPEN = 4,     /* The reader takes records. */
    LANE_ASLEEP = 8,   /* It is not watching the gate. */
    LANE_SHUT = 16,    /* It takes no more records. */
    LANE_LEAVING = 32, /* It asks a relay to have the writer finish. */
    LANE_RECORD = 64,  /* Each record adds this to the gate. */
};

#define LANE_HEADER sizeof(uint64_t)

struct lane {
    _Alignas(128) _Atomic uint64_t gate;
    _Atomic uint64_t promised;            /* No later record belongs before this TCP offset. */
    _Atomic uint64_t written_at;          /* See preload/order.c. */
    _Alignas(128) _Atomic uint64_t taken; /* The reader has read TCP up to this offset. */
};

/* The end that dialled writes the first of each. */
struct lanes {
    struct lane lanes[2];
    struct vbl_ring rings[2];
};

struct lane_writer {
    struct lane *lane;
    struct vbl_ring_writer ring;
    uint64_t records;
    uint64_t wrapped_at; /* This was the position after the last early wrap. */
    uint64_t written;    /* So many bytes have gone in since it last wrapped early or trimmed. */
    struct vbl_copier copier;
};

struct lane_record {
    struct vbl_span bytes;
    uint64_t offset;
    bool has_tail;
};

/* A copy of it can look ahead. */
struct lane_reader {
    struct lane *lane;
    struct vbl_ring_reader ring;
    uint64_t records;
    uint64_t gate, promised; /* These are as lane_next last saw them. */
    bool holds;              /* `record` is not done with. */
    struct lane_record record;
};

/* Returns a descriptor for new lanes, or a negative errno. */
int lanes_create(void);
void lanes_attach(struct lanes *lanes, bool dialled, struct lane_writer *out,
                  struct lane_reader *in);
/* Maps and attaches them, or returns NULL. */
struct lanes *lanes_map(int memory, bool dialled, struct lane_writer *out, struct lane_reader *in);
void lanes_unmap(struct lanes *lanes);
/* Ends both lanes, and unmaps them. */
void lanes_leave(struct lanes *lanes, const struct lane_writer *out, const struct lane_reader *in);

/* Returns how many bytes the next record can hold. */
static inline size_t lane_room(struct lane_writer *out, size_t want)
{
    size_t room = vbl_ring_room(&out->ring, LANE_HEADER + want);
    return room ? room - LANE_HEADER : 0;
}

/* Returns how much of the ring is in use. */
static inline size_t lane_used(struct lane_writer *out)
{
    return VBL_RING_SIZE - vbl_ring_free(&out->ring, SIZE_MAX);
}

/* Adds a record, for which there must be room, and returns the flags that the gate then had. With
 * LANE_SHUT nothing was added. With LANE_ASLEEP and `tails`, all but the last byte was. Returns
 * -EPROTO if the gate is damaged. `from` stays as it is. */
int lane_put(struct lane_writer *out, struct vbl_gather from, size_t size, uint64_t offset,
             bool tails);

/* Whether the lane may hold more pages than light use needs. */
static inline bool lane_has_grown(const struct lane_writer *out)
{
    return out->written > 16 * VBL_KIB;
}

/* Gives back the pages that the reader is done with. */
void lane_trim(struct lane_writer *out);

/* Returns 1 if the reader now holds a record, 0 if there is none, or -EPROTO. */
int lane_next(struct lane_reader *in);

static inline void lane_release(struct lane_reader *in)
{
    vbl_ring_release(&in->ring, in->holds);
}
