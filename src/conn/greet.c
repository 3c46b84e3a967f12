/* What a stranger wants: a new connection, another path for one, or an exchange of queue pairs. */
#include <unistd.h>

#include "base/random.h"
#include "conn/listener.h"

#define UNCHOSEN_FACTOR 16

static const struct vbl_span NO_DATA;
static const char NO_DESCRIPTORS[] =
    "the listener is out of descriptors (raise its limit with ulimit -n)";

static void turn_away(struct vbl_link *link, struct vbl_control *bye, const char *text)
{
    char line[VBL_TEXT_MAX];
    vbl_print(line, sizeof line, "%s was turned away: %s", link->path->facts.remote, text);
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
        memcpy(conn->secret, link->challenge.bond, sizeof conn->secret);
    conn->state = VBL_CONN_REQUESTED;
    conn->encrypted = link->tls != NULL;
    conn->facts = link->path->facts;
    conn->listener = listener;
    conn->first = link;
    listener->conns++;
    listener->requests++;
    conn->steward = listener->steward;
    conn->steward_data = listener->steward_data;
    vbl_await_dialler(conn);
    vbl_conn_log(conn, VBL_LOG_DEBUG, "request from %s over %s%s", conn->facts.remote,
                 vbl_path_name(conn->facts.kind),
                 conn->encrypted ? ", encrypted"
                 : link->keyed   ? ", keyed"
                                 : "");

    struct vbl_event *event =
        vbl_emit(&conn->loop->batch, VBL_REQUEST, conn, conn->stream.inbox.user);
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
    } else {
        take_hello(listener, link, hello);
    }
}

/* Whether the connection has a path, and would only like this one better. */
static bool only_rises(const vbl_conn *conn, const struct vbl_link *link)
{
    return (conn->link || conn->first) && link->path->facts.kind < conn->facts.kind;
}

/* A replayed JOIN gets as far as being a guest. Its USE cannot answer our new nonce. */
void vbl_hear_join(struct vbl_link *link, const struct vbl_control *join)
{
    struct vbl_loop *loop = link->path->loop;
    struct vbl_challenge *challenge = &link->challenge;
    struct vbl_error error;
    uint8_t proof[VBL_PROOF_SIZE];
    vbl_conn *conn = vbl_find_conn(loop, (struct vbl_ticket){join->loop, join->id});
    vbl_copy(challenge->dialler, join->nonce.data, join->nonce.size);
    if (!conn) {
        turn_away(link,
                  &(struct vbl_control){.reason = VBL_BYE_UNKNOWN_CONNECTION, .loop = loop->id},
                  "it does not know the connection");
    } else if (link->keyed != (conn->settings.key.size > 0) ||
               (link->tls != NULL) != conn->encrypted ||
               !vbl_proof_holds(conn->secret, challenge, VBL_PACKET_JOIN, join->proof)) {
        vbl_turn_away(link, VBL_BYE_BAD_PROOF,
                      "its proof of the connection's secret is wrong, or replayed");
    } else if (link->scarce && only_rises(conn, link)) {
        vbl_turn_away(link, VBL_BYE_BUSY, NO_DESCRIPTORS);
    } else if (vbl_random(challenge->listener, sizeof challenge->listener, &error)) {
        vbl_turn_away(link, VBL_BYE_BUSY, error.text);
    } else {
        vbl_conn_log(conn, VBL_LOG_DEBUG, "the dialler has joined over %s",
                     vbl_path_name(link->path->facts.kind));
        vbl_add_guest(conn, link);
        vbl_link_greet(link, VBL_PACKET_JOINED,
                       &(struct vbl_control){
                           .nonce = {challenge->listener, sizeof challenge->listener},
                           .proof = vbl_prove(conn->secret, challenge, VBL_PACKET_JOINED, proof),
                       });
    }
}

static void drop(struct vbl_link *link, const char *text)
{
    vbl_handshake_failed(link->path->loop, NULL, text);
    /* TLS's alert tells the dialler what was wrong. */
    if (link->wire.said)
        vbl_link_dismiss(link, VBL_BRIEF_PATIENCE, NULL);
    else
        vbl_link_close(link);
}

