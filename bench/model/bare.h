/* A pair of queue pairs on the card, with no library. */
#pragma once

#include <infiniband/verbs.h>

#include "model.h"

#define BARE_INLINE 256

struct bare {
    struct ibv_qp *qp;
    struct ibv_cq *cq;
    struct ibv_mr *region; /* It has every right. */
    uint8_t *memory;
};

/* Each end gets `size` bytes, a send and a receive queue of `depth`, and a CQ of `entries`. */
void connect_bare(struct bare ends[2], size_t size, unsigned depth, int entries);
/* Returns an errno. */
int post_bare_receive(const struct bare *end, size_t offset, size_t size);
