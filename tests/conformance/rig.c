#include "rig.h"

#include <poll.h>

struct end client = {.name = "client"}, server = {.name = "server"};
bool paths_may_fail;
struct bystander bystander = {.fd = -1};

static const char *const event_names[] = {
    "NONE",     "REQUEST", "CONNECTED", "MESSAGE",   "LARGE",    "READABLE", "EOF",
    "WRITABLE", "SENT",    "PATH",      "CLOSED",    "TIMER",    "READY",    "WAKE",
    "DONE",     "REVOKED", "PEER_UP",   "PEER_DOWN", "RESUMING", "SHUTDOWN", "REFUSED"};

void check_ok(const char *call, ssize_t result)
{
    if (result < 0)
        fail("%s is %zd: %s", call, result, vbl_last_error());
}

void start(struct end *end, const struct vbl_loop_options *options)
{
    if (!end->loop)
        OK(vbl_loop_open(&end->loop, options));
}

void finish(struct end *end)
{
    if (end->loop)
        vbl_loop_close(end->loop);
    for (struct seen *next; end->first; end->first = next) {
        next = end->first->next;
        free(end->first);
    }
    free(end->taken);
    *end = (struct end){.name = end->name};
}

void finish_both(void)
{
    finish(&client);
    finish(&server);
}

static void keep(struct end *end, struct vbl_event *event)
{
    if (event->type == VBL_READABLE && end->first && end->last->event.type == VBL_READABLE)
        return;
    size_t size = event->type == VBL_LARGE ? VBL_HEAD_SIZE : event->size;
    if (event->type == VBL_SENT || event->type == VBL_DONE || event->type == VBL_REVOKED)
        size = 0;
    struct seen *seen = malloc(sizeof *seen + size);
    CHECK(seen);
    *seen = (struct seen){*event, event, NULL};
    if (size)
        seen->event.data = memcpy(seen->copy, event->data, size);
    *(end->first ? &end->last->next : &end->first) = seen;
    end->last = seen;
}

int hurry(int ms)
{
    ms <<= 2 * earlier_runs();
    excuse_stalls_of(ms / 4);
    return ms;
}

void end_hurry(void)
{
    excuse_stalls_of(0);
}

void need_no_stall_of(int ms)
{
    excuse_stalls_of(ms);
}

int64_t begin_cpu_count(void)
{
    excuse_stalls_of(1);
    return cpu_us();
}

/* A slow machine may rise from TCP late in any test. */
static void check_move(struct end *end, const struct vbl_event *event)
{
    struct vbl_conn_info info = info_of(event->conn);
    bool rises = event->type == VBL_PATH && (target.bit & ON_BEST) && info.epoch == 2 &&
                 info.path != VBL_TCP;
    if (!rises && !paths_may_fail)
        fail("the %s got %s, which the test did not plan: %s", end->name, event_names[event->type],
             event->type == VBL_RESUMING ? (const char *)event->data : vbl_path_name(info.path));
    ++*(event->type == VBL_PATH ? &end->moves : &end->losses);
}

int turn(struct end *end, int timeout_ms)
{
    int max = end->batch ? end->batch : (int)COUNT(end->events);
    int64_t began = now_ms();
    int count = vbl_wait(end->loop, end->events, max, timeout_ms);
    if (timeout_ms == 0 && now_ms() - began > BLOCKED_MS)
        fail("the %s's vbl_wait blocked for %d ms", end->name, (int)(now_ms() - began));
    OK(count);
    AT_MOST(count, max);
    for (struct vbl_event *event = end->events; event < end->events + count; event++) {
        if (event->type == VBL_CONNECTED || event->type == VBL_PATH)
            end->epoch = info_of(event->conn).epoch;
        if (event->type == VBL_PATH || event->type == VBL_RESUMING)
            check_move(end, event);
        else if (event->type != VBL_NONE && !(end->handler && end->handler(end, event)))
            keep(end, event);
    }
    return count;
}

bool pump(int timeout_ms)
{
    struct end *ends[] = {&client, &server};
    struct pollfd fds[3] = {[2] = {bystander.fd, POLLIN, 0}};
    for (int i = 0; i < 2; i++) {
        bool runs = ends[i]->loop && !ends[i]->stopped;
        fds[i] = (struct pollfd){runs ? vbl_loop_fd(ends[i]->loop) : -1, POLLIN, 0};
    }
    bool busy = poll(fds, 3, timeout_ms) > 0;
    if (fds[2].revents)
        bystander.run();
    for (int i = 0; i < 2; i++)
        if (fds[i].revents)
            turn(ends[i], 0);
    return busy;
}

void run_for(int ms)
{
    const int lull_ms = SCALED(2, 20);
    int64_t left = ms;
    bool busy = false;
    for (int64_t end = now_ms() + ms; left > 0; left = end - now_ms())
        busy = pump((int)left);
    busy |= -left > lull_ms;
    /* Bounded, since some events repeat until the test acts on them. */
    for (int rounds = 0; busy && rounds < 200; rounds++)
        busy = pump(lull_ms);
}

int64_t patience(void)
{
    return now_ms() + SCALED(20000, 60000);
}

const char *describe(const struct vbl_event *event)
{
    return text("%s (status %d, size %zu) %s", event_names[event->type], event->status, event->size,
                event->type == VBL_CLOSED ? info_of(event->conn).error : "");
}

void pump_before(int64_t deadline, const char *awaited)
{
    if (now_ms() > deadline)
        fail("waited in vain for %s; the client has %s, the server %s", awaited,
             client.first ? event_names[client.first->event.type] : "no event",
             server.first ? event_names[server.first->event.type] : "no event");
    pump(5);
}

static struct vbl_event *take(struct end *end, const char *awaited)
{
    for (int64_t deadline = patience(); !end->first;)
        pump_before(deadline, awaited);
    free(end->taken);
    end->taken = end->first;
    end->first = end->first->next;
    return &end->taken->event;
}

struct vbl_event *expect(struct end *end, enum vbl_event_type type)
{
    struct vbl_event *event = take(end, event_names[type]);
    if (event->type != type)
        fail("the %s got %s, not %s", end->name, describe(event), event_names[type]);
    return event;
}

void expect_closed(struct end *end, int status)
{
    struct vbl_event *event = expect(end, VBL_CLOSED);
    if (event->status != status)
        fail("the %s got %s, not status %d", end->name, describe(event), status);
}

void expect_quiet(struct end *end)
{
    run_for(SCALED(50, 150));
    if (end->first)
        fail("the %s got %s, unasked", end->name, describe(&end->first->event));
}
