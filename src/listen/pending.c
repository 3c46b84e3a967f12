/* Pending clients: links that have come in, and have yet to say what they want. Each is checked for
 * its network and its transport, and then the framing serves it. */
#include "base/units.h"
#include "listen/listener.h"

static struct vbl_acceptor *acceptor_of(const struct vbl_link *link)
{
    return CONTAINER_OF(link->owner, struct vbl_acceptor, owner);
}

void vbl_pending_add(struct vbl_acceptor *acceptor, struct vbl_link *link)
{
    const vbl_listener *listener = acceptor->listener;
    if (link->state == VBL_LINK_MIGRATING)
        vbl_link_set_state(link, VBL_LINK_PENDING, &acceptor->owner);
    link->task.background = true;
    vbl_link_set_task(link, &link->task);
    vbl_list_add(&acceptor->pending, &link->node);
    acceptor->pending_count++;
    vbl_alarm_at(listener->loop, &link->alarm,
                 link->opened_at + vbl_ms(listener->settings.options.timeout_ms));
}

void vbl_pending_add_path(struct vbl_acceptor *acceptor, struct vbl_path *path, bool short_of_fds)
{
    const struct vbl_settings *settings = &acceptor->listener->settings;
    VBL_WIPED_KEYS struct vbl_keys keys;
    vbl_settings_keys(settings, true, &keys);
    struct vbl_link *link = vbl_link_open(path, &keys, vbl_settings_encrypt(settings, path),
                                          VBL_LINK_INCOMING, &acceptor->owner);
    if (!link)
        return;
    link->short_of_fds = short_of_fds;
    vbl_pending_add(acceptor, link);
}

void vbl_pending_remove(struct vbl_link *link)
{
    struct vbl_acceptor *acceptor = acceptor_of(link);
    const vbl_listener *listener = acceptor->listener;
    vbl_list_remove(&link->node);
    vbl_alarm_stop(listener->loop, &link->alarm);
    link->task.background = false;
    if (acceptor->pending_count-- == listener->settings.options.max_pending || link->short_of_fds ||
        acceptor->alarm.at)
        vbl_schedule(listener->loop, &acceptor->task);
}

void vbl_pending_drop(struct vbl_link *link, const char *text)
{
    vbl_handshake_failed(link->path->loop, NULL, text);
    /* TLS's alert tells the dialler what was wrong. */
    if (link->wire.control_out)
        vbl_link_drain(link, VBL_BRIEF_DRAIN, NULL);
    else
        vbl_link_close(link);
}

void vbl_pending_refuse_with(struct vbl_link *link, struct vbl_control bye, const char *text)
{
    char line[VBL_TEXT_MAX];
    vbl_print(line, sizeof line, "%s was turned away: %s", link->path->info.remote, text);
    vbl_handshake_failed(link->path->loop, NULL, line);
    bye.text = vbl_span_of(text);
    vbl_link_refuse(link, &bye);
}

void vbl_pending_refuse(struct vbl_link *link, enum vbl_bye reason, const char *text)
{
    vbl_pending_refuse_with(link, (struct vbl_control){.reason = reason}, text);
}

/* Returns the transport that may come in as a path of this kind, or NULL. */
static const struct vbl_transport *carried_by(const struct vbl_settings *settings,
                                              const struct vbl_path *path)
{
    VBL_EACH_TRANSPORT (row)
        if (row->carrier == path->info.kind && vbl_settings_allow(settings, row))
            return row;
    return NULL;
}

/* Lets another transport take the path over, or a predecessor its socket, if its first bytes ask
 * for that. Returns false if those have yet to come, or the link has gone. */
static bool route(vbl_listener *listener, struct vbl_link *link)
{
    const struct vbl_settings *settings = &listener->settings;
    const struct vbl_transport *row = carried_by(settings, link->path);
    if (!row && !(listener->succession.has_predecessor && listener->framing->rules.has_hello &&
                  vbl_transport_of(link->path->info.kind)->detach))
        return true;
    struct vbl_endpoint at = vbl_settings_endpoint(settings);
    struct vbl_span first = {0};
    int got = link->path->ops->recv(link->path, &first);
    if (got > 0 && row && (settings->transport || first.data[0] == row->first_byte)) {
        row->take_over(&link->path, first, &at, &link->error);
    } else if (got > 0 && listener->succession.has_predecessor &&
               vbl_predecessor_take(listener, link, first)) {
        vbl_pending_remove(link);
        vbl_link_close(link);
        return false;
    } else if (got > 0) {
        *(link->tls ? &link->tls->in : &link->wire.in) = first;
    } else if (link->path->half_closed) {
        vbl_path_fail_errno(link->path, ECONNRESET);
    }
    return got || link->path->half_closed;
}

static void on_ready(struct vbl_link *link)
{
    vbl_listener *listener = acceptor_of(link)->listener;
    const struct vbl_networks *networks = &listener->settings.networks;
    if (link->state == VBL_LINK_INCOMING) {
        if (!vbl_networks_check(networks, &link->path->peer, &link->error) &&
            !vbl_networks_check(networks, &link->path->local, &link->error) &&
            !route(listener, link))
            return;
        vbl_link_set_state(link, VBL_LINK_PENDING, link->owner);
    }
    if (link->error.code) {
        vbl_pending_remove(link);
        vbl_pending_drop(link, link->error.text);
    } else if (listener->framing->rules.has_hello ||
               !vbl_postpone_if_away(listener->loop, &link->task)) {
        listener->framing->serve(listener, link);
    }
}

static void on_timeout(struct vbl_link *link)
{
    vbl_path_fail(link->path, -ETIMEDOUT, "%s did not finish its hello within %s",
                  link->path->info.remote,
                  vbl_time_text(acceptor_of(link)->listener->settings.options.timeout_ms).text);
}

void vbl_pending_init(struct vbl_acceptor *acceptor)
{
    acceptor->owner = (struct vbl_link_owner){.on_ready = on_ready, .on_timeout = on_timeout};
    vbl_list_init(&acceptor->pending);
}
