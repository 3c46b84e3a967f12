#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <net/if.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "../report.h"
#include "mesh.h"

static void name_host(struct card *card)
{
    gethostname(card->host, sizeof card->host - 1);
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file)
        return;
    if (!fgets(card->boot, sizeof card->boot, file))
        *card->boot = 0;
    fclose(file);
}

static void note_port(void *any, const struct vbl_port_info *port)
{
    *(bool *)any |= port->active;
}

static void choose_address(const struct mesh *mesh, char *to, size_t size)
{
    const char *given = mesh->session->address;
    bool has_rdma = false;
    if (!given && mesh->launcher.on_one_host)
        vbl_survey(note_port, &has_rdma);
    if (!given)
        given = mesh->launcher.on_one_host && !has_rdma ? "127.0.0.1:0" : ":0";
    /* Each rank needs a name of its own on shm://, where the given part may be empty. */
    snprintf(to, size, "%s-%u", given, mesh->launcher.rank);
    if (address_parts(given).path != VBL_SHM && address_parts(to).path != VBL_SHM)
        snprintf(to, size, "%s", given);
}

static void add_interfaces(struct card *card, const struct ifaddrs *list, int family, bool loopback,
                           const struct vbl_address_info *bound)
{
    for (; list && card->address_count < MESH_ADDRESSES; list = list->ifa_next) {
        if (!list->ifa_addr || list->ifa_addr->sa_family != family ||
            !(list->ifa_flags & IFF_RUNNING) || !(list->ifa_flags & IFF_LOOPBACK) == loopback)
            continue;
        const void *ip = &((const struct sockaddr_in *)list->ifa_addr)->sin_addr;
        bool v6 = family == AF_INET6;
        if (v6)
            ip = &((const struct sockaddr_in6 *)list->ifa_addr)->sin6_addr;
        char host[INET6_ADDRSTRLEN];
        if ((v6 && IN6_IS_ADDR_LINKLOCAL(ip)) || !inet_ntop(family, ip, host, sizeof host))
            continue;
        snprintf(card->addresses[card->address_count++], VBL_ADDRESS_MAX, "%s%s%s%s%s:%d",
                 bound->scheme, bound->path ? "://" : "", v6 ? "[" : "", host, v6 ? "]" : "",
                 bound->port);
    }
}

static void list_addresses(struct card *card, const struct vbl_listener_info *info)
{
    struct vbl_address_info bound = address_parts(info->address);
    bool every = strcmp(bound.host, "::") == 0;
    struct ifaddrs *list;
    if ((!every && strcmp(bound.host, "0.0.0.0") != 0) || getifaddrs(&list) != 0) {
        snprintf(card->addresses[card->address_count++], VBL_ADDRESS_MAX, "%s", info->address);
        return;
    }
    add_interfaces(card, list, AF_INET, false, &bound);
    if (every)
        add_interfaces(card, list, AF_INET6, false, &bound);
    if (!card->address_count)
        add_interfaces(card, list, AF_INET, true, &bound);
    freeifaddrs(list);
}

static void note_failure(struct card *card, int error, const char *why)
{
    card->error = error;
    snprintf(card->why_not_listening, MESH_TEXT, "%s", why);
}

void card_make(struct mesh *mesh)
{
    struct card *card = &mesh->card;
    char address[4 * VBL_ADDRESS_MAX];
    choose_address(mesh, address, sizeof address);
    mesh->names_path = address_parts(address).path != 0;
    name_host(card);
    uint64_t token[2];
    if (getrandom(token, sizeof token, 0) != sizeof token) {
        note_failure(card, -errno, "the kernel gives no random numbers");
        return;
    }
    snprintf(card->token, sizeof card->token, "%016" PRIx64 "%016" PRIx64, token[0], token[1]);

    if (session_keep_key(mesh->session) != STATUS_OK) {
        note_failure(card, -ENOKEY, vbl_last_error());
        return;
    }

    vbl_listener *listener;
    int error = vbl_listen(mesh->session->loop, address, &mesh->session->options, &listener);
    if (error < 0) {
        note_failure(card, error, vbl_last_error());
        return;
    }
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(listener, &info);
    card->paths = info.paths;
    if (!mesh->names_path) {
        snprintf(card->why_not_shm, MESH_TEXT, "%s", info.why_not_shm);
        snprintf(card->why_not_rdma, MESH_TEXT, "%s", info.why_not_rdma);
    }
    list_addresses(card, &info);
    if (!card->address_count)
        note_failure(card, -ENETDOWN, "no network interface is up");
}

bool card_is_sound(const struct card *card, size_t size)
{
    return size == sizeof *card && card->address_count <= MESH_ADDRESSES;
}

bool on_one_host(const struct mesh *mesh, struct pair pair)
{
    const struct card *a = mesh->cards[pair.from], *b = mesh->cards[pair.to];
    return strcmp(a->boot, b->boot) == 0 && strcmp(a->host, b->host) == 0;
}
