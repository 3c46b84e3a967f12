/* The sending side's state machine, and the way from the send queue to the link. */
#include "base/state.h"
#include "conn/framing.h"

#define TO(state) VBL_TO(VBL_TX_##state)

/* A state in brackets may be skipped.
 *
 *   UNACCEPTED -> OPEN -> (END_UNCONFIRMED) -> (END_QUEUED) -> CLOSING -> CLOSE_QUEUED
 *       +----------+-> STOPPED
 *
 * It is END_UNCONFIRMED only with confirm_eof, until VBL_SHUTDOWN is raised. When the connection
 * ends, the first two states become STOPPED. The later ones stay, as they decide its status. */
static const struct vbl_state states[] = {
    [VBL_TX_UNACCEPTED] = {"unaccepted", TO(OPEN) | TO(STOPPED)},
    [VBL_TX_OPEN] = {"open", TO(END_QUEUED) | TO(END_UNCONFIRMED) | TO(CLOSING) | TO(STOPPED)},
    [VBL_TX_STOPPED] = {"stopped", 0},
    [VBL_TX_END_QUEUED] = {"end queued", TO(CLOSING)},
    [VBL_TX_END_UNCONFIRMED] = {"end unconfirmed", TO(END_QUEUED) | TO(CLOSING)},
    [VBL_TX_CLOSING] = {"closing", TO(CLOSE_QUEUED)},
    [VBL_TX_CLOSE_QUEUED] = {"close queued", 0},
};

void vbl_tx_set_state(vbl_conn *conn, enum vbl_tx_state state)
{
    VBL_TRANSITION(conn->loop, states, conn->tx.state, state, "connection %u: sending side",
                   conn->status.number);
}

void vbl_tx_transmit(vbl_conn *conn, bool ack)
{
    if (conn->status.awaits_use)
        vbl_conn_on_use(conn);
    if (!conn->links.active)
        return;
    struct vbl_tx *tx = &conn->tx;
    const struct vbl_sendq *queue = &conn->stream.queue;
    const struct vbl_path *path = conn->links.active->path;
    conn->framing->transmit(conn, ack);
    tx->flush_at = queue->end + path->flush_size;
    if (queue->sent == queue->end) {
        tx->flow = VBL_FLOWING;
    } else if (queue->sent == conn->stream.send_limit || path->out_of_credit) {
        conn->counters.credit_stalls += tx->flow != VBL_OUT_OF_CREDIT;
        tx->flow = VBL_OUT_OF_CREDIT;
    } else {
        tx->flow = VBL_BACKED_UP;
    }
    /* A turn that is to be repeated raises these events then. */
    if ((queue->freed || (tx->wants_flush && !vbl_conn_has_unsent(conn)) ||
         vbl_tx_shutdown_is_due(conn)) &&
        !(conn->tasks.repeat && conn->loop->away))
        vbl_conn_schedule(conn);
}

int vbl_tx_queue_mark(vbl_conn *conn, uint32_t mark, enum vbl_tx_state state)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    if (!vbl_sendq_prepare(queue, VBL_RECORD_HEAD, 0))
        return VBL_NO_MEMORY();
    vbl_put32(queue->room, mark);
    vbl_sendq_commit(queue, VBL_RECORD_HEAD);
    conn->tx.marks += VBL_RECORD_HEAD;
    vbl_tx_set_state(conn, state);
    vbl_tx_transmit(conn, false);
    return 0;
}

void vbl_tx_want_flush(vbl_conn *conn, bool wanted)
{
    conn->tx.wants_flush = wanted;
}

bool vbl_tx_shutdown_is_due(const vbl_conn *conn)
{
    return conn->tx.state == VBL_TX_END_UNCONFIRMED && !conn->status.disowned &&
           conn->status.state != VBL_CONN_CLOSED && !vbl_conn_awaits_confirmation(conn) &&
           conn->stream.acked == conn->stream.queue.end;
}

size_t vbl_queued(const vbl_conn *conn)
{
    VBL_ENTER(conn->loop);
    uint64_t end = conn->stream.queue.end - conn->tx.marks;
    return (size_t)(end - VBL_MIN(end, conn->stream.acked));
}
