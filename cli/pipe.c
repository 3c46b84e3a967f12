/* listen and connect: one connection joined to standard input and output. */
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "report.h"
#include "writer.h"

#define CHUNK ((size_t)64 << 10)
#define GO_ON (-1) /* in place of an exit status */

struct pipe {
    struct session *session;
    bool listening;
    vbl_conn *conn;
    vbl_watch *input; /* open only while the connection has room */
    vbl_timer *timer; /* runs only while there may be something new to say */
    struct writer writer;
    size_t chunk;
    bool connected, input_ended, input_confirmed, output_ended, closed, failed, shows_progress,
        to_terminal, ticking;
    uint64_t sent, received, start_ns;
};

static void tick_soon(struct pipe *pipe)
{
    if (!pipe->ticking)
        vbl_timer_set(pipe->timer, PROGRESS_MS, 0);
    pipe->ticking = true;
}

static void count(struct pipe *pipe, uint64_t *total, ssize_t size)
{
    *total += (uint64_t)size;
    if (pipe->shows_progress)
        tick_soon(pipe);
}

static int watch_input(struct pipe *pipe)
{
    if (pipe->input || pipe->input_ended || pipe->closed)
        return GO_ON;
    if (vbl_watch_open(pipe->session->loop, STDIN_FILENO, VBL_IN, NULL, &pipe->input) < 0)
        return fail("cannot read standard input: %s", vbl_last_error());
    return GO_ON;
}

static void ignore_input(struct pipe *pipe)
{
    if (pipe->input)
        vbl_watch_close(pipe->input);
    pipe->input = NULL;
}

static int send_input(struct pipe *pipe)
{
    void *room;
    int error = vbl_reserve(pipe->conn, pipe->chunk, &room);
    if (error == -EAGAIN || error == -EPIPE) { /* VBL_WRITABLE or VBL_CLOSED follows */
        ignore_input(pipe);
        return GO_ON;
    }
    if (error < 0)
        return fail("%s", vbl_last_error());

    ssize_t size = read(STDIN_FILENO, room, pipe->chunk);
    if (size < 0)
        return errno == EAGAIN ? GO_ON : fail("cannot read standard input: %s", strerror(errno));
    if (size == 0) {
        pipe->input_ended = true;
        ignore_input(pipe);
        return vbl_shutdown(pipe->conn) == -ENOMEM ? fail("%s", vbl_last_error()) : GO_ON;
    }
    if (vbl_commit(pipe->conn, (size_t)size, 0) < 0)
        return fail("%s", vbl_last_error());
    count(pipe, &pipe->sent, size);
    return GO_ON;
}

/* The connection is paused for as long as the writer is busy, which holds the sender back. */
static int write_output(struct pipe *pipe)
{
    if (pipe->output_ended || writer_busy(&pipe->writer))
        return GO_ON;
    if (pipe->writer.error)
        return fail("cannot write to standard output: %s", strerror(pipe->writer.error));
    if (pipe->writer.ended) {
        pipe->output_ended = true;
        vbl_confirm_eof(pipe->conn);
        return GO_ON;
    }

    vbl_unpause(pipe->conn);
    ssize_t size = vbl_read(pipe->conn, pipe->writer.buffer, WRITER_ROOM);
    if (size == 0) {
        writer_end(&pipe->writer);
        return GO_ON;
    }
    if (size < 0) {
        pipe->output_ended = size != -EAGAIN || pipe->closed;
        return GO_ON;
    }
    if (!pipe->received)
        progress_clear();
    count(pipe, &pipe->received, size);
    writer_start(&pipe->writer, (size_t)size);
    vbl_pause(pipe->conn, NULL);
    return GO_ON;
}

/* Not while the terminal carries the data itself. */
static void show_progress(const struct pipe *pipe)
{
    if ((pipe->sent && isatty(STDIN_FILENO)) || (pipe->received && pipe->to_terminal) ||
        (!pipe->sent && !pipe->received))
        return;
    double sent = (double)pipe->sent / MIB;
    double received = (double)pipe->received / MIB;
    progress("sent %.1f MiB, received %.1f MiB, %.1f MiB/s", sent, received,
             (sent + received) * 1e9 / (double)(now_ns() - pipe->start_ns));
}

