/* One try at one of the dialler's candidates. The first link to come up carries the hello; every
 * later one joins the connection, and both ends prove that they know its secret. */
#include "base/random.h"
#include "base/units.h"
#include "dial/dialler.h"

static vbl_dial_fn *const dial_by_kind[] = {
    [VBL_SHM] = vbl_shm_dial, [VBL_RDMA] = vbl_rdma_dial, [VBL_TCP] = vbl_tcp_dial};

static void detach(struct vbl_candidate *candidate, struct vbl_link *link)
{
    if (candidate->attempts[0] == link)
        candidate->attempts[0] = candidate->attempts[1];
    candidate->attempts[1] = NULL;
    vbl_alarm_stop(link->path->loop, &link->alarm);
}

static void drop(struct vbl_candidate *candidate, struct vbl_link *link)
{
    detach(candidate, link);
    /* The listener may have accepted a hello, and would then wait for us to resume. */
    if (link->asked && !candidate->dialler->welcomed_at && !vbl_link_error(link)->code)
        vbl_link_refuse(link, VBL_BYE_ABORTED, candidate->dialler->conn->error.text,
                        (struct vbl_span){0});
    else
        vbl_link_close(link);
}

void vbl_attempts_drop(struct vbl_candidate *candidate)
{
    while (candidate->attempts[0])
        drop(candidate, candidate->attempts[0]);
}

bool vbl_hello_is_out(const struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++) {
        const struct vbl_link *link = dialler->candidates[i]->attempts[0];
        if (link && link->asked)
            return true;
    }
    return false;
}

static void say_join(struct vbl_dialler *dialler, struct vbl_link *link)
{
    struct vbl_challenge *challenge = &link->challenge;
    uint8_t proof[VBL_PROOF_SIZE];
    if (vbl_random(challenge->dialler, sizeof challenge->dialler, &link->error))
        return;
    vbl_link_greet(link, VBL_PACKET_JOIN,
                   &(struct vbl_control){
                       .loop = dialler->listener_loop,
                       .id = dialler->conn->id,
                       .nonce = {challenge->dialler, sizeof challenge->dialler},
                       .proof = vbl_prove(dialler->conn->secret, challenge, VBL_PACKET_JOIN, proof),
                   });
}

static void ask(struct vbl_dialler *dialler, struct vbl_link *link)
{
    if (dialler->welcomed_at) {
        say_join(dialler, link);
    } else if (!vbl_hello_is_out(dialler)) {
        dialler->conn->info = link->path->info;
        dialler->conn->stage = VBL_STAGE_HELLO;
        vbl_dial_say_hello(dialler, link);
    } else {
        link->waits = true;
        return;
    }
    link->waits = false;
    link->asked = true;
    vbl_path_set_stage(link->path, VBL_STAGE_HELLO);
}

/* Between the welcome and the choice, the listener has nothing to say but BYE. */
static void watch_first(struct vbl_task *task)
{
    struct vbl_link *link = CONTAINER_OF(task, struct vbl_link, task);
    struct vbl_dialler *dialler = ((struct vbl_candidate *)link->owner)->dialler;
    struct vbl_control control;
    if (vbl_link_hear(link, &control))
        vbl_conn_end(dialler->conn, VBL_BYE_ABORTED, -ECONNRESET,
                     "the peer at %s accepted the connection, then dropped it",
                     link->path->info.remote);
}

static void hear_welcome(struct vbl_candidate *candidate, struct vbl_link *link,
                         const struct vbl_control *welcome)
{
    struct vbl_dialler *dialler = candidate->dialler;
    detach(candidate, link);
    link->task.run = watch_first;
    vbl_seek_answered(candidate);
    dialler->next_start = 0;
    dialler->error_from = NULL;
    for (size_t i = 0; i < dialler->count; i++)
        vbl_attempts_drop(dialler->candidates[i]);
    vbl_dial_welcomed(dialler, link, welcome);
}

/* These return 0 once the link is the connection's, and otherwise leave the link's error. */

