/* A listener that has taken its address from another passes on the TCP sockets that are for the
 * connections of that one, and of those before it. */
#include <poll.h>
#include <unistd.h>

#include "listen/channel.h"
#include "listen/listener.h"

#define EACH_PREDECESSOR(each, listener)                                                           \
    for (__typeof__ (&*(listener)->succession.predecessors)(each) =                                \
             (listener)->succession.predecessors;                                                  \
         (each) < (listener)->succession.predecessors + VBL_MAX_PREDECESSORS; (each)++)

static void on_hang_up(struct vbl_io *io, uint32_t events)
{
    (void)events;
    vbl_io_close(CONTAINER_OF(io, struct vbl_predecessor, channel)->listener->loop, io);
}

/* It takes the channel. They come oldest first, and the oldest gives way if there are too many. */
static bool add(vbl_listener *listener, int channel, uint32_t tag)
{
    struct vbl_succession *succession = &listener->succession;
    struct vbl_predecessor *place = succession->predecessors;
    EACH_PREDECESSOR (each, listener) {
        if (place->channel.fd >= 0 && (each->channel.fd < 0 || each->number < place->number))
            place = each;
    }
    succession->has_predecessor = true;
    vbl_io_close(listener->loop, &place->channel);
    *place = (struct vbl_predecessor){
        {.fd = channel, .ready = on_hang_up}, tag, ++succession->count, listener};
    if (channel >= 0 && vbl_io_adopt(listener->loop, &place->channel, EPOLLRDHUP))
        place->channel.fd = vbl_close_failed(channel, -1);
    return place->channel.fd >= 0;
}

int vbl_predecessor_ask(vbl_listener *listener, const union vbl_ip *ip)
{
    const struct vbl_options *options = &listener->settings.options;
    int channel = vbl_channel_connect(ip, listener->socket_name, true), fd;
    if (channel < 0 && options->restartable)
        channel = vbl_channel_connect(ip, listener->socket_name, false);
    uint64_t deadline = channel < 0 ? 0 : vbl_clock() + vbl_ms(options->timeout_ms);
    for (uint64_t now; channel >= 0 && (now = vbl_clock()) < deadline;) {
        struct vbl_bequest bequest;
        poll(&(struct pollfd){channel, POLLIN, 0}, 1, (int)((deadline - now) / VBL_MS) + 1);
        ssize_t got = vbl_channel_receive(channel, &bequest, sizeof bequest, &fd);
        if (got < 0 && errno == EAGAIN)
            continue;
        /* It may have ended meanwhile, and so have left the address free. */
        if (got != sizeof bequest)
            return vbl_close_failed(fd, vbl_close_failed(channel, -ENOENT));
        bool is_added = add(listener, bequest.is_last ? channel : fd, bequest.tag);
        if (bequest.is_last)
            return !is_added ? vbl_close_failed(fd, -EADDRINUSE) : fd < 0 ? -ENOENT : fd;
    }
    return vbl_close_failed(channel, -EADDRINUSE);
}

void vbl_predecessor_release(vbl_listener *listener)
{
    EACH_PREDECESSOR (each, listener) {
        if (each->channel.fd >= 0 && each->number == listener->succession.count)
            vbl_channel_send(each->channel.fd, "", 1, -1);
    }
}

static const struct vbl_predecessor *find(const vbl_listener *listener, uint32_t tag)
{
    EACH_PREDECESSOR (each, listener) {
        if (each->channel.fd >= 0 && each->tag == tag)
            return each;
    }
    return NULL;
}

bool vbl_predecessor_has(const vbl_listener *listener, uint64_t id)
{
    return find(listener, vbl_listener_tag(id));
}

static bool find_tag(struct vbl_span first, uint32_t *tag)
{
    if (first.data[0] != VBL_PACKET_JOIN)
        return vbl_tls_find_listener(first, tag);
    struct vbl_wire wire = {.in = first};
    struct vbl_packet packet;
    struct vbl_control join = {0};
    bool found = vbl_wire_next(&wire, &packet) > 0 && !vbl_control_read(&packet, &join);
    vbl_wire_free(&wire);
    *tag = vbl_listener_tag(join.id);
    return found;
}

bool vbl_predecessor_take(vbl_listener *listener, struct vbl_link *link, struct vbl_span first)
{
    const struct vbl_transport *transport = vbl_transport_of(link->path->info.kind);
    uint32_t tag;
    if (!transport->detach || first.size > VBL_FIRST_BYTES_MAX || !find_tag(first, &tag))
        return false;
    const struct vbl_predecessor *predecessor = find(listener, tag);
    if (!predecessor)
        return false;
    /* If that fails, the dialler tries again. */
    int fd = transport->detach(link->path);
    vbl_channel_send(predecessor->channel.fd, first.data, first.size, fd);
    close(fd);
    return true;
}
