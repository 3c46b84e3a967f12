/* Before a stranger is heard: its network, its kind of path, and the loop that it is for. */
#include <unistd.h>

#include "listen/listener.h"

/* The socket becomes the side channel of an RDMA path. */
static void turn_to_rdma(vbl_listener *listener, struct vbl_link *link, struct vbl_span bytes)
{
    struct vbl_endpoint at = vbl_settings_endpoint(&listener->settings);
    vbl_oob_upgrade(&link->path, bytes, &at, &link->error);
}

/* Looks at a TCP stream's first bytes. Returns whether to go on. */
static bool sniff(vbl_listener *listener, struct vbl_link *link)
{
    const struct vbl_settings *settings = &listener->settings;
    struct vbl_span *bytes = link->tls ? &link->tls->in : &link->wire.in, first = {0};
    bool may_be_rdma = settings->oob || (!settings->scheme && (settings->options.paths & VBL_RDMA));
    if (!may_be_rdma || link->path->info.kind != VBL_TCP)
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

bool vbl_screen(vbl_listener *listener, struct vbl_link *link)
{
    const struct vbl_networks *networks = &listener->settings.networks;
    if (!link->sniffed && !vbl_networks_check(networks, &link->path->peer, &link->error) &&
        !vbl_networks_check(networks, &link->path->local, &link->error) && !sniff(listener, link))
        return false;
    link->sniffed = true;
    struct vbl_path *path = link->path;
    if (link->error.code) {
        vbl_gate_let_go(link);
        vbl_drop_stranger(link, link->error.text);
        return false;
    }
    if (path->state != VBL_PATH_REQUESTED || path->raw)
        return true;
    /* A queue pair cannot leave the loop that made it, so it is made on the right one. */
    struct vbl_gate *gate = link->owner;
    if (path->conn_ref.loop && path->conn_ref.loop != path->loop->id) {
        vbl_gate_let_go(link);
        if (vbl_forward_link(link, path->conn_ref))
            return false;
        vbl_gate_take(gate, link);
    }
    path->ops->answer(path, true, (struct vbl_span){0});
    return true;
}
