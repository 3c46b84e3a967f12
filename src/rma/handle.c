/* What the peer has granted us. With this table a bad transfer fails by itself, where a device
 * would fail the whole path. */
#include "rma/rma.h"

static size_t slot_of(const struct vbl_rma *rma, uint64_t number)
{
    return number &
           ((vbl_rma_peer_has(rma, VBL_TAKES_BATCHES) ? VBL_GRANTS_MAX : VBL_FEW_GRANTS) - 1);
}

struct vbl_handle *vbl_handle_find(const struct vbl_rma *rma, uint64_t number)
{
    struct vbl_handle *handle =
        rma ? vbl_slot_get(&rma->handles.slots, slot_of(rma, number)) : NULL;
    return handle && handle->number == number && !handle->revoked ? handle : NULL;
}

const struct vbl_import *vbl_import_find(const struct vbl_rail *rail, const struct vbl_op *op,
                                         uint64_t handle)
{
    static const struct vbl_import none = {.reach = VBL_BY_PACKETS};
    const struct vbl_handle *granted = op->offer ? NULL : vbl_handle_find(rail->rma, handle);
    const struct vbl_import *on_main = granted ? &granted->import : op->offer;
    if (!on_main || !rail->index)
        return on_main;
    const struct vbl_import *here = granted ? vbl_slot_get(&rail->imports, handle % VBL_GRANTS_MAX)
                                            : &rail->offers[on_main->number % VBL_OFFERS_OPEN];
    return here && here->number == on_main->number ? here : &none;
}

static void drop(struct vbl_rma *rma, struct vbl_handle *handle)
{
    rma->handles.slots.at[slot_of(rma, handle->number)] = NULL;
    vbl_list_remove(&handle->node);
    free(handle);
}

/* Transfers can go on different rails only if they are known not to touch the same memory. */
static uint64_t space_of(const struct vbl_rail *rail)
{
    enum { ADDRESSES = 1, RELATIVE_ADDRESSES };
    if (!vbl_rma_peer_has(rail->rma, VBL_TAKES_BATCHES))
        return rail->header.handle;
    return !(rail->header.flags & VBL_RMA_DIRECT) ? RELATIVE_ADDRESSES
           : vbl_link_has_device(rail->link)      ? ADDRESSES
                                                  : rail->header.handle;
}

int vbl_handles_on_grant(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    const struct vbl_rma_header *header = &rail->header;
    size_t slot = slot_of(rma, header->handle);
    struct vbl_handle *handle = vbl_slot_get(&rma->handles.slots, slot);
    /* A transfer has been planned with the size and the place that a handle had. */
    bool is_known = handle && handle->number == header->handle;
    if (is_known && handle->size != header->size)
        return -EPROTO;
    uint64_t space = is_known ? handle->space : space_of(rail);
    uint64_t place = is_known ? handle->place : header->offset;
    if (handle)
        drop(rma, handle);
    if (!(handle = vbl_slot_new(&rma->handles.slots, slot, sizeof *handle)))
        return -ENOMEM;
    const struct vbl_direct_ops *direct =
        header->flags & VBL_RMA_DIRECT ? vbl_direct_ops_of(rail->link) : NULL;
    *handle = (struct vbl_handle){.number = header->handle,
                                  .size = header->size,
                                  .space = space,
                                  .place = place,
                                  .rights = header->flags & VBL_RMA_RIGHTS,
                                  .announced = true,
                                  .exported = direct != NULL,
                                  .import = {header->handle, {header->offset, header->word}}};
    if (direct)
        handle->import.reach =
            direct->import ? direct->import(rail->link->path, &handle->import.remote, handle->size)
                           : VBL_DIRECTLY;
    vbl_rma_add_to_play(rma, header->size);
    return 0;
}

/* It may come before the main rail's GRANT, or after its REVOKE. It counts only between the two. */
int vbl_handles_on_extra_grant(struct vbl_rail *rail)
{
    const struct vbl_rma_header *header = &rail->header;
    size_t slot = header->handle % VBL_GRANTS_MAX;
    if (!vbl_link_has_device(rail->link))
        return -EPROTO;
    struct vbl_import *import = vbl_slot_get(&rail->imports, slot);
    if (!import && !(import = vbl_slot_new(&rail->imports, slot, sizeof *import)))
        return -ENOMEM;
    *import = (struct vbl_import){header->handle, {header->offset, header->word}, VBL_DIRECTLY};
    return 0;
}

int vbl_handles_on_revoke(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_handle *handle = vbl_handle_find(rma, rail->header.handle);
    if (!handle)
        return 0;
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rail->link);
    if (handle->exported && direct->forget)
        direct->forget(rail->link->path, handle->import.remote, VBL_RMA_RIGHTS);
    handle->revoked = true;
    handle->cookie = rma->slices.cookies;
    if (rma->rail_count > 1 || (handle->exported && direct->by_device))
        vbl_list_add(&rma->handles.to_confirm, &handle->node);
    else
        drop(rma, handle);
    return 0;
}

/* Those that were not announced again were revoked while there was no path. */
void vbl_handles_on_ready(struct vbl_rma *rma)
{
    rma->handles.got_ready = true;
    for (size_t i = 0; i < rma->handles.slots.size; i++) {
        struct vbl_handle *handle = rma->handles.slots.at[i];
        if (handle && !handle->announced)
            drop(rma, handle);
    }
}

void vbl_handles_confirm_revoked(struct vbl_rma *rma)
{
    struct vbl_handle *handle = VBL_FIRST(struct vbl_handle, &rma->handles.to_confirm, node);
    if (!handle || !vbl_rail_is_free(&rma->main))
        return;
    VBL_EACH_RAIL(rail, rma, 0)
    {
        const struct vbl_slice *oldest = VBL_FIRST(struct vbl_slice, &rail->direct.slices, node);
        if (oldest && oldest->cookie <= handle->cookie)
            return;
    }
    vbl_rail_send(&rma->main,
                  (struct vbl_rma_header){.kind = VBL_RMA_REVOKED, .handle = handle->number});
    drop(rma, handle);
}

void vbl_handles_detach(struct vbl_rma *rma)
{
    rma->handles.got_ready = false;
    for (size_t i = 0; i < rma->handles.slots.size; i++) {
        struct vbl_handle *handle = rma->handles.slots.at[i];
        if (handle && handle->revoked) {
            drop(rma, handle);
        } else if (handle) {
            handle->announced = handle->exported = false;
            handle->import.reach = VBL_BY_PACKETS;
        }
    }
}
