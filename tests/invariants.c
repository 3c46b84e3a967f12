/* What must hold of the library's state machines between any two steps of a loop: after each task
 * and alarm, and at the start of each vbl_wait. The simulation and the sanitized builds compile
 * this file into the library. */
#undef NDEBUG
#include <assert.h>

#include "api/peers.h"
#include "base/state.h"
#include "dial/dialler.h"
#include "listen/listener.h"

/* Of a larger loop only the newest are checked, or each step would take as long as the loop is. */
#define MAX_CHECKED 32

#define IMPLIES(premise, conclusion) assert(!(premise) || (conclusion))

void vbl_check_transition(const struct vbl_state *table, unsigned from, unsigned to)
{
    if (table[from].next & VBL_TO(to))
        return;
    char text[VBL_TEXT_MAX];
    vbl_print(text, sizeof text, "'%s' may follow '%s'", table[to].name, table[from].name);
    __assert_fail(text, __FILE__, __LINE__, __func__);
}

static void check_links(const struct vbl_list *list, unsigned states)
{
    int count = 0;
    VBL_EACH (link, struct vbl_link, list, node) {
        assert(states & VBL_TO(link->state));
        if (++count == MAX_CHECKED)
            break;
    }
}

static void check_life(const vbl_conn *conn)
{
    enum vbl_conn_state state = conn->status.state;
    bool ended = vbl_conn_has_ended(conn);
    IMPLIES(!ended, !conn->status.error.code && !conn->status.error_is_final);
    IMPLIES(ended, !conn->status.watchdog.at);
    /* Whatever waits for a peer does so under a deadline. */
    IMPLIES(state == VBL_CONN_REQUESTED || state == VBL_CONN_ACCEPTED || state == VBL_CONN_RESUMING,
            conn->status.deadline.at);
    IMPLIES(state == VBL_CONN_DIALLING, conn->status.deadline.at || !conn->dialler->choose_at);
    IMPLIES(state == VBL_CONN_RESUMING, conn->failover.lost_at && vbl_conn_can_resume(conn));
    IMPLIES(state == VBL_CONN_OPEN, !conn->failover.lost_at && !conn->status.deadline.at);
    IMPLIES(!ended, (state >= VBL_CONN_OPEN) == (conn->links.count > 0));
    IMPLIES(conn->budget.held && ended, conn->stream.inbox.block);
    IMPLIES(state == VBL_CONN_CLOSED, !conn->links.draining && !conn->budget.held);
}

static void check_sending_side(const vbl_conn *conn)
{
    enum vbl_tx_state state = conn->tx.state;
    const struct vbl_sendq *queue = &conn->stream.queue;
    bool ended = vbl_conn_has_ended(conn);
    assert((state == VBL_TX_UNACCEPTED) == (conn->status.state == VBL_CONN_REQUESTED));
    IMPLIES(ended, state != VBL_TX_OPEN);
    IMPLIES(state == VBL_TX_STOPPED, ended);
    IMPLIES(vbl_conn_is_closing(conn), conn->status.disowned);
    IMPLIES(conn->status.disowned && !ended, vbl_conn_is_closing(conn) && conn->status.watchdog.at);
    IMPLIES(state <= VBL_TX_STOPPED, !conn->tx.marks);
    IMPLIES(state == VBL_TX_END_QUEUED || state == VBL_TX_END_UNCONFIRMED,
            conn->tx.marks == VBL_RECORD_HEAD);
    IMPLIES(state == VBL_TX_CLOSE_QUEUED, conn->tx.marks >= VBL_RECORD_HEAD);
    assert(queue->base <= queue->sent && queue->sent <= queue->end);
    assert(conn->stream.acked <= queue->end);
    /* What may have to be sent again is still in the log. */
    IMPLIES(!ended && !conn->stream.no_replay, queue->base <= conn->stream.acked);
}

static void check_conn_links(const vbl_conn *conn)
{
    const struct vbl_link *active = conn->links.active;
    assert((conn->status.state == VBL_CONN_OPEN) == (active != NULL));
    if (active) {
        assert(active->state == VBL_LINK_ACTIVE && active->path->task == &conn->tasks.turn);
        assert(active->path->state == VBL_PATH_UP ||
               (active->path->raw && active->path->state == VBL_PATH_CONNECTING));
    }
    IMPLIES(conn->links.claimable, active && conn->links.claimable == active->path && !active->tls);
    IMPLIES(conn->rma, conn->rma->main.link == active);
    IMPLIES(!active, vbl_list_empty(&conn->links.superseded));
    IMPLIES(!vbl_list_empty(&conn->links.retired), vbl_listed(&conn->tasks.after_batch.node));
    IMPLIES(active && vbl_conn_has_lent(conn),
            vbl_listed(&conn->tasks.after_batch.node) || vbl_listed(&conn->tasks.ack.node));
    /* A message is taken without a turn only where a turn would have taken it whole. */
    bool takes = active && active->path->take;
    IMPLIES(takes, !active->tls && !active->wire.in.size);
    IMPLIES(takes && conn->rx.at_once_until && !vbl_conn_is_closing(conn),
            vbl_stream_at_boundary(&conn->stream, &active->wire));
    IMPLIES(conn->links.draining,
            vbl_conn_has_ended(conn) && conn->links.draining->state == VBL_LINK_DRAINING);
    check_links(&conn->links.superseded, VBL_TO(VBL_LINK_SUPERSEDED));
    check_links(&conn->links.retired, VBL_TO(VBL_LINK_RETIRED));
}

