/* A connection's turn in the loop: read the link, send what can go, and raise events.
 *
 * It has at most one turn with events per batch. Events that must follow its messages never share
 * a batch with them, because the user may yet put those back. */
#include "rma/rma.h"

/* So that one busy connection cannot hold the loop. */
#define SPANS_PER_TURN 256
/* From here, a read straight into the message is worth a system call of its own. */
#define DIRECT_READ (16 * VBL_KIB)

/* ---- Reading ---- */

static void hear_bye(vbl_conn *conn, const struct vbl_control *bye)
{
    char text[VBL_TEXT_MAX];
    vbl_span_text(bye->text, text, sizeof text);
    (void)vbl_stream_ack(&conn->stream, bye->offset);
    struct vbl_error *error = &conn->link->error;
    if (bye->reason == VBL_BYE_DONE)
        vbl_error_set(error, -ECONNRESET, "the peer closed the connection");
    else
        vbl_error_set(error, -ECONNRESET, "the peer aborted the connection%s%s", *text ? ": " : "",
                      text);
    vbl_conn_lose_link(conn);
}

static int hear_control(vbl_conn *conn, const struct vbl_packet *packet)
{
    struct vbl_control control;
    if (packet->type > VBL_PACKET_BYE)
        return 0;
    if (vbl_control_read(packet, &control))
        return -EPROTO;
    conn->peer_confirmed = VBL_MAX(conn->peer_confirmed, control.confirmed);
    switch (packet->type) {
    case VBL_PACKET_USE:
        vbl_conn_drop_former(conn);
        return control.epoch == conn->epoch ? vbl_stream_expect(&conn->stream, control.offset)
                                            : -EPROTO;
    case VBL_PACKET_NOTE:
        vbl_conn_take_reasons(conn, &control);
        return 0;
    case VBL_PACKET_BYE:
        hear_bye(conn, &control);
        return 0;
    default:
        return -EPROTO;
    }
}

static int parse(vbl_conn *conn)
{
    struct vbl_wire *wire = &conn->link->wire;
    if (conn->link->path->raw)
        return vbl_inbox_feed_raw(&conn->stream.inbox, &wire->in, 0);
    if (wire->in_rma)
        return vbl_access_take_payload(conn->access);
    if (!wire->in_body) {
        struct vbl_packet packet;
        int got = vbl_wire_next(wire, &packet);
        if (got <= 0)
            return got;
        if (packet.type == VBL_PACKET_ACCESS)
            return vbl_access_hear(conn, &packet);
        if (packet.type != VBL_PACKET_DATA)
            return hear_control(conn, &packet);
        if ((packet.size && conn->access && conn->access->pull.open) ||
            vbl_stream_head(&conn->stream, &packet))
            return -EPROTO;
    }
    return vbl_stream_body(&conn->stream, wire);
}

/* It leaves the last byte to the usual way, which finishes the packet. */
static bool read_payload_directly(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    if (link->wire.in_body <= DIRECT_READ || !link->path->ops->recv_into || link->tls ||
        !conn->access || !conn->access->to)
        return false;
    size_t size = link->path->ops->recv_into(link->path, conn->access->to, link->wire.in_body - 1);
    vbl_access_filled(conn->access, size);
    return size > 0;
}

static bool read_directly(vbl_conn *conn)
{
    struct vbl_stream *stream = &conn->stream;
    struct vbl_inbox *inbox = &stream->inbox;
    struct vbl_link *link = conn->link;
    size_t size = VBL_MIN(link->wire.in_body, inbox->left);
    if (size < DIRECT_READ || !link->path->ops->recv_into || link->tls ||
        inbox->state != VBL_INBOX_BODY || vbl_inbox_stalled(inbox) || inbox->discard ||
        stream->repeats)
        return false;
    size = link->path->ops->recv_into(link->path, inbox->to, size);
    vbl_inbox_filled(inbox, size);
    link->wire.in_body -= size;
    stream->received += size;
    return size > 0;
}

