/* A listener that is closed or restartable gives its address to a successor that asks. It passes
 * its socket on, so no client is refused meanwhile. Its connections' new paths then come back to it
 * through the successor. If that fails to listen, it takes the address back. */
#include <fcntl.h>

#include "listen/channel.h"
#include "listen/listener.h"

#define MESSAGES_PER_TURN 8

static vbl_listener *listener_of(struct vbl_succession *succession)
{
    return CONTAINER_OF(succession, vbl_listener, succession);
}

static void take_socket(vbl_listener *listener, int fd, struct vbl_span first)
{
    struct vbl_acceptor *acceptor = listener->main;
    struct vbl_endpoint at = vbl_settings_endpoint(&listener->settings);
    struct vbl_path *path;
    if (fd >= 0 && acceptor->transport->adopt && vbl_acceptor_find_room(acceptor) &&
        !acceptor->transport->adopt(listener->loop, fd, first, &at, &path, &(struct vbl_error){0}))
        vbl_pending_add_path(acceptor, path, false);
    else
        vbl_close_failed(fd, 0);
}

static void open_offer(vbl_listener *listener)
{
    struct vbl_io *offer = &listener->succession.offer;
    vbl_io_close(listener->loop, offer);
    if (listener->succession.is_replaced || !listener->main ||
        !(listener->main->socket || listener->main->reopens))
        return;
    offer->fd = vbl_channel_listen(&listener->ip, listener->socket_name, listener->closed);
    /* With an edge, a lack of descriptors cannot make the loop spin. */
    if (offer->fd >= 0 && vbl_io_adopt(listener->loop, offer, EPOLLIN | EPOLLET))
        offer->fd = vbl_close_failed(offer->fd, -1);
}

static void confirm(vbl_listener *listener)
{
    struct vbl_succession *succession = &listener->succession;
    succession->is_in_doubt = false;
    vbl_close_fd(&succession->spare);
    vbl_log(listener->loop, VBL_LOG_INFO, "a successor has taken %s", listener->address);
    if (!listener->closed)
        vbl_schedule(listener->loop, &succession->event);
}

static void take_back(vbl_listener *listener)
{
    struct vbl_succession *succession = &listener->succession;
    struct vbl_acceptor *acceptor = listener->main;
    int fd = succession->spare;
    succession->spare = -1;
    succession->is_in_doubt = succession->is_replaced = false;
    if (fd >= 0)
        vbl_disown(fd);
    acceptor->reopens =
        fd >= 0 ? vbl_offer_inherit(acceptor, fd) : vbl_offer_open(acceptor, &listener->ip);
    vbl_schedule(listener->loop, &acceptor->task);
    open_offer(listener);
    vbl_log(listener->loop, VBL_LOG_WARNING, "a successor has failed to take %s",
            listener->address);
}

/* Its first message says that it listens, and each later one brings a socket. */
static void hear_successor(vbl_listener *listener)
{
    struct vbl_io *channel = &listener->succession.successor;
    for (int i = 0; i < MESSAGES_PER_TURN && channel->fd >= 0; i++) {
        uint8_t first[VBL_FIRST_BYTES_MAX];
        int fd;
        ssize_t got = vbl_channel_receive(channel->fd, first, sizeof first, &fd);
        if (got < 0 && errno == EAGAIN)
            return;
        if (got <= 0)
            vbl_io_close(listener->loop, channel);
        if (listener->succession.is_in_doubt)
            (got > 0 ? confirm : take_back)(listener);
        if (got > 0)
            take_socket(listener, fd, (struct vbl_span){first, (size_t)got});
    }
}

static void on_successor_ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_succession *succession = CONTAINER_OF(io, struct vbl_succession, successor);
    vbl_schedule(listener_of(succession)->loop, &succession->task);
}

