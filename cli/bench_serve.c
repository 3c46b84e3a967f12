/* bench serve */
#include <endian.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "bench.h"
#include "bench_crowd.h"
#include "commands.h"
#include "echo.h"
#include "report.h"

#define LARGE ((size_t)64 << 10)

/* A connection that counts. Every byte lands in `buffer`, as it would in a real receiver's. */
struct sink {
    struct tally tally;
    vbl_conn *conn;
    void *buffer;
    size_t room;
    LIST_ENTRY(sink) link;
};

LIST_HEAD(sinks, sink);

static bool make_room(struct sink *sink, size_t size)
{
    if (size <= sink->room)
        return true;
    void *buffer = realloc(sink->buffer, size);
    if (!buffer)
        return false;
    sink->buffer = buffer;
    sink->room = size;
    return true;
}

static bool take(struct sink *sink, const struct vbl_event *event)
{
    if (event->size == 0) {
        struct tally wire = {htole64(sink->tally.messages), htole64(sink->tally.bytes)};
        sink->tally = (struct tally){0};
        return vbl_send(event->conn, &wire, sizeof wire, 0) == 0;
    }
    if (event->data != sink->buffer) {
        if (!make_room(sink, event->size))
            return false;
        memcpy(sink->buffer, event->data, event->size);
    }
    sink->tally.messages++;
    sink->tally.bytes += event->size;
    return true;
}

static void sink_free(struct sink *sink)
{
    free(sink->buffer);
    free(sink);
}

static void count(struct sink *sink, const struct vbl_event *event)
{
    bool good = true;
    if (event->type == VBL_MESSAGE) {
        good = take(sink, event);
    } else if (event->type == VBL_LARGE) {
        good = make_room(sink, event->size) && vbl_receive_into(event->conn, sink->buffer, 0) == 0;
    } else if (event->type == VBL_CLOSED) {
        vbl_close(event->conn);
        LIST_REMOVE(sink, link);
        sink_free(sink);
    }
    if (!good)
        vbl_abort(event->conn);
}

/* Other clients, such as ping and doctor, get an echo. */
static void answer(struct sinks *sinks, const struct vbl_event *event)
{
    bool counts = carries(event, BENCH_COUNT);
    if (counts) {
        struct sink *sink = calloc(1, sizeof *sink);
        if (!sink) {
            vbl_abort(event->conn);
            return;
        }
        sink->conn = event->conn;
        LIST_INSERT_HEAD(sinks, sink, link);
        vbl_set_user(event->conn, sink);
    }
    vbl_accept(event->conn, event->data, counts || carries(event, BENCH_ECHO) ? event->size : 0);
}

int run_bench_serve(struct session *session)
{
    take_all_descriptors();
    session->options.large = LARGE;
    int status = session_listen(session);
    if (status != STATUS_OK)
        return status;

    struct sinks sinks = LIST_HEAD_INITIALIZER(sinks);
    struct vbl_event *event;
    while ((event = session_next(session, -1))) {
        if (event->user)
            count(event->user, event);
        else if (event->type == VBL_REQUEST)
            answer(&sinks, event);
        else
            echo(session, event);
    }
    for (struct sink *sink = LIST_FIRST(&sinks), *next; sink; sink = next) {
        next = LIST_NEXT(sink, link);
        vbl_abort(sink->conn);
        sink_free(sink);
    }
    return session->broken ? STATUS_FAILED : STATUS_OK;
}
