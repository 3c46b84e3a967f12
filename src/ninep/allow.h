/* The networks that clients may come from. The core's `networks` option will not do, because it
 * holds the server's own address to the same list. */
#ifndef VBL_9P_ALLOW_H
#define VBL_9P_ALLOW_H

#include "common.h"

struct network {
    uint8_t bytes[16]; /* IPv4 is mapped into IPv6 */
    unsigned bits;
};

struct allowed {
    size_t count;
    struct network networks[64];
};

int vbl_9p_allow_parse(const char *text, struct allowed *allowed);

/* `remote` is as in vbl_conn_info. An empty list allows all. */
bool vbl_9p_allows(const struct allowed *allowed, const char *remote);

#endif
