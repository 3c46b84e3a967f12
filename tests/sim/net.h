/* Hosts, and the two cables that join them. Host H has 198.51.100.H+1 and 2001:db8:0::H+1 on the
 * first, and 203.0.113.H+1 and 2001:db8:1::H+1 on the second. The name hostH stands for all four.
 */
#ifndef SIM_NET_H
#define SIM_NET_H

#include <netinet/in.h>

#include "sim.h"

#define HOSTS 8 /* at most */
#define CABLES 2
#define NO_CABLE (-1)

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct route {
    int from, to, cable;
};

enum traffic { TCP_TRAFFIC, RDMA_TRAFFIC };

/* Faults overlap, so each of these counts those in force. */
struct port {
    int down;
    int drops[2]; /* what it sends, by traffic */
    int narrow;   /* RDMA packets of full size vanish */
    int lossy, slow;
};

extern int host_count; /* 2, unless a workload sets it before net_begin */
extern struct port ports[HOSTS][CABLES];

void net_begin(void);

/* When a packet that leaves now arrives: NEVER, or no sooner than *last, which is then updated. */
uint64_t net_send(struct route route, enum traffic traffic, size_t size, uint64_t *last);
/* Returns 0 or an errno. */
int net_route(int from, const union address *to, struct route *route);

static inline struct route reverse(struct route route)
{
    return (struct route){route.to, route.from, route.cable};
}

union address address_from(const struct sockaddr *address);
union address address_on(int host, int cable, int family);
/* Returns whether a host has it. Wildcard and loopback addresses are `from`'s, on NO_CABLE. */
bool address_locate(const union address *address, int from, int *host, int *cable);
bool address_is_wildcard(const union address *address);
/* Whether something bound to `bound` takes what is sent to `to`. */
bool address_covers(const union address *bound, const union address *to);
uint16_t address_free_port(void);

/* tcp.c */
bool tcp_listens(int host, const union address *address);
/* Its sockets vanish without a word. */
void tcp_forget(const struct process *process);
/* Resets some connection within its next bytes. Returns whether there is one. */
bool tcp_reset_one(void);

#endif
