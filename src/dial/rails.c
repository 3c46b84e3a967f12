/* Which candidates a connected dialler wants as extra rails. On RDMA those are the listener's other
 * addresses, once there is enough to spread. On TCP it is the one in use, if the program asks. */
#include "dial/dialler.h"

/* After a rail is lost, none is dialled for a time that grows while they keep being lost. */
#define PAUSE_FIRST (100 * VBL_MS)
#define PAUSE_MAX (8000 * VBL_MS)
#define STABLE_AFTER (60000 * VBL_MS)

bool vbl_candidate_is_wanted_as_rail(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const vbl_conn *conn = dialler->conn;
    const struct vbl_rma *rma = conn->rma;
    if (!vbl_rails_have_room(conn) || candidate->transport != dialler->current->transport ||
        conn->stream.inbox.closed)
        return false;
    if (!candidate->transport->needs_device)
        return candidate == dialler->current &&
               (rma ? rma->rail_count : 1) < (unsigned)conn->settings.options.tcp_rails;
    return candidate != dialler->current && candidate->redundant_in != conn->links.epoch && rma &&
           rma->in_play >= VBL_WORTH_SPREADING && !vbl_rail_find(rma, candidate->rail);
}

uint64_t vbl_dial_rails_from(struct vbl_dialler *dialler)
{
    const vbl_conn *conn = dialler->conn;
    uint64_t now = conn->loop->now;
    if (dialler->rails.lost != conn->counters.rails_lost) {
        dialler->rails.lost = conn->counters.rails_lost;
        dialler->rails.flaps =
            now < dialler->rails.from + STABLE_AFTER ? dialler->rails.flaps + 1 : 0;
        dialler->rails.from = now + vbl_back_off(PAUSE_FIRST, dialler->rails.flaps, PAUSE_MAX);
    }
    return dialler->rails.from;
}

static bool is_unused(void *context, union vbl_ip ip)
{
    const struct vbl_dialler *dialler = context;
    VBL_EACH_RAIL(rail, dialler->conn->rma, 0)
    if (vbl_ip_same_host(&rail->link->path->local, &ip))
        return false;
    for (size_t i = 0; i < dialler->count; i++) {
        const struct vbl_candidate *each = dialler->candidates[i];
        if (each->attempts[0] && vbl_ip_same_host(&each->source, &ip))
            return false;
    }
    return true;
}

/* Where all cards are on one subnet, the route to each of the peer's starts at the same of ours.
 * The address that is chosen here may have no card, so every other attempt leaves it to the route.
 */
void vbl_dial_choose_source(struct vbl_candidate *candidate)
{
    candidate->source = candidate->dialler->conn->settings.source;
    if (!candidate->source.any.sa_family && candidate->transport->needs_device &&
        vbl_candidate_is_wanted_as_rail(candidate) && candidate->failures % 2 == 0)
        candidate->source = vbl_local_ip_near(&candidate->ip, is_unused, candidate->dialler);
}

/* Each device has a probe target of its own. */
static bool adds_a_device(const vbl_conn *conn, const struct vbl_path *path)
{
    bool here = true, there = true;
    VBL_EACH_RAIL(rail, conn->rma, 0)
    {
        const struct vbl_path *other = rail->link->path;
        here &= strcmp(other->info.device, path->info.device) != 0 ||
                other->device_port != path->device_port;
        there &= other->peer_probe_target.address != path->peer_probe_target.address ||
                 other->peer_probe_target.key != path->peer_probe_target.key;
    }
    return here || there;
}

int vbl_dial_use_as_rail(struct vbl_candidate *candidate, struct vbl_link *link,
                         struct vbl_control *use)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    if (candidate->transport->needs_device && !adds_a_device(conn, link->path)) {
        candidate->redundant_in = conn->links.epoch;
        vbl_candidate_forget(candidate, link);
        vbl_link_close(link);
        return 0;
    }
    use->epoch = conn->links.epoch;
    use->rail = ++dialler->rails.count;
    if (!vbl_rails_add(conn, link, use->rail))
        return vbl_error_set(&link->error, -ENOMEM, "the path cannot be added as a rail");
    vbl_candidate_forget(candidate, link);
    vbl_link_queue(link, VBL_PACKET_USE, use);
    candidate->rail = use->rail;
    candidate->ever_answered = true;
    candidate->failures = candidate->repeats = 0;
    return 0;
}
