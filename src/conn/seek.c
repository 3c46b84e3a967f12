/* The dialler's search for a path. Candidates are tried in order, each with a head start on the
 * next. The first link to come up carries the hello; every later one joins the connection, which
 * moves to it if it is better than what it has. */
#include "base/units.h"
#include "conn/dial.h"

static vbl_dial_fn *const dial_by_kind[] = {
    [VBL_SHM] = vbl_shm_dial, [VBL_RDMA] = vbl_rdma_dial, [VBL_TCP] = vbl_tcp_dial};

static bool is_wanted(const struct vbl_candidate *candidate)
{
    const struct vbl_dialler *dialler = candidate->dialler;
    const vbl_conn *conn = dialler->conn;
    if (!dialler->welcomed_at)
        return true;
    /* The peer may be about to leave the old path with the close's acknowledgement on it. */
    if (conn->link && conn->close_queued)
        return false;
    return candidate->kind < (conn->link ? conn->link : dialler->first)->path->facts.kind;
}

static void drop_attempt(struct vbl_candidate *candidate)
{
    if (candidate->attempt)
        vbl_link_close(candidate->attempt);
    candidate->attempt = NULL;
}

static void tell_reasons(vbl_conn *conn, struct vbl_link *link)
{
    enum vbl_path_kind kind = link->path->facts.kind;
    if (kind > VBL_SHM && !conn->dialler->address.scheme)
        vbl_link_say(link, VBL_PACKET_NOTE,
                     &(struct vbl_control){
                         .why_not_shm = vbl_span_of(conn->why_not_shm),
                         .why_not_rdma = vbl_span_of(kind > VBL_RDMA ? conn->why_not_rdma : ""),
                     });
}

static void use(struct vbl_dialler *dialler, struct vbl_link *link)
{
    vbl_conn *conn = dialler->conn;
    if (dialler->first && dialler->first != link) {
        vbl_link_hand_over(dialler->first, NULL);
        vbl_list_add(&conn->former, &dialler->first->node);
    }
    dialler->first = NULL;
    tell_reasons(conn, link);
    vbl_conn_use(conn, link, conn->epoch + 1);
}

static bool says_little(int code)
{
    return !code || code == -ENODEV || code == -EHOSTUNREACH || code == -EAFNOSUPPORT ||
           code == -EADDRNOTAVAIL || code == -EINVAL;
}

static void failed(struct vbl_candidate *candidate, const struct vbl_error *error)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    vbl_handshake_failed(conn->loop, conn, error->text);
    /* The first address is the likeliest, so its error stands unless another says more. */
    bool same_kind = dialler->error.code && dialler->error_kind == candidate->kind;
    if (!same_kind || (says_little(dialler->error.code) && !says_little(error->code))) {
        dialler->error = *error;
        dialler->error_kind = candidate->kind;
        if (candidate->attempt && !conn->paths_used)
            conn->stage = candidate->attempt->path->stage;
    }
    if (dialler->welcomed_at && candidate->kind != VBL_TCP) {
        const char *text = dialler->error.text;
        vbl_print(vbl_conn_why_not(conn, candidate->kind), VBL_TEXT_MAX, "%s%s",
                  strncmp(text, "listener: ", 10) != 0 ? "dialler: " : "", text);
        if (conn->link) {
            tell_reasons(conn, conn->link);
            vbl_conn_transmit(conn, false);
        }
    }
    drop_attempt(candidate);
    dialler->next_start = 0;
    vbl_schedule(conn->loop, &dialler->step);
}

static bool someone_said_hello(const struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++)
        if (dialler->candidates[i].attempt && dialler->candidates[i].attempt->asked)
            return true;
    return false;
}

static void ask(struct vbl_dialler *dialler, struct vbl_link *link)
{
    vbl_conn *conn = dialler->conn;
    if (dialler->welcomed_at) {
        vbl_link_say(link, VBL_PACKET_JOIN,
                     &(struct vbl_control){.loop = dialler->listener_loop,
                                           .id = conn->id,
                                           .secret = {conn->secret, sizeof conn->secret}});
    } else if (!someone_said_hello(dialler)) {
        conn->facts = link->path->facts;
        conn->stage = "hello";
        vbl_dial_say_hello(dialler, link);
    } else {
        return;
    }
    link->asked = true;
    vbl_path_set_stage(link->path, "hello");
}

