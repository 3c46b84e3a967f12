#include "scenario.h"

#include <stdio.h>

#include "rdma.h"

#define MAX_EVENTS 64
#define LONG_ABSENCES 3
#define PORT "7471"
#define SERVER_HOST 0
/* Longer than any step that waits for nothing but the fabric. */
#define BRISK_LULL (40 * MS)

struct scenario scenario;

uint8_t pattern[PATTERN_SIZE];
static int client_numbers[] = {0, 1};
static struct process *clients[LENGTH(client_numbers)];
static uint64_t heal_within;
static bool keyed;

/* ---- The processes ---- */

bool talk_is_over(const struct talk *talk)
{
    return talk->dialler ? end_is_over(talk->dialler) : clients[talk->client]->ended;
}

void scenario_review(void)
{
    bool all_begun = true, any_open = false;
    for (const struct talk *talk = scenario.talks; talk < scenario.talks + scenario.talk_count;
         talk++) {
        const struct end *dialler = talk->dialler;
        bool begun = dialler && dialler->peer && dialler->peer->connected_at;
        all_begun &= talk_is_over(talk) || (begun && (dialler->connected_at || dialler->released));
        /* An abort under a device's reads or writes is a mere hang-up, which a listener sits out.
         */
        bool cut_off = begun && dialler->aborted &&
                       (talk->shared_size || talk->batch_size || talk->uses_regions);
        any_open |= begun && !cut_off && !(dialler->released && dialler->peer->released) &&
                    !(end_is_over(dialler) && dialler->peer->released) &&
                    !end_is_over(dialler->peer);
    }
    scenario.all_begun = all_begun;
    if (all_begun)
        faults_start(scenario.weather, heal_within);
    longest_lull = scenario.brisk && any_open ? BRISK_LULL : NEVER;
}

static void log_line(void *context, enum vbl_log_level level, const char *line)
{
    (void)context, (void)level;
    REQUIRE(!self->away, "the helper thread calls the program");
    TRACE("log: %s", line);
}

/* Promise 5, loosely, against what piles up while faults last. end.c has the exact bound on the
 * bytes themselves. */
static size_t heap_bound(void)
{
    size_t bound = 0;
    for (int i = 0; i < scenario.talk_count; i++)
        for (enum side side = DIALLER; side <= LISTENER; side++)
            bound += 2 * scenario.talks[i].flows[side].total + 2 * MIB +
                     (scenario.talks[i].options.tcp_rails + (scenario.talks[i].batch_size > 0)) *
                         2 * MIB;
    return bound;
}

static vbl_loop *open_loop(bool has_helper)
{
    struct vbl_loop_options options =
        VBL_INIT(options, .log = log_line, .log_level = tracing ? VBL_LOG_DEBUG : VBL_LOG_ERROR);
    options.flags = has_helper ? VBL_HELPER : 0;
    options.spin_us = one_in(4) ? 0 : VBL_OFF;
    options.pinned_budget = one_in(4) ? spread(512 * KIB, 4 * MIB) : 0;
    options.reassembly_budget = one_in(4) ? spread(1, MIB) : 0;
    options.reassembly_timeout_ms = scenario.weather == HARSH ? 0 : VBL_OFF;
    /* Without a device, rdma:// cannot work. */
    if (!scenario.options.paths && strncmp(scenario.address, "rdma", 4) != 0 && one_in(16))
        self->pin_limit = spread(64 * KIB, MIB);
    self->heap_limit = heap_bound();
    self->old_kernel = one_in(4);
    vbl_loop *loop;
    while (vbl_loop_open(&loop, &options))
        REQUIRE(faults.struck, "no loop: %s", vbl_last_error());
    return loop;
}

static void take_request(vbl_loop *loop, struct vbl_event *event, const struct vbl_event *last)
{
    struct talk *talk;
    REQUIRE(event->size == sizeof(void *), "the dial's data is lost");
    memcpy(&talk, event->data, sizeof(void *));
    struct end *end = end_new(loop, talk, LISTENER);
    TRACE("end %d answers end %d", end->number, talk->dialler->number);
    end->conn = event->conn;
    end->unanswered = true;
    vbl_set_user(end->conn, end);
    for (; event <= last; event++)
        if (event->conn == end->conn)
            event->user = end;
    end->naps = !scenario.brisk && one_in(8);
    if (end->naps)
        vbl_timer_set(end->timer, (int)spread(1, 300), 0);
    end_act(end);
}

