/* Starts a dial, and decides when each candidate is tried. Before the first link and while there is
 * one, candidates are tried in order, each with a head start on the next. */
#include "dial/dialler.h"

#include <stdlib.h>

#include "base/units.h"

/* After so many failures, only a connection that is in use tries again. */
#define IDLE_UPGRADES 3

/* Returns when the candidate's next attempt is to start. */
static uint64_t due_time(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const struct vbl_link *older = candidate->attempts[0], *newer = candidate->attempts[1];
    if (vbl_candidate_is_wanted_as_rail(candidate))
        return older ? VBL_NEVER
                     : VBL_MAX(candidate->retry_at, vbl_dial_rails_from(candidate->dialler));
    if (dialler->state != VBL_DIALLER_RECONNECTING) {
        bool tried = !vbl_dialler_is_welcomed(dialler) && candidate->started_at;
        return older || tried ? VBL_NEVER : VBL_MAX(candidate->retry_at, dialler->next_start);
    }
    if (!older)
        return candidate->retry_at;
    /* The kernel repeats a lost request only after seconds, so a new one is sent beside it. */
    if (older->path->connect_blocks ||
        (newer && (vbl_path_is_up(newer->path) || newer->path->connect_blocks)))
        return VBL_NEVER;
    return candidate->started_at + VBL_REDIAL_MAX;
}

static uint64_t traffic_of(const vbl_conn *conn)
{
    return conn->stream.queue.end + conn->stream.received + conn->counters.transfers;
}

/* Starts or drops the candidate's attempts, and returns when to look at it again. */
static uint64_t update(struct vbl_candidate *candidate, uint64_t now)
{
    static const struct vbl_error slow = {.text =
                                              "it was not up in time, and is still being tried"};
    struct vbl_dialler *dialler = candidate->dialler;
    enum vbl_path_kind kind = candidate->transport->kind;
    if (!vbl_candidate_is_wanted(candidate)) {
        vbl_candidate_drop_all(candidate);
        return candidate->avoid_until > now ? candidate->avoid_until : VBL_NEVER;
    }
    /* What the peer's devices do to our memory does not show as traffic. */
    bool is_lost_rail = candidate->ever_answered && vbl_candidate_is_wanted_as_rail(candidate);
    if (dialler->state == VBL_DIALLER_CONNECTED && candidate->failures >= IDLE_UPGRADES &&
        !is_lost_rail && candidate->traffic == traffic_of(dialler->conn)) {
        vbl_conn_set_idle(dialler->conn);
        return VBL_NEVER;
    }
    if (due_time(candidate) <= now) {
        if (dialler->first && !candidate->started_at &&
            (!dialler->error_from || dialler->error_from->transport->kind != kind))
            vbl_dial_record_reason(dialler->conn, kind, &slow);
        candidate->started_at = now;
        candidate->traffic = traffic_of(dialler->conn);
        dialler->next_start = now + VBL_HEAD_START;
        vbl_attempt_start(candidate);
    }
    /* It may have waited for another link's HELLO to fail. */
    struct vbl_link *link = candidate->attempts[0];
    if (link && link->state == VBL_LINK_QUEUED && !vbl_candidates_have_sent_hello(dialler))
        vbl_path_notify(link->path);
    return due_time(candidate);
}

/* Settles for the WELCOMED link, or fails the dial, once nothing better is to be expected. Returns
 * whether the dialler lives on. */
static bool choose(struct vbl_dialler *dialler, uint64_t now, uint64_t *wake_at)
{
    bool viable = vbl_candidates_any_viable(dialler);
    if (vbl_dialler_may_use_first(dialler)) {
        if (!viable || now >= dialler->choose_at)
            vbl_dial_use(vbl_candidate_of(dialler->first), dialler->first,
                         &(struct vbl_control){0});
        else
            *wake_at = VBL_MIN(*wake_at, dialler->choose_at);
        return true;
    }
    if (!viable && dialler->first)
        vbl_dial_fail_for_paths(dialler->conn);
    else if (!viable)
        vbl_conn_end(dialler->conn, VBL_BYE_ABORTED, dialler->error.code, "%s",
                     dialler->error.text);
    return viable;
}