/* Between the welcome and the choice, the listener has nothing to say but BYE. */
static void watch_first(struct vbl_task *task)
{
    struct vbl_link *link = VBL_OWNER(task, struct vbl_link, task);
    struct vbl_dialler *dialler = ((struct vbl_candidate *)link->owner)->dialler;
    struct vbl_control control;
    int type = vbl_link_hear(link, &control);
    if (type)
        vbl_conn_end(dialler->conn, VBL_BYE_ABORTED, -ECONNRESET,
                     "the peer at %s accepted the connection, then dropped it",
                     link->path->facts.remote);
}

static void run_attempt(struct vbl_task *task)
{
    struct vbl_link *link = VBL_OWNER(task, struct vbl_link, task);
    struct vbl_candidate *candidate = link->owner;
    struct vbl_dialler *dialler = candidate->dialler;
    struct vbl_error *error = &link->path->error;
    vbl_schedule(dialler->conn->loop, &dialler->step);
    if (!is_wanted(candidate))
        return;
    if (link->path->up && !link->asked)
        ask(dialler, link);

    struct vbl_control control;
    int type = link->asked ? vbl_link_hear(link, &control) : error->code;
    if (type == VBL_PACKET_WELCOME && !dialler->welcomed_at) {
        candidate->attempt = NULL;
        link->task.run = watch_first;
        vbl_alarm_stop(link->path->loop, &link->alarm);
        dialler->next_start = 0;
        dialler->error.code = 0;
        vbl_dial_welcomed(dialler, link, &control);
    } else if (type == VBL_PACKET_JOINED && dialler->welcomed_at) {
        candidate->attempt = NULL;
        use(dialler, link);
    } else if (type == VBL_PACKET_BYE && !dialler->welcomed_at) {
        dialler->conn->counters.handshake_errors++;
        vbl_dial_refused(dialler, &control);
    } else if (type) {
        char text[VBL_TEXT_MAX];
        if (type == VBL_PACKET_BYE) {
            vbl_span_text(control.text, text, sizeof text);
            vbl_error_set(error, vbl_bye_errno(control.reason), "listener: %s", text);
        } else if (type > 0) {
            vbl_error_set(error, -EPROTO, "the peer at %s does not answer as a verbline listener",
                          link->path->facts.remote);
        }
        failed(candidate, error);
    }
}

static void attempt_times_out(struct vbl_alarm *alarm)
{
    struct vbl_link *link = VBL_OWNER(alarm, struct vbl_link, alarm);
    struct vbl_candidate *candidate = link->owner;
    vbl_path_fail(link->path, -ETIMEDOUT, "no answer from %s within %s, at the step '%s'",
                  link->path->facts.remote,
                  vbl_time_words(candidate->dialler->conn->settings.options.timeout_ms).text,
                  link->path->stage);
}

static void start_attempt(struct vbl_candidate *candidate)
{
    struct vbl_dialler *dialler = candidate->dialler;
    vbl_conn *conn = dialler->conn;
    struct vbl_endpoint to = {.ip = candidate->ip,
                              .name = dialler->shm_name,
                              .same_user = !dialler->address.scheme,
                              .source = conn->settings.source,
                              .options = &conn->settings.options};
    struct vbl_path *path = NULL;
    struct vbl_error error = {-ENOMEM, "out of memory"};
    candidate->tried = true;
    if (!dialler->welcomed_at)
        conn->stage = "open device";
    if (candidate->kind != VBL_SHM && to.source.any.sa_family &&
        to.source.any.sa_family != to.ip.any.sa_family)
        vbl_error_set(&error, -EHOSTUNREACH, "no route to %s from the source address %s",
                      vbl_ip_text(&to.ip).text, vbl_ip_host_text(&to.source).text);
    else if (!dial_by_kind[candidate->kind](conn->loop, &to, &path, &error))
        candidate->attempt = vbl_link_open(path, run_attempt, candidate);
    if (!candidate->attempt) {
        failed(candidate, &error);
        return;
    }
    dialler->next_start = candidate->attempt->since + VBL_HEAD_START;
    if (!dialler->welcomed_at) {
        conn->facts = path->facts;
        conn->stage = path->stage;
        return;
    }
    vbl_print(vbl_conn_why_not(conn, candidate->kind), VBL_TEXT_MAX,
              "dialler: it was not up in time, and is still being tried");
    candidate->attempt->alarm.ring = attempt_times_out;
    vbl_alarm_in(conn->loop, &candidate->attempt->alarm, vbl_ms(conn->settings.options.timeout_ms));
}

