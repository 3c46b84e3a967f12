/* The lines that a starting server prints for its clients to paste. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>
#include <unistd.h>

#include "remote.h"

#define FORWARDED_PORT "5641"

struct search {
    const char *interface;
    bool found;
};

static void look_for_interface(void *context, const struct vbl_port_info *port)
{
    struct search *search = context;
    for (size_t i = 0; i < port->gid_count; i++)
        search->found |= strcmp(port->gids[i].interface, search->interface) == 0;
}

/* Higher is better. */
static int merit(const struct ifaddrs *each, bool rdma)
{
    if (!each->ifa_addr || each->ifa_addr->sa_family != AF_INET || !(each->ifa_flags & IFF_UP))
        return 0;
    struct search search = {each->ifa_name, false};
    if (rdma)
        vbl_survey(look_for_interface, &search);
    return each->ifa_flags & IFF_LOOPBACK ? 1 : search.found ? 3 : 2;
}

/* The kernel takes only a numeric address, so one of this host's stands for a wildcard. */
static void replace_wildcard(char *host, bool rdma)
{
    struct ifaddrs *list;
    if ((strcmp(host, "0.0.0.0") != 0 && strcmp(host, "::") != 0) || getifaddrs(&list))
        return;
    int best = 0;
    for (const struct ifaddrs *each = list; each; each = each->ifa_next) {
        int its = merit(each, rdma);
        if (its > best)
            inet_ntop(AF_INET, &((struct sockaddr_in *)each->ifa_addr)->sin_addr, host,
                      INET_ADDRSTRLEN);
        best = its > best ? its : best;
    }
    freeifaddrs(list);
}

static void say_mount(const struct args *args, const char *wire, const char *port, const char *host)
{
    say("  mount -t 9p -o trans=%s,port=%s%s %s /mnt", wire, port, args->read_only ? ",ro" : "",
        host);
    if (strchr(host, ':'))
        say("  that is IPv6, which the client's kernel may not take");
}

/* A kernel reaches verbline's own protocol through a forwarder. */
static void announce_own(const struct args *args, const struct vbl_listener_info *info,
                         const struct vbl_address_info *to)
{
    char address[sizeof *to];
    if (info->port)
        snprintf(address, sizeof address, strchr(to->host, ':') ? "%s%s[%s]:%d" : "%s%s%s:%d",
                 to->scheme, to->path ? "://" : "", to->host, info->port);
    else
        snprintf(address, sizeof address, "%s", info->address);
    say("listening on %s", info->address);
    if (!to->path && *info->why_not_rdma)
        say("  without rdma: %s", info->why_not_rdma);
    /* Whoever mounts is root, and takes another user's shm:// only if told to. */
    char users[32] = "";
    if (!info->port && args->users && geteuid())
        snprintf(users, sizeof users, " --users %u", geteuid());
    say("  verbline forward tcp+raw://127.0.0.1:" FORWARDED_PORT " %s%s%s%s%s &", address,
        args->key_file ? " --key-file " : "", args->key_file ? args->key_file : "",
        args->trust_network ? " --trust-network" : "", users);
    say_mount(args, "tcp", FORWARDED_PORT, "127.0.0.1");
}

void announce_listener(const struct args *args, const struct vbl_listener_info *info)
{
    struct vbl_address_info to = address_parts(info->address);
    replace_wildcard(to.host, info->paths == VBL_RDMA);
    if (!vbl_9p_is_standard(info->address)) {
        announce_own(args, info, &to);
        return;
    }
    const char *wire = vbl_path_name(info->paths);
    char port[16];
    snprintf(port, sizeof port, "%d", info->port);
    say("listening on %s://%s", wire, to.endpoint);
    say_mount(args, wire, port, to.host);
    if (args->key_file)
        say("  this listener takes no key: whoever reaches it gets in");
}
