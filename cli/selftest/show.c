/* The report. Whatever may hold an address goes through redact(), and versions never do.
 *
 * It describes this host's devices only. "direct" means that the bytes went through none of the
 * path's buffers. With --json it is one object:
 *
 *   ok, rdma_tested, interrupted, remote: true or false
 *   version, kernel, machine, locked_memory_bytes, key: this host and this run
 *   ports: each has device, port, transport, state, mtu, driver, firmware and features
 *   routes: each has path, result and steps; on RDMA manager, device and, within a host, port
 *   steps: each has step, result, bytes and direct_bytes; if timed p50_us and p99_us, or mib_per_s
 *   result: "passed", "failed", "not available" or "not run", beside a reason if there is one */
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include "doctor.h"
#include "redact.h"
#include "result.h"
#include "selftest.h"

#define MOST_FEATURES 16

static const char *const outcomes[] = {[NOT_RUN] = "not run",
                                       [PASSED] = "passed",
                                       [FAILED] = "failed",
                                       [UNAVAILABLE] = "not available"};

/* ---- This host ---- */

/* A reason may name the device. */
static void show_redacted_features(struct vbl_port_info port)
{
    static struct vbl_feature_info features[MOST_FEATURES];
    static char reasons[MOST_FEATURES][REASON_SIZE];
    port.feature_count = port.feature_count < MOST_FEATURES ? port.feature_count : MOST_FEATURES;
    for (size_t i = 0; i < port.feature_count; i++) {
        features[i] = port.features[i];
        snprintf(reasons[i], sizeof reasons[i], "%s", redact(features[i].reason));
        features[i].reason = reasons[i];
    }
    port.features = features;
    show_features(&port);
}

static void show_port(void *context, const struct vbl_port_info *port)
{
    (void)context;
    json_open(NULL, '{');
    json_string("device", redact(port->device));
    if (port->error) {
        text("device %s: cannot be opened", redact(port->device));
        json_string("error", strerror(-port->error));
    } else {
        text("device %s port %d: %s, %s, MTU %d", redact(port->device), port->port, port->transport,
             port->state, port->mtu);
        json_count("port", (uint64_t)port->port);
        json_string("transport", port->transport);
        json_string("state", port->state);
        json_count("mtu", (uint64_t)port->mtu);
        show_redacted_features(*port);
    }
    if (!port->error && *port->why_not) {
        text("  carries no connection: %s", redact(port->why_not));
        json_string("error", redact(port->why_not));
    }
    json_close('}');
}

static void show_host(const struct utsname *host)
{
    struct rlimit limit = {0};
    text("kernel: %s %s %s", host->sysname, host->release, host->machine);
    json_string("kernel", host->release);
    json_string("machine", host->machine);
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY) {
        text("locked-memory limit: none");
        json_null("locked_memory_bytes");
    } else {
        text("locked-memory limit: %llu KiB", (unsigned long long)limit.rlim_cur >> 10);
        json_count("locked_memory_bytes", limit.rlim_cur);
    }
    json_open("ports", '[');
    if (vbl_survey(show_port, NULL) <= 0)
        text("devices: none");
    json_close(']');
}

/* ---- The routes ---- */

static enum outcome outcome_of(const struct route *route)
{
    for (size_t i = 0; steps[i].name; i++)
        if (route->results[i].verdict.outcome == FAILED)
            return FAILED;
    /* It has worked, so it should have again. */
    if (route->verdict.outcome == UNAVAILABLE && route->results[0].verdict.outcome)
        return FAILED;
    return route->verdict.outcome;
}

static void show_verdict(enum outcome outcome, const char *reason)
{
    json_string("result", outcomes[outcome]);
    if (*reason)
        json_string("reason", redact(reason));
}

static bool has_figures(const struct result *result)
{
    return result->p50_us > 0 || result->mib_per_s > 0;
}

