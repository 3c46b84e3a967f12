/* A listener's doors, and what it can offer through them. */
#include "listen/listener.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/random.h"
#include "common/sized.h"

static vbl_listen_fn *const listen_by_kind[] = {
    [VBL_SHM] = vbl_shm_listen, [VBL_RDMA] = vbl_rdma_listen, [VBL_TCP] = vbl_tcp_listen};

/* ---- Doors ---- */

static int open_door(vbl_listener *listener, enum vbl_path_kind kind, const union vbl_ip *ip,
                     struct vbl_error *error)
{
    struct vbl_gate *gate = vbl_gate_of(listener, kind);
    struct vbl_endpoint at = vbl_settings_endpoint(&listener->settings);
    at.ip = *ip;
    at.name = listener->shm_name;
    vbl_listen_fn *open = listener->settings.xrc ? vbl_xrc_listen : listen_by_kind[kind];
    int code = open(listener->loop, &at, &gate->listening, error);
    if (!code)
        gate->listening->task = &gate->task;
    if (kind != VBL_RDMA)
        vbl_print(gate->why_not, VBL_TEXT_MAX, "%s", code ? error->text : "");
    return code;
}

static int find_cm_addresses(vbl_listener *listener, struct vbl_error *error)
{
    struct vbl_gate *gate = vbl_gate_of(listener, VBL_RDMA);
    union vbl_ip ip = listener->ip;
    /* Diallers know the port that it had before. */
    if (listener->rdma_port)
        vbl_ip_set_port(&ip, listener->rdma_port);
    int code = gate->listening ? 0 : open_door(listener, VBL_RDMA, &ip, error);
    /* iWARP takes its ports from TCP, where we have this one already. */
    vbl_ip_set_port(&ip, 0);
    for (int tries = 0; code == -EADDRINUSE && !listener->rdma_port && tries < 8; tries++)
        code = open_door(listener, VBL_RDMA, &ip, error);
    listener->rdma_ips.count = 0;
    if (code)
        return code;
    listener->rdma_port = vbl_ip_port(&gate->listening->ip);
    struct vbl_endpoint at = {.ip = gate->listening->ip};
    return (listener->settings.xrc ? vbl_xrc_addresses : vbl_rdma_addresses)(
        listener->loop, &at, &listener->rdma_ips, error);
}

/* Finds where RDMA can be offered now, by either connection manager. */
int vbl_listener_check_rdma(vbl_listener *listener)
{
    const struct vbl_settings *settings = &listener->settings;
    struct vbl_error error = {0}, second;
    int code = settings->oob ? -1 : find_cm_addresses(listener, &error);
    if (settings->oob || !settings->scheme) {
        struct vbl_endpoint at = vbl_settings_endpoint(settings);
        at.ip = listener->ip;
        at.known_ips = code ? NULL : &listener->rdma_ips;
        if (!vbl_oob_addresses(listener->loop, &at, &listener->oob_ips,
                               settings->oob ? &error : &second))
            code = 0;
    }
    vbl_print(vbl_gate_of(listener, VBL_RDMA)->why_not, VBL_TEXT_MAX, "%s", code ? error.text : "");
    return code ? error.code : 0;
}

static unsigned offered(const vbl_listener *listener)
{
    unsigned paths = 0;
    for (unsigned i = 0; i < VBL_COUNT(listener->gates); i++)
        if (!listener->gates[i].why_not[0])
            paths |= 1U << i;
    return paths & listener->settings.options.paths;
}

unsigned vbl_listener_offers(vbl_listener *listener)
{
    uint64_t now = vbl_clock();
    if (now - listener->checked_at > VBL_RECHECK) {
        listener->checked_at = now;
        if (listener->settings.options.paths & VBL_RDMA)
            vbl_listener_check_rdma(listener);
        if (offered(listener) & VBL_TCP)
            vbl_local_ips(&listener->ip, NULL, NULL, &listener->tcp_ips);
    }
    return offered(listener);
}

static void close_doors(vbl_listener *listener)
{
    for (size_t i = 0; i < VBL_COUNT(listener->gates); i++)
        vbl_gate_close(&listener->gates[i]);
}

/* A closed listener keeps its address for its connections' sake, until a new one wants it. */
static bool evict_closed(vbl_listener *listener, uint16_t port)
{
    bool any = false;
    VBL_EACH (old, vbl_listener, &vbl_hub_of(listener->loop)->listeners, node) {
        if (old->closed && !old->origin &&
            (port ? vbl_ip_port(&old->ip) == port : !strcmp(old->shm_name, listener->shm_name))) {
            close_doors(old);
            old->settings.options.paths = 0;
            any = true;
        }
    }
    return any;
}

