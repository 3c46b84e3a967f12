/* Reading the link and delivering messages, and the calls with which a program steers that.
 *
 * The link is read even while the program is not reading, so that acknowledgements flow. What
 * cannot be delivered is copied aside, and the window bounds that. */
#include "conn/rx.h"
#include "conn/framing.h"

#define SPANS_PER_TURN 256 /* This keeps one busy connection from holding the loop. */

void vbl_rx_fail(vbl_conn *conn, int code)
{
    struct vbl_error error;
    vbl_error_set(&error, code == -ENOMEM ? code : -EPROTO, "%s",
                  code == -ENOMEM     ? "out of memory for an incoming message"
                  : code == -EMSGSIZE ? "the peer sent a message over the agreed limit"
                                      : "the peer broke the protocol");
    vbl_conn_end_finally(conn, code == -ENOMEM ? VBL_BYE_ABORTED : VBL_BYE_PROTOCOL, &error);
    vbl_inbox_truncate(&conn->stream.inbox);
    vbl_budget_leave(conn);
}

/* Returns whether the link brought more. */
static bool refill(vbl_conn *conn)
{
    if (!vbl_conn_has_lent_link(conn))
        vbl_link_release_rx(conn->links.active);
    if (!vbl_conn_has_lent(conn)) {
        if (!conn->loop->away)
            vbl_inbox_release(&conn->stream.inbox);
        /* A message longer than the window needs the window to move as it goes. */
        vbl_stream_open_window(&conn->stream);
        if (vbl_stream_ack_is_due(&conn->stream))
            vbl_tx_transmit(conn, false);
    }
    return conn->framing->read(conn);
}

/* Returns whether the link may be read. While our device fills a hole, what follows may have to
 * stay in the path's buffers. If the path has failed, that is skipped, to get to the error. */
static bool may_read(vbl_conn *conn, bool waits)
{
    struct vbl_stream *stream = &conn->stream;
    const struct vbl_link *link = conn->links.active;
    if (!link || !vbl_rma_may_read(conn->rma))
        return false;
    if (!conn->rma || !(waits || conn->rma->pulls.starting) || !stream->synced ||
        stream->duplicates)
        return true;
    /* Packets fill this hole, and the stream waits for it. */
    if (conn->rma->pulls.served && (link->wire.in_rma || !link->wire.in_body))
        return true;
    stream->skips |= link->path->error.code != 0;
    return stream->skips;
}

bool vbl_rx_receive(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    struct vbl_batch *batch = &conn->loop->batch;
    int first = batch->count, code = 0;
    bool unread = false;
    /* The program has had a chance to name a buffer. */
    if (inbox->state == VBL_INBOX_ANNOUNCED && !inbox->paused)
        inbox->state = VBL_INBOX_NO_ROOM;
    if (conn->rma && conn->links.active)
        vbl_pulls_step(conn->rma);
    for (int spans = 0; !code;) {
        if (inbox->state == VBL_INBOX_NO_ROOM && !inbox->paused && (code = vbl_budget_ask(conn)))
            break;
        bool flows = !vbl_inbox_stalled(inbox), waits = flows && vbl_inbox_waits(inbox);
        bool put_back = inbox->put_back.head && !inbox->paused && !vbl_batch_full(batch);
        bool held = vbl_inbox_held_is_due(inbox) && !inbox->gave_large && !vbl_batch_full(batch);
        bool refusal = vbl_rma_has_refusals(conn->rma) && !vbl_batch_full(batch);
        bool yields = flows && vbl_inbox_yields(inbox);
        unread = !refusal && !put_back && !held && (yields || spans == SPANS_PER_TURN);
        if (unread)
            break;
        if (refusal) {
            vbl_refusals_raise(conn->rma);
        } else if (held) {
            vbl_inbox_deliver_held(inbox);
        } else if (put_back || (flows && !waits && inbox->backlog)) {
            code = vbl_inbox_deliver_backlog(inbox);
        } else if (flows && !waits && vbl_inbox_has_record(inbox)) {
            code = vbl_inbox_feed(inbox, &(struct vbl_span){inbox->word, 0});
        } else if (may_read(conn, waits) && conn->links.active->wire.in.size) {
            code = conn->framing->parse(conn);
        } else if (may_read(conn, waits) && refill(conn)) {
            spans++;
        } else {
            break;
        }
        if (batch->count > first)
            conn->rx.lent_in = batch->serial;
    }
    if (!code && inbox->byte_mode)
        code = vbl_inbox_read(inbox, NULL, &(size_t){0});
    if (code)
        vbl_rx_fail(conn, code);
    if (conn->budget.held && !conn->budget.shrunk && inbox->state != VBL_INBOX_BODY)
        vbl_budget_leave(conn);
    return unread || vbl_inbox_held_is_due(inbox);
}

