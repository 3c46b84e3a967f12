/* The shared-memory path: a ring each way, and a Unix socket for wake-ups and the hang-up. */
#pragma once

#include "path/shm/copier.h"
#include "path/shm/ring.h"

/* The dialler writes the first ring. */
#define VBL_SHM_BYTES (2 * sizeof(struct vbl_ring))

#define VBL_SHM_LAYOUT 1 /* the byte that goes with a descriptor */

struct vbl_shm {
    struct vbl_path path;
    struct vbl_ring_writer out;
    struct vbl_ring_reader in;
    uint64_t released; /* where the reader was when it last gave records back */
    struct vbl_copier copier;
    struct vbl_poller poller;
    bool full;    /* a send was cut short */
    bool answers; /* a record has come since our last one */
    bool resting; /* the peer has been asked for wake-ups */
    struct vbl_io io;
    struct vbl_alarm second_look;
    struct vbl_ring *rings;

    /* trim.c */
    struct vbl_alarm trim;
    uint64_t trimmed_at; /* the position up to which our ring's pages have been given back */
    uint64_t seen_at;    /* our position when that alarm was set */

    /* mapped.c */
    struct vbl_list windows, mappings;
    uint32_t given, taken; /* descriptors */
    uint32_t copies, heard_closed;
    size_t mapping_count, mapped;
};

extern const struct vbl_direct_ops vbl_shm_direct_ops;

/* Takes the socket, unless it fails. */
struct vbl_shm *vbl_shm_wrap(struct vbl_loop *loop, int fd, const char *name,
                             struct vbl_error *error);
/* Brings the path up on mapped rings, which it then owns. */
void vbl_shm_start(struct vbl_shm *shm, struct vbl_ring *rings, bool dialler);
/* The listener's end: maps the rings if the dialler's descriptor has come. */
void vbl_shm_take_rings(struct vbl_shm *shm);

/* trim.c */
/* Gives our ring's pages back once it is little used. */
void vbl_shm_trim_later(struct vbl_shm *shm);

/* socket.c */
/* As recv. *memory is a descriptor, -ENOENT if none came, or -EMFILE if one was lost. */
ssize_t vbl_shm_receive(struct vbl_shm *shm, void *bytes, size_t size, int *memory);
/* Takes wake-ups and regions, or the hang-up. Returns whether there may be more. */
bool vbl_shm_read_socket(struct vbl_shm *shm);
bool vbl_shm_give_memory(struct vbl_shm *shm, int memory);
/* The size of the peer's memory, or 0 if mapping it could hurt us. */
size_t vbl_shm_safe_size(int memory);
/* Counts a region's descriptor, which may be negative, and maps it if it can. */
void vbl_shm_map(struct vbl_shm *shm, int memory);
