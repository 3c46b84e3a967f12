/* Memory that the peer may read or write, from the grant until it is certain that it cannot. */
#include "base/system.h"
#include "rma/rma.h"

/* A device fails the whole path when it meets an ended export, so the peer is asked first. */
#define CONFIRM_TIMEOUT (1000 * VBL_MS)
#define RETRY_AFTER VBL_MS

/* A spare grant keeps its slot for the next. */
static void spare_if_done(struct vbl_rma *rma, struct vbl_grant *grant)
{
    if (!grant->raised || vbl_listed(&grant->announcement))
        return;
    grant->extent.region = NULL;
    vbl_list_add(&rma->grants.spare, &grant->node);
}

static int take_slot(struct vbl_rma *rma, struct vbl_grant **grant)
{
    struct vbl_grants *grants = &rma->grants;
    bool takes_many = vbl_rma_peer_has(rma, VBL_TAKES_BATCHES);
    if ((*grant = VBL_POP(struct vbl_grant, &grants->spare, node)))
        return 0;
    if (grants->used == (takes_many ? VBL_GRANTS_MAX : VBL_FEW_GRANTS))
        return VBL_FAIL(-ENOSPC, "a connection takes at most %zu grants%s (revoke some)",
                        grants->used,
                        takes_many ? "" : " while it is dialling, or if the peer runs 0.1.0");
    if (!(*grant = vbl_slot_new(&grants->slots, grants->used, sizeof **grant)))
        return VBL_NO_MEMORY();
    (*grant)->handle = grants->used++;
    return 0;
}

int vbl_grant_add(struct vbl_rma *rma, struct vbl_extent extent, int rights, uint64_t *handle)
{
    struct vbl_grants *grants = &rma->grants;
    struct vbl_grant *grant;
    /* The numbers start at random, so that another connection's handle does not happen to fit. */
    uint64_t serial = grants->serial;
    int code = serial ? 0 : vbl_random(&serial, sizeof serial, vbl_thread_error());
    if (code || (code = take_slot(rma, &grant)))
        return code;
    if (!grants->serial)
        grants->origin = (uintptr_t)extent.bytes - (1ULL << 62);
    grants->serial = (serial + 1) | 1ULL << 63;
    *handle = (grants->serial * VBL_GRANTS_MAX + grant->handle % VBL_GRANTS_MAX) | 1ULL << 63;
    *grant = (struct vbl_grant){.handle = *handle, .extent = extent, .rights = rights};
    vbl_region_get(extent.region);
    vbl_list_append(&grants->to_announce, &grant->announcement);
    vbl_list_append(&grants->granted, &grant->node);
    VBL_EACH_RAIL(rail, rma, 1)
    if (rail->next_grant == &grants->granted)
        rail->next_grant = &grant->node;
    vbl_rma_add_to_play(rma, extent.size);
    return 0;
}

/* Returns false if the path has no room for the export yet. */
static bool announce(struct vbl_rail *rail, struct vbl_grant *grant)
{
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rail->link);
    struct vbl_export **exported = &grant->exported[rail->index];
    struct vbl_remote remote = {0};
    if (direct && direct->export(rail->link->path, grant->extent, grant->rights, exported,
                                 &remote) == -EAGAIN)
        return false;
    if (!*exported)
        remote = (struct vbl_remote){(uintptr_t)grant->extent.bytes - rail->rma->grants.origin, 0};
    uint8_t flags = (uint8_t)(grant->rights | (*exported ? VBL_RMA_DIRECT : 0));
    if (*exported || !rail->index)
        vbl_rail_send(rail, (struct vbl_rma_header){VBL_RMA_GRANT, flags, remote.key, grant->handle,
                                                    remote.address, grant->extent.size});
    return true;
}

void vbl_grants_announce(struct vbl_rma *rma)
{
    struct vbl_grants *grants = &rma->grants;
    if (!vbl_rail_is_free(&rma->main))
        return;
    struct vbl_grant *grant = VBL_FIRST(struct vbl_grant, &grants->to_announce, announcement);
    if (grant) {
        if (grant->revoked)
            vbl_rail_send(&rma->main,
                          (struct vbl_rma_header){.kind = VBL_RMA_REVOKE, .handle = grant->handle});
        else if (!announce(&rma->main, grant))
            return;
        grant->announced = true;
        vbl_list_remove(&grant->announcement);
        spare_if_done(rma, grant);
    } else if (grants->serial && !grants->sent_ready) {
        grants->sent_ready = true;
        vbl_rail_send(&rma->main, (struct vbl_rma_header){.kind = VBL_RMA_READY,
                                                          .offset = rma->stream->received,
                                                          .size = rma->refusals.last});
    }
}

/* The main rail goes first, as the peer confirms the revocation only of what it has heard there. */
bool vbl_grants_export_next(struct vbl_rail *rail)
{
    struct vbl_list *node = rail->next_grant;
    if (node == &rail->rma->grants.granted || !vbl_link_has_device(rail->link))
        return false;
    struct vbl_grant *grant = CONTAINER_OF(node, struct vbl_grant, node);
    if (!grant->announced || (grant->exported[0] && !announce(rail, grant)))
        return false;
    rail->next_grant = node->next;
    return true;
}

