/* What a path can do with regions without help from the peer's loop. The owner exports a
 * range of a region, as a device's key or a shared mapping, and the peer then transfers by itself.
 */
#pragma once

#include <sys/uio.h>

#include "base/loop.h"

struct vbl_path;
struct vbl_export;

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
    /* Does the same for an export that the peer has finished with. That takes a device a moment,
     * but no system call, and the path notifies when it is done. */
    bool (*withdraw)(struct vbl_path *path, struct vbl_export *exported);
    /* Starts on the first bytes of the range and returns how many. They are written before any
     * bytes that are sent later arrive. When they are done, the path's `completed` is `cookie`. */
    ssize_t (*transfer)(struct vbl_path *path, bool reads, struct vbl_range range,
                        struct vbl_remote remote, uint64_t cookie);
    /* Ends every export and every transfer, and fails the path if that takes it. Returns false if
     * the peer is still in the middle of a copy. */
    bool (*stop_all)(struct vbl_path *path);
    /* The peer has ended this export. It may be NULL. */
    void (*forget)(struct vbl_path *path, struct vbl_remote remote);
    /* Works like the path's `send`, but the device takes each part that has a source from where it
     * lies. It may be NULL, and then so is the next. */
    size_t (*send_in_place)(struct vbl_path *path, const struct iovec *parts,
                            struct vbl_source *const *sources, size_t count);
    /* Returns a block that the device can send from, or NULL. */
    struct vbl_block *(*take_block)(struct vbl_path *path);
    /* A device does the work, so a transfer to an export that has ended fails the path. */
    bool by_device;
};
