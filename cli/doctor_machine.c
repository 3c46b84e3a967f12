/* doctor, first half: what this machine has, and what stands in RDMA's way. */
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "doctor.h"
#include "result.h"

#define CM_FILE "/dev/infiniband/rdma_cm"
#define ENOUGH_LOCKED ((rlim_t)8 << 20) /* the usual default */

/* Ends the JSON object of a thing that was checked. `cure` is NULL if nothing is wrong. */
static bool verdict(const char *fault, const char *cure)
{
    json_bool("ok", !cure);
    if (cure) {
        text("  fault: %s", fault);
        text("  cure:  %s", cure);
        json_string("fault", fault);
        json_string("cure", cure);
    }
    json_close('}');
    return !cure;
}

static const char *file_cure(int error, const char *if_missing)
{
    if (error == EACCES || error == EPERM)
        return "let this user read and write it: rdma-core's udev rules do, and a container needs "
               "--device /dev/infiniband";
    return if_missing;
}

static void show_gids(const struct vbl_port_info *port)
{
    json_open("gids", '[');
    for (const struct vbl_gid_info *gid = port->gids; gid < port->gids + port->gid_count; gid++) {
        text("  GID %d: %s, %s%s%s", gid->index, gid->address, gid->type,
             *gid->interface ? ", on " : "", gid->interface);
        json_open(NULL, '{');
        json_count("index", (uint64_t)gid->index);
        json_string("address", gid->address);
        json_string("type", gid->type);
        json_string("interface", gid->interface);
        json_close('}');
    }
    json_close(']');
}

void show_features(const struct vbl_port_info *port)
{
    text("  driver %s, firmware %s", port->driver, *port->firmware ? port->firmware : "unknown");
    json_string("driver", port->driver);
    json_string("firmware", port->firmware);
    json_open("features", '[');
    for (size_t i = 0; i < port->feature_count; i++) {
        const struct vbl_feature_info *feature = &port->features[i];
        if (feature->amount > 1)
            text("  uses %s, up to %u: %s", feature->name, feature->amount, feature->reason);
        else
            text("  %s %s: %s", feature->amount ? "uses" : "goes without", feature->name,
                 feature->reason);
        json_open(NULL, '{');
        json_string("name", feature->name);
        json_bool("used", feature->amount);
        json_count("amount", feature->amount);
        json_string("reason", feature->reason);
        json_close('}');
    }
    json_close(']');
}

static bool check_port(const struct vbl_port_info *port)
{
    json_open(NULL, '{');
    json_string("device", port->device);
    json_string("file", port->file);
    if (port->error) {
        text("device %s: cannot open %s", port->device, port->file);
        return verdict(strerror(-port->error),
                       file_cure(-port->error,
                                 "modprobe ib_uverbs, and install ibverbs-providers; a "
                                 "container needs --device /dev/infiniband"));
    }
    text("device %s port %d: %s, %s, MTU %d (at most %d), %s is accessible", port->device,
         port->port, port->transport, port->state, port->mtu, port->max_mtu, port->file);
    json_count("port", (uint64_t)port->port);
    json_string("transport", port->transport);
    json_string("state", port->state);
    json_count("mtu", (uint64_t)port->mtu);
    json_count("max_mtu", (uint64_t)port->max_mtu);
    show_gids(port);
    show_features(port);

    if (*port->why_not)
        return verdict(port->why_not, "until that is mended, connections use shared memory or TCP");
    if (!port->active)
        return verdict("the port is not active",
                       strcmp(port->transport, "InfiniBand") == 0
                           ? "check the cable, and that a subnet manager (opensm) is running"
                           : "check the cable, and bring the link up: ip link set INTERFACE up");
    if (!port->gid_count)
        return verdict("the port has no GID",
                       "give its interface an address: ip address add ADDRESS dev INTERFACE");
    return verdict(NULL, NULL);
}

static void visit(void *usable, const struct vbl_port_info *port)
{
    *(bool *)usable |= check_port(port);
}

static bool check_devices(bool can_list)
{
    bool usable = false;
    json_open("devices", '{');
    json_open("ports", '[');
    int count = vbl_survey(visit, &usable);
    json_close(']');
    if (count > 0) {
        json_bool("ok", usable);
        json_close('}');
        return usable;
    }

    text("devices: %s", can_list ? "none" : "unknown");
    if (!can_list)
        return verdict("they cannot be listed without libibverbs", "install it, as above");
    if (access("/sys/class/infiniband_verbs/uverbs0", F_OK) == 0)
        return verdict("the kernel has an RDMA device, but this process cannot use it",
                       "install ibverbs-providers; a container needs --device /dev/infiniband");
    return verdict("there is no RDMA device, so connections use shared memory or TCP",
                   "load the card's driver and ib_uverbs, or make a software device: "
                   "rdma link add rxe0 type rxe netdev INTERFACE");
}

/* The library loads it in the same way. */
static bool check_library(const char *name, const char *file, const char *cure)
{
    bool loads = dlopen(file, RTLD_NOW | RTLD_LOCAL) != NULL;
    const char *why = loads ? NULL : dlerror();
    text("library: %s %s", file, loads ? "is installed" : "cannot be loaded");
    json_open(name, '{');
    json_string("file", file);
    return verdict(why, loads ? NULL : cure);
}

static bool check_connection_manager(void)
{
    int error = access(CM_FILE, R_OK | W_OK) == 0 ? 0 : errno;
    text("connection manager: %s is %saccessible", CM_FILE, error ? "not " : "");
    json_open("connection_manager", '{');
    json_string("file", CM_FILE);
    return verdict(
        strerror(error),
        error ? file_cure(error, "modprobe rdma_ucm; a container needs --device /dev/infiniband")
              : NULL);
}

/* Asks the kernel, since CAP_IPC_LOCK counts only outside a user namespace. */
static bool can_lock(size_t size)
{
    void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return memory != MAP_FAILED && munmap(memory, size) == 0;
}

static bool check_locked_memory(void)
{
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    json_open("locked_memory", '{');
    if (limit.rlim_cur == RLIM_INFINITY) {
        text("locked-memory limit: none");
        json_null("limit_bytes");
        return verdict(NULL, NULL);
    }
    bool exempt = can_lock(limit.rlim_cur + 1);
    text("locked-memory limit: %llu KiB%s", (unsigned long long)limit.rlim_cur >> 10,
         exempt ? ", which does not bind this process (CAP_IPC_LOCK)" : "");
    json_count("limit_bytes", limit.rlim_cur);
    if (exempt || limit.rlim_cur >= ENOUGH_LOCKED)
        return verdict(NULL, NULL);
    return verdict("RDMA buffers are locked in memory, and may not fit in less than 8192 KiB",
                   "raise it with ulimit -l, memlock in /etc/security/limits.conf, systemd's "
                   "LimitMEMLOCK= or a container's --ulimit memlock=");
}

bool check_machine(void)
{
    bool usable = check_library("libibverbs", "libibverbs.so.1",
                                "install libibverbs1 and ibverbs-providers, or your system's "
                                "rdma-core; until then connections use shared memory or TCP");
    usable &= check_devices(usable);
    usable &= check_library("librdmacm", "librdmacm.so.1",
                            "install librdmacm1, or your system's rdma-core");
    usable &= check_connection_manager();
    usable &= check_locked_memory();
    text("RDMA is %sready on this machine", usable ? "" : "not ");
    json_bool("rdma_ready", usable);
    return usable;
}