/* ---- Revoking ---- */

static void mark_closed(struct vbl_rma *rma, struct vbl_grant *grant)
{
    vbl_list_move(&rma->grants.closed, &grant->node);
    vbl_rma_schedule(rma);
}

/* Returns whether all its exports have ended. */
static bool unexport(struct vbl_rma *rma, struct vbl_grant *grant)
{
    bool all = true;
    VBL_EACH_RAIL(rail, rma, 0)
    {
        struct vbl_export **exported = &grant->exported[rail->index];
        if (*exported && rail->link->path->direct->unexport(rail->link->path, *exported))
            *exported = NULL;
        all &= !*exported;
    }
    return all;
}

static void retry_closing(struct vbl_alarm *alarm);

static void try_to_close(struct vbl_rma *rma, struct vbl_grant *grant, uint64_t now)
{
    struct vbl_alarm *alarm = &rma->grants.alarm;
    bool waits = vbl_link_has_device(rma->main.link) && now < grant->deadline;
    if (!waits && unexport(rma, grant)) {
        mark_closed(rma, grant);
        return;
    }
    uint64_t at = waits ? grant->deadline : now + RETRY_AFTER;
    alarm->fire = retry_closing;
    if (!alarm->at || at < alarm->at)
        vbl_alarm_at(rma->loop, alarm, at);
}

static void retry_closing(struct vbl_alarm *alarm)
{
    struct vbl_rma *rma = CONTAINER_OF(alarm, struct vbl_rma, grants.alarm);
    uint64_t now = vbl_clock();
    VBL_EACH (grant, struct vbl_grant, &rma->grants.closing, node)
        try_to_close(rma, grant, now);
}

int vbl_grant_revoke(struct vbl_rma *rma, uint64_t handle)
{
    struct vbl_grant *grant = vbl_grant_find(rma, handle);
    if (!grant)
        return vbl_fail_const(-EBADF, "the handle is not one of this connection's grants");
    if (grant->revoked)
        return 0;
    grant->revoked = true;
    vbl_serve_stop(rma, grant);
    VBL_EACH_RAIL(rail, rma, 1)
    if (rail->next_grant == &grant->node)
        rail->next_grant = grant->node.next;
    vbl_list_remove(&grant->announcement);
    if (grant->announced)
        vbl_list_add(&rma->grants.to_announce, &grant->announcement);
    if (grant->exported[0]) {
        uint64_t now = vbl_clock();
        grant->deadline = now + CONFIRM_TIMEOUT;
        vbl_list_move(&rma->grants.closing, &grant->node);
        try_to_close(rma, grant, now);
    } else {
        mark_closed(rma, grant);
    }
    return 1;
}

int vbl_grants_on_revoked(struct vbl_rail *rail)
{
    struct vbl_grant *grant = vbl_grant_find(rail->rma, rail->header.handle);
    if (grant && grant->deadline && grant->exported[0]) {
        grant->deadline = 0;
        try_to_close(rail->rma, grant, vbl_clock());
    }
    return 0;
}

void vbl_grants_leave_rail(struct vbl_rail *rail)
{
    const struct vbl_grants *grants = &rail->rma->grants;
    for (size_t i = 0; i < grants->used; i++)
        ((struct vbl_grant *)grants->slots.at[i])->exported[rail->index] = NULL;
}

void vbl_grants_detach(struct vbl_rma *rma, bool peer_is_quiet)
{
    struct vbl_grants *grants = &rma->grants;
    grants->sent_ready = false;
    vbl_alarm_stop(rma->loop, &grants->alarm);
    VBL_EACH (grant, struct vbl_grant, &grants->closing, node)
        mark_closed(rma, grant);
    for (size_t i = 0; i < grants->used; i++) {
        struct vbl_grant *grant = grants->slots.at[i];
        if (grant->exported[0] && !peer_is_quiet && grant->extent.region->fd >= 0)
            grant->status = -EBUSY;
        grant->exported[0] = NULL;
        grant->announced = false;
        vbl_list_remove(&grant->announcement);
        if (!grant->revoked)
            vbl_list_add(&grants->to_announce, &grant->announcement);
        spare_if_done(rma, grant);
    }
}

void vbl_grants_end(struct vbl_rma *rma)
{
    VBL_EACH (grant, struct vbl_grant, &rma->grants.granted, node) {
        vbl_list_remove(&grant->announcement);
        grant->revoked = true;
        mark_closed(rma, grant);
    }
}

bool vbl_grants_raise(struct vbl_rma *rma)
{
    struct vbl_grant *grant = VBL_POP(struct vbl_grant, &rma->grants.closed, node);
    if (!grant)
        return false;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_REVOKED);
    event->status = grant->status;
    event->data = grant->extent.bytes;
    event->size = grant->extent.size;
    vbl_region_put(grant->extent.region);
    grant->raised = true;
    spare_if_done(rma, grant);
    return true;
}
