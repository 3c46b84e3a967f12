/* What the block store's nodes and clients say to each other, in this machine's byte order. */
#ifndef BLOCKSTORE_H
#define BLOCKSTORE_H

#include <stdint.h>

#define BLOCK_SIZE 4096

enum kind { ASK, STORE, ANSWER, PUT, GET };

struct copy {
    uint64_t version; /* 0 for a block that was never written */
    char data[BLOCK_SIZE];
};

struct message {
    uint32_t kind, block;
    uint64_t round; /* which ASK or STORE an ANSWER is for */
    struct copy copy;
};

#endif
