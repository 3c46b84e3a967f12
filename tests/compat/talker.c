/* talker listen|dial ADDRESS [KEY_FILE]: one end of the conversation that is recorded here. The
 * dialler sends messages and the listener echoes them. Both print what they get. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

static const size_t sizes[] = {0, 1, 64, 255, 5000, 70000, 3};

static void must(int result)
{
    if (result >= 0)
        return;
    fprintf(stderr, "%s\n", vbl_last_error());
    exit(1);
}

static const void *message_of(size_t size)
{
    static unsigned char bytes[70000];
    must(size <= sizeof bytes ? 0 : vbl_fail(-1, "a message of %zu bytes", size));
    for (size_t i = 0; i < size; i++)
        bytes[i] = (unsigned char)((size + i) % 251);
    return bytes;
}

static void show_greeting(const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    must(vbl_conn_info(event->conn, &info));
    printf("%s says %.*s, up to %zu\n", info.peer_node, (int)event->size, (const char *)event->data,
           info.max_message);
}

static void talk(const struct vbl_event *event, bool dials)
{
    vbl_conn *conn = event->conn;
    if (event->type == VBL_REQUEST) {
        show_greeting(event);
        must(vbl_accept(conn, "welcome", 7));
    } else if (event->type == VBL_CONNECTED && dials) {
        show_greeting(event);
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
            must(vbl_send(conn, message_of(sizes[i]), sizes[i], i % 3 ? VBL_MORE : 0));
        must(vbl_shutdown(conn));
    } else if (event->type == VBL_MESSAGE) {
        bool right = !event->size || !memcmp(event->data, message_of(event->size), event->size);
        printf("%zu %s\n", event->size, right ? "right" : "wrong");
        must(dials ? 0 : vbl_send(conn, event->data, event->size, 0));
    } else if (event->type == VBL_EOF) {
        puts("end");
        if (dials)
            vbl_close(conn);
        else
            must(vbl_shutdown(conn));
    }
}

int main(int argc, char **argv)
{
    vbl_loop *loop = NULL;
    must(argc > 2 ? vbl_loop_open(&loop, NULL) : vbl_fail(-1, "usage: talker listen|dial ADDRESS"));
    bool dials = !strcmp(argv[1], "dial");
    struct vbl_options options = VBL_INIT(options, .key_file = argv[3], .timeout_ms = 60000);
    if (dials) {
        vbl_conn *conn;
        options.node = "dialler";
        options.peer_node = "listener";
        options.data = "hello";
        options.data_size = 5;
        options.max_message = 100000;
        must(vbl_dial(loop, argv[2], &options, &conn));
    } else {
        vbl_listener *listener;
        struct vbl_listener_info info = VBL_INIT(info);
        options.node = "listener";
        options.max_message = 90000;
        must(vbl_listen(loop, argv[2], &options, &listener));
        must(vbl_listener_info(listener, &info));
        printf("%d\n", info.port);
        fflush(stdout);
    }
    struct vbl_event event = {0};
    while (vbl_wait(loop, &event, 1, -1) == 1 && event.type != VBL_CLOSED)
        talk(&event, dials);
    printf("closed %d\n", event.status);
    vbl_loop_close(loop);
    return 0;
}
