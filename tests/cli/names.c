/* names ADDRESS COUNT PREFIX: holds COUNT connections open, as the nodes PREFIX0, PREFIX1 and so
 * on. It prints `up` once each has had a message echoed. */
#include <stdio.h>
#include <stdlib.h>
#include <verbline/verbline.h>

static void must(int result)
{
    if (result >= 0)
        return;
    fprintf(stderr, "%s\n", vbl_last_error());
    exit(1);
}

static void await_echo(vbl_loop *loop)
{
    struct vbl_event event;
    do {
        must(vbl_wait(loop, &event, 1, -1));
        must(event.type == VBL_CLOSED ? vbl_fail(-1, "ended with %d", event.status) : 0);
    } while (event.type != VBL_MESSAGE);
}

int main(int argc, char **argv)
{
    vbl_loop *loop = NULL;
    must(argc == 4 ? vbl_loop_open(&loop, NULL)
                   : vbl_fail(-1, "usage: names ADDRESS COUNT PREFIX"));
    for (long i = 0; i < strtol(argv[2], NULL, 10); i++) {
        char node[VBL_NODE_MAX + 1];
        snprintf(node, sizeof node, "%s%ld", argv[3], i);
        struct vbl_options options = VBL_INIT(options, .node = node);
        vbl_conn *conn;
        must(vbl_dial(loop, argv[1], &options, &conn));
        must(vbl_send(conn, "hello", 5, 0));
        await_echo(loop);
    }
    fputs("up\n", stderr);
    await_echo(loop);
    return 1;
}
