/* sim_calls COUNT [FIRST]   runs so many seeds; with TRACE set, it prints all that happens */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "calls.h"
#include "sim/rdma.h"
#include "sim/socket.h"

#define COVERS 400 /* From so many seeds on, each case of a call must have happened. */

extern struct tally first_tally[] __asm__("__start_tallies");
extern struct tally after_tallies[] __asm__("__stop_tallies");

struct plan plan;
static uint8_t noise[MIB + LONGEST_BODY];

bool clients_are_done(void)
{
    for (int i = 0; i < plan.client_count; i++)
        if (!plan.clients[i]->ended)
            return false;
    return true;
}

static void start_server(struct timer *timer)
{
    (void)timer;
    if (!clients_are_done())
        process_start("server", 0, run_server, NULL);
}

static void mourn(const struct process *process)
{
    if (!strcmp(process->name, "server"))
        timer_set(NEW(struct timer), now + spread(MS, 5 * SECOND), start_server);
}

/* A successor comes only once the last one listens. */
static void replace_server(struct timer *timer)
{
    static int seen;
    seen = timer ? seen : 0;
    if (plan.servers > seen) {
        seen = plan.servers;
        plan.restarts--;
        start_server(NULL);
    }
    if (plan.restarts && !clients_are_done())
        timer_set(NEW(struct timer), now + spread(MS, 2 * SECOND), replace_server);
}

static size_t draw_size(bool bulky)
{
    return one_in(40)               ? 64 * KIB - 18 + below(20)
           : one_in(bulky ? 2 : 30) ? spread(32 * KIB, LONGEST_BODY - 8)
                                    : spread(1, 4 * KIB) - 1;
}

static void draw_calls(int client)
{
    bool bulky = one_in(4);
    plan.counts[client] = (int)spread(1, bulky ? MAX_CALLS / 6 : MAX_CALLS);
    for (int i = 0; i < plan.counts[client]; i++) {
        struct record *record = &plan.records[client][i];
        record->client = client;
        record->size = draw_size(bulky);
        record->size = MOST(record->size, sizeof(void *));
        record->reply_size = draw_size(bulky);
        record->noise = noise + below(MIB);
        record->status = one_in(10) ? -ENOENT : 0;
    }
}

static void trace_log(void *context, enum vbl_log_level level, const char *line)
{
    (void)context, (void)level;
    TRACE("log: %s", line);
}

static void draw(void)
{
    static const enum weather weathers[] = {CALM, CALM, HEALING, HEALING, STALLS, FAILING, HARSH};
    const char *scheme = one_in(2) ? "" : one_in(2) ? "tcp://" : "rdma://";
    if (*scheme == 'r' && devices[0][0].card->fabric == EFA)
        cable_fit(0, ROCE, 0);
    for (int host = 0; host < host_count && *scheme == 'r'; host++) {
        lacks_cm[host] = false;
        device_insert(&devices[host][0]);
    }
    memset(&plan, 0, sizeof plan);
    plan.weather = weathers[below(LENGTH(weathers))];
    snprintf(plan.listen, sizeof plan.listen, "%s0.0.0.0:7471", scheme);
    snprintf(plan.dial, sizeof plan.dial, "%s198.51.100.1:7471", scheme);
    plan.connection =
        (struct vbl_options)VBL_INIT(plan.connection, .restartable = true, .rdma_recv_depth = 8);
    plan.connection.key_file = one_in(6) ? "/key" : NULL;
    plan.connection.send_queue = one_in(2) ? spread(KIB, MIB) : 0;
    plan.connection.window = one_in(2) ? spread(4 * KIB, MIB) : 0;
    plan.connection.lend = one_in(4);
    plan.loop = (struct vbl_loop_options)VBL_INIT(plan.loop, .spin_us = VBL_OFF, .log = trace_log,
                                                  .log_level = VBL_LOG_DEBUG);
    plan.max_requests = (int)spread(1, 64);
    plan.max_bytes = spread(KIB, 4 * MIB);
    plan.restarts = (int)below(4);
    plan.has_restarts = plan.restarts != 0;
    plan.client_count = 1 + (int)below(MAX_CLIENTS);
    for (int i = 0; i < plan.client_count; i++) {
        draw_calls(i);
        plan.clients[i] = process_start("client", !one_in(4), run_client, &plan.clients[i]);
    }
    timer_set(NEW(struct timer), now + spread(US, 20 * MS), start_server);
    replace_server(NULL);
}

static void judge(void)
{
    for (int client = 0; client < plan.client_count; client++) {
        for (int i = 0; i < plan.counts[client]; i++) {
            const struct record *record = &plan.records[client][i];
            REQUIRE(record->outcomes == record->started || plan.clients[client]->killed,
                    "call %d of client %d has %d outcomes", i, client, record->outcomes);
            REQUIRE(!record->runs || record->may_have_run || !record->outcomes,
                    "call %d of client %d has run, and was said not to", i, client);
        }
    }
}

static bool report(uint64_t seeds)
{
    bool covered = true;
    for (const struct tally *each = first_tally; each < after_tallies; each++) {
        if (strncmp(each->name, "call: ", 6) != 0)
            continue;
        printf("%12" PRIu64 "  %s\n", each->count, each->name);
        if (!each->count && seeds >= COVERS) {
            printf("FAIL coverage: never happened: %s\n", each->name);
            covered = false;
        }
    }
    return covered;
}

int main(int argc, char **argv)
{
    uint64_t count = argc > 1 ? strtoull(argv[1], NULL, 10) : 0;
    uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 10) : 1, word = 0;
    if (!count || argc > 3) {
        fputs("usage: sim_calls COUNT [FIRST_SEED]\n", stderr);
        return 2;
    }
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (uint8_t)((word = word * 6364136223846793005 + 1442695040888963407) >> 56);
    tracing = getenv("TRACE") != NULL;
    for (uint64_t number = first; number - first < count; number++) {
        run_watch();
        run_begin(number);
        faults_reset();
        faults.mourn = mourn;
        net_begin();
        sockets_begin();
        devices_begin();
        draw();
        run_to_end();
        judge();
    }
    if (!report(count))
        return 1;
    printf("ok calls_%" PRIu64 "_to_%" PRIu64 "\n", first, first + count - 1);
    return 0;
}
