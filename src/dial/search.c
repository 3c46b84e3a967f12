/* The dialler's search for a path: which candidates are wanted, and when each is tried.
 *
 * With a link, or before the first, they are tried in order, each with a head start on the next,
 * and only those that are better. Without one, all are tried at once, again and again. */
#include <stdlib.h>

#include "dial/dialler.h"

#define REDIAL_FIRST (5 * VBL_MS)
#define REDIAL_MOST (400 * VBL_MS)
#define RISE_FIRST (500 * VBL_MS)
#define RISE_MOST (8000 * VBL_MS)
#define IDLE_RISES 3 /* after so many failures, only a connection in use tries again */
#define SHUN_FIRST (1000 * VBL_MS)
#define SHUN_MOST (64000 * VBL_MS)
#define LOOK_UP_EVERY (2000 * VBL_MS) /* while there is no path */
#define STABLE_AFTER (60000 * VBL_MS) /* a path that lasted this long was not flapping */

static uint64_t back_off(uint64_t first, unsigned times, uint64_t most)
{
    return VBL_MIN(first << VBL_MIN(times, 16), most);
}

static bool is_better(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const vbl_conn *conn = dialler->conn;
    /* The peer may be about to leave the old path, with the close's acknowledgement on it. */
    if (conn->link && conn->close_queued)
        return false;
    return candidate->kind < (conn->link ? conn->link : dialler->first)->path->info.kind;
}

/* RDMA-CM goes first. An exchange over TCP is for an address where that has failed. */
static bool waits_for_cm(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    for (size_t i = 0; candidate->oob && i < dialler->count; i++) {
        const struct vbl_candidate *cm = dialler->candidates[i];
        if (cm->kind == VBL_RDMA && !cm->oob && vbl_ip_same_host(&cm->ip, &candidate->ip))
            return cm->worked || !cm->failed_before;
    }
    return false;
}

bool vbl_seek_wants(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    if (waits_for_cm(candidate))
        return false;
    if (dialler->conn->state == VBL_CONN_DIALLING && !dialler->first)
        return true;
    if (vbl_conn_is_resuming(dialler->conn))
        return (dialler->paths & candidate->kind) && candidate->retry_at != VBL_NEVER;
    return is_better(candidate) && dialler->conn->loop->now >= candidate->shunned_until;
}

/* ---- Outcomes ---- */

static struct vbl_control with_reasons(const vbl_conn *conn, enum vbl_path_kind kind,
                                       struct vbl_control control)
{
    control.why_not_shm = vbl_span_of(kind > VBL_SHM ? conn->why_not_shm : "");
    control.why_not_rdma = vbl_span_of(kind > VBL_RDMA ? conn->why_not_rdma : "");
    return control;
}

static void give_reason(vbl_conn *conn, enum vbl_path_kind kind, const char *text)
{
    char reason[VBL_TEXT_MAX];
    vbl_print(reason, sizeof reason, "%s%s",
              strncmp(text, "listener: ", 10) != 0 ? "dialler: " : "", text);
    if (kind == VBL_TCP || !strcmp(reason, vbl_conn_why_not(conn, kind)))
        return;
    memcpy(vbl_conn_why_not(conn, kind), reason, strlen(reason) + 1);
    vbl_conn_log_reason(conn, kind);
    /* Not to a peer that has stopped reading: they would pile up. */
    if (conn->link && !conn->link->wire.control_out) {
        struct vbl_control note = with_reasons(conn, conn->info.kind, (struct vbl_control){0});
        vbl_link_say(conn->link, VBL_PACKET_NOTE, &note);
        vbl_conn_transmit(conn, false);
    }
}

void vbl_seek_answered(struct vbl_candidate *candidate)
{
    candidate->worked = true;
    if (candidate->by_name)
        candidate->dialler->answered = candidate;
}

bool vbl_seek_is_peers(const struct vbl_candidate *candidate)
{
    return candidate->worked && !candidate->stale &&
           !(candidate->by_name && candidate->dialler->lookup);
}

