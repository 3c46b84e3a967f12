#include <stdio.h>
#include <stdlib.h>

#include "scenario.h"

#define MAX_PARTS 4
#define FRAMING 4
#define MOST_UNUSED 100 /* of a reservation */
#define RAIL_NAPS 20
#define LONG_NAPS 100 /* or a run could take hours */

/* A buffer that the library has borrowed. */
struct loan {
    struct loan *next;
    vbl_region *region;
    size_t size;
    uint8_t *bytes; /* its own, or its region's if that is shared */
    uint8_t own[];
};

/* A buffer that has been named for a message. */
struct named {
    struct named *next;
    vbl_region *region;
    size_t message, skip;
    uint8_t bytes[];
};

static const struct flow *outflow(const struct end *end)
{
    return &end->talk->flows[end->side];
}

static const struct flow *inflow(const struct end *end)
{
    return &end->talk->flows[!end->side];
}

static const struct habits *habits(const struct end *end)
{
    return &end->talk->habits[end->side];
}

static const struct vbl_options *peer_options(const struct end *end)
{
    return end->side == DIALLER ? &scenario.options : &end->talk->options;
}

static void *must_allocate(size_t size)
{
    void *bytes = malloc(size + !size);
    REQUIRE(bytes, "cannot allocate %zu bytes", size);
    return bytes;
}

/* Whoever still reads it gets junk. */
static void discard(void *bytes, size_t size)
{
    explicit_bzero(bytes, size);
    free(bytes);
}

static void nap(struct end *end, int ms)
{
    vbl_timer_set(end->timer, ms, 0);
}

static int nap_time(struct end *end)
{
    if (end->nap_count++ > LONG_NAPS)
        return 0;
    return (int)spread(1, (uint64_t)habits(end)->longest_nap_ms + 1) - 1;
}

struct end *end_new(vbl_loop *loop, struct talk *talk, enum side side)
{
    struct end *end = NEW(struct end);
    *end = (struct end){.next = scenario.ends,
                        .peer = side == LISTENER ? talk->dialler : NULL,
                        .talk = talk,
                        .side = side,
                        .number = scenario.end_count++,
                        .process = self,
                        .loop = loop,
                        .options = side == DIALLER ? &talk->options : &scenario.options};
    scenario.ends = end;
    while (vbl_timer_open(loop, end, &end->timer))
        REQUIRE(faults.struck, "no timer: %s", vbl_last_error());
    return end;
}

void end_free(struct end *end)
{
    for (struct loan *next; end->loans; end->loans = next) {
        next = end->loans->next;
        free(end->loans);
    }
    share_free(end);
    batch_free(end);
    for (struct named *next; end->named; end->named = next) {
        next = end->named->next;
        free(end->named);
    }
    free(end->scratch);
    end->scratch = NULL;
}

/* ---- Sending ---- */

static struct loan *lend(const uint8_t *bytes, size_t size)
{
    struct loan *loan = must_allocate(sizeof *loan + size);
    loan->region = NULL;
    loan->size = size;
    loan->bytes = memcpy(loan->own, bytes, size);
    return loan;
}

static void close_region(vbl_region **region)
{
    REQUIRE(!vbl_region_close(*region), "%s", vbl_last_error());
    *region = NULL;
}

static void end_loan(struct loan *loan)
{
    explicit_bzero(loan->bytes, loan->size);
    close_region(&loan->region);
    free(loan);
}

static int send_parts(struct end *end, struct loan *loan, const uint8_t *bytes, int flags,
                      bool *borrowed)
{
    struct vbl_part parts[MAX_PARTS];
    size_t count = 1 + below(MAX_PARTS), offset = 0;
    for (size_t i = 0; i < count; offset += parts[i++].size) {
        size_t left = loan->size - offset;
        bool borrow = one_in(2);
        parts[i] =
            (struct vbl_part){(borrow ? loan->bytes : bytes) + offset,
                              i + 1 < count ? below(left + 1) : left, borrow ? VBL_BORROW : 0};
        *borrowed |= borrow;
    }
    return vbl_sendv(end->conn, parts, count, loan->bytes, flags);
}

static int send_in_place(struct end *end, const uint8_t *bytes, size_t size, int flags)
{
    void *room;
    int code = vbl_reserve(end->conn, size + (one_in(2) ? below(MOST_UNUSED) : 0), &room);
    if (code)
        return code;
    memcpy(room, bytes, size);
    return vbl_commit(end->conn, size, flags);
}

