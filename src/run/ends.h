/* The two ends of a TCP connection, and the proof that a process holds one of them. */
#pragma once

#include "base/address.h"

struct ends {
    union vbl_ip local, remote;
};

/* Returns false unless the socket is connected. */
bool ends_read(int socket, struct ends *ends);

static inline struct ends ends_reversed(const struct ends *ends)
{
    return (struct ends){ends->remote, ends->local};
}

/* Returns the inode of the socket in this network namespace that has these ends. That is 0 until
 * it has been accepted, and negative if there is none. */
int64_t ends_find(const struct ends *ends);

/* A proof is an epoll descriptor that watches the socket, with the inode of another descriptor, the
 * subject, as its data. Only a holder of the socket can make or change one, it gives no access to
 * the socket, and it is of no use with any other subject. Returns -1 on failure. */
int proof_make(int socket, int subject);
/* Returns whether the holder of the socket that has these ends vouches for `subject`. It reads the
 * proof in /proc, and compares the socket's inode with what sock_diag gives for those ends. */
bool proof_holds(int proof, const struct ends *ends, int subject);
