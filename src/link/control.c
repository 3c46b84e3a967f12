/* Control packets on a link. */
#include "link/link.h"

#define SPANS_PER_TURN 64

void vbl_link_queue(struct vbl_link *link, enum vbl_packet_type type,
                    const struct vbl_control *control)
{
    if (vbl_control_write(&link->wire, type, control))
        vbl_path_fail(link->path, -ENOMEM, "out of memory");
}

/* Two ends that see the same addresses and ports have no proxy or NAT between them. */
static struct vbl_span pack_ends(const union vbl_ip *sender, const union vbl_ip *receiver,
                                 uint8_t to[VBL_MAX_IPS * VBL_PACKED_IP])
{
    return vbl_ips_pack(&(struct vbl_ips){2, {*sender, *receiver}}, to);
}

static void take_path_fields(struct vbl_link *link, const struct vbl_control *control)
{
    struct vbl_path *path = link->path;
    if (control->probe_address)
        path->peer_probe_target =
            (struct vbl_probe_target){control->probe_address, control->probe_key};
    if (control->ends.size) {
        uint8_t bytes[VBL_MAX_IPS * VBL_PACKED_IP];
        struct vbl_span ends = pack_ends(&path->peer, &path->local, bytes);
        link->fin_is_final =
            control->ends.size == ends.size && !memcmp(control->ends.data, ends.data, ends.size);
    }
}

void vbl_link_queue_first(struct vbl_link *link, enum vbl_packet_type type,
                          struct vbl_control *control)
{
    static const uint8_t zeros[VBL_CONTROL_MAX / 2];
    uint8_t ends[VBL_MAX_IPS * VBL_PACKED_IP];
    if (link->path->closes_with_fin)
        control->ends = pack_ends(&link->path->local, &link->path->peer, ends);
    control->probe_address = link->path->probe_target.address;
    control->probe_key = link->path->probe_target.key;
    control->padding = (struct vbl_span){zeros, VBL_MIN(link->path->hello_size, sizeof zeros)};
    vbl_link_queue(link, type, control);
    control->ends = (struct vbl_span){0};
    vbl_path_notify(link->path);
}

/* Returns as recv does. Nothing is lent from such a link, so used bytes go back at once. */
static int refill(struct vbl_link *link)
{
    if (link->wire.in.size)
        return 1;
    vbl_link_release_rx(link);
    return vbl_link_recv(link);
}

int vbl_link_read_control(struct vbl_link *link, struct vbl_control *control)
{
    struct vbl_path *path = link->path;
    int ready = vbl_link_ready(link);
    if (ready <= 0)
        return ready;
    vbl_link_flush(link);
    for (int i = 0; i < SPANS_PER_TURN; i++) {
        struct vbl_packet packet;
        int got = refill(link);
        if (got <= 0)
            return got;
        got = vbl_wire_next(&link->wire, &packet);
        if (!got || (got > 0 && packet.type > VBL_PACKET_ACCESS))
            continue;
        if (got > 0 && packet.type != VBL_PACKET_DATA && packet.type != VBL_PACKET_ACCESS &&
            !vbl_control_read(&packet, control)) {
            take_path_fields(link, control);
            vbl_path_notify(path); /* There may be more. */
            return (int)packet.type;
        }

        if (got == -ENOMEM)
            return vbl_error_set(&link->error, got, "out of memory");
        if (!link->keyed && link->wire.in_head_size >= 2 && vbl_is_tls(link->wire.in_head))
            return vbl_error_set(
                &link->error, -ENOKEY,
                "the peer at %s has a key, and this end has none (give both the same key file)",
                path->info.remote);
        return vbl_error_set(&link->error, -EPROTO,
                             "the peer at %s does not speak verbline (check the port)",
                             path->info.remote);
    }
    vbl_path_notify(path);
    return 0;
}

void vbl_link_reread_control(const struct vbl_link *link, struct vbl_control *control)
{
    vbl_control_read(
        &(struct vbl_packet){.size = link->wire.control_size, .body = link->wire.control}, control);
}

void vbl_link_refuse(struct vbl_link *link, const struct vbl_control *bye)
{
    vbl_link_queue(link, VBL_PACKET_BYE, bye);
    vbl_link_drain(link, VBL_BRIEF_DRAIN, NULL);
}
