/* What the peer has granted us. With this table a bad transfer fails by itself, where a device
 * would fail the whole path. */
#include <stdlib.h>

#include "rma/rma.h"

struct vbl_handle *vbl_handle_find(const struct vbl_access *access, uint64_t number)
{
    struct vbl_handle *handle = access ? vbl_slot_get(&access->handles, number) : NULL;
    return handle && handle->number == number && !handle->revoked ? handle : NULL;
}

static void drop(struct vbl_access *access, struct vbl_handle *handle)
{
    access->handles.at[handle->number % VBL_GRANTS_MAX] = NULL;
    vbl_list_remove(&handle->node);
    free(handle);
}

int vbl_handles_hear_grant(struct vbl_access *access)
{
    const struct vbl_rma_header *note = &access->note;
    struct vbl_handle *handle = vbl_slot_get(&access->handles, note->handle);
    if (handle)
        drop(access, handle);
    handle = malloc(sizeof *handle);
    if (!handle || !vbl_slot_set(&access->handles, note->handle, handle)) {
        free(handle);
        return -ENOMEM;
    }
    *handle =
        (struct vbl_handle){.number = note->handle,
                            .size = note->size,
                            .rights = note->flags & VBL_RMA_RIGHTS,
                            .told = true,
                            .direct = (note->flags & VBL_RMA_DIRECT) && vbl_direct(access->conn),
                            .remote = {note->offset, note->word}};
    return 0;
}

void vbl_handles_hear_revoke(struct vbl_access *access)
{
    struct vbl_handle *handle = vbl_handle_find(access, access->note.handle);
    if (!handle)
        return;
    const struct vbl_direct_ops *direct = vbl_direct(access->conn);
    if (handle->direct && direct->forget)
        direct->forget(access->conn->link->path, handle->remote);
    handle->revoked = true;
    if (handle->direct && direct->by_device)
        vbl_list_add(&access->consents, &handle->node);
    else
        drop(access, handle);
}

/* Those that were not told again were revoked while there was no path. */
void vbl_handles_hear_ready(struct vbl_access *access)
{
    access->heard_ready = true;
    for (size_t i = 0; i < access->handles.size; i++) {
        struct vbl_handle *handle = access->handles.at[i];
        if (handle && !handle->told)
            drop(access, handle);
    }
}

void vbl_handles_consent(struct vbl_access *access)
{
    if (vbl_list_empty(&access->consents) || !vbl_access_may_say(access))
        return;
    struct vbl_handle *handle = CONTAINER_OF(access->consents.next, struct vbl_handle, node);
    if (access->conn->link->path->completed < handle->cookie)
        return;
    vbl_access_say(access,
                   (struct vbl_rma_header){.kind = VBL_RMA_REVOKED, .handle = handle->number});
    drop(access, handle);
}

void vbl_handles_leave(struct vbl_access *access)
{
    access->heard_ready = false;
    for (size_t i = 0; i < access->handles.size; i++) {
        struct vbl_handle *handle = access->handles.at[i];
        if (handle && handle->revoked)
            drop(access, handle);
        else if (handle)
            handle->told = handle->direct = false;
    }
}
