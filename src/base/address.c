#include "base/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

int vbl_resolve(const char *host, uint16_t port, bool numeric, struct vbl_ips *ips,
                struct vbl_error *error)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = numeric ? AI_NUMERICHOST : 0};
    struct addrinfo *found;
    ips->count = 0;
    int failure = getaddrinfo(host, NULL, &hints, &found);
    /* A minimal system has no /etc/hosts. */
    if (failure && !numeric && !strcasecmp(host, "localhost"))
        failure = getaddrinfo("127.0.0.1", NULL, &hints, &found);
    if (failure)
        return vbl_error_set(error, -ENXIO,
                             "cannot look up '%s': %s (check the name, or give an IP address)",
                             host, failure == EAI_SYSTEM ? strerror(errno) : gai_strerror(failure));
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        union vbl_ip ip = vbl_ip_from(each->ai_addr);
        vbl_ip_set_port(&ip, port);
        vbl_ips_add(ips, &ip);
    }
    freeaddrinfo(found);
    return 0;
}

static bool is_v6(const union vbl_ip *ip)
{
    return ip->any.sa_family == AF_INET6;
}

union vbl_ip vbl_ip_from(const struct sockaddr *address)
{
    union vbl_ip ip = {.v6 = {0}}, plain = {.v6.sin6_family = AF_INET};
    if (address->sa_family == AF_INET || address->sa_family == AF_INET6)
        memcpy(&ip, address, address->sa_family == AF_INET ? sizeof ip.v4 : sizeof ip.v6);
    if (!is_v6(&ip) || !IN6_IS_ADDR_V4MAPPED(&ip.v6.sin6_addr))
        return ip;
    plain.v4.sin_port = ip.v6.sin6_port;
    plain.v4.sin_addr.s_addr = ip.v6.sin6_addr.s6_addr32[3];
    return plain;
}

socklen_t vbl_ip_size(const union vbl_ip *ip)
{
    return is_v6(ip) ? sizeof ip->v6 : sizeof ip->v4;
}

/* Both families keep the port in the same place. */
uint16_t vbl_ip_port(const union vbl_ip *ip)
{
    return ntohs(ip->v4.sin_port);
}

void vbl_ip_set_port(union vbl_ip *ip, uint16_t port)
{
    ip->v4.sin_port = htons(port);
}

bool vbl_ip_same_host(const union vbl_ip *a, const union vbl_ip *b)
{
    return a->any.sa_family == b->any.sa_family &&
           (is_v6(a) ? IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr)
                     : a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr);
}

bool vbl_ip_is_wildcard(const union vbl_ip *ip)
{
    return is_v6(ip) ? IN6_IS_ADDR_UNSPECIFIED(&ip->v6.sin6_addr) : !ip->v4.sin_addr.s_addr;
}

bool vbl_ip_is_loopback(const union vbl_ip *ip)
{
    return is_v6(ip) ? IN6_IS_ADDR_LOOPBACK(&ip->v6.sin6_addr)
                     : ntohl(ip->v4.sin_addr.s_addr) >> 24 == 127;
}

bool vbl_ip_is_link_local(const union vbl_ip *ip)
{
    return is_v6(ip) && IN6_IS_ADDR_LINKLOCAL(&ip->v6.sin6_addr);
}

bool vbl_ips_have(const struct vbl_ips *ips, const union vbl_ip *ip)
{
    for (size_t i = 0; i < ips->count; i++)
        if (vbl_ip_same_host(&ips->at[i], ip))
            return true;
    return false;
}

void vbl_ips_add(struct vbl_ips *ips, const union vbl_ip *ip)
{
    if (ip->any.sa_family && ips->count < VBL_MAX_IPS && !vbl_ips_have(ips, ip))
        ips->at[ips->count++] = *ip;
}

void vbl_local_ips(const union vbl_ip *bound, bool (*keep)(void *context, union vbl_ip ip),
                   void *context, struct vbl_ips *ips)
{
    struct ifaddrs *all;
    ips->count = 0;
    if (!vbl_ip_is_wildcard(bound)) {
        vbl_ips_add(ips, bound);
        return;
    }
    if (getifaddrs(&all))
        return;
    /* Link-local addresses come last: they are of use only to a peer that has dialled one. */
    for (int link_local = 0; link_local <= 1; link_local++) {
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            if (!each->ifa_addr || (each->ifa_flags & IFF_LOOPBACK))
                continue;
            union vbl_ip ip = vbl_ip_from(each->ifa_addr);
            bool covered = ip.any.sa_family == AF_INET || (is_v6(&ip) && is_v6(bound));
            if (covered && vbl_ip_is_link_local(&ip) == link_local &&
                (!keep || keep(context, ip))) {
                vbl_ip_set_port(&ip, vbl_ip_port(bound));
                vbl_ips_add(ips, &ip);
            }
        }
    }
    freeifaddrs(all);
}

static bool same_subnet(const union vbl_ip *a, const union vbl_ip *b,
                        const struct sockaddr *netmask)
{
    union vbl_ip mask = vbl_ip_from(netmask);
    struct in6_addr x = vbl_ip_as_v6(a), y = vbl_ip_as_v6(b), bits = vbl_ip_as_v6(&mask);
    for (size_t i = 0; i < sizeof bits.s6_addr; i++)
        if ((x.s6_addr[i] ^ y.s6_addr[i]) & bits.s6_addr[i])
            return false;
    return a->any.sa_family == b->any.sa_family;
}

union vbl_ip vbl_local_ip_near(const union vbl_ip *peer,
                               bool (*keep)(void *context, union vbl_ip ip), void *context)
{
    union vbl_ip found = {.v6 = {0}};
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return found;
    for (const struct ifaddrs *each = all; each && !found.any.sa_family; each = each->ifa_next) {
        if (!each->ifa_addr || !each->ifa_netmask || !(each->ifa_flags & IFF_RUNNING))
            continue;
        union vbl_ip ip = vbl_ip_from(each->ifa_addr);
        if (same_subnet(&ip, peer, each->ifa_netmask) && keep(context, ip))
            found = ip;
    }
    freeifaddrs(all);
    return found;
}

struct in6_addr vbl_ip_as_v6(const union vbl_ip *ip)
{
    struct in6_addr mapped = {.s6_addr = {[10] = 0xff, [11] = 0xff}};
    memcpy(&mapped.s6_addr[12], &ip->v4.sin_addr, sizeof ip->v4.sin_addr);
    return is_v6(ip) ? ip->v6.sin6_addr : mapped;
}

struct vbl_ip_text vbl_ip_host_text(const union vbl_ip *ip)
{
    struct vbl_ip_text host;
    if (getnameinfo(&ip->any, vbl_ip_size(ip), host.text, sizeof host.text, NULL, 0,
                    NI_NUMERICHOST))
        host.text[0] = '\0';
    return host;
}

struct vbl_ip_text vbl_ip_text(const union vbl_ip *ip)
{
    struct vbl_ip_text both = {""};
    if (ip->any.sa_family)
        vbl_print(both.text, sizeof both.text, is_v6(ip) ? "[%s]:%u" : "%s:%u",
                  vbl_ip_host_text(ip).text, vbl_ip_port(ip));
    return both;
}
