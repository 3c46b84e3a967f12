/* The one way by which a connection becomes ENDED, whatever the cause. */
#include <stdarg.h>
#include <stdio.h>

#include "conn/framing.h"

static void end(vbl_conn *conn, enum vbl_bye reason)
{
    int status = conn->status.error.code ? conn->status.error.code : -EPIPE;
    conn->role->on_end(conn, reason);
    vbl_conn_set_state(conn, VBL_CONN_ENDED);
    if (conn->tx.state <= VBL_TX_OPEN)
        vbl_tx_set_state(conn, VBL_TX_STOPPED);
    if (conn->links.active && conn->framing->finish)
        conn->framing->finish(conn, reason);
    if (conn->links.active)
        vbl_links_retire_active(conn);
    vbl_links_retire_superseded(conn);
    vbl_sendq_drop(&conn->stream.queue, conn->stream.acked, status);
    if (conn->rma)
        vbl_rma_end(conn->rma, status);
    /* A message that followed an unfilled hole has gone with it. */
    if (conn->stream.inbox.state == VBL_INBOX_BETWEEN)
        vbl_budget_leave(conn);
    vbl_conn_schedule(conn);
}

void vbl_conn_end(vbl_conn *conn, enum vbl_bye reason, int code, const char *format, ...)
{
    if (vbl_conn_has_ended(conn))
        return;
    struct vbl_error error = {.code = code};
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error.text, sizeof error.text, format, arguments);
    va_end(arguments);
    vbl_conn_set_error(conn, &error, false);
    end(conn, reason);
}

void vbl_conn_end_finally(vbl_conn *conn, enum vbl_bye reason, const struct vbl_error *error)
{
    vbl_conn_set_error(conn, error, true);
    if (!vbl_conn_has_ended(conn))
        end(conn, reason);
}
