/* The table of transports. A transport is one way to make a path, and has a scheme. Several may
 * make the same kind of path, as RDMA's three connection managers do. */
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
