/* A listener: a door for each kind of path, and the strangers who have come through. */
#pragma once

#include "conn/conn.h"

#define VBL_RECHECK (500 * VBL_MS) /* devices and addresses come and go */

struct vbl_gate {
    vbl_listener *listener;
    struct vbl_listen_socket *listening;
    struct vbl_task task;
    struct vbl_alarm alarm;
    struct vbl_list strangers; /* links that have not said who they are, oldest first */
    int stranger_count;
    int last_error; /* of its door, so that a lasting one is logged once */
    bool reopens;   /* its door went with a device */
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
    struct vbl_ips rdma_ips, oob_ips, tcp_ips;
    uint16_t rdma_port;
    uint64_t checked_at;
    int requests; /* that the user has yet to answer */
    int unchosen; /* accepted, and the dialler has yet to choose a path */
    size_t conns; /* its doors stay open for their new paths */
    bool closed;
    vbl_steward *steward; /* for its connections */
    void *steward_data;

    /* A connection that was handed to another loop has a stand-in there, with no doors. */
    struct vbl_mail mail;
    vbl_listener *origin;
    uint64_t origin_loop;
    vbl_conn *handed;
};

static inline struct vbl_gate *vbl_gate_of(vbl_listener *listener, enum vbl_path_kind kind)
{
    return &listener->gates[kind >> 1];
}

/* The paths that it can offer, with its addresses brought up to date. */
unsigned vbl_listener_offers(vbl_listener *listener);
int vbl_listener_check_rdma(vbl_listener *listener);
/* One with no doors yet. */
vbl_listener *vbl_listener_new(struct vbl_loop *loop, const struct vbl_settings *settings);
/* One of its connections has ended. */
void vbl_listener_put(vbl_listener *listener);
void vbl_listener_free(vbl_listener *listener);

/* gate.c */
void vbl_gate_init(struct vbl_gate *gate, vbl_listener *listener);
void vbl_gate_close(struct vbl_gate *gate);
/* A link joins the gate's strangers, or leaves them. */
void vbl_gate_take(struct vbl_gate *gate, struct vbl_link *link);
void vbl_gate_let_go(struct vbl_link *link);
/* Makes a stranger of a new path. `scarce`: descriptors are short. */
void vbl_gate_take_path(struct vbl_gate *gate, struct vbl_path *path, bool scarce);
/* Whether another stranger fits, if need be in the place of a silent one. */
bool vbl_gate_find_room(struct vbl_gate *gate);

/* screen.c */
/* Returns whether it is time to hear the stranger, who is still ours. */
bool vbl_screen(vbl_listener *listener, struct vbl_link *link);

/* greet.c */
void vbl_greet(struct vbl_task *link_task);
void vbl_hear_join(struct vbl_link *link, const struct vbl_control *join);
/* Logs and counts it, says BYE and dismisses the link. */
void vbl_turn_away(struct vbl_link *link, enum vbl_bye reason, const char *text);
/* The same with no BYE. */
void vbl_drop_stranger(struct vbl_link *link, const char *text);

/* accept.c */
void vbl_add_guest(vbl_conn *conn, struct vbl_link *link);
vbl_conn *vbl_find_conn(struct vbl_loop *loop, struct vbl_conn_ref conn_ref);
int vbl_check_answer(const vbl_conn *conn, unsigned type, const void *data, size_t size);
/* Queues the welcome, for a connection that will be `owner`'s. */
void vbl_say_welcome(vbl_conn *conn, const struct vbl_loop *owner, struct vbl_span data);
/* The rest of accepting, on the connection's loop. `data` is for a raw peer. */
void vbl_settle_in(vbl_conn *conn, struct vbl_span data);
void vbl_await_dialler(vbl_conn *conn);
/* The connection is ending: sends its unused links away, and leaves its listener. */
void vbl_listener_forget(vbl_conn *conn, enum vbl_bye reason);

/* hand.c */
/* Passes on a link that is for another loop's connection. Returns whether it has. */
bool vbl_forward_link(struct vbl_link *link, struct vbl_conn_ref conn_ref);
/* Frees a stand-in, and tells its origin. */
void vbl_stand_in_return(vbl_listener *stand_in);