void vbl_seek_found(struct vbl_candidate *candidate, struct vbl_link *link, struct vbl_control *use)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    if (dialler->first && dialler->first != link) {
        vbl_link_hand_over(dialler->first, NULL);
        vbl_list_add(&conn->former, &dialler->first->node);
    }
    dialler->first = NULL;
    dialler->current = candidate;
    dialler->current_since = conn->loop->now;
    vbl_seek_answered(candidate);
    candidate->failures = 0;
    *use = with_reasons(conn, candidate->kind, *use);
    use->epoch = conn->epoch + 1;
    vbl_conn_use(conn, link, use);
}

static bool says_little(int code)
{
    return code == -ENODEV || code == -EHOSTUNREACH || code == -EAFNOSUPPORT ||
           code == -EADDRNOTAVAIL || code == -EINVAL || code == -ENOTSUP;
}

static uint64_t retry_time(const struct vbl_candidate *candidate, int code)
{
    const vbl_conn *conn = candidate->dialler->conn;
    /* Another host, another user or our own limit will not change. */
    if (candidate->kind == VBL_SHM && (code == -ENODEV || code == -EPERM || code == -EFBIG))
        return VBL_NEVER;
    if (vbl_conn_is_resuming(conn))
        return candidate->started_at + back_off(REDIAL_FIRST, candidate->failures, REDIAL_MOST);
    return conn->loop->now + back_off(RISE_FIRST, candidate->failures, RISE_MOST);
}

void vbl_seek_failed(struct vbl_candidate *candidate, const struct vbl_error *error,
                     enum vbl_stage stage)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    if (error->code != candidate->last_error)
        vbl_handshake_failed(conn->loop, conn, error->text);
    candidate->last_error = error->code;
    candidate->retry_at = retry_time(candidate, error->code);
    candidate->failures++;
    candidate->failed_before = true;

    /* The first address is the likeliest, so its error stands unless another says more. */
    const struct vbl_candidate *from = dialler->error_from;
    if (!from || from == candidate || from->kind != candidate->kind ||
        (says_little(dialler->error.code) && !says_little(error->code) &&
         from->oob == candidate->oob)) {
        dialler->error = *error;
        dialler->error_from = candidate;
        if (!conn->paths_used)
            conn->stage = stage;
    }
    if (dialler->welcomed_at)
        give_reason(conn, candidate->kind, dialler->error.text);
    dialler->next_start = 0;
    vbl_schedule(conn->loop, &dialler->step);
}

void vbl_seek_again(struct vbl_dialler *dialler)
{
    vbl_conn *conn = dialler->conn;
    uint64_t now = conn->loop->now;
    struct vbl_candidate *lost = dialler->current;
    if (now - dialler->current_since >= STABLE_AFTER)
        lost->flaps = 0;
    lost->shunned_until = now + back_off(SHUN_FIRST, lost->flaps++, SHUN_MOST);
    give_reason(conn, lost->kind, conn->lost.text);
    dialler->error = conn->lost;
    dialler->error_from = lost;
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_candidate *each = dialler->candidates[i];
        each->failures = 0;
        each->last_error = 0;
        if (each->retry_at != VBL_NEVER)
            each->retry_at = 0;
    }
    /* A path that dies as soon as it is used must not make us spin. */
    lost->retry_at = lost->started_at + REDIAL_FIRST;
    vbl_dial_refresh(dialler);
    vbl_schedule(conn->loop, &dialler->step);
}

/* ---- Steps ---- */

/* When the candidate is next to be started. */
static uint64_t due_time(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const struct vbl_link *older = candidate->attempts[0], *newer = candidate->attempts[1];
    if (!vbl_conn_is_resuming(dialler->conn)) {
        bool once = !dialler->welcomed_at && candidate->started_at;
        return older || once ? VBL_NEVER : VBL_MAX(candidate->retry_at, dialler->next_start);
    }
    if (!older)
        return candidate->retry_at;
    /* The kernel repeats a lost request only after seconds, so send a new one beside it. */
    if (older->path->blocks || (newer && (vbl_path_is_up(newer->path) || newer->path->blocks)))
        return VBL_NEVER;
    return candidate->started_at + REDIAL_MOST;
}

