#include "rpc/link.h"

static void hear_records(struct link *link, struct bytes input, bool more)
{
    struct bytes message;
    int got = 0;
    while (!link->ended && !is_inherited(link->rpc) &&
           (got = vbl_rpc_records_next(&link->records, &input, link->max_message, &message)) > 0) {
        link->more = more || input.size;
        link->ops->message(link, message);
    }
    if (got == -EMSGSIZE)
        link->ops->broken(link, vbl_fail(got,
                                         "the peer sent a record of more than %zu bytes (is "
                                         "it speaking RPC? If so, raise max_message)",
                                         link->max_message));
    else if (got < 0)
        link->ops->broken(link, no_memory());
}

/* Whether the batch goes on with a message of this link's. */
static bool is_next(const struct link *link)
{
    const vbl_rpc *rpc = link->rpc;
    return rpc->next != rpc->end && rpc->next->conn == link->conn && rpc->next->type == VBL_MESSAGE;
}

static void hear_message(struct link *link, struct bytes message)
{
    vbl_rpc *rpc = link->rpc;
    link->more = is_next(link);
    if (link->wire == WIRE_RECORDS) {
        hear_records(link, message, link->more);
    } else if (!link->shared) {
        link->ops->message(link, message);
    } else {
        rpc->incoming.size = 0;
        if (vbl_rpc_append(&rpc->incoming, message.data, message.size))
            link->ops->message(link, (struct bytes){rpc->incoming.bytes, message.size});
        else
            link->ops->broken(link, no_memory());
    }
    link->more = false;
}

static void hear(struct owner *owner, const struct vbl_event *event)
{
    struct link *link = CONTAINER_OF(owner, struct link, owner);
    if (event->type == VBL_MESSAGE) {
        if (!link->ended)
            hear_message(link, (struct bytes){event->data, event->size});
        return;
    }
    if (event->type == VBL_CONNECTED || event->type == VBL_PATH) {
        struct vbl_conn_info info = VBL_INIT(info);
        vbl_conn_info(link->conn, &info);
        link->shared |= info.path == VBL_SHM;
        link->on_device |= info.path == VBL_RDMA;
    } else if (event->type == VBL_CLOSED) {
        vbl_close(link->conn);
        link->conn = NULL;
        link->ended = true;
        buffer_free(&link->records.message);
        link->rpc->links--;
    }
    link->ops->event(link, event);
}

void vbl_rpc_link_open(struct link *link, vbl_rpc *rpc, vbl_conn *conn,
                       const struct settings *settings, const struct link_ops *ops)
{
    *link = (struct link){.owner = {hear},
                          .ops = ops,
                          .rpc = rpc,
                          .conn = conn,
                          .wire = settings->wire,
                          .max_message = settings->options.max_message};
    rpc->links++;
}

int vbl_rpc_link_send(struct link *link, const struct buffer *message, int flags)
{
    if (link->wire == WIRE_NATIVE)
        return vbl_send(link->conn, message->bytes, message->size, flags);
    uint32_t mark = htonl(LAST_FRAGMENT | (uint32_t)message->size);
    struct vbl_part parts[] = {{&mark, sizeof mark, 0}, {message->bytes, message->size, 0}};
    return vbl_sendv(link->conn, parts, 2, NULL, flags);
}

void vbl_rpc_link_pause(struct link *link)
{
    if (!is_next(link) || vbl_pause(link->conn, link->rpc->next))
        vbl_pause(link->conn, NULL);
}

void vbl_rpc_link_end(struct link *link, bool orderly)
{
    link->ended = true;
    if (link->conn && orderly)
        vbl_close(link->conn);
    else if (link->conn)
        vbl_abort(link->conn);
}
