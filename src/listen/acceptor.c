/* Letting strangers in, a limited number at a time. greet.c talks to them. */
#include "base/descriptors.h"
#include "base/units.h"
#include "listen/listener.h"

#define ACCEPTS_PER_TURN 8
/* A stranger has this long to speak before it has to make room for the next. */
#define GRACE (250 * VBL_MS)
#define RETRY_ACCEPT (20 * VBL_MS)

void vbl_gate_let_go(struct vbl_link *link)
{
    struct vbl_gate *gate = link->owner;
    vbl_list_remove(&link->node);
    vbl_alarm_stop(gate->listener->loop, &link->alarm);
    link->task.background = false;
    if (gate->stranger_count-- == gate->listener->settings.options.max_pending || link->scarce ||
        gate->alarm.at)
        vbl_schedule(gate->listener->loop, &gate->task);
}

static void stranger_times_out(struct vbl_alarm *alarm)
{
    struct vbl_link *link = CONTAINER_OF(alarm, struct vbl_link, alarm);
    const struct vbl_gate *gate = link->owner;
    vbl_path_fail(link->path, -ETIMEDOUT, "%s did not finish its hello within %s",
                  link->path->info.remote,
                  vbl_time_text(gate->listener->settings.options.timeout_ms).text);
}

void vbl_gate_take(struct vbl_gate *gate, struct vbl_link *link)
{
    link->owner = gate;
    link->task.run = vbl_greet;
    link->task.background = true;
    vbl_link_hand_over(link, &link->task);
    vbl_list_add(&gate->strangers, &link->node);
    gate->stranger_count++;
    link->alarm.fire = stranger_times_out;
    vbl_alarm_at(gate->listener->loop, &link->alarm,
                 link->since + vbl_ms(gate->listener->settings.options.timeout_ms));
}

void vbl_gate_take_path(struct vbl_gate *gate, struct vbl_path *path, bool scarce)
{
    const struct vbl_settings *settings = &gate->listener->settings;
    struct vbl_link *link = vbl_link_open(
        path, &settings->key, vbl_settings_encrypt(settings, path), false, vbl_greet, gate);
    if (!link)
        return;
    link->scarce = scarce;
    vbl_gate_take(gate, link);
}

/* Drops the oldest stranger, or comes back when its grace is over. */
static void make_room(struct vbl_gate *gate)
{
    struct vbl_loop *loop = gate->listener->loop;
    uint64_t now = vbl_clock();
    vbl_alarm_at(loop, &gate->alarm, now + RETRY_ACCEPT);
    if (vbl_list_empty(&gate->strangers))
        return;
    struct vbl_link *oldest = CONTAINER_OF(gate->strangers.next, struct vbl_link, node);
    if (now < oldest->since + GRACE || vbl_listed(&oldest->task.node))
        return;
    vbl_handshake_failed(loop, NULL, "a silent client was dropped to make room for a new one");
    vbl_gate_let_go(oldest);
    if (oldest->path->raw)
        vbl_link_close(oldest);
    else
        vbl_link_refuse(oldest, VBL_BYE_BUSY, "too many connections are half made (try again)",
                        (struct vbl_span){0});
    vbl_schedule(loop, &gate->task);
}

bool vbl_gate_find_room(struct vbl_gate *gate)
{
    int most = gate->listener->settings.options.max_pending;
    if (gate->stranger_count >= most)
        make_room(gate);
    return gate->stranger_count < most;
}

static void close_door(struct vbl_gate *gate)
{
    if (gate->listening)
        gate->listening->close(gate->listening);
    gate->listening = NULL;
}

/* Returns whether the gate has a door. */
static bool mend_door(struct vbl_gate *gate)
{
    if (gate->listening && gate->listening->gone) {
        close_door(gate);
        gate->reopens = true;
    }
    if (!gate->listening && gate->reopens)
        vbl_listener_check_rdma(gate->listener);
    if (!gate->listening && gate->reopens)
        vbl_alarm_in(gate->listener->loop, &gate->alarm, VBL_RECHECK);
    return gate->listening != NULL;
}

/* Returns whether another may be waiting. Short of descriptors, strangers come in one at a time,
 * most likely to be told so. */
static bool admit_one(struct vbl_gate *gate)
{
    vbl_listener *listener = gate->listener;
    bool takes_descriptors = gate != vbl_gate_of(listener, VBL_RDMA);
    if (takes_descriptors && !gate->stranger_count)
        vbl_spares_take(listener->loop);
    bool scarce = takes_descriptors && vbl_descriptors_are_short();
    bool full = gate->stranger_count >= (scarce ? 1 : listener->settings.options.max_pending);
    if ((scarce || full) && !vbl_listen_socket_has_client(gate->listening))
        return false;
    if (full) {
        make_room(gate);
        return false;
    }
    if (scarce)
        vbl_spares_release(listener->loop);
    struct vbl_path *path;
    struct vbl_error error;
    int got = gate->listening->accept(gate->listening, &path, &error);
    if (got < 0 && got != gate->last_error)
        vbl_log(listener->loop, VBL_LOG_WARNING, "%s: %s", listener->address, error.text);
    gate->last_error = got;
    if (got < 0)
        make_room(gate);
    else if (got)
        vbl_gate_take_path(gate, path, scarce);
    return got > 0;
}

static void admit(struct vbl_task *task)
{
    struct vbl_gate *gate = CONTAINER_OF(task, struct vbl_gate, task);
    for (int i = 0; i < ACCEPTS_PER_TURN; i++)
        if (!mend_door(gate) || !admit_one(gate))
            return;
    vbl_schedule(gate->listener->loop, task);
}

static void wake_gate(struct vbl_alarm *alarm)
{
    struct vbl_gate *gate = CONTAINER_OF(alarm, struct vbl_gate, alarm);
    vbl_schedule(gate->listener->loop, &gate->task);
}

void vbl_gate_init(struct vbl_gate *gate, vbl_listener *listener)
{
    *gate = (struct vbl_gate){
        .listener = listener, .task = {.run = admit, .background = true}, .alarm.fire = wake_gate};
    vbl_list_init(&gate->strangers);
}

void vbl_gate_close(struct vbl_gate *gate)
{
    VBL_EACH (link, struct vbl_link, &gate->strangers, node)
        vbl_link_close(link);
    gate->stranger_count = 0;
    gate->reopens = false;
    close_door(gate);
    vbl_cancel(&gate->task);
    vbl_alarm_stop(gate->listener->loop, &gate->alarm);
}
