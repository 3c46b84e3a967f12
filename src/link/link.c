#include "link/link.h"

#include <stdlib.h>

#define SPANS_PER_TURN 64
#define DRAIN_CHECK (10 * VBL_MS) /* not every path says when it has drained */

struct vbl_link *vbl_link_open(struct vbl_path *path, const struct vbl_key *key, bool encrypt,
                               bool dialler, void (*run)(struct vbl_task *), void *owner)
{
    struct vbl_link *link = malloc(sizeof *link);
    if (!link) {
        path->ops->close(path);
        return NULL;
    }
    *link = (struct vbl_link){.path = path,
                              .task.run = run,
                              .owner = owner,
                              .since = vbl_clock(),
                              .alarm.lenient = true,
                              .keyed = key->size > 0};

    if (link->keyed && !(link->tls = vbl_tls_open(key, encrypt, dialler, &path->loop->blocks)))
        vbl_error_set(&link->error, -ENOMEM, "out of memory");
    path->task = &link->task;
    vbl_path_notify(path);
    return link;
}

void vbl_link_hand_over(struct vbl_link *link, struct vbl_task *task)
{
    vbl_list_remove(&link->node);
    vbl_cancel(&link->task);
    vbl_alarm_stop(link->path->loop, &link->alarm);
    link->path->task = task;
    vbl_path_notify(link->path);
}

void vbl_link_move(struct vbl_link *link, struct vbl_loop *to)
{
    if (!to)
        vbl_link_hand_over(link, NULL);
    link->path->ops->migrate(link->path, to);
    if (to && link->tls)
        link->tls->cache = &to->blocks;
}

void vbl_link_close(struct vbl_link *link)
{
    if (link->holder) {
        *link->holder = NULL;
        vbl_schedule(link->path->loop, link->owner);
    }
    vbl_link_hand_over(link, NULL);
    vbl_tls_close(link->tls);
    vbl_block_put_all(&link->path->loop->blocks, &link->plaintext);
    link->path->ops->close(link->path);
    vbl_wire_free(&link->wire);
    explicit_bzero(&link->challenge, sizeof link->challenge);
    free(link);
}

void vbl_link_say(struct vbl_link *link, enum vbl_packet_type type,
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

static void hear_greeting(struct vbl_link *link, const struct vbl_control *control)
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

void vbl_link_greet(struct vbl_link *link, enum vbl_packet_type type, struct vbl_control *control)
{
    static const uint8_t zeros[VBL_CONTROL_MAX / 2];
    uint8_t ends[VBL_MAX_IPS * VBL_PACKED_IP];
    if (link->path->info.kind == VBL_TCP)
        control->ends = pack_ends(&link->path->local, &link->path->peer, ends);
    control->probe_address = link->path->probe_target.address;
    control->probe_key = link->path->probe_target.key;
    control->padding = (struct vbl_span){zeros, VBL_MIN(link->path->hello_size, sizeof zeros)};
    vbl_link_say(link, type, control);
    control->ends = (struct vbl_span){0};
    vbl_path_notify(link->path);
}

void vbl_link_flush(struct vbl_link *link)
{
    struct vbl_wire *wire = &link->wire;
    if (!vbl_path_is_up(link->path))
        return;
    if (link->tls)
        vbl_secure_push(link);
    if (!wire->control_out)
        return;
    struct iovec part = {wire->control_out + wire->control_out_sent,
                         wire->control_out_size - wire->control_out_sent};
    vbl_wire_control_sent(wire, vbl_link_send(link, &part, 1));
}

/* Returns as recv does. Nothing is lent from such a link, so used bytes go back at once. */
static int refill(struct vbl_link *link)
{
    if (link->wire.in.size)
        return 1;
    vbl_link_release(link);
    return vbl_link_recv(link);
}

int vbl_link_hear(struct vbl_link *link, struct vbl_control *control)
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
            hear_greeting(link, control);
            vbl_path_notify(path); /* there may be more */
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

static void leave(struct vbl_task *task)
{
    struct vbl_link *link = CONTAINER_OF(task, struct vbl_link, task);
    struct vbl_path *path = link->path;
    /* The peer may have to finish sending before it reads. */
    int got = 1;
    for (int i = 0; i < SPANS_PER_TURN && got > 0; i++) {
        path->ops->release(path, false);
        got = path->ops->recv(path, &link->wire.in);
    }
    vbl_link_flush(link);
    uint64_t now = vbl_clock();
    if (path->error.code || !vbl_path_is_up(path) || now >= link->deadline ||
        (!vbl_link_has_unsent(link) && (!path->ops->drained || path->ops->drained(path))))
        vbl_link_close(link);
    else
        vbl_alarm_at(path->loop, &link->alarm, now + DRAIN_CHECK);
}

static void check_leaving(struct vbl_alarm *alarm)
{
    vbl_path_notify(CONTAINER_OF(alarm, struct vbl_link, alarm)->path);
}

void vbl_link_dismiss(struct vbl_link *link, uint64_t patience, struct vbl_link **holder)
{
    vbl_link_hand_over(link, &link->task);
    vbl_list_add(&vbl_hub_of(link->path->loop)->leaving, &link->node);
    vbl_path_drain(link->path);
    link->task.run = leave;
    link->alarm = (struct vbl_alarm){.fire = check_leaving};
    link->deadline = vbl_clock() + patience;
    link->holder = holder;
    if (holder)
        *holder = link;
    leave(&link->task);
}

void vbl_link_refuse(struct vbl_link *link, enum vbl_bye reason, const char *text,
                     struct vbl_span data)
{
    vbl_link_say(link, VBL_PACKET_BYE,
                 &(struct vbl_control){.reason = reason, .text = vbl_span_of(text), .data = data});
    vbl_link_dismiss(link, VBL_BRIEF_PATIENCE, NULL);
}
