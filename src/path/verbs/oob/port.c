/* This file finds the device, port, GID and partition of an IP address, where RDMA-CM may be
 * missing.
 *
 * It looks for the TCP socket's local address among the GIDs of all active ports, and prefers RoCE
 * v2. An IPoIB address stands for its interface's port and partition. If nothing matches, it takes
 * the first active InfiniBand port and its first partition. With a forced device, TCP may run over
 * another network. A forced device, port or GID that does not exist gives -ENODEV.
 *
 * iWARP cannot connect a queue pair without RDMA-CM, so a host with only such devices gives
 * -ENOTSUP. */
#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <net/if_arp.h>

#include "path/verbs/oob/oob.h"

#define MAX_GIDS 2047 /* With so many, the query takes under 64 KiB. */
#define RAW_MTU 1024  /* Ceph uses this, and does not negotiate it. */
#define HAS_ADDRESS 8 /* This is a bit of a score. */
#define RESOLVE_MS 500

/* An IPoIB hardware address ends in a GID, and that of the broadcast group holds the P_Key. */
#define IPOIB_SIZE 20
#define IPOIB_GID_AT 4
#define IPOIB_PKEY_AT 8
#define FULL_MEMBER 0x8000

struct scan {
    const struct vbl_oob_query *query;
    struct ibv_device **list;
    bool is_v4;
    struct in6_addr gid; /* The address stands for this. */
    uint16_t pkey;       /* It is 0 unless the address is IPoIB's. */
    struct vbl_oob_port port;
    int score;
};

static const uint8_t *ipoib_address(const struct sockaddr *address)
{
    const struct sockaddr_ll *link = (const struct sockaddr_ll *)address;
    return link && link->sll_family == AF_PACKET && link->sll_hatype == ARPHRD_INFINIBAND &&
                   link->sll_halen == IPOIB_SIZE
               ? (const uint8_t *)link + offsetof(struct sockaddr_ll, sll_addr)
               : NULL;
}

/* On RoCE the GID is the address itself. On IPoIB it is the interface's. */
static void aim_at(struct scan *scan, const union vbl_ip *ip)
{
    scan->is_v4 = ip->any.sa_family == AF_INET;
    scan->gid = vbl_ip_as_v6(ip);
    scan->pkey = 0;
    scan->score = 0;
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return;
    const char *label = "";
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        union vbl_ip its = each->ifa_addr ? vbl_ip_from(each->ifa_addr) : (union vbl_ip){0};
        if (vbl_ip_same_host(&its, ip))
            label = each->ifa_name;
    }
    size_t length = strcspn(label, ":"); /* An alias is NAME:1. */
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        const uint8_t *own = ipoib_address(each->ifa_addr);
        if (!own || strncmp(each->ifa_name, label, length) != 0 || each->ifa_name[length])
            continue;
        memcpy(&scan->gid, own + IPOIB_GID_AT, sizeof scan->gid);
        const uint8_t *group = ipoib_address(each->ifa_broadaddr);
        if (group)
            scan->pkey = (uint16_t)(group[IPOIB_PKEY_AT] << 8 | group[IPOIB_PKEY_AT + 1]);
    }
    freeifaddrs(all);
}

static bool is_forced(const struct vbl_oob_query *query)
{
    return *query->device || query->gid_index >= 0;
}

static int rate(const struct scan *scan, const struct ibv_gid_entry *entry)
{
    const struct vbl_oob_query *query = scan->query;
    bool same = !memcmp(entry->gid.raw, &scan->gid, sizeof scan->gid);
    if ((query->port && entry->port_num != (uint32_t)query->port) ||
        (query->gid_index >= 0 && entry->gid_index != (uint32_t)query->gid_index))
        return 0;
    /* Beside an Ethernet address, any InfiniBand port may be the one. */
    if (!same && !is_forced(query) && entry->gid_type != IBV_GID_TYPE_IB)
        return 0;
    bool same_family = !memcmp(entry->gid.raw, &scan->gid, scan->is_v4 ? 12 : 2);
    return 1 + same_family + 2 * (entry->gid_type == IBV_GID_TYPE_ROCE_V2) + 4 * same;
}

/* The interface always claims to be a full member, and the port may be only a limited one. */
static uint16_t find_pkey(struct ibv_context *context, uint8_t port, int length, uint16_t pkey)
{
    int found = 0;
    for (int index = 0; pkey && index < length; index++) {
        __be16 entry;
        if (ibv_query_pkey(context, port, index, &entry) ||
            (be16toh(entry) | FULL_MEMBER) != (pkey | FULL_MEMBER))
            continue;
        found = index;
        if (be16toh(entry) & FULL_MEMBER)
            break;
    }
    return (uint16_t)found;
}

