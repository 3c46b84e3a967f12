/* The locked-memory limit is one for the process, over all its loops and devices, and a card's
 * queues count against it as buffers do. What a connection needs is always tried, and the kernel
 * has the last word. What only makes it faster is taken while there is memory to spare.
 *
 * That means deep send queues, long completion queues, a pinned replay log and buffers for
 * bursts. Past half of the limit, new send queues are half as deep. */
#pragma once

#include "path/verbs/device/device.h"

/* Reads the limit afresh. It is SIZE_MAX if none binds this process. */
size_t vbl_memlock_read_limit(void);
/* Returns it as it was last read. */
size_t vbl_memlock_limit(void);

/* These count the library's buffers and queues. The program's regions are its own affair. */
void vbl_memlock_add(size_t size);
void vbl_memlock_remove(size_t size);
/* Returns whether so much more would still leave room for the connections to come. */
bool vbl_memlock_can_spare(size_t size);
/* Returns whether over half of the limit is used. */
bool vbl_memlock_is_short(void);

/* No verb tells what a queue pins, so these give what mlx5 does. */
size_t vbl_cq_pins(const struct vbl_device *device, unsigned entries);
size_t vbl_srq_pins(const struct vbl_device *device, unsigned entries);
size_t vbl_qp_pins(const struct vbl_device *device, const struct ibv_qp_cap *cap);

/* Explains a failure to register memory, which would have made `size` bytes pinned in all. */
int vbl_cannot_pin(const char *device, size_t size, struct vbl_error *error);
/* Explains a failure to create `what`, which a card keeps in locked memory. */
int vbl_cannot_create(struct vbl_error *error, const char *what, const char *device);

static inline size_t vbl_power_of_two(size_t at_least)
{
    size_t power = 1;
    while (power < at_least)
        power *= 2;
    return power;
}
