/* A server's thread, with its loop and its share of the clients. */
#include "base/fork.h"
#include "base/thread.h"
#include "call/server.h"
#include "common/deadline.h"

#define BATCH 64
/* In a drain, a client that has been told to go away and stays quiet for a second is closed. If it
 * calls after that long, it listens first. */
#define TICK_MS 100
#define QUIET_TICKS 10

static void end(struct vbl_caller *caller, void (*how)(vbl_conn *conn))
{
    vbl_requests_abandon(caller);
    how(caller->wire.conn);
}

static void send_away(struct vbl_caller *caller)
{
    caller->owes_go_away = true;
    vbl_requests_flush(caller);
}

static void close_if_quiet(struct vbl_caller *caller)
{
    vbl_requests_flush(caller);
    if (caller->used.requests || caller->wire.count || caller->owes_go_away ||
        caller->is_resuming || vbl_queued(caller->wire.conn))
        caller->quiet_ticks = 0;
    else if (++caller->quiet_ticks > QUIET_TICKS)
        end(caller, vbl_close);
}

static void abort_caller(struct vbl_caller *caller)
{
    end(caller, vbl_abort);
}

/* The listener's thread may add to the list meanwhile. */
static void for_each_connected(struct vbl_worker *worker, void (*visit)(struct vbl_caller *caller))
{
    pthread_mutex_lock(&worker->lock);
    VBL_EACH (caller, struct vbl_caller, &worker->callers, node) {
        if (caller->wire.conn)
            visit(caller);
    }
    pthread_mutex_unlock(&worker->lock);
}

static void hear_news(struct vbl_worker *worker, struct vbl_caller *caller,
                      const struct vbl_event *event)
{
    switch (event->type) {
    case VBL_CONNECTED:
        caller->wire.conn = event->conn;
        worker->connected++;
        if (worker->must_stop)
            abort_caller(caller);
        else if (worker->is_draining)
            send_away(caller);
        break;
    case VBL_SENT:
        vbl_buffer_put((vbl_buffer *)event->data);
        break;
    case VBL_WRITABLE:
        vbl_requests_flush(caller);
        break;
    case VBL_RESUMING:
    case VBL_PATH:
        caller->is_resuming = event->type == VBL_RESUMING;
        break;
    case VBL_EOF:
        if (!caller->has_ended)
            end(caller, vbl_close);
        break;
    case VBL_CLOSED:
        worker->connected -= caller->wire.conn != NULL;
        caller->wire.conn = event->conn;
        vbl_requests_abandon(caller);
        vbl_wire_close(&caller->wire);
        vbl_caller_put(caller);
        break;
    default:
        break;
    }
}

static void hear_wake(struct vbl_worker *worker)
{
    vbl_requests_collect(worker);
    if (worker->must_stop) {
        for_each_connected(worker, abort_caller);
    } else if (worker->must_drain && !worker->is_draining) {
        worker->is_draining = true;
        for_each_connected(worker, send_away);
        vbl_timer_set(worker->timer, TICK_MS, TICK_MS);
    }
}

static void hear_batch(struct vbl_worker *worker, struct vbl_event *events, int count)
{
    bool woken = false, ticked = false;
    if (count > 1)
        worker->batch_at = vbl_read_clock(CLOCK_MONOTONIC_COARSE);
    for (struct vbl_event *event = events; event < events + count; event++) {
        struct vbl_caller *caller = event->user;
        if (event->type == VBL_MESSAGE || event->type == VBL_LARGE) {
            caller->quiet_ticks = 0;
            worker->has_more =
                event + 1 < events + count && event[1].conn == event->conn ? caller : NULL;
            if (!caller->has_ended && vbl_requests_hear(caller, event))
                abort_caller(caller);
        } else if (event->conn) {
            hear_news(worker, caller, event);
        }
        woken |= event->type == VBL_WAKE;
        ticked |= event->type == VBL_TIMER;
    }
    if (woken)
        hear_wake(worker);
    if (ticked)
        for_each_connected(worker, close_if_quiet);
}

static void *run(void *context)
{
    struct vbl_worker *worker = context;
    struct vbl_event events[BATCH];
    worker->own_id = pthread_self();
    while (!worker->must_stop || worker->connected)
        hear_batch(worker, events, vbl_wait(worker->loop, events, BATCH, -1));
    for (bool stopped = false; !stopped;) {
        vbl_requests_collect(worker);
        pthread_mutex_lock(&worker->lock);
        worker->has_stopped = stopped = vbl_list_empty(&worker->answered);
        pthread_mutex_unlock(&worker->lock);
    }
    return NULL;
}

static void let_go(struct vbl_worker *worker)
{
    vbl_loop_close(worker->loop);
    VBL_EACH (held, struct vbl_held_request, &worker->spare, node)
        free(held);
    pthread_mutex_lock(&worker->lock);
    worker->has_server = false;
    vbl_worker_put(worker);
}

int vbl_worker_start(vbl_server *server, struct vbl_worker **worker)
{
    struct vbl_worker *made = calloc(1, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    made->server = server;
    made->has_server = true;
    made->fork_depth = vbl_fork_depth;
    pthread_mutex_init(&made->lock, NULL);
    vbl_list_init(&made->spare);
    vbl_list_init(&made->callers);
    vbl_list_init(&made->answered);
    int code = vbl_loop_open(&made->loop, &server->settings.loop);
    if (!code && !(code = vbl_timer_open(made->loop, NULL, &made->timer)) &&
        (errno = vbl_thread_start(&made->thread, run, made)))
        code = vbl_error_errno(vbl_thread_error(), "start a thread");
    if (code)
        let_go(made);
    else
        *worker = made;
    return code;
}

int vbl_worker_accept(struct vbl_worker *worker, vbl_conn *conn)
{
    struct vbl_caller *caller = vbl_caller_new(worker, conn);
    if (!caller)
        return VBL_NO_MEMORY();
    struct vbl_call_greeting greeting = vbl_greeting_write(caller->limit);
    vbl_set_user(conn, caller);
    int code = vbl_accept_on(worker->loop, conn, greeting.bytes, sizeof greeting.bytes);
    if (code)
        vbl_caller_put(caller);
    return code;
}

void vbl_worker_drain(struct vbl_worker *worker)
{
    worker->must_drain = true;
    vbl_wake(worker->loop);
}

void vbl_worker_stop(struct vbl_worker *worker)
{
    worker->must_stop = true;
    vbl_wake(worker->loop);
    pthread_join(worker->thread, NULL);
    let_go(worker);
}
