/* Opening doors and letting strangers in, a limited number at a time. greet.c talks to them. */
#include "conn/listener.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/sized.h"
#include "base/units.h"

#define ACCEPTS_PER_TURN 32
/* A stranger has this long to speak before it has to make room for the next. */
#define GRACE (250 * VBL_MS)
#define RETRY_ACCEPT (20 * VBL_MS)
#define RECHECK (500 * VBL_MS) /* devices and addresses come and go */

static vbl_listen_fn *const listen_by_kind[] = {
    [VBL_SHM] = vbl_shm_listen, [VBL_RDMA] = vbl_rdma_listen, [VBL_TCP] = vbl_tcp_listen};

/* ---- Strangers ---- */

void vbl_gate_let_go(struct vbl_link *link)
{
    struct vbl_gate *gate = link->owner;
    vbl_list_remove(&link->node);
    vbl_alarm_stop(gate->listener->loop, &link->alarm);
    if (gate->stranger_count-- == gate->listener->settings.options.max_pending)
        vbl_schedule(gate->listener->loop, &gate->task);
}

static void stranger_times_out(struct vbl_alarm *alarm)
{
    struct vbl_link *link = VBL_OWNER(alarm, struct vbl_link, alarm);
    const struct vbl_gate *gate = link->owner;
    vbl_path_fail(link->path, -ETIMEDOUT, "%s did not finish its hello within %s",
                  link->path->facts.remote,
                  vbl_time_words(gate->listener->settings.options.timeout_ms).text);
}

/* Drops the oldest stranger, or comes back when its grace is over. */
static void make_room(struct vbl_gate *gate)
{
    struct vbl_loop *loop = gate->listener->loop;
    uint64_t now = vbl_clock();
    vbl_alarm_at(loop, &gate->alarm, now + RETRY_ACCEPT);
    if (vbl_list_empty(&gate->strangers))
        return;
    struct vbl_link *oldest = VBL_OWNER(gate->strangers.next, struct vbl_link, node);
    if (now < oldest->since + GRACE || vbl_listed(&oldest->task.node))
        return;
    vbl_handshake_failed(loop, NULL, "a silent client was dropped to make room for a new one");
    vbl_gate_let_go(oldest);
    vbl_link_refuse(oldest, VBL_BYE_BUSY, "too many connections are half made (try again)",
                    (struct vbl_span){0});
    vbl_schedule(loop, &gate->task);
}

static void close_door(struct vbl_gate *gate)
{
    if (gate->door)
        gate->door->close(gate->door);
    gate->door = NULL;
}

static void check_rdma(vbl_listener *listener);

/* Returns whether the gate has a door. */
static bool mend_door(struct vbl_gate *gate)
{
    if (gate->door && gate->door->gone) {
        close_door(gate);
        gate->reopens = true;
    }
    if (!gate->door && gate->reopens)
        check_rdma(gate->listener);
    if (!gate->door && gate->reopens)
        vbl_alarm_in(gate->listener->loop, &gate->alarm, RECHECK);
    return gate->door != NULL;
}

static void admit(struct vbl_task *task)
{
    struct vbl_gate *gate = VBL_OWNER(task, struct vbl_gate, task);
    struct vbl_loop *loop = gate->listener->loop;
    const struct vbl_options *options = &gate->listener->settings.options;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        if (!mend_door(gate))
            return;
        if (gate->stranger_count >= options->max_pending) {
            if (vbl_door_has_caller(gate->door))
                make_room(gate);
            return;
        }
        struct vbl_path *path;
        struct vbl_error error;
        int got = gate->door->accept(gate->door, &path, &error);
        if (got < 0) {
            vbl_log(loop, VBL_LOG_WARNING, "%s: %s", gate->listener->address, error.text);
            make_room(gate);
        }
        if (got <= 0)
            return;
        struct vbl_link *link =
            vbl_link_open(path, &gate->listener->settings, false, vbl_greet, gate);
        if (!link)
            continue;
        vbl_list_add(&gate->strangers, &link->node);
        gate->stranger_count++;
        link->alarm.ring = stranger_times_out;
        vbl_alarm_at(loop, &link->alarm, link->since + vbl_ms(options->timeout_ms));
    }
    vbl_schedule(loop, task);
}

static void wake_gate(struct vbl_alarm *alarm)
{
    struct vbl_gate *gate = VBL_OWNER(alarm, struct vbl_gate, alarm);
    vbl_schedule(gate->listener->loop, &gate->task);
}

/* ---- Doors ---- */

static int open_door(vbl_listener *listener, enum vbl_path_kind kind, const union vbl_ip *ip,
                     struct vbl_error *error)
{
    struct vbl_gate *gate = vbl_gate_of(listener, kind);
    struct vbl_endpoint at = {.ip = *ip,
                              .name = listener->shm_name,
                              .same_user = !listener->settings.scheme,
                              .options = &listener->settings.options};
    int code = listen_by_kind[kind](listener->loop, &at, &gate->door, error);
    vbl_print(gate->why_not, VBL_TEXT_MAX, "%s", code ? error->text : "");
    if (!code)
        gate->door->task = &gate->task;
    return code;
}

static int find_rdma_addresses(vbl_listener *listener, struct vbl_error *error)
{
    struct vbl_gate *gate = vbl_gate_of(listener, VBL_RDMA);
    listener->rdma_port = vbl_ip_port(&gate->door->ip);
    vbl_rdma_addresses(listener->loop, &gate->door->ip, &listener->rdma_ips);
    error->code = 0;
    if (!listener->rdma_ips.count)
        vbl_error_set(error, -ENODEV,
                      "no RDMA device has an address that %s covers (see verbline doctor)",
                      vbl_ip_host_text(&gate->door->ip).text);
    vbl_print(gate->why_not, VBL_TEXT_MAX, "%s", error->code ? error->text : "");
    return error->code;
}

