/* A connection that a listener makes: the request, and the program's answer to it. */
#include "base/units.h"
#include "listen/listener.h"

static struct vbl_list *bucket(struct vbl_loop *loop, uint64_t id)
{
    return &vbl_conn_loop_of(loop)->by_id[id % VBL_ID_BUCKETS];
}

vbl_conn *vbl_accepted_find(struct vbl_loop *loop, struct vbl_conn_ref ref)
{
    VBL_EACH (accepted, struct vbl_accepted, bucket(loop, ref.id), id_node)
        if (accepted->conn.params.id == ref.id && ref.loop == loop->id)
            return &accepted->conn;
    return NULL;
}

static void on_deadline(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, status.deadline);
    conn->counters.handshake_errors++;
    vbl_conn_end(conn, VBL_BYE_TIMED_OUT, -ETIMEDOUT,
                 conn->status.state == VBL_CONN_REQUESTED ? "the request was not answered within %s"
                                                          : "the dialler chose no path within %s",
                 vbl_time_text(conn->settings.options.timeout_ms).text);
}

static void start_deadline(vbl_conn *conn)
{
    vbl_conn_set_deadline(conn, vbl_clock() + vbl_ms(conn->settings.options.timeout_ms),
                          on_deadline);
}

static void on_end(vbl_conn *conn, enum vbl_bye reason)
{
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    vbl_list_remove(&accepted->id_node);
    vbl_standby_end(conn, reason);
    vbl_listener_put(accepted->listener);
    accepted->listener = NULL;
}

vbl_conn *vbl_accepted_new(vbl_listener *listener, struct vbl_link *link, struct vbl_span data)
{
    static const struct vbl_role role = {.on_link_lost = vbl_standby_on_link_lost,
                                         .on_end = on_end};
    vbl_conn *conn = vbl_conn_new(listener->loop, &listener->settings, listener->framing, &role,
                                  sizeof(struct vbl_accepted));
    if (!conn)
        return NULL;
    if (!vbl_events_keep_data(conn, data) ||
        vbl_hello_draw_secret(conn, link, &listener->last_id)) {
        vbl_conn_free(conn);
        return NULL;
    }
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    accepted->listener = listener;
    accepted->first = link;
    vbl_list_init(&accepted->standby);
    listener->conns++;
    listener->requested++;
    vbl_diag_set_link(conn, link);
    start_deadline(conn);
    vbl_conn_log(conn, VBL_LOG_DEBUG, "request from %s over %s%s", conn->diag.path.remote,
                 conn->diag.path.name,
                 link->tls     ? ", encrypted"
                 : link->keyed ? ", keyed"
                               : "");
    vbl_standby_add(conn, link);
    return conn;
}

int vbl_accepted_check_answer(const vbl_conn *conn, enum vbl_data_use use, const void *data,
                              size_t size)
{
    if (conn->status.state == VBL_CONN_REQUESTED)
        return vbl_check_data(&conn->settings, use, data, size);
    if (vbl_conn_has_ended(conn) && !conn->status.disowned && !conn->links.count)
        return VBL_FAIL(-EPIPE, "the request has ended: %s", conn->status.error.text);
    return VBL_FAIL(-EINVAL, "the connection is not waiting for an answer");
}

void vbl_accepted_start(vbl_conn *conn, struct vbl_span data)
{
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    vbl_conn_set_state(conn, VBL_CONN_ACCEPTED);
    vbl_tx_set_state(conn, VBL_TX_OPEN);
    accepted->listener->accepted++;
    vbl_list_add(bucket(conn->loop, conn->params.id), &accepted->id_node);
    start_deadline(conn);
    if (accepted->first)
        conn->framing->accept(conn, accepted->first, data);
}

int vbl_accept(vbl_conn *conn, const void *data, size_t size)
{
    VBL_ENTER(conn->loop);
    int code = vbl_accepted_check_answer(conn, VBL_DATA_ACCEPT, data, size);
    if (code)
        return code;
    vbl_accepted_of(conn)->listener->requested--;
    if (conn->framing->welcome)
        conn->framing->welcome(conn, conn->loop, (struct vbl_span){data, size});
    vbl_accepted_start(conn, (struct vbl_span){data, size});
    return 0;
}

int vbl_reject(vbl_conn *conn, const void *data, size_t size)
{
    VBL_ENTER(conn->loop);
    int code = vbl_accepted_check_answer(conn, VBL_DATA_REJECT, data, size);
    if (code)
        return code;
    struct vbl_control bye = {.reason = VBL_BYE_REJECTED,
                              .text = vbl_span_of("the connection was rejected"),
                              .data = {data, size}};
    conn->framing->refuse(vbl_accepted_of(conn)->first, &bye);
    vbl_accepted_of(conn)->first = NULL;
    vbl_conn_end(conn, VBL_BYE_REJECTED, -ECANCELED, "the connection was rejected here");
    vbl_abort(conn);
    return 0;
}