static bool has_open_ends(bool hasty)
{
    for (const struct end *end = scenario.ends; end; end = end->next)
        if (end->process == self && !end->closed_at && !(hasty && end->released))
            return true;
    return false;
}

static bool expects_callers(void)
{
    for (int i = 0; i < scenario.talk_count; i++) {
        const struct talk *talk = &scenario.talks[i];
        if (!talk_is_over(talk) && !(talk->dialler && talk->dialler->peer))
            return true;
    }
    return false;
}

static unsigned count_paths(void)
{
    unsigned paths = 0;
    for (const struct end *end = scenario.ends; end; end = end->next) {
        struct vbl_conn_info info = VBL_INIT(info);
        if (end->process == self && end->connected_at && !end->closed_at &&
            !vbl_conn_info(end->conn, &info))
            paths += info.epoch;
    }
    return paths;
}

/* It keeps the events at hand meanwhile. A long absence outlasts the time for resuming. */
static void stay_away(int *long_ones)
{
    bool is_long = scenario.all_begun && one_in(4) && ++*long_ones <= LONG_ABSENCES;
    unsigned paths = count_paths();
    self->away = true;
    take_time(is_long ? spread(20 * MS, 60 * SECOND) : spread(MS, 20 * MS));
    self->away = false;
    if (count_paths() > paths)
        COUNT("helper: changes the path");
}

/* A hasty process closes its loop without waiting for VBL_CLOSED. */
static void run_loop(vbl_loop *loop, bool serves, bool has_helper)
{
    struct vbl_event events[MAX_EVENTS];
    int max = (int)spread(1, MAX_EVENTS), fd = one_in(3) ? vbl_loop_fd(loop) : -1;
    bool hasty = one_in(4);
    uint64_t absence_odds = has_helper && !scenario.brisk ? spread(4, 64) : 0;
    int long_absences = 0;
    self->looping = true;
    if (fd >= 0)
        COUNT("loop: embedded");
    while (has_open_ends(hasty) || (serves && expects_callers())) {
        int timeout_ms = has_open_ends(true) || has_open_ends(hasty) ? -1 : 1000;
        if (fd >= 0 && timeout_ms < 0) {
            await_readable(fd);
            timeout_ms = 0;
        }
        int count = vbl_wait(loop, events, max, timeout_ms);
        for (struct vbl_event *event = events; event < events + count; event++) {
            if (one_in(absence_odds))
                stay_away(&long_absences);
            if (event->type == VBL_REQUEST)
                take_request(loop, event, &events[count - 1]);
            else
                end_handle(event);
        }
    }
    if (has_open_ends(false))
        COUNT("loop: closed with connections closing");
    scenario_review();
    vbl_loop_close(loop);
    for (struct end *end = scenario.ends; end; end = end->next)
        if (end->process == self)
            end_free(end);
}

static void *serve(void *unused)
{
    bool has_helper = one_in(4);
    vbl_loop *loop = open_loop(has_helper);
    vbl_listener *listener;
    int code = vbl_listen(loop, scenario.address, &scenario.options, &listener);
    REQUIRE(!code || faults.struck, "cannot listen: %s", vbl_last_error());
    scenario.listening = true;
    for (int i = 0; i < scenario.client_count; i++)
        process_wake(clients[i]);
    run_loop(loop, !code, has_helper);
    longest_lull = NEVER; /* The next review would find no talk open, but that may be far off. */
    return unused;
}

