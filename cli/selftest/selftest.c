#include "selftest.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "bench.h"
#include "commands.h"

#define TIME_MS 45000
#define MOST_SLICE_MS 2000
#define TIMEOUT_MS 20000

/* The peer's thread logs too. */
static pthread_mutex_t warning_lock = PTHREAD_MUTEX_INITIALIZER;
static char warning[REASON_SIZE];

static void set_warning(const char *line)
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

/* Our own listeners are on real addresses, so they get a key that nobody else has. It lies in no
 * folder, and it does not encrypt, which would keep the devices from moving the bytes themselves.
 */
static int make_key(struct session *session, int *fd)
{
    static char file[32];
    uint8_t key[32];
    char text[2 * sizeof key + 1];
    if (getrandom(key, sizeof key, 0) != sizeof key)
        return fail("cannot make a key: %s", strerror(errno));
    for (size_t i = 0; i < sizeof key; i++)
        snprintf(text + 2 * i, 3, "%02x", key[i]);
    *fd = memfd_create("verbline-key", MFD_CLOEXEC);
    if (*fd < 0 || write(*fd, text, 2 * sizeof key) != 2 * sizeof key)
        return fail("cannot make a key: %s", strerror(errno));
    snprintf(file, sizeof file, "/proc/self/fd/%d", *fd);
    session->options.key_file = file;
    session->options.trust_network = true;
    return STATUS_OK;
}

static void test_route(const struct selftest *test, struct route *route)
{
    struct peer *peer = NULL;
    set_warning("");
    if (!test->session->args->address && !(peer = peer_start(test, route)))
        return;
    struct trial *trial = trial_open(test, route);
    if (trial)
        run_steps(trial);
    trial_close(trial);
    peer_stop(peer);
}

/* A route that turns out not to exist leaves its time to the others. */
static void test_routes(struct selftest *test)
{
    const struct args *args = test->session->args;
    int left_ms = args->given & OPT(TIME) ? args->time_ms : TIME_MS, count = 0, done = 0;
    for (const struct route *route = test->routes; route; route = route->next)
        count += !route->verdict.outcome;
    for (struct route *route = test->routes; route && !caught_signal(); route = route->next) {
        if (route->verdict.outcome || done == count)
            continue;
        test->slice_ms = left_ms / (count - done) / TIMED_STEPS;
        if (!(args->given & OPT(TIME)) && test->slice_ms > MOST_SLICE_MS)
            test->slice_ms = MOST_SLICE_MS;
        say("testing %s (%d of %d)", route_title(route), ++done, count);
        test_route(test, route);
        if (route->verdict.outcome != UNAVAILABLE)
            left_ms -= test->slice_ms * TIMED_STEPS;
    }
}

int run_selftest(struct session *session)
{
    const struct args *args = session->args;
    struct selftest test = {.session = session};
    struct trial *scout = NULL;
    int key = -1;
    if (!(args->given & OPT(TIMEOUT)))
        session->options.timeout_ms = TIMEOUT_MS;
    int status =
        args->address || args->key_file ? session_keep_key(session) : make_key(session, &key);
    if (status == STATUS_OK)
        status = args->address ? plan_remote(&test, &scout) : plan_local(&test);
    if (status == STATUS_OK) {
        test_routes(&test);
        status = show_report(&test) ? STATUS_OK : STATUS_FAILED;
    }
    trial_close(scout);
    for (struct route *next; test.routes; test.routes = next) {
        next = test.routes->next;
        free(test.routes);
    }
    if (key >= 0)
        close(key);
    return status;
}
