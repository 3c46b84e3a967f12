/* IP addresses. */
#pragma once

#include <netinet/in.h>
#include <verbline/verbline.h>

#include "base/error.h"

#define VBL_MAX_IPS 8 /* So many are kept of a name's addresses, or of a listener's. */

/* An IP address with its port. The family is 0 if there is none. */
union vbl_ip {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct vbl_ips {
    size_t count;
    union vbl_ip at[VBL_MAX_IPS];
};

struct vbl_ip_text {
    char text[80];
};

/* Looks the host up, which blocks. With `numeric` it does not, and a name gives -ENXIO. */
int vbl_resolve(const char *host, uint16_t port, bool numeric, struct vbl_ips *ips,
                struct vbl_error *error);

/* IPv4-mapped addresses become plain IPv4. */
union vbl_ip vbl_ip_from(const struct sockaddr *address);
socklen_t vbl_ip_size(const union vbl_ip *ip);
uint16_t vbl_ip_port(const union vbl_ip *ip);
void vbl_ip_set_port(union vbl_ip *ip, uint16_t port);
bool vbl_ip_same_host(const union vbl_ip *a, const union vbl_ip *b);
bool vbl_ip_is_wildcard(const union vbl_ip *ip);
bool vbl_ip_is_loopback(const union vbl_ip *ip);
bool vbl_ip_is_link_local(const union vbl_ip *ip);
/* Appends it if it is new and there is room. */
void vbl_ips_add(struct vbl_ips *ips, const union vbl_ip *ip);

bool vbl_ips_have(const struct vbl_ips *ips, const union vbl_ip *ip);
/* Finds the addresses, with its port, that a socket bound to `bound` has. A wildcard has all but
 * loopback. `keep` may be NULL. */
void vbl_local_ips(const union vbl_ip *bound, bool (*keep)(void *context, union vbl_ip ip),
                   void *context, struct vbl_ips *ips);

/* Returns an address of ours that is in one subnet with `peer` and that `keep` takes, or none. */
union vbl_ip vbl_local_ip_near(const union vbl_ip *peer,
                               bool (*keep)(void *context, union vbl_ip ip), void *context);

/* IPv4 becomes an IPv4-mapped address. */
struct in6_addr vbl_ip_as_v6(const union vbl_ip *ip);

struct vbl_ip_text vbl_ip_host_text(const union vbl_ip *ip);
/* Gives HOST:PORT. */
struct vbl_ip_text vbl_ip_text(const union vbl_ip *ip);
