/* The benchmarks' client. Each runs twice: to warm up, then to measure. */
#include "bench_client.h"

#include <endian.h>
#include <stdlib.h>

#include "commands.h"
#include "result.h"

#define WARM_UP_MS 200
#define BURST_BYTES ((size_t)256 << 10) /* sent between looks at the clock and the loop */
#define BURST_MESSAGES 4096
#define CONNECTS_AT_ONCE 32
#define PAGE 4096

bool give_up(struct bench *bench, const char *why)
{
    if (why)
        fail("%s", why);
    bench->session->broken = true;
    return false;
}

bool has_time(struct bench *bench, uint64_t now)
{
    if (now >= bench->progress_ns) {
        progress("%s: %.1f s of %.1f s, %.0f per second", bench->name,
                 (double)(now - bench->start_ns) / 1e9,
                 (double)(bench->end_ns - bench->start_ns) / 1e9,
                 (double)bench->count * 1e9 / (double)(now - bench->start_ns));
        bench->progress_ns = now + PROGRESS_MS * 1000000ULL;
    }
    return now < bench->end_ns;
}

static struct vbl_counters counters_of(const struct bench *bench)
{
    struct vbl_counters counters = VBL_INIT(counters);
    vbl_conn_counters(bench->conn, &counters);
    return counters;
}

static const struct vbl_event *await_server(struct bench *bench)
{
    const struct vbl_event *event = session_await(bench->session, VBL_CONNECTED, -1);
    if (!event || carries(event, bench->request))
        return event;
    give_up(bench, BENCH_STRANGER);
    return NULL;
}

const struct vbl_event *ask(struct bench *bench, const void *question, size_t size)
{
    return session_send(bench->session, bench->conn, question, size, 0)
               ? session_await(bench->session, VBL_MESSAGE, -1)
               : NULL;
}

/* Into our own buffer, as a real client would have it. Of a lent one, only the ends are read. */
static bool take_reply(struct bench *bench)
{
    bool lent = bench->session->args->lend, large = bench->size >= BENCH_LARGE && !lent;
    const struct vbl_event *reply =
        session_await(bench->session, large ? VBL_LARGE : VBL_MESSAGE, -1);
    if (!reply)
        return false;
    if (reply->size != bench->size)
        return give_up(bench, "the reply differs from what was sent");
    if (large)
        return (vbl_receive_into(bench->conn, bench->reply, 0) == 0 ||
                give_up(bench, vbl_last_error())) &&
               session_await(bench->session, VBL_MESSAGE, -1);
    const char *bytes = reply->data, *sent = bench->message;
    if (lent)
        return (*bytes == *sent && bytes[reply->size - 1] == sent[reply->size - 1]) ||
               give_up(bench, "the reply differs from what was sent");
    memcpy(bench->reply, bytes, reply->size);
    return true;
}

/* The clock is read just after each send, while the message is in flight and this side would
 * only be waiting. From one reading to the next is one round trip, and the reading adds nothing. */
static bool run_latency(struct bench *bench)
{
    memset(&bench->round_trips_ns, 0, sizeof bench->round_trips_ns);
    uint64_t last = 0;
    int flags = bench->size >= BENCH_LARGE ? VBL_BORROW : 0;
    for (bool more = true; more; bench->count++) {
        if (!session_send(bench->session, bench->conn, bench->message, bench->size, flags))
            return false;
        uint64_t now = now_ns();
        if (last)
            histogram_add(&bench->round_trips_ns, now - last);
        more = has_time(bench, now) || !last;
        last = now;
        if (!take_reply(bench))
            return false;
    }
    return true;
}

static void show_latency(const struct bench *bench, double seconds)
{
    double mean = seconds * 1e6 / (double)bench->count / 2;
    double p50 = histogram_percentile(&bench->round_trips_ns, 50) / 2e3;
    double p99 = histogram_percentile(&bench->round_trips_ns, 99) / 2e3;
    bool lent =
        counters_of(bench).lent_bytes - bench->before.lent_bytes == bench->count * bench->size;
    text("latency via %s, %zu bytes%s: half a round trip takes %.3f us (p50 %.3f, p99 %.3f)",
         bench->path, bench->size,
         lent                         ? ", lent"
         : bench->session->args->lend ? ", copied"
                                      : "",
         mean, p50, p99);
    json_bool("lent", lent);
    json_count("round_trips", bench->count);
    json_number("half_rtt_us", mean);
    json_number("p50_us", p50);
    json_number("p99_us", p99);
}

