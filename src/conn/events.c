/* A connection's events other than its messages. Those that must follow its messages never share a
 * batch with them, because the program may yet put the messages back. */
#include <stdlib.h>

#include "conn/framing.h"

void vbl_set_user(vbl_conn *conn, void *user)
{
    VBL_ENTER(conn->loop);
    struct vbl_inbox *inbox = &conn->stream.inbox;
    const struct vbl_batch *batch = &conn->loop->batch;
    /* An array that has none of this connection's events need not exist any more. */
    bool in_batch = vbl_conn_has_lent(conn) || inbox->last_batch == batch->serial;
    for (int i = 0; in_batch && i < batch->count; i++)
        if (batch->events[i].conn == conn && batch->events[i].user == inbox->user)
            batch->events[i].user = user;
    inbox->user = user;
}

void vbl_events_set_filter(vbl_conn *conn, struct vbl_event_filter filter)
{
    conn->events.filter = filter;
}

bool vbl_events_keep_data(vbl_conn *conn, struct vbl_span data)
{
    struct vbl_block *copy = vbl_block_copy(data);
    if (!copy)
        return false;
    free(conn->events.data);
    conn->events.data = copy;
    return true;
}

static struct vbl_event *emit(vbl_conn *conn, enum vbl_event_type type)
{
    return vbl_inbox_raise(&conn->stream.inbox, type);
}

/* Takes the last event, which is the connection's, back unless its filter keeps it. */
static void filter_last(vbl_conn *conn)
{
    struct vbl_event_filter filter = conn->events.filter;
    struct vbl_batch *batch = &conn->loop->batch;
    if (filter.keep && !filter.keep(filter.context, conn, &batch->events[batch->count - 1]))
        batch->count--;
}

/* A listener sees the dial's data in VBL_REQUEST alone. */
static void add_data(const vbl_conn *conn, struct vbl_event *event)
{
    if (!conn->events.data)
        return;
    event->data = conn->events.data->span.data;
    event->size =
        conn->role->dials || event->type == VBL_REQUEST ? conn->events.data->span.size : 0;
}

void vbl_events_raise_request(vbl_conn *conn, struct vbl_event_filter filter)
{
    conn->events.filter = filter;
    add_data(conn, emit(conn, VBL_REQUEST));
    filter_last(conn);
}

void vbl_events_on_path(vbl_conn *conn)
{
    if (!conn->events.path_event)
        conn->events.path_event = conn->links.count > 1 ? VBL_PATH : VBL_CONNECTED;
}

void vbl_events_hurry(vbl_conn *conn)
{
    conn->events.starved = true;
}

/* Each of the next four raises one event if one is due, and returns whether it did. */

static bool raise_resuming(vbl_conn *conn)
{
    if (conn->status.state != VBL_CONN_RESUMING || conn->events.lost_link == conn->links.count ||
        conn->status.disowned)
        return false;
    conn->events.lost_link = conn->links.count;
    const char *why = conn->failover.lost.text;
    /* A helper thread may lose the next path while the program reads this. */
    if (conn->loop->helper)
        why = vbl_loop_lend(conn->loop, why, strlen(why) + 1);
    emit(conn, VBL_RESUMING)->data = why ? why : "out of memory";
    filter_last(conn);
    return true;
}

static bool raise_for_sender(vbl_conn *conn)
{
    if (conn->rma && vbl_rma_raise(conn->rma))
        return true;
    /* Until its link has gone, a device may still be at the program's memory. */
    if (conn->stream.queue.freed && vbl_list_empty(&conn->links.retired)) {
        struct vbl_segment freed = vbl_sendq_pop_freed(&conn->stream.queue);
        struct vbl_event *event = emit(conn, freed.notify);
        event->data = freed.token;
        event->status = freed.status;
        if (freed.notify == VBL_DONE)
            conn->framing->on_work_done(event);
    } else if (conn->tx.state == VBL_TX_END_UNCONFIRMED && vbl_tx_shutdown_is_due(conn)) {
        vbl_tx_set_state(conn, VBL_TX_END_QUEUED);
        emit(conn, VBL_SHUTDOWN);
    } else if ((conn->send.refused || conn->tx.wants_flush) && vbl_send_take_writable(conn)) {
        emit(conn, VBL_WRITABLE);
    } else {
        return false;
    }
    return true;
}

static bool raise_for_receiver(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (conn->status.disowned || inbox->paused || inbox->put_back.head ||
        conn->status.state == VBL_CONN_CLOSED)
        return false;
    if (inbox->state == VBL_INBOX_LARGE) {
        struct vbl_event *event = emit(conn, VBL_LARGE);
        event->data = inbox->block->bytes;
        event->size = inbox->size;
        inbox->state = VBL_INBOX_ANNOUNCED;
    } else if (inbox->byte_mode && inbox->backlog) {
        emit(conn, VBL_READABLE);
    } else if (inbox->ended && !conn->events.eof_raised) {
        emit(conn, VBL_EOF);
        conn->events.eof_raised = true;
    } else {
        return false;
    }
    return true;
}

static bool raise_closed(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    /* While it is paused, a message may lack only its event. */
    bool has_message =
        inbox->held_count || (inbox->state == VBL_INBOX_BETWEEN ? vbl_inbox_has_record(inbox)
                                                                : !inbox->left && !inbox->discard);
    if (conn->status.state != VBL_CONN_ENDED || inbox->backlog || has_message ||
        vbl_links_await_drain(conn))
        return false;
    vbl_inbox_truncate(inbox);
    vbl_budget_leave(conn);
    struct vbl_event *event = emit(conn, VBL_CLOSED);
    event->status = conn->status.error.code;
    vbl_conn_log(conn, VBL_LOG_DEBUG, "ended: %s",
                 event->status ? conn->status.error.text : "closed in good order");
    if (!conn->links.count)
        add_data(conn, event);
    vbl_conn_set_state(conn, VBL_CONN_CLOSED);
    filter_last(conn);
    return true;
}

/* These have no order with respect to messages. */
static void raise_unordered(vbl_conn *conn)
{
    while (!vbl_batch_full(&conn->loop->batch) && (raise_resuming(conn) || raise_for_sender(conn)))
        ;
}

void vbl_events_raise_first(vbl_conn *conn)
{
    enum vbl_event_type type = conn->status.disowned ? VBL_NONE : conn->events.path_event;
    conn->events.path_event = VBL_NONE;
    if (type) {
        struct vbl_event *event = emit(conn, type);
        if (type == VBL_CONNECTED)
            add_data(conn, event);
        filter_last(conn);
    }
    if (conn->events.starved)
        raise_unordered(conn);
    conn->events.starved = false;
}

bool vbl_events_raise_last(vbl_conn *conn, bool unread)
{
    const struct vbl_batch *batch = &conn->loop->batch;
    const struct vbl_inbox *inbox = &conn->stream.inbox;
    conn->events.starved = vbl_batch_full(batch);
    raise_unordered(conn);
    if (vbl_batch_full(batch))
        return true;
    if (vbl_conn_has_lent(conn))
        return vbl_conn_has_ended(conn) || conn->stream.queue.freed ||
               inbox->ended != conn->events.eof_raised || (inbox->byte_mode && inbox->backlog);
    return raise_for_receiver(conn) || (!unread && raise_closed(conn));
}
