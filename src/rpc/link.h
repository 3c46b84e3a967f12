/* One connection, as whole messages in and out, whatever its wire. */
#ifndef VBL_RPC_LINK_H
#define VBL_RPC_LINK_H

#include "rpc/engine.h"
#include "rpc/record.h"
#include "rpc/settings.h"

struct link;

struct link_ops {
    /* The bytes are private, and lent until it returns. On rdma:// they start with the header. */
    void (*message)(struct link *link, struct bytes message);
    /* The stream makes no sense any more; vbl_last_error() says why. It must end the link. */
    void (*broken)(struct link *link, int code);
    /* Every other event. At VBL_CLOSED, the last, `conn` is NULL already. */
    void (*event)(struct link *link, const struct vbl_event *event);
};

struct link {
    struct owner owner;
    const struct link_ops *ops;
    vbl_rpc *rpc;
    vbl_conn *conn;
    enum wire wire;
    size_t max_message;
    struct inline_sizes sizes;
    struct records records;
    bool shared;    /* the peer can change a message while we read it */
    bool on_device; /* a message may lie in memory that a child does not inherit */
    bool more;      /* other bytes follow the message being delivered */
    bool ended;     /* nothing more is sent or delivered */
};

/* Takes a connection whose user pointer is `&link->owner`. */
void vbl_rpc_link_open(struct link *link, vbl_rpc *rpc, vbl_conn *conn,
                       const struct settings *settings, const struct link_ops *ops);

/* On tcp:// and native addresses. Fails as vbl_send does. */
int vbl_rpc_link_send(struct link *link, const struct buffer *message, int flags);

/* Stops delivery after the event at hand, until vbl_unpause. */
void vbl_rpc_link_pause(struct link *link);

/* VBL_CLOSED follows, if it has not come. An abort may cut an orderly end short. */
void vbl_rpc_link_end(struct link *link, bool orderly);

#endif
