#include "selftest.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "commands.h"

#define TIME_MS 45000
#define MOST_SLICE_MS 2000
#define TIMEOUT_MS 20000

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
