/* The user's answer to a request, and a connection's guests: the links that have been greeted, and
 * wait until the dialler uses them or hangs up. */
#include "base/units.h"
#include "listen/listener.h"

#define MAX_GUESTS 8

static struct vbl_list *bucket(struct vbl_loop *loop, uint64_t id)
{
    return &vbl_hub_of(loop)->by_id[id % VBL_ID_BUCKETS];
}

vbl_conn *vbl_find_conn(struct vbl_loop *loop, struct vbl_conn_ref conn_ref)
{
    VBL_EACH (conn, vbl_conn, bucket(loop, conn_ref.id), id_node) {
        if (conn->id == conn_ref.id && conn_ref.loop == loop->id)
            return conn;
    }
    return NULL;
}

/* ---- Guests ---- */

static void drop_guest(vbl_conn *conn, struct vbl_link *link, const char *text)
{
    if (link != conn->first) {
        vbl_link_close(link);
        return;
    }
    /* The dialler may have chosen a path already, and will then resume. */
    if (conn->state == VBL_CONN_ACCEPTED && vbl_conn_can_resume(conn) && link->path->error.code &&
        !link->error.code && !vbl_link_peer_has_gone(link)) {
        conn->lost = link->path->error;
        conn->first = NULL;
        vbl_link_close(link);
        vbl_conn_await_link(conn);
        return;
    }
    vbl_handshake_failed(conn->loop, conn, text);
    vbl_conn_end(conn, VBL_BYE_ABORTED, -ECONNRESET, "%s", text);
}

static bool may_use(const vbl_conn *conn, const struct vbl_link *link,
                    const struct vbl_control *use)
{
    /* What went over shared memory is in no log. */
    return conn->state != VBL_CONN_REQUESTED && use->epoch > conn->epoch &&
           (conn->settings.options.paths & link->path->info.kind) &&
           (!conn->link || conn->info.kind != VBL_SHM);
}

static void use_guest(vbl_conn *conn, struct vbl_link *link, const struct vbl_control *use)
{
    if (conn->first && conn->first != link)
        vbl_link_close(conn->first);
    conn->first = NULL;
    conn->listener->unchosen -= conn->state == VBL_CONN_ACCEPTED;
    vbl_conn_take_reasons(conn, use);
    conn->peer_confirmed = VBL_MAX(conn->peer_confirmed, use->confirmed);
    vbl_conn_use(conn, link, &(struct vbl_control){.epoch = use->epoch});
    vbl_conn_drop_former(conn);
    if (vbl_stream_expect(&conn->stream, use->offset))
        vbl_conn_garbled(conn, -EPROTO);
}

static void attend(struct vbl_task *task)
{
    struct vbl_link *link = CONTAINER_OF(task, struct vbl_link, task);
    vbl_conn *conn = link->owner;
    struct vbl_control control;
    char text[VBL_TEXT_MAX], theirs[VBL_TEXT_MAX];
    int type = vbl_link_hear(link, &control);
    if (type == VBL_PACKET_USE && link != conn->first &&
        !vbl_proof_verify(conn->secret, &link->challenge, VBL_PACKET_USE, control.proof)) {
        vbl_turn_away(link, VBL_BYE_BAD_PROOF,
                      "its proof of the connection's secret is wrong, or replayed");
    } else if (type == VBL_PACKET_USE && may_use(conn, link, &control)) {
        use_guest(conn, link, &control);
    } else if (type == VBL_PACKET_BYE) {
        vbl_span_text(control.text, theirs, sizeof theirs);
        vbl_print(text, sizeof text, "the dialler gave up: %s", theirs);
        vbl_error_set(&link->error, -ECONNRESET, "%s", text);
        drop_guest(conn, link, text);
    } else if (type) {
        vbl_print(text, sizeof text, "%s",
                  type < 0 ? vbl_link_error(link)->text : "the dialler broke the protocol");
        drop_guest(conn, link, text);
    }
}

void vbl_add_guest(vbl_conn *conn, struct vbl_link *link)
{
    size_t count = 0;
    VBL_EACH (guest, struct vbl_link, &conn->guests, node)
        count++;
    if (count == MAX_GUESTS)
        vbl_link_close(CONTAINER_OF(conn->guests.next, struct vbl_link, node));
    link->owner = conn;
    link->task.run = attend;
    if (link != conn->first)
        vbl_list_add(&conn->guests, &link->node);
}

void vbl_listener_forget(vbl_conn *conn, enum vbl_bye reason)
{
    vbl_listener *listener = conn->listener;
    listener->requests -= conn->state == VBL_CONN_REQUESTED;
    listener->unchosen -= conn->state == VBL_CONN_ACCEPTED;
    vbl_list_remove(&conn->id_node);
    VBL_EACH (link, struct vbl_link, &conn->guests, node)
        vbl_link_close(link);
    if (conn->first && conn->settings.raw)
        vbl_link_close(conn->first);
    else if (conn->first)
        vbl_link_refuse(conn->first, reason, conn->error.code == -ECANCELED ? "" : conn->error.text,
                        (struct vbl_span){0});
    conn->first = NULL;
    conn->listener = NULL;
    vbl_listener_put(listener);
}

