/* A user's program, in both C11 and C++17: sends its argument from one connection to another, and
 * prints the library's version, the path and what arrived. */
#include <verbline/verbline.h>

#include <stdio.h>
#include <string.h>

static int failed(void)
{
    fprintf(stderr, "%s\n", vbl_last_error());
    return 1;
}

int main(int argc, char **argv)
{
#ifdef __cplusplus
    struct vbl_listener_info bound = {};
    struct vbl_conn_info info = {};
    bound.size = sizeof bound;
    info.size = sizeof info;
#else
    struct vbl_listener_info bound = VBL_INIT(bound, );
    struct vbl_conn_info info = VBL_INIT(info, );
#endif
    vbl_loop *loop;
    vbl_listener *listener;
    vbl_conn *conn;
    if (argc != 2 || vbl_loop_open(&loop, NULL) ||
        vbl_listen(loop, "127.0.0.1:0", NULL, &listener) || vbl_listener_info(listener, &bound) ||
        vbl_dial(loop, bound.address, NULL, &conn))
        return failed();

    /* The first path may be TCP, if shared memory is slow to come up. */
    struct vbl_event event;
    while (vbl_wait(loop, &event, 1, 10000) == 1 && !vbl_conn_info(event.conn, &info)) {
        if (event.type == VBL_REQUEST && vbl_accept(event.conn, NULL, 0))
            break;
        if (event.conn == conn && info.path == VBL_SHM &&
            (event.type == VBL_CONNECTED || event.type == VBL_PATH) &&
            vbl_send(conn, argv[1], strlen(argv[1]), 0))
            break;
        if (event.type == VBL_MESSAGE) {
            printf("%s %s %.*s\n", vbl_version(), vbl_path_name(info.path), (int)event.size,
                   (const char *)event.data);
            vbl_loop_close(loop);
            return 0;
        }
    }
    return failed();
}