/* The clock stops only when the server has said that it has every message. */
static bool check_tally(struct bench *bench)
{
    const struct vbl_event *reply = ask(bench, "", 0);
    if (!reply)
        return false;
    struct tally sent = {htole64(bench->count), htole64(bench->count * bench->size)};
    if (reply->size != sizeof sent || memcmp(reply->data, &sent, sizeof sent) != 0)
        return give_up(bench, "the server's count differs from what was sent");
    return true;
}

static bool run_stream(struct bench *bench)
{
    struct session *session = bench->session;
    size_t burst = (BURST_BYTES + bench->size - 1) / bench->size;
    if (burst > BURST_MESSAGES)
        burst = BURST_MESSAGES;
    do {
        for (size_t i = 0; i < burst; i++)
            if (vbl_send(bench->conn, bench->message, bench->size, bench->flags) < 0 &&
                !session_send(session, bench->conn, bench->message, bench->size, bench->flags))
                return false;
        bench->count += burst;
        if (session_await(session, VBL_MESSAGE, 0))
            return give_up(bench, "the server spoke out of turn");
        if (session->stopped || session->broken)
            return false;
    } while (has_time(bench, now_ns()));
    return check_tally(bench);
}

bool was_direct(const struct bench *bench)
{
    uint64_t direct = counters_of(bench).direct_bytes - bench->before.direct_bytes;
    uint64_t heads = bench->handle ? 0 : bench->count * VBL_HEAD_SIZE;
    return direct && direct + heads >= bench->count * bench->size;
}

static void show_stream(const struct bench *bench, double seconds)
{
    double rate = (double)bench->count / seconds;
    double mib_per_s = rate * (double)bench->size / MIB;
    text("%s via %s, %zu bytes%s%s: %.0f messages/s, %.1f MiB/s", bench->name, bench->path,
         bench->size, bench->flags & VBL_MORE ? ", batched" : "",
         was_direct(bench) ? ", direct" : "", rate, mib_per_s);
    json_bool("direct", was_direct(bench));
    json_bool("batch", bench->flags & VBL_MORE);
    json_count("messages", bench->count);
    json_number("messages_per_s", rate);
    json_number("mib_per_s", mib_per_s);
}

/* Keeps `at_once` under way: each is closed when it is up, and replaced when it has closed. */
static bool run_connects(struct bench *bench)
{
    struct session *session = bench->session;
    int under_way = 0;
    for (bool more = true; more || under_way;) {
        for (vbl_conn *conn; more && under_way < bench->at_once; under_way++)
            if (session_dial(session, &conn) != STATUS_OK)
                return give_up(bench, NULL);
        const struct vbl_event *event = session_next(session, -1);
        if (!event)
            return false;
        if (event->type == VBL_CONNECTED) {
            if (strcmp(path_of(event->conn), bench->path) != 0)
                bench->path = "mixed";
            vbl_set_user(event->conn, bench);
            vbl_close(event->conn);
        } else if (event->type == VBL_CLOSED && (event->status || !event->user)) {
            fail_closed(event);
            return give_up(bench, NULL);
        } else if (event->type == VBL_CLOSED) {
            under_way--;
            bench->count++;
            more = has_time(bench, now_ns());
        }
    }
    return true;
}

static void show_connects(const struct bench *bench, double seconds)
{
    double rate = (double)bench->count / seconds;
    text("connect via %s: %.1f connections/s made and closed, %d at a time", bench->path, rate,
         bench->at_once);
    json_count("at_once", (uint64_t)bench->at_once);
    json_count("connects", bench->count);
    json_number("connects_per_s", rate);
}

static bool run_for(struct bench *bench, int ms)
{
    bench->count = 0;
    bench->path = path_of(bench->conn);
    bench->before = counters_of(bench);
    if (bench->message)
        pattern_fill(bench->message, bench->size, CLIENT_PATTERN);
    bench->start_ns = now_ns();
    bench->end_ns = bench->start_ns + (uint64_t)ms * 1000000;
    bench->progress_ns = bench->start_ns + PROGRESS_MS * 1000000ULL;
    if (!bench->run(bench))
        return false;
    bench->end_ns = now_ns();
    if (strcmp(path_of(bench->conn), bench->path) != 0)
        bench->path = "mixed";
    return !bench->check || bench->check(bench);
}

