/* A listener: a door for each kind of path, and the strangers who have come through. */
#ifndef VBL_LISTENER_H
#define VBL_LISTENER_H

#include "conn/conn.h"

struct vbl_gate {
    vbl_listener *listener;
    struct vbl_door *door;
    struct vbl_task task;
    struct vbl_alarm alarm;
    struct vbl_list strangers; /* links that have not said who they are, oldest first */
    int stranger_count;
    bool reopens; /* its door went with a device */
    char why_not[VBL_TEXT_MAX];
};

struct vbl_listener {
    struct vbl_list node;
    struct vbl_loop *loop;
    struct vbl_settings settings;
    struct vbl_gate gates[3];
    union vbl_ip ip;
    char address[VBL_ADDRESS_MAX];
    char shm_name[VBL_SHM_NAME_MAX + 1];
    struct vbl_ips rdma_ips, tcp_ips;
    uint16_t rdma_port;
    uint64_t checked_at;
    int requests; /* that the user has yet to answer */
    size_t conns; /* its doors stay open for their new paths */
    bool closed;
};

static inline struct vbl_gate *vbl_gate_of(vbl_listener *listener, enum vbl_path_kind kind)
{
    return &listener->gates[kind >> 1];
}

/* The paths that it can offer, with its addresses brought up to date. */
unsigned vbl_listener_offers(vbl_listener *listener);
/* A link leaves the gate's strangers. */
void vbl_gate_let_go(struct vbl_link *link);
/* One of its connections has ended. */
void vbl_listener_put(vbl_listener *listener);

/* greet.c */
void vbl_greet(struct vbl_task *link_task);
/* The connection is ending: sends its unused links away, and leaves its listener. */
void vbl_listener_forget(vbl_conn *conn, enum vbl_bye reason);

#endif
