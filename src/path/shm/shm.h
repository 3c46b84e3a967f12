/* The shared-memory path: a ring each way, and a Unix socket for wake-ups and the hang-up. */
#ifndef VBL_SHM_H
#define VBL_SHM_H

#include "path/path.h"
#include "path/shm/ring.h"

/* The dialler writes the first ring. */
#define VBL_SHM_BYTES (2 * sizeof(struct vbl_ring))

struct vbl_shm {
    struct vbl_path path;
    struct vbl_ring_writer out;
    struct vbl_ring_reader in;
    struct vbl_poller poller;
    bool full;    /* a send was cut short */
    bool resting; /* the peer has been asked for wake-ups */
    struct vbl_io io;
    struct vbl_alarm second_look;
    struct vbl_ring *rings;
};

/* Takes the socket, unless it fails. */
struct vbl_shm *vbl_shm_wrap(struct vbl_loop *loop, int fd, const char *name,
                             struct vbl_error *error);
/* Brings the path up on mapped rings, which it then owns. */
void vbl_shm_start(struct vbl_shm *shm, struct vbl_ring *rings, bool dialler);
/* The listener's end: maps the rings if the dialler's descriptor has come. */
void vbl_shm_take_rings(struct vbl_shm *shm);

#endif
