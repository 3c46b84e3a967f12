/* A read or a write of the program's. Each goes like this:
 *
 *     return io_receive(&io) ? io.result : io_received(&io, REAL(read)(fd, buffer, size));
 */
#pragma once

#include "run/preload/sock.h"

struct io {
    int fd;
    const struct iovec *parts;
    size_t count;
    int flags;
    ssize_t result;
    struct sock *sock; /* It is set if the kernel's result is to be counted. */
    unsigned generation;
};

/* These return true with `result` and errno set, or false if the kernel is to do the call. */
bool io_receive(struct io *io);
bool io_send(struct io *io);
/* These count the kernel's result, and return it. */
ssize_t io_received(const struct io *io, ssize_t result);
ssize_t io_sent(const struct io *io, ssize_t result);

/* ---- io.c has these for receive.c and send.c ---- */

#define IO_CLOSED INT_MIN       /* Another thread has closed the sock, which is then not locked. */
#define IO_LONG (256 * VBL_KIB) /* So many bytes count as much as several calls. */

/* Returns the call's sock, locked, or NULL. */
struct sock *io_begin(struct io *io);
/* Returns false for buffers that the kernel refuses. */
bool io_gather(const struct io *io, struct vbl_gather *gather);
/* Counts the bytes that a call has moved. */
void io_moved(struct sock *sock, size_t size, bool in);
/* Ends the link if --promote random says so. */
void io_check_budget(struct sock *sock);
/* Whether a long call should go in pieces, so that it can be promoted on the way. */
bool io_may_be_promoted(const struct sock *sock, size_t size);
/* Reads SO_RCVTIMEO or SO_SNDTIMEO as a deadline. */
uint64_t io_deadline(const struct sock *sock, int option);
