/* What a stranger wants: a new connection, or another path for one. */
#include "base/random.h"
#include "listen/listener.h"

#define UNCHOSEN_FACTOR 16
/* A connection that waits for a path holds no descriptor, so nothing else would bound them. */
#define AWAITING_FACTOR 256

static const char NO_DESCRIPTORS[] =
    "the listener is out of descriptors (raise its limit with ulimit -n)";

static void turn_away(struct vbl_link *link, struct vbl_control *bye, const char *text)
{
    char line[VBL_TEXT_MAX];
    vbl_print(line, sizeof line, "%s was turned away: %s", link->path->info.remote, text);
    vbl_handshake_failed(link->path->loop, NULL, line);
    bye->text = vbl_span_of(text);
    vbl_link_say(link, VBL_PACKET_BYE, bye);
    vbl_link_dismiss(link, VBL_BRIEF_PATIENCE, NULL);
}

void vbl_turn_away(struct vbl_link *link, enum vbl_bye reason, const char *text)
{
    turn_away(link, &(struct vbl_control){.reason = reason}, text);
}

/* The dialler's own reason comes first: it would hold with any listener. */
static void explain(vbl_listener *listener, enum vbl_path_kind path, struct vbl_span theirs,
                    char *to)
{
    const char *ours = vbl_gate_of(listener, path)->why_not;
    if (theirs.size)
        vbl_span_text(theirs, to, VBL_TEXT_MAX);
    else
        vbl_print(to, VBL_TEXT_MAX, "%s%s", *ours ? "listener: " : "", ours);
}

/* Makes the connection and raises VBL_REQUEST. Returns NULL for want of memory. */
static vbl_conn *raise_request(vbl_listener *listener, struct vbl_link *link, struct vbl_span data)
{
    struct vbl_error error;
    vbl_conn *conn = vbl_conn_new(listener->loop, &listener->settings);
    if (!conn)
        return NULL;
    /* Its span stays empty: this data is for VBL_REQUEST alone. */
    conn->answer = vbl_block_new(data.size);
    if (!conn->answer || vbl_random(&conn->id, sizeof conn->id, &error) ||
        vbl_random(conn->secret, sizeof conn->secret, &error)) {
        vbl_conn_free(conn);
        return NULL;
    }
    if (link->keyed)
        memcpy(conn->secret, link->challenge.exporter, sizeof conn->secret);
    conn->state = VBL_CONN_REQUESTED;
    conn->encrypted = link->tls != NULL;
    conn->info = link->path->info;
    conn->listener = listener;
    conn->first = link;
    listener->conns++;
    listener->requests++;
    conn->steward = listener->steward;
    conn->steward_data = listener->steward_data;
    vbl_await_dialler(conn);
    vbl_conn_log(conn, VBL_LOG_DEBUG, "request from %s over %s%s", conn->info.remote,
                 vbl_path_name(conn->info.kind),
                 conn->encrypted ? ", encrypted"
                 : link->keyed   ? ", keyed"
                                 : "");

    struct vbl_event *event = vbl_conn_emit(conn, VBL_REQUEST);
    vbl_copy(conn->answer->bytes, data.data, data.size);
    event->data = conn->answer->bytes;
    event->size = data.size;
    return conn;
}

static void take_hello(vbl_listener *listener, struct vbl_link *link,
                       const struct vbl_control *hello)
{
    char why_not_shm[VBL_TEXT_MAX], why_not_rdma[VBL_TEXT_MAX];
    unsigned paths = (unsigned)(vbl_listener_offers(listener) & hello->paths);
    explain(listener, VBL_SHM, hello->why_not_shm, why_not_shm);
    explain(listener, VBL_RDMA, hello->why_not_rdma, why_not_rdma);
    struct vbl_control reasons = {.reason = VBL_BYE_NO_PATH,
                                  .why_not_shm = vbl_span_of(why_not_shm),
                                  .why_not_rdma = vbl_span_of(why_not_rdma)};
    if (!paths) {
        turn_away(link, &reasons, "the two ends have no path in common");
        return;
    }
    vbl_conn *conn = raise_request(listener, link, hello->data);
    if (!conn) {
        vbl_turn_away(link, VBL_BYE_BUSY, "it is out of memory");
        return;
    }
    conn->settings.options.paths = paths;
    vbl_conn_agree(conn, hello);
    vbl_conn_take_reasons(conn, &reasons);
    vbl_add_guest(conn, link);
    vbl_conn_consult(conn);
}

static bool has_too_many_requests(const vbl_listener *listener)
{
    /* Choosing a path takes honest diallers a while, so more of them may be at it. */
    int most = listener->settings.options.max_pending;
    return listener->requests >= most || listener->unchosen / UNCHOSEN_FACTOR >= most;
}

