/* Greets each client and closes, without waiting for the end of its stream. */
#include <stdio.h>
#include <verbline/verbline.h>

int main(void)
{
    vbl_loop *loop;
    vbl_listener *listener;
    struct vbl_listener_info info = VBL_INIT(info);
    if (vbl_loop_open(&loop, NULL) || vbl_listen(loop, "tcp://127.0.0.1:0", NULL, &listener) ||
        vbl_listener_info(listener, &info) ||
        fprintf(stderr, "listening on %s\n", info.address) < 0)
        return 1;
    for (struct vbl_event event; vbl_wait(loop, &event, 1, -1) > 0;) {
        if (event.type == VBL_REQUEST)
            vbl_accept(event.conn, NULL, 0);
        if (event.type == VBL_CONNECTED)
            vbl_send(event.conn, "ok\n", 3, 0);
        if (event.type == VBL_CONNECTED || event.type == VBL_CLOSED)
            vbl_close(event.conn);
    }
    return 1;
}