bool vbl_rx_copy_single(vbl_conn *conn)
{
    struct vbl_helper *helper = conn->loop->helper;
    struct vbl_link *link = conn->links.active;
    struct vbl_stream *stream = &conn->stream;
    struct vbl_batch *batch = &conn->loop->batch;
    if (!helper || !link || link->tls || !link->wire.in.size || vbl_batch_full(batch) ||
        !vbl_stream_at_boundary(stream, &link->wire))
        return false;
    size_t room = sizeof helper->copies - helper->copied;
    struct vbl_event *event = &batch->events[batch->count];
    stream->single_limit =
        VBL_MIN(room, VBL_MIN(stream->inbox.max_message + 1, stream->inbox.large));
    bool is_taken = vbl_stream_take_single(stream, link->wire.in, stream->recv_limit, event);
    stream->single_limit = 0;
    if (!is_taken)
        return false;
    event->data = memcpy(helper->copies + helper->copied, event->data, event->size);
    helper->copied += event->size;
    link->wire.in.size = 0;
    batch->count++;
    conn->rx.lent_in = batch->serial;
    return true;
}

void vbl_rx_leave_for_turn(vbl_conn *conn, struct vbl_span bytes)
{
    conn->links.active->wire.in = bytes;
    conn->links.active->path->take = NULL;
    vbl_conn_schedule(conn);
}

void vbl_acknowledge(vbl_conn *conn)
{
    VBL_ENTER(conn->loop);
    if (conn->framing->acknowledge)
        conn->framing->acknowledge(conn);
}

ssize_t vbl_read(vbl_conn *conn, void *buffer, size_t size)
{
    VBL_ENTER(conn->loop);
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (!inbox->byte_mode)
        return vbl_fail_const(-EINVAL, "vbl_read needs an open connection with the stream option");
    size_t got = size;
    int code = vbl_inbox_read(inbox, buffer, &got);
    if (code)
        vbl_rx_fail(conn, code);
    if (got) {
        /* Nothing is lent in this mode, so the window can open now. */
        vbl_inbox_release(inbox);
        vbl_stream_open_window(&conn->stream);
        if (vbl_stream_ack_is_due(&conn->stream))
            vbl_tx_transmit(conn, false);
        vbl_conn_schedule(conn);
    }
    if (got || !size || inbox->ended || inbox->closed)
        return (ssize_t)got;
    if (vbl_conn_has_ended(conn) && !inbox->backlog)
        return VBL_FAIL(conn->status.error.code, "%s", conn->status.error.text);
    return vbl_fail_const(-EAGAIN, "there is nothing to read (wait for VBL_READABLE)");
}

/* A helper thread may have seen the connection end since VBL_LARGE. */
static bool large_has_gone(const vbl_conn *conn)
{
    return conn->stream.inbox.state == VBL_INBOX_BETWEEN && conn->status.state == VBL_CONN_ENDED;
}

int vbl_receive_into(vbl_conn *conn, void *buffer, size_t skip)
{
    VBL_ENTER(conn->loop);
    if (large_has_gone(conn))
        return 0;
    if (conn->stream.inbox.state != VBL_INBOX_ANNOUNCED)
        return vbl_fail_const(-EINVAL,
                              "no message is waiting for a buffer: call it after VBL_LARGE");
    if (!buffer || skip > VBL_HEAD_SIZE)
        return VBL_FAIL(-EINVAL, "it takes a buffer, and skips at most %d bytes", VBL_HEAD_SIZE);
    vbl_inbox_use_buffer(&conn->stream.inbox, buffer, skip);
    vbl_conn_schedule(conn);
    return 0;
}

int vbl_pause(vbl_conn *conn, struct vbl_event *from)
{
    VBL_ENTER(conn->loop);
    struct vbl_inbox *inbox = &conn->stream.inbox;
    const struct vbl_batch *batch = &conn->loop->batch;
    size_t index = ((uintptr_t)from - (uintptr_t)batch->events) / sizeof *from;
    if (from && (index >= (size_t)batch->count || from->conn != conn))
        return vbl_fail_const(-EINVAL,
                              "the event is not this connection's in the array that the last "
                              "vbl_wait filled");
    if (conn->status.disowned)
        return 0;
    if (from && vbl_inbox_put_back(inbox, from, (size_t)batch->count - index))
        return VBL_NO_MEMORY();
    if (from && from->type == VBL_LARGE && inbox->state == VBL_INBOX_ANNOUNCED) {
        inbox->state = VBL_INBOX_LARGE;
        from->type = VBL_NONE;
    } else if (from && from->type == VBL_LARGE && large_has_gone(conn)) {
        from->type = VBL_NONE;
    }
    inbox->paused = true;
    conn->rx.at_once_until = 0;
    vbl_budget_pause(conn);
    vbl_conn_show(conn);
    return 0;
}

void vbl_unpause(vbl_conn *conn)
{
    VBL_ENTER(conn->loop);
    if (!conn->stream.inbox.paused)
        return;
    conn->stream.inbox.paused = false;
    vbl_budget_unpause(conn);
    vbl_conn_schedule(conn);
}
