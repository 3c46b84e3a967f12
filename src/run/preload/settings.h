/* The settings come from the environment, once, as the program starts. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "run/relay.h"

/* With "now", the first read or write waits up to 10 ms for the other end. With "now" and "random",
 * the path between hosts need not be RDMA. */
enum promotion { PROMOTE_LATE, PROMOTE_NOW, PROMOTE_RANDOM };

extern struct settings {
    enum promotion promotion;
    bool verbose;
    bool relays_all; /* For tests, a connection within this host goes through the relay too. */
    uint64_t seed, spin;
    int port;
    char networks[sizeof((struct relay_request *)0)->networks];
    uid_t relay_users[2]; /* Beside root, these may run the relay. */
    const char *library;  /* This is the name of our own file. */
} settings;

void settings_read(void);