static void scan_device(struct scan *scan, struct ibv_device *listed, struct ibv_gid_entry *entries)
{
    struct ibv_context *context = ibv_open_device(listed);
    if (!context)
        return;
    ssize_t count = ibv_query_gid_table(context, entries, MAX_GIDS, 0);
    /* A forced index is that of the device which has the address, if one has. */
    bool has_address = false;
    for (ssize_t i = 0; i < count; i++)
        has_address |= !memcmp(entries[i].gid.raw, &scan->gid, sizeof scan->gid);
    for (const struct ibv_gid_entry *entry = entries; entry - entries < count; entry++) {
        struct ibv_port_attr port;
        uint8_t number = (uint8_t)entry->port_num;
        int score = rate(scan, entry);
        score += score && has_address ? HAS_ADDRESS : 0;
        if (score <= scan->score || entry->gid_index > UINT8_MAX ||
            ibv_query_port(context, number, &port) || port.state != IBV_PORT_ACTIVE)
            continue;
        scan->score = score;
        scan->port = (struct vbl_oob_port){
            .entry = *entry,
            .lid = port.lid,
            .pkey_index = find_pkey(context, number, port.pkey_tbl_len, scan->pkey),
            .mtu = port.active_mtu,
            .traffic_class = (uint8_t)scan->query->tos};
        vbl_print(scan->port.device, sizeof scan->port.device, "%s", ibv_get_device_name(listed));
    }
    ibv_close_device(context);
}

/* Returns NULL if an exchange could work on none of them. */
static struct ibv_device **list_devices(struct vbl_error *error)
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

int vbl_oob_check_devices(struct vbl_error *error)
{
    struct ibv_device **list = list_devices(error);
    if (!list)
        return error->code;
    ibv_free_device_list(list);
    return 0;
}

static bool has_port(void *context, union vbl_ip ip)
{
    struct scan *scan = context;
    const char *forced = scan->query->device;
    struct ibv_gid_entry *entries = malloc(MAX_GIDS * sizeof *entries);
    aim_at(scan, &ip);
    for (struct ibv_device **each = scan->list; *each && entries && scan->score < HAS_ADDRESS;
         each++)
        if ((*each)->transport_type != IBV_TRANSPORT_IWARP &&
            (!*forced || !strcmp(forced, ibv_get_device_name(*each))))
            scan_device(scan, *each, entries);
    free(entries);
    return scan->score > 0;
}

/* Only RDMA-CM knows a RoCE port's default type of service, and the priority that goes with one. It
 * tells both in the route from the GID to itself, and sends no packet for that. */
static void ask_for_class(struct vbl_oob_port *port)
{
    union vbl_ip gid = {.v6.sin6_family = AF_INET6};
    memcpy(&gid.v6.sin6_addr, port->entry.gid.raw, sizeof port->entry.gid.raw);
    gid = vbl_ip_from(&gid.any);
    if (vbl_ip_is_link_local(&gid))
        gid.v6.sin6_scope_id = port->entry.ndev_ifindex;
    struct rdma_cm_id *id;
    if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP))
        return;
    if (port->traffic_class)
        (void)rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &port->traffic_class,
                              sizeof port->traffic_class);
    if (!rdma_resolve_addr(id, &gid.any, &gid.any, RESOLVE_MS) &&
        !strcmp(ibv_get_device_name(id->verbs->device), port->device) &&
        !rdma_resolve_route(id, RESOLVE_MS) && id->route.num_paths > 0) {
        port->service_level = id->route.path_rec->sl;
        if (!port->traffic_class)
            port->traffic_class = id->route.path_rec->traffic_class;
    }
    rdma_destroy_id(id);
}

void vbl_oob_search(struct vbl_oob_search *search)
{
    const struct vbl_oob_query *query = &search->query;
    struct scan scan = {.query = query, .list = list_devices(&search->error)};
    if (!scan.list)
        return;
    if ((query->listens && vbl_ip_is_wildcard(&query->ip)) || has_port(&scan, query->ip))
        vbl_local_ips(&query->ip, has_port, &scan, &search->ips);
    ibv_free_device_list(scan.list);
    search->port = scan.port;
    if (!search->ips.count && (is_forced(query) || query->port))
        vbl_error_set(&search->error, -ENODEV,
                      "no RDMA device has an active port with the forced name, port and GID "
                      "index (verbline doctor lists them)");
    else if (!search->ips.count)
        vbl_no_device_for(&search->error, &query->ip);
    else if (!query->listens && scan.port.entry.gid_type != IBV_GID_TYPE_IB)
        ask_for_class(&search->port);
}

int vbl_oob_open_qp(struct vbl_oob *oob)
{
    struct vbl_qp *qp = &oob->qp;
    struct vbl_oob_port *port = &oob->port;
    struct vbl_error *error = &qp->path.error;
    struct ibv_device **list = list_devices(error), **listed = list;
    if (!list)
        return error->code;
    int wanted = qp->options.rdma_mtu ? qp->options.rdma_mtu : qp->path.raw ? RAW_MTU : 4096;
    port->mtu = VBL_MIN(port->mtu, vbl_mtu_within((uint32_t)wanted));
    if (qp->options.rdma_service_level)
        port->service_level = (uint8_t)qp->options.rdma_service_level;
    /* Ceph takes the first partition, whatever the interface's is. */
    if (qp->path.raw)
        port->pkey_index = 0;
    qp->path.device_port = (uint8_t)port->entry.port_num;
    while (*listed && strcmp(ibv_get_device_name(*listed), port->device) != 0)
        listed++;
    if (*listed)
        vbl_qp_open(qp, *listed);
    else
        vbl_no_device_for(error, &qp->path.local);
    ibv_free_device_list(list);
    return error->code;
}
