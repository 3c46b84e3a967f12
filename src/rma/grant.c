/* Memory that the peer may read or write, from the grant until it is certain that it cannot. */
#include "base/system.h"
#include "rma/rma.h"

/* A device fails the whole path when it meets an ended export, so the peer is asked first. */
#define CONFIRM_TIMEOUT (1000 * VBL_MS)
#define RETRY_AFTER VBL_MS

static void free_if_done(struct vbl_rma *rma, struct vbl_grant *grant)
{
    if (!grant->raised || vbl_listed(&grant->announcement))
        return;
    size_t slot = grant->handle % VBL_GRANTS_MAX;
    rma->grants.at[slot] = NULL;
    rma->next_slot = VBL_MIN(rma->next_slot, slot);
    free(grant);
}

int vbl_grant_add(struct vbl_rma *rma, struct vbl_range range, int rights, uint64_t *handle)
{
    while (rma->next_slot < VBL_GRANTS_MAX && vbl_slot_get(&rma->grants, rma->next_slot))
        rma->next_slot++;
    if (rma->next_slot == VBL_GRANTS_MAX)
        return VBL_FAIL(-ENOSPC, "a connection takes at most %u grants (revoke some)",
                        VBL_GRANTS_MAX);
    /* The numbers start at random, so that another connection's handle does not happen to fit. */
    uint64_t serial = rma->serial;
    int code = serial ? 0 : vbl_random(&serial, sizeof serial, vbl_thread_error());
    if (code)
        return code;
    struct vbl_grant *grant = vbl_slot_new(&rma->grants, rma->next_slot, sizeof *grant);
    if (!grant)
        return VBL_NO_MEMORY();
    rma->serial = (serial + 1) | 1ULL << 63;
    *handle = (rma->serial * VBL_GRANTS_MAX + rma->next_slot) | 1ULL << 63;
    *grant = (struct vbl_grant){.handle = *handle, .range = range, .rights = rights};
    range.region->users++;
    vbl_list_add(&rma->to_announce, &grant->announcement);
    return 0;
}

/* Returns false if the path has no room for the export yet. */
static bool announce(struct vbl_rma *rma, struct vbl_grant *grant)
{
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rma->link);
    struct vbl_remote remote = {0};
    if (direct && direct->export(rma->link->path, grant->range, grant->rights, &grant->exported,
                                 &remote) == -EAGAIN)
        return false;
    grant->announced = true;
    uint8_t flags = (uint8_t)(grant->rights | (grant->exported ? VBL_RMA_DIRECT : 0));
    vbl_rma_send(rma, (struct vbl_rma_header){VBL_RMA_GRANT, flags, remote.key, grant->handle,
                                              remote.address, grant->range.size});
    return true;
}

void vbl_grants_announce(struct vbl_rma *rma)
{
    if (!vbl_rma_wire_is_free(rma))
        return;
    struct vbl_grant *grant = VBL_FIRST(struct vbl_grant, &rma->to_announce, announcement);
    if (grant) {
        if (grant->revoked)
            vbl_rma_send(rma,
                         (struct vbl_rma_header){.kind = VBL_RMA_REVOKE, .handle = grant->handle});
        else if (!announce(rma, grant))
            return;
        vbl_list_remove(&grant->announcement);
        free_if_done(rma, grant);
    } else if (rma->serial && !rma->sent_ready) {
        rma->sent_ready = true;
        vbl_rma_send(rma, (struct vbl_rma_header){.kind = VBL_RMA_READY,
                                                  .offset = rma->stream->received,
                                                  .size = rma->last_refused});
    }
}

/* ---- Revoking ---- */

static void mark_closed(struct vbl_rma *rma, struct vbl_grant *grant)
{
    grant->exported = NULL;
    vbl_list_move(&rma->closed, &grant->node);
    vbl_schedule(rma->loop, rma->task);
}

static void retry_closing(struct vbl_alarm *alarm);

static void try_to_close(struct vbl_rma *rma, struct vbl_grant *grant, uint64_t now)
{
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rma->link);
    bool waits = direct->by_device && now < grant->deadline;
    if (!waits && direct->unexport(rma->link->path, grant->exported)) {
        mark_closed(rma, grant);
        return;
    }
    uint64_t at = waits ? grant->deadline : now + RETRY_AFTER;
    rma->alarm.fire = retry_closing;
    if (!rma->alarm.at || at < rma->alarm.at)
        vbl_alarm_at(rma->loop, &rma->alarm, at);
}

static void retry_closing(struct vbl_alarm *alarm)
{
    struct vbl_rma *rma = CONTAINER_OF(alarm, struct vbl_rma, alarm);
    uint64_t now = vbl_clock();
    VBL_EACH (grant, struct vbl_grant, &rma->closing, node)
        try_to_close(rma, grant, now);
}

static struct vbl_grant *find(const struct vbl_rma *rma, uint64_t handle)
{
    struct vbl_grant *grant = rma ? vbl_slot_get(&rma->grants, handle) : NULL;
    return grant && grant->handle == handle ? grant : NULL;
}

int vbl_grant_revoke(struct vbl_rma *rma, uint64_t handle)
{
    struct vbl_grant *grant = find(rma, handle);
    if (!grant)
        return vbl_fail_const(-EBADF, "the handle is not one of this connection's grants");
    if (grant->revoked)
        return 0;
    grant->revoked = true;
    int code = vbl_serve_stop(rma, grant);
    vbl_list_remove(&grant->announcement);
    if (grant->announced)
        vbl_list_add(&rma->to_announce, &grant->announcement);
    if (grant->exported) {
        uint64_t now = vbl_clock();
        grant->deadline = now + CONFIRM_TIMEOUT;
        vbl_list_add(&rma->closing, &grant->node);
        try_to_close(rma, grant, now);
    } else {
        mark_closed(rma, grant);
    }
    return code ? code : 1;
}

int vbl_grants_on_revoked(struct vbl_rma *rma)
{
    struct vbl_grant *grant = find(rma, rma->header.handle);
    if (grant && grant->revoked && grant->exported) {
        grant->deadline = 0;
        try_to_close(rma, grant, vbl_clock());
    }
    return 0;
}

void vbl_grants_detach(struct vbl_rma *rma, bool peer_is_quiet)
{
    rma->sent_ready = false;
    vbl_alarm_stop(rma->loop, &rma->alarm);
    for (size_t i = 0; i < rma->grants.size; i++) {
        struct vbl_grant *grant = rma->grants.at[i];
        if (!grant)
            continue;
        if (grant->exported && !peer_is_quiet)
            grant->status = -EBUSY;
        if (grant->exported && grant->revoked)
            mark_closed(rma, grant);
        grant->exported = NULL;
        grant->announced = false;
        vbl_list_remove(&grant->announcement);
        if (!grant->revoked)
            vbl_list_add(&rma->to_announce, &grant->announcement);
        free_if_done(rma, grant);
    }
}

void vbl_grants_end(struct vbl_rma *rma)
{
    VBL_EACH (grant, struct vbl_grant, &rma->to_announce, announcement) {
        vbl_list_remove(&grant->announcement);
        grant->revoked = true;
        mark_closed(rma, grant);
    }
}

bool vbl_grants_raise(struct vbl_rma *rma)
{
    struct vbl_grant *grant = VBL_POP(struct vbl_grant, &rma->closed, node);
    if (!grant)
        return false;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_REVOKED);
    event->status = grant->status;
    event->data = grant->range.bytes;
    event->size = grant->range.size;
    grant->range.region->users--;
    grant->raised = true;
    free_if_done(rma, grant);
    return true;
}
