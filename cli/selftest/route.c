/* A route, its verdicts, and what both of its ends are set up with. */
#include <stdlib.h>

#include "bench.h"
#include "selftest.h"

/* The peer's thread logs too. */
static pthread_mutex_t warning_lock = PTHREAD_MUTEX_INITIALIZER;
static char warning[REASON_SIZE];

void set_warning(const char *line)
{
    pthread_mutex_lock(&warning_lock);
    snprintf(warning, sizeof warning, "%s", line);
    pthread_mutex_unlock(&warning_lock);
}

void add_warning(struct verdict *verdict)
{
    size_t length = strlen(verdict->reason);
    pthread_mutex_lock(&warning_lock);
    if (*warning)
        snprintf(verdict->reason + length, sizeof verdict->reason - length, "; %s", warning);
    pthread_mutex_unlock(&warning_lock);
}

/* The log has addresses, and warns of each path that we drop, so it is shown only on request. */
static void on_log(void *context, enum vbl_log_level level, const char *line)
{
    const struct session *session = context;
    if (session->args->verbose)
        say("verbline: %s", line);
    if (level <= VBL_LOG_WARNING && !strstr(line, "lost the "))
        set_warning(line);
}

int open_loop(const struct selftest *test, vbl_loop **loop)
{
    struct vbl_loop_options options =
        VBL_INIT(options, .log = on_log, .log_context = test->session,
                 .log_level = test->session->args->verbose ? VBL_LOG_DEBUG : VBL_LOG_WARNING);
    return vbl_loop_open(loop, &options);
}

struct vbl_options options_for(const struct selftest *test, const struct route *route)
{
    struct vbl_options options = test->session->options;
    options.paths = route->path;
    options.linger_ms = options.timeout_ms;
    options.large = BENCH_LARGE;
    options.large_depth = BENCH_LARGE_DEPTH;
    options.source = *route->source ? route->source : NULL;
    if (route->port && strcmp(route->name, "oob") == 0) {
        options.rdma_device = route->device;
        options.rdma_device_port = route->port;
    }
    return options;
}

bool conclude(struct verdict *verdict, enum outcome outcome, const char *format, ...)
{
    if (verdict->outcome)
        return false;
    verdict->outcome = outcome;
    va_list values;
    va_start(values, format);
    vsnprintf(verdict->reason, sizeof verdict->reason, format, values);
    va_end(values);
    return false;
}

struct route *route_add(struct selftest *test, const char *name, enum vbl_path_kind path)
{
    struct route **last = &test->routes;
    while (*last)
        last = &(*last)->next;
    if (!(*last = calloc(1, sizeof **last))) {
        fail("out of memory");
        return NULL;
    }
    (*last)->name = name;
    (*last)->path = path;
    return *last;
}

bool should_work(const struct vbl_port_info *port)
{
    return port->error || (port->active && strcmp(port->transport, "other") != 0);
}

void note_refusals(struct refusals *refusals, const struct vbl_port_info *port)
{
    for (size_t i = 0; i < port->feature_count; i++) {
        const struct vbl_feature_info *feature = &port->features[i];
        refusals->reads |= !feature->amount && strcmp(feature->name, "read_depth") == 0;
        refusals->windows |= !feature->amount && strcmp(feature->name, "windows") == 0;
    }
}

const char *route_title(const struct route *route)
{
    static char title[128];
    char port[24] = "";
    if (route->port)
        snprintf(port, sizeof port, " port %d", route->port);
    snprintf(title, sizeof title, "%s%s%s%s", route->name, *route->device ? " on " : "",
             route->device, port);
    return title;
}
