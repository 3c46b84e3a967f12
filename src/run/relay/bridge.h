/* A bridge is the far end of one program's lanes. It copies them to and from the bridge on the
 * other host, over a verbline connection.
 *
 * Each message between bridges starts with 16 bytes, little-endian: a kind (32 bits), flags (32
 * bits) and a number (64 bits).
 *
 *   1   A record. The flags are 0, the number is its TCP offset, and its bytes follow.
 *   2   The writer's state. The flags are started (1) and finished (2). The number is the promise.
 *   3   The reader's state. The flags are open (4) and leaving (32). The number counts the ring
 *       bytes that have been delivered, beyond which 1 MiB may be on the way. */
#pragma once

#include "run/lane.h"
#include "run/relay.h"

struct bridge {
    struct vbl_list node, awake;
    char name[2 * sizeof(struct vbl_ip_text)]; /* Both hosts make the same of the two ends. */
    bool dialled, any_path, is_over;
    uint64_t deadline; /* It must have its lanes by then. */
    enum relay_answer refusal;

    vbl_conn *conn;
    int bell; /* It is -1 until the program has asked. */
    vbl_watch *watch;
    struct lanes *lanes;

    /* From the program to the other host. */
    struct lane_reader from;
    uint64_t sent, delivered_there; /* These count bytes of rings. */
    uint64_t told_writer, told_promise;

    /* From the other host to the program. */
    struct lane_writer to;
    struct vbl_list queue; /* These records have found the lane full. */
    uint64_t received, delivered, told_delivered, told_reader;
    uint64_t writer, promise; /* The far writer's flags and promise follow the queue. */
    bool peer_is_leaving, must_ring;
    uint64_t trim_position;
};

/* Gives the program its lanes. Returns false if it cannot. */
bool bridge_link(struct bridge *bridge);
/* Takes a message from the other host. Returns false if it breaks the protocol. */
bool bridge_hear(struct bridge *bridge, const uint8_t *message, size_t size);
/* Empties the bell, and notices if the program has gone. */
void bridge_hear_bell(struct bridge *bridge);

enum progress { BRIDGE_IDLE, BRIDGE_MOVED, BRIDGE_DONE, BRIDGE_BROKEN };
/* Moves what can be moved. */
enum progress bridge_run(struct bridge *bridge);
/* Says whether the program must ring the bell. */
void bridge_set_asleep(struct bridge *bridge, bool asleep);
/* Gives back the pages of a lane that has been quiet since the last call. */
void bridge_trim(struct bridge *bridge);
void bridge_unlink(struct bridge *bridge);