/* Its predecessors are the successor's from now on. */
static void bequeath_predecessors(vbl_listener *listener, int channel)
{
    const struct vbl_predecessor *all = listener->succession.predecessors;
    for (uint64_t number = 1; number <= listener->succession.count; number++)
        for (const struct vbl_predecessor *each = all; each < all + VBL_MAX_PREDECESSORS; each++)
            if (each->number == number && each->channel.fd >= 0)
                vbl_channel_send(channel, &(struct vbl_bequest){.tag = each->tag},
                                 sizeof(struct vbl_bequest), each->channel.fd);
}

static void close_main_socket(vbl_listener *listener)
{
    struct vbl_acceptor *acceptor = listener->main;
    if (acceptor->socket)
        acceptor->socket->close(acceptor->socket);
    acceptor->socket = NULL;
    acceptor->reopens = false;
}

static void give_way(vbl_listener *listener, int channel)
{
    struct vbl_succession *succession = &listener->succession;
    const struct vbl_acceptor *acceptor = listener->main;
    struct vbl_bequest bequest = {vbl_listener_tag(listener->last_id), true};
    succession->successor.fd = channel;
    if (vbl_io_adopt(listener->loop, &succession->successor, EPOLLIN)) {
        succession->successor.fd = vbl_close_failed(channel, -1);
        return;
    }
    /* The successor will want the name, and any socket that cannot be passed on. */
    vbl_io_close(listener->loop, &succession->offer);
    int fd = acceptor->transport->detach && acceptor->socket ? acceptor->socket->io.fd : -1;
    if (fd < 0)
        close_main_socket(listener);
    else if ((succession->spare = fcntl(fd, F_DUPFD_CLOEXEC, 0)) >= 0)
        vbl_own(succession->spare);
    bequeath_predecessors(listener, channel);
    bool is_sent = vbl_channel_send(channel, &bequest, sizeof bequest, fd);
    close_main_socket(listener);
    succession->is_replaced = succession->is_in_doubt = true;
    if (!is_sent) {
        vbl_io_close(listener->loop, &succession->successor);
        take_back(listener);
    }
}

static void run(struct vbl_task *task)
{
    struct vbl_succession *succession = CONTAINER_OF(task, struct vbl_succession, task);
    int channel = succession->offer.fd < 0 ? -1 : vbl_channel_accept(succession->offer.fd);
    if (channel >= 0)
        give_way(listener_of(succession), channel);
    hear_successor(listener_of(succession));
}

static void on_offer_ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_succession *succession = CONTAINER_OF(io, struct vbl_succession, offer);
    vbl_schedule(listener_of(succession)->loop, &succession->task);
}

static void raise_replaced(struct vbl_task *task)
{
    vbl_listener *listener = listener_of(CONTAINER_OF(task, struct vbl_succession, event));
    if (!listener->closed && !vbl_postpone_if_away(listener->loop, task))
        vbl_emit(&listener->loop->batch, VBL_REPLACED, NULL, listener->settings.options.user);
}

void vbl_succession_init(vbl_listener *listener)
{
    struct vbl_succession *succession = &listener->succession;
    succession->offer = (struct vbl_io){.fd = -1, .ready = on_offer_ready};
    succession->successor = (struct vbl_io){.fd = -1, .ready = on_successor_ready};
    succession->spare = -1;
    succession->task.run = run;
    succession->event.run = raise_replaced;
    for (size_t i = 0; i < VBL_MAX_PREDECESSORS; i++)
        succession->predecessors[i].channel.fd = -1;
}

void vbl_succession_offer(vbl_listener *listener)
{
    /* One that is waiting at the other name has come for the same thing. */
    if (listener->succession.offer.fd >= 0)
        run(&listener->succession.task);
    open_offer(listener);
}

void vbl_succession_end(vbl_listener *listener)
{
    struct vbl_succession *succession = &listener->succession;
    vbl_io_close(listener->loop, &succession->offer);
    vbl_io_close(listener->loop, &succession->successor);
    for (size_t i = 0; i < VBL_MAX_PREDECESSORS; i++)
        vbl_io_close(listener->loop, &succession->predecessors[i].channel);
    vbl_close_fd(&succession->spare);
    vbl_cancel(&succession->task);
    vbl_cancel(&succession->event);
}
