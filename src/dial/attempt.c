/* One try at one candidate: it opens a link, which the framing takes through its handshake. */
#include "base/units.h"
#include "dial/dialler.h"

#define MAX_REPEATS 4

int vbl_attempt_ready(struct vbl_candidate *candidate, struct vbl_link *link)
{
    const struct vbl_networks *networks = &candidate->dialler->conn->settings.networks;
    int ready = vbl_link_ready(link);
    return ready > 0 && vbl_networks_check(networks, &link->path->local, &link->error)
               ? link->error.code
               : ready;
}

/* Adds the likely cause to what shows only as a path that dies. */
static struct vbl_error with_hint(const struct vbl_candidate *candidate,
                                  const struct vbl_link *link)
{
    const struct vbl_path *path = link->path;
    struct vbl_error error = *vbl_link_error(link);
    if (link->error.code)
        return error;
    /* The hello is the first full-size packet, which one end may be unable to send or take. */
    if (link->state == VBL_LINK_ASKING && path->hello_size)
        vbl_error_set(&error, error.code,
                      "%.150s (it came up, but failed at full size: give both ends and the "
                      "network the same MTU)",
                      path->error.text);
    else if (candidate->transport->same_host && !path->same_user && error.code == -ECONNRESET)
        vbl_error_set(&error, -EPERM,
                      "the peer at %s runs as another user, and hung up (it must allow ours with "
                      "--users or VERBLINE_USERS)",
                      path->info.remote);
    return error;
}

/* The listener may have changed its keys since the connection was made, or only we may have. So a
 * new link tries both the connection's own key and the keyring's first. */
static bool turn_to_other_key(struct vbl_candidate *candidate, int code)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    if (code != -EKEYREJECTED || !dialler->conn->settings.keyring ||
        !vbl_dialler_is_welcomed(dialler))
        return false;
    candidate->has_newest_key = !candidate->has_newest_key;
    return !candidate->repeats;
}

static void on_ready(struct vbl_link *link)
{
    struct vbl_candidate *candidate = vbl_candidate_of(link);
    vbl_conn *conn = candidate->dialler->conn;
    struct vbl_control control;
    if (link->state == VBL_LINK_WELCOMED) {
        /* Between the WELCOME and our choice, the listener has nothing to send but BYE. */
        if (vbl_link_read_control(link, &control))
            vbl_conn_end(conn, VBL_BYE_ABORTED, -ECONNRESET,
                         "the peer at %s accepted the connection, then dropped it",
                         link->path->info.remote);
        return;
    }
    vbl_dialler_schedule(candidate->dialler);
    if (link->path->info.changes && !vbl_dialler_is_welcomed(candidate->dialler))
        vbl_diag_set_path(conn, link->path);
    if (vbl_candidate_is_wanted(candidate) && conn->framing->dial(candidate, link)) {
        struct vbl_error error = with_hint(candidate, link);
        bool again = (link->path->try_again && candidate->repeats < MAX_REPEATS) ||
                     turn_to_other_key(candidate, error.code);
        candidate->repeats = again ? candidate->repeats + 1 : 0;
        if (!again)
            vbl_dial_failed(candidate, &error, link->path->stage);
        vbl_candidate_drop(link);
        if (again)
            vbl_attempt_start(candidate);
    }
}

static void on_timeout(struct vbl_link *link)
{
    int timeout_ms = vbl_candidate_of(link)->dialler->conn->settings.options.timeout_ms;
    vbl_path_fail(link->path, -ETIMEDOUT, "no answer from %s within %s, at the step '%s'",
                  link->path->info.remote, vbl_time_text(timeout_ms).text,
                  vbl_stage_names[link->path->stage]);
}

static struct vbl_link *open_link(struct vbl_candidate *candidate, struct vbl_error *error)
{
    struct vbl_dialler *dialler = candidate->dialler;
    const vbl_conn *conn = dialler->conn;
    struct vbl_endpoint to = vbl_settings_endpoint(&conn->settings);
    struct vbl_path *path;
    vbl_dial_choose_source(candidate);
    to.source = candidate->source;
    to.ip = candidate->ip;
    to.name = dialler->socket_name;
    to.private_data = dialler->data->span;
    to.conn_ref = (struct vbl_conn_ref){dialler->listener_loop, conn->params.id};
    if (vbl_networks_check(to.networks, &to.ip, error) ||
        vbl_networks_check(to.networks, &to.source, error))
        return NULL;
    if (!candidate->transport->same_host && to.source.any.sa_family &&
        to.source.any.sa_family != to.ip.any.sa_family) {
        vbl_error_set(error, -EHOSTUNREACH, "no route to %s from the source address %s",
                      vbl_ip_text(&to.ip).text, vbl_ip_host_text(&to.source).text);
        return NULL;
    }
    if (candidate->transport->dial(conn->loop, &to, &path, error))
        return NULL;
    vbl_error_set(error, -ENOMEM, "out of memory");
    bool as_before = conn->diag.encrypted && !(conn->params.peer_features & VBL_ENCRYPTS_BY_PATH);
    candidate->owner = (struct vbl_link_owner){.on_ready = on_ready, .on_timeout = on_timeout};
    VBL_WIPED_KEYS struct vbl_keys keys;
    vbl_settings_keys(&conn->settings, false, &keys);
    if (candidate->has_newest_key)
        vbl_keyring_read(conn->settings.keyring, keys.at);
    struct vbl_link *link =
        vbl_link_open(path, &keys, as_before || vbl_settings_encrypt(&conn->settings, path),
                      VBL_LINK_CONNECTING, &candidate->owner);
    if (link && link->tls && vbl_dialler_is_welcomed(dialler))
        vbl_tls_name_listener(link->tls, vbl_listener_tag(conn->params.id));
    return link;
}

void vbl_attempt_start(struct vbl_candidate *candidate)
{
    vbl_conn *conn = candidate->dialler->conn;
    struct vbl_error error;
    if (candidate->attempts[1])
        vbl_candidate_drop(candidate->attempts[1]);
    if (vbl_logs(conn->loop, VBL_LOG_DEBUG))
        vbl_conn_log(conn, VBL_LOG_DEBUG, "trying %s at %s", candidate->transport->name,
                     candidate->transport->same_host ? candidate->dialler->socket_name
                                                     : vbl_ip_text(&candidate->ip).text);
    struct vbl_link *link = open_link(candidate, &error);
    if (!link) {
        vbl_dial_failed(candidate, &error, VBL_STAGE_OPEN_DEVICE);
        return;
    }
    candidate->attempts[candidate->attempts[0] != NULL] = link;
    /* Until the WELCOME, the dial's own deadline covers it. */
    if (vbl_dialler_is_welcomed(candidate->dialler)) {
        vbl_alarm_in(conn->loop, &link->alarm, vbl_ms(conn->settings.options.timeout_ms));
    } else {
        vbl_diag_set_path(conn, link->path);
        vbl_conn_set_stage(conn, link->path->stage);
    }
}