static int hear_joined(struct vbl_candidate *candidate, struct vbl_link *link,
                       const struct vbl_control *joined)
{
    const uint8_t *secret = candidate->dialler->conn->secret;
    struct vbl_challenge *challenge = &link->challenge;
    uint8_t proof[VBL_PROOF_SIZE];
    /* It has timed out or died since, and moving would cost the path that works. */
    if (link->path->error.code)
        return link->path->error.code;
    vbl_copy(challenge->listener, joined->nonce.data, joined->nonce.size);
    if (!vbl_proof_verify(secret, challenge, VBL_PACKET_JOINED, joined->proof))
        return vbl_error_set(&link->error, -EKEYREJECTED,
                             "the peer at %s does not know the connection's secret",
                             link->path->info.remote);
    detach(candidate, link);
    vbl_seek_found(
        candidate, link,
        &(struct vbl_control){.proof = vbl_prove(secret, challenge, VBL_PACKET_USE, proof)});
    return 0;
}

static int hear_bye(struct vbl_candidate *candidate, struct vbl_link *link,
                    const struct vbl_control *bye)
{
    struct vbl_dialler *dialler = candidate->dialler;
    bool same_loop = bye->loop == dialler->listener_loop;
    char text[VBL_TEXT_MAX];
    vbl_span_text(bye->text, text, sizeof text);
    if (!dialler->welcomed_at) {
        dialler->conn->counters.handshake_errors++;
        vbl_dial_refused(dialler, bye);
        return 0;
    }
    if (bye->reason != VBL_BYE_UNKNOWN_CONNECTION)
        return vbl_error_set(&link->error, vbl_bye_errno(bye->reason), "listener: %s", text);
    if (!vbl_conn_is_resuming(dialler->conn) || !(same_loop || vbl_seek_is_peers(candidate)))
        return vbl_error_set(&link->error, -ECONNREFUSED, "listener: %s", text);
    vbl_conn_give_up(dialler->conn, same_loop ? "the peer no longer knows the connection"
                                              : "the peer has been restarted since");
    return 0;
}

static int advance(struct vbl_candidate *candidate, struct vbl_link *link)
{
    struct vbl_dialler *dialler = candidate->dialler;
    int ready = vbl_link_ready(link);
    if (link->path->raw)
        vbl_dial_keep_answer(dialler->conn, link->path->private_data);
    if (ready <= 0)
        return ready;
    if (vbl_networks_check(&dialler->conn->settings.networks, &link->path->local, &link->error))
        return link->error.code;
    if (link->path->raw) {
        detach(candidate, link);
        vbl_seek_found(candidate, link, &(struct vbl_control){0});
        return 0;
    }
    if (!link->asked)
        ask(dialler, link);
    if (!link->asked)
        return link->path->error.code;
    struct vbl_control control;
    int type = vbl_link_hear(link, &control);
    if (type <= 0)
        return type;
    if (type == VBL_PACKET_BYE)
        return hear_bye(candidate, link, &control);
    if (type == VBL_PACKET_JOINED && dialler->welcomed_at)
        return hear_joined(candidate, link, &control);
    if (type != VBL_PACKET_WELCOME || dialler->welcomed_at)
        return vbl_error_set(&link->error, -EPROTO,
                             "the peer at %s does not answer as a verbline listener",
                             link->path->info.remote);
    hear_welcome(candidate, link, &control);
    return 0;
}

/* Adds the likely cause to what only shows as a path that dies. */
static struct vbl_error with_hint(struct vbl_link *link)
{
    const struct vbl_path *path = link->path;
    struct vbl_error error = *vbl_link_error(link);
    if (link->error.code)
        return error;
    /* The hello is the first full-size packet, which one end may be unable to send or take. */
    if (link->asked && path->hello_size)
        vbl_error_set(&error, error.code,
                      "%.150s (it came up, but failed at full size: give both ends and the "
                      "network the same MTU)",
                      path->error.text);
    else if (path->info.kind == VBL_SHM && !path->same_user && error.code == -ECONNRESET)
        vbl_error_set(&error, -EPERM,
                      "the peer at %s runs as another user, and hung up (it must allow ours with "
                      "--users or VERBLINE_USERS)",
                      path->info.remote);
    return error;
}

