/* The dialler's half of the native handshake. The first link to come up carries HELLO and brings
 * WELCOME. Every later one carries JOIN and brings JOINED, which prove that both ends know the
 * connection's secret. */
#include "base/system.h"
#include "base/units.h"
#include "dial/dialler.h"

/* ---- Asking ---- */

static void send_hello(struct vbl_dialler *dialler, struct vbl_link *link)
{
    vbl_conn *conn = dialler->conn;
    struct vbl_control hello = vbl_hello_make(conn);
    hello.peer_node = vbl_span_of(conn->settings.peer_node);
    hello.data = dialler->data->span;
    vbl_diag_give_reasons(conn, 0, &hello);
    vbl_diag_set_path(conn, link->path);
    vbl_conn_set_stage(conn, VBL_STAGE_HELLO);
    vbl_link_queue_first(link, VBL_PACKET_HELLO, &hello);
}

static void send_join(struct vbl_dialler *dialler, struct vbl_link *link)
{
    const struct vbl_params *params = &dialler->conn->params;
    struct vbl_challenge *challenge = &link->challenge;
    uint8_t proof[VBL_PROOF_SIZE];
    if (vbl_random(challenge->dialler, sizeof challenge->dialler, &link->error))
        return;
    vbl_link_queue_first(link, VBL_PACKET_JOIN,
                         &(struct vbl_control){
                             .loop = dialler->listener_loop,
                             .id = params->id,
                             .nonce = {challenge->dialler, sizeof challenge->dialler},
                             .proof = vbl_prove(params->secret, challenge, VBL_PACKET_JOIN, proof),
                         });
}

/* Returns whether it has asked. Only one HELLO is out at a time, since each makes a connection. */
static bool ask(struct vbl_dialler *dialler, struct vbl_link *link)
{
    bool welcomed = vbl_dialler_is_welcomed(dialler);
    if (!welcomed && vbl_candidates_have_sent_hello(dialler)) {
        if (link->state != VBL_LINK_QUEUED)
            vbl_link_set_state(link, VBL_LINK_QUEUED, link->owner);
        return false;
    }
    (welcomed ? send_join : send_hello)(dialler, link);
    vbl_link_set_state(link, VBL_LINK_ASKING, link->owner);
    vbl_path_set_stage(link->path, VBL_STAGE_HELLO);
    return true;
}

/* ---- The WELCOME ---- */

/* The address that we reached is the likeliest to work, so it goes first. */
static void add_addresses(struct vbl_dialler *dialler, const struct vbl_transport *transport,
                          struct vbl_span packed)
{
    const union vbl_ip *reached = &dialler->first->path->peer;
    struct vbl_ips ips;
    vbl_ips_unpack(packed, &ips);
    /* If we came by a proxy, a NAT or loopback, the listener's own addresses are not meant for us.
     */
    if (transport->kind == dialler->first->path->info.kind &&
        !(vbl_ips_have(&ips, reached) && vbl_ip_port(&ips.at[0]) == vbl_ip_port(reached)))
        return;
    for (size_t i = 0; i < ips.count; i++) {
        union vbl_ip ip = *reached; /* Ours has the scope. */
        vbl_ip_set_port(&ip, vbl_ip_port(&ips.at[i]));
        if (vbl_ip_same_host(&ips.at[i], reached))
            vbl_candidates_add(dialler, transport, &ip);
    }
    for (size_t i = 0; i < ips.count; i++)
        if (!vbl_ip_same_host(&ips.at[i], reached) && !vbl_ip_is_link_local(&ips.at[i]))
            vbl_candidates_add(dialler, transport, &ips.at[i]);
}

static void add_offers(struct vbl_dialler *dialler, const struct vbl_control *welcome)
{
    vbl_conn *conn = dialler->conn;
    bool automatic = !conn->settings.transport;
    vbl_diag_take_reasons(conn, welcome);
    VBL_EACH_TRANSPORT (row) {
        if (!(dialler->paths & row->kind) || !vbl_settings_allow(&conn->settings, row))
            continue;
        if (!row->same_host) {
            add_addresses(dialler, row, welcome->offers[row->offer]);
        } else if (automatic) {
            vbl_span_text(welcome->offers[row->offer], dialler->socket_name,
                          sizeof dialler->socket_name);
            vbl_candidates_add(dialler, row, &(union vbl_ip){.v6.sin6_family = 0});
        }
        /* This stands unless a candidate has been added, and is tried. */
        if (automatic && row->needs_device)
            vbl_diag_set_reason(
                conn, row->kind,
                "dialler: none of the listener's RDMA addresses can be dialled from here");
    }
}

/* Returns whether the connection can go on. If not, it has ended. */
static bool agree(vbl_conn *conn, const struct vbl_link *link, const struct vbl_control *welcome)
{
    const char *fault = vbl_hello_fault(welcome), *wanted = conn->settings.peer_node;
    if (fault || (!link->keyed && welcome->secret.size != VBL_SECRET_SIZE)) {
        vbl_conn_end(conn, VBL_BYE_PROTOCOL, -EPROTO, "%s", fault ? fault : "the hello is damaged");
        return false;
    }
    vbl_diag_set_link(conn, link);
    vbl_conn_log(conn, VBL_LOG_DEBUG, "accepted by %s", conn->diag.path.remote);
    vbl_hello_agree(conn, welcome);
    if (!vbl_events_keep_data(conn, welcome->data))
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
    else if (*wanted && strcmp(wanted, conn->params.peer_node) != 0)
        vbl_conn_end(conn, VBL_BYE_WRONG_NODE, -ESTALE, "%s is not the node '%s'",
                     conn->diag.path.remote, wanted);
    else if (conn->send.longest > conn->params.max_message)
        vbl_conn_end(conn, VBL_BYE_ABORTED, -EMSGSIZE,
                     "a queued message of %zu bytes is over the listener's limit of %s",
                     conn->send.longest, vbl_size_text(conn->params.max_message).text);
    return !vbl_conn_has_ended(conn);
}