static void run(struct vbl_task *task)
{
    struct vbl_dialler *dialler = CONTAINER_OF(task, struct vbl_dialler, task);
    struct vbl_loop *loop = dialler->conn->loop;
    uint64_t now = loop->now = vbl_clock(), wake_at = VBL_NEVER;
    task->background = false; /* Dials begin in turn, and one that has begun goes ahead of those. */
    for (size_t i = 0; i < dialler->count; i++) {
        uint64_t at = update(dialler->candidates[i], now);
        wake_at = VBL_MIN(wake_at, at);
    }
    bool lives = dialler->state == VBL_DIALLER_RECONNECTING
                     ? vbl_reconnect_continue(dialler, now, &wake_at)
                     : dialler->state == VBL_DIALLER_CONNECTED || choose(dialler, now, &wake_at);
    if (lives && wake_at == VBL_NEVER)
        vbl_alarm_stop(loop, &dialler->alarm);
    else if (lives)
        vbl_alarm_at(loop, &dialler->alarm, wake_at);
}

static void on_alarm(struct vbl_alarm *alarm)
{
    vbl_dialler_schedule(CONTAINER_OF(alarm, struct vbl_dialler, alarm));
}

static void on_deadline(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, status.deadline);
    struct vbl_dialler *dialler = conn->dialler;
    if (vbl_dialler_may_use_first(dialler)) {
        dialler->choose_at = 0; /* No time is left to wait for a better path. */
        vbl_dialler_schedule(dialler);
        return;
    }
    for (size_t i = 0; i < dialler->count; i++)
        if (dialler->candidates[i]->attempts[0])
            vbl_conn_set_stage(conn, dialler->candidates[i]->attempts[0]->path->stage);
    conn->counters.handshake_errors++;
    vbl_conn_end(conn, VBL_BYE_TIMED_OUT, -ETIMEDOUT,
                 "no answer from %s within %s, at the step '%s' (check that it is up and that no "
                 "firewall is in the way)",
                 *conn->diag.path.remote ? conn->diag.path.remote : dialler->address.host,
                 vbl_time_text(conn->settings.options.timeout_ms).text,
                 vbl_stage_names[conn->status.stage]);
}

static void on_busy(vbl_conn *conn)
{
    vbl_dialler_schedule(conn->dialler);
}

static void on_end(vbl_conn *conn, enum vbl_bye reason)
{
    (void)reason;
    struct vbl_dialler *dialler = conn->dialler;
    for (size_t i = 0; i < dialler->count; i++) {
        vbl_candidate_drop_all(dialler->candidates[i]);
        free(dialler->candidates[i]);
    }
    vbl_cancel(&dialler->task);
    vbl_alarm_stop(conn->loop, &dialler->alarm);
    vbl_lookup_cancel(dialler);
    if (dialler->first)
        vbl_link_refuse(dialler->first,
                        &(struct vbl_control){.reason = VBL_BYE_ABORTED,
                                              .text = vbl_span_of(conn->status.error.text)});
    conn->dialler = NULL;
    free(dialler->data);
    free(dialler);
}

static int start(vbl_conn *conn, const struct vbl_address *address, struct vbl_span data)
{
    struct vbl_dialler *dialler = conn->dialler = calloc(1, sizeof *dialler);
    if (!dialler)
        return VBL_NO_MEMORY();
    dialler->conn = conn;
    dialler->address = *address;
    dialler->data = vbl_block_copy(data);
    dialler->task = (struct vbl_task){.run = run, .background = true};
    dialler->alarm.fire = on_alarm;
    vbl_error_set(&dialler->error, -ENOMEM, "out of memory"); /* It stands if nothing is tried. */
    VBL_EACH_TRANSPORT (row) {
        struct vbl_error why;
        vbl_error_set(&why, -EPERM, "%s", vbl_settings_why_not(&conn->settings, row->kind));
        if (!(conn->settings.options.paths & row->kind))
            vbl_dial_record_reason(conn, row->kind, &why);
    }
    int code = dialler->data ? vbl_lookup_start(dialler) : VBL_NO_MEMORY();
    if (code)
        on_end(conn, VBL_BYE_ABORTED);
    return code;
}

int vbl_dialler_start(struct vbl_loop *loop, const struct vbl_address *address,
                      const struct vbl_settings *settings, const struct vbl_framing *framing,
                      struct vbl_span data, vbl_conn **conn)
{
    static const struct vbl_role role = {true, vbl_reconnect_start, on_busy, on_end};
    vbl_conn *made = vbl_conn_new(loop, settings, framing, &role, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    int code = start(made, address, data);
    if (code) {
        vbl_conn_free(made);
        return code;
    }
    vbl_tx_set_state(made, VBL_TX_OPEN);
    vbl_conn_set_deadline(made, vbl_clock() + vbl_ms(settings->options.timeout_ms), on_deadline);
    *conn = made;
    return 0;
}
