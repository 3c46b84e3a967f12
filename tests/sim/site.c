/* What a site makes of a card: its cabling, its partitions and its classes of traffic. The plain
 * and the software devices are left as they come. */
#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <net/if_arp.h>

#include "faults.h"
#include "rdma.h"

#define MAX_PORTS 2
#define FULL_MEMBER 0x8000
#define DEFAULT_PARTITION 0x7fff
#define OUR_PARTITION 0x0042
#define LOSSLESS_TOS 106
#define IPOIB_ADDRESS 20

bool default_partition_works;

bool is_hardware(const struct device *device)
{
    return device->card && !device->card->soft && !device->card->ideal;
}

bool is_infiniband(const struct device *device)
{
    return device->card->fabric == INFINIBAND;
}

void site_fit(struct device *device)
{
    device->port = 1;
    if (!is_hardware(device) || device->iwarp)
        return;
    device->has_acm = one_in(2);
    device->stale_requests = one_in(3) ? (int)spread(1, 3) : 0;
    if (is_infiniband(device)) {
        device->port = (uint8_t)(1 + below(MAX_PORTS));
        device->pkey_index = (uint16_t)(2 + below(PKEYS - 2));
        device->lost_queries = one_in(2);
    } else if (!one_in(4)) {
        device->default_tos = LOSSLESS_TOS;
    }
}

void await_firmware(void)
{
    if (is_hardware(&devices[self->host][0]) || is_hardware(&devices[self->host][1]))
        take_time(spread(50 * US, MS));
}

/* ---- RoCE ---- */

/* RDMA-CM alone knows the default, and it maps a type of service to a VLAN's priority. */
void check_traffic_class(const struct device *device, const struct ibv_ah_attr *path)
{
    if (!device->default_tos || lacks_cm[device->host] || faults.struck)
        return;
    REQUIRE(path->grh.traffic_class && path->sl,
            "traffic leaves the lossless class: it has class %d and service level %d, and the "
            "host's default type of service is %d",
            path->grh.traffic_class, path->sl, device->default_tos);
}

/* ---- InfiniBand ----
 * A first port that is not the cable's is active on some other fabric. The interface is a child,
 * and in the default partition every host is a limited member, which cannot talk to another. */

uint16_t lid_of(const struct device *device, unsigned port)
{
    return (uint16_t)((device->host * CABLES + device->cable) * MAX_PORTS + (int)port);
}

union ibv_gid guid_of(const struct device *device, unsigned port)
{
    return (union ibv_gid){.raw = {0xfe, 0x80, [8] = 2, [15] = (uint8_t)lid_of(device, port)}};
}

int infiniband_route(const struct qp *qp, uint16_t lid, struct route *route, bool *arrives)
{
    const struct device *near = qp->object.context->device;
    int number = (lid - 1) / MAX_PORTS, port = (lid - 1) % MAX_PORTS + 1;
    if (!lid || number / CABLES >= host_count || number % CABLES != near->cable)
        return ENETUNREACH;
    const struct device *far = &devices[number / CABLES][near->cable];
    *route = (struct route){near->host, far->host, near->cable};
    bool member =
        qp->pkey_index == near->pkey_index || (default_partition_works && !qp->pkey_index);
    bool stays = lid == lid_of(near, qp->port);
    *arrives = member && (stays || (qp->port == near->port && port == far->port));
    if (!*arrives)
        NOTE("infiniband: a queue pair is on another port or in another partition than its peer");
    return 0;
}

/* The table has the partition twice, and first as a limited member. */
int sim_ibv_query_pkey(struct context *context, uint8_t port, int index, __be16 *pkey)
{
    if (FAILS(EIO) || is_removed(&context->verbs))
        return -1;
    REQUIRE(port >= 1 && port <= context->device->port && index >= 0 && index < PKEYS,
            "port %d has no P_Key at %d", port, index);
    *pkey = htons(!index                                 ? DEFAULT_PARTITION
                  : index == context->device->pkey_index ? FULL_MEMBER | OUR_PARTITION
                  : index == 1                           ? OUR_PARTITION
                                                         : 0);
    return 0;
}

/* As in glibc's list, it is longer than its struct. */
static struct sockaddr *link_address(const uint8_t bytes[IPOIB_ADDRESS])
{
    size_t at = offsetof(struct sockaddr_ll, sll_addr);
    struct sockaddr_ll *link = run_bytes(at + IPOIB_ADDRESS);
    *link = (struct sockaddr_ll){
        .sll_family = AF_PACKET, .sll_hatype = ARPHRD_INFINIBAND, .sll_halen = IPOIB_ADDRESS};
    memcpy((uint8_t *)link + at, bytes, IPOIB_ADDRESS);
    return (struct sockaddr *)link;
}

void add_ipoib_link(struct ifaddrs **list, int cable)
{
    const struct device *device = &devices[self->host][cable];
    if (!device->present || !is_infiniband(device))
        return;
    uint8_t own[IPOIB_ADDRESS] = {0};
    uint8_t broadcast[IPOIB_ADDRESS] = {[8] = FULL_MEMBER >> 8, [9] = OUR_PARTITION};
    memcpy(own + 4, guid_of(device, device->port).raw, sizeof(union ibv_gid));
    struct ifaddrs *entry = NEW(struct ifaddrs);
    *entry = (struct ifaddrs){.ifa_next = *list,
                              .ifa_name = cable ? "sim1" : "sim0",
                              .ifa_addr = link_address(own),
                              .ifa_broadaddr = link_address(broadcast)};
    *list = entry;
}