static int measure(struct bench *bench)
{
    int ms = bench->session->args->time_ms;
    if (!run_for(bench, ms < WARM_UP_MS ? ms : WARM_UP_MS) || !run_for(bench, ms))
        return session_cut_short(bench->session);
    double seconds = (double)(bench->end_ns - bench->start_ns) / 1e9;
    session_say_late_reason(bench->session, bench->conn);

    json_open(NULL, '{');
    json_string("test", bench->name);
    json_string("path", bench->path);
    if (bench->size)
        json_count("size", bench->size);
    json_number("seconds", seconds);
    bench->show(bench, seconds);
    if (bench->session->args->given & OPT(IDLE))
        crowd_show(&bench->idle, bench->conn);
    json_close('}');
    return session_hang_up(bench->session, bench->conn);
}

/* In a region, so that RDMA need not copy it. It goes with the loop. */
static bool make_message(struct bench *bench)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(bench->conn, &info);
    if (bench->size > info.max_message && !bench->check) {
        fail("%zu bytes is too long: the connection takes %zu", bench->size, info.max_message);
        return false;
    }
    size_t room = bench->run == run_latency ? (bench->size + PAGE - 1) / PAGE * PAGE : 0;
    if (vbl_region_alloc(bench->session->loop, room + bench->size, VBL_LOCAL_WRITE, &bench->message,
                         &bench->region) < 0)
        return give_up(bench, vbl_last_error());
    bench->reply = (char *)bench->message + room;
    return true;
}

static int connect_and_measure(struct session *session, struct bench *bench)
{
    session->options.large = BENCH_LARGE;
    session->options.data = bench->request;
    session->options.data_size = strlen(bench->request);
    int status = session_dial(session, &bench->conn);
    if (status != STATUS_OK)
        return status;
    const struct vbl_event *connected = await_server(bench);
    if (!connected)
        return session_cut_short(session);
    session_say_path(session, connected);
    if (bench->size && !make_message(bench))
        return STATUS_FAILED;
    return !bench->prepare || bench->prepare(bench) ? measure(bench) : session_cut_short(session);
}

int run_bench(struct session *session, struct bench *bench)
{
    bench->session = session;
    if (session->args->batch)
        bench->flags |= VBL_MORE;
    take_all_descriptors();
    int status = session_keep_key(session);
    if (status == STATUS_OK)
        status = crowd_open(&bench->idle, session, (size_t)session->args->idle);
    if (status == STATUS_OK)
        status = connect_and_measure(session, bench);
    crowd_close(&bench->idle, status == STATUS_OK);
    return status;
}

int run_bench_latency(struct session *session)
{
    struct bench bench = {.name = "latency",
                          .request = session->args->lend ? BENCH_LEND : BENCH_ECHO,
                          .run = run_latency,
                          .show = show_latency,
                          .size = session->args->size};
    return run_bench(session, &bench);
}

int run_bench_rate(struct session *session)
{
    struct bench bench = {.name = "rate",
                          .request = BENCH_COUNT,
                          .run = run_stream,
                          .show = show_stream,
                          .size = session->args->size};
    return run_bench(session, &bench);
}

int run_bench_bandwidth(struct session *session)
{
    const struct args *args = session->args;
    struct bench bench = {.name = "bandwidth",
                          .request = BENCH_COUNT,
                          .run = run_stream,
                          .show = show_stream,
                          .size = args->given & OPT(SIZE) ? args->size : BULK_SIZE,
                          .flags = VBL_BORROW};
    return run_bench(session, &bench);
}

int run_bench_connect(struct session *session)
{
    const struct args *args = session->args;
    struct bench bench = {.name = "connect",
                          .request = BENCH_ECHO,
                          .run = run_connects,
                          .show = show_connects,
                          .at_once = args->given & OPT(COUNT) ? args->count : CONNECTS_AT_ONCE};
    return run_bench(session, &bench);
}
