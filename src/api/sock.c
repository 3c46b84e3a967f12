/* The blocking layer has one connection, which is paused unless the user waits for a message. */
#include <stdlib.h>

#include "common/sized.h"
#include "conn/conn.h"

struct vbl_sock {
    vbl_loop *loop;
    vbl_conn *conn;
    bool ended, closed;
    struct vbl_event event; /* Once it is closed, this stays the VBL_CLOSED. */
};

static uint64_t deadline_in(int timeout_ms)
{
    return timeout_ms < 0 ? VBL_NEVER : vbl_clock() + vbl_ms(timeout_ms);
}

/* In a forked child, anything that it did would be done to the parent's connection. */
static bool is_inherited(const vbl_sock *sock)
{
    return sock->loop->fork_depth != vbl_fork_depth &&
           vbl_fail_const(-ECHILD,
                          "the connection belongs to the parent process (dial after the fork)");
}

/* Waits for one event. Returns false if the deadline comes first. */
static bool next_event(vbl_sock *sock, uint64_t deadline)
{
    int timeout_ms = -1;
    if (deadline != VBL_NEVER) {
        uint64_t now = vbl_clock();
        timeout_ms = (int)((deadline - VBL_MIN(now, deadline) + VBL_MS - 1) / VBL_MS);
    }
    if (!vbl_wait(sock->loop, &sock->event, 1, timeout_ms))
        return false;
    /* The program may not call again, and the peer may be waiting to close. */
    vbl_acknowledge(sock->conn);
    sock->ended |= sock->event.type == VBL_EOF;
    sock->closed |= sock->event.type == VBL_CLOSED;
    return true;
}

static int outcome(const vbl_sock *sock)
{
    return sock->event.status ? VBL_FAIL(sock->event.status, "%s", sock->conn->status.error.text)
                              : 0;
}

static int finish(vbl_sock *sock, int code)
{
    vbl_loop_close(sock->loop);
    free(sock);
    return code;
}

static int connect_to(vbl_sock *sock, const char *address, const struct vbl_options *options)
{
    VBL_ENTER(sock->loop);
    int code = vbl_dial(sock->loop, address, options, &sock->conn);
    if (code)
        return code;
    /* This layer has one way to receive. */
    sock->conn->stream.inbox.byte_mode = false;
    while (!sock->closed && sock->event.type != VBL_CONNECTED)
        next_event(sock, VBL_NEVER);
    return outcome(sock);
}

int vbl_sock_dial(vbl_sock **sock, const char *address, const struct vbl_options *options)
{
    struct vbl_options given;
    if (vbl_sized_in(&given, sizeof given, options))
        return -EINVAL;
    vbl_sock *made = calloc(1, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    struct vbl_loop_options helped = VBL_INIT(helped, .flags = given.no_helper ? 0 : VBL_HELPER);
    int code = vbl_loop_open(&made->loop, &helped);
    if (code || (code = connect_to(made, address, options)) || made->closed)
        return finish(made, code);
    *sock = made;
    return 0;
}

static int send_when_there_is_room(vbl_sock *sock, const void *data, size_t size, uint64_t deadline)
{
    /* It may be the message that we lent, which the next wait takes back. */
    void *copy = NULL;
    if (vbl_conn_has_lent(sock->conn) && size) {
        if (!(copy = malloc(size)))
            return VBL_NO_MEMORY();
        data = memcpy(copy, data, size);
    }
    int code = -EAGAIN;
    while (code == -EAGAIN && next_event(sock, deadline))
        code = vbl_send(sock->conn, data, size, 0);
    free(copy);
    return code == -EAGAIN ? vbl_fail_const(-ETIMEDOUT, "the peer took no more in time") : code;
}

int vbl_sock_send(vbl_sock *sock, const void *data, size_t size, int timeout_ms)
{
    VBL_ENTER(sock->loop);
    if (is_inherited(sock))
        return -ECHILD;
    uint64_t deadline = deadline_in(timeout_ms);
    vbl_conn *conn = sock->conn;
    vbl_pause(conn, NULL);
    const char *last_error = vbl_last_error();
    int code = vbl_send(conn, data, size, 0);
    if (code == -EAGAIN && !(code = send_when_there_is_room(sock, data, size, deadline)))
        vbl_fail_const(0, last_error);
    if (code)
        return code;
    bool waited = vbl_conn_has_unsent(conn);
    vbl_tx_want_flush(conn, waited);
    while (conn->tx.wants_flush && next_event(sock, deadline))
        ;
    vbl_tx_want_flush(conn, false);
    if (waited && conn->status.error.code && vbl_queued(conn))
        return VBL_FAIL(-EPIPE, "the connection has ended: %s", conn->status.error.text);
    return 0;
}

int vbl_sock_recv(vbl_sock *sock, const void **data, size_t *size, int timeout_ms)
{
    VBL_ENTER(sock->loop);
    if (is_inherited(sock))
        return -ECHILD;
    uint64_t deadline = deadline_in(timeout_ms);
    vbl_unpause(sock->conn);
    while (!sock->ended && !sock->closed) {
        if (!next_event(sock, deadline))
            return vbl_fail_const(-ETIMEDOUT, "no message came in time");
        if (sock->event.type == VBL_MESSAGE) {
            *data = sock->event.data;
            *size = sock->event.size;
            return 1;
        }
    }
    return sock->ended ? 0 : outcome(sock);
}

vbl_conn *vbl_sock_conn(vbl_sock *sock)
{
    return sock->conn;
}

int vbl_sock_close(vbl_sock *sock)
{
    if (!sock)
        return 0;
    if (is_inherited(sock))
        return finish(sock, -ECHILD);
    vbl_helper_stop(sock->loop);
    vbl_close(sock->conn);
    while (!sock->closed)
        next_event(sock, VBL_NEVER);
    return finish(sock, outcome(sock));
}