static int on_connected(struct pipe *pipe)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(pipe->conn, &info);
    pipe->chunk = info.max_message < CHUNK ? info.max_message : CHUNK;
    pipe->connected = true;
    pipe->start_ns = now_ns();
    pipe->shows_progress = isatty(STDERR_FILENO);
    pipe->to_terminal = isatty(STDOUT_FILENO);
    tick_soon(pipe);
    return watch_input(pipe);
}

/* A quick peer can close before we have had our first look at an empty input. */
static bool input_is_empty(void)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    char byte;
    return poll(&input, 1, 0) == 1 && read(STDIN_FILENO, &byte, 1) == 0;
}

static int on_closed(struct pipe *pipe, const struct vbl_event *event)
{
    if (!pipe->connected) {
        fail_closed(event);
        vbl_close(pipe->conn);
        pipe->conn = NULL;
        return pipe->listening ? GO_ON : STATUS_FAILED;
    }
    session_say_late_reason(pipe->session, pipe->conn);
    pipe->closed = true;
    ignore_input(pipe);
    pipe->failed = event->status < 0 || !(pipe->input_ended || input_is_empty());
    if (pipe->failed)
        fail_closed(event);
    return write_output(pipe);
}

/* The listener stays open, since the connection may need it to change path. */
static void on_request(struct pipe *pipe, vbl_conn *conn)
{
    if (pipe->conn)
        turn_down(conn, "it takes one connection, and has it");
    else if (vbl_accept(conn, NULL, 0) == 0)
        pipe->conn = conn;
    else
        vbl_abort(conn);
}

static int on_event(struct pipe *pipe, const struct vbl_event *event)
{
    if (event->conn && event->conn != pipe->conn) {
        if (event->type == VBL_REQUEST)
            on_request(pipe, event->conn);
        return GO_ON;
    }
    switch (event->type) {
    case VBL_CONNECTED:
        session_say_path(pipe->session, event);
        return on_connected(pipe);
    case VBL_READY:
        return pipe->input ? send_input(pipe) : GO_ON;
    case VBL_WRITABLE:
        return watch_input(pipe);
    case VBL_READABLE:
    case VBL_EOF:
    case VBL_WAKE:
        return pipe->connected ? write_output(pipe) : GO_ON;
    case VBL_CLOSED:
        return on_closed(pipe, event);
    case VBL_SHUTDOWN:
        pipe->input_confirmed = true;
        return GO_ON;
    case VBL_RESUMING:
    case VBL_PATH:
        session_say_path(pipe->session, event);
        tick_soon(pipe);
        return GO_ON;
    case VBL_TIMER:
        pipe->ticking = false;
        if (may_yet_rise(pipe->conn))
            tick_soon(pipe);
        session_say_late_reason(pipe->session, pipe->conn);
        show_progress(pipe);
        return GO_ON;
    default:
        return GO_ON;
    }
}

static int pump(struct pipe *pipe)
{
    const struct vbl_event *event;
    while ((event = session_next(pipe->session, -1))) {
        int status = on_event(pipe, event);
        if (status != GO_ON)
            return status;
        if (pipe->output_ended && pipe->closed)
            return pipe->failed ? STATUS_FAILED : STATUS_OK;
        if (pipe->output_ended && pipe->input_confirmed)
            vbl_close(pipe->conn);
    }
    /* A server with no client has lost nothing. */
    if (pipe->session->stopped && !pipe->conn)
        return STATUS_OK;
    return session_cut_short(pipe->session);
}

static int run_pipe(struct session *session, bool listening)
{
    struct pipe pipe = {.session = session, .listening = listening};
    if (vbl_timer_open(session->loop, NULL, &pipe.timer) < 0)
        return fail("%s", vbl_last_error());
    int error = writer_open(&pipe.writer, session->loop);
    if (error)
        return fail("cannot start a thread: %s", strerror(error));

    session->serves_once = true;
    session->options.stream = true;
    session->options.confirm_eof = true;  /* once the output is written and closed */
    session->options.linger_ms = INT_MAX; /* the peer's output may be a pager */
    int status = listening ? session_listen(session) : session_dial(session, &pipe.conn);
    if (status == STATUS_OK)
        status = pump(&pipe);
    if (pipe.conn)
        vbl_abort(pipe.conn);
    writer_close(&pipe.writer);
    return status;
}

int run_listen(struct session *session)
{
    if (session->args->threads)
        return run_echo_threads(session);
    return session->args->echo ? run_echo(session) : run_pipe(session, true);
}

int run_connect(struct session *session)
{
    return run_pipe(session, false);
}
