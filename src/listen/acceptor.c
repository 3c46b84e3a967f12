/* Takes paths from a listening socket, with a limit on how many clients are pending. */
#include "listen/listener.h"

#define ACCEPTS_PER_TURN 8
/* A pending client has this long to speak before it has to make room for the next. */
#define GRACE (250 * VBL_MS)
#define RETRY_ACCEPT (20 * VBL_MS)

/* Drops the oldest pending client, or comes back when its grace is over. */
static void make_room(struct vbl_acceptor *acceptor)
{
    struct vbl_loop *loop = acceptor->listener->loop;
    uint64_t now = vbl_clock();
    vbl_alarm_at(loop, &acceptor->alarm, now + RETRY_ACCEPT);
    struct vbl_link *oldest = VBL_FIRST(struct vbl_link, &acceptor->pending, node);
    if (!oldest || now < oldest->opened_at + GRACE || vbl_listed(&oldest->task.node))
        return;
    vbl_handshake_failed(loop, NULL, "a silent client was dropped to make room for a new one");
    vbl_pending_remove(oldest);
    acceptor->listener->framing->refuse(
        oldest,
        &(struct vbl_control){.reason = VBL_BYE_BUSY, .text = vbl_span_of(VBL_TOO_MANY_PENDING)});
    vbl_schedule(loop, &acceptor->task);
}

bool vbl_acceptor_find_room(struct vbl_acceptor *acceptor)
{
    int max = acceptor->listener->settings.options.max_pending;
    if (acceptor->pending_count >= max)
        make_room(acceptor);
    return acceptor->pending_count < max;
}

static void close_socket(struct vbl_acceptor *acceptor)
{
    if (acceptor->socket)
        acceptor->socket->close(acceptor->socket);
    acceptor->socket = NULL;
}

/* Returns whether the acceptor has a socket. */
static bool reopen_socket(struct vbl_acceptor *acceptor)
{
    if (acceptor->socket && acceptor->socket->gone) {
        close_socket(acceptor);
        acceptor->reopens = true;
    }
    if (!acceptor->socket && acceptor->reopens)
        vbl_offer_refresh(acceptor);
    if (!acceptor->socket && acceptor->reopens)
        vbl_alarm_in(acceptor->listener->loop, &acceptor->alarm, VBL_RECHECK);
    return acceptor->socket != NULL;
}

/* Returns whether another may be waiting. When descriptors are short, clients come in one at a
 * time, most likely to be told so. */
static bool accept_one(struct vbl_acceptor *acceptor)
{
    vbl_listener *listener = acceptor->listener;
    bool takes_descriptors = !acceptor->transport->needs_device;
    if (takes_descriptors && !acceptor->pending_count)
        vbl_spares_take(listener->loop);
    bool short_of_fds = takes_descriptors && vbl_descriptors_are_short();
    bool full =
        acceptor->pending_count >= (short_of_fds ? 1 : listener->settings.options.max_pending);
    if ((short_of_fds || full) && !vbl_listen_socket_has_client(acceptor->socket))
        return false;
    if (full) {
        make_room(acceptor);
        return false;
    }
    if (short_of_fds)
        vbl_spares_release(listener->loop);
    struct vbl_path *path;
    struct vbl_error error;
    int got = acceptor->socket->accept(acceptor->socket, &path, &error);
    if (got < 0 && got != acceptor->last_error)
        vbl_log(listener->loop, VBL_LOG_WARNING, "%s: %s", listener->address, error.text);
    acceptor->last_error = got;
    if (got < 0)
        make_room(acceptor);
    else if (got)
        vbl_pending_add_path(acceptor, path, short_of_fds);
    return got > 0;
}

static void run(struct vbl_task *task)
{
    struct vbl_acceptor *acceptor = CONTAINER_OF(task, struct vbl_acceptor, task);
    for (int i = 0; i < ACCEPTS_PER_TURN; i++)
        if (!reopen_socket(acceptor) || !accept_one(acceptor))
            return;
    vbl_schedule(acceptor->listener->loop, task);
}

static void on_alarm(struct vbl_alarm *alarm)
{
    struct vbl_acceptor *acceptor = CONTAINER_OF(alarm, struct vbl_acceptor, alarm);
    vbl_schedule(acceptor->listener->loop, &acceptor->task);
}

void vbl_acceptor_init(struct vbl_acceptor *acceptor, vbl_listener *listener,
                       enum vbl_path_kind kind)
{
    const struct vbl_transport *named = listener->settings.transport;
    *acceptor = (struct vbl_acceptor){
        .listener = listener,
        .transport = named && named->kind == kind ? named : vbl_transport_of(kind),
        .task = {.run = run, .background = true},
        .alarm.fire = on_alarm};
    vbl_error_set(&acceptor->why_not, -EPERM, "%s",
                  vbl_settings_why_not(&listener->settings, kind));
    vbl_pending_init(acceptor);
}

void vbl_acceptor_close(struct vbl_acceptor *acceptor)
{
    VBL_EACH (link, struct vbl_link, &acceptor->pending, node)
        vbl_link_close(link);
    acceptor->pending_count = 0;
    acceptor->reopens = false;
    close_socket(acceptor);
    vbl_cancel(&acceptor->task);
    vbl_alarm_stop(acceptor->listener->loop, &acceptor->alarm);
}
