#include "link/link.h"

#include <stdlib.h>

#include "base/state.h"

#define SPANS_PER_TURN 64
#define DRAIN_CHECK (10 * VBL_MS) /* Not every path says when it has drained. */

#define TO(state) VBL_TO(VBL_LINK_##state)

/* A state in brackets may be skipped.
 *
 *   dialler:    CONNECTING -> (QUEUED) -> (ASKING) -> (WELCOMED) -> ACTIVE
 *   listener:   INCOMING -> PENDING -> STANDBY -> ACTIVE
 *   both:       ACTIVE -> (SUPERSEDED) -> RETIRED
 *
 * A PENDING or STANDBY link goes to another loop by way of MIGRATING. An extra rail goes to RAIL in
 * place of ACTIVE. A link can be closed in any state. One that has something left to send, such as
 * a BYE, goes through DRAINING first. */
static const struct vbl_state states[] = {
    [VBL_LINK_CONNECTING] = {"connecting", TO(QUEUED) | TO(ASKING) | TO(ACTIVE)},
    [VBL_LINK_QUEUED] = {"queued", TO(ASKING)},
    [VBL_LINK_ASKING] = {"asking", TO(WELCOMED) | TO(ACTIVE) | TO(RAIL) | TO(DRAINING)},
    [VBL_LINK_WELCOMED] = {"welcomed", TO(ACTIVE) | TO(SUPERSEDED) | TO(DRAINING)},
    [VBL_LINK_INCOMING] = {"incoming", TO(PENDING) | TO(DRAINING)},
    [VBL_LINK_PENDING] = {"pending", TO(STANDBY) | TO(MIGRATING) | TO(DRAINING)},
    [VBL_LINK_MIGRATING] = {"migrating", TO(PENDING) | TO(STANDBY) | TO(DRAINING)},
    [VBL_LINK_STANDBY] = {"standby", TO(ACTIVE) | TO(RAIL) | TO(MIGRATING) | TO(DRAINING)},
    [VBL_LINK_ACTIVE] = {"active", TO(SUPERSEDED) | TO(RETIRED)},
    [VBL_LINK_RAIL] = {"rail", 0},
    [VBL_LINK_SUPERSEDED] = {"superseded", TO(RETIRED)},
    [VBL_LINK_RETIRED] = {"retired", TO(DRAINING)},
    [VBL_LINK_DRAINING] = {"draining", 0},
};

void vbl_link_set_state(struct vbl_link *link, enum vbl_link_state state,
                        struct vbl_link_owner *owner)
{
    const struct vbl_path *path = link->path;
    VBL_TRANSITION(path->loop, states, link->state, state, "%s link to %s", path->info.name,
                   path->info.remote);
    link->owner = owner;
}

void vbl_link_set_task(struct vbl_link *link, struct vbl_task *task)
{
    vbl_list_remove(&link->node);
    vbl_cancel(&link->task);
    vbl_alarm_stop(link->path->loop, &link->alarm);
    link->path->task = task;
    link->path->take = NULL;
    vbl_path_notify(link->path);
}

void vbl_link_migrate(struct vbl_link *link, struct vbl_loop *to)
{
    if (!to) {
        vbl_link_set_state(link, VBL_LINK_MIGRATING, NULL);
        vbl_link_set_task(link, NULL);
    }
    link->path->ops->migrate(link->path, to);
    if (to && link->tls)
        link->tls->cache = &to->blocks;
}

void vbl_link_close(struct vbl_link *link)
{
    if (link->state == VBL_LINK_DRAINING && link->owner)
        link->owner->on_drained(link);
    vbl_link_set_task(link, NULL);
    vbl_tls_close(link->tls);
    vbl_block_put_all(&link->path->loop->blocks, &link->plaintext);
    link->path->ops->close(link->path);
    vbl_wire_free(&link->wire);
    explicit_bzero(&link->challenge, sizeof link->challenge);
    free(link);
}

void vbl_link_flush(struct vbl_link *link)
{
    struct vbl_wire *wire = &link->wire;
    if (!vbl_path_is_up(link->path))
        return;
    if (link->tls)
        vbl_secure_flush(link);
    if (!wire->control_out)
        return;
    struct iovec part = {wire->control_out + wire->control_out_sent,
                         wire->control_out_size - wire->control_out_sent};
    vbl_wire_control_sent(wire, vbl_link_send(link, &part, 1));
}

static void continue_draining(struct vbl_link *link)
{
    struct vbl_path *path = link->path;
    /* The peer may have to finish sending before it reads. */
    int got = 1;
    for (int i = 0; i < SPANS_PER_TURN && got > 0; i++) {
        path->ops->release(path, false);
        got = path->ops->recv(path, &link->wire.in);
    }
    vbl_link_flush(link);
    uint64_t now = vbl_clock();
    bool drained =
        path->error.code || !vbl_path_is_up(path) || now >= link->drain_until ||
        (!vbl_link_has_unsent(link) && (!path->ops->drained || path->ops->drained(path)));
    if (drained && (!link->awaits_hang_up || path->direct->hang_up(path)))
        vbl_link_close(link);
    else
        vbl_alarm_at(path->loop, &link->alarm, now + DRAIN_CHECK);
}

void vbl_link_drain(struct vbl_link *link, uint64_t timeout, struct vbl_link_owner *owner)
{
    vbl_link_set_state(link, VBL_LINK_DRAINING, owner);
    vbl_link_set_task(link, &link->task);
    vbl_list_add(&link->path->loop->draining, &link->node);
    vbl_path_drain(link->path);
    link->alarm.lenient = false;
    link->drain_until = vbl_clock() + timeout;
    continue_draining(link);
}

static void run(struct vbl_task *task)
{
    struct vbl_link *link = CONTAINER_OF(task, struct vbl_link, task);
    if (link->state == VBL_LINK_DRAINING)
        continue_draining(link);
    else
        link->owner->on_ready(link);
}

static void on_alarm(struct vbl_alarm *alarm)
{
    struct vbl_link *link = CONTAINER_OF(alarm, struct vbl_link, alarm);
    if (link->state == VBL_LINK_DRAINING)
        vbl_path_notify(link->path);
    else
        link->owner->on_timeout(link);
}

struct vbl_link *vbl_link_open(struct vbl_path *path, const struct vbl_keys *keys, bool encrypt,
                               enum vbl_link_state state, struct vbl_link_owner *owner)
{
    struct vbl_link *link = malloc(sizeof *link);
    if (!link) {
        path->ops->close(path);
        return NULL;
    }
    *link = (struct vbl_link){.path = path,
                              .keyed = keys->count > 0,
                              .state = state,
                              .owner = owner,
                              .alarm = {.fire = on_alarm, .lenient = true},
                              .task.run = run,
                              .opened_at = vbl_clock()};
    bool dials = state == VBL_LINK_CONNECTING;
    if (link->keyed && !(link->tls = vbl_tls_open(keys, encrypt, dials, &path->loop->blocks)))
        vbl_error_set(&link->error, -ENOMEM, "out of memory");
    path->task = &link->task;
    vbl_path_notify(path);
    return link;
}
