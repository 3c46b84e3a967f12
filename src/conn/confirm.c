/* The end of a stream, confirmed by the program that read it. An acknowledgement says only that the
 * peer's library has the bytes. Once given, a confirmation is repeated on each new path. */
#include "conn/conn.h"

static bool has_read_eof(const vbl_conn *conn)
{
    return conn->eof_told || (conn->stream.inbox.stream && conn->stream.inbox.ended);
}

/* It names an offset, so a close that crosses the peer's half-close confirms that too, unless there
 * are bytes between the two that the program never saw. */
void vbl_conn_confirm(vbl_conn *conn)
{
    const struct vbl_inbox *inbox = &conn->stream.inbox;
    if (conn->confirmed_eof || conn->released)
        return;
    conn->confirmed_eof = has_read_eof(conn);
    /* The program may not have come to the messages in this batch yet. */
    if (!conn->confirmed_eof && (conn->lent || inbox->state != VBL_INBOX_BETWEEN))
        return;
    conn->confirmed = conn->stream.received - inbox->backlog + 1;
    if (conn->link && (conn->peer_features & VBL_CONFIRMS_EOF)) {
        vbl_link_say(conn->link, VBL_PACKET_NOTE,
                     &(struct vbl_control){.confirmed = conn->confirmed});
        vbl_conn_transmit(conn, true);
    }
}

int vbl_confirm_eof(vbl_conn *conn)
{
    if (has_read_eof(conn))
        vbl_conn_confirm(conn);
    /* A peer that has closed waits for nothing. */
    if (conn->confirmed_eof || conn->stream.inbox.closed)
        return 0;
    return vbl_fail_const(-EINVAL,
                          "the end of the peer's stream has not been read (wait for VBL_EOF)");
}

bool vbl_conn_shutdown_is_due(const vbl_conn *conn)
{
    return conn->awaits_shutdown && !conn->released && !conn->closed_told &&
           !vbl_conn_awaits_confirmation(conn) && conn->stream.acked == conn->stream.queue.end;
}