static void *call(void *number)
{
    while (!scenario.listening)
        await(NEVER);
    bool has_helper = one_in(4);
    vbl_loop *loop = open_loop(has_helper);
    for (struct talk *talk = scenario.talks; talk < scenario.talks + scenario.talk_count; talk++) {
        if (talk->client != *(int *)number)
            continue;
        struct end *end = talk->dialler = end_new(loop, talk, DIALLER);
        struct vbl_options options = talk->options;
        options.user = end;
        options.data = &talk;
        options.data_size = sizeof(void *);
        TRACE("end %d dials %s", end->number, talk->address);
        while (vbl_dial(loop, talk->address, &options, &end->conn))
            REQUIRE(faults.struck, "cannot dial: %s", vbl_last_error());
        end_act(end);
    }
    run_loop(loop, false, has_helper);
    return NULL;
}

static void restart(struct timer *timer)
{
    (void)timer;
    COUNT("fault: the server restarts");
    process_start("server2", SERVER_HOST, serve, NULL);
}

void scenario_mourn(const struct process *process)
{
    bool was_server = process != clients[0] && process != clients[1];
    for (struct end *end = scenario.ends; end; end = end->next)
        if (end->process == process)
            end_free(end);
    if (was_server && (!scenario.listening || one_in(2)))
        timer_set(NEW(struct timer), now + spread(MS, 10 * SECOND), restart);
}

/* ---- Drawing one ---- */

/* Most are small, so that a run takes about a millisecond. */
static void draw_flow(struct flow *flow, size_t least, const struct talk *talk)
{
    bool bulky = talk->uses_regions;
    size_t budget = one_in(200)           ? 8 * MIB
                    : talk->streams_large ? 2 * MIB
                    : bulky || one_in(8)  ? MIB
                                          : 96 * KIB;
    size_t most = spread(64, budget), count = spread(1, MAX_MESSAGES / (one_in(8) ? 1 : 8));
    count = LEAST(count + (scenario.overlaps || scenario.spreads ? 8 : 0), MAX_MESSAGES);
    flow->bytes = pattern + below(PATTERN_SIZE - 2 * budget - 2 * MIB);
    for (; flow->count < count && flow->total < budget; flow->count++) {
        /* Some lie at the edge of a buffer, a block or a window. */
        size_t size = one_in(8)   ? ((size_t)64 << below(11)) + 4 - below(32)
                      : one_in(2) ? below(most)
                                  : spread(1, most) - 1;
        size = bulky && one_in(3) ? spread(256 * KIB, MIB) : MOST(size, least);
        size = talk->streams_large && !one_in(4) ? spread(64 * KIB, 300 * KIB) : size;
        size = scenario.spreads && talk->uses_regions && one_in(2) ? spread(MIB, 2 * MIB) : size;
        flow->sizes[flow->count] = (uint32_t)size;
        flow->total += size;
        flow->largest = MOST(flow->largest, size);
    }
}

static int small_depth(void)
{
    return one_in(3) ? (int)spread(2, 16) : 0;
}

static void draw_options(struct vbl_options *options)
{
    options->size = sizeof *options;
    options->stream = one_in(4);
    options->window = one_in(2) ? spread(4 * KIB, 128 * KIB) : 0;
    options->send_queue = one_in(2) ? spread(16, 128 * KIB) : 0;
    options->large = !options->stream && one_in(3) ? spread(VBL_HEAD_SIZE, 128 * KIB) : 0;
    options->large_depth = one_in(3) ? 0 : spread(1, 16);
    if (scenario.overlaps) {
        options->stream = false;
        options->large = spread(VBL_HEAD_SIZE, 64 * KIB);
        options->window = one_in(4) ? 4 * options->window : 0;
        options->send_queue = 0;
    }
    options->rdma_send_depth = small_depth();
    options->rdma_recv_depth = small_depth();
    options->rdma_read_depth = small_depth();
    options->rdma_responder_depth = small_depth();
    options->linger_ms = 1000 * 1000;
    options->liveness_ms = one_in(2) ? 0 : (int)spread(500, 5000);
    options->key_file = keyed ? "key" : NULL;
    options->encrypt = keyed && one_in(4);
    options->trust_network = !options->encrypt && !one_in(4);
    options->confirm_eof = one_in(2);
    options->lend = !scenario.overlaps && one_in(2);
    options->rails = one_in(2) ? 0 : one_in(4) ? 1 : (int)spread(2, VBL_RAILS_MAX);
    options->tcp_rails = one_in(3) ? (int)spread(2, 4) : 0;
    if (scenario.spreads) {
        options->rails = (int)spread(2, VBL_RAILS_MAX);
        options->tcp_rails = (int)spread(2, 4);
        options->large = options->stream ? 0 : spread(VBL_HEAD_SIZE, 128 * KIB);
    }
    if (scenario.weather <= STALLS && one_in(2))
        options->resume_ms = VBL_OFF; /* which would hide a path that is wrongly given up */
    else if (scenario.weather == STALLS)
        options->resume_ms =
            1000 * 1000; /* A revocation may cost the path, and a stall the window. */
    if (scenario.weather < FAILING || one_in(2))
        return;
    scenario.impatient = true;
    options->linger_ms = (int)spread(1, 30000);
    options->resume_ms = one_in(4) ? VBL_OFF : (int)spread(1, 30000);
    options->ack_deadline_ms = one_in(4) ? (int)spread(1, 30000) : 0;
    options->timeout_ms = (int)spread(1, 10000);
    options->max_pending = (int)spread(1, 8);
}

