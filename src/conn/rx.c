/* The calls with which a user steers receiving. */
#include "conn/conn.h"

ssize_t vbl_read(vbl_conn *conn, void *buffer, size_t size)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (!inbox->stream)
        return vbl_fail_const(-EINVAL, "vbl_read needs an open connection with the stream option");
    size_t got = size;
    int code = vbl_inbox_read(inbox, buffer, &got);
    if (code)
        vbl_conn_garbled(conn, code);
    if (got) {
        /* Nothing is lent in this mode, so the peer can have its credit now. */
        vbl_inbox_release(inbox);
        vbl_stream_open_window(&conn->stream);
        if (vbl_stream_ack_is_due(&conn->stream))
            vbl_conn_transmit(conn, false);
        vbl_schedule(conn->loop, &conn->turn);
    }
    if (got || !size || inbox->ended || inbox->closed)
        return (ssize_t)got;
    if (conn->state == VBL_CONN_ENDED)
        return VBL_FAIL(conn->error.code, "%s", conn->error.text);
    return vbl_fail_const(-EAGAIN, "there is nothing to read (wait for VBL_READABLE)");
}

int vbl_receive_into(vbl_conn *conn, void *buffer, size_t skip)
{
    if (conn->stream.inbox.state != VBL_INBOX_LARGE || !conn->large_told)
        return vbl_fail_const(-EINVAL,
                              "no message is waiting for a buffer: call it after VBL_LARGE");
    if (!buffer || skip > VBL_HEAD_SIZE)
        return VBL_FAIL(-EINVAL, "it takes a buffer, and skips at most %d bytes", VBL_HEAD_SIZE);
    conn->large_told = false;
    vbl_inbox_use_buffer(&conn->stream.inbox, buffer, skip);
    vbl_schedule(conn->loop, &conn->turn);
    return 0;
}

int vbl_pause(vbl_conn *conn, struct vbl_event *from)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    const struct vbl_batch *batch = &conn->loop->batch;
    size_t index = ((uintptr_t)from - (uintptr_t)batch->events) / sizeof *from;
    if (from && (index >= (size_t)batch->count || from->conn != conn))
        return vbl_fail_const(-EINVAL,
                              "the event is not this connection's in the array that the last "
                              "vbl_wait filled");
    if (conn->released)
        return 0;
    if (from && vbl_inbox_put_back(inbox, from, (size_t)batch->count - index))
        return VBL_NO_MEMORY();
    if (from && from->type == VBL_LARGE && conn->large_told) {
        conn->large_told = false;
        from->type = VBL_NONE;
    }
    inbox->paused = true;
    vbl_budget_pause(conn);
    return 0;
}

void vbl_unpause(vbl_conn *conn)
{
    if (!conn->stream.inbox.paused)
        return;
    conn->stream.inbox.paused = false;
    vbl_budget_unpause(conn);
    vbl_schedule(conn->loop, &conn->turn);
}
