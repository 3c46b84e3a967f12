/* Memory that the peer may read or write, from the grant until it is certain that it cannot. */
#include <stdlib.h>

#include "base/random.h"
#include "rma/rma.h"

/* A device fails the whole path when it meets a closed window, so the peer is asked first. */
#define CONSENT_PATIENCE (1000 * VBL_MS)
#define LOOK_AGAIN VBL_MS

static void free_if_over(struct vbl_access *access, struct vbl_grant *grant)
{
    if (!grant->raised || vbl_listed(&grant->notice))
        return;
    size_t slot = grant->handle % VBL_GRANTS_MAX;
    access->grants.at[slot] = NULL;
    access->next_slot = VBL_MIN(access->next_slot, slot);
    access->grant_count--;
    free(grant);
}

static int check(vbl_conn *conn, const vbl_region *region, const void *memory, size_t size,
                 int rights)
{
    if (conn->settings.raw)
        return vbl_fail_const(-ENOTSUP, "a raw peer takes no grant (give it vbl_region_key)");
    if (!region || region->loop != conn->loop || !size || !vbl_region_holds(region, memory, size))
        return vbl_fail_const(-EINVAL, "the bytes are not inside a region of this loop");
    if (!rights || (rights & ~(region->rights & VBL_RMA_RIGHTS)))
        return vbl_fail_const(-EINVAL,
                              "a grant takes VBL_REMOTE_READ, VBL_REMOTE_WRITE or both, and "
                              "only those that its region has");
    if (!conn->may_send)
        return vbl_conn_refuse(conn, 0);
    if (conn->access && conn->access->grant_count == VBL_GRANTS_MAX)
        return VBL_FAIL(-ENOSPC, "a connection takes at most %u grants (revoke some)",
                        VBL_GRANTS_MAX);
    return 0;
}

int vbl_grant(vbl_conn *conn, vbl_region *region, void *memory, size_t size, int rights,
              uint64_t *handle)
{
    int code = check(conn, region, memory, size, rights);
    if (code)
        return code;
    struct vbl_access *access = vbl_access_of(conn);
    if (!access)
        return VBL_NO_MEMORY();
    /* From a random start, so that another connection's handle does not happen to fit. */
    uint64_t serial = access->serial;
    if (!serial && (code = vbl_random(&serial, sizeof serial, vbl_thread_error())))
        return code;
    while (vbl_slot_get(&access->grants, access->next_slot))
        access->next_slot++;
    struct vbl_grant *grant = malloc(sizeof *grant);
    if (!grant || !vbl_slot_set(&access->grants, access->next_slot, grant)) {
        free(grant);
        return VBL_NO_MEMORY();
    }
    access->serial = (serial + 1) | 1ULL << 63;
    *handle = (access->serial * VBL_GRANTS_MAX + access->next_slot) | 1ULL << 63;
    *grant =
        (struct vbl_grant){.handle = *handle, .range = {region, memory, size}, .rights = rights};
    region->users++;
    access->grant_count++;
    vbl_list_add(&access->notices, &grant->notice);
    vbl_conn_transmit(conn, false);
    return 0;
}

/* Returns false if the path has no room for the window yet. */
static bool tell_of_grant(struct vbl_access *access, struct vbl_grant *grant)
{
    const struct vbl_direct_ops *direct = vbl_direct(access->conn);
    struct vbl_remote remote = {0};
    if (direct && direct->export(access->conn->link->path, grant->range, grant->rights,
                                 &grant->window, &remote) == -EAGAIN)
        return false;
    grant->told = true;
    vbl_access_say(access, (struct vbl_rma_header){
                               VBL_RMA_GRANT,
                               (uint8_t)(grant->rights | (grant->window ? VBL_RMA_DIRECT : 0)),
                               remote.key, grant->handle, remote.address, grant->range.size});
    return true;
}

void vbl_grants_tell(struct vbl_access *access)
{
    if (!vbl_access_may_say(access))
        return;
    if (!vbl_list_empty(&access->notices)) {
        struct vbl_grant *grant = CONTAINER_OF(access->notices.next, struct vbl_grant, notice);
        if (grant->revoked)
            vbl_access_say(
                access, (struct vbl_rma_header){.kind = VBL_RMA_REVOKE, .handle = grant->handle});
        else if (!tell_of_grant(access, grant))
            return;
        vbl_list_remove(&grant->notice);
        free_if_over(access, grant);
    } else if (access->serial && !access->said_ready) {
        access->said_ready = true;
        vbl_access_say(access, (struct vbl_rma_header){.kind = VBL_RMA_READY,
                                                       .offset = access->conn->stream.received,
                                                       .size = access->last_refused});
    }
}

