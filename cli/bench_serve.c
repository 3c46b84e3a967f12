/* bench serve */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "bench.h"
#include "bench_responder.h"
#include "bench_round.h"
#include "commands.h"
#include "common/list.h"
#include "echo.h"
#include "report.h"

/* A connection that counts, echoes, or has memory to read and write. Every byte lands in `buffer`,
 * as it would in a real receiver's. */
struct sink {
    struct tally tally;
    vbl_conn *conn;
    bool grants, echoes, lends;
    bool lent;             /* an echo has borrowed the buffer */
    unsigned arriving;     /* messages that are on their way into the buffer */
    struct client *tester; /* a self-test, which has buffers of its own */
    vbl_loop *loop;
    vbl_region *region;
    void *buffer;
    size_t room;
    struct vbl_list link;
};

static size_t granted; /* to all clients together */

static bool make_room(struct sink *sink, size_t size)
{
    if (size <= sink->room)
        return true;
    if (sink->region && vbl_region_close(sink->region) < 0)
        return false;
    sink->region = NULL;
    sink->room = 0;
    int rights = sink->grants ? VBL_REMOTE_READ | VBL_REMOTE_WRITE : VBL_LOCAL_WRITE;
    if (vbl_region_alloc(sink->loop, size, rights, &sink->buffer, &sink->region) < 0)
        return false;
    sink->room = size;
    return true;
}

static bool grant(struct sink *sink, const struct vbl_event *event)
{
    uint64_t size, handle = 0;
    if (event->size != sizeof size)
        return false;
    memcpy(&size, event->data, sizeof size);
    size = le64toh(size);
    if (!size || size > BENCH_ACCESS_MOST)
        return false;
    bool good =
        (size <= BENCH_ACCESS_MOST - granted ||
         !vbl_fail(-ENOMEM, "it has 1GiB for all its clients together, and %zu bytes are left",
                   BENCH_ACCESS_MOST - granted)) &&
        make_room(sink, (size_t)size) &&
        vbl_grant(sink->conn, sink->region, sink->buffer, sink->room,
                  VBL_REMOTE_READ | VBL_REMOTE_WRITE, &handle) == 0;
    granted += sink->room;
    pattern_fill(sink->buffer, sink->room, SERVER_PATTERN);
    handle = htole64(handle);
    struct vbl_part parts[] = {{&handle, sizeof handle, 0},
                               {vbl_last_error(), good ? 0 : strlen(vbl_last_error()), 0}};
    return vbl_sendv(sink->conn, parts, 2, NULL, 0) == 0;
}

static bool check_memory(struct sink *sink)
{
    char holds = pattern_holds(sink->buffer, sink->room, CLIENT_PATTERN);
    pattern_fill(sink->buffer, sink->room, SERVER_PATTERN);
    return vbl_send(sink->conn, &holds, 1, 0) == 0;
}

static bool keep(struct sink *sink, const struct vbl_event *event)
{
    if (event->data == sink->buffer || !event->size)
        return true;
    if (event->size > sink->room && sink->arriving)
        return true;
    if (event->size > sink->room && !make_room(sink, event->size))
        return false;
    memcpy(sink->buffer, event->data, event->size);
    return true;
}

/* Were it inlined, GCC would load both counts at once for every message, and stall on their stores.
 */
__attribute__((noinline)) static bool tell_tally(struct sink *sink)
{
    struct tally wire = {htole64(sink->tally.messages), htole64(sink->tally.bytes)};
    sink->tally = (struct tally){0};
    return vbl_send(sink->conn, &wire, sizeof wire, 0) == 0;
}

static bool take(struct sink *sink, const struct vbl_event *event)
{
    if (sink->grants)
        return sink->region ? check_memory(sink) : grant(sink, event);
    if (event->size == 0)
        return tell_tally(sink);
    sink->tally.messages++;
    sink->tally.bytes += event->size;
    return keep(sink, event);
}

/* A region that is still busy goes with the loop. */
static void sink_free(struct sink *sink)
{
    granted -= sink->grants ? sink->room : 0;
    if (sink->region)
        vbl_region_close(sink->region);
    free(sink);
}

/* Messages that are only counted may overlap in the buffer, so long as it need not grow. */
static bool name_buffer(struct sink *sink, const struct vbl_event *event)
{
    if (sink->lent || (sink->arriving && (sink->echoes || event->size > sink->room)))
        return true;
    bool named = !sink->grants && make_room(sink, event->size) &&
                 vbl_receive_into(event->conn, sink->buffer, 0) == 0;
    sink->arriving += named;
    return named;
}