static void draw_habits(struct habits *habits)
{
    if (scenario.brisk)
        return;
    habits->nap_odds = one_in(3) || scenario.overlaps ? 0 : spread(1, 32);
    habits->pause_odds = one_in(2) ? 0 : spread(2, 32);
    habits->longest_nap_ms = one_in(8) ? 8000 : (int)spread(1, 500);
}

static void draw_talk(struct talk *talk, const char *scheme, const char *host)
{
    talk->client = (int)below((uint64_t)scenario.client_count);
    snprintf(talk->address, sizeof talk->address, "%s%s%s", scheme, host,
             strcmp(scheme, "shm://") != 0 ? ":" PORT : "");
    draw_options(&talk->options);
    if (!*scheme && one_in(6))
        talk->options.paths = one_in(2) ? VBL_RDMA | VBL_TCP : VBL_SHM | VBL_TCP;
    talk->half_closes = one_in(2);
    talk->rejected = one_in(50);
    talk->shared_size = one_in(3) ? spread(1, one_in(8) ? 3 * MIB : 64 * KIB) : 0;
    talk->batch_size = !one_in(5)  ? 0
                       : one_in(2) ? spread(1, 64 * KIB)
                                   : spread(256 * KIB, 2 * MIB);
    talk->batch_size = scenario.spreads ? spread(512 * KIB, 3 * MIB) : talk->batch_size;
    talk->uses_regions = scenario.overlaps || one_in(scenario.spreads ? 3 : 8);
    talk->only_grants = scenario.spreads && talk->uses_regions && !one_in(3);
    talk->shared_size = talk->only_grants ? 0 : talk->shared_size;
    talk->streams_large = scenario.overlaps || (talk->uses_regions && one_in(2));
    if (talk->uses_regions && !talk->options.stream && !scenario.overlaps)
        talk->options.large = spread(VBL_HEAD_SIZE, 128 * KIB);
    uint64_t silent = below(6), waits = below(4), leaves = below(16);
    for (enum side side = DIALLER; side <= LISTENER; side++) {
        /* A stream's reader cannot tell that an empty message is still to come. */
        bool stream = (side == DIALLER ? scenario.options : talk->options).stream;
        if (side != silent)
            draw_flow(&talk->flows[side], stream && !talk->half_closes, talk);
        /* Megabytes through a queue of a few bytes would pass for a loop that spins. */
        size_t *queue = &(side == DIALLER ? &talk->options : &scenario.options)->send_queue;
        *queue = *queue ? MOST(*queue, talk->flows[side].total / (8 * KIB)) : 0;
        draw_habits(&talk->habits[side]);
        talk->habits[side].waits = side == waits;
        talk->habits[side].leaves_at = side == leaves ? spread(1, 60) : 0;
    }
}