static void greet_raw(vbl_listener *listener, struct vbl_link *link)
{
    struct vbl_path *path = link->path;
    if (!path->up && !path->asks && !path->error.code)
        return;
    vbl_gate_let_go(link);
    vbl_link_hand_over(link, NULL);
    if (link->scarce)
        drop(link, NO_DESCRIPTORS);
    else if (path->error.code || listener->closed || has_too_many_requests(listener) ||
             !raise_request(listener, link, path->note))
        drop(link, path->error.code ? path->error.text : "a raw connection was turned away");
}

int vbl_sniff(const void *data, size_t size)
{
    static const char magic[] = "verbline";
    const uint8_t *bytes = data;
    if (!size)
        return vbl_refuse(-EAGAIN, "it takes more bytes to tell");
    bool packet = bytes[0] == VBL_PACKET_HELLO || bytes[0] == VBL_PACKET_JOIN;
    if (bytes[0] == VBL_TLS_HANDSHAKE && size >= 2)
        return vbl_is_tls(bytes);
    size_t start = packet ? 4 : 0, seen = VBL_MIN(size - VBL_MIN(size, start), sizeof magic - 1);
    if (bytes[0] != VBL_TLS_HANDSHAKE && seen && memcmp(bytes + start, magic, seen) != 0)
        return 0;
    return seen == sizeof magic - 1 ? 1 : vbl_refuse(-EAGAIN, "it takes more bytes to tell");
}

/* The socket becomes the side channel of an RDMA path. */
static void turn_to_rdma(vbl_listener *listener, struct vbl_link *link, struct vbl_span bytes)
{
    struct vbl_endpoint at = vbl_settings_endpoint(&listener->settings);
    struct vbl_path *tcp = link->path;
    int fd = vbl_tcp_give_up(tcp);
    if (vbl_oob_take(tcp->loop, fd, bytes, &at, &link->path, &link->error)) {
        close(fd);
        return;
    }
    link->path->task = &link->task;
    tcp->ops->close(tcp);
}

/* Looks at a TCP stream's first bytes. Returns whether to go on. */
static bool sniff(vbl_listener *listener, struct vbl_link *link)
{
    const struct vbl_settings *settings = &listener->settings;
    struct vbl_span *bytes = link->tls ? &link->tls->in : &link->wire.in, first = {0};
    bool may_be_rdma = settings->oob || (!settings->scheme && (settings->options.paths & VBL_RDMA));
    if (!may_be_rdma || link->path->facts.kind != VBL_TCP)
        return true;
    int got = link->path->ops->recv(link->path, &first);
    if (got > 0 && (settings->oob || first.data[0] == VBL_OOB_FIRST_BYTE))
        turn_to_rdma(listener, link, first);
    else if (got > 0)
        *bytes = first;
    else if (link->path->eof)
        vbl_path_fail_errno(link->path, ECONNRESET);
    return got || link->path->eof;
}

/* Returns whether it is time to hear the stranger, who is still ours. */
static bool screen(vbl_listener *listener, struct vbl_link *link)
{
    const struct vbl_networks *networks = &listener->settings.networks;
    if (!link->sniffed && !vbl_networks_check(networks, &link->path->peer, &link->error) &&
        !vbl_networks_check(networks, &link->path->local, &link->error) && !sniff(listener, link))
        return false;
    link->sniffed = true;
    struct vbl_path *path = link->path;
    if (link->error.code) {
        vbl_gate_let_go(link);
        drop(link, link->error.text);
        return false;
    }
    if (!path->asks || path->raw)
        return true;
    /* A queue pair cannot leave the loop that made it, so it is made on the right one. */
    struct vbl_gate *gate = link->owner;
    if (path->ticket.loop && path->ticket.loop != path->loop->id) {
        vbl_gate_let_go(link);
        if (vbl_forward_link(link, path->ticket))
            return false;
        vbl_gate_take(gate, link);
    }
    path->ops->answer(path, true, NO_DATA);
    return true;
}

void vbl_greet(struct vbl_task *link_task)
{
    struct vbl_link *link = VBL_OWNER(link_task, struct vbl_link, task);
    vbl_listener *listener = ((struct vbl_gate *)link->owner)->listener;
    if (!screen(listener, link))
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
        if (!vbl_forward_link(link, (struct vbl_ticket){control.loop, control.id}))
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
        drop(link, vbl_link_error(link)->text);
    }
}
