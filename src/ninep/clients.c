/* Clients coming, falling silent and going. */
#include "server.h"

#define VERSION_WITHIN_S 30

static void turn_down(struct session *session, const char *why)
{
    vbl_9p_log(session, VBL_LOG_WARNING, "is refused: %s", why);
    size_t size = session->door->wire == WIRE_VERBLINE ? strlen(why) : 0;
    if (vbl_reject(session->conn, why, size) < 0)
        vbl_abort(session->conn);
}

static const char *objection(const vbl_9p_server *server, const vbl_conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    if (!vbl_9p_allows(&server->allowed, info.remote))
        return "its address is outside the allowed networks";
    if (server->session_count >= server->options.max_clients)
        return "the server has as many clients as it takes";
    return atomic_load(&server->stopping) ? "the server is shutting down" : NULL;
}

static bool read_remote_ip(const vbl_conn *conn, struct vbl_address_info *remote)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    return !vbl_parse_address(info.remote, VBL_OFF, remote) && remote->path != VBL_SHM;
}

/* A host that mounts again may have been restarted. */
static void doubt_same_host(vbl_9p_server *server, const vbl_conn *conn)
{
    struct vbl_address_info new = VBL_INIT(new), old = VBL_INIT(old);
    if (!read_remote_ip(conn, &new))
        return;
    VBL_EACH (session, struct session, &server->sessions, node) {
        if (session->door->wire == WIRE_RDMA && session->conn &&
            read_remote_ip(session->conn, &old))
            session->doubted |= strcmp(old.host, new.host) == 0;
    }
}

static struct session *admit(vbl_9p_server *server, const struct door *door, vbl_conn *conn)
{
    const char *why = objection(server, conn);
    if (server->session_count >= server->options.max_clients)
        vbl_9p_doubt_all(server);
    else if (!why)
        doubt_same_host(server, conn);
    struct session *session = why ? NULL : malloc(sizeof *session);
    if (!session) {
        turn_down(&(struct session){.server = server, .door = door, .conn = conn},
                  why ? why : "the server is out of memory");
        return NULL;
    }
    *session = (struct session){
        .server = server,
        .door = door,
        .conn = conn,
        .id = ++server->last_id,
        .framer = {.cache = &server->buffers,
                   .whole = door->wire == WIRE_RDMA,
                   .most = VBL_9P_MSIZE_MIN},
        .slow_types = vbl_9p_type_bit(VBL_9P_FSYNC),
        .sweep = {.session = session, .rule = &vbl_9p_sweep_rule},
    };
    vbl_list_init(&session->open);
    vbl_list_init(&session->unsent);
    vbl_list_append(server->sessions.next, &session->node);
    if (!server->session_count++)
        vbl_timer_set(server->timer, 1000, 1000);
    /* Only a version can come first, and that says how much memory to pin. */
    if (door->wire == WIRE_RDMA)
        (void)vbl_resize_receives(conn, VBL_9P_MSIZE_MIN, 1);
    if (vbl_accept(conn, NULL, 0) < 0)
        vbl_abort(conn);
    return session;
}

void vbl_9p_hear_dial(vbl_9p_server *server, const struct vbl_event *event)
{
    vbl_set_user(event->conn, admit(server, event->user, event->conn));
}

void vbl_9p_hear_closed(struct session *session, const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(event->conn, &info);
    bool ordinary = !event->status || event->status == -ECANCELED || event->status == -EPIPE ||
                    event->status == -ECONNRESET;
    vbl_9p_log(session, ordinary ? VBL_LOG_INFO : VBL_LOG_WARNING, "has gone%s%s",
               *info.error ? ": " : "", info.error);
    vbl_close(session->conn);
    session->conn = NULL;
    vbl_9p_end_session(session, false);
}

void vbl_9p_forget(struct session *session)
{
    vbl_9p_server *server = session->server;
    vbl_list_remove(&session->ready_node);
    vbl_list_unlink(&session->node);
    if (!--server->session_count)
        vbl_timer_set(server->timer, VBL_OFF, 0);
    vbl_9p_buffer_put(&server->buffers, session->framer.buffer);
    free(session->fids.buckets);
    free(session);
}

/* An idle queue pair does not notice that its peer's host has gone. Linux takes no READ and no
 * message that it did not ask for, but an empty WRITE needs neither a key nor a receive. */
static void probe(struct session *session)
{
    vbl_9p_server *server = session->server;
    session->quiet_s = 0;
    session->doubted = false;
    if (!session->probing &&
        (server->probe || !vbl_region_open(server->loop, &server->batch, 1, 0, &server->probe)))
        session->probing =
            !vbl_remote_write(session->conn, &(struct vbl_transfer){.region = server->probe,
                                                                    .local = &server->batch});
}

/* A probe that meets an outage ends the mount, and Linux never reconnects. So an idle client is
 * left alone, unless its death would matter to someone. */
static bool needs_probe(const struct session *session)
{
    int period_s = session->door->liveness_ms / 1000 + 1;
    if (session->door->wire != WIRE_RDMA || session->door->liveness_ms <= 0 ||
        session->quiet_s < period_s)
        return false;
    return session->doubted ||
           (session->quiet_s % period_s == 0 && vbl_9p_fids_have_locked(&session->fids));
}

static void look_after(struct session *session)
{
    struct vbl_conn_info info = VBL_INIT(info);
    session->quiet_s += session->quiet_s < INT_MAX;
    /* A pause holds back the news that the connection has ended. */
    if (session->paused && vbl_conn_info(session->conn, &info) == 0 && *info.error) {
        vbl_9p_end_session(session, false);
    } else if (!session->msize && session->quiet_s > VERSION_WITHIN_S) {
        vbl_9p_log(session, VBL_LOG_WARNING, "is dropped: it agreed on no version within %d s",
                   VERSION_WITHIN_S);
        vbl_9p_end_session(session, false);
    } else if (session->msize && needs_probe(session)) {
        probe(session);
    }
}

void vbl_9p_tick(vbl_9p_server *server)
{
    VBL_EACH (session, struct session, &server->sessions, node)
        if (!session->ending)
            look_after(session);
}

void vbl_9p_stop(vbl_9p_server *server)
{
    for (struct door *door = server->doors; door; door = door->next) {
        if (door->listener)
            vbl_listener_close(door->listener);
        door->listener = NULL;
    }
    VBL_EACH (session, struct session, &server->sessions, node)
        vbl_9p_end_session(session, true);
}
