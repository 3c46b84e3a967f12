#include "net.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include "cm.h"
#include "faults.h"
#include "socket.h"

#define NARROW_MTU 1024
#define FIRST_FREE_PORT 10000

int host_count = 2;
struct port ports[HOSTS][CABLES];

static const uint8_t networks[CABLES][3] = {{198, 51, 100}, {203, 0, 113}};
static uint64_t latency;
static uint16_t next_port;
static bool wrapped, taken[UINT16_MAX + 1]; /* when the ports last started again */

void net_begin(void)
{
    memset(ports, 0, sizeof ports);
    latency = spread(2 * US, 500 * US);
    next_port = FIRST_FREE_PORT;
    wrapped = false;
}

uint64_t net_send(struct route route, enum traffic traffic, size_t size, uint64_t *last)
{
    uint64_t delay = latency + below(latency) + size / 4;
    faults_see_traffic();
    if (route.from != route.to) {
        const struct port *out = &ports[route.from][route.cable];
        if (out->down || ports[route.to][route.cable].down || out->drops[traffic])
            return NEVER;
        if (out->narrow && traffic == RDMA_TRAFFIC && size > NARROW_MTU) {
            COUNT("packet: too large for the path");
            return NEVER;
        }
        if (out->lossy && one_in(10)) {
            COUNT("packet: lost");
            return NEVER;
        }
        if (out->slow) {
            COUNT("packet: delayed");
            delay += spread(MS, 100 * MS);
        }
    }
    return *last = MOST(*last, now + delay);
}

int net_route(int from, const union address *to, struct route *route)
{
    route->from = from;
    if (!address_locate(to, from, &route->to, &route->cable))
        return ENETUNREACH;
    return route->to != from && ports[from][route->cable].down ? ENETUNREACH : 0;
}

/* ---- Addresses ---- */

union address address_from(const struct sockaddr *address)
{
    union address copy = {.v6 = {0}};
    memcpy(&copy, address, address->sa_family == AF_INET6 ? sizeof copy.v6 : sizeof copy.v4);
    return copy;
}

union address address_on(int host, int cable, int family)
{
    union address address = {.v6.sin6_family = (sa_family_t)family};
    if (family == AF_INET6 && cable == NO_CABLE) {
        address.v6.sin6_addr = in6addr_loopback;
    } else if (family == AF_INET6) {
        address.v6.sin6_addr = (struct in6_addr){
            .s6_addr = {0x20, 0x01, 0x0d, 0xb8, 0, (uint8_t)cable, [15] = (uint8_t)(host + 1)}};
    } else if (cable == NO_CABLE) {
        address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    } else {
        memcpy(&address.v4.sin_addr, networks[cable], sizeof networks[cable]);
        address.v4.sin_addr.s_addr |= htonl((uint32_t)host + 1);
    }
    return address;
}

static bool same_ip(const union address *a, const union address *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    return a->any.sa_family == AF_INET6 ? IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr)
                                        : a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
}

bool address_is_wildcard(const union address *address)
{
    return same_ip(address, &(union address){.v6.sin6_family = address->any.sa_family});
}

bool address_locate(const union address *address, int from, int *host, int *cable)
{
    for (*cable = NO_CABLE; *cable < CABLES; ++*cable) {
        for (int i = 0; i < host_count; i++) {
            *host = (from + i) % host_count;
            union address theirs = address_on(*host, *cable, address->any.sa_family);
            if (same_ip(address, &theirs) || address_is_wildcard(address))
                return true;
        }
    }
    return false;
}

bool address_covers(const union address *bound, const union address *to)
{
    bool family = bound->any.sa_family == AF_INET6 || to->any.sa_family == AF_INET;
    return bound->v4.sin_port == to->v4.sin_port &&
           (same_ip(bound, to) || (family && address_is_wildcard(bound)));
}

static void wrap_ports(void)
{
    memset(taken, 0, sizeof taken);
    for (const struct socket *each = sockets; each; each = each->next)
        taken[ntohs(each->local.v4.sin_port)] = true;
    for (const struct id *each = ids; each; each = each->next)
        taken[ntohs(each->local.v4.sin_port)] = true;
    wrapped = true;
    next_port = FIRST_FREE_PORT;
}

uint16_t address_free_port(void)
{
    for (int laps = 0; !next_port || (wrapped && taken[next_port]);) {
        REQUIRE(laps < 2, "the ports have run out");
        if (next_port) {
            next_port++;
        } else {
            wrap_ports();
            laps++;
        }
    }
    return htons(next_port++);
}

/* ---- What the library calls ---- */

static void add_result(struct addrinfo **list, union address address)
{
    struct addrinfo *info = NEW(struct addrinfo);
    union address *copy = NEW(union address);
    *copy = address;
    *info = (struct addrinfo){.ai_addr = &copy->any, .ai_next = *list};
    *list = info;
}

int sim_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                    struct addrinfo **list)
{
    (void)service;
    union address v4 = {.v4.sin_family = AF_INET}, v6 = {.v6.sin6_family = AF_INET6};
    *list = NULL;
    if (inet_pton(AF_INET, name, &v4.v4.sin_addr) == 1) {
        add_result(list, v4);
    } else if (inet_pton(AF_INET6, name, &v6.v6.sin6_addr) == 1) {
        add_result(list, v6);
    } else if (!(hints->ai_flags & AI_NUMERICHOST) && !strncmp(name, "host", 4)) {
        COUNT("dial: by name");
        block_for(spread(10 * US, 20 * MS), "getaddrinfo");
        if (FAILS(ENOMEM))
            return EAI_AGAIN;
        for (int i = 2 * CABLES; i--;)
            add_result(list,
                       address_on(name[4] - '0', i % CABLES, i < CABLES ? AF_INET : AF_INET6));
    }
    self->objects += *list != NULL;
    return *list ? 0 : EAI_NONAME;
}

void sim_freeaddrinfo(void)
{
    self->objects--;
}

int sim_getifaddrs(struct ifaddrs **list)
{
    if (FAILS(ENOMEM))
        return -1;
    *list = NULL;
    for (int i = 2 * CABLES; i--;) {
        struct ifaddrs *entry = NEW(struct ifaddrs);
        union address *address = NEW(union address);
        *address = address_on(self->host, i % CABLES, i < CABLES ? AF_INET : AF_INET6);
        union address *mask = NEW(union address);
        mask->any.sa_family = address->any.sa_family;
        if (i < CABLES)
            memset(&mask->v4.sin_addr, 0xff, sizeof networks[0]);
        else
            memset(&mask->v6.sin6_addr, 0xff, 8);
        *entry = (struct ifaddrs){
            .ifa_netmask = &mask->any,
            .ifa_next = *list,
            .ifa_name = i % CABLES ? "sim1" : "sim0",
            .ifa_flags = IFF_UP | (ports[self->host][i % CABLES].down ? 0 : IFF_RUNNING),
            .ifa_addr = &address->any};
        *list = entry;
    }
    for (int cable = 0; cable < CABLES; cable++)
        add_ipoib_link(list, cable);
    self->objects++;
    return 0;
}

void sim_freeifaddrs(void)
{
    self->objects--;
}
