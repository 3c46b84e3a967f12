/* A connection in its loop. It has three tasks: its turn, in which it reads, sends and raises
 * events; the clean-up after a batch; and the acknowledgement that leaves before a sleep. */
#include <stdlib.h>

#include "base/ps.h"
#include "conn/framing.h"
#include "conn/rx.h"
#include "conn/send.h"

/* Returns whether a turn that has delivered messages can leave the rest until after the batch. */
static inline bool has_no_other_work(const vbl_conn *conn)
{
    const struct vbl_wire *wire = &conn->links.active->wire;
    return conn->tx.state < VBL_TX_END_UNCONFIRMED &&
           !(conn->tx.flow | conn->tx.wants_flush | conn->send.refused | (uintptr_t)conn->rma |
             (uintptr_t)conn->stream.queue.freed | (uintptr_t)wire->control_out |
             wire->out_head_left);
}

/* A message that needs no other work goes from the path's poller straight into the batch. Its
 * buffer goes back after the next turn, or with the delayed acknowledgement. */
static void take_at_once(struct vbl_task *task, const uint8_t *bytes, size_t size)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tasks.turn);
    struct vbl_span in = {bytes, size};
    if (has_no_other_work(conn) && vbl_sendq_is_trivial(&conn->stream.queue) &&
        vbl_rx_take_at_once(conn, in))
        vbl_list_add(&conn->loop->idle, &conn->tasks.ack.node);
    else
        vbl_rx_leave_for_turn(conn, in);
}

/* Does what follows the reading in a turn. */
static void finish_turn(vbl_conn *conn, bool unread)
{
    struct vbl_stream *stream = &conn->stream;
    if (conn->status.is_shown)
        vbl_conn_show(conn);
    if (stream->inbox.closed || vbl_conn_is_closing(conn))
        vbl_close_continue(conn);
    if (!vbl_conn_has_lent(conn))
        vbl_stream_open_window(stream);
    const struct vbl_link *link = conn->links.active;
    if (link && (conn->tx.flow || conn->framing->always_transmits || conn->rma ||
                 vbl_link_has_unsent(link) || vbl_stream_ack_is_due(stream)))
        vbl_tx_transmit(conn, false);
    if (vbl_stream_owes_ack(stream))
        vbl_schedule_idle(conn->loop, &conn->tasks.ack);

    conn->tasks.repeat = vbl_events_raise_last(conn, unread) || unread;
    if (conn->tasks.repeat || vbl_conn_has_lent(conn) || stream->inbox.lent)
        vbl_defer(conn->loop, &conn->tasks.after_batch);
    /* A helper thread runs nothing that is deferred, and no new event may tell it of the rest. */
    if (unread && conn->loop->helper && !conn->loop->away)
        vbl_conn_schedule(conn);
}

/* The helper thread reads as for a paused program. The batch looks full, so the turn is repeated
 * once the program is back, and ahead of those that had messages in that batch. */
VBL_NOINLINE static void take_turn_unattended(vbl_conn *conn)
{
    struct vbl_inbox *inbox = &conn->stream.inbox;
    bool paused = inbox->paused;
    if (!vbl_conn_has_lent(conn))
        vbl_postpone_if_away(conn->loop, &conn->tasks.put_off);
    inbox->paused = true;
    if (vbl_rx_receive(conn))
        vbl_conn_schedule(conn);
    inbox->paused = paused;
    finish_turn(conn, false);
}

/* Returns whether the link has no more. */
VBL_NOINLINE static bool copy_singles(vbl_conn *conn)
{
    while (!conn->rma && vbl_rx_copy_single(conn))
        if (vbl_rx_receive_singles(conn))
            return true;
    return false;
}

/* A connection has at most one turn with messages in each batch, so it cannot starve the others. */
static void take_turn(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tasks.turn);
    if (conn->loop->away) {
        take_turn_unattended(conn);
        return;
    }
    if (conn->events.path_event || conn->events.starved) {
        vbl_events_raise_first(conn);
        if (vbl_batch_full(&conn->loop->batch)) {
            vbl_conn_schedule(conn);
            return;
        }
    }
    if (!vbl_rx_receive_singles(conn)) {
        finish_turn(conn, !(conn->stream.copies_out && copy_singles(conn)) && vbl_rx_receive(conn));
    } else if (vbl_conn_has_lent(conn) && has_no_other_work(conn)) {
        vbl_rx_expect_singles(conn);
        conn->links.active->path->take = take_at_once;
        vbl_schedule_idle(conn->loop, &conn->tasks.ack);
        vbl_defer(conn->loop, &conn->tasks.after_batch);
    } else {
        finish_turn(conn, false);
    }
}

static bool has_event(const vbl_conn *conn)
{
    const struct vbl_batch *batch = &conn->loop->batch;
    for (int i = 0; i < batch->count; i++)
        if (batch->events[i].conn == conn)
            return true;
    return false;
}

static void take_put_off_turn(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tasks.put_off);
    /* The turn itself may have come first in this batch, and would repeat its VBL_READABLE. */
    if (!vbl_listed(&conn->tasks.turn.node) || has_event(conn))
        return;
    vbl_cancel(&conn->tasks.turn);
    take_turn(&conn->tasks.turn);
}

