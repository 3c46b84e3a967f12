/* The end of a stream, confirmed by the program that read it. An acknowledgement says only that the
 * peer's library has the bytes. Once given, a confirmation is repeated on each new path. */
#include "conn/conn.h"

bool vbl_conn_confirm(vbl_conn *conn)
{
    const struct vbl_inbox *inbox = &conn->stream.inbox;
    if (conn->confirmed)
        return true;
    if (conn->released || !(conn->eof_told || (inbox->stream && inbox->ended)))
        return false;
    conn->confirmed = true;
    if (conn->link && (conn->peer_features & VBL_CONFIRMS_EOF)) {
        vbl_link_say(conn->link, VBL_PACKET_NOTE, &(struct vbl_control){.confirmed = true});
        vbl_conn_transmit(conn, true);
    }
    return true;
}

int vbl_confirm_eof(vbl_conn *conn)
{
    /* A peer that has closed waits for nothing. */
    if (vbl_conn_confirm(conn) || conn->stream.inbox.closed)
        return 0;
    return vbl_refuse(-EINVAL, "the end of the peer's stream has not been read (wait for VBL_EOF)");
}

bool vbl_conn_shutdown_is_due(const vbl_conn *conn)
{
    return conn->awaits_shutdown && !conn->released && !conn->closed_told &&
           !vbl_conn_awaits_confirmation(conn) && conn->stream.acked == conn->stream.queue.end;
}