/* Returns the bytes taken, or an error. */
static ssize_t send_somehow(struct end *end, const uint8_t *bytes, size_t size)
{
    int flags = one_in(2) ? VBL_MORE : 0, code;
    uint64_t way = end->written ? 0 : below(6);
    struct loan *loan = end->scratch = lend(bytes, size);
    bool borrowed = false;
    if (end->options->lend && size >= 8 * KIB && way &&
        !vbl_region_alloc(end->loop, size, 0, (void **)&loan->bytes, &loan->region)) {
        way = 1 + one_in(4);
        memcpy(loan->bytes, bytes, size);
    } else if (end->talk->uses_regions && size >= 8 * KIB && way) {
        way = 1 + one_in(4);
        vbl_region_open(end->loop, loan->bytes, size, 0, &loan->region);
    }
    if (way == 0 && size && peer_options(end)->stream) {
        COUNT("send: vbl_write");
        ssize_t taken = vbl_write(end->conn, loan->bytes, size, flags);
        end_loan(loan);
        return taken;
    }
    if (way == 1) {
        COUNT("send: borrowed");
        borrowed = true;
        code = vbl_send(end->conn, loan->bytes, size, flags | VBL_BORROW);
    } else if (way == 2) {
        COUNT("send: gathered");
        code = send_parts(end, loan, bytes, flags, &borrowed);
    } else if (way == 3) {
        COUNT("send: in place");
        code = send_in_place(end, bytes, size, flags);
    } else {
        COUNT("send: copied");
        code = vbl_send(end->conn, loan->bytes, size, flags);
    }
    if (borrowed && !code) {
        loan->next = end->loans;
        end->loans = loan;
    } else {
        end_loan(loan);
    }
    return code ? code : (ssize_t)size;
}

static size_t or_default(size_t size)
{
    return size ? size : 4 * MIB;
}

/* Promise 5: neither the queue nor the peer takes more than was set. */
static void check_bounds(const struct end *end)
{
    size_t one = MOST(outflow(end)->largest, end->batches ? NOTICE_SIZE : 0) + FRAMING;
    size_t queue = MOST(or_default(end->options->send_queue), one) + (end->was_refused ? one : 0);
    size_t window = LEAST(or_default(end->options->window), or_default(peer_options(end)->window));
    REQUIRE(vbl_queued(end->conn) <= queue, "end %d has %zu bytes queued, with room for %zu",
            end->number, vbl_queued(end->conn), queue);
    if (end->peer && !end->peer->released)
        REQUIRE(end->sent_bytes <= end->peer->got_bytes + queue + window + one,
                "end %d is %zu bytes ahead of its reader, with a queue of %zu and a window of %zu",
                end->number, end->sent_bytes - end->peer->got_bytes, queue, window);
}

static void send_next(struct end *end)
{
    size_t size = outflow(end)->sizes[end->sent] - end->written;
    ssize_t taken = send_somehow(end, outflow(end)->bytes + end->sent_bytes, size);
    end->scratch = NULL;
    TRACE("end %d sends %zu bytes: %zd", end->number, size, taken);
    if (taken == -ENOMEM) {
        REQUIRE(faults.struck, "a send is out of memory");
        return;
    }
    REQUIRE(taken >= 0 || taken == -EAGAIN || taken == -EPIPE, "a send fails: %s",
            vbl_last_error());
    end->refused = taken < (ssize_t)size;
    if (end->refused)
        COUNT("send: refused");
    if (taken == -EAGAIN)
        end->was_refused = true;
    if (taken < 0)
        return;
    end->sent_bytes += (size_t)taken;
    end->written = end->refused ? end->written + (size_t)taken : 0;
    end->sent += !end->refused;
    check_bounds(end);
    end->naps = one_in(habits(end)->nap_odds);
    if (end->naps)
        nap(end, nap_time(end));
}

static void take_back(struct end *end, const void *token)
{
    struct loan **link = &end->loans;
    while (*link && (*link)->bytes != token)
        link = &(*link)->next;
    struct loan *loan = *link;
    REQUIRE(loan, "end %d gets VBL_SENT twice, or for nothing that it lent", end->number);
    *link = loan->next;
    end->scratch = loan;
    end_loan(loan);
    end->scratch = NULL;
}

/* ---- Receiving ---- */

