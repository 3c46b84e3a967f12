/* Memory that a device may touch. Every use of libverbline's regions is behind this. */
#ifndef VBL_RPC_MEMORY_H
#define VBL_RPC_MEMORY_H

#include "rpc/link.h"

enum use { PEER_READS, PEER_WRITES, WE_PULL, WE_PUSH };

struct pin;

int vbl_rpc_pin(const struct link *link, const void *bytes, size_t size, enum use use,
                struct pin **pin);

/* Revokes the key, and clears the pointer, which may be NULL. Our own transfers must be over. */
void vbl_rpc_unpin(struct pin **pin);

/* How a peer names pinned bytes. */
struct segment vbl_rpc_segment(const struct pin *pin, const void *bytes, size_t size);

/* Pulls or pushes, as `pin` was made for, between `local` and all of `remote`. One VBL_DONE with
 * `token` follows. */
int vbl_rpc_transfer(const struct link *link, const struct pin *pin, const void *local,
                     struct segment remote, void *token);

#endif
