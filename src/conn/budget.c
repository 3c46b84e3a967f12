/* Large messages are assembled against a budget for the whole loop, first come first served.
 * A connection holds it for one message, and while others wait, only for so long.
 *
 * A pause is the user's, so it has no time limit, and should keep nobody else waiting. A paused
 * message gives its buffer up when others need the room. From then on it counts only with the bytes
 * that have come, and not at all if they are no more than a window. */
#include "base/units.h"
#include "conn/conn.h"

static vbl_conn *first(const struct vbl_list *list)
{
    return VBL_FIRST(vbl_conn, list, budget.node);
}

static void on_timeout(struct vbl_alarm *alarm);

static void arm_timeout(struct vbl_conn_loop *shared)
{
    const vbl_conn *holder = first(&shared->reassembly.holders),
                   *waiter = first(&shared->reassembly.waiters);
    int timeout_ms = shared->loop.options.reassembly_timeout_ms;
    shared->reassembly.alarm.fire = on_timeout;
    shared->reassembly.alarm.lenient = true;
    if (holder && waiter && timeout_ms)
        vbl_alarm_at(&shared->loop, &shared->reassembly.alarm,
                     VBL_MAX(holder->budget.since, waiter->budget.since) + vbl_ms(timeout_ms));
    else
        vbl_alarm_stop(&shared->loop, &shared->reassembly.alarm);
}

static void on_timeout(struct vbl_alarm *alarm)
{
    struct vbl_conn_loop *shared = CONTAINER_OF(alarm, struct vbl_conn_loop, reassembly.alarm);
    vbl_conn *holder = first(&shared->reassembly.holders);
    /* No message is assembled while the program is away. */
    if (shared->loop.away) {
        holder->budget.since = shared->loop.now;
        arm_timeout(shared);
        return;
    }
    vbl_conn_end(
        holder, VBL_BYE_ABORTED, -ETIMEDOUT,
        "a message of %zu bytes was not whole after %s, while others waited for its memory",
        holder->budget.held, vbl_time_text(shared->loop.options.reassembly_timeout_ms).text);
    vbl_inbox_truncate(&holder->stream.inbox);
    vbl_budget_leave(holder);
}

static void requeue(vbl_conn *conn, struct vbl_list *list)
{
    vbl_list_move(list, &conn->budget.node);
    conn->budget.since = vbl_clock();
}

static void wake_next(struct vbl_conn_loop *shared)
{
    vbl_conn *next = first(&shared->reassembly.waiters);
    if (next)
        vbl_conn_schedule(next);
    arm_timeout(shared);
}

void vbl_budget_pause(vbl_conn *conn)
{
    struct vbl_conn_loop *shared = vbl_conn_loop_of(conn->loop);
    if (!conn->budget.held) {
        vbl_budget_leave(conn);
        return;
    }
    requeue(conn, &shared->reassembly.paused);
    wake_next(shared);
}

void vbl_budget_unpause(vbl_conn *conn)
{
    struct vbl_conn_loop *shared = vbl_conn_loop_of(conn->loop);
    if (!conn->budget.held)
        return;
    requeue(conn, conn->budget.shrunk ? &shared->reassembly.waiters : &shared->reassembly.holders);
    arm_timeout(shared);
}

static size_t min_held(const vbl_conn *conn)
{
    size_t have = conn->stream.inbox.size - conn->stream.inbox.left;
    return have > conn->stream.window ? have : 0;
}

static void hold(vbl_conn *conn, size_t size, bool shrunk)
{
    vbl_conn_loop_of(conn->loop)->reassembly.used += size - conn->budget.held;
    conn->budget.held = size;
    conn->budget.shrunk = shrunk;
}

/* A message that took the loop over its budget keeps its buffer for as long as the loop would stay
 * over. It could not be given another, and nothing else could finish. */
static void shrink_paused(struct vbl_conn_loop *shared, size_t size)
{
    size_t budget = shared->loop.options.reassembly_budget, min_used = shared->reassembly.used;
    VBL_EACH (conn, vbl_conn, &shared->reassembly.paused, budget.node)
        min_used -= conn->budget.held - min_held(conn);
    VBL_EACH (conn, vbl_conn, &shared->reassembly.paused, budget.node) {
        if (min_used > budget || shared->reassembly.used + size <= budget)
            return;
        if (conn->budget.shrunk || !vbl_inbox_shrink(&conn->stream.inbox))
            continue;
        hold(conn, min_held(conn), true);
        if (!conn->budget.held)
            vbl_budget_leave(conn);
    }
}

static bool make_room(struct vbl_conn_loop *shared, size_t size)
{
    size_t budget = shared->loop.options.reassembly_budget;
    if (shared->reassembly.used + size > budget)
        shrink_paused(shared, size);
    /* One message may go over the budget, since waiting for the paused could be in vain. */
    bool few_paused = shared->reassembly.used <= budget ||
                      shared->reassembly.paused.next == shared->reassembly.paused.prev;
    return shared->reassembly.used + size <= budget ||
           (vbl_list_empty(&shared->reassembly.holders) && few_paused);
}

int vbl_budget_ask(vbl_conn *conn)
{
    struct vbl_conn_loop *shared = vbl_conn_loop_of(conn->loop);
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (inbox->size <= VBL_BLOCK_SIZE)
        return vbl_inbox_assemble(inbox);

    if (!vbl_listed(&conn->budget.node))
        conn->budget.since = conn->loop->now;
    vbl_list_add(&shared->reassembly.waiters, &conn->budget.node);
    bool granted = first(&shared->reassembly.waiters) == conn &&
                   make_room(shared, inbox->size - conn->budget.held);
    if (granted) {
        requeue(conn, &shared->reassembly.holders);
        hold(conn, inbox->size, false);
        wake_next(shared);
    }
    arm_timeout(shared);
    return granted ? vbl_inbox_assemble(inbox) : 0;
}

void vbl_budget_leave(vbl_conn *conn)
{
    struct vbl_conn_loop *shared = vbl_conn_loop_of(conn->loop);
    if (!vbl_listed(&conn->budget.node))
        return;
    vbl_list_remove(&conn->budget.node);
    hold(conn, 0, false);
    wake_next(shared);
}
