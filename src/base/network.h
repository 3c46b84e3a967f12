/* This module parses and checks an allow-list of networks. */
#pragma once

#include "base/address.h"

#define VBL_MAX_NETWORKS 16

/* An empty list allows everything. */
struct vbl_networks {
    size_t count;
    struct vbl_network {
        uint8_t bytes[16];
        uint8_t bits;
        bool v6;
    } at[VBL_MAX_NETWORKS];
};

/* Parses text such as "10.0.0.0/8, fd00::/8, 192.0.2.7". Fails with -EINVAL. */
int vbl_networks_parse(const char *text, struct vbl_networks *networks, struct vbl_error *error);
/* Fails with -EPERM. A peer without an IP address, as on shared memory, is allowed. */
int vbl_networks_check(const struct vbl_networks *networks, const union vbl_ip *ip,
                       struct vbl_error *error);
