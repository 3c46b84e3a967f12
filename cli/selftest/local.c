/* Without an address: a route for each connection manager of each port, from the port to itself. */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "bench.h"
#include "bench_responder.h"
#include "selftest.h"

#define HOST_SIZE 64

/* ---- Routes ---- */

struct plan {
    struct selftest *test;
    struct ifaddrs *interfaces;
    int status;
};

static bool is_gid(const struct sockaddr *address, const struct in6_addr *gid)
{
    if (address->sa_family == AF_INET6)
        return IN6_ARE_ADDR_EQUAL(&((const struct sockaddr_in6 *)address)->sin6_addr, gid);
    return IN6_IS_ADDR_V4MAPPED(gid) &&
           memcmp(&((const struct sockaddr_in *)address)->sin_addr, gid->s6_addr + 12, 4) == 0;
}

/* A GID names its interface, or is one of its addresses, or on IPoIB ends its hardware address. */
static bool is_on(const struct plan *plan, const struct ifaddrs *entry,
                  const struct vbl_gid_info *gid)
{
    const char *interface = entry->ifa_name;
    struct in6_addr raw;
    if (*gid->interface || inet_pton(AF_INET6, gid->address, &raw) != 1)
        return strcmp(interface, gid->interface) == 0;
    if (is_gid(entry->ifa_addr, &raw))
        return true;
    for (const struct ifaddrs *each = plan->interfaces; each; each = each->ifa_next) {
        const struct sockaddr_ll *link = (const struct sockaddr_ll *)each->ifa_addr;
        if (link && link->sll_family == AF_PACKET && link->sll_hatype == ARPHRD_INFINIBAND &&
            link->sll_halen == 4 + sizeof raw && strcmp(each->ifa_name, interface) == 0)
            return memcmp((const uint8_t *)link + offsetof(struct sockaddr_ll, sll_addr) + 4, &raw,
                          sizeof raw) == 0;
    }
    return false;
}

/* IPv4 is the likeliest to be in use, and a link-local address the least. 0 is none. */
static int rank(const struct ifaddrs *entry)
{
    const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)entry->ifa_addr;
    if (!v6 || !(entry->ifa_flags & IFF_UP))
        return 0;
    if (v6->sin6_family != AF_INET6)
        return v6->sin6_family == AF_INET ? 3 : 0;
    return IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr) ? 1 : 2;
}

/* Leaves `host` empty if the port has no IP address. */
static void find_host(const struct plan *plan, const struct vbl_port_info *port, char *host)
{
    int best = 0;
    for (const struct ifaddrs *each = plan->interfaces; each; each = each->ifa_next)
        for (size_t i = 0; i < port->gid_count; i++)
            if (rank(each) > best && is_on(plan, each, &port->gids[i]) &&
                !getnameinfo(each->ifa_addr,
                             each->ifa_addr->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                                                  : sizeof(struct sockaddr_in6),
                             host, HOST_SIZE, NULL, 0, NI_NUMERICHOST))
                best = rank(each);
}

static struct route *add_on_port(struct plan *plan, const struct vbl_port_info *port,
                                 const char *name)
{
    struct route *route = route_add(plan->test, name, VBL_RDMA);
    if (!route) {
        plan->status = STATUS_FAILED;
        return NULL;
    }
    snprintf(route->device, sizeof route->device, "%s", port->device);
    route->port = port->port;
    note_refusals(&route->refusals, port);
    return route;
}

static void add_manager(struct plan *plan, const struct vbl_port_info *port, const char *name,
                        const char *scheme, const char *host)
{
    struct route *route = add_on_port(plan, port, name);
    if (!route)
        return;
    bool v6 = strchr(host, ':');
    snprintf(route->address, sizeof route->address, "%s://%s%s%s:0", scheme, v6 ? "[" : "", host,
             v6 ? "]" : "");
    snprintf(route->source, sizeof route->source, "%s", host);
    if (!*host)
        conclude(
            &route->verdict, UNAVAILABLE,
            "RDMA-CM needs an IP address, and the port has none (on InfiniBand, set up IPoIB)");
    if (strcmp(name, "oob") == 0 && strcmp(port->transport, "iWARP") == 0)
        conclude(&route->verdict, UNAVAILABLE, "iWARP connects through RDMA-CM only");
}

