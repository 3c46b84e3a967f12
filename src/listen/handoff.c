/* Handing a connection to another thread's loop, and then the links that come for it.
 *
 * All of it goes by mail, in order, so a link finds its connection already there. Over there the
 * connection has a stand-in for its listener, which goes home when the connection ends. */
#include <stdlib.h>

#include "listen/listener.h"

#define MOST_FORWARDED 8 /* at a time, for one connection */

/* ---- Connections ---- */

static void arrive(struct vbl_mail *mail, struct vbl_loop *loop)
{
    vbl_listener *stand_in = CONTAINER_OF(mail, vbl_listener, mail);
    vbl_conn *conn = stand_in->handed;
    stand_in->loop = conn->loop = loop;
    conn->stream.queue.cache = conn->stream.inbox.cache = &loop->blocks;
    conn->stream.inbox.batch = &loop->batch;
    vbl_list_add(&vbl_hub_of(loop)->conns, &conn->node);
    if (conn->first)
        vbl_link_move(conn->first, loop);
    struct vbl_span data = conn->answer->span;
    conn->answer->span.size = 0;
    vbl_settle_in(conn, data);
}

static void come_home(struct vbl_mail *mail, struct vbl_loop *loop)
{
    (void)loop;
    vbl_listener *stand_in = CONTAINER_OF(mail, vbl_listener, mail);
    vbl_listener_put(stand_in->origin);
    free(stand_in);
}

void vbl_stand_in_return(vbl_listener *stand_in)
{
    stand_in->mail.deliver = come_home;
    if (!vbl_mail_send(stand_in->origin_loop, &stand_in->mail, false))
        free(stand_in);
}

int vbl_accept_on(vbl_loop *loop, vbl_conn *conn, const void *data, size_t size)
{
    struct vbl_loop *home = conn->loop;
    if (loop == home)
        return vbl_accept(conn, data, size);
    int code = vbl_check_answer(conn, VBL_PACKET_WELCOME, data, size);
    if (code)
        return code;
    vbl_listener *origin = conn->listener, *stand_in = vbl_listener_new(home, &origin->settings);
    struct vbl_block *answer = vbl_block_copy((struct vbl_span){data, size});
    if (!stand_in || !answer) {
        if (stand_in)
            vbl_listener_free(stand_in);
        free(answer);
        return VBL_NO_MEMORY();
    }
    free(conn->answer);
    conn->answer = answer;
    if (!conn->settings.raw)
        vbl_say_welcome(conn, loop, answer->span);

    /* A queue pair stays here, to carry the welcome; the dialler then comes again. */
    struct vbl_link *staying =
        vbl_path_can_migrate(conn->first->path) || conn->settings.raw ? NULL : conn->first;
    if (staying)
        conn->first = NULL;
    else
        vbl_link_move(conn->first, NULL);
    origin->requests--;
    conn->last_batch = 0;
    vbl_list_remove(&conn->node);
    vbl_alarm_stop(home, &conn->deadline);
    vbl_cancel(&conn->turn);
    vbl_cancel(&conn->tidy);
    conn->listener = stand_in;
    stand_in->closed = true;
    stand_in->conns = 1;
    stand_in->origin = origin;
    stand_in->origin_loop = home->id;
    stand_in->handed = conn;
    stand_in->mail.deliver = arrive;
    if (!vbl_mail_send(loop->id, &stand_in->mail, false)) {
        /* The caller's fault, but nothing need be lost. */
        arrive(&stand_in->mail, home);
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ESHUTDOWN,
                     "the loop that was to take the connection has closed");
    }
    if (staying)
        vbl_link_dismiss(staying, vbl_ms(origin->settings.options.timeout_ms), NULL);
    return 0;
}

/* ---- Links ---- */

static void link_arrives(struct vbl_mail *mail, struct vbl_loop *loop)
{
    struct vbl_link *link = CONTAINER_OF(mail, struct vbl_link, mail);
    vbl_link_move(link, loop);
    if (link->path->state != VBL_PATH_REQUESTED) {
        /* Its JOIN is still the last packet that it read. */
        struct vbl_control join;
        vbl_control_read(
            &(struct vbl_packet){.size = link->wire.control_size, .body = link->wire.control},
            &join);
        vbl_link_hand_over(link, &link->task);
        vbl_hear_join(link, &join);
        return;
    }
    vbl_conn *conn = vbl_find_conn(loop, link->path->conn_ref);
    struct vbl_gate *gate = conn ? vbl_gate_of(conn->listener, VBL_RDMA) : NULL;
    if (gate && gate->stranger_count < MOST_FORWARDED)
        vbl_gate_take(gate, link);
    else
        vbl_link_close(link);
}

bool vbl_forward_link(struct vbl_link *link, struct vbl_conn_ref conn_ref)
{
    struct vbl_loop *loop = link->path->loop;
    if (conn_ref.loop == loop->id || !vbl_path_can_migrate(link->path))
        return false;
    vbl_link_move(link, NULL);
    link->mail.deliver = link_arrives;
    if (vbl_mail_send(conn_ref.loop, &link->mail, true))
        return true;
    vbl_link_move(link, loop);
    vbl_link_hand_over(link, &link->task);
    return false;
}
