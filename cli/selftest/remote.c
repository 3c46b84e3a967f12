/* With an address: the routes to `bench serve`. A first connection, the scout, asks what it offers.
 */
#include <errno.h>
#include <string.h>

#include "selftest.h"

struct plan {
    struct selftest *test;
    struct vbl_address_info address;
    struct trial *scout;
    bool has_port;
    struct refusals refusals;
    struct verdict no_rdma;                /* if there is none to test */
    char rdma_host[VBL_ADDRESS_MAX + 256]; /* with its brackets */
    bool by_oob;                           /* that is how HOST:PORT gets RDMA */
};

static const char *name_of(const char *scheme)
{
    static const char *const names[][2] = {{"shm", "shm"},
                                           {"tcp", "tcp"},
                                           {"rdma", "rdma-cm"},
                                           {"rdma-oob", "oob"},
                                           {"rdma-xrc", "xrc"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(scheme, names[i][0]) == 0)
            return names[i][1];
    return NULL;
}

/* Any of our ports may turn out to be the one. */
static void note_port(void *context, const struct vbl_port_info *port)
{
    struct plan *plan = context;
    if (!should_work(port))
        return;
    plan->has_port = true;
    note_refusals(&plan->refusals, port);
}

static void set_host(struct plan *plan, const char *endpoint)
{
    const char *colon = strrchr(endpoint, ':');
    if (colon)
        snprintf(plan->rdma_host, sizeof plan->rdma_host, "%.*s", (int)(colon - endpoint),
                 endpoint);
}

/* The address that we were given need not be on an RDMA interface, but the server knows those that
 * are. If this fails, the routes will say why. */
static void find_rdma_host(struct plan *plan)
{
    struct route route = {.path = VBL_RDMA};
    snprintf(route.address, sizeof route.address, "%s", plan->address.endpoint);
    set_host(plan, plan->address.endpoint);
    struct trial *trial = trial_open(plan->test, &route);
    if (trial && trial_connect(trial)) {
        struct vbl_conn_info info = trial_info(trial);
        set_host(plan, info.remote);
        plan->by_oob = strcmp(info.manager, "oob") == 0;
        trial_hang_up(trial);
    }
    trial_close(trial);
    catch_signals(plan->scout->loop);
}

static struct route *add_manager(struct plan *plan, const char *scheme, uint64_t port)
{
    struct route *route = route_add(plan->test, name_of(scheme), VBL_RDMA);
    if (!route)
        return NULL;
    snprintf(route->address, sizeof route->address, "%s://%.280s:%u", scheme, plan->rdma_host,
             (uint16_t)port);
    route->verdict = plan->no_rdma;
    route->refusals = plan->refusals;
    /* Without IPoIB, RDMA-CM finds no device for any address. */
    route->excuse = plan->by_oob && strcmp(route->name, "oob") != 0 ? -ENODEV : 0;
    return route;
}

static int add_managers(struct plan *plan)
{
    struct trial *scout = plan->scout;
    const struct answer *answer = &scout->answer;
    if (!plan->has_port)
        conclude(&plan->no_rdma, UNAVAILABLE,
                 "this host has no usable RDMA port (see verbline doctor)");
    else if (!(answer->first & VBL_RDMA))
        conclude(&plan->no_rdma, UNAVAILABLE, "the peer offers no RDMA: %s", answer->text);
    else
        find_rdma_host(plan);
    if (!add_manager(plan, "rdma", answer->second) ||
        !add_manager(plan, "rdma-oob", (uint64_t)plan->address.port))
        return STATUS_FAILED;

    bool asked = !plan->no_rdma.outcome && trial_ask(scout, OPEN_XRC);
    struct route *xrc = add_manager(plan, "rdma-xrc", answer->second);
    if (!xrc)
        return STATUS_FAILED;
    if (!asked && !plan->no_rdma.outcome)
        xrc->verdict = *scout->verdict;
    else if (asked && answer->first)
        conclude(&xrc->verdict,
                 answer->first == ENOTSUP || (answer->first == ENODEV && xrc->excuse) ? UNAVAILABLE
                                                                                      : FAILED,
                 "the peer cannot listen: %s", answer->text);
    return STATUS_OK;
}

static struct route *add_plain(struct plan *plan, enum vbl_path_kind path)
{
    struct route *route = route_add(plan->test, vbl_path_name(path), path);
    if (route) {
        snprintf(route->address, sizeof route->address, "%s", plan->address.endpoint);
        route->excuse = -ENOPROTOOPT;
    }
    return route;
}

static int add_named(struct plan *plan)
{
    const struct vbl_address_info *address = &plan->address;
    const char *name = name_of(address->scheme);
    if (!name)
        return misuse("selftest needs `bench serve` at the other end, so it takes no raw address");
    struct route *route = route_add(plan->test, name, address->path);
    if (!route)
        return STATUS_FAILED;
    snprintf(route->address, sizeof route->address, "%s://%s", address->scheme, address->endpoint);
    if (address->path == VBL_RDMA)
        route->refusals = plan->refusals;
    return STATUS_OK;
}

/* The scout keeps to TCP if it may, so that a faulty device is the news of its own route. */
static bool describe(struct trial *scout)
{
    struct route *route = scout->route;
    if (trial_connect(scout))
        return trial_ask(scout, DESCRIBE);
    if (route->verdict.outcome != UNAVAILABLE)
        return false;
    route->verdict.outcome = NOT_RUN;
    route->path = 0;
    route->excuse = 0;
    return trial_connect(scout) && trial_ask(scout, DESCRIBE);
}

int plan_remote(struct selftest *test, struct trial **scout)
{
    static struct route first = {.path = VBL_TCP, .excuse = -ENOPROTOOPT};
    const char *address = test->session->args->address;
    struct plan plan = {.test = test, .address = VBL_INIT(plan.address)};
    if (vbl_parse_address(address, VBL_OFF, &plan.address) < 0)
        return misuse("%s", vbl_last_error());
    vbl_survey(note_port, &plan);
    if (plan.address.path)
        return add_named(&plan);

    snprintf(first.address, sizeof first.address, "%s", plan.address.endpoint);
    plan.scout = *scout = trial_open(test, &first);
    if (!plan.scout || !describe(plan.scout)) {
        struct route *route = add_plain(&plan, VBL_TCP);
        if (route)
            route->verdict = first.verdict;
        return route ? STATUS_OK : STATUS_FAILED;
    }
    return add_plain(&plan, VBL_SHM) && add_plain(&plan, VBL_TCP) ? add_managers(&plan)
                                                                  : STATUS_FAILED;
}