/* Returns whether the link brought more. */
static bool refill(vbl_conn *conn)
{
    if (!conn->lent) {
        vbl_link_release(conn->link);
        vbl_inbox_release(&conn->stream.inbox);
        /* A message longer than the window needs credit as it goes. */
        vbl_stream_open_window(&conn->stream);
        if (vbl_stream_ack_is_due(&conn->stream))
            vbl_conn_transmit(conn, false);
    }
    if (conn->link->path->raw)
        return vbl_raw_refill(conn);
    if (conn->link->wire.in_rma ? read_payload_directly(conn) : read_directly(conn))
        return true;
    int got = vbl_link_recv(conn->link);
    if (got < 0)
        vbl_conn_lose_link(conn);
    return got > 0;
}

/* The usual case, a packet with one whole message, without the general loop's checks between the
 * steps. Returns whether the link has no more; otherwise that loop goes on from here. */
static bool receive_singles(vbl_conn *conn)
{
    struct vbl_link *link = conn->link;
    struct vbl_stream *stream = &conn->stream;
    if (!link || link->tls || link->path->raw || link->wire.in.size ||
        !vbl_stream_is_between(stream, &link->wire))
        return false;
    struct vbl_batch *batch = &conn->loop->batch;
    struct vbl_path *path = link->path;
    int (*recv)(struct vbl_path *, struct vbl_span *) = path->ops->recv;
    struct vbl_event *first = batch->events + batch->count, *end = batch->events + batch->max;
    struct vbl_event *event = first;
    int got = 1;
    while (event < end && (got = recv(path, &link->wire.in)) > 0 &&
           vbl_stream_take_single(stream, &link->wire, event)) {
        event++;
        if (got == VBL_RECV_LAST) {
            got = 0;
            break;
        }
    }
    batch->count += (int)(event - first);
    conn->lent |= event > first;
    return !got;
}

VBL_NOINLINE static void receive(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    struct vbl_batch *batch = &conn->loop->batch;
    int first = batch->count, code = 0;
    /* The user has had a chance to name a buffer. */
    if (conn->large_told && !inbox->paused) {
        conn->large_told = false;
        if (inbox->state == VBL_INBOX_LARGE)
            inbox->state = VBL_INBOX_NO_ROOM;
    }
    for (int spans = 0; !code;) {
        if (inbox->state == VBL_INBOX_NO_ROOM && !inbox->paused && (code = vbl_budget_ask(conn)))
            break;
        bool flows = !vbl_inbox_stalled(inbox);
        bool held = inbox->held.head && !inbox->paused && !vbl_batch_full(batch);
        /* Even while it is paused, a write that we refuse raises an event. */
        bool yields = flows ? vbl_inbox_yields(inbox) : conn->access && vbl_batch_full(batch);
        conn->more_to_read = !held && (yields || spans == SPANS_PER_TURN);
        if (conn->more_to_read)
            break;
        if (held || (flows && inbox->backlog)) {
            code = vbl_inbox_deliver_backlog(inbox);
        } else if (flows && inbox->state == VBL_INBOX_BODY && !inbox->left) {
            code = vbl_inbox_feed(inbox, &(struct vbl_span){inbox->word, 0});
        } else if (conn->link && conn->link->wire.in.size) {
            code = parse(conn);
        } else if (conn->link && refill(conn)) {
            spans++;
        } else {
            break;
        }
        conn->lent |= batch->count > first;
    }
    if (!code && inbox->stream)
        code = vbl_inbox_read(inbox, NULL, &(size_t){0});
    if (code)
        vbl_conn_garbled(conn, code);
    if (conn->budget_held && !conn->budget_shrunk && inbox->state != VBL_INBOX_BODY)
        vbl_budget_leave(conn);
}

/* ---- Events ---- */

static void show_answer(vbl_conn *conn, struct vbl_event *event)
{
    if (!conn->answer)
        return;
    event->data = conn->answer->span.data;
    event->size = conn->answer->span.size;
}

