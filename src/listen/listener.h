/* The listener's end. A listener has an acceptor for each kind of path. A link that comes in is a
 * pending client until its first packet says what it wants: a new connection, or to be a standby
 * link of one that exists.
 *
 * Whatever a client can make grow has a limit:
 * - Clients that have not said hello are at most max_pending for each kind of path, for
 *   timeout_ms. The rest wait in the backlog, and the oldest is dropped for them once it has had
 *   250 ms.
 * - Requests that the program has not answered are at most max_pending. More get -EBUSY.
 * - Accepted connections that have no path yet are at most 16 times max_pending, for timeout_ms.
 *   More get -EBUSY. Those that were handed to another loop are limited only by the time.
 * - Accepted connections that are resuming are at most 256 times max_pending in a process, for
 *   resume_ms. New clients then get -EBUSY.
 * - A connection has at most 8 standby links, and the oldest is dropped for another.
 * - At most 1024 links are on their way to one loop, and more are refused.
 *
 * The files' functions are declared below from the bottom up. */
#pragma once

#include "conn/framing.h"

#define VBL_RECHECK (500 * VBL_MS) /* Devices and addresses come and go. */
#define VBL_NO_DESCRIPTORS "the listener is out of descriptors (raise its limit with ulimit -n)"
#define VBL_TOO_MANY_PENDING "too many connections are half made (try again)"
#define VBL_BAD_PROOF "its proof of the connection's secret is wrong, or replayed"

struct vbl_acceptor {
    struct vbl_link_owner owner;
    vbl_listener *listener;
    const struct vbl_transport *transport; /* It opens the socket with this. */
    struct vbl_listen_socket *socket;
    uint16_t port; /* Diallers know it, so the socket keeps it when it is opened again. */
    bool reopens;  /* The socket has gone with its device. */
    struct vbl_task task;
    struct vbl_alarm alarm;
    struct vbl_list pending; /* The oldest link is first. */
    int pending_count;
    int last_error;           /* This is the socket's, so that a lasting one is logged once. */
    struct vbl_error why_not; /* Its code is 0 while this kind of path is offered. */
};

#define VBL_MAX_PREDECESSORS 8

/* See succession.c. */
struct vbl_succession {
    struct vbl_io offer;     /* A successor connects to this. */
    struct vbl_io successor; /* The sockets that it passes on come through this. */
    struct vbl_task task, event;
    bool is_replaced, has_predecessor;
    bool is_in_doubt; /* The successor has the address, but may yet fail to listen. */
    int spare;        /* This is a copy of the socket meanwhile, or -1. */
    uint64_t count;   /* It has had so many predecessors. */
    struct vbl_predecessor {
        struct vbl_io channel;
        uint32_t tag;
        uint64_t number; /* They count from 1, the oldest first. */
        vbl_listener *listener;
    } predecessors[VBL_MAX_PREDECESSORS];
};

struct vbl_listener {
    struct vbl_list node;
    struct vbl_loop *loop;
    const struct vbl_framing *framing;
    struct vbl_settings settings;
    struct vbl_acceptor acceptors[VBL_KINDS];
    union vbl_ip ip;
    char address[VBL_ADDRESS_MAX];
    char socket_name[VBL_SHM_NAME_MAX + 1];
    struct vbl_ips offers[VBL_OFFERS];
    uint64_t checked_at;
    char shown[VBL_TEXT_MAX]; /* vbl_listener_info has pointed here. */
    int requested, accepted;  /* So many of its connections are in these two states. */
    size_t conns;             /* Its sockets stay open while it has any, for their new paths. */
    bool closed;
    uint64_t last_id;          /* This is its last connection's, or 0. */
    struct vbl_acceptor *main; /* It has the socket that the address names. */
    struct vbl_succession succession;
    struct vbl_event_filter filter; /* Its connections start with this. */

    /* A connection that is handed to another loop has a proxy for its listener there. */
    struct vbl_proxy {
        vbl_listener *origin;
        uint64_t origin_loop;
        vbl_conn *conn;
        struct vbl_mail mail;
    } proxy;
};

/* A connection that a listener has made. */
struct vbl_accepted {
    vbl_conn conn;
    vbl_listener *listener;  /* It is NULL once the connection has ended. */
    struct vbl_link *first;  /* The request came on this standby link. */
    struct vbl_list standby; /* These are the others, the oldest first. */
    struct vbl_link_owner owner;
    struct vbl_list id_node;
};

static inline struct vbl_accepted *vbl_accepted_of(const vbl_conn *conn)
{
    return (struct vbl_accepted *)conn;
}

static inline struct vbl_acceptor *vbl_acceptor_of(vbl_listener *listener, enum vbl_path_kind kind)
{
    return &listener->acceptors[vbl_rank(kind)];
}

