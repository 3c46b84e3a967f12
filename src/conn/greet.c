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
    /* What went over a lossless path is in no log. */
    return conn->state != VBL_CONN_REQUESTED && use->epoch > conn->epoch &&
           (conn->settings.options.paths & link->path->facts.kind) && !conn->stream.lossless;
}

static void use_guest(vbl_conn *conn, struct vbl_link *link, const struct vbl_control *use)
{
    if (conn->first && conn->first != link)
        vbl_link_close(conn->first);
    conn->first = NULL;
    vbl_conn_use(conn, link, use->epoch);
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
    if (type == VBL_PACKET_NOTE) {
        vbl_conn_take_reasons(conn, &control);
    } else if (type == VBL_PACKET_USE && may_use(conn, link, &control)) {
        use_guest(conn, link, &control);
    } else if (type == VBL_PACKET_BYE) {
        vbl_span_text(control.text, theirs, sizeof theirs);
        vbl_print(text, sizeof text, "the dialler gave up: %s", theirs);
        drop_guest(conn, link, text);
    } else if (type) {
        vbl_print(text, sizeof text, "%s",
                  type < 0 ? link->path->error.text : "the dialler broke the protocol");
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
    if (conn->first)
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
        return vbl_check_data(data, size);
    if (conn->state == VBL_CONN_ENDED && !conn->released && !conn->paths_used)
        return VBL_FAIL(-EPIPE, "the request has ended: %s", conn->error.text);
    return VBL_FAIL(-EINVAL, "the connection is not waiting for an answer");
}

int vbl_accept(vbl_conn *conn, const void *data, size_t size)
{
    int code = check_answer(conn, data, size);
    if (code)
        return code;
    vbl_listener *listener = conn->listener;
    listener->requests--;
    conn->state = VBL_CONN_ACCEPTED;
    conn->stage = "choose path";
    conn->may_send = true;
    vbl_list_add(bucket(conn->loop, conn->id), &conn->id_node);
    vbl_alarm_in(conn->loop, &conn->deadline, vbl_ms(conn->settings.options.timeout_ms));

    uint8_t ips[VBL_MAX_IPS * VBL_PACKED_IP];
    struct vbl_control welcome = vbl_conn_hello(&conn->settings);
    welcome.loop = vbl_hub_of(conn->loop)->id;
    welcome.id = conn->id;
    welcome.secret = (struct vbl_span){conn->secret, sizeof conn->secret};
    welcome.data = (struct vbl_span){data, size};
    welcome.why_not_shm = vbl_span_of(conn->why_not_shm);
    welcome.why_not_rdma = vbl_span_of(conn->why_not_rdma);
    if (welcome.paths & VBL_SHM)
        welcome.shm_name = vbl_span_of(listener->shm_name);
    if (welcome.paths & VBL_RDMA)
        welcome.rdma_ips = vbl_ips_pack(&listener->rdma_ips, ips);
    vbl_link_say(conn->first, VBL_PACKET_WELCOME, &welcome);
    vbl_link_flush(conn->first);
    return 0;
}

int vbl_reject(vbl_conn *conn, const void *data, size_t size)
{
    int code = check_answer(conn, data, size);
    if (code)
        return code;
    vbl_link_refuse(conn->first, VBL_BYE_REJECTED, "the connection was rejected",
                    (struct vbl_span){data, size});
    conn->first = NULL;
    vbl_conn_end(conn, VBL_BYE_REJECTED, -ECANCELED, "the connection was rejected here");
    vbl_abort(conn);
    return 0;
}

static void time_out(struct vbl_alarm *alarm)
{
    vbl_conn *conn = VBL_OWNER(alarm, vbl_conn, deadline);
    /* If we were away, the dialler's choice may be waiting: let it have its turn first. */
    if (!conn->first->asked) {
        conn->first->asked = true;
        vbl_alarm_in(conn->loop, alarm, VBL_MS);
        return;
    }
    conn->counters.handshake_errors++;
    vbl_conn_end(conn, VBL_BYE_TIMED_OUT, -ETIMEDOUT,
                 conn->state == VBL_CONN_REQUESTED ? "the request was not answered within %s"
                                                   : "the dialler chose no path within %s",
                 vbl_time_words(conn->settings.options.timeout_ms).text);
}

/* ---- Strangers ---- */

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

static void raise_request(vbl_listener *listener, struct vbl_link *link,
                          const struct vbl_control *hello)
{
    char why_not_shm[VBL_TEXT_MAX], why_not_rdma[VBL_TEXT_MAX];
    unsigned paths = (unsigned)(vbl_listener_offers(listener) & hello->paths);
    explain(listener, VBL_SHM, hello->why_not_shm, why_not_shm);
    explain(listener, VBL_RDMA, hello->why_not_rdma, why_not_rdma);
    struct vbl_control bye = {.reason = VBL_BYE_NO_PATH,
                              .why_not_shm = vbl_span_of(why_not_shm),
                              .why_not_rdma = vbl_span_of(why_not_rdma)};
    if (!paths) {
        turn_away(link, &bye, "the two ends have no path in common");
        return;
    }
    struct vbl_error error;
    vbl_conn *conn = vbl_conn_new(listener->loop, &listener->settings);
    /* Its span stays empty: this data is for VBL_REQUEST alone. */
    if (!conn || !(conn->answer = vbl_block_new(hello->data.size)) ||
        vbl_random(&conn->id, sizeof conn->id, &error) ||
        vbl_random(conn->secret, sizeof conn->secret, &error)) {
        if (conn)
            vbl_conn_free(conn);
        refuse(link, VBL_BYE_BUSY, "it is out of memory");
        return;
    }
    conn->state = VBL_CONN_REQUESTED;
    conn->settings.options.paths = paths;
    conn->facts = link->path->facts;
    conn->listener = listener;
    conn->first = link;
    link->asked = false;
    listener->conns++;
    listener->requests++;
    vbl_conn_agree(conn, hello);
    vbl_conn_take_reasons(conn, &bye);
    add_guest(conn, link);
    conn->deadline.ring = time_out;
    vbl_alarm_in(conn->loop, &conn->deadline, vbl_ms(conn->settings.options.timeout_ms));

    struct vbl_event *event =
        vbl_emit(&conn->loop->batch, VBL_REQUEST, conn, conn->stream.inbox.user);
    vbl_copy(conn->answer->bytes, hello->data.data, hello->data.size);
    event->data = conn->answer->bytes;
    event->size = hello->data.size;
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
    } else if (listener->requests >= listener->settings.options.max_pending) {
        refuse(link, VBL_BYE_BUSY, "too many requests are waiting for an answer (try again)");
    } else {
        raise_request(listener, link, hello);
    }
}