static void check_bytes(const struct end *end, const void *data, size_t skip, size_t size)
{
    REQUIRE(end->peer && end->got_bytes + skip + size <= inflow(end)->total,
            "end %d gets bytes that nobody sent", end->number);
    REQUIRE(!size || !memcmp(data, inflow(end)->bytes + end->got_bytes + skip, size),
            "end %d gets wrong bytes in the %zu after the first %zu", end->number, size,
            end->got_bytes);
}

static void check_size(const struct end *end, size_t size)
{
    REQUIRE(end->got < inflow(end)->count && size == inflow(end)->sizes[end->got],
            "end %d gets %zu bytes as message %zu, which is not what was sent", end->number, size,
            end->got);
}

static bool others_are_over(const struct end *end)
{
    for (int i = 0; i < scenario.talk_count; i++) {
        const struct talk *talk = &scenario.talks[i];
        if (talk != end->talk && !talk_is_over(talk) && !(talk->dialler && talk->dialler->released))
            return false;
    }
    return true;
}

static bool pauses(struct end *end, struct vbl_event *event)
{
    bool hogs = habits(end)->hogs && !others_are_over(end);
    if (!hogs && !one_in(habits(end)->pause_odds))
        return false;
    bool put_back = event->type != VBL_READABLE;
    if (vbl_pause(end->conn, put_back ? event : NULL)) {
        REQUIRE(faults.struck, "a pause fails: %s", vbl_last_error());
        return false;
    }
    REQUIRE(!put_back || event->type == VBL_NONE, "a message is not put back");
    if (hogs)
        COUNT("receive: paused until the others are done");
    else
        COUNT("receive: paused");
    end->paused = true;
    nap(end, hogs ? (end->hog_ms = LEAST(2 * end->hog_ms + 1, 2000)) : nap_time(end));
    return true;
}

static void take_message(struct end *end, const struct vbl_event *event)
{
    struct named *named = end->named && end->named->message == end->got ? end->named : NULL;
    size_t skip = named ? named->skip : 0;
    check_size(end, event->size + skip);
    check_bytes(end, event->data, skip, event->size);
    if (named) {
        REQUIRE(event->data == named->bytes, "a message misses the buffer named for it");
        close_region(&named->region);
        end->named = named->next;
        discard(named, sizeof *named + event->size);
    }
    end->got++;
    end->got_bytes += event->size + skip;
    share_see_bytes(end);
    batch_see_bytes(end);
}

static void take_large(struct end *end, const struct vbl_event *event)
{
    const struct flow *flow = inflow(end);
    size_t message = end->got, skip = 0;
    while (message < flow->count &&
           (message < end->announced || flow->sizes[message] < end->options->large))
        skip += flow->sizes[message++];
    REQUIRE(message < flow->count && event->size == flow->sizes[message],
            "end %d gets VBL_LARGE for %zu bytes, which is not the next large message", end->number,
            event->size);
    REQUIRE(message - end->got < MOST(end->options->large_depth, 1), "VBL_LARGE comes too early");
    check_bytes(end, event->data, skip, VBL_HEAD_SIZE);
    end->announced = message + 1;
    if (message > end->got)
        COUNT("receive: VBL_LARGE before an earlier message");
    if (one_in(end->talk->streams_large ? 12 : 3))
        return;
    COUNT("receive: into the user's buffer");
    skip = one_in(2) ? 0 : below(VBL_HEAD_SIZE + 1);
    struct named *named = must_allocate(sizeof *named + event->size - skip), **last = &end->named;
    *named = (struct named){.message = message, .skip = skip};
    while (*last)
        last = &(*last)->next;
    *last = named;
    if (end->talk->uses_regions)
        vbl_region_open(end->loop, named->bytes, event->size - skip, VBL_LOCAL_WRITE,
                        &named->region);
    REQUIRE(!vbl_receive_into(end->conn, named->bytes, skip), "%s", vbl_last_error());
}

static void read_some(struct end *end)
{
    size_t size = spread(inflow(end)->total / 64 + 1, 256 * KIB);
    uint8_t *to = end->scratch = must_allocate(size);
    ssize_t got = vbl_read(end->conn, to, size);
    /* Since the event, a helper thread may have ended the connection for lack of memory. */
    REQUIRE(got > 0 || (got == -ENOMEM && faults.struck), "VBL_READABLE, but vbl_read returns %zd",
            got);
    got = MOST(got, 0);
    COUNT("receive: vbl_read");
    check_bytes(end, to, 0, (size_t)got);
    end->got_bytes += (size_t)got;
    share_see_bytes(end);
    batch_see_bytes(end);
    free(to);
    end->scratch = NULL;
}

