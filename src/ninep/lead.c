/* The leader's loop. It copies a whole batch of requests before it runs any, so that another
 * thread can take over in the middle of one. */
#include "server.h"

#define EVENTS 128
#define ROUND (100 * US) /* of running requests, before the loop gets a look in */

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
    struct vbl_list done;
    vbl_9p_crew_collect(&server->crew, &done);
    for (struct request *request; (request = VBL_POP(struct request, &done, job.node));)
        finish(request);
    if (atomic_load(&server->stopping))
        vbl_9p_stop(server);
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
    return !vbl_list_empty(&server->ready) && server->aside < server->options.threads;
}

/* One request of each client in turn. False if the lead has been lost. */
static bool serve_round(vbl_9p_server *server)
{
    uint64_t until = 0;
    int passed_over = 0;
    while (has_work(server) && passed_over < server->session_count) {
        struct session *session = VBL_POP(struct session, &server->ready, ready_node);
        /* Its receives must be posted again before it hears that it may send more. */
        if (session->batch == server->batch && session->arrivals > SPARE_RECEIVES) {
            vbl_9p_make_ready(session);
            passed_over++;
            continue;
        }
        struct request *request = vbl_9p_next_request(session);
        if (!request) {
            if (!session->conn && !session->resetting)
                vbl_9p_forget(session);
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
        vbl_9p_hear_closed(session, event);
        break;
    default:
        break;
    }
}

bool vbl_9p_lead(struct crew *crew, struct job *left)
{
    vbl_9p_server *server = CONTAINER_OF(crew, vbl_9p_server, crew);
    if (left) {
        struct request *request = CONTAINER_OF(left, struct request, job);
        request->session->slow_types |= vbl_9p_type_bit(request->in.type);
        set_aside(request);
    }
    while (server->session_count || !atomic_load(&server->stopping)) {
        struct vbl_event events[EVENTS];
        int count = vbl_wait(server->loop, events, EVENTS, has_work(server) ? 0 : -1);
        server->batch++;
        for (int i = 0; i < count; i++) {
            if (events[i].type == VBL_REQUEST)
                vbl_9p_hear_dial(server, &events[i]);
            else if (events[i].type == VBL_WAKE)
                on_wake(server);
            else if (events[i].type == VBL_TIMER)
                vbl_9p_tick(server);
            else if (events[i].user)
                on_session_event(events[i].user, &events[i]);
        }
        if (!serve_round(server))
            return false;
    }
    return true;
}
