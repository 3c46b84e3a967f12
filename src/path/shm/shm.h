/* The shared-memory path has a ring each way, and a Unix socket for wake-ups and the hang-up. */
#pragma once

#include "path/shm/copier.h"
#include "path/shm/ring.h"

/* The dialler writes the first ring. */
#define VBL_SHM_BYTES (2 * sizeof(struct vbl_ring))

#define VBL_SHM_LAYOUT 1            /* This byte is sent with each descriptor. */
#define VBL_SHM_UNMAPPED UINT32_MAX /* This key stands for ordinary memory, and its address. */

struct vbl_shm {
    struct vbl_path path;
    struct vbl_ring_writer out;
    struct vbl_ring_reader in;
    uint64_t released; /* The reader was here when it last released records. */
    struct vbl_copier copier;
    struct vbl_poller poller;
    bool full;     /* A send was cut short. */
    bool replying; /* A record has arrived since we last sent one. */
    bool armed;    /* The peer has been asked for wake-ups. */
    bool hung_up;  /* The peer has closed the path, or has died. */
    struct vbl_io io;
    struct vbl_alarm recheck;
    struct vbl_ring *rings;

    /* trim.c uses these. */
    struct vbl_alarm trim;
    uint64_t trimmed_at; /* Our ring's pages have been given back up to this position. */
    uint64_t seen_at;    /* This was our position when the trim alarm was set. */

    /* mapped.c uses these. */
    struct vbl_list exports, passed, mappings; /* The last two have the newest first. */
    uint32_t fds_sent, fds_received;           /* These count descriptors. */
    uint32_t copies, closed_seen, unmapped;
    size_t mapping_count;
    uint64_t mapped;
    struct vbl_alarm retry; /* It is set while the socket has no room for a descriptor. */

    pid_t peer_pid; /* It is 0 if the peer is in another namespace. */

    /* peek.c uses these. */
    bool cannot_peek;
    uint64_t nonce, peeked_at;
    size_t peeked; /* This is the cost of the present run of reads. */
};

extern const struct vbl_direct_ops vbl_shm_direct_ops;

/* Takes ownership of the socket, unless it fails. */
struct vbl_shm *vbl_shm_wrap(struct vbl_loop *loop, int fd, const char *name,
                             struct vbl_error *error);
/* Brings the path up on the rings in `memory`, which it maps. */
void vbl_shm_start(struct vbl_shm *shm, int memory, bool dialler);
/* Maps the rings at the listener's end, if the dialler's descriptor has arrived. */
void vbl_shm_receive_rings(struct vbl_shm *shm);

/* Makes trim.c give our ring's pages back once the ring is little used. */
void vbl_shm_trim_later(struct vbl_shm *shm);

/* Reads wake-ups and regions, or the hang-up. Returns whether there may be more. */
bool vbl_shm_read_socket(struct vbl_shm *shm);
bool vbl_shm_send_fd(struct vbl_shm *shm, int memory);
/* Counts a region's descriptor, which may be negative, and maps it if it can. */
void vbl_shm_map(struct vbl_shm *shm, int memory);
void vbl_shm_unmap_all(struct vbl_shm *shm);
/* Reads pieces of the peer's ordinary memory, or returns false if packets have to do that. */
bool vbl_shm_peek(struct vbl_shm *shm, const struct vbl_piece *pieces, unsigned count);