static bool has_everything(const struct end *end)
{
    return end->options->stream ? end->got_bytes == inflow(end)->total
                                : end->got == inflow(end)->count;
}

/* ---- Beginning and ending ---- */

static void answer(struct end *end)
{
    end->unanswered = false;
    int code = end->talk->rejected ? vbl_reject(end->conn, NULL, 0)
                                   : vbl_accept(end->conn, &end, sizeof(void *));
    REQUIRE(!code || code == -EPIPE, "an answer fails: %s", vbl_last_error());
    end->released = end->aborted = end->left_early = end->talk->rejected && !code;
}

static void count_path(const struct end *end)
{
    struct vbl_conn_info info = VBL_INIT(info);
    if (vbl_conn_info(end->conn, &info))
        return;
    if (info.path == VBL_SHM)
        COUNT("path: shared memory");
    else if (info.path == VBL_TCP)
        COUNT("path: TCP");
    else if (info.device[0] == 'r')
        COUNT("path: RoCE");
    else
        COUNT("path: iWARP");
    if (!strcmp(info.manager, "xrc"))
        COUNT("path: XRC");
    if (!strcmp(info.manager, "oob"))
        COUNT("path: queue pairs exchanged over TCP");
    if (info.encrypted)
        COUNT("path: encrypted");
    else if (info.keyed)
        COUNT("path: keyed");
    if (strchr(info.remote, '['))
        COUNT("path: over IPv6");
    if (strchr(info.device, '1'))
        COUNT("path: on the second device");
}

static void take_connected(struct end *end, const struct vbl_event *event)
{
    REQUIRE(!end->connected_at, "end %d gets VBL_CONNECTED twice", end->number);
    struct end *listener = end;
    if (end->side == DIALLER) {
        REQUIRE(event->size == sizeof(void *), "the accept's data is lost");
        memcpy(&listener, event->data, sizeof(void *));
    }
    struct end *dialler = end->talk->dialler;
    REQUIRE(!dialler->peer || dialler->peer == listener, "one dial makes two connections");
    dialler->peer = listener;
    end->connected_at = now;
    end->connected_in_calm = !faults.struck;
    count_path(end);
    scenario_review();
}

static bool both_confirm(const struct end *end)
{
    return end->options->confirm_eof && peer_options(end)->confirm_eof;
}

static void confirm(struct end *end)
{
    end->confirmed = true;
    REQUIRE(!vbl_confirm_eof(end->conn), "%s", vbl_last_error());
}

static void take_shutdown(struct end *end)
{
    REQUIRE(end->options->confirm_eof && end->shut && !end->shutdown_told && !vbl_queued(end->conn),
            "end %d gets VBL_SHUTDOWN out of turn", end->number);
    REQUIRE(!both_confirm(end) || end->peer->confirmed,
            "end %d gets VBL_SHUTDOWN, though its peer has not confirmed", end->number);
    COUNT("close: the shutdown is confirmed");
    end->shutdown_told = true;
}

static void take_closed(struct end *end, const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    while (vbl_conn_info(end->conn, &info))
        REQUIRE(faults.struck, "%s", vbl_last_error());
    snprintf(end->error, sizeof end->error, "%s", info.error);
    REQUIRE(!event->status || *end->error, "the error %d comes without a sentence", event->status);
    REQUIRE(!end->loans, "end %d gets VBL_CLOSED with no VBL_SENT for a buffer", end->number);
    REQUIRE(event->status || !vbl_queued(end->conn), "a close succeeds with bytes unacknowledged");
    REQUIRE(event->status || !both_confirm(end) || !end->shut || end->shutdown_code ||
                end->peer->confirmed,
            "a close succeeds though the peer has not confirmed the end");
    share_take_closed(end);
    batch_take_closed(end);
    for (struct named *each = end->named; each; each = each->next)
        close_region(&each->region);
    end->status = event->status;
    end->closed_at = now;
    end_free(end);
    vbl_close(end->conn);
    vbl_timer_set(end->timer, VBL_OFF, 0);
    scenario_review();
}

static void leave(struct end *end)
{
    end->left_early = !has_everything(end) || (end->talk->half_closes && !end->eof);
    end->aborted = end->steps == habits(end)->leaves_at && one_in(2);
    end->released = true;
    end->confirmed |= !end->aborted && (end->eof || has_everything(end));
    TRACE("end %d %s", end->number, end->aborted ? "aborts" : "closes");
    if (end->aborted)
        vbl_abort(end->conn);
    else
        vbl_close(end->conn);
}