/* ---- The user's answer ---- */

int vbl_check_answer(const vbl_conn *conn, unsigned type, const void *data, size_t size)
{
    if (conn->state == VBL_CONN_REQUESTED)
        return vbl_check_data(&conn->settings, type, data, size);
    if (conn->state == VBL_CONN_ENDED && !conn->released && !conn->paths_used)
        return VBL_FAIL(-EPIPE, "the request has ended: %s", conn->error.text);
    return VBL_FAIL(-EINVAL, "the connection is not waiting for an answer");
}

void vbl_say_welcome(vbl_conn *conn, const struct vbl_loop *owner, struct vbl_span data)
{
    const vbl_listener *listener = conn->listener;
    uint8_t ips[3][VBL_MAX_IPS * VBL_PACKED_IP];
    struct vbl_control welcome = vbl_conn_hello(conn);
    welcome.loop = owner->id;
    welcome.rejoin = owner != conn->loop && !vbl_path_can_migrate(conn->first->path);
    welcome.id = conn->id;
    if (!conn->first->keyed)
        welcome.secret = (struct vbl_span){conn->secret, sizeof conn->secret};
    welcome.data = data;
    welcome.why_not_shm = vbl_span_of(conn->why_not_shm);
    welcome.why_not_rdma = vbl_span_of(conn->why_not_rdma);
    if (welcome.paths & VBL_SHM)
        welcome.shm_name = vbl_span_of(listener->shm_name);
    if (welcome.paths & VBL_RDMA) {
        welcome.rdma_ips = vbl_ips_pack(&listener->rdma_ips, ips[0]);
        welcome.oob_ips = vbl_ips_pack(&listener->oob_ips, ips[2]);
    }
    if (welcome.paths & VBL_TCP)
        welcome.tcp_ips = vbl_ips_pack(&listener->tcp_ips, ips[1]);
    vbl_link_greet(conn->first, VBL_PACKET_WELCOME, &welcome);
}

void vbl_settle_in(vbl_conn *conn, struct vbl_span data)
{
    struct vbl_link *link = conn->first;
    conn->state = VBL_CONN_ACCEPTED;
    conn->listener->unchosen++;
    conn->stage = VBL_STAGE_CHOOSE_PATH;
    vbl_conn_log(conn, VBL_LOG_DEBUG, "accepted");
    conn->may_send = true;
    vbl_list_add(bucket(conn->loop, conn->id), &conn->id_node);
    vbl_await_dialler(conn);
    if (!link)
        return;
    if (!conn->settings.raw) {
        vbl_link_hand_over(link, &link->task);
        vbl_link_flush(link);
        return;
    }
    if (link->path->state == VBL_PATH_REQUESTED)
        link->path->ops->answer(link->path, true, data);
    struct vbl_error error = link->path->error;
    if (error.code && link->path->ops->messages) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, error.code, "%s", error.text);
        return;
    }
    conn->first = NULL;
    conn->listener->unchosen--;
    vbl_conn_use(conn, link, &(struct vbl_control){0});
}

int vbl_accept(vbl_conn *conn, const void *data, size_t size)
{
    int code = vbl_check_answer(conn, VBL_PACKET_WELCOME, data, size);
    if (code)
        return code;
    conn->listener->requests--;
    if (!conn->settings.raw)
        vbl_say_welcome(conn, conn->loop, (struct vbl_span){data, size});
    vbl_settle_in(conn, (struct vbl_span){data, size});
    return 0;
}

int vbl_reject(vbl_conn *conn, const void *data, size_t size)
{
    int code = vbl_check_answer(conn, VBL_PACKET_BYE, data, size);
    if (code)
        return code;
    struct vbl_path *path = conn->first->path;
    if (!conn->settings.raw) {
        vbl_link_refuse(conn->first, VBL_BYE_REJECTED, "the connection was rejected",
                        (struct vbl_span){data, size});
        conn->first = NULL;
    } else if (path->state == VBL_PATH_REQUESTED) {
        path->ops->answer(path, false, (struct vbl_span){data, size});
    }
    vbl_conn_end(conn, VBL_BYE_REJECTED, -ECANCELED, "the connection was rejected here");
    vbl_abort(conn);
    return 0;
}

static void time_out(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, deadline);
    conn->counters.handshake_errors++;
    vbl_conn_end(conn, VBL_BYE_TIMED_OUT, -ETIMEDOUT,
                 conn->state == VBL_CONN_REQUESTED ? "the request was not answered within %s"
                                                   : "the dialler chose no path within %s",
                 vbl_time_text(conn->settings.options.timeout_ms).text);
}

void vbl_await_dialler(vbl_conn *conn)
{
    conn->deadline.fire = time_out;
    vbl_alarm_in(conn->loop, &conn->deadline, vbl_ms(conn->settings.options.timeout_ms));
}
