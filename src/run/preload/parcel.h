/* A parcel stands in for a socket with unread bytes that leaves by exec or in a message. It is a
 * Unix socket that holds the real one and the bytes' file. A process with this library opens it.
 * To any other it is a connection that has been reset, so no reader ever misses bytes unawares. */
#pragma once

#include "run/preload/sock.h"

/* Returns a parcel for the locked sock, or -1 if it needs none. If one cannot be made, the
 * connection is reset. */
int parcel_make(struct sock *sock);
/* If `fd` is a parcel, makes it the socket. */
void parcel_open(int fd);
/* Does so for each descriptor that the process has started with. */
void parcels_open_all(void);

/* Before an exec or a spawn: sends the sockets that the new program gets to TCP for good, and puts
 * parcels in place of those that need one. Returns whether there are any. */
bool parcels_swap_in(void);
void parcels_swap_back(void);