/* Most talks would be over before another rail is up. The first bytes bring the handles. */
static bool waits_for_rails(struct end *end)
{
    struct vbl_counters counters = VBL_INIT(counters);
    if (!scenario.spreads || !end->sent_bytes || end->rail_naps > RAIL_NAPS)
        return false;
    vbl_conn_counters(end->conn, &counters);
    if (end->naps || counters.extra_rails)
        return !counters.extra_rails;
    end->naps = true;
    nap(end, end->connected_at ? 1 + end->rail_naps++ : 5);
    return true;
}

void end_act(struct end *end)
{
    if (end->unanswered && !end->naps && !end->closed_at)
        answer(end);
    if (end->released || end->closed_at || end->unanswered)
        return;
    if (waits_for_rails(end))
        return;
    share_act(end);
    batch_act(end);
    /* What is queued before there is a device is not offered. */
    bool early = scenario.overlaps && !end->connected_at;
    while (end->sent < outflow(end)->count && !end->refused && !end->naps && !early) {
        send_next(end);
        if (waits_for_rails(end))
            return;
        share_act(end);
        batch_act(end);
    }
    bool sent_all = end->sent == outflow(end)->count;
    while (sent_all && end->talk->half_closes && !end->shut)
        end->shut = (end->shutdown_code = vbl_shutdown(end->conn)) != -ENOMEM;
    bool got_all = end->talk->half_closes ? end->eof : has_everything(end);
    if (++end->steps == habits(end)->leaves_at || (sent_all && got_all && !habits(end)->waits))
        leave(end);
}

static void take_data(struct end *end, struct vbl_event *event)
{
    REQUIRE(end->connected_at && !end->eof, "end %d gets data out of turn", end->number);
    REQUIRE(!end->paused, "end %d gets data while it is paused", end->number);
    if (pauses(end, event))
        return;
    if (event->type == VBL_MESSAGE && batch_take_message(end, event))
        return;
    if (event->type == VBL_MESSAGE)
        take_message(end, event);
    else if (event->type == VBL_LARGE)
        take_large(end, event);
    else
        read_some(end);
}

static void take_event(struct end *end, struct vbl_event *event)
{
    switch (event->type) {
    case VBL_TIMER:
        end->naps = end->paused = false;
        if (!end->released)
            vbl_unpause(end->conn);
        break;
    case VBL_CONNECTED:
        take_connected(end, event);
        break;
    case VBL_PATH:
        COUNT("path: a change");
        count_path(end);
        break;
    case VBL_RESUMING:
        COUNT("path: lost, and the program is told");
        REQUIRE(end->connected_at && *(const char *)event->data, "VBL_RESUMING comes out of turn");
        break;
    case VBL_SHUTDOWN:
        take_shutdown(end);
        break;
    case VBL_REFUSED:
        share_take_refused(end, event);
        break;
    case VBL_MESSAGE:
    case VBL_LARGE:
    case VBL_READABLE:
        if (!end->released)
            take_data(end, event);
        break;
    case VBL_EOF:
        REQUIRE(end->released || (end->talk->half_closes && has_everything(end) && !end->eof),
                "end %d gets VBL_EOF out of turn", end->number);
        end->eof = true;
        if (!end->released && (habits(end)->waits || one_in(2)))
            confirm(end);
        break;
    case VBL_WRITABLE:
        end->refused = false;
        break;
    case VBL_SENT:
        take_back(end, event->data);
        break;
    case VBL_DONE:
        if (!batch_take_done(end, event))
            share_take_done(end, event);
        break;
    case VBL_REVOKED:
        if (!batch_take_revoked(end, event))
            share_take_revoked(end, event);
        break;
    default:
        REQUIRE(event->type == VBL_CLOSED, "the event %d is not expected", event->type);
        take_closed(end, event);
    }
}

void end_handle(struct vbl_event *event)
{
    struct end *end = event->user;
    if (event->type == VBL_NONE || (event->type == VBL_TIMER && end->closed_at))
        return;
    TRACE("end %d: event %d, status %d, size %zu", end->number, event->type, event->status,
          event->size);
    REQUIRE(!end->closed_at, "end %d gets an event after VBL_CLOSED", end->number);
    faults_see_traffic();
    size_t queued = vbl_queued(end->conn);
    end->acked_bytes = MOST(end->acked_bytes, end->sent_bytes - LEAST(queued, end->sent_bytes));
    take_event(end, event);
    end_act(end);
}
