/* A rail is a link that carries reads and writes. The main rail is the connection's active link.
 * The extra ones go beside it, each to or from another device, and are closed with it.
 *
 * An op is one of our transfers, or a large message that we fetch. It is cut into slices, which the
 * rails take as they have room. */
#pragma once

#include <stdlib.h>

#include "link/link.h"
#include "proto/stream.h"

/* Items that are indexed by the low bits of their numbers. */
struct vbl_slots {
    void **at;
    size_t size;
};

static inline void *vbl_slot_get(const struct vbl_slots *slots, size_t slot)
{
    return slot < slots->size ? slots->at[slot] : NULL;
}

/* Allocates an item in a free slot, or returns NULL if there is no memory. */
static inline void *vbl_slot_new(struct vbl_slots *slots, size_t slot, size_t item_size)
{
    void *item = malloc(item_size);
    if (item && slot >= slots->size) {
        size_t size = VBL_MIN(2 * slot + 8, VBL_GRANTS_MAX);
        void **at = realloc(slots->at, size * sizeof *at);
        if (!at) {
            free(item);
            return NULL;
        }
        memset(at + slots->size, 0, (size - slots->size) * sizeof *at);
        *slots = (struct vbl_slots){at, size};
    }
    return item ? slots->at[slot] = item : NULL;
}

static inline void vbl_slots_free(struct vbl_slots *slots)
{
    for (size_t i = 0; i < slots->size; i++)
        free(slots->at[i]);
    free(slots->at);
}

/* The export of a grant or an offer on one rail. It is void unless `number` is the right one. */
struct vbl_import {
    uint64_t number;
    struct vbl_remote remote;
    enum vbl_reach reach;
};

struct vbl_op {
    const struct vbl_range *ranges;
    size_t count;
    bool reads;
    bool copies; /* A direct transfer has failed, so packets do the rest on this link. */
    bool unsure; /* Writes of its were under way on a link that the owner may not have left. */
    /* Only a large message has this. Its range has the offer's place in the stream for a handle. */
    const struct vbl_import *offer;
    uint64_t serial;
    struct vbl_list todo;   /* These slices have yet to start, or to start again. */
    uint64_t left;          /* They have so many bytes. */
    unsigned out, off_main; /* So many have started; and of those, not on the main rail. */
    int status;             /* Once it is set, nothing more starts. */
};

struct vbl_slice {
    struct vbl_list node;
    struct vbl_op *op;    /* It is NULL once the op has stopped waiting for it. */
    size_t index, offset; /* It starts here in the op's ranges. */
    size_t size, received;
    uint64_t cookie; /* This is its direct transfer's, or counts the DROP that it waits for. */
    bool reads, is_pull;
};

/* The slices that are under way on a rail by one means. They finish in order. */
struct vbl_flight {
    struct vbl_list slices;
    size_t bytes;
    unsigned count, own; /* The second counts those of transfers, and not of messages. */
};

/* An answer that we owe to a read or a write of the peer's. */
struct vbl_result {
    struct vbl_entry entry; /* This is what a read has left. */
    uint8_t *list;          /* A listed read has `count` entries here instead. */
    unsigned count;
    bool reads, of_offer;
    enum vbl_rma_outcome outcome;
};

/* A rail gets this when it first sends or receives a list. */
struct vbl_lists {
    uint8_t entries_in[VBL_LIST_MAX * VBL_ENTRY_SIZE], entries_out[VBL_LIST_MAX * VBL_ENTRY_SIZE];
    struct iovec in[VBL_LIST_MAX], out[1 + VBL_LIST_MAX];
};

#define VBL_OFFERS_OPEN 64U

struct vbl_rail {
    struct vbl_rma *rma;
    struct vbl_link *link; /* The main rail's is NULL between links. */
    unsigned index;        /* The main rail has 0. */
    uint64_t number;       /* The dialler counts the extra ones. */
    bool ready;            /* The peer is known to have taken an extra one. */
    uint64_t bytes;

    struct vbl_rma_header header; /* This is that of the packet that is coming in. */
    struct vbl_gather to;         /* Its payload goes here. What does not fit is dropped. */
    bool in_list;                 /* That is still its list. */
    struct iovec in, out;         /* A payload that has one part has these. */
    struct vbl_lists *lists;

    /* serve.c */
    struct vbl_result results[VBL_REQUESTS_MAX];
    unsigned first_result, result_count;
    enum vbl_rma_outcome write_outcome;
    uint64_t refused_handle;

    /* slice.c */
    struct vbl_flight direct, requested;
    const struct vbl_slice *leaving; /* The last payload that went on the wire was this one's. */
    unsigned abandoned;              /* So many requested writes have no op any more. */

    /* Only an extra rail has these. */
    struct vbl_list *next_grant; /* This node of `granted` is the next to be exported here. */
    struct vbl_slots imports;
    struct vbl_import offers[VBL_OFFERS_OPEN];
};

/* Returns what the link can do directly, or NULL. Nothing may bypass encryption. */
static inline const struct vbl_direct_ops *vbl_direct_ops_of(const struct vbl_link *link)
{
    return link && !link->tls ? link->path->direct : NULL;
}

static inline bool vbl_link_has_device(const struct vbl_link *link)
{
    return vbl_direct_ops_of(link) && vbl_direct_ops_of(link)->by_device;
}

static inline bool vbl_rail_is_free(const struct vbl_rail *rail)
{
    return !rail->link->wire.control_out && !vbl_wire_in_packet(&rail->link->wire);
}

/* The rail's wire must be free. */
static inline void vbl_rail_send(struct vbl_rail *rail, struct vbl_rma_header header)
{
    vbl_wire_start_rma(&rail->link->wire, &header, NULL, 0);
}

/* Returns NULL if there is no memory. */
static inline struct vbl_lists *vbl_rail_lists(struct vbl_rail *rail)
{
    return rail->lists ? rail->lists : (rail->lists = malloc(sizeof *rail->lists));
}

/* The parts of a list lie far apart. Asked for together, their cache misses overlap. */
static inline void vbl_part_prefetch(struct iovec part)
{
    for (size_t at = 0; at < VBL_MIN(part.iov_len, 256U); at += 64)
        __builtin_prefetch((const uint8_t *)part.iov_base + at);
}

static inline bool vbl_op_is_over(const struct vbl_op *op)
{
    return !op->out && vbl_list_empty(&op->todo);
}
