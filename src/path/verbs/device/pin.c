/* A region's registration with one device, which all loops share. It lasts until the region is
 * closed, or the last loop that uses the device. */
#include "path/verbs/device/nic.h"

#define RETRY_AFTER (5000 * VBL_MS)

struct pin {
    struct vbl_pin base;
    struct vbl_device *_Atomic device; /* It is NULL unless the next three hold. */
    struct vbl_list in_device;
    struct ibv_mr *registered;
    bool raw;
    /* A failure is remembered for each loop, so that each logs it, and none tries all the time. */
    const struct vbl_nic *failed_on;
    uint64_t retry_at;
};

static void keep_all(void)
{
}

/* This lock guards the devices' lists of pins. */
VBL_GLOBAL(lists, keep_all);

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

static void deregister(struct pin *pin)
{
    ibv_dereg_mr(pin->registered);
    vbl_list_unlink(&pin->in_device);
    pin->device = NULL;
}

static void release(struct vbl_pin *base)
{
    struct pin *pin = (struct pin *)base;
    pthread_mutex_lock(&lists.lock);
    if (pin->device)
        deregister(pin);
    pthread_mutex_unlock(&lists.lock);
    free(pin);
}

void vbl_device_unpin(struct vbl_device *device)
{
    pthread_mutex_lock(&lists.lock);
    VBL_EACH (pin, struct pin, &device->pins, in_device)
        deregister(pin);
    pthread_mutex_unlock(&lists.lock);
}

static struct ibv_mr *find(const struct vbl_device *device, const vbl_region *region, bool raw)
{
    for (struct pin *pin = (struct pin *)region->pins; pin; pin = (struct pin *)pin->base.next)
        if (pin->device == device && pin->raw == raw)
            return pin->registered;
    return NULL;
}

/* Returns a pin that is not in use, or NULL if there is no memory or it is too soon to try. */
static struct pin *find_unused(const struct vbl_nic *nic, vbl_region *region, bool raw,
                               struct vbl_error *error)
{
    struct pin *unused = NULL;
    for (struct pin *pin = (struct pin *)region->pins; pin; pin = (struct pin *)pin->base.next) {
        if (!pin->device && pin->retry_at <= nic->loop->now)
            unused = pin;
        else if (!pin->device && pin->failed_on == nic && !raw)
            return NULL;
    }
    if (!unused && (unused = vbl_allocated(malloc(sizeof *unused), error))) {
        *unused = (struct pin){.base = {region->pins, release}};
        region->pins = &unused->base;
    }
    return unused;
}

static struct ibv_mr *make(struct vbl_nic *nic, vbl_region *region, bool raw,
                           struct vbl_error *error)
{
    struct vbl_device *device = nic->user.device;
    struct pin *pin = find_unused(nic, region, raw, error);
    if (!pin)
        return NULL;
    unsigned access = access_for(device, region->rights, raw);
    pin->raw = raw;
    pin->registered = ibv_reg_mr(device->pd, region->memory, region->size, access);
    if (pin->registered) {
        pthread_mutex_lock(&lists.lock);
        vbl_list_append(&device->pins, &pin->in_device);
        pin->device = device;
        pthread_mutex_unlock(&lists.lock);
        return pin->registered;
    }
    vbl_cannot_pin(device->name, region->size, error);
    pin->failed_on = nic;
    pin->retry_at = raw ? 0 : vbl_clock() + RETRY_AFTER;
    if (!raw && region->id)
        vbl_log(nic->loop, VBL_LOG_WARNING, "a region's bytes will be copied: %s", error->text);
    return NULL;
}

struct ibv_mr *vbl_pin(struct vbl_nic *nic, vbl_region *region, bool raw, struct vbl_error *error)
{
    struct ibv_mr *registered = find(nic->user.device, region, raw);
    if (registered)
        return registered;
    pthread_mutex_lock(&region->lock);
    if (!(registered = find(nic->user.device, region, raw)))
        registered = make(nic, region, raw, error);
    pthread_mutex_unlock(&region->lock);
    return registered;
}