/* offers.c opens the sockets, and finds where each kind of path can be offered. */
int vbl_offer_open(struct vbl_acceptor *acceptor, const union vbl_ip *ip);
/* Brings one kind up to date, and returns the code of its `why_not`. */
int vbl_offer_refresh(struct vbl_acceptor *acceptor);
/* These return the kinds that are offered. The second first looks again, if it is time to. */
unsigned vbl_offered(const vbl_listener *listener);
unsigned vbl_offers_refresh(vbl_listener *listener);

/* Opens it on a socket that is listening already. It takes that. */
int vbl_offer_inherit(struct vbl_acceptor *acceptor, int fd);

/* predecessors.c is the successor's half of a restart. The first asks whoever has this address for
 * it, and returns its socket, -ENOENT if that was given up without one, or -EADDRINUSE. */
int vbl_predecessor_ask(vbl_listener *listener, const union vbl_ip *ip);
/* Tells the one that was asked, if any, that this listener is open. */
void vbl_predecessor_release(vbl_listener *listener);
/* Passes a link's socket on if its first bytes are for a predecessor, and says if it has. */
bool vbl_predecessor_take(vbl_listener *listener, struct vbl_link *link, struct vbl_span first);
bool vbl_predecessor_has(const vbl_listener *listener, uint64_t id);

/* pending.c keeps the pending clients. */
void vbl_pending_init(struct vbl_acceptor *acceptor);
void vbl_pending_add(struct vbl_acceptor *acceptor, struct vbl_link *link);
void vbl_pending_add_path(struct vbl_acceptor *acceptor, struct vbl_path *path, bool short_of_fds);
void vbl_pending_remove(struct vbl_link *link);
/* These log and count a client that is on no list, and dispose of it. The last two send BYE. */
void vbl_pending_drop(struct vbl_link *link, const char *text);
void vbl_pending_refuse(struct vbl_link *link, enum vbl_bye reason, const char *text);
void vbl_pending_refuse_with(struct vbl_link *link, struct vbl_control bye, const char *text);

/* acceptor.c takes paths from a socket, a limited number at a time. */
void vbl_acceptor_init(struct vbl_acceptor *acceptor, vbl_listener *listener,
                       enum vbl_path_kind kind);
void vbl_acceptor_close(struct vbl_acceptor *acceptor);
/* Returns whether another pending client fits, if need be in the place of a silent one. */
bool vbl_acceptor_find_room(struct vbl_acceptor *acceptor);

/* succession.c is the predecessor's half. The second lets a successor have the address. */
void vbl_succession_init(vbl_listener *listener);
void vbl_succession_offer(vbl_listener *listener);
void vbl_succession_end(vbl_listener *listener);

/* listener.c. The first makes one with no sockets, and the second fails as vbl_listen does. */
vbl_listener *vbl_listener_new(struct vbl_loop *loop, const struct vbl_settings *settings,
                               const struct vbl_framing *framing);
int vbl_listener_open(vbl_listener *listener, const struct vbl_address *address);
/* One of its connections has ended. */
void vbl_listener_put(vbl_listener *listener);
void vbl_listener_free(vbl_listener *listener);
/* Returns whether it has as many connections in the making as it takes. */
bool vbl_listener_is_full(const vbl_listener *listener);

/* standby.c keeps the links on which the listener has answered, until the dialler uses one. */
void vbl_standby_add(vbl_conn *conn, struct vbl_link *link);
void vbl_standby_use(vbl_conn *conn, struct vbl_link *link, uint64_t epoch);
/* These count the accepted connections in this process that wait for a link. */
void vbl_standby_on_link_lost(vbl_conn *conn);
size_t vbl_standby_waiting(void);
/* The connection is ending, so its standby links go. */
void vbl_standby_end(vbl_conn *conn, enum vbl_bye reason);

/* accepted.c has a request, and the program's answer. The first returns NULL for want of memory. */
vbl_conn *vbl_accepted_new(vbl_listener *listener, struct vbl_link *link, struct vbl_span data);
vbl_conn *vbl_accepted_find(struct vbl_loop *loop, struct vbl_conn_ref ref);
int vbl_accepted_check_answer(const vbl_conn *conn, enum vbl_data_use use, const void *data,
                              size_t size);
/* Does the part of accepting that belongs on the connection's own loop. */
void vbl_accepted_start(vbl_conn *conn, struct vbl_span data);

/* join.c answers a JOIN. */
void vbl_join(struct vbl_link *link, const struct vbl_control *join);

/* handoff.c. This passes on a link that is for another loop's connection, and says if it has. */
bool vbl_handoff_link(struct vbl_link *link, struct vbl_conn_ref ref);

/* handshake.c has the native framing's `serve`, `welcome` and `accept`. */
void vbl_listen_handshake(vbl_listener *listener, struct vbl_link *link);
void vbl_listen_queue_welcome(vbl_conn *conn, const struct vbl_loop *loop, struct vbl_span data);
void vbl_listen_send_welcome(vbl_conn *conn, struct vbl_link *link, struct vbl_span data);
