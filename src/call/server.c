/* A server's listener has a thread of its own, so that no handler holds up a new client or a new
 * path. */
#include "call/server.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/thread.h"
#include "common/deadline.h"

#define BATCH 16
#define MAX_THREADS 1024

static void admit(vbl_server *server, const struct vbl_event *event)
{
    static const char stranger[] = "this server takes calls alone (see verbline/call.h)";
    struct vbl_call_greeting busy = vbl_greeting_write((struct vbl_credit){0});
    struct vbl_worker *worker =
        server->workers[server->next_worker++ % (unsigned)server->options.threads];
    int code = 0;
    if (!vbl_greeting_read(event, &(struct vbl_credit){0}))
        code = vbl_reject(event->conn, stranger, strlen(stranger));
    else if (!server->listener || server->clients >= server->options.max_clients ||
             vbl_worker_accept(worker, event->conn))
        code = vbl_reject(event->conn, busy.bytes, sizeof busy.bytes);
    if (code)
        vbl_abort(event->conn);
}

static void start_drain(vbl_server *server)
{
    vbl_listener_close(server->listener);
    server->listener = NULL;
    for (int i = 0; i < server->options.threads; i++)
        vbl_worker_drain(server->workers[i]);
    vbl_timer_set(server->timer, server->options.drain_ms, 0);
}

static void *run(void *context)
{
    vbl_server *server = context;
    struct vbl_event events[BATCH];
    while (!server->is_closing) {
        int count = vbl_wait(server->loop, events, BATCH, -1);
        bool is_late = false;
        for (const struct vbl_event *event = events; event < events + count; event++) {
            if (event->type == VBL_REQUEST)
                admit(server, event);
            else if (event->type == VBL_CLOSED)
                vbl_close(event->conn);
            else if (event->type == VBL_REPLACED)
                server->must_drain = true;
            is_late |= event->type == VBL_TIMER;
        }
        if (server->must_drain && server->listener)
            start_drain(server);
        if (!server->listener && (is_late || !server->clients))
            eventfd_write(server->drained_fd, 1);
    }
    return NULL;
}

static int read_options(vbl_server *server, const char *address,
                        const struct vbl_server_options *given)
{
    struct vbl_server_options *o = &server->options;
    if (vbl_sized_in(o, sizeof *o, given) ||
        vbl_option_count("threads", &o->threads, 1, MAX_THREADS) ||
        vbl_option_count("max_clients", &o->max_clients, 1024, INT_MAX) ||
        vbl_option_count("max_requests", &o->max_requests, 256, 1 << 16) ||
        vbl_option_count("drain_ms", &o->drain_ms, 30000, INT_MAX) ||
        vbl_option_size("max_bytes", &o->max_bytes, 64 * VBL_MIB, 1, VBL_MAX_BODY))
        return -EINVAL;
    if (!o->handler)
        return VBL_FAIL(-EINVAL, "a server needs a handler");
    return vbl_read_call_settings(&server->settings, address, o->connection, o->loop);
}

/* The threads are there before a predecessor is told to drain. */
static int set_up(vbl_server *server, const char *address)
{
    struct vbl_listener_info info = VBL_INIT(info, );
    struct vbl_loop_options own = server->settings.loop;
    own.flags = 0;
    own.spin_us = VBL_OFF;
    if (!(server->workers = calloc((size_t)server->options.threads + 1, sizeof(void *))))
        return VBL_NO_MEMORY();
    if ((server->drained_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return vbl_error_errno(vbl_thread_error(), "make a server");
    int code = vbl_loop_open(&server->loop, &own);
    for (int i = 0; i < server->options.threads && !code; i++)
        code = vbl_worker_start(server, &server->workers[i]);
    if (code || (code = vbl_timer_open(server->loop, NULL, &server->timer)) ||
        (code = vbl_listen(server->loop, address, &server->settings.connection, &server->listener)))
        return code;
    vbl_listener_info(server->listener, &info);
    vbl_print(server->address, sizeof server->address, "%s", info.address);
    server->has_thread = !(errno = vbl_thread_start(&server->thread, run, server));
    return server->has_thread ? 0 : vbl_error_errno(vbl_thread_error(), "start a thread");
}

static void destroy(vbl_server *server)
{
    if (server->on_close)
        server->on_close();
    server->is_closing = true;
    if (server->has_thread) {
        vbl_wake(server->loop);
        pthread_join(server->thread, NULL);
    }
    for (struct vbl_worker **worker = server->workers; worker && *worker; worker++)
        vbl_worker_stop(*worker);
    vbl_loop_close(server->loop);
    if (server->drained_fd >= 0)
        close(server->drained_fd);
    vbl_options_let_go(&server->settings.kept);
    vbl_buffers_leave();
    free(server->workers);
    free(server);
}

int vbl_server_open(vbl_server **server, const char *address,
                    const struct vbl_server_options *options)
{
    vbl_server *made = calloc(1, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    made->fork_depth = vbl_fork_depth;
    made->drained_fd = -1;
    vbl_buffers_join();
    int code = read_options(made, address, options);
    if (code || (code = set_up(made, address)))
        destroy(made);
    else
        *server = made;
    return code;
}

const char *vbl_server_address(const vbl_server *server)
{
    return server->address;
}

void vbl_server_drain(vbl_server *server)
{
    if (server->fork_depth != vbl_fork_depth)
        return;
    server->must_drain = true;
    vbl_wake(server->loop);
}

int vbl_server_wait(vbl_server *server, int timeout_ms)
{
    struct pollfd drained = {.fd = server->drained_fd, .events = POLLIN};
    uint64_t deadline = vbl_deadline_in(timeout_ms);
    while (poll(&drained, 1, vbl_ms_until(deadline)) < 0)
        if (errno != EINTR)
            return vbl_error_errno(vbl_thread_error(), "wait for the server");
    return drained.revents ? 0 : vbl_fail_const(-EAGAIN, "the server has not drained yet");
}

void vbl_server_close(vbl_server *server)
{
    if (server && server->fork_depth == vbl_fork_depth)
        destroy(server);
}