static void check_dialler(const vbl_conn *conn)
{
    const struct vbl_dialler *dialler = conn->dialler;
    assert(!dialler == vbl_conn_has_ended(conn));
    if (!dialler)
        return;
    assert(conn->status.state == (dialler->state == VBL_DIALLER_CONNECTED ? VBL_CONN_OPEN
                                  : dialler->state == VBL_DIALLER_RECONNECTING
                                      ? VBL_CONN_RESUMING
                                      : VBL_CONN_DIALLING));
    assert((dialler->state == VBL_DIALLER_CHOOSING) == (dialler->first != NULL));
    IMPLIES(dialler->first, dialler->first->state == VBL_LINK_WELCOMED);
    int asking = 0;
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_link *const *attempts = dialler->candidates[i]->attempts;
        IMPLIES(attempts[1], attempts[0]);
        for (size_t age = 0; age < 2 && attempts[age]; age++) {
            assert(attempts[age]->state <= VBL_LINK_ASKING &&
                   vbl_candidate_of(attempts[age]) == dialler->candidates[i]);
            asking += attempts[age]->state == VBL_LINK_ASKING;
        }
    }
    IMPLIES(!vbl_dialler_is_welcomed(dialler), asking <= 1);
}

static void check_accepted(const vbl_conn *conn)
{
    const struct vbl_accepted *accepted = vbl_accepted_of(conn);
    enum vbl_conn_state state = conn->status.state;
    assert(!accepted->listener == vbl_conn_has_ended(conn));
    IMPLIES(state == VBL_CONN_REQUESTED, accepted->first && accepted->listener->requested > 0);
    IMPLIES(state == VBL_CONN_ACCEPTED, accepted->listener->accepted > 0);
    IMPLIES(accepted->first,
            state <= VBL_CONN_ACCEPTED && accepted->first->state == VBL_LINK_STANDBY);
    assert(vbl_listed(&accepted->id_node) ==
           (state > VBL_CONN_REQUESTED && state < VBL_CONN_ENDED));
    IMPLIES(state == VBL_CONN_RESUMING, vbl_standby_waiting() > 0);
    check_links(&accepted->standby, VBL_TO(VBL_LINK_STANDBY));
}

static void check_listener(const vbl_listener *listener)
{
    assert(listener->requested >= 0 && listener->accepted >= 0);
    assert((size_t)listener->requested + (size_t)listener->accepted <= listener->conns);
    IMPLIES(listener->closed, listener->conns);
    for (size_t i = 0; i < VBL_KINDS; i++) {
        const struct vbl_acceptor *acceptor = &listener->acceptors[i];
        assert(!acceptor->pending_count == vbl_list_empty(&acceptor->pending));
        check_links(&acceptor->pending, VBL_TO(VBL_LINK_INCOMING) | VBL_TO(VBL_LINK_PENDING));
    }
}

static void check_peer(const vbl_peer *peer)
{
    assert((peer->state == VBL_PEER_STATE_UP) == (peer->conn != NULL));
    IMPLIES(peer->pending_ready, peer->pending);
    IMPLIES(peer->state == VBL_PEER_STATE_IDLE || peer->state == VBL_PEER_STATE_DOWN,
            !peer->queued);
}

void vbl_check_invariants(struct vbl_loop *loop)
{
    const struct vbl_list *conns = &vbl_conn_loop_of(loop)->conns, *node = conns->prev;
    for (int i = 0; i < MAX_CHECKED && node != conns; i++, node = node->prev) {
        const vbl_conn *conn = CONTAINER_OF(node, vbl_conn, node);
        (conn->role->dials ? check_dialler : check_accepted)(conn);
        check_life(conn);
        check_sending_side(conn);
        check_conn_links(conn);
    }
    check_links(&loop->draining, VBL_TO(VBL_LINK_DRAINING));
    VBL_EACH (listener, vbl_listener, &loop->listeners, node)
        check_listener(listener);
    VBL_EACH (table, vbl_peers, &loop->peer_tables, node)
        VBL_EACH (peer, vbl_peer, &table->peers, node)
            check_peer(peer);
}
