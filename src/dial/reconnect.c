/* What a dialler does when its connection has lost its link. dialler.c starts the attempts.
 *
 * It tries all of these at once: the address where the listener last answered, what the name
 * resolves to now, and what the listener announced. The name is looked up again every
 * LOOK_UP_EVERY, and its older answers are dropped. */
#include "dial/dialler.h"

/* While another path works, one that has failed under the connection is avoided for this long. */
#define AVOID_FIRST (1000 * VBL_MS)
#define AVOID_MAX (64000 * VBL_MS)
#define STABLE_AFTER (60000 * VBL_MS) /* A path that lasted this long was not flapping. */
#define LOOK_UP_EVERY (2000 * VBL_MS)

void vbl_reconnect_start(vbl_conn *conn)
{
    struct vbl_dialler *dialler = conn->dialler;
    struct vbl_candidate *lost = dialler->current;
    uint64_t now = conn->loop->now;
    vbl_dialler_set_state(dialler, VBL_DIALLER_RECONNECTING);
    if (now - dialler->current_since >= STABLE_AFTER)
        lost->flaps = 0;
    lost->avoid_until = now + vbl_back_off(AVOID_FIRST, lost->flaps++, AVOID_MAX);
    dialler->error = conn->failover.lost;
    dialler->error_from = lost;
    vbl_dial_record_reason(conn, lost->transport->kind, &dialler->error);
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_candidate *each = dialler->candidates[i];
        each->failures = 0;
        each->last_error = 0;
        if (each->retry_at != VBL_NEVER)
            each->retry_at = 0;
    }
    /* A path that dies as soon as it is used must not make us spin. */
    lost->retry_at = lost->started_at + VBL_REDIAL_FIRST;
    vbl_lookup_again(dialler);
    vbl_dialler_schedule(dialler);
}

/* Returns whether every address at which the peer has answered now has a listener with another key,
 * which cannot know the connection. A refused connect proves nothing: a proxy refuses too. */
static bool is_replaced(const struct vbl_dialler *dialler)
{
    bool replaced = false;
    for (size_t i = 0; i < dialler->count; i++) {
        const struct vbl_candidate *each = dialler->candidates[i];
        if (!vbl_candidate_is_wanted(each) || !each->ever_answered)
            continue;
        if (!vbl_candidate_is_peer(each) ||
            (each->last_error != -ENOKEY && each->last_error != -EKEYREJECTED))
            return false;
        replaced = true;
    }
    return replaced && !vbl_candidates_any_viable(dialler);
}

bool vbl_reconnect_continue(struct vbl_dialler *dialler, uint64_t now, uint64_t *wake_at)
{
    if (is_replaced(dialler)) {
        vbl_failover_give_up(dialler->conn, "the peer has been restarted with another key");
        return false;
    }
    if (now >= dialler->looked_up_at + LOOK_UP_EVERY)
        vbl_lookup_again(dialler);
    if (dialler->has_name && !dialler->lookup)
        *wake_at = VBL_MIN(*wake_at, dialler->looked_up_at + LOOK_UP_EVERY);
    return true;
}