static bool knows_secret(const vbl_conn *conn, struct vbl_span secret)
{
    uint8_t difference = secret.size != sizeof conn->secret;
    for (size_t i = 0; i < secret.size; i++)
        difference |= secret.data[i] ^ conn->secret[i];
    return !difference;
}

static void hear_join(struct vbl_loop *loop, struct vbl_link *link, const struct vbl_control *join)
{
    VBL_EACH (node, bucket(loop, join->id)) {
        vbl_conn *conn = VBL_OWNER(node, vbl_conn, id_node);
        if (conn->id != join->id || join->loop != vbl_hub_of(loop)->id ||
            !knows_secret(conn, join->secret))
            continue;
        add_guest(conn, link);
        vbl_link_say(link, VBL_PACKET_JOINED, &(struct vbl_control){0});
        vbl_link_flush(link);
        return;
    }
    refuse(link, VBL_BYE_UNKNOWN_CONNECTION, "it does not know the connection");
}

void vbl_greet(struct vbl_task *link_task)
{
    struct vbl_link *link = VBL_OWNER(link_task, struct vbl_link, task);
    vbl_listener *listener = ((struct vbl_gate *)link->owner)->listener;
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
    } else {
        vbl_handshake_failed(listener->loop, NULL, link->path->error.text);
        vbl_link_close(link);
    }
}
