/* XRC is the third connection manager; docs/guides/cards.md says what its users see. A loop
 * sends to a host through an initiator queue pair, and the host receives through a target.
 *
 *   object     one for each                                lasts
 *   domain     user and device on a host                   while a loop has it open
 *   SRQ        loop and device, and 1,000 paths            as the SRQ of RC does
 *   port       loop and local address                      while it has paths
 *   initiator  loop, remote address, and setting of tos,   while it has paths
 *              retries and ack timeout
 *   target     remote initiator                            while any process's path has it open
 *
 * So H hosts of P processes that all talk to each other have 2 * P * H queue pairs on each host,
 * half of them initiators. A connect or a close that is under way takes one more at each end.
 * Processes that see different domain files still work, with an initiator for each domain.
 *
 * A SEND names the peer's SRQ, and carries the path's random 32-bit tag as immediate data. Any
 * connected peer can send to any SRQ in the domain. Without the tag its SENDs are dropped, but
 * they can hold up the others. A SEND to a process that has died stops the initiator, and with
 * it every path from that loop to that host. */
#pragma once

#include "path/verbs/cm/cm.h"

#define VBL_XRC_MESSAGE_SIZE 28 /* The greeting follows it. */

enum vbl_xrc_kind {
    VBL_XRC_DIAL = 1,
    VBL_XRC_RECIPROCAL,
    VBL_XRC_ACCEPT,
    /* A reject says that the target cannot be opened, so another initiator is due. */
    VBL_XRC_NO_TARGET,
    VBL_XRC_HANG_UP,
    VBL_XRC_BREAK, /* It hangs up a path that has failed, whose connection may live on. */
};

/* A message travels as RDMA-CM's private data, in 56 bytes, little-endian:
 *
 *    0 to  2  "xrc"
 *    3        the kind
 *    4 and 5  the sender's port
 *    6 and 7  1 if the sender has resuming off, or 0
 *    8 to 11  the target's number, or 0 for a new one
 *   12 to 15  the initiator's number
 *   16 to 19  the sender's SRQ number
 *   20 to 23  the sender's tag
 *   24 to 27  the receiver's tag, once it is known
 *   28 to 55  the greeting of docs/internals/protocol.md */
struct vbl_xrc_message {
    enum vbl_xrc_kind kind;
    uint16_t port;
    bool alone;                 /* The sender cannot resume, so neither end shares its initiator. */
    uint32_t target, initiator; /* These are queue pairs. A request with no target asks for one. */
    uint32_t srq, tag;          /* The sender receives there. */
    uint32_t peer_tag;
};

/* A loop is called back at a port, one for each local address. It lasts as long as its paths. */
struct vbl_xrc_port {
    struct vbl_list node;
    struct vbl_cm_handler handler;
    struct vbl_cm_channel *channel;
    struct vbl_nic *nic;
    struct rdma_cm_id *id;
    union vbl_ip ip;
    struct vbl_list initiators, targets;
    struct vbl_xrc_guest *guest; /* Targets are opened in this, where a device needs one. */
    uint64_t last_serial;
    size_t users;
};

/* The paths of a port share one handle of each target. */
struct vbl_target {
    struct vbl_list node;
    struct ibv_qp *verbs;
    unsigned users;
    struct vbl_xrc_guest *guest; /* It is NULL if the handle can be destroyed. */
};

struct vbl_initiator {
    struct vbl_handler handler;
    struct vbl_list node;
    enum { VBL_INITIATOR_CONNECTS, VBL_INITIATOR_UP, VBL_INITIATOR_BROKEN } state;
    bool slow;  /* No other path may queue for it. */
    bool alone; /* No other path may use it. */
    uint64_t serial;
    struct ibv_qp *verbs;
    struct vbl_cq *cq;
    uint32_t target, inline_size;
    size_t pinned;
    struct vbl_list users;   /* The first one makes the physical connect. */
    struct vbl_list backlog; /* The send queue has no room for this work yet. */
    unsigned depth, first, count;
    struct vbl_initiator_slot {
        struct vbl_xrc *xrc;
        uint64_t id;
    } posted[];
};

