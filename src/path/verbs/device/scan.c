/* A loop scans the devices to notice that one has gone. The removal of a software device waits
 * until every process has closed it, and tells only those that have an RDMA-CM id on it. */
#include <rdma/rdma_cma.h>
#include <stdlib.h>

#include "path/verbs/device/nic.h"

#define SCAN_EVERY (5000 * VBL_MS)

static void scan_devices(struct vbl_alarm *alarm)
{
    struct vbl_rdma *rdma = CONTAINER_OF(alarm, struct vbl_rdma, scan);
    vbl_alarm_in(rdma->loop, alarm, SCAN_EVERY);
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return;
    VBL_EACH (nic, struct vbl_nic, &rdma->nics, node) {
        struct ibv_device **each = list;
        while (*each && *each != nic->user.device->context->device)
            each++;
        if (!*each)
            vbl_nic_fail(nic);
    }
    uintptr_t before = rdma->devices;
    rdma->devices = 0;
    for (struct ibv_device **each = list; *each; each++)
        rdma->devices += (uintptr_t)*each;
    ibv_free_device_list(list);

    /* librdmacm closes a device that has gone only when it lists them. */
    struct ibv_context **contexts =
        rdma->cm && rdma->devices != before ? rdma_get_devices(NULL) : NULL;
    if (contexts)
        rdma_free_devices(contexts);
}

void vbl_rdma_monitor_devices(struct vbl_rdma *rdma)
{
    if (!rdma->scan.at)
        scan_devices(&rdma->scan);
}

static void destroy_rdma(struct vbl_extension *extension)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)extension;
    if (rdma->cm)
        rdma->cm->destroy(rdma->cm);
    VBL_EACH (nic, struct vbl_nic, &rdma->nics, node)
        vbl_nic_free(nic);
    free(rdma);
}

struct vbl_rdma *vbl_rdma_get(struct vbl_loop *loop, struct vbl_error *error)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)loop->verbs;
    if (rdma || !(rdma = vbl_allocated(malloc(sizeof *rdma), error)))
        return rdma;
    *rdma = (struct vbl_rdma){
        .extension.destroy = destroy_rdma, .loop = loop, .scan.fire = scan_devices};
    vbl_list_init(&rdma->nics);
    loop->verbs = &rdma->extension;
    return rdma;
}

struct vbl_nic *vbl_nic_find(struct vbl_loop *loop, const struct ibv_device *listed)
{
    if (!loop->verbs)
        return NULL;
    VBL_EACH (nic, struct vbl_nic, &((struct vbl_rdma *)loop->verbs)->nics, node) {
        if (nic->user.device->context->device == listed && !atomic_load(&nic->user.broken))
            return nic;
    }
    return NULL;
}

struct vbl_nic *vbl_nic_get(struct vbl_loop *loop, struct ibv_device *listed,
                            const struct vbl_nic_ops *ops, struct vbl_error *error)
{
    struct vbl_rdma *rdma = vbl_rdma_get(loop, error);
    struct vbl_nic *nic = vbl_nic_find(loop, listed);
    if (!nic && rdma && (nic = vbl_nic_new(loop, listed, ops, error))) {
        vbl_list_add(&rdma->nics, &nic->node);
        vbl_rdma_monitor_devices(rdma);
    }
    return nic;
}
