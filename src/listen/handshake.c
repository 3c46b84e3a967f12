/* The listener's half of the native handshake: a pending client's first packet, and the WELCOME. */
#include "listen/listener.h"

/* A connection that waits for a link holds no descriptor, so nothing else would bound them. */
#define WAITING_FACTOR 256

static void raise_request(vbl_listener *listener, struct vbl_link *link,
                          const struct vbl_control *hello)
{
    unsigned paths = (unsigned)(vbl_offers_refresh(listener) & hello->paths);
    struct vbl_control reasons = {.reason = VBL_BYE_NO_PATH};
    char texts[VBL_KINDS - 1][VBL_TEXT_MAX];
    for (unsigned rank = 0; rank < VBL_COUNT(texts); rank++) {
        const struct vbl_error *ours = &listener->acceptors[rank].why_not;
        int index = VBL_KIND_INDEX(vbl_kind_at(rank));
        /* The dialler's own reason comes first, since it would hold with any listener. */
        vbl_span_text(hello->why_not[index], texts[rank], VBL_TEXT_MAX);
        if (!hello->why_not[index].size && ours->code)
            vbl_print(texts[rank], VBL_TEXT_MAX, "listener: %s", ours->text);
        reasons.why_not[index] = vbl_span_of(texts[rank]);
    }
    vbl_conn *conn = paths ? vbl_accepted_new(listener, link, hello->data) : NULL;
    if (!paths) {
        vbl_pending_refuse_with(link, reasons, "the two ends have no path in common");
    } else if (!conn) {
        vbl_pending_refuse(link, VBL_BYE_BUSY, "it is out of memory");
    } else {
        conn->settings.options.paths = paths;
        vbl_hello_agree(conn, hello);
        vbl_diag_take_reasons(conn, &reasons);
        vbl_events_raise_request(conn, listener->filter);
    }
}

static void on_hello(vbl_listener *listener, struct vbl_link *link, const struct vbl_control *hello)
{
    const char *fault = vbl_hello_fault(hello), *node = listener->settings.node;
    struct vbl_span wanted = hello->peer_node;
    char text[VBL_TEXT_MAX], name[VBL_NODE_MAX + 1];
    if (listener->closed) {
        vbl_pending_refuse(link, VBL_BYE_NOT_LISTENING, "nobody is listening any more");
    } else if (fault) {
        vbl_pending_refuse(link, VBL_BYE_PROTOCOL, fault);
    } else if (wanted.size &&
               (wanted.size != strlen(node) || memcmp(wanted.data, node, wanted.size) != 0)) {
        vbl_span_text(wanted, name, sizeof name);
        vbl_print(text, sizeof text, "it is the node '%s', not '%s'", node, name);
        vbl_pending_refuse(link, VBL_BYE_WRONG_NODE, text);
    } else if (link->short_of_fds) {
        vbl_pending_refuse(link, VBL_BYE_BUSY, VBL_NO_DESCRIPTORS);
    } else if (vbl_listener_is_full(listener)) {
        vbl_pending_refuse(link, VBL_BYE_BUSY,
                           "too many requests are waiting for an answer (try again)");
    } else if (vbl_standby_waiting() / WAITING_FACTOR >=
               (size_t)listener->settings.options.max_pending) {
        vbl_pending_refuse(link, VBL_BYE_BUSY, "too many connections are resuming (try again)");
    } else {
        raise_request(listener, link, hello);
    }
}

/* A queue pair cannot leave the loop that made it, so it is made on its connection's. Returns
 * whether the link is still ours. */
static bool answer_path(struct vbl_link *link)
{
    struct vbl_acceptor *acceptor = CONTAINER_OF(link->owner, struct vbl_acceptor, owner);
    struct vbl_path *path = link->path;
    if (path->conn_ref.loop && path->conn_ref.loop != path->loop->id) {
        vbl_pending_remove(link);
        if (vbl_handoff_link(link, path->conn_ref))
            return false;
        vbl_pending_add(acceptor, link);
    }
    path->ops->answer(path, true, (struct vbl_span){0});
    return true;
}

void vbl_listen_handshake(vbl_listener *listener, struct vbl_link *link)
{
    struct vbl_control control = {0};
    if (link->path->state == VBL_PATH_REQUESTED && !answer_path(link))
        return;
    int type = !link->has_hello         ? vbl_link_read_control(link, &control)
               : link->path->error.code ? link->path->error.code
                                        : VBL_PACKET_HELLO;
    link->has_hello = type == VBL_PACKET_HELLO;
    if (link->has_hello && listener->loop->away) {
        vbl_cancel(&link->task);
        vbl_postpone_if_away(listener->loop, &link->task);
        return;
    }
    if (!type)
        return;
    vbl_pending_remove(link);
    if (type == VBL_PACKET_HELLO) {
        vbl_link_reread_control(link, &control);
        on_hello(listener, link, &control);
    } else if (type == VBL_PACKET_JOIN && vbl_predecessor_has(listener, control.id)) {
        /* "Unknown" would be proof to the dialler that its peer has gone. */
        vbl_pending_refuse(link, VBL_BYE_BUSY, "this path cannot be passed on to the predecessor");
    } else if (type == VBL_PACKET_JOIN) {
        if (!vbl_handoff_link(link, (struct vbl_conn_ref){control.loop, control.id}))
            vbl_join(link, &control);
    } else if (type > 0) {
        vbl_pending_refuse(link, VBL_BYE_PROTOCOL, "the first packet is not a hello");
    } else if (type == -ENOKEY) {
        vbl_pending_refuse(
            link, VBL_BYE_NO_KEY,
            link->keyed
                ? "the listener has a key, and the dialler has none (give both the same key file)"
                : "the dialler has a key, and the listener has none (give both the same key file)");
    } else {
        vbl_pending_drop(link, vbl_link_error(link)->text);
    }
}

void vbl_listen_queue_welcome(vbl_conn *conn, const struct vbl_loop *loop, struct vbl_span data)
{
    const vbl_listener *listener = vbl_accepted_of(conn)->listener;
    struct vbl_link *link = vbl_accepted_of(conn)->first;
    uint8_t packed[VBL_OFFERS][VBL_MAX_IPS * VBL_PACKED_IP];
    struct vbl_control welcome = vbl_hello_make(conn);
    welcome.loop = loop->id;
    welcome.rejoin = loop != conn->loop && !vbl_path_can_migrate(link->path);
    welcome.id = conn->params.id;
    welcome.data = data;
    if (!link->keyed)
        welcome.secret = (struct vbl_span){conn->params.secret, VBL_SECRET_SIZE};
    vbl_diag_give_reasons(conn, 0, &welcome);
    VBL_EACH_TRANSPORT (row)
        if (welcome.paths & row->kind)
            welcome.offers[row->offer] =
                row->same_host ? vbl_span_of(listener->socket_name)
                               : vbl_ips_pack(&listener->offers[row->offer], packed[row->offer]);
    vbl_link_queue_first(link, VBL_PACKET_WELCOME, &welcome);
}

void vbl_listen_send_welcome(vbl_conn *conn, struct vbl_link *link, struct vbl_span data)
{
    (void)conn, (void)data;
    vbl_link_set_task(link, &link->task);
    vbl_link_flush(link);
}
