/* The body of a control packet: tagged fields, of which a reader skips those it does not know. */
#pragma once

#include "base/address.h"
#include "proto/key.h"
#include "proto/wire.h"

#define VBL_PROTOCOL 1
#define VBL_PACKED_IP 18
#define VBL_SHM_NAME_MAX 90 /* This fits a Unix socket's name after our prefix. */
#define VBL_KINDS 3         /* There are so many kinds of path. */
/* A kind's bit never changes, but its rank may. */
#define VBL_KIND_INDEX(kind) __builtin_ctz(kind)

/* A WELCOME says in these fields where each transport can be dialled. */
enum vbl_offer { VBL_OFFER_SHM, VBL_OFFER_RDMA_CM, VBL_OFFER_OOB, VBL_OFFER_TCP, VBL_OFFERS };

/* The reasons in a BYE. They are not errno values, which differ between machines. */
enum vbl_bye {
    VBL_BYE_DONE,
    VBL_BYE_ABORTED,
    VBL_BYE_REJECTED,
    VBL_BYE_PROTOCOL,
    VBL_BYE_WRONG_NODE,
    VBL_BYE_BUSY,
    VBL_BYE_NO_PATH,
    VBL_BYE_NOT_LISTENING,
    VBL_BYE_UNKNOWN_CONNECTION,
    VBL_BYE_TIMED_OUT,
    VBL_BYE_NO_KEY,
    VBL_BYE_BAD_PROOF,
};

/* The features that an end names in its hello. */
enum {
    VBL_ENCRYPTS_BY_PATH = 1, /* A later path need not be encrypted as the first one was. */
    VBL_CONFIRMS_EOF = 2,
    VBL_TAKES_BATCHES = 4, /* It takes lists of ranges, many grants, and one mapping for several. */
    VBL_TAKES_LOANS = 8,
};

/* A field that is 0 or empty is not sent. */
/* The connections of one listener have the same top half in their ids. */
static inline uint32_t vbl_listener_tag(uint64_t id)
{
    return (uint32_t)(id >> 32);
}

struct vbl_control {
    uint64_t version, oldest_version;
    uint64_t max_message, window, paths;
    uint64_t loop, id, epoch, offset;
    uint64_t reason, resume_ms, probe_address, probe_key, rejoin;
    uint64_t features, confirmed, host, pid, rails, rail;
    struct vbl_span secret, node, peer_node, data;
    struct vbl_span offers[VBL_OFFERS], ends, nonce, proof, padding, text;
    struct vbl_span why_not[VBL_KINDS]; /* These say why each kind was passed over. */
};

/* Queues it on the wire. Fails only with -ENOMEM. */
int vbl_control_write(struct vbl_wire *wire, enum vbl_packet_type type,
                      const struct vbl_control *control);
/* The spans point into the packet. Fails with -EPROTO. */
int vbl_control_read(const struct vbl_packet *packet, struct vbl_control *control);

/* Returns the errno that a user sees for a BYE. */
int vbl_bye_errno(uint64_t reason);

static inline struct vbl_span vbl_span_of(const char *text)
{
    return (struct vbl_span){(const uint8_t *)text, strlen(text)};
}

/* Copies a peer's text, made fit to print. */
void vbl_span_text(struct vbl_span span, char *to, size_t size);

struct vbl_span vbl_ips_pack(const struct vbl_ips *ips, uint8_t to[VBL_MAX_IPS * VBL_PACKED_IP]);
void vbl_ips_unpack(struct vbl_span packed, struct vbl_ips *ips);
