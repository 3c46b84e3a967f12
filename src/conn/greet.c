/* The listener's end of the hello. A stranger's link either asks for a new connection or joins
 * one. It is then that connection's guest, until the dialler uses it or hangs up. */
#include "base/random.h"
#include "base/units.h"
#include "conn/listener.h"

#define MAX_GUESTS 8

static const struct vbl_span NO_DATA;

static struct vbl_list *bucket(struct vbl_loop *loop, uint64_t id)
{
    return &vbl_hub_of(loop)->by_id[id % VBL_ID_BUCKETS];
}

static void turn_away(struct vbl_link *link, struct vbl_control *bye, const char *text)
{
    char line[VBL_TEXT_MAX];
    vbl_print(line, sizeof line, "%s was turned away: %s", link->path->facts.remote, text);
    vbl_handshake_failed(link->path->loop, NULL, line);
    bye->text = vbl_span_of(text);
    vbl_link_say(link, VBL_PACKET_BYE, bye);
    vbl_link_dismiss(link, VBL_BRIEF_PATIENCE, NULL);
}

static void refuse(struct vbl_link *link, enum vbl_bye reason, const char *text)
{
    turn_away(link, &(struct vbl_control){.reason = reason}, text);
}

/* ---- Guests ---- */

static void drop_guest(vbl_conn *conn, struct vbl_link *link, const char *text)
{
    if (link != conn->first) {
        vbl_link_close(link);
        return;
    }
    vbl_handshake_failed(conn->loop, conn, text);
    vbl_conn_end(conn, VBL_BYE_ABORTED, -ECONNRESET, "%s", text);
}

static bool may_use(const vbl_conn *conn, const struct vbl_link *link,
                    const struct vbl_control *use)
{
    /* What went over shared memory is in no log. */
    return conn->state != VBL_CONN_REQUESTED && use->epoch > conn->epoch &&
           (conn->settings.options.paths & link->path->facts.kind) &&
           (!conn->link || conn->facts.kind != VBL_SHM);
}

static void use_guest(vbl_conn *conn, struct vbl_link *link, const struct vbl_control *use)
{
    if (conn->first && conn->first != link)
        vbl_link_close(conn->first);
    conn->first = NULL;
    vbl_conn_take_reasons(conn, use);
    vbl_conn_use(conn, link, &(struct vbl_control){.epoch = use->epoch});
    vbl_conn_drop_former(conn);
    if (vbl_stream_expect(&conn->stream, use->offset))
        vbl_conn_garbled(conn, -EPROTO);
}

static void attend(struct vbl_task *task)
{
    struct vbl_link *link = VBL_OWNER(task, struct vbl_link, task);
    vbl_conn *conn = link->owner;
    struct vbl_control control;
    char text[VBL_TEXT_MAX], theirs[VBL_TEXT_MAX];
    int type = vbl_link_hear(link, &control);
    if (type == VBL_PACKET_USE && link != conn->first &&
        !vbl_proof_holds(conn->secret, &link->challenge, VBL_PACKET_USE, control.proof)) {
        refuse(link, VBL_BYE_BAD_PROOF,
               "its proof of the connection's secret is wrong, or replayed");
    } else if (type == VBL_PACKET_USE && may_use(conn, link, &control)) {
        use_guest(conn, link, &control);
    } else if (type == VBL_PACKET_BYE) {
        vbl_span_text(control.text, theirs, sizeof theirs);
        vbl_print(text, sizeof text, "the dialler gave up: %s", theirs);
        drop_guest(conn, link, text);
    } else if (type) {
        vbl_print(text, sizeof text, "%s",
                  type < 0 ? vbl_link_error(link)->text : "the dialler broke the protocol");
        drop_guest(conn, link, text);
    }
}

static void add_guest(vbl_conn *conn, struct vbl_link *link)
{
    size_t count = 0;
    VBL_EACH (node, &conn->guests)
        count++;
    if (count == MAX_GUESTS)
        vbl_link_close(VBL_OWNER(conn->guests.next, struct vbl_link, node));
    link->owner = conn;
    link->task.run = attend;
    if (link != conn->first)
        vbl_list_add(&conn->guests, &link->node);
}