static void fill_pattern(void)
{
    static bool filled;
    uint64_t word = 1;
    for (size_t i = 0; !filled && i < PATTERN_SIZE; i++) {
        word = word * 6364136223846793005 + 1442695040888963407;
        pattern[i] = (uint8_t)(word >> 56);
    }
    filled = true;
}

static void draw_weather(void)
{
    static const enum weather weathers[] = {CALM,    CALM,    STALLS,  HEALING, HEALING, HEALING,
                                            HEALING, HEALING, FAILING, FAILING, HARSH,   HARSH};
    scenario.weather = weathers[below(LENGTH(weathers))];
    scenario.brisk = scenario.weather == CALM && !one_in(3);
    cm_is_punctual = scenario.brisk;
    heal_within = scenario.weather == HEALING ? 12 * SECOND : 150 * SECOND;
}

void scenario_begin(void)
{
    static const char *const schemes[] = {"",
                                          "",
                                          "",
                                          "",
                                          "",
                                          "rdma://",
                                          "rdma://",
                                          "rdma-oob://",
                                          "rdma-oob://",
                                          "rdma-xrc://",
                                          "rdma-xrc://",
                                          "tcp://",
                                          "shm://"};
    static const char *const hosts[] = {"198.51.100.1", "198.51.100.1", "[2001:db8::1]", "host0"};
    fill_pattern();
    memset(&scenario, 0, sizeof scenario);
    memset(clients, 0, sizeof clients);
    draw_weather();
    keyed = one_in(12);
    const char *scheme = schemes[below(LENGTH(schemes))];
    bool shm = !strcmp(scheme, "shm://"), wildcard = !one_in(4);
    const char *host = shm ? "name" : hosts[below(LENGTH(hosts) - !wildcard)];
    snprintf(scenario.address, sizeof scenario.address, "%s%s%s", scheme,
             wildcard && !shm ? "*" : host, shm ? "" : ":" PORT);
    bool oob = strstr(scheme, "oob"), xrc = strstr(scheme, "xrc");
    if ((oob && devices[0][0].iwarp) ||
        (!strncmp(scheme, "rdma", 4) && devices[0][0].card->fabric == EFA))
        cable_fit(0, ROCE, 0);
    scenario.spreads = !shm && wildcard && one_in(6);
    if (scenario.spreads && !one_in(4))
        cable_fit(1, ROCE, 0);
    for (int i = 0; i < host_count && !strncmp(scheme, "rdma", 4); i++) {
        lacks_cm[i] &= oob;
        device_insert(&devices[i][0]);
        for (int cable = 0; xrc && cable < CABLES; cable++)
            if (!cable || (devices[i][cable].card->fabric <= INFINIBAND && !one_in(4)))
                device_add_xrc(&devices[i][cable]);
    }
    scenario.overlaps =
        !shm && strcmp(scheme, "tcp://") != 0 && !keyed && !scenario.spreads && one_in(8);
    for (int i = 0; i < host_count && scenario.overlaps; i++)
        device_fit(&devices[i][0], card_named("mlx5"));
    draw_options(&scenario.options);
    scenario.talk_count =
        scenario.overlaps || scenario.spreads || one_in(2) ? 1 : (int)spread(2, MAX_TALKS);
    scenario.client_count = scenario.talk_count > 1 && one_in(2) ? 2 : 1;
    for (int i = 0; i < scenario.talk_count; i++)
        draw_talk(&scenario.talks[i], scheme, host);
    if (scenario.talk_count > 1 && !scenario.brisk && one_in(4))
        scenario.talks[0].habits[below(2)].hogs = true;
    TRACE("weather %d, %d talks with %s%s", scenario.weather, scenario.talk_count, scenario.address,
          scenario.overlaps  ? ", whose large messages overlap"
          : scenario.spreads ? ", on several rails"
                             : "");

    process_start("server", SERVER_HOST, serve, NULL);
    for (int i = 0; i < scenario.client_count; i++)
        clients[i] = process_start(i ? "client2" : "client", shm || one_in(6) ? SERVER_HOST : 1,
                                   call, &client_numbers[i]);
    if (one_in(scenario.weather == FAILING ? 1 : 3))
        faults_start(scenario.weather, heal_within);
}