static uint64_t traffic_of(const vbl_conn *conn)
{
    return conn->stream.queue.end + conn->stream.received + conn->counters.transfers;
}

/* Returns when to look at it again. */
static uint64_t tend(struct vbl_candidate *candidate, uint64_t now)
{
    struct vbl_dialler *dialler = candidate->dialler;
    if (!vbl_seek_wants(candidate)) {
        vbl_attempts_drop(candidate);
        return candidate->shunned_until > now ? candidate->shunned_until : VBL_NEVER;
    }
    if (dialler->conn->link && candidate->failures >= IDLE_RISES &&
        candidate->traffic == traffic_of(dialler->conn)) {
        dialler->conn->dozes = true;
        return VBL_NEVER;
    }
    if (due_time(candidate) <= now) {
        if (dialler->first && !candidate->started_at &&
            (!dialler->error_from || dialler->error_from->kind != candidate->kind))
            give_reason(dialler->conn, candidate->kind,
                        "it was not up in time, and is still being tried");
        candidate->started_at = now;
        candidate->traffic = traffic_of(dialler->conn);
        dialler->next_start = now + VBL_HEAD_START;
        vbl_attempt_start(candidate);
    }
    /* It may have waited for another's hello to fail. */
    struct vbl_link *link = candidate->attempts[0];
    if (link && link->waits && !vbl_hello_is_out(dialler))
        vbl_path_notify(link->path);
    return due_time(candidate);
}

/* Whether any wanted candidate has yet to fail for the first time. */
static bool has_hope(const struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++)
        if (vbl_seek_wants(dialler->candidates[i]) && !dialler->candidates[i]->last_error)
            return true;
    return dialler->lookup != NULL;
}

/* Whether a listener with another key, which cannot know the connection, has taken the peer's place
 * wherever that has answered. A refusal proves nothing, since a proxy or a firewall sends it too.
 */
static bool is_replaced(const struct vbl_dialler *dialler)
{
    bool replaced = false;
    for (size_t i = 0; i < dialler->count; i++) {
        const struct vbl_candidate *each = dialler->candidates[i];
        if (!vbl_seek_wants(each) || !each->worked)
            continue;
        if (!vbl_seek_is_peers(each) ||
            (each->last_error != -ENOKEY && each->last_error != -EKEYREJECTED))
            return false;
        replaced = true;
    }
    return replaced && !has_hope(dialler);
}

/* Returns whether the dialler lives on. */
static bool decide(struct vbl_dialler *dialler, uint64_t now, uint64_t *wake_at)
{
    vbl_conn *conn = dialler->conn;
    struct vbl_link *first = dialler->first;
    if (vbl_conn_is_resuming(conn) && is_replaced(dialler)) {
        vbl_conn_give_up(conn, "the peer has been restarted with another key");
        return false;
    }
    if (vbl_conn_is_resuming(conn) && dialler->has_name) {
        if (now >= dialler->looked_up_at + LOOK_UP_EVERY)
            vbl_dial_refresh(dialler);
        if (!dialler->lookup)
            *wake_at = VBL_MIN(*wake_at, dialler->looked_up_at + LOOK_UP_EVERY);
    }
    if (conn->state != VBL_CONN_DIALLING)
        return true;
    bool hope = has_hope(dialler);
    if (first && (dialler->paths & first->path->info.kind)) {
        if (!hope || now >= dialler->welcomed_at + VBL_HEAD_START)
            vbl_seek_found(first->owner, first, &(struct vbl_control){0});
        else
            *wake_at = VBL_MIN(*wake_at, dialler->welcomed_at + VBL_HEAD_START);
        return true;
    }
    struct vbl_error error = dialler->error;
    if (!hope && first)
        vbl_dial_fail_for_paths(conn);
    else if (!hope)
        vbl_conn_end(conn, VBL_BYE_ABORTED, error.code, "%s", error.text);
    return hope;
}

