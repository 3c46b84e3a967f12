/* Which wire an address names, and what both ends must know about the standard ones. */
#ifndef VBL_9P_ADDRESS_H
#define VBL_9P_ADDRESS_H

#include "common.h"

/* The requests that Linux keeps open over RDMA: the default of its mount options sq and rq. The
 * server has receives for no more. */
#define KERNEL_DEPTH 32
#define STANDARD_LIVENESS_MS 60000

enum wire { WIRE_VERBLINE, WIRE_TCP, WIRE_RDMA };

struct address {
    enum wire wire;
    char text[TEXT_MAX]; /* as the core spells it */
};

/* -EINVAL for a bad address. */
int vbl_9p_read_address(const char *text, struct address *address);

#endif