static void hear_hello(vbl_listener *listener, struct vbl_link *link,
                       const struct vbl_control *hello)
{
    const char *fault = vbl_hello_fault(hello), *node = listener->settings.node;
    struct vbl_span wanted = hello->peer_node;
    char text[VBL_TEXT_MAX], name[VBL_NODE_MAX + 1];
    if (listener->closed) {
        vbl_turn_away(link, VBL_BYE_NOT_LISTENING, "nobody is listening any more");
    } else if (fault) {
        vbl_turn_away(link, VBL_BYE_PROTOCOL, fault);
    } else if (wanted.size &&
               (wanted.size != strlen(node) || memcmp(wanted.data, node, wanted.size) != 0)) {
        vbl_span_text(wanted, name, sizeof name);
        vbl_print(text, sizeof text, "it is the node '%s', not '%s'", node, name);
        vbl_turn_away(link, VBL_BYE_WRONG_NODE, text);
    } else if (link->scarce) {
        vbl_turn_away(link, VBL_BYE_BUSY, NO_DESCRIPTORS);
    } else if (has_too_many_requests(listener)) {
        vbl_turn_away(link, VBL_BYE_BUSY,
                      "too many requests are waiting for an answer (try again)");
    } else if (vbl_conns_awaiting() / AWAITING_FACTOR >=
               (size_t)listener->settings.options.max_pending) {
        vbl_turn_away(link, VBL_BYE_BUSY, "too many connections are resuming (try again)");
    } else {
        take_hello(listener, link, hello);
    }
}

/* Whether the connection has a path, and would only like this one better. */
static bool only_rises(const vbl_conn *conn, const struct vbl_link *link)
{
    return (conn->link || conn->first) && link->path->info.kind < conn->info.kind;
}

/* A replayed JOIN gets as far as being a guest. Its USE cannot answer our new nonce. */
void vbl_hear_join(struct vbl_link *link, const struct vbl_control *join)
{
    struct vbl_loop *loop = link->path->loop;
    struct vbl_challenge *challenge = &link->challenge;
    struct vbl_error error;
    uint8_t proof[VBL_PROOF_SIZE];
    vbl_conn *conn = vbl_find_conn(loop, (struct vbl_conn_ref){join->loop, join->id});
    vbl_copy(challenge->dialler, join->nonce.data, join->nonce.size);
    if (!conn) {
        turn_away(link,
                  &(struct vbl_control){.reason = VBL_BYE_UNKNOWN_CONNECTION, .loop = loop->id},
                  "it does not know the connection");
    } else if (link->keyed != (conn->settings.key.size > 0) ||
               (link->keyed && !link->tls && vbl_settings_encrypt(&conn->settings, link->path)) ||
               !vbl_proof_verify(conn->secret, challenge, VBL_PACKET_JOIN, join->proof)) {
        vbl_turn_away(link, VBL_BYE_BAD_PROOF,
                      "its proof of the connection's secret is wrong, or replayed");
    } else if (link->scarce && only_rises(conn, link)) {
        vbl_turn_away(link, VBL_BYE_BUSY, NO_DESCRIPTORS);
    } else if (vbl_random(challenge->listener, sizeof challenge->listener, &error)) {
        vbl_turn_away(link, VBL_BYE_BUSY, error.text);
    } else {
        vbl_conn_log(conn, VBL_LOG_DEBUG, "the dialler has joined over %s",
                     vbl_path_name(link->path->info.kind));
        vbl_add_guest(conn, link);
        vbl_link_greet(link, VBL_PACKET_JOINED,
                       &(struct vbl_control){
                           .nonce = {challenge->listener, sizeof challenge->listener},
                           .proof = vbl_prove(conn->secret, challenge, VBL_PACKET_JOINED, proof),
                       });
    }
}

void vbl_drop_stranger(struct vbl_link *link, const char *text)
{
    vbl_handshake_failed(link->path->loop, NULL, text);
    /* TLS's alert tells the dialler what was wrong. */
    if (link->wire.control_out)
        vbl_link_dismiss(link, VBL_BRIEF_PATIENCE, NULL);
    else
        vbl_link_close(link);
}

static void greet_raw(vbl_listener *listener, struct vbl_link *link)
{
    struct vbl_path *path = link->path;
    if (!vbl_path_is_up(path) && path->state != VBL_PATH_REQUESTED && !path->error.code)
        return;
    vbl_gate_let_go(link);
    vbl_link_hand_over(link, NULL);
    if (link->scarce)
        vbl_drop_stranger(link, NO_DESCRIPTORS);
    else if (path->error.code || listener->closed || has_too_many_requests(listener) ||
             !raise_request(listener, link, path->private_data))
        vbl_drop_stranger(link,
                          path->error.code ? path->error.text : "a raw connection was turned away");
}

void vbl_greet(struct vbl_task *link_task)
{
    struct vbl_link *link = CONTAINER_OF(link_task, struct vbl_link, task);
    vbl_listener *listener = ((struct vbl_gate *)link->owner)->listener;
    if (!vbl_screen(listener, link))
        return;
    if (listener->settings.raw) {
        greet_raw(listener, link);
        return;
    }
    struct vbl_control control;
    int type = vbl_link_hear(link, &control);
    if (!type)
        return;
    vbl_gate_let_go(link);
    if (type == VBL_PACKET_HELLO) {
        hear_hello(listener, link, &control);
    } else if (type == VBL_PACKET_JOIN) {
        if (!vbl_forward_link(link, (struct vbl_conn_ref){control.loop, control.id}))
            vbl_hear_join(link, &control);
    } else if (type > 0) {
        vbl_turn_away(link, VBL_BYE_PROTOCOL, "the first packet is not a hello");
    } else if (type == -ENOKEY) {
        vbl_turn_away(
            link, VBL_BYE_NO_KEY,
            link->keyed
                ? "the listener has a key, and the dialler has none (give both the same key file)"
                : "the dialler has a key, and the listener has none (give both the same key file)");
    } else {
        vbl_drop_stranger(link, vbl_link_error(link)->text);
    }
}
