/* Which path a connection has, why it has no better one, and what it has carried. */
#include "conn/conn.h"

void vbl_diag_set_path(vbl_conn *conn, const struct vbl_path *path)
{
    /* A path within the host keeps the IP address that led to it, since its name tells nothing. */
    if (vbl_transport_of(path->info.kind)->same_host && *conn->diag.path.remote) {
        conn->diag.path.kind = path->info.kind;
        conn->diag.path.name = path->info.name;
    } else {
        conn->diag.path = path->info;
    }
    vbl_ps_write_all(conn);
}

void vbl_diag_set_link(vbl_conn *conn, const struct vbl_link *link)
{
    vbl_diag_set_path(conn, link->path);
    conn->diag.encrypted = link->tls != NULL;
}

static void log_reason(vbl_conn *conn, unsigned rank)
{
    if (conn->links.active && rank < vbl_rank(conn->diag.path.kind) && !conn->settings.transport)
        vbl_conn_log(conn, VBL_LOG_INFO, "passed over %s: %s", vbl_path_name(vbl_kind_at(rank)),
                     conn->diag.why_not[rank]);
}

void vbl_diag_log_path(vbl_conn *conn)
{
    vbl_conn_log(conn, VBL_LOG_INFO, "connected to %s via %s", conn->diag.path.remote,
                 vbl_path_name(conn->diag.path.kind));
    for (unsigned rank = 0; rank < VBL_COUNT(conn->diag.why_not); rank++)
        log_reason(conn, rank);
}

bool vbl_diag_set_reason(vbl_conn *conn, enum vbl_path_kind kind, const char *text)
{
    unsigned rank = vbl_rank(kind);
    if (rank >= VBL_COUNT(conn->diag.why_not) || !*text || !strcmp(text, conn->diag.why_not[rank]))
        return false;
    vbl_print(conn->diag.why_not[rank], VBL_TEXT_MAX, "%s", text);
    vbl_ps_write_all(conn);
    log_reason(conn, rank);
    return true;
}

void vbl_diag_take_reasons(vbl_conn *conn, const struct vbl_control *control)
{
    for (unsigned rank = 0; rank < VBL_COUNT(conn->diag.why_not); rank++) {
        char text[VBL_TEXT_MAX];
        vbl_span_text(control->why_not[VBL_KIND_INDEX(vbl_kind_at(rank))], text, sizeof text);
        vbl_diag_set_reason(conn, vbl_kind_at(rank), text);
    }
}

void vbl_diag_give_reasons(const vbl_conn *conn, enum vbl_path_kind kind,
                           struct vbl_control *control)
{
    for (unsigned rank = 0; rank < VBL_COUNT(conn->diag.why_not) && rank < vbl_rank(kind); rank++)
        control->why_not[VBL_KIND_INDEX(vbl_kind_at(rank))] = vbl_span_of(conn->diag.why_not[rank]);
}

void vbl_conn_add_traffic(const vbl_conn *conn, struct vbl_counters *sum)
{
    sum->messages_sent += conn->counters.messages_sent;
    sum->bytes_sent += conn->counters.bytes_sent;
    sum->messages_received += conn->stream.inbox.messages;
    sum->bytes_received += conn->stream.inbox.bytes;
    sum->doorbells +=
        conn->counters.doorbells + (conn->links.active ? conn->links.active->path->doorbells : 0);
    sum->transfers += conn->counters.transfers;
    sum->direct_bytes += conn->counters.direct_bytes;
    sum->rails_lost += conn->counters.rails_lost;
    sum->rail_bytes += conn->counters.rail_bytes;
    sum->lent_bytes += conn->counters.lent_bytes;
    if (conn->rma) {
        VBL_EACH_RAIL(rail, conn->rma, 1)
        {
            sum->doorbells += rail->link->path->doorbells;
            sum->extra_rails++;
        }
    }
    sum->credit_stalls += conn->counters.credit_stalls;
    sum->handshake_errors += conn->counters.handshake_errors;
}

void vbl_handshake_failed(struct vbl_loop *loop, vbl_conn *conn, const char *text)
{
    (conn ? &conn->counters : &loop->counters)->handshake_errors++;
    if (conn)
        vbl_conn_log(conn, VBL_LOG_INFO, "handshake failed: %s", text);
    else
        vbl_log(loop, VBL_LOG_WARNING, "handshake failed: %s", text);
}
