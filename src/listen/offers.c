/* Which kinds of path a listener can offer, and at which addresses. */
#include "listen/listener.h"

static struct vbl_endpoint endpoint_at(const vbl_listener *listener, const union vbl_ip *ip)
{
    struct vbl_endpoint at = vbl_settings_endpoint(&listener->settings);
    at.ip = *ip;
    at.name = listener->socket_name;
    at.may_block = !vbl_listed(&listener->node);
    return at;
}

static int finish_opening(struct vbl_acceptor *acceptor, int code)
{
    if (code)
        return code;
    acceptor->socket->task = &acceptor->task;
    acceptor->port = vbl_ip_port(&acceptor->socket->ip);
    return vbl_error_set(&acceptor->why_not, 0, "%s", "");
}

int vbl_offer_open(struct vbl_acceptor *acceptor, const union vbl_ip *ip)
{
    vbl_listener *listener = acceptor->listener;
    struct vbl_endpoint at = endpoint_at(listener, ip);
    return finish_opening(
        acceptor,
        acceptor->transport->listen(listener->loop, &at, &acceptor->socket, &acceptor->why_not));
}

int vbl_offer_inherit(struct vbl_acceptor *acceptor, int fd)
{
    union vbl_ip ip = {0};
    if (getsockname(fd, &ip.any, &(socklen_t){sizeof ip}))
        return vbl_close_failed(fd, vbl_error_errno(&acceptor->why_not, "take over a socket"));
    struct vbl_endpoint at = endpoint_at(acceptor->listener, &ip);
    return finish_opening(acceptor, vbl_socket_listen(acceptor->listener->loop, fd, &at,
                                                      acceptor->transport->adopt, &acceptor->socket,
                                                      &acceptor->why_not));
}

static int open_beside_main(struct vbl_acceptor *acceptor)
{
    const vbl_listener *listener = acceptor->listener;
    union vbl_ip ip = listener->ip;
    if (acceptor->port)
        vbl_ip_set_port(&ip, acceptor->port);
    /* iWARP takes its ports from TCP, where we have this one already. A port that is not the main
     * one has been announced, and one that the program named is all that its peers know. The
     * main socket comes here to be opened again: it waits for its port, which is kept for it. */
    bool may_move = acceptor != listener->main && !listener->settings.transport &&
                    vbl_ip_port(&ip) == vbl_ip_port(&listener->ip);
    int code = may_move && !listener->main->socket ? -EADDRINUSE : vbl_offer_open(acceptor, &ip);
    vbl_ip_set_port(&ip, 0);
    for (int tries = 0; code == -EADDRINUSE && may_move && tries < 8; tries++)
        code = vbl_offer_open(acceptor, &ip);
    return code;
}

/* A kind is offered if any of its transports is. If none is, the first one's error says why. */
int vbl_offer_refresh(struct vbl_acceptor *acceptor)
{
    vbl_listener *listener = acceptor->listener;
    const struct vbl_ips *known = NULL;
    struct vbl_error later, *error = &acceptor->why_not;
    VBL_EACH_TRANSPORT (row) {
        if (row->kind != acceptor->transport->kind || !vbl_settings_allow(&listener->settings, row))
            continue;
        struct vbl_ips *ips = &listener->offers[row->offer];
        ips->count = 0;
        if (!row->listen || acceptor->socket || !open_beside_main(acceptor)) {
            struct vbl_endpoint at =
                endpoint_at(listener, row->listen ? &acceptor->socket->ip : &listener->ip);
            at.known_ips = known;
            if (row->same_host || !row->addresses(listener->loop, &at, ips, error))
                known = ips;
        }
        error = &later;
    }
    return known ? vbl_error_set(&acceptor->why_not, 0, "%s", "") : acceptor->why_not.code;
}

unsigned vbl_offered(const vbl_listener *listener)
{
    unsigned paths = 0;
    for (size_t i = 0; i < VBL_KINDS; i++)
        if (!listener->acceptors[i].why_not.code)
            paths |= listener->acceptors[i].transport->kind;
    return paths & listener->settings.options.paths;
}

unsigned vbl_offers_refresh(vbl_listener *listener)
{
    uint64_t now = vbl_clock();
    if (now - listener->checked_at > VBL_RECHECK && !listener->succession.is_replaced) {
        listener->checked_at = now;
        for (size_t i = 0; i < VBL_KINDS; i++)
            if (!listener->acceptors[i].transport->same_host)
                vbl_offer_refresh(&listener->acceptors[i]);
    }
    return vbl_offered(listener);
}
