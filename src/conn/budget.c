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
    return vbl_list_empty(list) ? NULL : CONTAINER_OF(list->next, vbl_conn, budget_node);
}

static void review(struct vbl_alarm *alarm);

static void watch_holders(struct vbl_hub *hub)
{
    const vbl_conn *holder = first(&hub->budget.holders), *waiter = first(&hub->budget.waiters);
    int timeout_ms = hub->loop.options.reassembly_timeout_ms;
    hub->budget.alarm.fire = review;
    hub->budget.alarm.lenient = true;
    if (holder && waiter && timeout_ms)
        vbl_alarm_at(&hub->loop, &hub->budget.alarm,
                     VBL_MAX(holder->budget_since, waiter->budget_since) + vbl_ms(timeout_ms));
    else
        vbl_alarm_stop(&hub->loop, &hub->budget.alarm);
}

static void review(struct vbl_alarm *alarm)
{
    struct vbl_hub *hub = CONTAINER_OF(alarm, struct vbl_hub, budget.alarm);
    vbl_conn *holder = first(&hub->budget.holders);
    vbl_conn_end(
        holder, VBL_BYE_ABORTED, -ETIMEDOUT,
        "a message of %zu bytes was not whole after %s, while others waited for its memory",
        holder->budget_held, vbl_time_text(hub->loop.options.reassembly_timeout_ms).text);
    vbl_inbox_cut(&holder->stream.inbox);
    vbl_budget_leave(holder);
}

static void move_to(vbl_conn *conn, struct vbl_list *list)
{
    vbl_list_remove(&conn->budget_node);
    vbl_list_add(list, &conn->budget_node);
    conn->budget_since = vbl_clock();
}

static void call_next(struct vbl_hub *hub)
{
    vbl_conn *next = first(&hub->budget.waiters);
    if (next)
        vbl_schedule(&hub->loop, &next->turn);
    watch_holders(hub);
}

void vbl_budget_pause(vbl_conn *conn)
{
    struct vbl_hub *hub = vbl_hub_of(conn->loop);
    if (!conn->budget_held) {
        vbl_budget_leave(conn);
        return;
    }
    move_to(conn, &hub->budget.paused);
    call_next(hub);
}

void vbl_budget_unpause(vbl_conn *conn)
{
    struct vbl_hub *hub = vbl_hub_of(conn->loop);
    if (!conn->budget_held)
        return;
    move_to(conn, conn->budget_shrunk ? &hub->budget.waiters : &hub->budget.holders);
    watch_holders(hub);
}

static size_t least_held(const vbl_conn *conn)
{
    size_t have = conn->stream.inbox.size - conn->stream.inbox.left;
    return have > conn->stream.window ? have : 0;
}

static void hold(vbl_conn *conn, size_t size, bool shrunk)
{
    vbl_hub_of(conn->loop)->budget.used += size - conn->budget_held;
    conn->budget_held = size;
    conn->budget_shrunk = shrunk;
}

/* A message that took the loop over its budget keeps its buffer for as long as the loop would stay
 * over. It could not be given another, and nothing else could finish. */
static void shrink_paused(struct vbl_hub *hub, size_t size)
{
    size_t budget = hub->loop.options.reassembly_budget, least = hub->budget.used;
    VBL_EACH (conn, vbl_conn, &hub->budget.paused, budget_node) {
        least -= conn->budget_held - least_held(conn);
    }
    VBL_EACH (conn, vbl_conn, &hub->budget.paused, budget_node) {
        if (least > budget || hub->budget.used + size <= budget)
            return;
        if (conn->budget_shrunk || !vbl_inbox_shrink(&conn->stream.inbox))
            continue;
        hold(conn, least_held(conn), true);
        if (!conn->budget_held)
            vbl_budget_leave(conn);
    }
}

static bool make_room(struct vbl_hub *hub, size_t size)
{
    size_t budget = hub->loop.options.reassembly_budget;
    if (hub->budget.used + size > budget)
        shrink_paused(hub, size);
    /* One message may go over the budget, since waiting for those that are paused could be in
     * vain. */
    bool few_paused =
        hub->budget.used <= budget || hub->budget.paused.next == hub->budget.paused.prev;
    return hub->budget.used + size <= budget ||
           (vbl_list_empty(&hub->budget.holders) && few_paused);
}

int vbl_budget_ask(vbl_conn *conn)
{
    struct vbl_hub *hub = vbl_hub_of(conn->loop);
    struct vbl_inbox *inbox = &conn->stream.inbox;
    if (inbox->size <= VBL_BLOCK_SIZE)
        return vbl_inbox_assemble(inbox);

    if (!vbl_listed(&conn->budget_node))
        conn->budget_since = conn->loop->now;
    vbl_list_add(&hub->budget.waiters, &conn->budget_node);
    bool granted =
        first(&hub->budget.waiters) == conn && make_room(hub, inbox->size - conn->budget_held);
    if (granted) {
        move_to(conn, &hub->budget.holders);
        hold(conn, inbox->size, false);
        call_next(hub);
    }
    watch_holders(hub);
    return granted ? vbl_inbox_assemble(inbox) : 0;
}

void vbl_budget_leave(vbl_conn *conn)
{
    struct vbl_hub *hub = vbl_hub_of(conn->loop);
    if (!vbl_listed(&conn->budget_node))
        return;
    vbl_list_remove(&conn->budget_node);
    hold(conn, 0, false);
    call_next(hub);
}
