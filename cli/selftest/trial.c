/* One connection to the peer, and the client's half of a round. Every wait has a deadline. */
#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "bench.h"
#include "selftest.h"

#define MOST_TRANSFERS 256 /* at a time */

struct trial *trial_open(const struct selftest *test, struct route *route)
{
    struct trial *trial = calloc(1, sizeof *trial);
    if (!trial || open_loop(test, &trial->loop) < 0) {
        conclude(&route->verdict, FAILED, "%s", trial ? vbl_last_error() : "out of memory");
        free(trial);
        return NULL;
    }
    trial->test = test;
    trial->route = route;
    trial->verdict = &route->verdict;
    return trial;
}

static void disconnect(struct trial *trial)
{
    vbl_abort(trial->side.conn);
    /* The region is free once the connection has had its last events. */
    while (trial->side.conn && vbl_wait(trial->loop, trial->events, TRIAL_EVENTS, 0) > 0)
        continue;
    side_close(&trial->side);
    trial->connected = trial->closed = trial->may_lose_path = trial->taking = trial->asked = false;
    trial->transfers = trial->losses = 0;
    trial->handle = 0;
}

void trial_close(struct trial *trial)
{
    if (!trial)
        return;
    disconnect(trial);
    catch_signals(trial->test->session->loop);
    vbl_loop_close(trial->loop);
    free(trial);
}

struct vbl_conn_info trial_info(const struct trial *trial)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(trial->side.conn, &info);
    return info;
}

