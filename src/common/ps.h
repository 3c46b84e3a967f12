/* Each process keeps a table of its connections in a memfd, which `verbline ps` finds in /proc. So
 * that needs nothing of the process. The table has no data and no secret, and a row may change
 * while it is being read. */
#pragma once

#include <stdint.h>

#define VBL_PS_NAME "connections of verbline"
#define VBL_PS_VERSION 1

struct vbl_ps_head {
    uint32_t version;
    uint32_t pid;               /* A forked child may still have its parent's table. */
    uint32_t rows;              /* So many have ever been in use. */
    _Atomic uint32_t log_level; /* `verbline log` writes this. It is a vbl_log_level, or 0. */
    uint8_t padding[48];
};

enum vbl_ps_state {
    VBL_PS_FREE,
    VBL_PS_CONNECTING,
    VBL_PS_OPEN,
    VBL_PS_RESUMING,
    VBL_PS_CLOSING,
    VBL_PS_ENDED,
    VBL_PS_STATES
};

enum {
    VBL_PS_DIALLED = 1,
    VBL_PS_ENCRYPTED = 2,
    VBL_PS_PAUSED = 4,    /* The program has stopped its delivery. */
    VBL_PS_NO_CREDIT = 8, /* The peer lets it send no more. */
    VBL_PS_RUN = 16,      /* It is a socket under `verbline run`. */
};

#define VBL_PS_RELAY 8 /* As a path: a relay of `verbline run` has the connection to the peer. */

struct vbl_ps_row {
    uint8_t state, path, flags; /* `path` is a vbl_path_kind. */
    uint32_t number;            /* The log calls it by this. A free row has the next free one. */
    uint64_t id;                /* Both ends have the same, or it is 0. */
    uint64_t opened_at;         /* This is CLOCK_MONOTONIC, in nanoseconds. */
    uint64_t bytes_sent, bytes_received; /* These count the program's bytes. */
    /* These count the stream's bytes, with their framing. */
    uint64_t left, arrived;  /* So many have left this end, and have come to it. */
    uint64_t acknowledged;   /* The peer has taken so many. */
    uint64_t queued, unread; /* These wait for the peer, and for the program. */
    char local[56], remote[56], peer_node[72];
    char why_not[2][160]; /* These are for shared memory and for RDMA. */
    uint8_t padding[56];
};

struct vbl_ps_table {
    struct vbl_ps_head head;
    struct vbl_ps_row rows[];
};
