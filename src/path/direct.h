/* Regions, and what a path can do with them without help from the peer's loop. */
#pragma once

#include "base/loop.h"

struct vbl_path;
struct vbl_window;

struct vbl_region {
    struct vbl_list node;
    struct vbl_loop *loop;
    uint8_t *memory;
    size_t size, users;
    int rights;
    int fd;               /* of memory that the library allocated, or -1 */
    struct vbl_list pins; /* one for each device that has used it */
};

/* Once it returns, no device touches the memory. */
void vbl_region_unpin(vbl_region *region);

static inline bool vbl_region_holds(const vbl_region *region, const void *bytes, size_t size)
{
    size_t offset = (uintptr_t)bytes - (uintptr_t)region->memory;
    return offset <= region->size && size <= region->size - offset;
}

struct vbl_piece {
    vbl_region *region;
    uint8_t *bytes;
    size_t size;
};

/* How the other end of one path finds a window. */
struct vbl_far {
    uint64_t address;
    uint32_t key;
};

/* -EAGAIN means that the path will notify when it has room. After any other error, the bytes have
 * to travel in packets. */
struct vbl_direct_ops {
    int (*expose)(struct vbl_path *path, struct vbl_piece piece, int rights,
                  struct vbl_window **window, struct vbl_far *far);
    /* Closes the window and returns true, or has to be asked again. */
    bool (*conceal)(struct vbl_path *path, struct vbl_window *window);
    /* Starts on the first bytes of the piece and returns how many. They are written before any
     * bytes that are sent later arrive. When they are done, the path's `completed` is `cookie`. */
    ssize_t (*move)(struct vbl_path *path, bool reads, struct vbl_piece piece, struct vbl_far far,
                    uint64_t cookie);
    /* Closes every window and stops every move, failing the path if need be. Returns false if the
     * peer is still in the midst of a copy. */
    bool (*halt)(struct vbl_path *path);
    /* The peer has closed this window. May be NULL. */
    void (*forget)(struct vbl_path *path, struct vbl_far far);
    /* A device does the work, and a move through a closed window fails the path. */
    bool by_device;
};
