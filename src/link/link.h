/* A link is a path with its packet parser and, if there is a key, its TLS session. It passes from
 * owner to owner: a dialler or a listener does the handshake on it, a connection sends its streams
 * over it, and at last it drains. */
#pragma once

#include "base/mail.h"
#include "path/path.h"
#include "proto/control.h"
#include "proto/tls.h"

enum vbl_link_state {
    /* A dialler's candidate owns it. */
    VBL_LINK_CONNECTING, /* Its path or its TLS session is not ready. */
    VBL_LINK_QUEUED,     /* It is ready, but the HELLO is out on another link. */
    VBL_LINK_ASKING,     /* It has sent HELLO or JOIN. */
    VBL_LINK_WELCOMED,   /* It has brought the WELCOME, and a better path may still be chosen. */
    /* A listener's acceptor owns it. */
    VBL_LINK_INCOMING, /* Its network and its transport have yet to be checked. */
    VBL_LINK_PENDING,  /* Its first packet has yet to come. */
    /* Nobody owns it. */
    VBL_LINK_MIGRATING,
    /* A connection owns it. */
    VBL_LINK_STANDBY,    /* The listener has answered on it, and the dialler may send USE. */
    VBL_LINK_ACTIVE,     /* It carries the streams. */
    VBL_LINK_RAIL,       /* It carries reads and writes beside the active one. */
    VBL_LINK_SUPERSEDED, /* We have switched to another, and the peer may not have. */
    VBL_LINK_RETIRED,    /* It is out of use, but the program may hold messages in its memory. */
    /* The loop owns it. */
    VBL_LINK_DRAINING, /* It is closed once its last bytes have left. */
};

struct vbl_link;

/* An owner embeds this. It may leave out what cannot happen to its links. */
struct vbl_link_owner {
    void (*on_ready)(struct vbl_link *link);   /* The path has news. */
    void (*on_timeout)(struct vbl_link *link); /* The link's alarm has fired. */
    void (*on_drained)(struct vbl_link *link); /* A DRAINING link is being closed. */
};

struct vbl_link {
    struct vbl_path *path;
    struct vbl_wire wire;
    struct vbl_tls *tls;         /* It lasts beyond the handshake only if the link is encrypted. */
    struct vbl_block *plaintext; /* These blocks are lent, the newest first. */
    bool keyed;
    bool fin_is_final; /* No proxy or NAT is on the way, so a FIN comes from the peer itself. */
    bool short_of_fds; /* It came in on one of the process's last descriptors. */
    bool has_hello; /* The last packet that it read is a HELLO, which has yet to be dealt with. */
    bool awaits_hang_up; /* Once it has drained, it stays open until the peer has left it. */
    struct vbl_challenge challenge;
    struct vbl_error error; /* It is a fault in what the peer sent. The path may still be good. */

    enum vbl_link_state state;
    struct vbl_link_owner *owner;
    struct vbl_list node; /* The owner may use this and the alarm. */
    struct vbl_alarm alarm;
    struct vbl_task task;
    struct vbl_mail mail;
    uint64_t opened_at, drain_until;
};

#define VBL_BRIEF_DRAIN (500 * VBL_MS)

/* Takes the path, and closes it on failure. The link starts out CONNECTING or INCOMING. */
struct vbl_link *vbl_link_open(struct vbl_path *path, const struct vbl_keys *keys, bool encrypt,
                               enum vbl_link_state state, struct vbl_link_owner *owner);
void vbl_link_set_state(struct vbl_link *link, enum vbl_link_state state,
                        struct vbl_link_owner *owner);
/* Takes it off its list and stops its alarm. The path's news now goes to `task`, which is the
 * link's own to reach `on_ready`, or may be NULL. */
void vbl_link_set_task(struct vbl_link *link, struct vbl_task *task);
/* Leaves the link's loop if `to` is NULL, and otherwise joins that one, on its thread. */
void vbl_link_migrate(struct vbl_link *link, struct vbl_loop *to);
/* Closes the link once its bytes have left, or after `timeout`. `owner` may be NULL. */
void vbl_link_drain(struct vbl_link *link, uint64_t timeout, struct vbl_link_owner *owner);
void vbl_link_close(struct vbl_link *link);

/* control.c. A failure to queue a packet fails the path. */
void vbl_link_queue(struct vbl_link *link, enum vbl_packet_type type,
                    const struct vbl_control *control);
/* Queues either end's first packet, which names our probe target and tries a full MTU. */
void vbl_link_queue_first(struct vbl_link *link, enum vbl_packet_type type,
                          struct vbl_control *control);
/* Flushes, then reads a control packet. Returns its type, 0 if none has come, or the link's error.
 * The packet's spans last until the next one. */
int vbl_link_read_control(struct vbl_link *link, struct vbl_control *control);
/* Parses the last of those again. */
void vbl_link_reread_control(const struct vbl_link *link, struct vbl_control *control);
/* Sends BYE, and drains the link. */
void vbl_link_refuse(struct vbl_link *link, const struct vbl_control *bye);

/* tls.c. The first returns 1 once packets can flow, 0, or the link's error. */
int vbl_link_ready(struct vbl_link *link);
void vbl_secure_flush(struct vbl_link *link);
size_t vbl_secure_send(struct vbl_link *link, const struct iovec *parts, size_t count);
int vbl_secure_recv(struct vbl_link *link);
void vbl_secure_release(struct vbl_link *link, bool keep_last);

/* Sends what it can of the control packets, on a link that carries no stream. */
void vbl_link_flush(struct vbl_link *link);

/* Returns whether the way in which its path failed proves that the peer has gone. */
static inline bool vbl_link_peer_has_gone(const struct vbl_link *link)
{
    return link->path->got_fin && link->fin_is_final;
}

static inline const struct vbl_error *vbl_link_error(const struct vbl_link *link)
{
    return link->error.code ? &link->error : &link->path->error;
}

/* These are the path's calls, through TLS if there is any. */

static inline size_t vbl_link_send(struct vbl_link *link, const struct iovec *parts, size_t count)
{
    return link->tls ? vbl_secure_send(link, parts, count)
                     : link->path->ops->send(link->path, parts, count);
}

/* Fills wire.in. */
static inline int vbl_link_recv(struct vbl_link *link)
{
    return link->tls ? vbl_secure_recv(link) : link->path->ops->recv(link->path, &link->wire.in);
}

static inline bool vbl_link_reads_in_place(const struct vbl_link *link)
{
    return link->path->ops->recv_into && !link->tls;
}

static inline size_t vbl_link_recv_into(struct vbl_link *link, const struct iovec *parts,
                                        size_t count)
{
    return link->path->ops->recv_into(link->path, parts, count);
}

/* Takes back all but wire.in. */
static inline void vbl_link_release_rx(struct vbl_link *link)
{
    if (link->tls)
        vbl_secure_release(link, link->wire.in.size > 0);
    else
        link->path->ops->release(link->path, link->wire.in.size > 0);
}

/* Returns whether it has bytes of its own that the path has yet to take. */
static inline bool vbl_link_has_unsent(const struct vbl_link *link)
{
    return link->wire.control_out || link->wire.out_head_left || link->wire.out_payload.left ||
           (link->tls && link->tls->out);
}
