/* What a path can do with regions without help from the peer's loop. The owner exports an extent of
 * a region, as a device's key or a shared mapping, and the peer then transfers by itself. */
#pragma once

#include <sys/uio.h>

#include "base/loop.h"

#define VBL_PIECES_MAX 32U /* One transfer is given at most so many pieces, and 1 MiB in all. */

struct vbl_path;
struct vbl_export;

struct vbl_extent {
    vbl_region *region;
    uint8_t *bytes;
    size_t size;
};

/* How the other end of one path finds an exported extent. */
struct vbl_remote {
    uint64_t address;
    uint32_t key;
};

struct vbl_piece {
    struct vbl_extent local;
    struct vbl_remote remote;
};

struct vbl_pieces {
    bool reads;
    uint64_t left; /* Their op has so many bytes to go. */
    unsigned count;
    struct vbl_piece at[VBL_PIECES_MAX];
};

/* How bytes of the peer's can be reached. */
enum vbl_reach {
    VBL_BY_PACKETS,
    VBL_DIRECTLY,
    VBL_EITHER_WAY, /* `transfer` takes only the reads at which it is faster than packets. */
};

/* -EAGAIN means that the path will notify when it can go on. After any other error, the bytes have
 * to travel in packets. */
struct vbl_direct_ops {
    /* With no rights, the export only has the peer map the extent, so that messages can be lent. */
    int (*export)(struct vbl_path *path, struct vbl_extent extent, int rights,
                  struct vbl_export **exported, struct vbl_remote *remote);
    /* Ends the export and returns true, or has to be called again. */
    bool (*unexport)(struct vbl_path *path, struct vbl_export *exported);
    /* Does the same for an export that the peer has finished with. That takes a device a moment,
     * but no system call, and the path notifies when it is done. */
    bool (*withdraw)(struct vbl_path *path, struct vbl_export *exported);
    /* Starts on the first pieces and returns how many. They are written before any bytes that are
     * sent later arrive. When they are done, the path's `completed` is `cookie`. */
    int (*transfer)(struct vbl_path *path, const struct vbl_pieces *pieces, uint64_t cookie);
    /* Ends every export and every transfer, and fails the path if that takes it. Returns false if
     * the peer is still in the middle of a copy. */
    bool (*stop_all)(struct vbl_path *path);

    /* A path that maps memory has these three. */

    /* Takes up the peer's export of `size` bytes. If they can be reached VBL_DIRECTLY, the address
     * in `remote` has become ours for them, until `forget` or the path's close. */
    enum vbl_reach (*import)(struct vbl_path *path, struct vbl_remote *remote, uint64_t size);
    /* The peer has ended an export that `import` was given, and which had these rights. */
    void (*forget)(struct vbl_path *path, struct vbl_remote remote, int rights);
    /* Tells the peer that we have left the path, and returns whether it has too. */
    bool (*hang_up)(struct vbl_path *path);

    /* A device has these. */

    /* Works like the path's `send`, but the device takes each part that has a source from where it
     * lies. */
    size_t (*send_in_place)(struct vbl_path *path, const struct iovec *parts,
                            struct vbl_source *const *sources, size_t count);
    /* Returns a block that the device can send from, or NULL. */
    struct vbl_block *(*take_block)(struct vbl_path *path);
    /* A transfer to an export that has ended fails the path. */
    bool by_device;
};
