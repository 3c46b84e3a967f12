/* The end of a stream, confirmed by the program that read it. An acknowledgement says only that the
 * peer's library has the bytes. Once given, a confirmation is repeated on each new path. */
#include "conn/conn.h"

static bool has_read_eof(const vbl_conn *conn)
{
    return conn->events.eof_raised || (conn->stream.inbox.byte_mode && conn->stream.inbox.ended);
}

/* It names an offset, so a close that crosses the peer's half-close confirms that too, unless there
 * are bytes between the two that the program never saw. */
void vbl_confirm_seen(vbl_conn *conn)
{
    const struct vbl_inbox *inbox = &conn->stream.inbox;
    if (conn->confirm.eof || conn->status.disowned)
        return;
    conn->confirm.eof = has_read_eof(conn);
    /* The program may not have come to the messages in this batch yet. */
    if (!conn->confirm.eof &&
        (vbl_conn_has_lent(conn) || vbl_inbox_holds(inbox) || inbox->state != VBL_INBOX_BETWEEN))
        return;
    conn->confirm.ours = conn->stream.received - inbox->backlog + 1;
    if (conn->links.active && (conn->params.peer_features & VBL_CONFIRMS_EOF)) {
        vbl_link_queue(conn->links.active, VBL_PACKET_NOTE,
                       &(struct vbl_control){.confirmed = conn->confirm.ours});
        vbl_tx_transmit(conn, true);
    }
}

int vbl_confirm_eof(vbl_conn *conn)
{
    VBL_ENTER(conn->loop);
    if (has_read_eof(conn))
        vbl_confirm_seen(conn);
    /* A peer that has closed waits for nothing. */
    if (conn->confirm.eof || conn->stream.inbox.closed)
        return 0;
    return vbl_fail_const(-EINVAL,
                          "the end of the peer's stream has not been read (wait for VBL_EOF)");
}

void vbl_confirm_take(vbl_conn *conn, const struct vbl_control *control)
{
    conn->confirm.theirs = VBL_MAX(conn->confirm.theirs, control->confirmed);
}