static void visit(void *context, const struct vbl_port_info *port)
{
    struct plan *plan = context;
    const char *forced = secure_getenv("VERBLINE_RDMA_DEVICE");
    bool left_out = forced && *forced && strcmp(forced, port->device) != 0;
    if (left_out || port->error || *port->why_not || !port->active) {
        struct route *route = add_on_port(plan, port, "rdma");
        if (route && left_out)
            conclude(&route->verdict, UNAVAILABLE, "VERBLINE_RDMA_DEVICE names another device");
        else if (route && port->error)
            conclude(&route->verdict, FAILED, "cannot open %s: %s (see verbline doctor)",
                     port->file, strerror(-port->error));
        else if (route && *port->why_not)
            conclude(&route->verdict, should_work(port) ? FAILED : UNAVAILABLE, "%s",
                     port->why_not);
        else if (route)
            conclude(&route->verdict, UNAVAILABLE, "the port is not active (see verbline doctor)");
        return;
    }
    char host[HOST_SIZE] = "";
    find_host(plan, port, host);
    add_manager(plan, port, "rdma-cm", "rdma", host);
    add_manager(plan, port, "oob", "rdma-oob", *host ? host : "127.0.0.1");
    add_manager(plan, port, "xrc", "rdma-xrc", host);
}

int plan_local(struct selftest *test)
{
    struct plan plan = {.test = test};
    struct route *shm = route_add(test, "shm", VBL_SHM), *tcp = route_add(test, "tcp", VBL_TCP);
    if (!shm || !tcp)
        return STATUS_FAILED;
    /* HOST:PORT picks a name for the shared memory that nobody else has. */
    strcpy(shm->address, "127.0.0.1:0");
    strcpy(tcp->address, "tcp://127.0.0.1:0");
    if (getifaddrs(&plan.interfaces) < 0)
        return fail("cannot list this host's addresses: %s", strerror(errno));
    vbl_survey(visit, &plan);
    freeifaddrs(plan.interfaces);
    return plan.status;
}

/* ---- The peer ---- */

struct peer {
    struct responder responder;
    struct vbl_options options;
    pthread_t thread;
    atomic_bool stopped;
};

static void admit(struct responder *responder, const struct vbl_event *event)
{
    struct client *client =
        carries(event, SELFTEST_REQUEST) ? responder_admit(responder, event->conn) : NULL;
    vbl_set_user(event->conn, client);
    if (client)
        vbl_accept(event->conn, event->data, event->size);
    else
        vbl_abort(event->conn);
}

static void *serve(void *argument)
{
    struct peer *peer = argument;
    struct vbl_event events[TRIAL_EVENTS];
    for (int count = 0; count >= 0 && !peer->stopped;) {
        count = vbl_wait(peer->responder.loop, events, TRIAL_EVENTS, -1);
        for (int i = 0; i < count; i++) {
            if (events[i].type == VBL_REQUEST)
                admit(&peer->responder, &events[i]);
            else if (events[i].user)
                responder_serve(events[i].user, &events[i]);
        }
    }
    responder_close(&peer->responder);
    return NULL;
}

static int listen_and_serve(const struct selftest *test, struct route *route, struct peer *peer,
                            vbl_loop *loop)
{
    vbl_listener *listener;
    peer->options = options_for(test, route);
    int error = vbl_listen(loop, route->address, &peer->options, &listener);
    if (error < 0)
        return error;
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(listener, &info);
    snprintf(route->address, sizeof route->address, "%s", info.address);
    responder_open(&peer->responder, loop, listener, &peer->options);
    error = start_thread(&peer->thread, serve, peer);
    return error ? vbl_fail(-error, "cannot start a thread: %s", strerror(error)) : 0;
}

struct peer *peer_start(const struct selftest *test, struct route *route)
{
    struct peer *peer = calloc(1, sizeof *peer);
    vbl_loop *loop = NULL;
    int error = peer ? open_loop(test, &loop) : vbl_fail(-ENOMEM, "out of memory");
    if (peer && !error && !(error = listen_and_serve(test, route, peer, loop)))
        return peer;
    conclude(&route->verdict, error == -ENOTSUP || error == -EPERM ? UNAVAILABLE : FAILED, "%s",
             vbl_last_error());
    vbl_loop_close(loop);
    free(peer);
    return NULL;
}

void peer_stop(struct peer *peer)
{
    if (!peer)
        return;
    peer->stopped = true;
    vbl_wake(peer->responder.loop);
    pthread_join(peer->thread, NULL);
    vbl_loop_close(peer->responder.loop);
    free(peer);
}
