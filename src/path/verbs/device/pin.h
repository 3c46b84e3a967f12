/* A region's registration with one device. It lasts until the region or the nic goes. */
#pragma once

#include "path/direct.h"
#include "path/verbs/device/nic.h"

/* Registers the region at its first use. Only for a raw peer does it get remote rights. */
struct ibv_mr *vbl_pin(struct vbl_nic *nic, vbl_region *region, bool raw, struct vbl_error *error);
void vbl_nic_unpin(struct vbl_nic *nic);

static inline unsigned vbl_remote_access(int rights)
{
    return (rights & VBL_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0U) |
           (rights & VBL_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0U);
}

static inline bool vbl_has_windows(const struct vbl_device *device)
{
    return device->limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B;
}
