/* The leader's loop. It copies a whole batch of requests before it runs any, so that another
 * thread can take over in the middle of one. */
#include <stdarg.h>
#include <stdio.h>

#include "server.h"

#define EVENTS 128
#define ROUND (100 * US) /* of running requests, before the loop gets a look in */
#define VERSION_WITHIN_S 30

void vbl_9p_log(const struct session *session, enum vbl_log_level level, const char *format, ...)
{
    const struct vbl_loop_options *options = &session->server->loop_options;
    if (!options->log || level > options->log_level || !session->conn)
        return;
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(session->conn, &info);
    char text[TEXT_MAX], line[TEXT_MAX + 2 * VBL_ADDRESS_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    (void)snprintf(line, sizeof line, "the 9P client at %s %s", info.remote, text);
    options->log(options->log_context, level, line);
}

void vbl_9p_make_ready(struct session *session)
{
    if (!session->ready)
        TAILQ_INSERT_TAIL(&session->server->ready, session, ready_node);
    session->ready = true;
}

/* ---- Clients coming and going ---- */

static void turn_down(struct session *session, const char *why)
{
    vbl_9p_log(session, VBL_LOG_WARNING, "is refused: %s", why);
    size_t size = session->door->wire == WIRE_VERBLINE ? strlen(why) : 0;
    if (vbl_reject(session->conn, why, size) < 0)
        vbl_abort(session->conn);
}

static const char *objection(const vbl_9p_server *server, const vbl_conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    if (!vbl_9p_allows(&server->allowed, info.remote))
        return "its address is outside the allowed networks";
    if (server->session_count >= server->options.max_clients)
        return "the server has as many clients as it takes";
    return atomic_load(&server->stopping) ? "the server is shutting down" : NULL;
}

static struct session *admit(vbl_9p_server *server, const struct door *door, vbl_conn *conn)
{
    const char *why = objection(server, conn);
    struct session *session = why ? NULL : malloc(sizeof *session);
    if (!session) {
        turn_down(&(struct session){.server = server, .door = door, .conn = conn},
                  why ? why : "the server is out of memory");
        return NULL;
    }
    *session = (struct session){
        .server = server,
        .door = door,
        .conn = conn,
        .id = ++server->last_id,
        .framer = {.cache = &server->buffers,
                   .whole = door->wire == WIRE_RDMA,
                   .most = VBL_9P_MSIZE_MIN},
        .slow_types = vbl_9p_type_bit(VBL_9P_FSYNC),
        .sweep = {.session = session, .rule = &vbl_9p_sweep_rule},
    };
    TAILQ_INIT(&session->open);
    TAILQ_INIT(&session->unsent);
    LIST_INSERT_HEAD(&server->sessions, session, node);
    if (!server->session_count++)
        vbl_timer_set(server->timer, 1000, 1000);
    /* Only a version can come first, and that says how much memory to pin. */
    if (door->wire == WIRE_RDMA)
        (void)vbl_resize_receives(conn, VBL_9P_MSIZE_MIN, 1);
    if (vbl_accept(conn, NULL, 0) < 0)
        vbl_abort(conn);
    return session;
}

static void on_request(vbl_9p_server *server, struct vbl_event *event, struct vbl_event *end)
{
    struct session *session = admit(server, event->user, event->conn);
    vbl_set_user(event->conn, session);
    /* Its VBL_CLOSED may be in this batch already. */
    for (struct vbl_event *later = event + 1; later < end; later++)
        if (later->conn == event->conn)
            later->user = session;
}

static void on_closed(struct session *session, const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(event->conn, &info);
    bool ordinary = !event->status || event->status == -ECANCELED || event->status == -EPIPE ||
                    event->status == -ECONNRESET;
    vbl_9p_log(session, ordinary ? VBL_LOG_INFO : VBL_LOG_WARNING, "has gone%s%s",
               *info.error ? ": " : "", info.error);
    vbl_close(session->conn);
    session->conn = NULL;
    vbl_9p_end_session(session, false);
}

static void forget(struct session *session)
{
    vbl_9p_server *server = session->server;
    if (session->ready)
        TAILQ_REMOVE(&server->ready, session, ready_node);
    LIST_REMOVE(session, node);
    if (!--server->session_count)
        vbl_timer_set(server->timer, VBL_OFF, 0);
    vbl_9p_buffer_put(&server->buffers, session->framer.buffer);
    free(session->fids.buckets);
    free(session);
}

/* An idle queue pair does not notice that its peer's host has gone. Linux takes no READ and no
 * message that it did not ask for, but an empty WRITE needs neither a key nor a receive. */
static void probe(struct session *session)
{
    vbl_9p_server *server = session->server;
    session->quiet_s = 0;
    if (!session->probing &&
        (server->probe || !vbl_region_open(server->loop, &server->batch, 1, 0, &server->probe)))
        session->probing =
            !vbl_remote_write(session->conn, &(struct vbl_transfer){.region = server->probe,
                                                                    .local = &server->batch});
}

static void look_after(struct session *session)
{
    const struct door *door = session->door;
    struct vbl_conn_info info = VBL_INIT(info);
    session->quiet_s += session->quiet_s < INT_MAX;
    /* A pause holds back the news that the connection has ended. */
    if (session->paused && vbl_conn_info(session->conn, &info) == 0 && *info.error) {
        vbl_9p_end_session(session, false);
    } else if (!session->msize && session->quiet_s > VERSION_WITHIN_S) {
        vbl_9p_log(session, VBL_LOG_WARNING, "is dropped: it agreed on no version within %d s",
                   VERSION_WITHIN_S);
        vbl_9p_end_session(session, false);
    } else if (session->msize && door->wire == WIRE_RDMA && door->liveness_ms > 0 &&
               session->quiet_s > door->liveness_ms / 1000) {
        probe(session);
    }
}

static void stop(vbl_9p_server *server)
{
    for (struct door *door = server->doors; door; door = door->next) {
        if (door->listener)
            vbl_listener_close(door->listener);
        door->listener = NULL;
    }
    for (struct session *session = LIST_FIRST(&server->sessions); session;
         session = LIST_NEXT(session, node))
        vbl_9p_end_session(session, true);
}

/* ---- Threads for requests ---- */

static void set_aside(struct request *request)
{
    request->aside = true;
    request->session->aside++;
    request->session->server->aside++;
}

static void finish(struct request *request)
{
    struct session *session = request->session;
    uint64_t bit = vbl_9p_type_bit(request->in.type);
    /* It takes two running, because one may only have been preempted. */
    if (request->slow) {
        session->slow_types |= session->suspect_types & bit;
        session->suspect_types |= bit;
    } else {
        session->slow_types &= ~bit;
        session->suspect_types &= ~bit;
    }
    session->aside -= request->aside;
    session->server->aside -= request->aside;
    request->aside = false;
    vbl_9p_finish(request);
    vbl_9p_make_ready(session);
}

static void on_wake(vbl_9p_server *server)
{
    struct jobs done;
    vbl_9p_crew_collect(&server->crew, &done);
    for (struct job *job; (job = STAILQ_FIRST(&done));) {
        STAILQ_REMOVE_HEAD(&done, node);
        finish(OWNER(job, struct request, job));
    }
    const struct question *question = atomic_exchange(&server->question, NULL);
    if (question) {
        question->answer(server, question->result);
        sem_post(&server->answered);
    }
    if (atomic_load(&server->stopping))
        stop(server);
}

/* A request is taken to be as slow as the client's last ones of its type. Even so, it is not worth
 * a hand-off while there is nobody for it to hold up. */
static bool needs_own_thread(const struct request *request)
{
    const struct session *session = request->session;
    return session->server->leader_abstains ||
           ((session->slow_types & vbl_9p_type_bit(request->in.type)) &&
            (session->requests > 1 || session->server->session_count > 1));
}

static bool has_work(const vbl_9p_server *server)
{
    return !TAILQ_EMPTY(&server->ready) && server->aside < server->options.threads;
}

/* One request of each client in turn. False if the lead has been lost. */
static bool serve_round(vbl_9p_server *server)
{
    uint64_t until = 0;
    int passed_over = 0;
    while (has_work(server) && passed_over < server->session_count) {
        struct session *session = TAILQ_FIRST(&server->ready);
        TAILQ_REMOVE(&server->ready, session, ready_node);
        session->ready = false;
        /* Its receives must be posted again before it hears that it may send more. */
        if (session->batch == server->batch && session->arrivals > SPARE_RECEIVES) {
            vbl_9p_make_ready(session);
            passed_over++;
            continue;
        }
        struct request *request = vbl_9p_next_request(session);
        if (!request) {
            if (!session->conn && !session->resetting)
                forget(session);
            continue;
        }
        vbl_9p_make_ready(session);
        uint64_t now = vbl_9p_clock();
        if (needs_own_thread(request)) {
            set_aside(request);
            vbl_9p_crew_hand_off(&server->crew, &request->job);
        } else if (vbl_9p_crew_do(&server->crew, &request->job)) {
            finish(request);
        } else {
            return false;
        }
        until = until ? until : now + ROUND;
        if (now >= until)
            break;
    }
    return true;
}

/* ---- The loop ---- */

static void on_session_event(struct session *session, struct vbl_event *event)
{
    switch (event->type) {
    case VBL_MESSAGE:
        vbl_9p_hear(session, event);
        break;
    case VBL_SENT:
        vbl_9p_return_room(session, (struct buffer *)event->data);
        break;
    case VBL_WRITABLE:
        vbl_9p_send_unsent(session);
        break;
    case VBL_DONE:
        session->probing = false;
        break;
    case VBL_EOF:
        vbl_9p_hear_eof(session);
        break;
    case VBL_CLOSED:
        on_closed(session, event);
        break;
    default:
        break;
    }
}

static void on_tick(vbl_9p_server *server)
{
    for (struct session *session = LIST_FIRST(&server->sessions); session;
         session = LIST_NEXT(session, node))
        if (!session->ending)
            look_after(session);
}

bool vbl_9p_lead(struct crew *crew, struct job *left)
{
    vbl_9p_server *server = OWNER(crew, vbl_9p_server, crew);
    if (left) {
        struct request *request = OWNER(left, struct request, job);
        request->session->slow_types |= vbl_9p_type_bit(request->in.type);
        set_aside(request);
    }
    while (server->session_count || !atomic_load(&server->stopping)) {
        struct vbl_event events[EVENTS];
        int count = vbl_wait(server->loop, events, EVENTS, has_work(server) ? 0 : -1);
        server->batch++;
        for (int i = 0; i < count; i++) {
            if (events[i].type == VBL_REQUEST)
                on_request(server, &events[i], events + count);
            else if (events[i].type == VBL_WAKE)
                on_wake(server);
            else if (events[i].type == VBL_TIMER)
                on_tick(server);
            else if (events[i].user)
                on_session_event(events[i].user, &events[i]);
        }
        if (!serve_round(server))
            return false;
    }
    return true;
}