struct vbl_xrc {
    struct vbl_cm_path cm; /* Its id is our call, or a listener's dial until that is answered. */
    struct vbl_task task;
    struct vbl_alarm alarm;
    struct vbl_xrc_port *port;
    struct vbl_xrc_message peer;
    bool knows_peer;

    /* We send to the peer through these. */
    struct vbl_initiator *initiator;
    struct vbl_list user;
    struct ibv_qp *reserved_out;
    uint64_t tried; /* Initiators up to this serial do not reach the peer. */
    unsigned waits, stale_rejects, in_flight;
    bool queued, sends;

    /* The peer sends to us through these. */
    struct vbl_cm_handler handler;
    struct rdma_cm_id *incoming;
    struct vbl_target *target;
    struct ibv_qp *reserved_in;
    bool receives;

    /* These track the hang-up. */
    bool failed, called, peer_gone;
    unsigned ticks_left;
};

/* An initiator that stops ends the connections that cannot resume, so those share none. */
static inline bool vbl_xrc_is_alone(const struct vbl_xrc *xrc)
{
    return !xrc->cm.qp.options.resume_ms || xrc->peer.alone;
}

/* call.c */
bool vbl_xrc_read_message(const struct vbl_cm_event *event, struct vbl_xrc_message *message);
/* Writes our message in front of the greeting, and returns the parameters that send both. */
struct rdma_conn_param vbl_xrc_write_message(struct vbl_xrc *xrc, enum vbl_xrc_kind kind,
                                             uint32_t target, uint32_t initiator);
/* Starts any call but a dialler's first. */
void vbl_xrc_start_call(struct vbl_xrc *xrc);
void vbl_xrc_end_call(struct vbl_xrc *xrc);
/* Makes a queue pair only for its number. Returns an errno. */
int vbl_xrc_reserve(struct vbl_xrc *xrc, struct ibv_qp **reserved, uint32_t *number);
bool vbl_xrc_is_on_our_device(const struct vbl_xrc *xrc);
void vbl_xrc_hold_incoming(struct vbl_xrc *xrc, struct rdma_cm_id *id);
/* This rejects a call that has no answer yet. */
void vbl_xrc_drop_incoming(struct vbl_xrc *xrc);
void vbl_xrc_close(struct vbl_qp *qp);
/* Takes the id, and answers when the path's work has completed. */
void vbl_xrc_hung_up(struct vbl_xrc *xrc, struct rdma_cm_id *call, bool broken);

/* target.c */
struct ibv_xrcd *vbl_xrc_domain(struct vbl_nic *nic, struct vbl_error *error);
/* These return an errno. */
int vbl_xrc_to_rts(struct ibv_qp *qp, struct rdma_cm_id *id, uint8_t reads);
int vbl_target_create(struct vbl_xrc *xrc, uint8_t reads);
/* Returns ENOENT if the target that the message names is not there, or is not that initiator's. */
int vbl_target_open(struct vbl_xrc *xrc, const struct vbl_xrc_message *message);
void vbl_target_leave(struct vbl_xrc *xrc);

/* initiator.c */
/* Sets xrc->initiator, to a new one if none will do. A failure is the path's. */
int vbl_initiator_join(struct vbl_xrc *xrc);
bool vbl_initiator_is_ours_to_connect(const struct vbl_xrc *xrc);
/* Takes it to RTS with the path's id. Returns an errno. */
int vbl_initiator_connect(struct vbl_xrc *xrc, uint32_t target, uint8_t reads);
/* If the path has work in flight, this is the end of the initiator for all. */
void vbl_initiator_leave(struct vbl_xrc *xrc);
int vbl_initiator_post(struct vbl_qp *qp, struct ibv_send_wr *requests);