bool trial_fail(struct trial *trial, const char *format, ...)
{
    static const char *const ways[] = {[ECHOED] = "echoed messages",
                                       [COPIED] = "messages",
                                       [BORROWED] = "borrowed messages",
                                       [OFFERED] = "offered messages"};
    const struct round *round = &trial->side.round;
    char what[REASON_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    if (!round->count)
        return conclude(trial->verdict, FAILED, "%s", what);
    return conclude(trial->verdict, FAILED,
                    "%s (%s %s the peer: %" PRIu32 " of %" PRIu32 " bytes%s)", what,
                    round->way != ACCESSED ? ways[round->way]
                    : round->to_client     ? "reads"
                                           : "writes",
                    round->to_client ? "from" : "to", round->count, round->size,
                    round->growth ? " and up" : "");
}

/* ---- Events ---- */

static bool take_echo(struct trial *trial, const struct vbl_event *event)
{
    struct side *side = &trial->side;
    uint32_t piece = side->received++;
    size_t size = piece_size(&side->round, piece);
    if (event->size == size &&
        (!size || memcmp(event->data, side->plain + piece_offset(&side->round, piece), size) == 0))
        return true;
    return trial_fail(trial, "the echo of %zu bytes differs from what was sent", size);
}

static bool take_message(struct trial *trial, const struct vbl_event *event)
{
    struct side *side = &trial->side;
    if (trial->taking) {
        trial->taking = side->received + 1 < side->round.count;
        if (side->round.way == ECHOED)
            return take_echo(trial, event);
        round_take(side, event);
        return true;
    }
    if (!trial->asked || event->size < ANSWER_HEAD || event->size >= sizeof trial->answer)
        return trial_fail(trial, "an unexpected message of %zu bytes came", event->size);
    trial->asked = false;
    trial->answer = (struct answer){0};
    memcpy(&trial->answer, event->data, event->size);
    trial->answer.first = le64toh(trial->answer.first);
    trial->answer.second = le64toh(trial->answer.second);
    return true;
}

static bool take_close(struct trial *trial, const struct vbl_event *event)
{
    struct vbl_conn_info info = trial_info(trial);
    int status = trial->status = event->status;
    trial->closed = true;
    if (!status)
        return true;
    if (trial->connected)
        return trial_fail(trial, "%s", info.error);
    /* That the other paths are forbidden is our own doing. */
    const char *why_not = trial->route->path == VBL_SHM    ? info.why_not_shm
                          : trial->route->path == VBL_RDMA ? info.why_not_rdma
                                                           : "";
    const char *why = status == -ENOPROTOOPT && *why_not ? why_not : info.error;
    if (status == -ENOTSUP || status == trial->route->excuse)
        return conclude(trial->verdict, UNAVAILABLE, "%s", why);
    return conclude(trial->verdict, FAILED, "cannot connect: %s", why);
}

static bool take(struct trial *trial, const struct vbl_event *event)
{
    if (!event->conn || event->conn != trial->side.conn)
        return true;
    switch (event->type) {
    case VBL_CONNECTED:
        trial->connected = true;
        return carries(event, SELFTEST_REQUEST) ||
               trial_fail(trial, BENCH_STRANGER
                          ", or is too old for selftest (run this version of it there)");
    case VBL_MESSAGE:
        return take_message(trial, event);
    case VBL_LARGE:
        if (trial->taking)
            round_name_buffer(&trial->side, event);
        return true;
    case VBL_SENT:
        trial->side.lent--;
        return true;
    case VBL_DONE:
        trial->transfers--;
        trial->transfer_status = trial->transfer_status ? trial->transfer_status : event->status;
        return true;
    case VBL_RESUMING:
        trial->losses++;
        return trial->may_lose_path || trial_fail(trial, "the path was lost: %.*s",
                                                  (int)event->size, (const char *)event->data);
    case VBL_CLOSED:
        return take_close(trial, event);
    default:
        return true;
    }
}

static void set_deadline(struct trial *trial, int timeouts)
{
    uint64_t timeout_ns = (uint64_t)trial->test->session->options.timeout_ms * 1000000;
    trial->deadline_ns = now_ns() + (uint64_t)timeouts * timeout_ns;
}

/* Handles one batch. */
static bool pump(struct trial *trial, const char *awaited)
{
    uint64_t now = now_ns();
    if (trial->closed)
        return trial_fail(trial, "the peer closed the connection early");
    if (caught_signal())
        return false;
    if (now >= trial->deadline_ns) {
        trial->timed_out = true;
        return trial_fail(trial, "timed out after %.1f s, waiting for %s",
                          trial->test->session->options.timeout_ms / 1e3, awaited);
    }
    uint64_t left_ms = (trial->deadline_ns - now) / 1000000 + 1;
    int count = vbl_wait(trial->loop, trial->events, TRIAL_EVENTS,
                         left_ms < INT32_MAX ? (int)left_ms : INT32_MAX);
    if (count < 0)
        return trial_fail(trial, "%s", vbl_last_error());
    for (int i = 0; i < count; i++)
        if (!take(trial, &trial->events[i]))
            return false;
    return true;
}

/* If the connection has ended, its last event has the better reason. */
static bool refused(struct trial *trial, int error)
{
    if (error != -EPIPE)
        return trial_fail(trial, "%s", vbl_last_error());
    while (pump(trial, "the end of the connection"))
        continue;
    return false;
}

/* ---- The connection ---- */

bool trial_is_on_route(struct trial *trial)
{
    struct route *route = trial->route;
    struct vbl_conn_info info = trial_info(trial);
    const char *name = info.path == VBL_RDMA ? info.manager : vbl_path_name(info.path);
    if (!*route->device)
        snprintf(route->device, sizeof route->device, "%s", info.device);
    /* A server may announce other addresses, and the dialler resumes on the first that answers. */
    bool may_move = !route->port && trial->losses;
    if (strcmp(name, route->name) == 0 && (may_move || strcmp(info.device, route->device) == 0))
        return true;
    return conclude(trial->verdict, FAILED, "the connection got another path: %s%s%s", name,
                    *info.device ? " on " : "", info.device);
}

bool trial_connect(struct trial *trial)
{
    disconnect(trial);
    catch_signals(trial->loop);
    struct vbl_options options = options_for(trial->test, trial->route);
    options.data = SELFTEST_REQUEST;
    options.data_size = strlen(SELFTEST_REQUEST);
    int error = vbl_dial(trial->loop, trial->route->address, &options, &trial->side.conn);
    if (error < 0)
        return conclude(trial->verdict, error == -EPERM ? UNAVAILABLE : FAILED, "%s",
                        vbl_last_error());
    /* The dial's own timeout comes first, and says at which step it stopped. */
    set_deadline(trial, 2);
    while (!trial->connected)
        if (!pump(trial, "the connection"))
            return false;
    return true;
}

bool trial_hang_up(struct trial *trial)
{
    vbl_close(trial->side.conn);
    set_deadline(trial, 1);
    bool good = true;
    while (good && !trial->closed)
        good = pump(trial, "the close");
    if (trial->closed)
        trial->side.conn = NULL; /* The next wait frees it. */
    return good;
}

/* ---- Orders ---- */

bool trial_tell(struct trial *trial, enum verb verb)
{
    struct order order = {verb, trial->side.round};
    order_swap(&order);
    set_deadline(trial, 1);
    int error;
    while ((error = vbl_send(trial->side.conn, &order, sizeof order, 0)) == -EAGAIN)
        if (!pump(trial, "room to send"))
            return false;
    trial->asked = verb != SEND;
    return error == 0 || refused(trial, error);
}

bool trial_settle(struct trial *trial)
{
    for (const char *awaited;
         (awaited = trial->may_lose_path && trial_info(trial).resuming ? "a new path"
                    : trial->taking                                    ? "the peer's messages"
                    : trial->transfers                                 ? "the transfers"
                    : trial->asked                                     ? "the peer's answer"
                    : trial->side.lent                                 ? "the borrowed buffers"
                                                                       : NULL);)
        if (!pump(trial, awaited))
            return false;
    return true;
}

bool trial_ask(struct trial *trial, enum verb verb)
{
    return trial_tell(trial, verb) && trial_settle(trial);
}

bool trial_get_grant(struct trial *trial)
{
    struct side *side = &trial->side;
    if (!side->room && side_open(side, trial->loop) < 0)
        return trial_fail(trial, "%s", vbl_last_error());
    if (!trial_ask(trial, GRANT))
        return false;
    trial->handle = trial->answer.first;
    trial->room = trial->answer.second < side->room ? (size_t)trial->answer.second : side->room;
    return (trial->handle && trial->room >= LEAST_ROOM) ||
           trial_fail(trial, "the peer grants no memory: %s", trial->answer.text);
}

/* ---- Rounds ---- */

bool trial_prepare(struct trial *trial, struct round round)
{
    round.seed = trial->seed += 2; /* A revocation uses the next one. */
    round.offset += GUARD;
    trial->transfer_status = 0;
    if (!round_begin(&trial->side, &round, !round.to_client))
        return trial_fail(trial, "a round does not fit its memory");
    return trial_ask(trial, PREPARE);
}

int trial_transfer(struct trial *trial, uint32_t piece)
{
    const struct side *side = &trial->side;
    uint64_t offset = piece_offset(&side->round, piece);
    struct vbl_transfer transfer = {.region = side->region,
                                    .local = side->registered + offset,
                                    .size = piece_size(&side->round, piece),
                                    .handle = trial->handle,
                                    .remote = offset};
    int error = (side->round.to_client ? vbl_remote_read : vbl_remote_write)(side->conn, &transfer);
    trial->transfers += error == 0;
    return error;
}

/* The clock is read as `bench latency` reads it: just after each send. */
static bool echo_all(struct trial *trial)
{
    struct side *side = &trial->side;
    trial->taking = trial->asked = true;
    for (uint64_t last = 0; side->sent < side->round.count;) {
        int error = round_send(side, side->received + 1);
        if (error < 0)
            return refused(trial, error);
        uint64_t now = now_ns();
        if (last)
            histogram_add(&trial->round_trips_ns, now - last);
        last = now;
        set_deadline(trial, 1);
        do {
            if (!pump(trial, "an echo"))
                return false;
        } while (side->received < side->sent);
    }
    return true;
}

/* Gets the pieces before `end` under way. Of those that the peer sends, only the first is awaited.
 */
static bool start_pieces(struct trial *trial, uint32_t end)
{
    struct side *side = &trial->side;
    const struct round *round = &side->round;
    if (round->way != ACCESSED && round->to_client) {
        if (!side->sent && !(trial->taking = trial_tell(trial, SEND)))
            return false;
        side->sent = end;
        while (!side->received)
            if (!pump(trial, "the peer's messages"))
                return false;
    }
    while (side->sent < end) {
        int error = 0;
        if (round->way != ACCESSED)
            error = round_send(side, end);
        else
            while (!error && side->sent < end && trial->transfers < MOST_TRANSFERS)
                error = trial_transfer(trial, side->sent++);
        if (error < 0)
            return refused(trial, error);
        if (side->sent < end && !pump(trial, "room to send"))
            return false;
    }
    return true;
}

static bool drop_path(struct trial *trial)
{
    int error = vbl_drop_path(trial->side.conn);
    if (error == -ENOTSUP)
        return conclude(trial->verdict, UNAVAILABLE, "%s", vbl_last_error());
    trial->may_lose_path = true;
    return error == 0 || trial_fail(trial, "%s", vbl_last_error());
}

static bool move_pieces(struct trial *trial, bool drops)
{
    const struct round *round = &trial->side.round;
    if (round->way == ECHOED)
        return echo_all(trial) && trial_settle(trial);
    set_deadline(trial, 1);
    trial->asked = round->way != ACCESSED && !round->to_client;
    if (drops && !(start_pieces(trial, round->count / 2) && drop_path(trial)))
        return false;
    return start_pieces(trial, round->count) && trial_settle(trial);
}

static uint64_t direct_bytes(const struct trial *trial)
{
    struct vbl_counters counters = VBL_INIT(counters);
    vbl_conn_counters(trial->side.conn, &counters);
    return counters.direct_bytes;
}

bool trial_round(struct trial *trial, struct round round, bool drops)
{
    struct side *side = &trial->side;
    if (!trial_prepare(trial, round))
        return false;
    uint64_t direct = direct_bytes(trial), start = now_ns();
    if (!move_pieces(trial, drops))
        return false;
    trial->round_ns = now_ns() - start;
    if (trial->transfer_status)
        return trial_fail(trial, "a transfer failed: %s", strerror(-trial->transfer_status));
    /* The two ends check at the same time. */
    if (!trial_tell(trial, CHECK))
        return false;
    if (round.to_client)
        round_check(side);
    if (!trial_settle(trial))
        return false;
    if (*side->fault || *trial->answer.text)
        return trial_fail(trial, "wrong data: %s%s", side->fault, trial->answer.text);
    trial->result->bytes += piece_offset(&side->round, round.count) - side->round.offset;
    trial->result->direct_bytes += direct_bytes(trial) - direct;
    return true;
}
