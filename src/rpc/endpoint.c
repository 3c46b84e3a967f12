#include "rpc/endpoint.h"

#include <netdb.h>
#include <stdio.h>

static bool read_ip(struct endpoint *endpoint, const char *text)
{
    struct vbl_address_info info = VBL_INIT(info);
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST};
    if (vbl_parse_address(text, VBL_OFF, &info) || info.path == VBL_SHM ||
        getaddrinfo(info.host, NULL, &hints, &found))
        return false;
    endpoint->size = MIN(found->ai_addrlen, (socklen_t)sizeof endpoint->v6);
    memcpy(&endpoint->v6, found->ai_addr, endpoint->size);
    freeaddrinfo(found);
    /* Both families keep the port in the same place. */
    endpoint->v6.sin6_port = htons((uint16_t)info.port);
    return true;
}

void vbl_rpc_endpoint_read(struct endpoint *endpoint, const char *text)
{
    memset(endpoint, 0, sizeof *endpoint);
    if (read_ip(endpoint, text))
        return;
    endpoint->local.sun_family = AF_UNIX;
    (void)snprintf(endpoint->local.sun_path, sizeof endpoint->local.sun_path, "%s", text);
    endpoint->size = sizeof endpoint->local;
}

const char *vbl_rpc_netid(enum wire wire, const struct endpoint *endpoint)
{
    bool v6 = endpoint->any.sa_family == AF_INET6;
    if (wire == WIRE_NATIVE)
        return "verbline";
    return wire == WIRE_RECORDS ? (v6 ? "tcp6" : "tcp") : (v6 ? "rdma6" : "rdma");
}
