/* One end of a connection, in the forms that libtirpc has for it. */
#ifndef VBL_RPC_ENDPOINT_H
#define VBL_RPC_ENDPOINT_H

#include "rpc/settings.h"

struct endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t size;
};

/* What is no IP address, as a shared-memory name, becomes AF_UNIX. */
void vbl_rpc_endpoint_read(struct endpoint *endpoint, const char *text);
const char *vbl_rpc_netid(enum wire wire, const struct endpoint *endpoint);

#endif