static void check_rdma(vbl_listener *listener)
{
    struct vbl_error error;
    union vbl_ip ip = listener->ip;
    /* Diallers know the port that it had before. */
    if (listener->rdma_port)
        vbl_ip_set_port(&ip, listener->rdma_port);
    int code =
        vbl_gate_of(listener, VBL_RDMA)->door ? 0 : open_door(listener, VBL_RDMA, &ip, &error);
    /* iWARP takes its ports from TCP, where we have this one already. */
    vbl_ip_set_port(&ip, 0);
    for (int tries = 0; code == -EADDRINUSE && !listener->rdma_port && tries < 8; tries++)
        code = open_door(listener, VBL_RDMA, &ip, &error);
    if (!code)
        find_rdma_addresses(listener, &error);
}

static unsigned offered(const vbl_listener *listener)
{
    unsigned paths = 0;
    for (unsigned i = 0; i < VBL_COUNT(listener->gates); i++)
        if (listener->gates[i].door && !listener->gates[i].why_not[0])
            paths |= 1U << i;
    return paths & listener->settings.options.paths;
}

unsigned vbl_listener_offers(vbl_listener *listener)
{
    uint64_t now = vbl_clock();
    if (now - listener->checked_at > RECHECK) {
        listener->checked_at = now;
        if (listener->settings.options.paths & VBL_RDMA)
            check_rdma(listener);
        if (offered(listener) & VBL_TCP)
            vbl_local_ips(&listener->ip, NULL, NULL, &listener->tcp_ips);
    }
    return offered(listener);
}

static void close_doors(vbl_listener *listener)
{
    for (struct vbl_gate *gate = listener->gates;
         gate < listener->gates + VBL_COUNT(listener->gates); gate++) {
        VBL_EACH (node, &gate->strangers)
            vbl_link_close(VBL_OWNER(node, struct vbl_link, node));
        gate->stranger_count = 0;
        gate->reopens = false;
        close_door(gate);
        vbl_cancel(&gate->task);
        vbl_alarm_stop(listener->loop, &gate->alarm);
    }
}

/* A closed listener keeps its address for its connections' sake, until a new one wants it. */
static bool evict_closed(vbl_listener *listener, uint16_t port)
{
    bool any = false;
    VBL_EACH (node, &vbl_hub_of(listener->loop)->listeners) {
        vbl_listener *old = VBL_OWNER(node, vbl_listener, node);
        if (old->closed &&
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
    enum vbl_path_kind kind = address->scheme ? address->scheme : VBL_TCP;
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
        code = open_door(listener, kind, &ips.at[i], error);
        if (code == -EADDRINUSE && evict_closed(listener, address->port))
            code = open_door(listener, kind, &ips.at[i], error);
    }
    if (code)
        return code;
    listener->ip = vbl_gate_of(listener, kind)->door->ip;
    vbl_print(listener->address, sizeof listener->address, "%s%s%s%s",
              address->scheme ? vbl_path_name(kind) : "", address->raw ? "+raw" : "",
              address->scheme ? "://" : "",
              kind == VBL_SHM ? listener->shm_name : vbl_ip_text(&listener->ip).text);
    return kind == VBL_RDMA ? find_rdma_addresses(listener, error) : 0;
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
        check_rdma(listener);
    if (offered(listener))
        return 0;
    return vbl_error_set(error, -ENOPROTOOPT, "tcp is forbidden, and no other path can be had: %s",
                         vbl_gate_of(listener, paths & VBL_RDMA ? VBL_RDMA : VBL_SHM)->why_not);
}

/* ---- The listener ---- */

static void free_if_unused(vbl_listener *listener)
{
    if (!listener->closed || listener->conns)
        return;
    close_doors(listener);
    vbl_list_remove(&listener->node);
    explicit_bzero(&listener->settings.key, sizeof listener->settings.key);
    free(listener);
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
    struct vbl_settings settings;
    struct vbl_error error;
    if (vbl_address_parse(address, &parsed, &error))
        return VBL_FAIL(error.code, "%s", error.text);
    int code = vbl_settings_read(&settings, options, &parsed, NULL);
    if (code)
        return code;
    vbl_listener *made = calloc(1, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    made->loop = loop;
    made->settings = settings;
    for (unsigned kind = VBL_SHM; kind <= VBL_TCP; kind <<= 1) {
        struct vbl_gate *gate = vbl_gate_of(made, kind);
        *gate = (struct vbl_gate){.listener = made, .task.run = admit, .alarm.ring = wake_gate};
        vbl_list_init(&gate->strangers);
        vbl_print(gate->why_not, VBL_TEXT_MAX, "%s", vbl_settings_why_not(&settings, kind));
    }
    if (open_main_door(made, &parsed, &error) ||
        (!parsed.scheme && open_better_doors(made, &error))) {
        vbl_listener_close(made);
        return VBL_FAIL(error.code, "%s", error.text);
    }
    vbl_list_add(&vbl_hub_of(loop)->listeners, &made->node);
    vbl_log(loop, VBL_LOG_INFO, "listening on %s", made->address);
    *listener = made;
    return 0;
}

int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info)
{
    const struct vbl_gate *shm = &listener->gates[0], *rdma = &listener->gates[1];
    struct vbl_listener_info ours = {
        .address = listener->address,
        .port = vbl_ip_port(&listener->ip),
        .rdma_port = offered(listener) & VBL_RDMA ? vbl_ip_port(&rdma->door->ip) : 0,
        .paths = offered(listener),
        .why_not_shm = shm->why_not,
        .why_not_rdma = rdma->why_not,
    };
    return vbl_sized_out(info, &ours, sizeof ours);
}
