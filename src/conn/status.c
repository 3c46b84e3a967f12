/* The connection's state machine, with the alarms and the error that go with its states. */
#include "base/state.h"
#include "conn/conn.h"

#define TO(state) VBL_TO(VBL_CONN_##state)

/* Any state before ENDED can lead to it, always in end.c. A better path goes from OPEN to OPEN.
 *
 *   DIALLING -----------------+
 *                             v
 *   REQUESTED -> ACCEPTED -> OPEN <-> RESUMING          any -> ENDED -> CLOSED */
static const struct vbl_state states[] = {
    [VBL_CONN_DIALLING] = {"dialling", TO(OPEN) | TO(ENDED)},
    [VBL_CONN_REQUESTED] = {"requested", TO(ACCEPTED) | TO(ENDED)},
    [VBL_CONN_ACCEPTED] = {"accepted", TO(OPEN) | TO(ENDED)},
    [VBL_CONN_OPEN] = {"open", TO(OPEN) | TO(RESUMING) | TO(ENDED)},
    [VBL_CONN_RESUMING] = {"resuming", TO(OPEN) | TO(ENDED)},
    [VBL_CONN_ENDED] = {"ended", TO(CLOSED)},
    [VBL_CONN_CLOSED] = {"closed", 0},
};

void vbl_conn_set_state(vbl_conn *conn, enum vbl_conn_state state)
{
    struct vbl_status *status = &conn->status;
    VBL_TRANSITION(conn->loop, states, status->state, state, "connection %u", status->number);
    vbl_alarm_stop(conn->loop, &status->deadline);
    if (vbl_conn_has_ended(conn))
        vbl_alarm_stop(conn->loop, &status->watchdog);
    else
        status->stage = state == VBL_CONN_ACCEPTED ? VBL_STAGE_CHOOSE_PATH
                        : state == VBL_CONN_OPEN   ? VBL_STAGE_CONNECTED
                                                   : VBL_STAGE_RESUME;
    vbl_ps_write_all(conn);
}

void vbl_conn_set_stage(vbl_conn *conn, enum vbl_stage stage)
{
    conn->status.stage = stage;
}

void vbl_conn_set_deadline(vbl_conn *conn, uint64_t at, void (*fire)(struct vbl_alarm *alarm))
{
    conn->status.deadline.fire = fire;
    vbl_alarm_at(conn->loop, &conn->status.deadline, at);
}

void vbl_conn_set_error(vbl_conn *conn, const struct vbl_error *error, bool final)
{
    if (!conn->status.error_is_final)
        conn->status.error = *error;
    conn->status.error_is_final |= final;
}

void vbl_conn_replace_error(vbl_conn *conn, const struct vbl_error *error)
{
    conn->status.error = *error;
    conn->status.error_is_final = true;
}

void vbl_conn_set_disowned(vbl_conn *conn)
{
    conn->status.disowned = true;
}

/* The watchdog looks now and then, so that sending need not read the clock. */
void vbl_conn_arm_watchdog(vbl_conn *conn)
{
    const struct vbl_options *options = &conn->settings.options;
    uint64_t limit = options->ack_deadline_ms ? vbl_ms(options->ack_deadline_ms) : VBL_NEVER;
    if (vbl_conn_is_closing(conn))
        limit = VBL_MIN(limit, vbl_ms(options->linger_ms));
    if (limit == VBL_NEVER)
        return;
    uint64_t at = vbl_clock() + limit / 8;
    if (!conn->status.watchdog.at || at < conn->status.watchdog.at)
        vbl_alarm_at(conn->loop, &conn->status.watchdog, at);
}

void vbl_conn_set_idle(vbl_conn *conn)
{
    conn->status.idle = true;
}

void vbl_conn_set_busy(vbl_conn *conn)
{
    conn->status.idle = false;
    if (conn->status.state != VBL_CONN_OPEN && conn->status.state != VBL_CONN_RESUMING)
        return;
    vbl_conn_arm_watchdog(conn);
    if (conn->role->on_busy)
        conn->role->on_busy(conn);
}

static void show_now(struct vbl_task *task)
{
    vbl_conn *conn = CONTAINER_OF(task, vbl_conn, status.show);
    vbl_ps_write_figures(conn);
    conn->status.is_shown = true;
}

/* It writes at once too, as the program may be about to get stuck. The loop is not woken for it. */
void vbl_conn_show(vbl_conn *conn)
{
    if (!conn->status.is_shown)
        return;
    vbl_ps_write_figures(conn);
    conn->status.is_shown = false;
    conn->status.show.run = show_now;
    vbl_list_add(&conn->loop->idle, &conn->status.show.node);
}

void vbl_conn_stop_showing(vbl_conn *conn)
{
    vbl_cancel(&conn->status.show);
    conn->status.is_shown = true;
}

void vbl_conn_on_use(vbl_conn *conn)
{
    vbl_conn_show(conn);
    if (conn->status.idle)
        vbl_conn_set_busy(conn);
}