/* Starts the next candidate if its time has come. Returns whether any is running or to come. */
static bool keep_trying(struct vbl_dialler *dialler, uint64_t now, uint64_t *wake_at)
{
    bool hope = dialler->lookup != NULL;
    for (struct vbl_candidate *each = dialler->candidates;
         each < dialler->candidates + dialler->count; each++) {
        if (!is_wanted(each)) {
            drop_attempt(each);
            continue;
        }
        if (!each->tried && now >= dialler->next_start)
            start_attempt(each);
        if (!each->tried)
            *wake_at = VBL_MIN(*wake_at, dialler->next_start);
        /* It may have waited for another's hello to fail. */
        if (each->attempt && each->attempt->path->up && !each->attempt->asked &&
            !someone_said_hello(dialler))
            vbl_path_notify(each->attempt->path);
        hope |= !each->tried || each->attempt;
    }
    return hope;
}

static void step(struct vbl_task *task)
{
    struct vbl_dialler *dialler = VBL_OWNER(task, struct vbl_dialler, step);
    vbl_conn *conn = dialler->conn;
    uint64_t now = vbl_clock(), wake_at = VBL_NEVER;
    bool hope = keep_trying(dialler, now, &wake_at);
    if (!dialler->welcomed_at && !hope) {
        struct vbl_error error = dialler->error;
        vbl_conn_end(conn, VBL_BYE_ABORTED, error.code, "%s", error.text);
        return;
    }
    if (dialler->first && (dialler->paths & dialler->first->path->facts.kind)) {
        if (!hope || now >= dialler->welcomed_at + VBL_HEAD_START)
            use(dialler, dialler->first);
        else
            wake_at = VBL_MIN(wake_at, dialler->welcomed_at + VBL_HEAD_START);
    } else if (dialler->first && !hope) {
        vbl_dial_fail_for_paths(conn);
        return;
    }
    if (wake_at == VBL_NEVER)
        vbl_alarm_stop(conn->loop, &dialler->alarm);
    else
        vbl_alarm_at(conn->loop, &dialler->alarm, wake_at);
}

static void wake(struct vbl_alarm *alarm)
{
    struct vbl_dialler *dialler = VBL_OWNER(alarm, struct vbl_dialler, alarm);
    vbl_schedule(dialler->conn->loop, &dialler->step);
}

void vbl_seek_init(struct vbl_dialler *dialler)
{
    dialler->step.run = step;
    dialler->alarm.ring = wake;
}

void vbl_seek_add(struct vbl_dialler *dialler, enum vbl_path_kind kind, const union vbl_ip *ip)
{
    if (dialler->count == VBL_COUNT(dialler->candidates))
        return;
    struct vbl_candidate *candidate = &dialler->candidates[dialler->count++];
    *candidate = (struct vbl_candidate){.dialler = dialler, .kind = kind};
    if (ip)
        candidate->ip = *ip;
    vbl_schedule(dialler->conn->loop, &dialler->step);
}

void vbl_seek_stop(struct vbl_dialler *dialler)
{
    for (size_t i = 0; i < dialler->count; i++)
        drop_attempt(&dialler->candidates[i]);
    vbl_cancel(&dialler->step);
    vbl_alarm_stop(dialler->conn->loop, &dialler->alarm);
}