static void on_welcome(struct vbl_candidate *candidate, struct vbl_link *link,
                       const struct vbl_control *welcome)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    vbl_candidate_detach(link);
    vbl_candidate_answered(candidate);
    for (size_t i = 0; i < dialler->count; i++)
        vbl_candidate_drop_all(dialler->candidates[i]);
    vbl_link_set_state(link, VBL_LINK_WELCOMED, link->owner);
    vbl_dialler_set_state(dialler, VBL_DIALLER_CHOOSING);
    dialler->first = link;
    if (!agree(conn, link, welcome))
        return;
    vbl_hello_take_secret(conn, link, welcome);
    vbl_conn_set_stage(conn, VBL_STAGE_CHOOSE_PATH);
    dialler->next_start = 0;
    dialler->error_from = NULL;
    dialler->listener_loop = welcome->loop;
    dialler->paths = (unsigned)(welcome->paths & conn->settings.options.paths);
    dialler->choose_at = vbl_clock() + VBL_HEAD_START;
    add_offers(dialler, welcome);
    /* The connection is another loop's over there, and this link cannot follow it. */
    if (welcome->rejoin) {
        vbl_dialler_set_state(dialler, VBL_DIALLER_REJOINING);
        dialler->first = NULL;
        vbl_link_close(link);
    }
}

/* ---- The other answers. Each disposes of the link and returns 0, or returns its error. ---- */

static int on_joined(struct vbl_candidate *candidate, struct vbl_link *link,
                     const struct vbl_control *joined)
{
    const uint8_t *secret = candidate->dialler->conn->params.secret;
    struct vbl_challenge *challenge = &link->challenge;
    uint8_t proof[VBL_PROOF_SIZE];
    /* It has timed out or died since, and switching would cost the path that works. */
    if (link->path->error.code)
        return link->path->error.code;
    vbl_copy(challenge->listener, joined->nonce.data, joined->nonce.size);
    if (!vbl_proof_verify(secret, challenge, VBL_PACKET_JOINED, joined->proof))
        return vbl_error_set(&link->error, -EKEYREJECTED,
                             "the peer at %s does not know the connection's secret",
                             link->path->info.remote);
    struct vbl_control use = {.proof = vbl_prove(secret, challenge, VBL_PACKET_USE, proof)};
    if (vbl_candidate_is_wanted_as_rail(candidate))
        return vbl_dial_use_as_rail(candidate, link, &use);
    vbl_dial_use(candidate, link, &use);
    return 0;
}

static int on_hello_refused(vbl_conn *conn, const struct vbl_control *bye, const char *text)
{
    conn->counters.handshake_errors++;
    vbl_diag_take_reasons(conn, bye);
    vbl_events_keep_data(conn, bye->data);
    if (bye->reason == VBL_BYE_NO_PATH)
        vbl_dial_fail_for_paths(conn);
    else
        vbl_conn_end(conn, VBL_BYE_ABORTED, vbl_bye_errno(bye->reason), "%s refused: %s",
                     conn->diag.path.remote, *text ? text : "it aborted the connection");
    return 0;
}

static int on_bye(struct vbl_candidate *candidate, struct vbl_link *link,
                  const struct vbl_control *bye)
{
    struct vbl_dialler *dialler = candidate->dialler;
    bool unknown = bye->reason == VBL_BYE_UNKNOWN_CONNECTION,
         same_loop = bye->loop == dialler->listener_loop;
    char text[VBL_TEXT_MAX];
    vbl_span_text(bye->text, text, sizeof text);
    if (!vbl_dialler_is_welcomed(dialler))
        return on_hello_refused(dialler->conn, bye, text);
    if (unknown && dialler->state == VBL_DIALLER_RECONNECTING &&
        (same_loop || vbl_candidate_is_peer(candidate))) {
        vbl_failover_give_up(dialler->conn, same_loop ? "the peer no longer knows the connection"
                                                      : "the peer has been restarted since");
        return 0;
    }
    vbl_error_set(&link->error, unknown ? -ECONNREFUSED : vbl_bye_errno(bye->reason),
                  "listener: %s", text);
    link->error.from_listener = true;
    return link->error.code;
}

int vbl_dial_handshake(struct vbl_candidate *candidate, struct vbl_link *link)
{
    bool welcomed = vbl_dialler_is_welcomed(candidate->dialler);
    struct vbl_control control;
    int ready = vbl_attempt_ready(candidate, link);
    if (ready <= 0)
        return ready;
    if (link->state != VBL_LINK_ASKING && !ask(candidate->dialler, link))
        return link->path->error.code;
    int type = vbl_link_read_control(link, &control);
    if (type <= 0)
        return type;
    if (type == VBL_PACKET_BYE)
        return on_bye(candidate, link, &control);
    if (type == VBL_PACKET_JOINED && welcomed)
        return on_joined(candidate, link, &control);
    if (type != VBL_PACKET_WELCOME || welcomed)
        return vbl_error_set(&link->error, -EPROTO,
                             "the peer at %s does not answer as a verbline listener",
                             link->path->info.remote);
    on_welcome(candidate, link, &control);
    return 0;
}
