/* A JOIN asks for another link for a connection. One that is replayed gets as far as being a
 * standby link, but its USE cannot answer our new nonce. */
#include "base/system.h"
#include "listen/listener.h"

/* Returns whether the connection has a path, and would only like this one better. */
static bool is_upgrade(const vbl_conn *conn, const struct vbl_link *link)
{
    return (conn->links.active || vbl_accepted_of(conn)->first) &&
           vbl_is_better(link->path->info.kind, conn->diag.path.kind);
}

void vbl_join(struct vbl_link *link, const struct vbl_control *join)
{
    struct vbl_loop *loop = link->path->loop;
    struct vbl_challenge *challenge = &link->challenge;
    struct vbl_error error;
    uint8_t proof[VBL_PROOF_SIZE];
    vbl_conn *conn = vbl_accepted_find(loop, (struct vbl_conn_ref){join->loop, join->id});
    vbl_copy(challenge->dialler, join->nonce.data, join->nonce.size);
    if (!conn) {
        vbl_pending_refuse_with(
            link, (struct vbl_control){.reason = VBL_BYE_UNKNOWN_CONNECTION, .loop = loop->id},
            "it does not know the connection");
    } else if (link->keyed != (conn->settings.key.size > 0) ||
               (link->keyed && !link->tls && vbl_settings_encrypt(&conn->settings, link->path)) ||
               !vbl_proof_verify(conn->params.secret, challenge, VBL_PACKET_JOIN, join->proof)) {
        vbl_pending_refuse(link, VBL_BYE_BAD_PROOF, VBL_BAD_PROOF);
    } else if (link->short_of_fds && is_upgrade(conn, link)) {
        vbl_pending_refuse(link, VBL_BYE_BUSY, VBL_NO_DESCRIPTORS);
    } else if (vbl_random(challenge->listener, sizeof challenge->listener, &error)) {
        vbl_pending_refuse(link, VBL_BYE_BUSY, error.text);
    } else {
        vbl_conn_log(conn, VBL_LOG_DEBUG, "the dialler has joined over %s", link->path->info.name);
        vbl_standby_add(conn, link);
        vbl_link_queue_first(
            link, VBL_PACKET_JOINED,
            &(struct vbl_control){
                .nonce = {challenge->listener, sizeof challenge->listener},
                .proof = vbl_prove(conn->params.secret, challenge, VBL_PACKET_JOINED, proof),
            });
    }
}
