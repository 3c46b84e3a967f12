/* These lists say which networks a peer may be on, and which other users may share memory. */
#pragma once

#include "base/address.h"

#define VBL_MAX_NETWORKS 16
#define VBL_MAX_USERS 16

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

struct vbl_users {
    bool any;
    uint8_t count;
    uid_t at[VBL_MAX_USERS];
};

/* Parses text such as "alice, 1001" or "any". Fails with -EINVAL. */
int vbl_users_parse(const char *text, struct vbl_users *users, struct vbl_error *error);
bool vbl_users_have(const struct vbl_users *users, uid_t user);

/* Returns false for the overflow uid, which stands for every user unmapped in this namespace. */
bool vbl_user_is_mapped(uid_t user);
