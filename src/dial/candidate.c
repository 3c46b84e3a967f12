/* The transports and addresses that a dialler knows, and which of them it wants. */
#include <stdlib.h>

#include "dial/dialler.h"

/* ---- Attempts ---- */

void vbl_candidate_detach(struct vbl_link *link)
{
    vbl_candidate_forget(vbl_candidate_of(link), link);
    vbl_alarm_stop(link->path->loop, &link->alarm);
}

void vbl_candidate_drop(struct vbl_link *link)
{
    const struct vbl_dialler *dialler = vbl_candidate_of(link)->dialler;
    vbl_candidate_detach(link);
    /* The listener may have accepted a HELLO, and would then wait for us to resume. */
    if (link->state == VBL_LINK_ASKING && !vbl_dialler_is_welcomed(dialler) &&
        !vbl_link_error(link)->code)
        vbl_link_refuse(
            link, &(struct vbl_control){.reason = VBL_BYE_ABORTED,
                                        .text = vbl_span_of(dialler->conn->status.error.text)});
    else
        vbl_link_close(link);
}

void vbl_candidate_drop_all(struct vbl_candidate *candidate)
{
    while (candidate->attempts[0])
        vbl_candidate_drop(candidate->attempts[0]);
}

bool vbl_candidates_have_sent_hello(const struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++) {
        const struct vbl_link *link = dialler->candidates[i]->attempts[0];
        if (link && link->state == VBL_LINK_ASKING)
            return true;
    }
    return false;
}

/* ---- Which are wanted ---- */

static bool is_unneeded_fallback(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const char *preferred = candidate->transport->fallback_for;
    for (size_t i = 0; preferred && i < dialler->count; i++) {
        const struct vbl_candidate *other = dialler->candidates[i];
        if (!strcmp(other->transport->name, preferred) &&
            vbl_ip_same_host(&other->ip, &candidate->ip))
            return other->ever_answered || !other->ever_failed;
    }
    return false;
}

bool vbl_candidate_is_wanted(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const vbl_conn *conn = dialler->conn;
    const struct vbl_link *in_hand = dialler->first ? dialler->first : conn->links.active;
    if (is_unneeded_fallback(candidate) && !vbl_candidate_is_wanted_as_rail(candidate))
        return false;
    if (dialler->state == VBL_DIALLER_RECONNECTING)
        return (dialler->paths & candidate->transport->kind) && candidate->retry_at != VBL_NEVER;
    if (!in_hand)
        return true;
    /* The peer may be about to leave the old path, with the close's acknowledgement on it. */
    if (conn->links.active && conn->tx.state == VBL_TX_CLOSE_QUEUED)
        return false;
    return conn->loop->now >= candidate->avoid_until &&
           (vbl_is_better(candidate->transport->kind, in_hand->path->info.kind) ||
            vbl_candidate_is_wanted_as_rail(candidate));
}

bool vbl_candidates_any_viable(const struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++)
        if (vbl_candidate_is_wanted(dialler->candidates[i]) && !dialler->candidates[i]->last_error)
            return true;
    return dialler->lookup != NULL;
}

void vbl_candidate_answered(struct vbl_candidate *candidate)
{
    candidate->ever_answered = true;
    if (candidate->origin != VBL_ANNOUNCED)
        candidate->dialler->answered = candidate;
}

bool vbl_candidate_is_peer(const struct vbl_candidate *candidate)
{
    return candidate->ever_answered &&
           (candidate->origin == VBL_ANNOUNCED ||
            (candidate->origin == VBL_RESOLVED && !candidate->dialler->lookup));
}

/* ---- The list ---- */

/* Returns NULL if there is no room for it. */
static struct vbl_candidate *find_or_add(struct vbl_dialler *dialler, struct vbl_candidate wanted)
{
    vbl_dialler_schedule(dialler);
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_candidate *known = dialler->candidates[i];
        if (known->transport == wanted.transport && vbl_ip_same_host(&known->ip, &wanted.ip) &&
            vbl_ip_port(&known->ip) == vbl_ip_port(&wanted.ip))
            return known;
    }
    struct vbl_candidate *candidate =
        dialler->count < VBL_MAX_CANDIDATES ? malloc(sizeof *candidate) : NULL;
    if (candidate) {
        *candidate = wanted;
        candidate->dialler = dialler;
        dialler->candidates[dialler->count++] = candidate;
    }
    return candidate;
}

void vbl_candidates_add(struct vbl_dialler *dialler, const struct vbl_transport *transport,
                        const union vbl_ip *ip)
{
    struct vbl_candidate *candidate =
        find_or_add(dialler, (struct vbl_candidate){.transport = transport, .ip = *ip});
    if (candidate)
        candidate->origin = VBL_ANNOUNCED;
}

/* A name may give another of many servers each time, so the one that answered us is kept. */
static void drop_stale(struct vbl_dialler *dialler, const struct vbl_ips *ips)
{
    size_t kept = 0;
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_candidate *each = dialler->candidates[i];
        if (each->origin != VBL_ANNOUNCED)
            each->origin = vbl_ips_have(ips, &each->ip) ? VBL_RESOLVED : VBL_STALE;
        if (each->origin != VBL_STALE || each == dialler->answered) {
            dialler->candidates[kept++] = each;
            continue;
        }
        if (dialler->error_from == each)
            dialler->error_from = NULL;
        vbl_candidate_drop_all(each);
        free(each);
    }
    dialler->count = kept;
}

void vbl_candidates_resolve(struct vbl_dialler *dialler, const struct vbl_ips *ips)
{
    drop_stale(dialler, ips);
    for (size_t i = 0; i < ips->count; i++)
        find_or_add(dialler,
                    (struct vbl_candidate){.transport = vbl_first_transport(&dialler->address),
                                           .ip = ips->at[i],
                                           .origin = VBL_RESOLVED});
}