static bool raise_closed(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (conn->state != VBL_CONN_ENDED || conn->closed_told || inbox->backlog || conn->more_to_read)
        return false;
    /* A message that lacks only its event, while paused. */
    if (inbox->state != VBL_INBOX_BETWEEN && !inbox->left && !inbox->discard)
        return false;
    if (conn->farewell) {
        vbl_conn_wait_for_farewell(conn);
        return false;
    }
    vbl_inbox_cut(inbox);
    vbl_budget_leave(conn);
    struct vbl_event *event = vbl_conn_emit(conn, VBL_CLOSED);
    event->status = conn->error.code;
    vbl_conn_log(conn, VBL_LOG_DEBUG, "ended: %s",
                 event->status ? conn->error.text : "closed in good order");
    if (!conn->paths_used)
        show_answer(conn, event);
    conn->closed_told = true;
    vbl_conn_consult(conn);
    return true;
}

static void raise_news_of_path(vbl_conn *conn)
{
    enum vbl_event_type due = conn->released ? VBL_NONE : conn->due;
    conn->due = VBL_NONE;
    struct vbl_event *event = due ? vbl_conn_emit(conn, due) : NULL;
    if (due == VBL_CONNECTED)
        show_answer(conn, event);
    if (due)
        vbl_conn_consult(conn);
}

/* Each of these raises one event if one is due, and returns whether it did. */

static bool raise_resuming(vbl_conn *conn)
{
    if (!vbl_conn_is_resuming(conn) || conn->losses_told == conn->paths_used || conn->released)
        return false;
    conn->losses_told = conn->paths_used;
    vbl_conn_emit(conn, VBL_RESUMING)->data = conn->lost.text;
    vbl_conn_consult(conn);
    return true;
}

static bool raise_news_of_sending(vbl_conn *conn)
{
    if (conn->access && vbl_access_raise(conn->access))
        return true;
    /* Until its link has gone, a device may still be at the user's memory. */
    if (conn->stream.queue.freed && vbl_list_empty(&conn->retired)) {
        struct vbl_segment freed = vbl_sendq_pop_freed(&conn->stream.queue);
        struct vbl_event *event = vbl_conn_emit(conn, freed.notify);
        event->data = freed.token;
        event->status = freed.status;
        if (freed.notify == VBL_DONE)
            vbl_work_done(event);
        return true;
    }
    if (vbl_conn_shutdown_is_due(conn)) {
        conn->awaits_shutdown = false;
        vbl_conn_emit(conn, VBL_SHUTDOWN);
        return true;
    }
    if (!(conn->refused || conn->awaits_flush) || conn->released || !vbl_conn_is_writable(conn))
        return false;
    vbl_conn_promise_room(conn);
    conn->awaits_flush = false;
    vbl_conn_emit(conn, VBL_WRITABLE);
    return true;
}

static bool raise_news_of_receiving(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (conn->released || inbox->paused || inbox->held.head || conn->closed_told)
        return false;
    if (inbox->state == VBL_INBOX_LARGE) {
        struct vbl_event *event = vbl_conn_emit(conn, VBL_LARGE);
        event->data = inbox->block->bytes;
        event->size = inbox->size;
        conn->large_told = true;
    } else if (inbox->stream && inbox->backlog) {
        vbl_conn_emit(conn, VBL_READABLE);
    } else if (inbox->ended && !conn->eof_told) {
        vbl_conn_emit(conn, VBL_EOF);
        conn->eof_told = true;
    } else {
        return false;
    }
    return true;
}

static void raise_unordered(vbl_conn *conn)
{
    while (!vbl_batch_full(&conn->loop->batch) &&
           (raise_resuming(conn) || raise_news_of_sending(conn)))
        ;
}

