/* The dialler's state machine, and what follows when an attempt succeeds or fails. */
#include "base/state.h"
#include "dial/dialler.h"

/* On a worse path, the wait between tries at a better one doubles from the first to the second. */
#define UPGRADE_FIRST (500 * VBL_MS)
#define UPGRADE_MAX (8000 * VBL_MS)

#define TO(state) VBL_TO(VBL_DIALLER_##state)

/*   CONNECTING -> (CHOOSING) -> (REJOINING) -> CONNECTED <-> RECONNECTING
 *
 * A state in brackets may be skipped. A raw peer sends no WELCOME, so it skips CHOOSING. An upgrade
 * goes from CONNECTED to CONNECTED. The dialler is freed when its connection ends, in any state. */
static const struct vbl_state states[] = {
    [VBL_DIALLER_CONNECTING] = {"connecting", TO(CHOOSING) | TO(CONNECTED)},
    [VBL_DIALLER_CHOOSING] = {"choosing", TO(REJOINING) | TO(CONNECTED)},
    [VBL_DIALLER_REJOINING] = {"rejoining", TO(CONNECTED)},
    [VBL_DIALLER_CONNECTED] = {"connected", TO(CONNECTED) | TO(RECONNECTING)},
    [VBL_DIALLER_RECONNECTING] = {"reconnecting", TO(CONNECTED)},
};

void vbl_dialler_set_state(struct vbl_dialler *dialler, enum vbl_dialler_state state)
{
    const vbl_conn *conn = dialler->conn;
    VBL_TRANSITION(conn->loop, states, dialler->state, state, "connection %u: dialler",
                   conn->status.number);
}

void vbl_dial_use(struct vbl_candidate *candidate, struct vbl_link *link, struct vbl_control *use)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    if (link != dialler->first)
        vbl_candidate_detach(link);
    if (link != dialler->first && dialler->first)
        vbl_links_supersede(conn, dialler->first);
    dialler->first = NULL;
    dialler->current = candidate;
    dialler->current_since = conn->loop->now;
    vbl_candidate_answered(candidate);
    candidate->failures = 0;
    candidate->repeats = 0;
    vbl_dialler_set_state(dialler, VBL_DIALLER_CONNECTED);
    vbl_diag_give_reasons(conn, candidate->transport->kind, use);
    use->epoch = conn->links.epoch + 1;
    vbl_failover_switch(conn, link, use);
}

void vbl_dial_record_reason(vbl_conn *conn, enum vbl_path_kind kind, const struct vbl_error *why)
{
    struct vbl_link *link = conn->links.active;
    struct vbl_control note = {0};
    char reason[VBL_TEXT_MAX];
    vbl_print(reason, sizeof reason, "%s%s", why->from_listener ? "" : "dialler: ", why->text);
    /* A peer that has stopped reading is not told, because the packets would pile up. */
    if (!vbl_diag_set_reason(conn, kind, reason) || !link || link->wire.control_out)
        return;
    vbl_diag_give_reasons(conn, conn->diag.path.kind, &note);
    vbl_link_queue(link, VBL_PACKET_NOTE, &note);
    vbl_tx_transmit(conn, false);
}

static bool says_little(int code)
{
    return code == -ENODEV || code == -EHOSTUNREACH || code == -EAFNOSUPPORT ||
           code == -EADDRNOTAVAIL || code == -EINVAL || code == -ENOTSUP;
}

static uint64_t retry_time(const struct vbl_candidate *candidate, int code)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    /* Another host, another user or our own limit will not change. */
    if (candidate->transport->same_host && (code == -ENODEV || code == -EPERM || code == -EFBIG))
        return VBL_NEVER;
    if (dialler->state == VBL_DIALLER_RECONNECTING)
        return candidate->started_at +
               vbl_back_off(VBL_REDIAL_FIRST, candidate->failures, VBL_REDIAL_MAX);
    return dialler->conn->loop->now + vbl_back_off(UPGRADE_FIRST, candidate->failures, UPGRADE_MAX);
}

/* Attempts overlap while reconnecting, so those on a device that leads nowhere would keep all the
 * memory that may be pinned. Each that has failed stands back once, for long enough that its device
 * lets go and the starved candidate is tried again. */
static void make_room_for(const struct vbl_candidate *starved)
{
    const struct vbl_dialler *dialler = starved->dialler;
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_candidate *each = dialler->candidates[i];
        const struct vbl_link *older = each->attempts[0], *newer = each->attempts[1];
        if (each->transport->kind != starved->transport->kind || !each->last_error ||
            each->last_error == -ENOMEM || each->retry_at == VBL_NEVER ||
            (older && vbl_path_is_up(older->path)) || (newer && vbl_path_is_up(newer->path)))
            continue;
        vbl_candidate_drop_all(each);
        each->last_error = -ENOMEM;
        each->retry_at = dialler->conn->loop->now + 3 * VBL_REDIAL_MAX;
    }
}

void vbl_dial_failed(struct vbl_candidate *candidate, const struct vbl_error *error,
                     enum vbl_stage stage)
{
    struct vbl_dialler *dialler = candidate->dialler;
    const struct vbl_transport *transport = candidate->transport;
    vbl_conn *conn = dialler->conn;
    if (error->code != candidate->last_error)
        vbl_handshake_failed(conn->loop, conn, error->text);
    candidate->last_error = error->code;
    candidate->retry_at = retry_time(candidate, error->code);
    candidate->failures++;
    candidate->ever_failed = true;
    vbl_dialler_schedule(dialler);
    if (vbl_candidate_is_wanted_as_rail(candidate))
        return;
    if (error->code == -ENOMEM && !error->from_listener &&
        dialler->state == VBL_DIALLER_RECONNECTING)
        make_room_for(candidate);

    /* The first address is the likeliest, so its error stands unless another says more. */
    const struct vbl_candidate *from = dialler->error_from;
    if (!from || from == candidate || from->transport->kind != transport->kind ||
        (says_little(dialler->error.code) && !says_little(error->code) &&
         from->transport == transport)) {
        dialler->error = *error;
        dialler->error_from = candidate;
        if (!conn->links.count)
            vbl_conn_set_stage(conn, stage);
    }
    if (vbl_dialler_is_welcomed(dialler))
        vbl_dial_record_reason(conn, transport->kind, &dialler->error);
    dialler->next_start = 0;
}

void vbl_dial_fail_for_paths(vbl_conn *conn)
{
    unsigned paths = conn->settings.options.paths, rank = VBL_KINDS - 1;
    struct vbl_error error;
    vbl_error_set(&error, -ENOPROTOOPT, "the %s forbids tcp",
                  paths & vbl_kind_at(rank) ? "listener" : "dialler");
    while (rank--)
        if (paths & vbl_kind_at(rank))
            vbl_error_set(&error, error.code, "%s; no %s: %s", error.text,
                          vbl_path_name(vbl_kind_at(rank)), conn->diag.why_not[rank]);
    vbl_conn_end(conn, VBL_BYE_NO_PATH, error.code, "%s", error.text);
}