static void show_step(const char *name, const struct result *result)
{
    const struct verdict *verdict = &result->verdict;
    json_open(NULL, '{');
    json_string("step", name);
    show_verdict(verdict->outcome, verdict->reason);
    json_count("bytes", result->bytes);
    json_count("direct_bytes", result->direct_bytes);
    if (*verdict->reason) {
        text("  %s: %s: %s", name, outcomes[verdict->outcome], redact(verdict->reason));
    } else if (result->p50_us > 0) {
        text("  %s: %.2f us (p99 %.2f) for half a round trip of 64 bytes", name, result->p50_us,
             result->p99_us);
        json_number("p50_us", result->p50_us);
        json_number("p99_us", result->p99_us);
    } else if (result->mib_per_s > 0) {
        text("  %s: %.1f MiB/s, %s", name, result->mib_per_s,
             result->direct_bytes > result->bytes / 2 ? "direct" : "copied");
        json_number("mib_per_s", result->mib_per_s);
    }
    json_close('}');
}

/* One line names all the steps that have this outcome and nothing more to say. */
static void list_steps(const struct route *route, enum outcome outcome)
{
    char list[512] = "";
    size_t length = 0;
    for (size_t i = 0; steps[i].name; i++)
        if (route->results[i].verdict.outcome == outcome && !has_figures(&route->results[i]))
            length += (size_t)snprintf(list + length, sizeof list - length, "%s%s",
                                       length ? ", " : "", steps[i].name);
    if (length)
        text("  %s: %s", outcomes[outcome], list);
}

static void show_route(const struct route *route)
{
    const char *reason = route->verdict.reason;
    char title[256];
    snprintf(title, sizeof title, "%s", redact(route_title(route)));
    text("%s: %s%s%s", title, outcomes[outcome_of(route)], *reason ? ": " : "", redact(reason));
    json_open(NULL, '{');
    json_string("path", vbl_path_name(route->path));
    if (route->path == VBL_RDMA) {
        json_string("manager", strcmp(route->name, "rdma") == 0 ? "" : route->name);
        json_string("device", redact(route->device));
    }
    if (route->port)
        json_count("port", (uint64_t)route->port);
    show_verdict(outcome_of(route), reason);
    json_open("steps", '[');
    if (route->results[0].verdict.outcome) {
        list_steps(route, PASSED);
        for (size_t i = 0; steps[i].name; i++)
            show_step(steps[i].name, &route->results[i]);
        list_steps(route, NOT_RUN);
    }
    json_close(']');
    json_close('}');
}

bool show_report(const struct selftest *test)
{
    static struct utsname host;
    static struct vbl_address_info peer;
    const struct args *args = test->session->args;
    uname(&host);
    redact_name(host.nodename);
    if (args->address) {
        peer = address_parts(args->address);
        redact_name(peer.host);
    }
    const char *key = !args->key_file       ? "none"
                      : args->trust_network ? "trusted network"
                                            : "encrypted";
    text("verbline %s selftest, %s%s%s", vbl_version(),
         args->address ? "against a server" : "within this host", args->key_file ? ", keyed: " : "",
         args->key_file ? key : "");
    json_open(NULL, '{');
    json_string("version", vbl_version());
    json_bool("remote", args->address);
    json_string("key", key);
    show_host(&host);

    unsigned counts[UNAVAILABLE + 1] = {0};
    bool rdma_tested = false;
    json_open("routes", '[');
    for (const struct route *route = test->routes; route; route = route->next) {
        enum outcome outcome = outcome_of(route);
        show_route(route);
        counts[outcome]++;
        rdma_tested |= route->path == VBL_RDMA && (outcome == PASSED || outcome == FAILED);
    }
    json_close(']');

    bool ok = counts[PASSED] && !counts[FAILED] && !counts[NOT_RUN];
    if (!rdma_tested)
        text("RDMA was not tested");
    text("selftest %s: %u passed, %u failed, %u not available",
         ok                ? "passed"
         : counts[NOT_RUN] ? "was interrupted"
                           : "FAILED",
         counts[PASSED], counts[FAILED], counts[UNAVAILABLE]);
    json_bool("rdma_tested", rdma_tested);
    json_bool("interrupted", counts[NOT_RUN]);
    json_bool("ok", ok);
    json_close('}');
    return ok;
}
