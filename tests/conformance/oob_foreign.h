/* A peer that is not verbline: a plain TCP socket and a queue pair, set up as Ceph does it. */
#ifndef OOB_FOREIGN_H
#define OOB_FOREIGN_H

#include "raw_rdma.h"

enum { RECORD_SIZE = 65, FOREIGN_PSN = 0xabcdef };

struct record {
    char text[RECORD_SIZE];
};

/* Makes the test's one queue pair, and returns its number. */
uint32_t foreign_open(void);
struct record foreign_record(uint32_t peer_qpn);

/* Reads a record, checks that it names `peer_qpn` and is spelt exactly right, and returns its QPN.
 * The first one takes the queue pair to RTS. */
uint32_t foreign_read_record(int fd, uint32_t peer_qpn);

/* Returns once the message is posted. */
void foreign_send(size_t seed, size_t size);
void foreign_receive(size_t seed, size_t size);

#endif
