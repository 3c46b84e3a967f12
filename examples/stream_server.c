/* A byte-stream server: sends back what it reads, in capitals. vbl_read and vbl_write behave as on
 * a non-blocking socket, so a write can be short.
 *
 *     stream_server :7471 &
 *     echo hello | verbline connect localhost:7471
 *
 * On tcp+raw://:7471 its clients are plain TCP programs, such as nc.
 */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbline/verbline.h>

/* The bytes from `written` to `size` wait for room. */
struct client {
    size_t written, size;
    char buffer[64 << 10];
};

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

/* Reads no more until the buffer has left, which slows a client that does not read. */
static void write_rest(vbl_conn *conn, struct client *client)
{
    ssize_t size =
        vbl_write(conn, client->buffer + client->written, client->size - client->written, 0);
    if (size < 0 && size != -EAGAIN) {
        vbl_abort(conn);
        return;
    }
    client->written += size > 0 ? (size_t)size : 0;
    if (client->written < client->size)
        vbl_pause(conn, NULL); /* VBL_WRITABLE follows */
    else
        vbl_unpause(conn);
}

static void read_more(vbl_conn *conn, struct client *client)
{
    ssize_t size = vbl_read(conn, client->buffer, sizeof client->buffer);
    if (size <= 0) /* VBL_EOF or VBL_CLOSED tells of an end */
        return;
    for (ssize_t i = 0; i < size; i++)
        client->buffer[i] = (char)toupper((unsigned char)client->buffer[i]);
    client->written = 0;
    client->size = (size_t)size;
    write_rest(conn, client);
}

static void serve(const struct vbl_event *event)
{
    struct client *client = event->user;
    switch (event->type) {
    case VBL_REQUEST:
        client = calloc(1, sizeof *client);
        if (client && vbl_accept(event->conn, NULL, 0) == 0) {
            vbl_set_user(event->conn, client);
        } else {
            free(client);
            vbl_abort(event->conn);
        }
        break;
    case VBL_READABLE:
        if (client->written == client->size)
            read_more(event->conn, client);
        break;
    case VBL_WRITABLE:
        write_rest(event->conn, client);
        break;
    case VBL_EOF:
        vbl_shutdown(event->conn);
        break;
    case VBL_CLOSED:
        vbl_close(event->conn);
        free(client);
        break;
    default:
        break;
    }
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return fail("usage: stream_server ADDRESS");
    vbl_loop *loop;
    vbl_listener *listener;
    struct vbl_options options = VBL_INIT(options, .stream = true);
    if (vbl_loop_open(&loop, NULL) < 0 || vbl_listen(loop, argv[1], &options, &listener) < 0)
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