/* Nothing that an event points to is freed before this. */
static void after_batch(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tasks.after_batch);
    struct vbl_stream *stream = &conn->stream;
    vbl_rx_take_back(conn);
    vbl_send_drop_reservation(conn);
    if (!vbl_list_empty(&conn->links.retired))
        vbl_links_drop_retired(conn);
    if (conn->links.active) {
        vbl_link_release_rx(conn->links.active);
        vbl_stream_open_window(stream);
        if (stream->queue.sent < stream->queue.end || vbl_stream_ack_is_due(stream))
            vbl_tx_transmit(conn, false);
    } else if (conn->status.state == VBL_CONN_CLOSED) {
        if (conn->status.disowned)
            vbl_conn_free(conn);
        return;
    }
    if (conn->tasks.repeat) {
        conn->tasks.repeat = false;
        vbl_conn_schedule(conn);
    }
}

/* Acknowledgements ride on data. This sends the one that no data has carried, before the loop
 * sleeps or within a millisecond. vbl_stream_ack_is_due says when one cannot wait for that. */
static void send_delayed_ack(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tasks.ack);
    if (conn->links.active && !(conn->loop->away && vbl_conn_has_lent_link(conn)))
        vbl_link_release_rx(conn->links.active);
    if (conn->links.active && !(conn->loop->away && vbl_conn_has_lent(conn)))
        vbl_stream_open_window(&conn->stream);
    vbl_stream_trim(&conn->stream);
    vbl_tx_transmit(conn, true);
}

/* More rails are wanted, or one has gone. */
static void review_rails(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, tasks.rails);
    if (!vbl_conn_has_ended(conn))
        vbl_conn_set_busy(conn);
}

void vbl_conn_migrate(vbl_conn *conn, struct vbl_loop *to)
{
    if (!to) {
        vbl_list_remove(&conn->node);
        vbl_alarm_stop(conn->loop, &conn->status.deadline);
        vbl_cancel(&conn->tasks.turn);
        vbl_cancel(&conn->tasks.after_batch);
        vbl_cancel(&conn->tasks.ack);
        vbl_cancel(&conn->tasks.rails);
        vbl_cancel(&conn->tasks.put_off);
        vbl_conn_stop_showing(conn);
        return;
    }
    conn->loop = to;
    conn->stream.queue.cache = conn->stream.inbox.cache = &to->blocks;
    conn->stream.inbox.batch = &to->batch;
    conn->stream.inbox.last_batch = 0;
    vbl_send_on_loop(conn);
    vbl_list_add(&vbl_conn_loop_of(to)->conns, &conn->node);
}

vbl_conn *vbl_conn_new(struct vbl_loop *loop, const struct vbl_settings *settings,
                       const struct vbl_framing *framing, const struct vbl_role *role, size_t size)
{
    static atomic_uint made;
    const struct vbl_options *options = &settings->options;
    vbl_conn *conn = calloc(1, size);
    if (!conn)
        return NULL;
    *conn = (vbl_conn){.framing = framing,
                       .role = role,
                       .tasks = {.turn.run = take_turn,
                                 .after_batch.run = after_batch,
                                 .ack.run = send_delayed_ack,
                                 .rails.run = review_rails,
                                 .put_off.run = take_put_off_turn},
                       .status = {.state = role->dials ? VBL_CONN_DIALLING : VBL_CONN_REQUESTED,
                                  .number = ++made,
                                  .is_shown = true,
                                  .deadline.lenient = true,
                                  .watchdog = {.fire = vbl_watchdog_fire, .lenient = true}},
                       .params.max_message = options->max_message,
                       .send.quick_limit = options->send_queue,
                       .stream = {.barrier = UINT64_MAX,
                                  .first_hole = UINT64_MAX,
                                  .inbox = {.byte_mode = options->stream,
                                            .large = options->large,
                                            .large_depth = options->large_depth,
                                            .conn = conn,
                                            .user = options->user}}};
    vbl_settings_copy(&conn->settings,
                      settings); /* In the initialiser, it could leave the key on the stack. */
    vbl_list_init(&conn->links.superseded);
    vbl_list_init(&conn->links.retired);
    vbl_conn_migrate(conn, loop);
    if (framing->init)
        framing->init(conn);
    conn->row = vbl_ps_take();
    vbl_ps_write_all(conn);
    return conn;
}

void vbl_conn_free(vbl_conn *conn)
{
    vbl_conn_add_traffic(conn, &conn->loop->counters);
    vbl_budget_leave(conn);
    vbl_inbox_discard(&conn->stream.inbox);
    vbl_inbox_truncate(&conn->stream.inbox);
    vbl_inbox_release(&conn->stream.inbox);
    vbl_sendq_free(&conn->stream.queue);
    if (conn->rma)
        vbl_rma_free(conn->rma);
    vbl_conn_migrate(conn, NULL);
    free(conn->events.data);
    free(conn->shown);
    vbl_ps_give(conn->row);
    vbl_settings_drop_copy(&conn->settings);
    explicit_bzero(conn->params.secret, sizeof conn->params.secret);
    conn->loop->blocks.freed += sizeof *conn;
    free(conn);
}
