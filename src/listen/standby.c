/* Standby links: those on which the listener has sent WELCOME or JOINED. Each waits until the
 * dialler sends USE on it, or hangs up. */
#include "listen/listener.h"

#define MAX_STANDBY 8

static atomic_size_t waiting;

size_t vbl_standby_waiting(void)
{
    return waiting;
}

void vbl_standby_on_link_lost(vbl_conn *conn)
{
    (void)conn;
    waiting++;
}

/* The connection is about to get a link or to end, so it leaves the counts that it is in. */
static void stop_counting(vbl_conn *conn)
{
    vbl_listener *listener = vbl_accepted_of(conn)->listener;
    listener->requested -= conn->status.state == VBL_CONN_REQUESTED;
    listener->accepted -= conn->status.state == VBL_CONN_ACCEPTED;
    if (conn->failover.lost_at)
        waiting--;
}

void vbl_standby_use(vbl_conn *conn, struct vbl_link *link, uint64_t epoch)
{
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    if (accepted->first && accepted->first != link)
        vbl_link_close(accepted->first);
    accepted->first = NULL;
    stop_counting(conn);
    vbl_failover_switch(conn, link, &(struct vbl_control){.epoch = epoch});
}

void vbl_standby_end(vbl_conn *conn, enum vbl_bye reason)
{
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    const struct vbl_error *error = &conn->status.error;
    struct vbl_control bye = {.reason = reason,
                              .text = vbl_span_of(error->code == -ECANCELED ? "" : error->text)};
    stop_counting(conn);
    VBL_EACH (link, struct vbl_link, &accepted->standby, node)
        vbl_link_close(link);
    if (accepted->first)
        conn->framing->refuse(accepted->first, &bye);
    accepted->first = NULL;
}

static void drop(vbl_conn *conn, struct vbl_link *link, const char *text)
{
    if (link != vbl_accepted_of(conn)->first) {
        vbl_link_close(link);
    } else if (conn->status.state == VBL_CONN_ACCEPTED && vbl_conn_can_resume(conn) &&
               link->path->error.code && !link->error.code && !vbl_link_peer_has_gone(link)) {
        /* The dialler may have chosen a path already, and will then resume. */
        struct vbl_error cause = link->path->error;
        vbl_accepted_of(conn)->first = NULL;
        vbl_link_close(link);
        vbl_failover_wait(conn, &cause);
    } else {
        vbl_handshake_failed(conn->loop, conn, text);
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ECONNRESET, "%s", text);
    }
}

static bool may_use(const vbl_conn *conn, const struct vbl_link *link,
                    const struct vbl_control *use)
{
    return conn->status.state != VBL_CONN_REQUESTED && use->epoch > conn->links.epoch &&
           (conn->settings.options.paths & link->path->info.kind) &&
           !(conn->links.active && vbl_conn_has_no_replay(conn));
}

static void on_use(vbl_conn *conn, struct vbl_link *link, const struct vbl_control *use)
{
    vbl_diag_take_reasons(conn, use);
    vbl_confirm_take(conn, use);
    vbl_standby_use(conn, link, use->epoch);
    vbl_links_retire_superseded(conn);
    if (vbl_stream_expect(&conn->stream, use->offset))
        vbl_rx_fail(conn, -EPROTO);
}

static void on_ready(struct vbl_link *link)
{
    struct vbl_accepted *accepted = CONTAINER_OF(link->owner, struct vbl_accepted, owner);
    vbl_conn *conn = &accepted->conn;
    struct vbl_control control;
    char text[VBL_TEXT_MAX];
    int type = vbl_link_read_control(link, &control);
    if (type == VBL_PACKET_USE && link != accepted->first &&
        !vbl_proof_verify(conn->params.secret, &link->challenge, VBL_PACKET_USE, control.proof)) {
        vbl_pending_refuse(link, VBL_BYE_BAD_PROOF, VBL_BAD_PROOF);
    } else if (type == VBL_PACKET_USE && control.rail && link != accepted->first) {
        if (control.epoch != conn->links.epoch || !vbl_rails_add(conn, link, control.rail))
            vbl_link_close(link);
    } else if (type == VBL_PACKET_USE && may_use(conn, link, &control)) {
        on_use(conn, link, &control);
    } else if (type == VBL_PACKET_BYE) {
        vbl_span_text(control.text, text, sizeof text);
        vbl_error_set(&link->error, -ECONNRESET, "the dialler gave up: %s", text);
        drop(conn, link, link->error.text);
    } else if (type) {
        drop(conn, link, type < 0 ? vbl_link_error(link)->text : "the dialler broke the protocol");
    }
}

void vbl_standby_add(vbl_conn *conn, struct vbl_link *link)
{
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    size_t count = 0;
    VBL_EACH (each, struct vbl_link, &accepted->standby, node)
        count++;
    if (count == MAX_STANDBY)
        vbl_link_close(VBL_FIRST(struct vbl_link, &accepted->standby, node));
    accepted->owner.on_ready = on_ready;
    vbl_link_set_state(link, VBL_LINK_STANDBY, &accepted->owner);
    if (link != accepted->first)
        vbl_list_add(&accepted->standby, &link->node);
}
