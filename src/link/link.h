/* A path that speaks verbline's packets. It is passed from owner to owner: the dialler or the
 * listener greets on it, a connection uses it, and at last it is dismissed. */
#pragma once

#include "base/mail.h"
#include "conn/table.h"
#include "options/settings.h"
#include "path/drivers.h"
#include "proto/control.h"
#include "proto/tls.h"

struct vbl_link {
    struct vbl_path *path;
    struct vbl_wire wire;
    struct vbl_tls *tls;         /* during the handshake with a key, and after it if we encrypt */
    struct vbl_block *plaintext; /* lent, newest first */
    bool keyed;
    bool fin_is_final; /* no proxy or NAT is on the way, and the peer leaves a path by a reset */
    struct vbl_challenge challenge;
    struct vbl_error error; /* in what the peer said; the path may still be good */

    /* The owner's. */
    struct vbl_list node;
    struct vbl_task task;
    struct vbl_alarm alarm;
    void *owner;
    uint64_t since;
    bool asked;   /* the dialler has said HELLO or JOIN */
    bool sniffed; /* the listener has seen what kind of stream it is */
    bool scarce;  /* it came in on one of the process's last descriptors */
    struct vbl_mail mail;
    bool waits; /* or would have, but for another link's hello */

    struct vbl_link **holder; /* while leaving: who wants to know when it has gone */
    uint64_t deadline;
};

/* Takes the path, and closes it on failure. `run` gets a first turn. */
struct vbl_link *vbl_link_open(struct vbl_path *path, const struct vbl_key *key, bool encrypt,
                               bool dialler, void (*run)(struct vbl_task *), void *owner);
/* Takes it from its owner. News of the path goes to `task`, which may be NULL. */
void vbl_link_hand_over(struct vbl_link *link, struct vbl_task *task);
void vbl_link_close(struct vbl_link *link);
/* As a path's move. It has no owner on the way. */
void vbl_link_move(struct vbl_link *link, struct vbl_loop *to);

/* Queues a control packet. A failure is the path's. */
void vbl_link_say(struct vbl_link *link, enum vbl_packet_type type,
                  const struct vbl_control *control);
/* The same for either end's first packet, which shows our beacon and tries the path at full size.
 * It leaves in the link's next turn at the latest. */
void vbl_link_greet(struct vbl_link *link, enum vbl_packet_type type, struct vbl_control *control);
/* Sends what it can of those. Only for a link that carries no stream. */
void vbl_link_flush(struct vbl_link *link);

/* Flushes, then reads a control packet: returns its type, 0 if none has come, or the link's error.
 * The packet's spans last until the next one. */
int vbl_link_hear(struct vbl_link *link, struct vbl_control *control);

/* Closes the link once what it has said is on its way, or after `patience`. If `holder` is not
 * NULL, *holder is the link until then and NULL after, and link->owner is a task to schedule. */
void vbl_link_dismiss(struct vbl_link *link, uint64_t patience, struct vbl_link **holder);
/* Says BYE, and dismisses it. */
void vbl_link_refuse(struct vbl_link *link, enum vbl_bye reason, const char *text,
                     struct vbl_span data);

#define VBL_BRIEF_PATIENCE (500 * VBL_MS)

/* Whether the way in which its path failed proves that the peer has gone. */
static inline bool vbl_link_peer_has_gone(const struct vbl_link *link)
{
    return link->path->fin && link->fin_is_final;
}

static inline const struct vbl_error *vbl_link_error(const struct vbl_link *link)
{
    return link->error.code ? &link->error : &link->path->error;
}

/* secure.c */
/* Returns 1 once packets can flow, 0, or the link's error. */
int vbl_link_ready(struct vbl_link *link);
void vbl_secure_push(struct vbl_link *link);
size_t vbl_secure_send(struct vbl_link *link, const struct iovec *parts, size_t count);
int vbl_secure_recv(struct vbl_link *link);
void vbl_secure_release(struct vbl_link *link, bool keep_last);

/* The path's calls, through TLS if there is any. */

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

/* Takes back all but wire.in. */
static inline void vbl_link_release(struct vbl_link *link)
{
    if (link->tls)
        vbl_secure_release(link, link->wire.in.size > 0);
    else
        link->path->ops->release(link->path, link->wire.in.size > 0);
}

/* Whether it has bytes of its own that the path has yet to take. */
static inline bool vbl_link_has_unsent(const struct vbl_link *link)
{
    return link->wire.control_out || link->wire.out_head_left || link->wire.out_payload ||
           (link->tls && link->tls->out);
}
