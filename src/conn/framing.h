/* A framing says how a connection's handshake and streams appear on a path. The native one is
 * verbline's protocol, and the raw ones are for other peers. framing/framing.h has the table. */
#pragma once

#include "conn/conn.h"

struct vbl_candidate;

struct vbl_framing {
    struct vbl_option_rules rules;
    bool has_grants;
    bool sends_in_place;    /* A long message can leave from the caller's buffer. */
    bool always_transmits;  /* Sending goes on in each turn, since no packet opens a window. */
    bool eof_needs_streams; /* There is a half-close only with the stream option. */

    /* The handshake. */

    /* Takes a dialler's attempt a step further. Returns 0, or the link's error. */
    int (*dial)(struct vbl_candidate *candidate, struct vbl_link *link);
    /* Takes a listener's pending client a step further. */
    void (*serve)(vbl_listener *listener, struct vbl_link *link);
    /* Queues the answer to a request, for a connection that will be `loop`'s. It may be NULL. */
    void (*welcome)(vbl_conn *conn, const struct vbl_loop *loop, struct vbl_span data);
    /* Finishes accepting, on the connection's own loop. */
    void (*accept)(vbl_conn *conn, struct vbl_link *link, struct vbl_span data);
    /* Turns a client away, with as much of `bye` as it can be told, and disposes of the link. */
    void (*refuse)(struct vbl_link *link, const struct vbl_control *bye);

    /* The streams. All but `init` and `acknowledge` need an active link. */

    void (*init)(vbl_conn *conn);                                   /* It may be NULL. */
    void (*on_link)(vbl_conn *conn, const struct vbl_control *use); /* It may be NULL. */
    void (*transmit)(vbl_conn *conn, bool ack);
    /* Reads from the link, and returns whether there is more to deliver. */
    bool (*read)(vbl_conn *conn);
    /* Takes some of the bytes that have been read. Fails as the inbox does. */
    int (*parse)(vbl_conn *conn);
    void (*acknowledge)(vbl_conn *conn); /* This is vbl_acknowledge. It may be NULL. */
    /* The connection has ended. Drains the path if the peer is to hear of that. It may be NULL. */
    void (*finish)(vbl_conn *conn, enum vbl_bye reason);

    /* Without grants, this starts a read or a write, or fails as a public call does. It may be
     * NULL. */
    int (*transfer)(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads);
    /* Completes the VBL_DONE of a record from vbl_send_work. */
    void (*on_work_done)(struct vbl_event *event);
};