void vbl_listener_forget(vbl_conn *conn, enum vbl_bye reason)
{
    vbl_listener *listener = conn->listener;
    listener->requests -= conn->state == VBL_CONN_REQUESTED;
    vbl_list_remove(&conn->id_node);
    VBL_EACH (node, &conn->guests)
        vbl_link_close(VBL_OWNER(node, struct vbl_link, node));
    if (conn->first && conn->settings.raw)
        vbl_link_close(conn->first);
    else if (conn->first)
        vbl_link_refuse(conn->first, reason, conn->error.code == -ECANCELED ? "" : conn->error.text,
                        NO_DATA);
    conn->first = NULL;
    conn->listener = NULL;
    vbl_listener_put(listener);
}

/* ---- The user's answer ---- */

static int check_answer(const vbl_conn *conn, const void *data, size_t size)
{
    if (conn->state == VBL_CONN_REQUESTED)
        return conn->settings.raw && size
                   ? VBL_FAIL(-EINVAL, "a raw address has no hello to carry data")
                   : vbl_check_data(data, size);
    if (conn->state == VBL_CONN_ENDED && !conn->released && !conn->paths_used)
        return VBL_FAIL(-EPIPE, "the request has ended: %s", conn->error.text);
    return VBL_FAIL(-EINVAL, "the connection is not waiting for an answer");
}

static void say_welcome(vbl_conn *conn, struct vbl_span data)
{
    const vbl_listener *listener = conn->listener;
    uint8_t ips[2][VBL_MAX_IPS * VBL_PACKED_IP];
    struct vbl_control welcome = vbl_conn_hello(&conn->settings);
    welcome.loop = vbl_hub_of(conn->loop)->id;
    welcome.id = conn->id;
    if (!conn->first->keyed)
        welcome.secret = (struct vbl_span){conn->secret, sizeof conn->secret};
    welcome.data = data;
    welcome.why_not_shm = vbl_span_of(conn->why_not_shm);
    welcome.why_not_rdma = vbl_span_of(conn->why_not_rdma);
    if (welcome.paths & VBL_SHM)
        welcome.shm_name = vbl_span_of(listener->shm_name);
    if (welcome.paths & VBL_RDMA)
        welcome.rdma_ips = vbl_ips_pack(&listener->rdma_ips, ips[0]);
    if (welcome.paths & VBL_TCP)
        welcome.tcp_ips = vbl_ips_pack(&listener->tcp_ips, ips[1]);
    vbl_link_greet(conn->first, VBL_PACKET_WELCOME, &welcome);
}

int vbl_accept(vbl_conn *conn, const void *data, size_t size)
{
    int code = check_answer(conn, data, size);
    if (code)
        return code;
    conn->listener->requests--;
    conn->state = VBL_CONN_ACCEPTED;
    conn->stage = "choose path";
    conn->may_send = true;
    vbl_list_add(bucket(conn->loop, conn->id), &conn->id_node);
    vbl_alarm_in(conn->loop, &conn->deadline, vbl_ms(conn->settings.options.timeout_ms));

    if (conn->settings.raw) {
        struct vbl_link *link = conn->first;
        conn->first = NULL;
        vbl_conn_use(conn, link, &(struct vbl_control){0});
    } else {
        say_welcome(conn, (struct vbl_span){data, size});
    }
    return 0;
}

int vbl_reject(vbl_conn *conn, const void *data, size_t size)
{
    int code = check_answer(conn, data, size);
    if (code)
        return code;
    if (!conn->settings.raw) {
        vbl_link_refuse(conn->first, VBL_BYE_REJECTED, "the connection was rejected",
                        (struct vbl_span){data, size});
        conn->first = NULL;
    }
    vbl_conn_end(conn, VBL_BYE_REJECTED, -ECANCELED, "the connection was rejected here");
    vbl_abort(conn);
    return 0;
}

static void time_out(struct vbl_alarm *alarm)
{
    vbl_conn *conn = VBL_OWNER(alarm, vbl_conn, deadline);
    conn->counters.handshake_errors++;
    vbl_conn_end(conn, VBL_BYE_TIMED_OUT, -ETIMEDOUT,
                 conn->state == VBL_CONN_REQUESTED ? "the request was not answered within %s"
                                                   : "the dialler chose no path within %s",
                 vbl_time_words(conn->settings.options.timeout_ms).text);
}

/* ---- Strangers ---- */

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
    conn->deadline.ring = time_out;
    vbl_alarm_in(conn->loop, &conn->deadline, vbl_ms(conn->settings.options.timeout_ms));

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
        refuse(link, VBL_BYE_BUSY, "it is out of memory");
        return;
    }
    conn->settings.options.paths = paths;
    vbl_conn_agree(conn, hello);
    vbl_conn_take_reasons(conn, &reasons);
    add_guest(conn, link);
}

