/* What the peer has granted us. With this table a bad transfer fails by itself, where a device
 * would fail the whole path. */
#include "rma/rma.h"

struct vbl_handle *vbl_handle_find(const struct vbl_rma *rma, uint64_t number)
{
    struct vbl_handle *handle = rma ? vbl_slot_get(&rma->handles, number) : NULL;
    return handle && handle->number == number && !handle->revoked ? handle : NULL;
}

static void drop(struct vbl_rma *rma, struct vbl_handle *handle)
{
    rma->handles.at[handle->number % VBL_GRANTS_MAX] = NULL;
    vbl_list_remove(&handle->node);
    free(handle);
}

int vbl_handles_on_grant(struct vbl_rma *rma)
{
    const struct vbl_rma_header *header = &rma->header;
    struct vbl_handle *handle = vbl_slot_get(&rma->handles, header->handle);
    if (handle)
        drop(rma, handle);
    if (!(handle = vbl_slot_new(&rma->handles, header->handle, sizeof *handle)))
        return -ENOMEM;
    bool direct = (header->flags & VBL_RMA_DIRECT) && vbl_direct_ops_of(rma->link);
    *handle = (struct vbl_handle){.number = header->handle,
                                  .size = header->size,
                                  .rights = header->flags & VBL_RMA_RIGHTS,
                                  .announced = true,
                                  .direct = direct,
                                  .remote = {header->offset, header->word}};
    return 0;
}

int vbl_handles_on_revoke(struct vbl_rma *rma)
{
    struct vbl_handle *handle = vbl_handle_find(rma, rma->header.handle);
    if (!handle)
        return 0;
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rma->link);
    if (handle->direct && direct->forget)
        direct->forget(rma->link->path, handle->remote);
    handle->revoked = true;
    if (handle->direct && direct->by_device)
        vbl_list_add(&rma->to_confirm, &handle->node);
    else
        drop(rma, handle);
    return 0;
}

/* Those that were not announced again were revoked while there was no path. */
void vbl_handles_on_ready(struct vbl_rma *rma)
{
    rma->got_ready = true;
    for (size_t i = 0; i < rma->handles.size; i++) {
        struct vbl_handle *handle = rma->handles.at[i];
        if (handle && !handle->announced)
            drop(rma, handle);
    }
}

void vbl_handles_confirm_revoked(struct vbl_rma *rma)
{
    struct vbl_handle *handle = VBL_FIRST(struct vbl_handle, &rma->to_confirm, node);
    if (!handle || !vbl_rma_wire_is_free(rma) || rma->link->path->completed < handle->cookie)
        return;
    vbl_rma_send(rma, (struct vbl_rma_header){.kind = VBL_RMA_REVOKED, .handle = handle->number});
    drop(rma, handle);
}

void vbl_handles_detach(struct vbl_rma *rma)
{
    rma->got_ready = false;
    for (size_t i = 0; i < rma->handles.size; i++) {
        struct vbl_handle *handle = rma->handles.at[i];
        if (handle && handle->revoked)
            drop(rma, handle);
        else if (handle)
            handle->announced = handle->direct = false;
    }
}