static void step(struct vbl_task *task)
{
    struct vbl_dialler *dialler = CONTAINER_OF(task, struct vbl_dialler, step);
    struct vbl_loop *loop = dialler->conn->loop;
    uint64_t now = loop->now = vbl_clock(), wake_at = VBL_NEVER;
    task->background = false; /* dials begin in turn, and one that has begun goes ahead of those */
    for (size_t i = 0; i < dialler->count; i++) {
        uint64_t at = tend(dialler->candidates[i], now);
        wake_at = VBL_MIN(wake_at, at);
    }
    if (!decide(dialler, now, &wake_at))
        return;
    if (wake_at == VBL_NEVER)
        vbl_alarm_stop(loop, &dialler->alarm);
    else
        vbl_alarm_at(loop, &dialler->alarm, wake_at);
}

static void wake(struct vbl_alarm *alarm)
{
    struct vbl_dialler *dialler = CONTAINER_OF(alarm, struct vbl_dialler, alarm);
    vbl_schedule(dialler->conn->loop, &dialler->step);
}

void vbl_seek_init(struct vbl_dialler *dialler)
{
    dialler->step = (struct vbl_task){.run = step, .background = true};
    dialler->alarm.fire = wake;
    vbl_error_set(&dialler->error, -ENOMEM, "out of memory"); /* if no candidate can be added */
}

/* ---- Candidates ---- */

/* Returns NULL if there is no room for it. */
static struct vbl_candidate *find_or_add(struct vbl_dialler *dialler, struct vbl_candidate wanted)
{
    vbl_schedule(dialler->conn->loop, &dialler->step);
    for (size_t i = 0; wanted.kind != VBL_SHM && i < dialler->count; i++) {
        struct vbl_candidate *known = dialler->candidates[i];
        if (known->kind == wanted.kind && known->oob == wanted.oob &&
            vbl_ip_same_host(&known->ip, &wanted.ip) &&
            vbl_ip_port(&known->ip) == vbl_ip_port(&wanted.ip))
            return known;
    }
    struct vbl_candidate *candidate =
        dialler->count < VBL_MAX_CANDIDATES ? malloc(sizeof *candidate) : NULL;
    if (candidate) {
        *candidate = wanted;
        candidate->dialler = dialler;
        dialler->candidates[dialler->count++] = candidate;
    }
    return candidate;
}

void vbl_seek_add(struct vbl_dialler *dialler, enum vbl_path_kind kind, bool oob,
                  const union vbl_ip *ip)
{
    struct vbl_candidate wanted = {.kind = kind, .oob = oob};
    if (ip)
        wanted.ip = *ip;
    struct vbl_candidate *candidate = find_or_add(dialler, wanted);
    if (candidate)
        candidate->by_name = false;
}

/* A name may give another of many servers each time, so the address of ours is kept. */
static void drop_stale(struct vbl_dialler *dialler, const struct vbl_ips *ips)
{
    size_t kept = 0;
    for (size_t i = 0; i < dialler->count; i++) {
        struct vbl_candidate *each = dialler->candidates[i];
        each->stale = each->by_name && !vbl_ips_have(ips, &each->ip);
        if (!each->stale || each == dialler->answered) {
            dialler->candidates[kept++] = each;
            continue;
        }
        if (dialler->error_from == each)
            dialler->error_from = NULL;
        vbl_attempts_drop(each);
        free(each);
    }
    dialler->count = kept;
}

void vbl_seek_rename(struct vbl_dialler *dialler, const struct vbl_ips *ips)
{
    drop_stale(dialler, ips);
    for (size_t i = 0; i < ips->count; i++)
        find_or_add(dialler,
                    (struct vbl_candidate){.kind = dialler->address.scheme ? dialler->address.scheme
                                                                           : VBL_TCP,
                                           .oob = dialler->conn->settings.oob,
                                           .ip = ips->at[i],
                                           .by_name = true});
}

void vbl_seek_stop(struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++) {
        vbl_attempts_drop(dialler->candidates[i]);
        free(dialler->candidates[i]);
    }
    vbl_cancel(&dialler->step);
    vbl_alarm_stop(dialler->conn->loop, &dialler->alarm);
}