static bool has_too_many_requests(const vbl_listener *listener)
{
    return listener->requests >= listener->settings.options.max_pending;
}

static void hear_hello(vbl_listener *listener, struct vbl_link *link,
                       const struct vbl_control *hello)
{
    const char *fault = vbl_hello_fault(hello), *node = listener->settings.node;
    struct vbl_span wanted = hello->peer_node;
    char text[VBL_TEXT_MAX], name[VBL_NODE_MAX + 1];
    if (listener->closed) {
        refuse(link, VBL_BYE_NOT_LISTENING, "nobody is listening any more");
    } else if (fault) {
        refuse(link, VBL_BYE_PROTOCOL, fault);
    } else if (wanted.size &&
               (wanted.size != strlen(node) || memcmp(wanted.data, node, wanted.size) != 0)) {
        vbl_span_text(wanted, name, sizeof name);
        vbl_print(text, sizeof text, "it is the node '%s', not '%s'", node, name);
        refuse(link, VBL_BYE_WRONG_NODE, text);
    } else if (has_too_many_requests(listener)) {
        refuse(link, VBL_BYE_BUSY, "too many requests are waiting for an answer (try again)");
    } else {
        take_hello(listener, link, hello);
    }
}

static vbl_conn *find_conn(struct vbl_loop *loop, const struct vbl_control *join)
{
    VBL_EACH (node, bucket(loop, join->id)) {
        vbl_conn *conn = VBL_OWNER(node, vbl_conn, id_node);
        if (conn->id == join->id && join->loop == vbl_hub_of(loop)->id)
            return conn;
    }
    return NULL;
}

/* A replayed JOIN gets as far as being a guest. Its USE cannot answer our new nonce. */
static void hear_join(struct vbl_loop *loop, struct vbl_link *link, const struct vbl_control *join)
{
    struct vbl_challenge *challenge = &link->challenge;
    struct vbl_error error;
    uint8_t proof[VBL_PROOF_SIZE];
    vbl_conn *conn = find_conn(loop, join);
    vbl_copy(challenge->dialler, join->nonce.data, join->nonce.size);
    if (!conn) {
        turn_away(link,
                  &(struct vbl_control){.reason = VBL_BYE_UNKNOWN_CONNECTION,
                                        .loop = vbl_hub_of(loop)->id},
                  "it does not know the connection");
    } else if (link->keyed != (conn->settings.key.size > 0) ||
               (link->tls != NULL) != conn->encrypted ||
               !vbl_proof_holds(conn->secret, challenge, VBL_PACKET_JOIN, join->proof)) {
        refuse(link, VBL_BYE_BAD_PROOF,
               "its proof of the connection's secret is wrong, or replayed");
    } else if (vbl_random(challenge->listener, sizeof challenge->listener, &error)) {
        refuse(link, VBL_BYE_BUSY, error.text);
    } else {
        add_guest(conn, link);
        vbl_link_greet(link, VBL_PACKET_JOINED,
                       &(struct vbl_control){
                           .nonce = {challenge->listener, sizeof challenge->listener},
                           .proof = vbl_prove(conn->secret, challenge, VBL_PACKET_JOINED, proof),
                       });
    }
}

static void greet_raw(vbl_listener *listener, struct vbl_link *link)
{
    vbl_gate_let_go(link);
    vbl_link_hand_over(link, NULL);
    if (!listener->closed && !has_too_many_requests(listener) &&
        raise_request(listener, link, NO_DATA))
        return;
    vbl_handshake_failed(listener->loop, NULL, "a raw connection was turned away");
    vbl_link_close(link);
}

void vbl_greet(struct vbl_task *link_task)
{
    struct vbl_link *link = VBL_OWNER(link_task, struct vbl_link, task);
    vbl_listener *listener = ((struct vbl_gate *)link->owner)->listener;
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
        hear_join(listener->loop, link, &control);
    } else if (type > 0) {
        refuse(link, VBL_BYE_PROTOCOL, "the first packet is not a hello");
    } else if (type == -ENOKEY) {
        refuse(
            link, VBL_BYE_NO_KEY,
            link->keyed
                ? "the listener has a key, and the dialler has none (give both the same key file)"
                : "the dialler has a key, and the listener has none (give both the same key file)");
    } else {
        vbl_handshake_failed(listener->loop, NULL, vbl_link_error(link)->text);
        /* TLS's alert tells the dialler what was wrong. */
        vbl_link_dismiss(link, link->wire.said ? VBL_BRIEF_PATIENCE : 0, NULL);
    }
}