static void run(struct vbl_task *task)
{
    struct vbl_link *link = CONTAINER_OF(task, struct vbl_link, task);
    struct vbl_candidate *candidate = link->owner;
    vbl_schedule(link->path->loop, &candidate->dialler->step);
    /* The user may ask how far an exchange has come. */
    if (candidate->oob && !candidate->dialler->welcomed_at)
        candidate->dialler->conn->info = link->path->info;
    if (vbl_seek_wants(candidate) && advance(candidate, link)) {
        struct vbl_error error = with_hint(link);
        vbl_seek_failed(candidate, &error, link->path->stage);
        drop(candidate, link);
    }
}

static void time_out(struct vbl_alarm *alarm)
{
    struct vbl_link *link = CONTAINER_OF(alarm, struct vbl_link, alarm);
    struct vbl_candidate *candidate = link->owner;
    struct vbl_path *path = link->path;
    vbl_path_fail(path, -ETIMEDOUT, "no answer from %s within %s, at the step '%s'",
                  path->info.remote,
                  vbl_time_text(candidate->dialler->conn->settings.options.timeout_ms).text,
                  vbl_stage_names[path->stage]);
}

static struct vbl_link *open_link(struct vbl_candidate *candidate, struct vbl_error *error)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    struct vbl_endpoint to = vbl_settings_endpoint(&conn->settings);
    to.ip = candidate->ip;
    to.name = dialler->shm_name;
    to.private_data = dialler->data->span;
    to.conn_ref = (struct vbl_conn_ref){dialler->listener_loop, conn->id};
    if (vbl_networks_check(&conn->settings.networks, &to.ip, error) ||
        vbl_networks_check(&conn->settings.networks, &to.source, error))
        return NULL;
    struct vbl_path *path;
    if (candidate->kind != VBL_SHM && to.source.any.sa_family &&
        to.source.any.sa_family != to.ip.any.sa_family) {
        vbl_error_set(error, -EHOSTUNREACH, "no route to %s from the source address %s",
                      vbl_ip_text(&to.ip).text, vbl_ip_host_text(&to.source).text);
        return NULL;
    }
    vbl_dial_fn *dial = candidate->oob       ? vbl_oob_dial
                        : conn->settings.xrc ? vbl_xrc_dial
                                             : dial_by_kind[candidate->kind];
    if (dial(conn->loop, &to, &path, error))
        return NULL;
    vbl_error_set(error, -ENOMEM, "out of memory");
    bool as_before =
        dialler->welcomed_at && conn->encrypted && !(conn->peer_features & VBL_ENCRYPTS_BY_PATH);
    return vbl_link_open(path, &conn->settings.key,
                         as_before || vbl_settings_encrypt(&conn->settings, path), true, run,
                         candidate);
}

void vbl_attempt_start(struct vbl_candidate *candidate)
{
    vbl_conn *conn = candidate->dialler->conn;
    struct vbl_error error;
    if (candidate->attempts[1])
        drop(candidate, candidate->attempts[1]);
    if (vbl_logs(conn->loop, VBL_LOG_DEBUG))
        vbl_conn_log(conn, VBL_LOG_DEBUG, "trying %s%s at %s", vbl_path_name(candidate->kind),
                     candidate->oob ? "-oob" : "",
                     candidate->kind == VBL_SHM ? candidate->dialler->shm_name
                                                : vbl_ip_text(&candidate->ip).text);
    struct vbl_link *link = open_link(candidate, &error);
    if (!link) {
        vbl_seek_failed(candidate, &error, VBL_STAGE_OPEN_DEVICE);
        return;
    }
    candidate->attempts[candidate->attempts[0] != NULL] = link;
    if (candidate->dialler->welcomed_at) {
        link->alarm.fire = time_out;
        vbl_alarm_in(conn->loop, &link->alarm, vbl_ms(conn->settings.options.timeout_ms));
    } else {
        conn->info = link->path->info;
        conn->stage = link->path->stage;
    }
}
