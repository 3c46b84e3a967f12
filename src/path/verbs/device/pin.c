/* A region's registration with one device. It lasts until the region or the nic goes. */
#include "path/verbs/device/nic.h"

struct pin {
    struct vbl_pin base;
    struct vbl_list in_nic;
    struct vbl_nic *nic;
    struct ibv_mr *registered; /* It is NULL after a failure, which is not tried again. */
    bool raw;
};

static unsigned access_for(const struct vbl_device *device, int rights, bool raw)
{
    unsigned access = rights & (VBL_LOCAL_WRITE | VBL_REMOTE_WRITE) ? IBV_ACCESS_LOCAL_WRITE : 0;
    /* Where the device writes, a later transfer to the same bytes must not be overtaken. */
    if (!raw)
        return (access ? access : vbl_relaxed(device)) |
               (device->has_windows ? IBV_ACCESS_MW_BIND : 0);
    /* On iWARP, the answer to a READ comes as a remote write. */
    if ((rights & VBL_LOCAL_WRITE) && device->iwarp && !device->soft_iwarp)
        access |= IBV_ACCESS_REMOTE_WRITE;
    return access | vbl_remote_access(rights);
}

static void unpin(struct vbl_pin *base)
{
    struct pin *pin = (struct pin *)base;
    if (pin->registered)
        ibv_dereg_mr(pin->registered);
    vbl_list_remove(&pin->base.node);
    vbl_list_remove(&pin->in_nic);
    free(pin);
}

struct ibv_mr *vbl_pin(struct vbl_nic *nic, vbl_region *region, bool raw, struct vbl_error *error)
{
    VBL_EACH (pin, struct pin, &region->pins, base.node)
        if (pin->nic == nic && pin->raw == raw)
            return pin->registered;
    struct pin *pin = vbl_allocated(malloc(sizeof *pin), error);
    if (!pin)
        return NULL;
    const struct vbl_device *device = nic->user.device;
    *pin = (struct pin){.base.release = unpin, .nic = nic, .raw = raw};
    unsigned access = access_for(device, region->rights, raw);
    pin->registered = ibv_reg_mr(device->pd, region->memory, region->size, access);
    if (!pin->registered)
        vbl_cannot_pin(device->name, region->size, error);
    if (!pin->registered && raw) {
        free(pin);
        return NULL;
    }
    if (!pin->registered && region->loop)
        vbl_log(nic->loop, VBL_LOG_WARNING, "a region's bytes will be copied: %s", error->text);
    vbl_list_add(&region->pins, &pin->base.node);
    vbl_list_add(&nic->pins, &pin->in_nic);
    return pin->registered;
}

void vbl_nic_unpin(struct vbl_nic *nic)
{
    VBL_EACH (pin, struct pin, &nic->pins, in_nic)
        unpin(&pin->base);
}
