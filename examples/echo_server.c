/* An echo server for any number of clients, on every path at once.
 *
 *     echo_server :7471 &
 *     verbline ping localhost:7471
 */
#include <errno.h>
#include <stdio.h>
#include <verbline/verbline.h>

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

static void serve(struct vbl_event *event)
{
    int error;
    switch (event->type) {
    case VBL_REQUEST:
        vbl_accept(event->conn, NULL, 0);
        break;
    case VBL_MESSAGE:
        /* VBL_MORE: the echoes of one wait leave together. */
        error = vbl_send(event->conn, event->data, event->size, VBL_MORE);
        /* This client is not reading. Put its message back, which slows it and nobody else. */
        if (error == -EAGAIN)
            error = vbl_pause(event->conn, event);
        if (error < 0 && error != -EPIPE)
            vbl_abort(event->conn);
        break;
    case VBL_WRITABLE:
        vbl_unpause(event->conn);
        break;
    case VBL_EOF:
        vbl_shutdown(event->conn);
        break;
    case VBL_CLOSED:
        vbl_close(event->conn);
        break;
    default:
        break;
    }
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return fail("usage: echo_server ADDRESS");
    vbl_loop *loop;
    vbl_listener *listener;
    if (vbl_loop_open(&loop, NULL) < 0 || vbl_listen(loop, argv[1], NULL, &listener) < 0)
        return fail(vbl_last_error());
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(listener, &info);
    fprintf(stderr, "listening on %s\n", info.address);

    struct vbl_event events[64];
    int count;
    while ((count = vbl_wait(loop, events, 64, -1)) >= 0)
        for (int i = 0; i < count; i++)
            serve(&events[i]);
    return fail(vbl_last_error());
}
