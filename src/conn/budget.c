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

static void arm_timeout(struct vbl_conn_table *table)
{
    const vbl_conn *holder = first(&table->reassembly.holders),
                   *waiter = first(&table->reassembly.waiters);
    int timeout_ms = table->loop.options.reassembly_timeout_ms;
    table->reassembly.alarm.fire = on_timeout;
    table->reassembly.alarm.lenient = true;
    if (holder && waiter && timeout_ms)
        vbl_alarm_at(&table->loop, &table->reassembly.alarm,
                     VBL_MAX(holder->budget.since, waiter->budget.since) + vbl_ms(timeout_ms));
    else
        vbl_alarm_stop(&table->loop, &table->reassembly.alarm);
}

static void on_timeout(struct vbl_alarm *alarm)
{
    struct vbl_conn_table *table = CONTAINER_OF(alarm, struct vbl_conn_table, reassembly.alarm);
    vbl_conn *holder = first(&table->reassembly.holders);
    vbl_conn_end(
        holder, VBL_BYE_ABORTED, -ETIMEDOUT,
        "a message of %zu bytes was not whole after %s, while others waited for its memory",
        holder->budget.held, vbl_time_text(table->loop.options.reassembly_timeout_ms).text);
    vbl_inbox_cut(&holder->stream.inbox);
    vbl_budget_leave(holder);
}

static void requeue(vbl_conn *conn, struct vbl_list *list)
{
    vbl_list_move(list, &conn->budget.node);
    conn->budget.since = vbl_clock();
}

static void wake_next(struct vbl_conn_table *table)
{
    vbl_conn *next = first(&table->reassembly.waiters);
    if (next)
        vbl_conn_schedule(next);
    arm_timeout(table);
}

void vbl_budget_pause(vbl_conn *conn)
{
    struct vbl_conn_table *table = vbl_table_of(conn->loop);
    if (!conn->budget.held) {
        vbl_budget_leave(conn);
        return;
    }
    requeue(conn, &table->reassembly.paused);
    wake_next(table);
}

void vbl_budget_unpause(vbl_conn *conn)
{
    struct vbl_conn_table *table = vbl_table_of(conn->loop);
    if (!conn->budget.held)
        return;
    requeue(conn, conn->budget.shrunk ? &table->reassembly.waiters : &table->reassembly.holders);
    arm_timeout(table);
}

static size_t min_held(const vbl_conn *conn)
{
    size_t have = conn->stream.inbox.size - conn->stream.inbox.left;
    return have > conn->stream.window ? have : 0;
}

static void hold(vbl_conn *conn, size_t size, bool shrunk)
{
    vbl_table_of(conn->loop)->reassembly.used += size - conn->budget.held;
    conn->budget.held = size;
    conn->budget.shrunk = shrunk;
}

/* A message that took the loop over its budget keeps its buffer for as long as the loop would stay
 * over. It could not be given another, and nothing else could finish. */
static void shrink_paused(struct vbl_conn_table *table, size_t size)
{
    size_t budget = table->loop.options.reassembly_budget, min_used = table->reassembly.used;
    VBL_EACH (conn, vbl_conn, &table->reassembly.paused, budget.node)
        min_used -= conn->budget.held - min_held(conn);
    VBL_EACH (conn, vbl_conn, &table->reassembly.paused, budget.node) {
        if (min_used > budget || table->reassembly.used + size <= budget)
            return;
        if (conn->budget.shrunk || !vbl_inbox_shrink(&conn->stream.inbox))
            continue;
        hold(conn, min_held(conn), true);
        if (!conn->budget.held)
            vbl_budget_leave(conn);
    }
}

static bool make_room(struct vbl_conn_table *table, size_t size)
{
    size_t budget = table->loop.options.reassembly_budget;
    if (table->reassembly.used + size > budget)
        shrink_paused(table, size);
    /* One message may go over the budget, since waiting for the paused could be in vain. */
    bool few_paused = table->reassembly.used <= budget ||
                      table->reassembly.paused.next == table->reassembly.paused.prev;
    return table->reassembly.used + size <= budget ||
           (vbl_list_empty(&table->reassembly.holders) && few_paused);
}

int vbl_budget_ask(vbl_conn *conn)
{
    struct vbl_conn_table *table = vbl_table_of(conn->loop);
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (inbox->size <= VBL_BLOCK_SIZE)
        return vbl_inbox_assemble(inbox);

    if (!vbl_listed(&conn->budget.node))
        conn->budget.since = conn->loop->now;
    vbl_list_add(&table->reassembly.waiters, &conn->budget.node);
    bool granted = first(&table->reassembly.waiters) == conn &&
                   make_room(table, inbox->size - conn->budget.held);
    if (granted) {
        requeue(conn, &table->reassembly.holders);
        hold(conn, inbox->size, false);
        wake_next(table);
    }
    arm_timeout(table);
    return granted ? vbl_inbox_assemble(inbox) : 0;
}

void vbl_budget_leave(vbl_conn *conn)
{
    struct vbl_conn_table *table = vbl_table_of(conn->loop);
    if (!vbl_listed(&conn->budget.node))
        return;
    vbl_list_remove(&conn->budget.node);
    hold(conn, 0, false);
    wake_next(table);
}