/* ---- Revoking ---- */

static void closed(struct vbl_access *access, struct vbl_grant *grant)
{
    grant->window = NULL;
    vbl_list_remove(&grant->node);
    vbl_list_add(&access->closed, &grant->node);
    vbl_schedule(access->conn->loop, &access->conn->turn);
}

static void look_at_closing(struct vbl_alarm *alarm);

static void try_to_close(struct vbl_access *access, struct vbl_grant *grant, uint64_t now)
{
    vbl_conn *conn = access->conn;
    const struct vbl_direct_ops *direct = vbl_direct(conn);
    bool waits = direct->by_device && !grant->consented && now < grant->deadline;
    if (!waits && direct->unexport(conn->link->path, grant->window)) {
        closed(access, grant);
        return;
    }
    uint64_t at = waits ? grant->deadline : now + LOOK_AGAIN;
    access->alarm.fire = look_at_closing;
    if (!access->alarm.at || at < access->alarm.at)
        vbl_alarm_at(conn->loop, &access->alarm, at);
}

static void look_at_closing(struct vbl_alarm *alarm)
{
    struct vbl_access *access = CONTAINER_OF(alarm, struct vbl_access, alarm);
    uint64_t now = vbl_clock();
    VBL_EACH (grant, struct vbl_grant, &access->closing, node)
        try_to_close(access, grant, now);
}

static struct vbl_grant *find(const struct vbl_access *access, uint64_t handle)
{
    struct vbl_grant *grant = access ? vbl_slot_get(&access->grants, handle) : NULL;
    return grant && grant->handle == handle ? grant : NULL;
}

int vbl_revoke(vbl_conn *conn, uint64_t handle)
{
    struct vbl_access *access = conn->access;
    struct vbl_grant *grant = find(access, handle);
    if (conn->state == VBL_CONN_ENDED)
        return 0; /* its event is on the way, or in the batch at hand */
    if (!grant)
        return vbl_fail_const(-EBADF, "the handle is not one of this connection's grants");
    if (grant->revoked)
        return 0;
    grant->revoked = true;
    vbl_serve_stop(access, grant);
    vbl_list_remove(&grant->notice);
    if (grant->told)
        vbl_list_add(&access->notices, &grant->notice);
    if (grant->window) {
        uint64_t now = vbl_clock();
        grant->deadline = now + CONSENT_PATIENCE;
        vbl_list_add(&access->closing, &grant->node);
        try_to_close(access, grant, now);
    } else {
        closed(access, grant);
    }
    vbl_conn_transmit(conn, false);
    return 0;
}

void vbl_grants_hear_consent(struct vbl_access *access)
{
    struct vbl_grant *grant = find(access, access->note.handle);
    if (!grant || !grant->revoked || !grant->window)
        return;
    grant->consented = true;
    try_to_close(access, grant, vbl_clock());
}

void vbl_grants_leave(struct vbl_access *access, bool peer_is_quiet)
{
    access->said_ready = false;
    vbl_alarm_stop(access->conn->loop, &access->alarm);
    for (size_t i = 0; i < access->grants.size; i++) {
        struct vbl_grant *grant = access->grants.at[i];
        if (!grant)
            continue;
        if (grant->window && !peer_is_quiet)
            grant->status = -EBUSY;
        if (grant->window && grant->revoked)
            closed(access, grant);
        grant->window = NULL;
        grant->told = false;
        vbl_list_remove(&grant->notice);
        if (!grant->revoked)
            vbl_list_add(&access->notices, &grant->notice);
        free_if_over(access, grant);
    }
}

void vbl_grants_end(struct vbl_access *access)
{
    VBL_EACH (grant, struct vbl_grant, &access->notices, notice) {
        vbl_list_remove(&grant->notice);
        grant->revoked = true;
        closed(access, grant);
    }
}

bool vbl_grants_raise(struct vbl_access *access)
{
    struct vbl_grant *grant = VBL_POP(struct vbl_grant, &access->closed, node);
    if (!grant)
        return false;
    struct vbl_event *event = vbl_conn_emit(access->conn, VBL_REVOKED);
    event->status = grant->status;
    event->data = grant->range.bytes;
    event->size = grant->range.size;
    grant->range.region->users--;
    grant->raised = true;
    free_if_over(access, grant);
    return true;
}
