/* Handing a connection to another thread's loop, and then the links that come for it.
 *
 * All of it goes by mail, in order, so a link finds its connection already there. Over there the
 * connection has a proxy for its listener, which has no sockets. */
#include "listen/listener.h"

#define MAX_FORWARDED 8 /* One connection has at most so many pending at a time. */

/* ---- Connections ---- */

static void deliver_conn(struct vbl_mail *mail, struct vbl_loop *loop)
{
    vbl_listener *proxy = CONTAINER_OF(mail, vbl_listener, proxy.mail);
    vbl_conn *conn = proxy->proxy.conn;
    struct vbl_link *first = vbl_accepted_of(conn)->first;
    proxy->loop = loop;
    vbl_conn_migrate(conn, loop);
    if (first) {
        vbl_link_migrate(first, loop);
        vbl_standby_add(conn, first);
    }
    vbl_accepted_start(conn, conn->events.data->span);
}

int vbl_accept_on(vbl_loop *loop, vbl_conn *conn, const void *data, size_t size)
{
    VBL_ENTER(conn->loop);
    struct vbl_accepted *accepted = vbl_accepted_of(conn);
    struct vbl_loop *here = conn->loop;
    if (loop == here)
        return vbl_accept(conn, data, size);
    int code = vbl_accepted_check_answer(conn, VBL_DATA_ACCEPT, data, size);
    if (code)
        return code;
    vbl_listener *origin = accepted->listener,
                 *proxy = vbl_listener_new(here, &origin->settings, origin->framing);
    if (!proxy || !vbl_events_keep_data(conn, (struct vbl_span){data, size})) {
        vbl_listener_close(proxy);
        return VBL_NO_MEMORY();
    }
    if (conn->framing->welcome)
        conn->framing->welcome(conn, loop, conn->events.data->span);

    /* A link that cannot migrate stays here to carry the WELCOME, and the dialler then rejoins. */
    struct vbl_link *staying = vbl_path_can_migrate(accepted->first->path) ? NULL : accepted->first;
    if (staying)
        accepted->first = NULL;
    else
        vbl_link_migrate(accepted->first, NULL);
    vbl_conn_migrate(conn, NULL);
    origin->requested--;
    accepted->listener = proxy;
    proxy->closed = true;
    proxy->conns = 1;
    proxy->proxy = (struct vbl_proxy){origin, here->id, conn, {.deliver = deliver_conn}};
    if (!vbl_mail_send(loop->id, &proxy->proxy.mail, false)) {
        /* It is the caller's fault, but nothing need be lost. */
        deliver_conn(&proxy->proxy.mail, here);
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ESHUTDOWN,
                     "the loop that was to take the connection has closed");
    }
    if (staying)
        vbl_link_drain(staying, vbl_ms(origin->settings.options.timeout_ms), NULL);
    return 0;
}

/* ---- Links ---- */

static void deliver_link(struct vbl_mail *mail, struct vbl_loop *loop)
{
    struct vbl_link *link = CONTAINER_OF(mail, struct vbl_link, mail);
    vbl_link_migrate(link, loop);
    if (link->path->state != VBL_PATH_REQUESTED) {
        /* Its JOIN is still the last packet that it read. */
        struct vbl_control join;
        vbl_link_reread_control(link, &join);
        vbl_link_set_task(link, &link->task);
        vbl_join(link, &join);
        return;
    }
    vbl_conn *conn = vbl_accepted_find(loop, link->path->conn_ref);
    struct vbl_acceptor *acceptor =
        conn ? vbl_acceptor_of(vbl_accepted_of(conn)->listener, link->path->info.kind) : NULL;
    if (acceptor && acceptor->pending_count < MAX_FORWARDED)
        vbl_pending_add(acceptor, link);
    else
        vbl_link_close(link);
}

bool vbl_handoff_link(struct vbl_link *link, struct vbl_conn_ref ref)
{
    struct vbl_loop *loop = link->path->loop;
    struct vbl_link_owner *owner = link->owner;
    if (ref.loop == loop->id || !vbl_path_can_migrate(link->path))
        return false;
    vbl_link_migrate(link, NULL);
    link->mail.deliver = deliver_link;
    if (vbl_mail_send(ref.loop, &link->mail, true))
        return true;
    vbl_link_migrate(link, loop);
    vbl_link_set_state(link, VBL_LINK_PENDING, owner);
    vbl_link_set_task(link, &link->task);
    return false;
}
