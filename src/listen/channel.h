/* A predecessor and its successor talk over a Unix socket, which is named after their address. Each
 * message has a descriptor, unless the address has none to pass on. */
#pragma once

#include "base/address.h"

/* The predecessor sends its own predecessors' channels, and then its socket. From then on the
 * successor sends clients' sockets, each with the first bytes that have been read from it. */
struct vbl_bequest {
    uint32_t tag;
    uint32_t is_last;
};

#define VBL_FIRST_BYTES_MAX 4096

/* These two return a descriptor or -1. `name` stands for an address that has no IP address, and
 * `is_closed` says which of the two names is meant. */
int vbl_channel_listen(const union vbl_ip *ip, const char *name, bool is_closed);
int vbl_channel_connect(const union vbl_ip *ip, const char *name, bool is_closed);
/* Returns a new channel, or -1. Like the last, it takes only this user and root. */
int vbl_channel_accept(int listening);

/* `fd` may be -1. */
bool vbl_channel_send(int channel, const void *data, size_t size, int fd);
/* Returns the size, 0 at the end, or -1 with errno. *fd is -1 if the message has none. */
ssize_t vbl_channel_receive(int channel, void *data, size_t size, int *fd);
