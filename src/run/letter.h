/* A letter is one message on a Unix socket, with two descriptors or none. No call here waits. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "base/util.h"

struct letter_address {
    struct sockaddr_un name;
    socklen_t size;
};

struct letter {
    void *data;
    size_t size;
    int fds[2];          /* Both are -1 if there are none. */
    struct ucred sender; /* With SO_PASSCRED this is filled in. Otherwise its pid is 0. */
};

/* Makes an abstract address, which belongs to the network namespace. */
struct letter_address letter_address(const char *format, ...) VBL_PRINTF(1);

/* Returns a datagram socket that is bound to the address, or a negative errno. */
int letter_box(const struct letter_address *address);

/* These return 0 or a negative errno. letter_post uses a socket of its own. */
int letter_send(int socket, const struct letter *letter);
int letter_post(const struct letter_address *address, const struct letter *letter);

/* Fills in `data`, for which `size` is the room, and the rest. Returns 0 or a negative errno. */
int letter_receive(int socket, struct letter *letter, int flags);

/* Closes its descriptors. */
void letter_close(struct letter *letter);
