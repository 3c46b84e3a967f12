/* Regions, and what a path can do with them without help from the peer's loop. The owner exports a
 * range of a region, as a device's key or a shared mapping, and the peer then transfers by itself.
 */
#pragma once

#include "base/loop.h"

struct vbl_path;
struct vbl_export;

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

struct vbl_range {
    vbl_region *region;
    uint8_t *bytes;
    size_t size;
};

/* How the other end of one path finds an exported range. */
struct vbl_remote {
    uint64_t address;
    uint32_t key;
};

/* -EAGAIN means that the path will notify when it has room. After any other error, the bytes have
 * to travel in packets. */
struct vbl_direct_ops {
    int (*export)(struct vbl_path *path, struct vbl_range range, int rights,
                  struct vbl_export **exported, struct vbl_remote *remote);
    /* Ends the export and returns true, or has to be called again. */
    bool (*unexport)(struct vbl_path *path, struct vbl_export *exported);
    /* Starts on the first bytes of the range and returns how many. They are written before any
     * bytes that are sent later arrive. When they are done, the path's `completed` is `cookie`. */
    ssize_t (*transfer)(struct vbl_path *path, bool reads, struct vbl_range range,
                        struct vbl_remote remote, uint64_t cookie);
    /* Ends every export and every transfer, and fails the path if that takes it. Returns false if
     * the peer is still in the middle of a copy. */
    bool (*stop_all)(struct vbl_path *path);
    /* The peer has ended this export. It may be NULL. */
    void (*forget)(struct vbl_path *path, struct vbl_remote remote);
    /* A device does the work, so a transfer to an export that has ended fails the path. */
    bool by_device;
};
