/* A connection's row in the table of `verbline ps`. status.c says when it is written. */
#include "base/ps.h"
#include "conn/framing.h"

static enum vbl_ps_state state_of(const vbl_conn *conn)
{
    if (vbl_conn_has_ended(conn))
        return VBL_PS_ENDED;
    if (conn->status.state == VBL_CONN_RESUMING)
        return VBL_PS_RESUMING;
    if (conn->status.state != VBL_CONN_OPEN)
        return VBL_PS_CONNECTING;
    return vbl_conn_is_closing(conn) ? VBL_PS_CLOSING : VBL_PS_OPEN;
}

void vbl_ps_write_figures(const vbl_conn *conn)
{
    const struct vbl_stream *stream = &conn->stream;
    struct vbl_ps_row *row = conn->row;
    if (!row)
        return;
    uint64_t end = stream->queue.end - conn->tx.marks;
    row->state = state_of(conn);
    row->flags =
        (uint8_t)(conn->role->dials * VBL_PS_DIALLED | conn->diag.encrypted * VBL_PS_ENCRYPTED |
                  stream->inbox.paused * VBL_PS_PAUSED |
                  (conn->tx.flow == VBL_OUT_OF_CREDIT) * VBL_PS_NO_CREDIT);
    row->bytes_sent = conn->counters.bytes_sent;
    row->bytes_received = stream->inbox.bytes;
    row->left = VBL_MIN(stream->queue.sent, end);
    row->arrived = stream->received;
    row->acknowledged = stream->acked;
    row->queued = end - VBL_MIN(end, stream->acked);
    row->unread = stream->inbox.backlog;
}

void vbl_ps_write_all(const vbl_conn *conn)
{
    const struct vbl_path_info *path = &conn->diag.path;
    struct vbl_ps_row *row = conn->row;
    if (!row)
        return;
    row->number = conn->status.number;
    row->id = conn->framing->rules.has_hello ? conn->params.id : 0;
    row->opened_at = row->opened_at ? row->opened_at : vbl_clock();
    row->path = conn->links.count ? (uint8_t)path->kind : 0;
    VBL_PS_TEXT(row->local, path->local);
    VBL_PS_TEXT(row->remote, path->remote);
    VBL_PS_TEXT(row->peer_node, conn->params.peer_node);
    for (unsigned rank = 0; rank < VBL_COUNT(row->why_not); rank++)
        VBL_PS_TEXT(row->why_not[rank],
                    !row->path || rank < vbl_rank(path->kind) ? conn->diag.why_not[rank] : "");
    vbl_ps_write_figures(conn);
}
