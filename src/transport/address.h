/* Addresses as users write them. */
#pragma once

#include "transport/transport.h"

struct vbl_address {
    const struct vbl_transport *transport; /* It is NULL for HOST:PORT. */
    enum vbl_framing_id framing;
    char scheme[32]; /* It has no "://". */
    char host[256];  /* It has no brackets, and "" is the wildcard. A local transport has a name. */
    uint16_t port;
};

/* Fails as a public call does. An address that is `to_dial` needs a port other than 0. */
int vbl_address_parse(const char *text, bool to_dial, struct vbl_address *address);

/* Returns the transport of the first link, which for HOST:PORT is the one that always works. */
static inline const struct vbl_transport *vbl_first_transport(const struct vbl_address *address)
{
    return address->transport ? address->transport : vbl_transport_of(vbl_kind_at(VBL_KINDS - 1));
}
