/* A region is memory that devices may use. Each device pins it when it first does. */
#pragma once

#include <verbline/verbline.h>

#include "base/util.h"

struct vbl_region {
    struct vbl_list node;
    struct vbl_loop *loop;
    uint8_t *memory;
    size_t size, users;
    int rights;
    int fd;               /* It is -1 unless the library allocated the memory. */
    struct vbl_list pins; /* There is one for each device that has used the region. */
};

struct vbl_pin {
    struct vbl_list node;
    /* Frees the pin. Once that returns, its device does not touch the memory. */
    void (*release)(struct vbl_pin *pin);
};

static inline bool vbl_region_holds(const vbl_region *region, const void *bytes, size_t size)
{
    size_t offset = (uintptr_t)bytes - (uintptr_t)region->memory;
    return offset <= region->size && size <= region->size - offset;
}

static inline void vbl_region_unpin(vbl_region *region)
{
    VBL_EACH (pin, struct vbl_pin, &region->pins, node)
        pin->release(pin);
}
