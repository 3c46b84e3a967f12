/* This file finds the device, port and GID of an IP address, with no RDMA-CM to ask. */
#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <net/if_arp.h>

#include "path/verbs/oob/oob.h"

#define MAX_GIDS 2047 /* With so many, the query takes under 64 KiB. */
#define RAW_MTU 1024  /* Ceph uses this, and does not negotiate it. */

struct search {
    struct vbl_loop *loop;
    const char *device;
    const struct vbl_options *options;
    union vbl_ip ip;
    struct in6_addr gid; /* The address stands for this. */

    struct ibv_device **list;
    struct ibv_device *found;
    struct vbl_oob_port port;
    int score;
};

#define HAS_ADDRESS 8 /* This is a bit of a score. */

/* On RoCE the GID is the address itself. On IPoIB it ends the interface's hardware address. */
static struct in6_addr gid_of(const union vbl_ip *ip)
{
    struct in6_addr gid = vbl_ip_as_v6(ip);
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return gid;
    const char *name = "";
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        union vbl_ip its = each->ifa_addr ? vbl_ip_from(each->ifa_addr) : (union vbl_ip){0};
        if (vbl_ip_same_host(&its, ip))
            name = each->ifa_name;
    }
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        const struct sockaddr_ll *link = (const struct sockaddr_ll *)each->ifa_addr;
        if (link && link->sll_family == AF_PACKET && link->sll_hatype == ARPHRD_INFINIBAND &&
            link->sll_halen == 4 + sizeof gid && !strcmp(each->ifa_name, name))
            memcpy(&gid, (const uint8_t *)link + offsetof(struct sockaddr_ll, sll_addr) + 4,
                   sizeof gid);
    }
    freeifaddrs(all);
    return gid;
}

static int rate(const struct search *search, const struct ibv_gid_entry *entry)
{
    const struct vbl_options *options = search->options;
    bool forced = *search->device || options->rdma_gid_index >= 0;
    bool same = !memcmp(entry->gid.raw, &search->gid, sizeof search->gid);
    if ((options->rdma_device_port && entry->port_num != (uint32_t)options->rdma_device_port) ||
        (options->rdma_gid_index >= 0 && entry->gid_index != (uint32_t)options->rdma_gid_index))
        return 0;
    /* Beside an Ethernet address, any InfiniBand port may be the one. */
    if (!same && !forced && entry->gid_type != IBV_GID_TYPE_IB)
        return 0;
    bool same_family =
        !memcmp(entry->gid.raw, &search->gid, search->ip.any.sa_family == AF_INET ? 12 : 2);
    return 1 + same_family + 2 * (entry->gid_type == IBV_GID_TYPE_ROCE_V2) + 4 * same;
}

static void search_device(struct search *search, struct ibv_device *listed,
                          struct ibv_gid_entry *entries)
{
    struct vbl_nic *nic = vbl_nic_find(search->loop, listed);
    struct ibv_context *context = nic ? nic->user.device->context : ibv_open_device(listed);
    if (!context)
        return;
    ssize_t count = ibv_query_gid_table(context, entries, MAX_GIDS, 0);
    /* A forced index is that of the device which has the address, if one has. */
    bool has_address = false;
    for (ssize_t i = 0; i < count; i++)
        has_address |= !memcmp(entries[i].gid.raw, &search->gid, sizeof search->gid);
    for (const struct ibv_gid_entry *entry = entries; entry - entries < count; entry++) {
        struct ibv_port_attr port;
        int score = rate(search, entry);
        score += score && has_address ? HAS_ADDRESS : 0;
        if (score <= search->score || entry->gid_index > UINT8_MAX ||
            ibv_query_port(context, (uint8_t)entry->port_num, &port) ||
            port.state != IBV_PORT_ACTIVE)
            continue;
        search->score = score;
        search->found = listed;
        search->port = (struct vbl_oob_port){*entry, port.lid, port.active_mtu};
    }
    if (!nic)
        ibv_close_device(context);
}

struct ibv_device **vbl_oob_list_devices(struct vbl_error *error)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    for (struct ibv_device **each = list; each && *each; each++)
        if ((*each)->transport_type != IBV_TRANSPORT_IWARP)
            return list;
    if (list && *list)
        vbl_error_set(
            error, -ENOTSUP,
            "queue pairs cannot be exchanged over TCP on iWARP, which needs RDMA-CM (use rdma://)");
    else
        vbl_no_device(error, list ? ENODEV : errno);
    if (list)
        ibv_free_device_list(list);
    return NULL;
}

static bool has_port(void *context, union vbl_ip ip)
{
    struct search *search = context;
    struct ibv_gid_entry *entries = malloc(MAX_GIDS * sizeof *entries);
    search->ip = ip;
    search->gid = gid_of(&ip);
    search->found = NULL;
    search->score = 0;
    /* Opening a device is slow, so those that the loop has open are asked first. */
    for (int open = 1; open >= 0 && entries && search->score < HAS_ADDRESS; open--)
        for (struct ibv_device **each = search->list; *each; each++)
            if ((*each)->transport_type != IBV_TRANSPORT_IWARP &&
                (vbl_nic_find(search->loop, *each) != NULL) == open &&
                (!*search->device || !strcmp(search->device, ibv_get_device_name(*each))))
                search_device(search, *each, entries);
    free(entries);
    return search->found != NULL;
}

static int no_port(const struct search *search, const union vbl_ip *ip, struct vbl_error *error)
{
    if (*search->device || search->options->rdma_device_port ||
        search->options->rdma_gid_index >= 0)
        return vbl_error_set(error, -ENODEV,
                             "no RDMA device has an active port with the forced name, port and GID "
                             "index (verbline doctor lists them)");
    return vbl_no_device_for(error, ip);
}

int vbl_oob_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                      struct vbl_error *error)
{
    struct search search = {.loop = loop, .device = at->device, .options = at->options};
    ips->count = 0;
    if (!(search.list = vbl_oob_list_devices(error)))
        return error->code;
    if (at->known_ips) {
        /* They are the same, and finding them again would open every device. */
        *ips = *at->known_ips;
        for (size_t i = 0; i < ips->count; i++)
            vbl_ip_set_port(&ips->at[i], vbl_ip_port(&at->ip));
    } else if (vbl_ip_is_wildcard(&at->ip) || has_port(&search, at->ip)) {
        vbl_local_ips(&at->ip, has_port, &search, ips);
    }
    ibv_free_device_list(search.list);
    return ips->count ? 0 : no_port(&search, &at->ip, error);
}

int vbl_oob_open_qp(struct vbl_oob *oob)
{
    struct vbl_qp *qp = &oob->qp;
    struct vbl_error *error = &qp->path.error;
    struct search search = {.loop = qp->path.loop, .device = oob->device, .options = &qp->options};
    if (!(search.list = vbl_oob_list_devices(error)))
        return error->code;
    if (has_port(&search, qp->path.local)) {
        int wanted = qp->options.rdma_mtu ? qp->options.rdma_mtu : qp->path.raw ? RAW_MTU : 4096;
        oob->port = search.port;
        oob->port.mtu = VBL_MIN(search.port.mtu, vbl_mtu_within((uint32_t)wanted));
        qp->port = (uint8_t)search.port.entry.port_num;
        vbl_qp_open(qp, search.found);
    } else {
        no_port(&search, &qp->path.local, error);
    }
    ibv_free_device_list(search.list);
    return error->code;
}
