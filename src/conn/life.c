/* The connection's state machine, with the alarms and the error that go with its states. */
#include "base/state.h"
#include "conn/conn.h"

#define TO(state) VBL_TO(VBL_CONN_##state)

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
    struct vbl_life *life = &conn->life;
    VBL_TRANSITION(conn->loop, states, life->state, state, "connection %u", life->number);
    vbl_alarm_stop(conn->loop, &life->deadline);
    if (vbl_conn_has_ended(conn))
        vbl_alarm_stop(conn->loop, &life->watchdog);
    else
        life->stage = state == VBL_CONN_ACCEPTED ? VBL_STAGE_CHOOSE_PATH
                      : state == VBL_CONN_OPEN   ? VBL_STAGE_CONNECTED
                                                 : VBL_STAGE_RESUME;
}

void vbl_conn_set_stage(vbl_conn *conn, enum vbl_stage stage)
{
    conn->life.stage = stage;
}

void vbl_conn_set_deadline(vbl_conn *conn, uint64_t at, void (*fire)(struct vbl_alarm *alarm))
{
    conn->life.deadline.fire = fire;
    vbl_alarm_at(conn->loop, &conn->life.deadline, at);
}

void vbl_conn_set_error(vbl_conn *conn, const struct vbl_error *error, bool final)
{
    if (!conn->life.error_is_final)
        conn->life.error = *error;
    conn->life.error_is_final |= final;
}

void vbl_conn_set_released(vbl_conn *conn)
{
    conn->life.released = true;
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
    if (!conn->life.watchdog.at || at < conn->life.watchdog.at)
        vbl_alarm_at(conn->loop, &conn->life.watchdog, at);
}

void vbl_conn_set_idle(vbl_conn *conn)
{
    conn->life.idle = true;
}

void vbl_conn_set_busy(vbl_conn *conn)
{
    conn->life.idle = false;
    if (conn->life.state != VBL_CONN_OPEN && conn->life.state != VBL_CONN_RESUMING)
        return;
    vbl_conn_arm_watchdog(conn);
    if (conn->role->on_busy)
        conn->role->on_busy(conn);
}