/* Returns whether to come back after this batch. */
static bool raise_the_rest(vbl_conn *conn)
{
    struct vbl_batch *batch = &conn->loop->batch;
    const struct vbl_inbox *inbox = &conn->stream.inbox;
    conn->crowded = vbl_batch_full(batch);
    raise_unordered(conn);
    if (vbl_batch_full(batch))
        return true;
    if (conn->lent)
        return conn->state == VBL_CONN_ENDED || conn->stream.queue.freed ||
               inbox->ended != conn->eof_told || (inbox->stream && inbox->backlog);
    return raise_news_of_receiving(conn) || raise_closed(conn);
}

/* Whether a turn that has delivered messages can leave the rest to `tidy`. */
static bool is_at_ease(const vbl_conn *conn)
{
    const struct vbl_wire *wire = &conn->link->wire;
    return !(conn->closing | conn->backed_up | conn->awaits_flush | conn->awaits_shutdown) &&
           !(conn->refused | (uintptr_t)conn->access | (uintptr_t)conn->stream.queue.freed |
             (uintptr_t)wire->control_out | wire->out_head_left);
}

static void take_turn(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, turn);
    struct vbl_stream *stream = &conn->stream;
    if (conn->due || conn->crowded) {
        raise_news_of_path(conn);
        if (conn->crowded)
            raise_unordered(conn);
        conn->crowded = false;
        if (vbl_batch_full(&conn->loop->batch)) {
            vbl_schedule(conn->loop, task);
            return;
        }
    }
    conn->more_to_read = false;
    if (!receive_singles(conn)) {
        receive(conn);
    } else if (conn->lent && is_at_ease(conn)) {
        vbl_schedule_idle(conn->loop, &conn->ack);
        vbl_defer(conn->loop, &conn->tidy);
        return;
    }
    if (stream->inbox.closed || conn->closing)
        vbl_conn_check_done(conn);
    if (!conn->lent)
        vbl_stream_open_window(stream);
    if (conn->link && (conn->backed_up || conn->settings.raw || conn->access ||
                       vbl_link_has_unsent(conn->link) || vbl_stream_ack_is_due(stream)))
        vbl_conn_transmit(conn, false);
    if (stream->received != stream->advertised_ack)
        vbl_schedule_idle(conn->loop, &conn->ack);

    conn->again = raise_the_rest(conn) || conn->more_to_read;
    if (conn->again || conn->lent || stream->inbox.lent)
        vbl_defer(conn->loop, &conn->tidy);
}

static void tidy(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tidy);
    struct vbl_stream *stream = &conn->stream;
    conn->lent = false;
    conn->reserved = 0;
    vbl_inbox_release(&stream->inbox);
    if (!vbl_list_empty(&conn->retired))
        vbl_conn_drop_retired(conn);
    if (conn->closed_told) {
        if (conn->released)
            vbl_conn_free(conn);
        return;
    }
    if (conn->link) {
        vbl_link_release(conn->link);
        vbl_stream_open_window(stream);
        if (stream->queue.sent < stream->queue.end || vbl_stream_ack_is_due(stream))
            vbl_conn_transmit(conn, false);
    }
    if (conn->again)
        vbl_schedule(conn->loop, &conn->turn);
    conn->again = false;
}

static void acknowledge(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, ack);
    vbl_stream_trim(&conn->stream);
    vbl_conn_transmit(conn, true);
}

void vbl_acknowledge(vbl_conn *conn)
{
    if (conn->settings.raw)
        return;
    /* What has been read from the path is set aside, so that one acknowledgement covers it all. */
    struct vbl_inbox *inbox = &conn->stream.inbox;
    bool paused = inbox->paused;
    int code = 0;
    inbox->paused = true;
    while (!code && conn->link && conn->link->wire.in.size && !conn->access)
        code = parse(conn);
    inbox->paused = paused;
    if (code)
        vbl_conn_garbled(conn, code);
    if (conn->stream.received != conn->stream.advertised_ack)
        vbl_conn_transmit(conn, true);
}

void vbl_conn_init_tasks(vbl_conn *conn)
{
    conn->turn.run = take_turn;
    conn->tidy.run = tidy;
    conn->ack.run = acknowledge;
}