static int open_main_door(vbl_listener *listener, const struct vbl_address *address,
                          struct vbl_error *error)
{
    enum vbl_path_kind kind =
        address->scheme && !listener->settings.oob ? address->scheme : VBL_TCP;
    struct vbl_ips ips = {.count = 1};
    if (kind == VBL_SHM) {
        memcpy(listener->shm_name, address->host, sizeof listener->shm_name);
    } else if (!*address->host) {
        ips = (struct vbl_ips){2, {{.v6.sin6_family = AF_INET6}, {.v4.sin_family = AF_INET}}};
        vbl_ip_set_port(&ips.at[0], address->port);
        vbl_ip_set_port(&ips.at[1], address->port);
    } else if (vbl_resolve(address->host, address->port, false, &ips, error)) {
        return error->code;
    }
    int code = -ENXIO;
    for (size_t i = 0; i < ips.count && code && code != -EADDRINUSE; i++) {
        code = vbl_ip_is_wildcard(&ips.at[i])
                   ? 0
                   : vbl_networks_check(&listener->settings.networks, &ips.at[i], error);
        code = code ? code : open_door(listener, kind, &ips.at[i], error);
        if (code == -EADDRINUSE && evict_closed(listener, address->port))
            code = open_door(listener, kind, &ips.at[i], error);
    }
    if (code)
        return code;
    listener->ip = vbl_gate_of(listener, kind)->listening->ip;
    vbl_print(listener->address, sizeof listener->address, "%s%s", vbl_scheme_text(address),
              kind == VBL_SHM ? listener->shm_name : vbl_ip_text(&listener->ip).text);
    code = address->scheme == VBL_RDMA ? vbl_listener_check_rdma(listener) : 0;
    return code ? vbl_error_set(error, code, "%s", vbl_gate_of(listener, VBL_RDMA)->why_not) : 0;
}

static int open_better_doors(vbl_listener *listener, struct vbl_error *error)
{
    unsigned paths = listener->settings.options.paths;
    uint64_t name;
    if (vbl_random(&name, sizeof name, error))
        return error->code;
    vbl_print(listener->shm_name, sizeof listener->shm_name, "%016" PRIx64, name);
    if (paths & VBL_SHM)
        open_door(listener, VBL_SHM, &listener->ip, error);
    if (paths & VBL_RDMA)
        vbl_listener_check_rdma(listener);
    if (offered(listener))
        return 0;
    return vbl_error_set(error, -ENOPROTOOPT, "tcp is forbidden, and no other path can be had: %s",
                         vbl_gate_of(listener, paths & VBL_RDMA ? VBL_RDMA : VBL_SHM)->why_not);
}

/* ---- The listener ---- */

vbl_listener *vbl_listener_new(struct vbl_loop *loop, const struct vbl_settings *settings)
{
    vbl_listener *listener = calloc(1, sizeof *listener);
    if (!listener)
        return NULL;
    listener->loop = loop;
    listener->settings = *settings;
    for (unsigned kind = VBL_SHM; kind <= VBL_TCP; kind <<= 1) {
        struct vbl_gate *gate = vbl_gate_of(listener, kind);
        vbl_gate_init(gate, listener);
        vbl_print(gate->why_not, VBL_TEXT_MAX, "%s", vbl_settings_why_not(settings, kind));
    }
    return listener;
}

void vbl_listener_free(vbl_listener *listener)
{
    close_doors(listener);
    vbl_list_remove(&listener->node);
    vbl_settings_wipe(&listener->settings);
    if (listener->origin)
        vbl_stand_in_return(listener);
    else
        free(listener);
}

static void free_if_unused(vbl_listener *listener)
{
    if (listener->closed && !listener->conns)
        vbl_listener_free(listener);
}

void vbl_listener_put(vbl_listener *listener)
{
    listener->conns--;
    free_if_unused(listener);
}

void vbl_listener_close(vbl_listener *listener)
{
    if (!listener)
        return;
    listener->closed = true;
    free_if_unused(listener);
}

int vbl_listen(vbl_loop *loop, const char *address, const struct vbl_options *options,
               vbl_listener **listener)
{
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    struct vbl_error error;
    if (vbl_address_parse(address, &parsed, &error))
        return VBL_FAIL(error.code, "%s", error.text);
    int code = vbl_settings_read(&settings, options, &parsed, NULL);
    if (code)
        return code;
    vbl_listener *made = vbl_listener_new(loop, &settings);
    if (!made)
        return VBL_NO_MEMORY();
    if (open_main_door(made, &parsed, &error) ||
        (!parsed.scheme && open_better_doors(made, &error))) {
        vbl_listener_close(made);
        return VBL_FAIL(error.code, "%s", error.text);
    }
    vbl_list_add(&vbl_hub_of(loop)->listeners, &made->node);
    vbl_log(loop, VBL_LOG_INFO, "listening on %s", made->address);
    for (unsigned kind = VBL_SHM; kind < VBL_TCP && !parsed.scheme; kind <<= 1)
        if (*vbl_gate_of(made, kind)->why_not)
            vbl_log(loop, VBL_LOG_INFO, "%s does not offer %s: %s", made->address,
                    vbl_path_name(kind), vbl_gate_of(made, kind)->why_not);
    *listener = made;
    return 0;
}

int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info)
{
    const struct vbl_gate *shm = &listener->gates[0], *rdma = &listener->gates[1];
    struct vbl_listener_info ours = {
        .address = listener->address,
        .port = vbl_ip_port(&listener->ip),
        .rdma_port = !(offered(listener) & VBL_RDMA) ? 0
                     : listener->rdma_ips.count      ? listener->rdma_port
                                                     : vbl_ip_port(&listener->ip),
        .paths = offered(listener),
        .why_not_shm = shm->why_not,
        .why_not_rdma = rdma->why_not,
    };
    return vbl_sized_out(info, &ours, sizeof ours);
}
