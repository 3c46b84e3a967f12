/* This is all that the library knows about particular drivers, from reading their source. What can
 * be found out by trying is left to features.c. */
#pragma once

#include "path/verbs/device/loader.h"

struct vbl_driver {
    const char *name;
    /* Either names it: the start of its PCI driver's name, or the device's vendor_id. */
    const char *module;
    uint32_t vendor_id;
    bool soft;                      /* Its queues are the kernel's memory, and are not pinned. */
    uint32_t max_inline;            /* This is 0 if creating a queue pair shows the limit. */
    const char *no_inline, *no_srq; /* These say why the feature must not be used. */
    bool fences_sends_only;
    bool needs_own_cq;          /* A CQ cannot be polled once a queue pair of it is destroyed. */
    bool cannot_destroy_opened; /* This is about a handle from ibv_open_qp. */
};

/* Returns NULL for a driver that is not in the table. `module` gets its PCI driver's name. */
const struct vbl_driver *vbl_driver_find(const struct ibv_device *listed, uint32_t vendor_id,
                                         char module[static 32]);

/* Returns the NUMA node that the device is attached to, or -1. */
int vbl_device_node(const struct ibv_device *listed);
