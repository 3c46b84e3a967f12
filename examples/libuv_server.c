/* An echo server inside libuv, which watches the loop's one descriptor and handles SIGINT.
 *
 *     libuv_server :7471 &
 *     verbline ping localhost:7471
 */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <uv.h>
#include <verbline/verbline.h>

static uv_poll_t poller;
static uv_signal_t interrupt;

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

/* As in echo_server.c. */
static void serve(struct vbl_event *event)
{
    int error = 0;
    if (event->type == VBL_REQUEST)
        error = vbl_accept(event->conn, NULL, 0);
    else if (event->type == VBL_MESSAGE)
        error = vbl_send(event->conn, event->data, event->size, VBL_MORE);
    else if (event->type == VBL_WRITABLE)
        vbl_unpause(event->conn);
    else if (event->type == VBL_EOF)
        error = vbl_shutdown(event->conn);
    else if (event->type == VBL_CLOSED)
        vbl_close(event->conn);
    if (error == -EAGAIN && event->type == VBL_MESSAGE)
        error = vbl_pause(event->conn, event);
    if (error < 0 && error != -EPIPE)
        vbl_abort(event->conn);
}

/* The descriptor stays readable while the loop has work, timers and marked sends included. So one
 * wait that does not block will do, and libuv's other handles get their turn in between. */
static void on_readable(uv_poll_t *handle, int status, int ready)
{
    (void)status, (void)ready;
    struct vbl_event events[64];
    int count = vbl_wait(handle->data, events, 64, 0);
    for (int i = 0; i < count; i++)
        serve(&events[i]);
}

static void on_interrupt(uv_signal_t *handle, int number)
{
    (void)number;
    uv_close((uv_handle_t *)handle, NULL);
    uv_close((uv_handle_t *)&poller, NULL);
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return fail("usage: libuv_server ADDRESS");
    vbl_loop *loop;
    vbl_listener *listener;
    if (vbl_loop_open(&loop, NULL) < 0 || vbl_listen(loop, argv[1], NULL, &listener) < 0 ||
        vbl_loop_fd(loop) < 0)
        return fail(vbl_last_error());

    int error;
    poller.data = loop;
    if ((error = uv_poll_init(uv_default_loop(), &poller, vbl_loop_fd(loop))) ||
        (error = uv_poll_start(&poller, UV_READABLE, on_readable)) ||
        (error = uv_signal_init(uv_default_loop(), &interrupt)) ||
        (error = uv_signal_start(&interrupt, on_interrupt, SIGINT)))
        return fail(uv_strerror(error));
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(listener, &info);
    fprintf(stderr, "listening on %s\n", info.address);

    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    vbl_loop_close(loop); /* not before libuv has let go of the descriptor */
    return uv_loop_close(uv_default_loop()) != 0;
}