/* A lent message is the client's memory, so the reply is lent from a copy of the first. */
static bool lend_reply(struct sink *sink, const struct vbl_event *event)
{
    if (event->size > sink->room && !keep(sink, event))
        return false;
    return event->size <= sink->room &&
           vbl_send(event->conn, sink->buffer, event->size, VBL_BORROW) == 0;
}

static void serve_tester(struct sink *sink, const struct vbl_event *event)
{
    responder_serve(sink->tester, event);
    if (event->type == VBL_CLOSED) {
        vbl_list_unlink(&sink->link);
        sink_free(sink);
    }
}

static void serve(const struct session *session, struct sink *sink, struct vbl_event *event)
{
    bool good = true;
    if (event->type == VBL_MESSAGE && sink->arriving && event->data == sink->buffer)
        sink->arriving--;
    if (event->type == VBL_MESSAGE && !sink->echoes) {
        good = take(sink, event);
    } else if (event->type == VBL_MESSAGE && event->data == sink->buffer) {
        good = sink->lent = vbl_send(event->conn, event->data, event->size, VBL_BORROW) == 0;
    } else if (event->type == VBL_MESSAGE && sink->lends && event->size >= BENCH_LARGE) {
        good = lend_reply(sink, event);
    } else if (event->type == VBL_MESSAGE && event->size && event->size < BENCH_LARGE) {
        /* From our own copy, as other libraries' benchmarks must. A region for it would cost each
         * connection a descriptor. */
        static _Alignas(4096) char copy[BENCH_LARGE];
        if (vbl_send(event->conn, memcpy(copy, event->data, event->size), event->size, 0) < 0)
            echo(session, event);
    } else if (event->type == VBL_SENT) {
        sink->lent = false;
    } else if (event->type == VBL_LARGE) {
        good = name_buffer(sink, event);
    } else if (event->type == VBL_CLOSED) {
        vbl_close(event->conn);
        vbl_list_unlink(&sink->link);
        sink_free(sink);
    } else if (sink->echoes) {
        echo(session, event);
    }
    if (!good)
        vbl_abort(event->conn);
}

/* Other clients, such as ping and doctor, get an echo. */
static void answer(struct responder *responder, struct vbl_list *sinks,
                   const struct vbl_event *event)
{
    bool lends = carries(event, BENCH_LEND), echoes = lends || carries(event, BENCH_ECHO);
    bool grants = carries(event, BENCH_ACCESS);
    bool tests = carries(event, SELFTEST_REQUEST);
    bool ours = echoes || grants || tests || carries(event, BENCH_COUNT);
    if (ours) {
        struct sink *sink = malloc(sizeof *sink);
        struct client *tester = sink && tests ? responder_admit(responder, event->conn) : NULL;
        if (!sink || (tests && !tester)) {
            free(sink);
            vbl_abort(event->conn);
            return;
        }
        *sink = (struct sink){.conn = event->conn,
                              .grants = grants,
                              .echoes = echoes,
                              .lends = lends,
                              .tester = tester,
                              .loop = responder->loop};
        vbl_list_append(sinks, &sink->link);
        vbl_set_user(event->conn, sink);
    }
    vbl_accept(event->conn, event->data, ours ? event->size : 0);
}

int run_bench_serve(struct session *session)
{
    take_all_descriptors();
    session->options.lend = true;
    session->options.large = BENCH_LARGE;
    session->options.large_depth = BENCH_LARGE_DEPTH;
    int status = session_listen(session);
    if (status != STATUS_OK)
        return status;

    struct vbl_list sinks;
    vbl_list_init(&sinks);
    struct responder responder;
    responder_open(&responder, session->loop, session->listener, &session->options);
    struct vbl_event *event;
    while ((event = session_next(session, -1))) {
        if (event->user && ((struct sink *)event->user)->tester)
            serve_tester(event->user, event);
        else if (event->type == VBL_RESUMING)
            session_say_path(session, event);
        else if (event->user)
            serve(session, event->user, event);
        else if (event->type == VBL_REQUEST)
            answer(&responder, &sinks, event);
        else
            echo(session, event);
    }
    VBL_EACH (sink, struct sink, &sinks, link) {
        vbl_abort(sink->conn);
        sink_free(sink);
    }
    responder_close(&responder);
    return session->broken ? STATUS_FAILED : STATUS_OK;
}
