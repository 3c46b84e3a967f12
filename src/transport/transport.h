/* The table of transports. A transport is one way to make a path, and has a scheme. Several may
 * make the same kind of path, as RDMA's three connection managers do.
 *
 * To add a transport, take path/tcp/ as the model and path/path.h as the interface. The hello,
 * credit, acknowledgements, keys and resuming are above a path, so it has none of them.
 *
 * 1. In a new folder under path/, put a struct vbl_path first in a struct of your own. Write four
 *    of struct vbl_path_ops: send, recv, release and close. The last frees everything at once.
 * 2. Never block, and never call the owner. Go to VBL_PATH_UP when connected. Call vbl_path_notify
 *    then, when bytes have come, and when a short send has room again. Fail with vbl_path_fail.
 *    Watch a descriptor with vbl_io_adopt, and put a call that blocks in a job (base/job.h).
 * 3. Write a vbl_dial_fn, a vbl_listen_fn and a vbl_addresses_fn, and declare them in
 *    path/drivers.h. For a listening stream socket, vbl_socket_listen does most of the second.
 * 4. Add `monitor`, so that a silent peer is noticed below its application, and `migrate`, so that
 *    vbl_accept_on works. The other operations, and struct vbl_direct_ops, are optional.
 * 5. Add a row to the table in transport.c, which is in order of preference. That gives the
 *    transport its scheme, and has it dialled, offered and resumed on.
 * 6. The row names the WELCOME's field for its addresses. A new field takes a value of enum
 *    vbl_offer, and a tag in proto/control.c and in the list in proto/control.h. A new kind of path
 *    also takes a bit in enum vbl_path_kind, which the command then has to show, one more in
 *    VBL_KINDS, and a tag for its why_not. Its address must be an IP address or a name on this
 *    host.
 * 7. Add a target to tests/conformance/main.c. The whole suite must pass on it, also with +encrypt.
 *
 * A connection manager connects a queue pair. The data path never asks which one did, so the
 * path's kind stays VBL_RDMA. To add one, implement struct vbl_manager (path/verbs/qp/qp.h). The
 * model for one without RDMA-CM is oob/, and for one whose paths share queue pairs it is xrc/.
 *
 * 1. In a new folder under path/verbs/, put a struct vbl_qp first in a struct of your own, and call
 *    vbl_qp_init.
 * 2. Once you know the device and the port, call vbl_qp_open. It calls your `create`, and posts the
 *    receives.
 * 3. Carry vbl_qp_write_greeting's bytes to the other end, and give that end's to
 *    vbl_qp_read_greeting. They hold the first credit.
 * 4. Take the queue pair to RTS and the path to VBL_PATH_UP, and call vbl_path_notify. Set may_send
 *    once the peer can receive. Name each step with vbl_path_set_stage, for errors and the log.
 * 5. On the listening end, go to VBL_PATH_REQUESTED and make nothing until `answer`, because the
 *    request may first migrate to another thread's loop. If the queue pair cannot be made, tell the
 *    dialler why (qp/refusal.h).
 * 6. In `destroy`, disconnect, call vbl_qp_quiesce and destroy the queue pair. In `close`, call
 *    vbl_qp_close and free the path.
 * 7. Add a row to the table of transports, as above.
 * 8. Add a conformance target, and run it in the lab. If no emulated device can do it, run it in
 *    the simulation, as XRC does, and say so in the manual. */
#pragma once

#include "path/path.h"
#include "proto/control.h"

/* The rows of the table in framing/framing.h. */
enum vbl_framing_id { VBL_FRAMING_NATIVE, VBL_FRAMING_RAW_STREAM, VBL_FRAMING_RAW_RDMA };

enum vbl_data_use { VBL_DATA_DIAL, VBL_DATA_ACCEPT, VBL_DATA_REJECT };

struct vbl_transport {
    const char *name; /* Its scheme is NAME://. */
    enum vbl_path_kind kind;
    enum vbl_offer offer;    /* This field of the WELCOME says where to dial it. */
    enum vbl_framing_id raw; /* NAME+raw:// has this framing, unless it is 0. */
    uint8_t private_data[3]; /* A raw peer can be sent so many bytes, by vbl_data_use. */
    bool automatic;          /* HOST:PORT may choose it. */
    bool same_host;          /* Its address is a socket's name on this host, and no IP address. */
    bool no_replay;    /* It fails only if an end does, so nothing is logged and nothing resumes. */
    bool needs_device; /* Devices come and go, and its paths take no descriptors. */
    /* This row is dialled only at an address where the row of this name has failed. */
    const char *fallback_for;

    vbl_dial_fn *dial;
    vbl_listen_fn *listen;
    vbl_addresses_fn *addresses; /* It is NULL with `same_host`. */
    vbl_adopt_fn *adopt;         /* It may be NULL. */
    /* Takes the socket from a path, so that another process can adopt it. It may be NULL. */
    int (*detach)(struct vbl_path *path);

    /* One with no `listen` comes in as a path of this kind whose stream starts with this byte. */
    enum vbl_path_kind carrier;
    uint8_t first_byte;
    vbl_take_over_fn *take_over;
};

/* The best kind comes first. TCP, which always works, comes last, and then an empty row. */
extern const struct vbl_transport vbl_transports[];

#define VBL_EACH_TRANSPORT(row)                                                                    \
    for (const struct vbl_transport *(row) = vbl_transports; (row)->name; (row)++)

/* Returns the first transport that makes this kind of path, or the empty row. */
const struct vbl_transport *vbl_transport_of(enum vbl_path_kind kind);
/* Kinds are ranked from 0, which is the best, to VBL_KINDS - 1. */
unsigned vbl_rank(enum vbl_path_kind kind);
enum vbl_path_kind vbl_kind_at(unsigned rank);

static inline bool vbl_is_better(enum vbl_path_kind kind, enum vbl_path_kind than)
{
    return vbl_rank(kind) < vbl_rank(than);
}

/* An address names a transport, or leaves the choice to us. */
struct vbl_address {
    const struct vbl_transport *transport; /* It is NULL for HOST:PORT. */
    enum vbl_framing_id framing;
    char scheme[32]; /* It has no "://". */
    char host[256]; /* It has no brackets, and "" is the wildcard. With `same_host` it is a name. */
    uint16_t port;
};

/* Fails as a public call does. An address that is `to_dial` needs a port other than 0. */
int vbl_address_parse(const char *text, bool to_dial, struct vbl_address *address);

/* Returns the transport of the first link, which for HOST:PORT is the one that always works. */
static inline const struct vbl_transport *vbl_first_transport(const struct vbl_address *address)
{
    return address->transport ? address->transport : vbl_transport_of(vbl_kind_at(VBL_KINDS - 1));
}
