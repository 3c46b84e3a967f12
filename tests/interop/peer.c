#include "peer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

vbl_conn *conn;
vbl_loop *loop;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(1);
}

void must(ssize_t result)
{
    if (result < 0)
        die("%s", vbl_last_error());
}

struct vbl_event next_event(void)
{
    struct vbl_event event;
    must(vbl_wait(loop, &event, 1, -1));
    if (event.status < 0) {
        struct vbl_conn_info info = VBL_INIT(info);
        must(vbl_conn_info(event.conn, &info));
        die("event %d has status %d: %s", event.type, event.status, info.error);
    }
    return event;
}

struct vbl_event await(enum vbl_event_type type)
{
    struct vbl_event event = next_event();
    if (event.type != type)
        die("got event %d, not %d", event.type, type);
    return event;
}

void meet(bool listening, const char *address, struct vbl_options options)
{
    options.timeout_ms = 60000;
    must(vbl_loop_open(&loop, NULL));
    if (listening) {
        vbl_listener *listener;
        struct vbl_listener_info info = VBL_INIT(info);
        must(vbl_listen(loop, address, &options, &listener));
        must(vbl_listener_info(listener, &info));
        fprintf(stderr, "listening on %s\n", info.address);
        conn = await(VBL_REQUEST).conn;
        must(vbl_accept(conn, NULL, 0));
        vbl_listener_close(listener);
    } else {
        must(vbl_dial(loop, address, &options, &conn));
    }
    await(VBL_CONNECTED);
}

void leave(void)
{
    vbl_close(conn);
    vbl_loop_close(loop);
}
